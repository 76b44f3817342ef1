"""Fetches a model's files from a folder or the Hugging Face hub, and never its code or a pickle."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from langdit.config.content_hashes import is_local
from langdit.errors import InputError, first_line

RequiredFiles = Sequence[Sequence[str]]
"""For each thing that a folder must hold, the patterns of which any one will do."""

TOKENIZER_FILES: RequiredFiles = (("tokenizer.json", "vocab.json", "vocab.txt", "*.model"),)
WEIGHT_FILES: RequiredFiles = (("config.json",), ("*.safetensors",))


def _first_missing(folder: Path, required: RequiredFiles) -> str | None:
    for patterns in required:
        if not any(any(folder.glob(pattern)) for pattern in patterns):
            return patterns[0]
    return None


def _download(name: str, required: RequiredFiles) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    patterns = ["*.json", "*.txt", *(pattern for names in required for pattern in names)]
    # The cache first: a name then keeps meaning the same files, and a rerun needs no network.
    with suppress(Exception):
        cached = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*", local_files_only=True))
        if _first_missing(cached, required) is None:
            return cached
    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))


def fetch_folder(location: str, setting: str, required: RequiredFiles) -> Path:
    """Gives a local folder with the required files of a path or hub id. Errors name `setting`."""
    try:
        folder = Path(location) if is_local(location) else _download(location, required)
    except Exception as error:  # The hub's client raises many kinds, for a name, a token or a network.
        raise InputError(
            f"{setting}: '{location}' is no folder, and cannot be had from the hub ({first_line(error)}). "
            "Check the name and your connection, or give a folder."
        ) from None
    missing = _first_missing(folder, required)
    if missing:
        raise InputError(f"{setting}: '{location}' has no {missing}. Give a folder or hub id that does.")
    return folder

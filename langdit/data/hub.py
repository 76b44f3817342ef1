"""Getting a model's files, from a folder or the Hugging Face hub. Never its code or a pickle."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from langdit.config.content_hashes import is_local
from langdit.errors import InputError, first_line

Needs = Sequence[Sequence[str]]
"""For each thing that a folder must hold, the patterns of which any one will do."""

TOKENIZER_FILES: Needs = (("tokenizer.json", "vocab.json", "vocab.txt", "*.model"),)
WEIGHT_FILES: Needs = (("config.json",), ("*.safetensors",))


def _lacking(folder: Path, needs: Needs) -> str | None:
    return next((names[0] for names in needs if not any(any(folder.glob(name)) for name in names)), None)


def _download(name: str, needs: Needs) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    patterns = ["*.json", "*.txt", *(pattern for names in needs for pattern in names)]
    # The cache first: a name then keeps meaning the same files, and a rerun needs no network.
    with suppress(Exception):
        cached = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*", local_files_only=True))
        if _lacking(cached, needs) is None:
            return cached
    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))


def fetch_folder(location: str, setting: str, needs: Needs) -> Path:
    try:
        folder = Path(location) if is_local(location) else _download(location, needs)
    except Exception as error:  # The hub's client raises many kinds, for a name, a token or a network.
        raise InputError(
            f"{setting}: '{location}' is no folder, and cannot be had from the hub ({first_line(error)}). "
            "Check the name and your connection, or give a folder."
        ) from None
    if lacking := _lacking(folder, needs):
        raise InputError(f"{setting}: '{location}' has no {lacking}. Give a folder or hub id that does.")
    return folder

"""Fetches a scorer and checks it. Only a scorer's first trial pays the seconds that importing transformers takes."""

import json
import math
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from langdit.config.content_hashes import model_files
from langdit.data.hub import TOKENIZER_FILES, WEIGHT_FILES, fetch_folder
from langdit.errors import InputError, first_line
from langdit.files import cache_folder
from langdit.values import fingerprint
from langdit.version import __version__


def scorer_folder(location: str, setting: str) -> Path:
    """Gives the local folder of a scorer, from a path or a hub id. Errors name `setting`."""
    folder = fetch_folder(location, setting, [*WEIGHT_FILES, *TOKENIZER_FILES])
    try:
        dict(json.loads((folder / "config.json").read_bytes()))
        for weights in folder.glob("*.safetensors"):
            with safe_open(weights, "numpy"):
                pass
    except (ValueError, TypeError, SafetensorError) as error:
        raise InputError(f"{setting}: the files of '{location}' are damaged: {first_line(error)}") from None
    return folder


def fetch_scorer(location: str) -> Path:
    """Gives the local folder of a sweep's scorer, once it has passed a trial. This machine remembers a pass."""
    folder = scorer_folder(location, "eval.scorer")
    stamps = {str(file): [file.stat().st_size, file.stat().st_ctime_ns] for file in model_files(folder)}
    passed = cache_folder() / "sound-scorers" / fingerprint({"files": stamps, "version": __version__})
    if not passed.exists():
        from langdit.evaluation.scorer import Scorer

        try:
            Scorer(folder).check_vocabulary()
        except InputError as error:
            raise InputError(f"eval.scorer: {error}") from None
        with suppress(OSError):  # The cache may be read-only.
            passed.mkdir(parents=True)
    return folder


def scorer_bytes(folder: Path) -> int:
    """The size of a scorer's weights in float32, in which it is run."""
    elements = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as weights:
            names = weights.keys()
            elements += sum(math.prod(weights.get_slice(name).get_shape()) for name in names)
    return 4 * elements

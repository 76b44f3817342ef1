"""Fetches a scorer's files and checks them, without the seconds that importing transformers takes."""

import json
import math
from pathlib import Path

from safetensors import SafetensorError, safe_open

from langdit.data.hub import TOKENIZER_FILES, WEIGHT_FILES, fetch_folder
from langdit.errors import InputError, first_line


def fetch_scorer(location: str, setting: str = "eval.scorer") -> Path:
    """Gives the local folder of a scorer, from a path or a hub id. Errors name `setting`."""
    folder = fetch_folder(location, setting, [*WEIGHT_FILES, *TOKENIZER_FILES])
    try:
        architectures = json.loads((folder / "config.json").read_bytes()).get("architectures") or ["ForCausalLM"]
        for weights in folder.glob("*.safetensors"):
            with safe_open(weights, "numpy"):
                pass
    except (ValueError, AttributeError, SafetensorError) as error:
        raise InputError(f"{setting}: the files of '{location}' are damaged: {first_line(error)}") from None
    if not any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in architectures):
        raise InputError(f"{setting}: '{location}' is a {architectures[0]}, not a causal language model such as GPT-2.")
    return folder


def scorer_bytes(folder: Path) -> int:
    """The size of a scorer's weights in float32, in which it is run."""
    elements = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as weights:
            names = weights.keys()
            elements += sum(math.prod(weights.get_slice(name).get_shape()) for name in names)
    return 4 * elements

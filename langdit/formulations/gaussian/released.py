"""LangFlow's released checkpoints, read as data: their configuration and tensor names in our terms."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from langdit.config.settings import RunSpec
from langdit.errors import InputError, first_line

RELEASED_ROWS = 50257
"""A release with this many rows and no tokenizer of its own has GPT-2's."""
_REQUIRED = {
    "model_type": "LangFlow",
    "use_normalized_embedding": True,
    "embedding_norm_method": "layernorm",
    "self_conditioning": True,
    "use_bias": True,
    "gumbel_cutoff": 1e-5,
}
_RENAMED = (
    (r"^backbone\.vocab_embed\.", ""),
    (r"^backbone\.self_cond_proj\.", "input."),
    (r"^proposal\.loc$", "schedule.mu"),
    (r"^proposal\.scale$", "schedule.beta"),
    (r"^proposal\.", "schedule."),
    (r"^backbone\.", "network."),
    (r"sigma_map\.mlp\.0", "noise_embedding.first"),
    (r"sigma_map\.mlp\.2", "noise_embedding.second"),
    (r"output_layer\.adaLN_modulation", "head_modulation"),
    (r"output_layer\.linear", "head"),
    (r"output_layer\.norm_final", "head_norm"),
    (r"adaLN_modulation", "modulation"),
    (r"attn_", "attention."),
    (r"norm1", "attention_norm"),
    (r"norm2", "ff_norm"),
    (r"mlp\.0", "ff.up"),
    (r"mlp\.2", "ff.down"),
)


def _our_name(name: str) -> str:
    for pattern, replacement in _RENAMED:
        name = re.sub(pattern, replacement, name)
    return name


def our_names(names: Iterable[str]) -> dict[str, str]:
    """A release's names of its weights, by ours."""
    return {_our_name(name): name for name in names if not name.endswith("rotary_emb.inv_freq")}


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, AttributeError, ValueError, ValidationError, SafetensorError) as error:
        raise InputError(
            f"{folder} is not a readable LangFlow release: {type(error).__name__}: {first_line(error)}"
        ) from None


def release_spec(folder: Path) -> RunSpec:
    """Reads the configuration of a released LangFlow folder as a spec."""
    with _reading(folder):
        config = json.loads((folder / "config.json").read_bytes())
        for key, value in _REQUIRED.items():
            if config.get(key, None if key == "model_type" else value) != value:
                raise InputError(f"{folder}/config.json has {key} = {config.get(key)!r}; only {value!r} is supported.")
        sizes = {
            "width": "hidden_size",
            "depth": "n_blocks",
            "heads": "n_heads",
            "cond_width": "cond_dim",
            "vocab_rows": "vocab_size",
        }
        return RunSpec.model_validate(
            {
                "formulation": {"codebook_scale": 1.0},
                "model": {ours: config[theirs] for ours, theirs in sizes.items()},
                "data": {"length": config["model_length"]},
            }
        )


def read_release(folder: Path) -> tuple[RunSpec, dict[str, Tensor]]:
    """Reads a released LangFlow folder as a spec and its weights. It runs none of the folder's code."""
    spec = release_spec(folder)
    with _reading(folder):
        weights = load_file(folder / "model.safetensors")
    return spec, {ours: weights[theirs] for ours, theirs in our_names(weights).items()}

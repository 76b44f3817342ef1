"""What planning knows of a file of weights. A study keeps this, and can then do without the file."""

import json
from typing import Any

from langdit.registry.plugin import DeclaredFile
from langdit.values import Settings, fingerprint

BYTES_VOCABULARY_ID = "bytes"
GPT2_VOCABULARY_ID = "5ea7f21b1fa7cbc7"
"""`vocabulary_id` of GPT-2's tokenizer.json. Knowing it lets a released LangFlow be planned without a network."""


class StoredTensor(Settings):
    """One tensor of a file of weights."""

    key: str
    """Its name in the file. A released LangFlow's names are not ours."""
    shape: tuple[int, ...]
    is_float: bool
    is_finite: bool
    has_zero_row: bool
    checksum: int
    """The CRC-32 of its values, which tells whether two names hold the same."""


class StoredWeights(Settings):
    """The weights that `train.init_from.path` names."""

    file: DeclaredFile
    """The safetensors file that holds them."""
    origin: str
    """What they are, in words for a plan or a report."""
    tensors: dict[str, StoredTensor]
    """By the names that a model has for them."""
    vocabulary: str | None = None
    """What identifies the tokens that their rows stand for, if that is known."""
    settings: dict[str, Any] = {}  # noqa: RUF012
    """The `model` and `formulation` settings that they were trained with, if those are known."""


def vocabulary_id(tokenizer_json: bytes) -> str:
    """Identifies the token that each id of a tokenizer.json stands for, whatever else the file says."""
    tokens = json.loads(tokenizer_json)["model"]["vocab"]
    if isinstance(tokens, list):  # A Unigram model lists its pieces with their scores.
        tokens = {piece: index for index, (piece, _) in enumerate(tokens)}
    return fingerprint({"tokens": tokens})


def states_id(states: list[str] | tuple[str, ...]) -> str:
    """Identifies a chain's states in their order, whatever its transitions."""
    return fingerprint({"states": states})

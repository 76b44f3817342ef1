"""Describes the weights of a run, a checkpoint, a released LangFlow or a safetensors file. It runs no stored code."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from langdit.config.hash_cache import open_hash_cache
from langdit.config.stored_weights import (
    BYTES_VOCABULARY_ID,
    GPT2_VOCABULARY_ID,
    StoredTensor,
    StoredWeights,
    states_id,
    vocabulary_id,
)
from langdit.errors import InputError, first_line
from langdit.files import file_digest
from langdit.formulations.gaussian.released import RELEASED_ROWS, our_names, release_spec
from langdit.registry.plugin import DeclaredFile

_KINDS = "a run's folder, a checkpoint, a released LangFlow folder or a safetensors file"


def _described(key: str, tensor: Tensor) -> StoredTensor:
    values = tensor.real.to(torch.float32)  # As a model will hold them.
    return StoredTensor(
        key=key,
        shape=tuple(tensor.shape),
        is_float=tensor.is_floating_point(),
        is_finite=bool(values.isfinite().all()),
        has_zero_row=values.ndim == 2 and not values.any(1).all(),
        checksum=zlib.crc32(values.contiguous().numpy().data),
    )


def _contents(path: Path) -> str:
    """The file's checksum and its tensors' descriptions, as JSON for the hash cache."""
    digest = file_digest(path)
    try:
        with safe_open(path, "pt") as file:
            tensors = [_described(key, file.get_tensor(key)).model_dump() for key in file.keys()]  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(
            f"{path} is damaged, or is no safetensors file ({first_line(error)}). "
            "Other formats can run code, so save their tensors with safetensors.torch.save_file."
        ) from None
    if file_digest(path) != digest:
        raise InputError(f"{path} changed while it was read. Give the command again once it is written.")
    return json.dumps([digest, tensors])


def _of_file(path: Path) -> StoredWeights:
    with open_hash_cache(str(path)) as cache:
        digest, tensors = json.loads(cache.value(path, "tensors", _contents))
    by_name = {tensor["key"]: StoredTensor(**tensor) for tensor in tensors}
    return StoredWeights(file=DeclaredFile(sha256=digest, path=str(path)), origin=path.name, tensors=by_name)


def _model_settings(spec: dict[str, Any]) -> dict[str, Any]:
    return {f"{group}.{key}": value for group in ("model", "formulation") for key, value in spec[group].items()}


def _of_checkpoint(folder: Path) -> StoredWeights:
    manifest = json.loads((folder / "manifest.json").read_bytes())
    weights = _of_file(folder / "ema.safetensors")
    for name, expected in manifest["files"].items():
        if name == "ema.safetensors" or name.startswith(("spec", "tokenizer")):
            found = weights.file.sha256 if name == "ema.safetensors" else file_digest(folder / name)
            if found != expected:
                raise InputError(f"the checkpoint {folder} is damaged: {name} is truncated or corrupt.")
    roles = json.loads((folder / "tokenizer_roles.json").read_bytes())
    if roles["kind"] == "bytes":
        vocabulary = BYTES_VOCABULARY_ID
    elif roles["kind"] == "chain":
        vocabulary = states_id(roles["states"])
    else:
        vocabulary = vocabulary_id((folder / "tokenizer.json").read_bytes())
    owner = folder.parents[1] if folder.parent.name == "checkpoints" else folder
    origin = f"{owner.name} at step {manifest['step']:,}"
    settings = _model_settings(json.loads((folder / "spec.json").read_bytes())["spec"])
    return weights.model_copy(update={"origin": origin, "vocabulary": vocabulary, "settings": settings})


def _of_release(folder: Path) -> StoredWeights:
    spec = release_spec(folder)
    weights = _of_file(folder / "model.safetensors")
    vocabulary = GPT2_VOCABULARY_ID if spec.model.vocab_rows == RELEASED_ROWS else None
    if (folder / "tokenizer.json").exists():
        vocabulary = vocabulary_id((folder / "tokenizer.json").read_bytes())
    return StoredWeights(
        file=weights.file,
        origin=f"the LangFlow release {folder.name}",
        tensors={name: weights.tensors[key] for name, key in our_names(weights.tensors).items()},
        vocabulary=vocabulary,
        settings=_model_settings(spec.model_dump(mode="json")),
    )


def _of_path(path: Path) -> StoredWeights:
    if path.is_file():
        return _of_file(path)
    if not path.exists():
        raise InputError(f"there is no {path}. Give the local path of {_KINDS}.")
    if (path / "run.json").exists() or (path / "state.json").exists():
        manifests = sorted(path.glob("checkpoints/step-*/manifest.json"))
        if not manifests:
            raise InputError(f"the run {path} has no checkpoint yet.")
        return _of_checkpoint(manifests[-1].parent)
    if (path / "manifest.json").exists() or (path / "spec.json").exists():
        return _of_checkpoint(path)
    if (path / "config.json").exists():
        return _of_release(path)
    raise InputError(f"{path} is not {_KINDS}.")


def read_stored_weights(path: Path) -> StoredWeights:
    """Describes the weights at a path. A run gives those that `langdit.load` does: its last checkpoint's average."""
    try:
        return _of_path(path)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror or first_line(error)}.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {type(error).__name__}: {first_line(error)}.") from None

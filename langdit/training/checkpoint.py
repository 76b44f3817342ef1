"""Checkpoints: safetensors with their spec and tokenizer, committed by a manifest of checksums."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from langdit.spec.contents import file_digest
from langdit.training.step import State
from langdit.workspace.run import MANIFEST
from langdit.workspace.store import FORMAT, DamagedFileError, Store, decode_json, encode_json

SPEC_FILE = "spec.json"
_PARTS = ("model", "ema", "optimizer")


class Checkpoint:
    def __init__(self, store: Store, path: str) -> None:
        self._store, self._path = store, path

    @property
    def url(self) -> str:
        return self._store.url(self._path)

    def write(
        self, state: State, described: Mapping[str, Any], tokenizer_files: Mapping[str, bytes], totals: Mapping[str, float]
    ) -> None:
        """`totals` holds the step, and the FLOPs and seconds spent to reach it."""
        self._store.delete(self._path)  # What a killed attempt left of this step.
        digests = {}
        small = {SPEC_FILE: encode_json(described, indent=1), **tokenizer_files}
        try:
            for name, content in {**small, **{f"{part}.safetensors": state[part] for part in _PARTS}}.items():
                with self._store.writing(f"{self._path}/{name}") as file:
                    if isinstance(content, bytes):
                        file.write_bytes(content)
                    else:
                        save_file(content, file, metadata={"langdit_format": str(FORMAT)})
                    digests[name] = file_digest(file)
            self._store.write_json(f"{self._path}/{MANIFEST}", {**totals, "files": digests}, indent=1)
        except BaseException:
            self._store.delete(self._path)  # On a full disk this leaves room to record why.
            raise

    def manifest(self) -> dict[str, Any]:
        manifest = self._store.find_json(f"{self._path}/{MANIFEST}")
        if manifest is None or "files" not in manifest:
            raise DamagedFileError(f"the checkpoint {self.url} is incomplete: it has no valid {MANIFEST}.")
        return manifest

    def _verified(self, name: str, read: Any) -> Any:
        expected = self.manifest()["files"].get(name)
        try:
            with self._store.reading(f"{self._path}/{name}") as file:
                if file_digest(file) == expected:
                    return read(file)
            problem = "is truncated or corrupt"
        except FileNotFoundError:
            problem = "is missing"
        raise DamagedFileError(f"the checkpoint {self.url} is damaged: {name} {problem}.")

    def verify(self) -> None:
        for name in self.manifest()["files"]:
            self._verified(name, lambda file: None)

    def tensors(self, part: str) -> dict[str, Tensor]:
        return dict(self._verified(f"{part}.safetensors", load_file))

    def state(self) -> State:
        return {part: self.tensors(part) for part in _PARTS}

    def described(self) -> dict[str, Any]:
        return decode_json(self._verified(SPEC_FILE, Path.read_bytes), f"{self.url}/{SPEC_FILE}")

    def tokenizer_files(self) -> dict[str, bytes]:
        names = [name for name in self.manifest()["files"] if name.startswith("tokenizer")]
        return {name: self._verified(name, Path.read_bytes) for name in names}

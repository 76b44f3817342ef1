"""Checkpoints: safetensors with their spec, tokenizer and plugins, committed by a manifest of checksums.

torch is imported only to read or write tensors, so that the sweep's own process can verify a checkpoint without it.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from langdit.errors import InputError
from langdit.files import file_digest
from langdit.workspace.run_folders.folder import MANIFEST, OPTIMIZER_FILE, RunFolder
from langdit.workspace.stores.base import Store
from langdit.workspace.stores.documents import FORMAT, DamagedFileError, decode_json, encode_json

if TYPE_CHECKING:
    from torch import Tensor

    from langdit.training.step import Snapshot

T = TypeVar("T")
SPEC_FILE = "spec.json"
_PARTS = ("model", "ema", "optimizer")


class Checkpoint:
    """The folder of one checkpoint in a store. Every read checks the file against the manifest."""

    def __init__(self, store: Store, path: str) -> None:
        self._store = store
        self.path = path

    @classmethod
    def of(cls, folder: RunFolder, step: int) -> Checkpoint:
        """Returns a run's checkpoint at a step, which need not exist yet."""
        return cls(folder.store, folder.checkpoint_path(step))

    @property
    def url(self) -> str:
        """The folder's path or address, for messages."""
        return self._store.url(self.path)

    def write(
        self,
        state: Snapshot,
        description: Mapping[str, Any],
        files: Mapping[str, bytes | Path],
        totals: Mapping[str, float],
    ) -> None:
        """Writes the checkpoint, with its manifest last, so that it is either whole or absent.

        `description` holds the spec, seed and plugins. `files` are the tokenizer's and the plugins'. `totals` holds the
        step, and the FLOPs and seconds so far.
        """
        from safetensors.torch import save_file

        self._store.delete(self.path)  # What a killed attempt left of this step.
        digests = {}
        contents: dict[str, bytes | Path | dict[str, Tensor]] = {SPEC_FILE: encode_json(description, indent=1)}
        contents |= files
        contents |= {f"{part}.safetensors": state[part] for part in _PARTS}
        try:
            for name, content in contents.items():
                with self._store.writing(f"{self.path}/{name}") as file:
                    if isinstance(content, bytes):
                        file.write_bytes(content)
                    elif isinstance(content, Path):
                        shutil.copyfile(content, file)
                    else:
                        save_file(content, file, metadata={"langdit_format": str(FORMAT)})
                    digests[name] = file_digest(file)
            self._store.write_json(f"{self.path}/{MANIFEST}", {**totals, "files": digests}, indent=1)
        except BaseException:
            self._store.delete(self.path)  # On a full disk this leaves room to record why.
            raise

    def manifest(self) -> dict[str, Any]:
        """Returns the totals and the files' checksums. Raises DamagedFileError if the checkpoint is incomplete."""
        manifest = self._store.find_json(f"{self.path}/{MANIFEST}")
        if manifest is None or "files" not in manifest:
            raise DamagedFileError(f"the checkpoint {self.url} is incomplete: it has no valid {MANIFEST}.")
        return manifest

    def _verified(self, name: str, read: Callable[[Path], T]) -> T:
        expected = self.manifest()["files"].get(name)
        try:
            with self._store.reading(f"{self.path}/{name}") as file:
                if file_digest(file) == expected:
                    return read(file)
            problem = "is truncated or corrupt"
        except FileNotFoundError:
            problem = "is missing"
        raise DamagedFileError(f"the checkpoint {self.url} is damaged: {name} {problem}.")

    def verify(self) -> None:
        """Raises DamagedFileError unless every file matches its checksum."""
        for name in self.manifest()["files"]:
            self._verified(name, lambda file: None)

    def tensors(self, part: str) -> dict[str, Tensor]:
        """Reads the tensors of `model`, `ema` or `optimizer`."""
        from safetensors.torch import load_file

        return self._verified(f"{part}.safetensors", load_file)

    def require_optimizer(self) -> None:
        """Raises InputError if the optimiser's state was pruned, so that training cannot go on from here."""
        if OPTIMIZER_FILE not in self.manifest()["files"]:
            raise InputError(
                f"training cannot go on from {self.url}, since `langdit prune --optimizer-state` removed its "
                "optimiser state. Train that run again with --retrain."
            )

    def state(self) -> Snapshot:
        """Reads all that `TrainStep.restore` needs."""
        self.require_optimizer()
        return {part: self.tensors(part) for part in _PARTS}

    def read(self, name: str) -> bytes:
        """Reads one file of the checkpoint."""
        return self._verified(name, Path.read_bytes)

    def download(self, name: str, target: Path) -> None:
        """Copies one file of the checkpoint to a local one."""
        self._verified(name, lambda file: shutil.copyfile(file, target))

    def description(self) -> dict[str, Any]:
        """Reads the description that was written with it: the run's spec, seed and plugins."""
        return decode_json(self.read(SPEC_FILE), f"{self.url}/{SPEC_FILE}")

    def tokenizer_files(self) -> dict[str, bytes]:
        """Reads the tokenizer's files, by name."""
        names = [name for name in self.manifest()["files"] if name.startswith("tokenizer")]
        return {name: self.read(name) for name in names}


def latest_valid_step(folder: RunFolder) -> int | None:
    """Returns the step to resume from, if any. Damaged checkpoints after it are set aside, with a warning."""
    for step in reversed(folder.checkpoint_steps()):
        try:
            Checkpoint.of(folder, step).verify()
        except DamagedFileError as damage:
            folder.set_aside_checkpoint(step)
            earlier = folder.checkpoint_steps()
            target = f"step {earlier[-1]}" if earlier else "the start"
            folder.warn(f"{damage} Going back to {target}.")
        else:
            return step
    return None


def require_checkpoint(folder: RunFolder, step: int, asked_by: str) -> None:
    """Raises InputError unless the run has a checkpoint at the step. `asked_by` names the setting, for the message."""
    kept = folder.checkpoint_steps()
    if step not in kept:
        advice = "It has none at all. Restore it, as from a pack with --checkpoints"
        if kept:
            advice = f"Kept steps: {', '.join(map(str, kept))}. Choose one of them"
        raise InputError(
            f"{asked_by} asks for step {step} of {folder.path.removeprefix('trials/')}, which has no checkpoint there. "
            f"{advice}, or train again with --retrain."
        )

"""Writes a run's checkpoints in a background thread, so that training goes on meanwhile."""

import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from langdit.data.tokenizer import Tokenizer
from langdit.registry.plugin_code import active_plugins
from langdit.sweep.run import Run
from langdit.training.checkpoint import Checkpoint
from langdit.training.heartbeat import Heartbeat
from langdit.training.step import Snapshot, TrainStep
from langdit.workspace.run_folders.folder import RunFolder
from langdit.workspace.run_folders.plugin_copies import declared_files, plugin_files
from langdit.workspace.run_folders.provenance import code_provenance


class CheckpointWriter:
    """Writes one checkpoint at a time, each with the run's spec, tokenizer and plugins. Only rank 0 writes."""

    def __init__(self, run: Run, folder: RunFolder, tokenizer: Tokenizer, heartbeat: Heartbeat) -> None:
        self._run = run
        self._spec = run.spec()
        self._folder = folder
        self._tokenizer = tokenizer
        self._heartbeat = heartbeat
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def start(self, step: int, train_step: TrainStep, totals: Mapping[str, Any]) -> None:
        """Waits for the previous checkpoint, copies the training state, and starts writing the copy."""
        self.wait()
        with self._heartbeat.between_steps():
            state = train_step.state()
        self._pending = self._thread.submit(self.write, Checkpoint.of(self._folder, step), state, totals)

    def wait(self) -> None:
        """Waits until the checkpoint that was started is whole, and raises any error in writing it."""
        if self._pending is not None:
            with self._heartbeat.between_steps():
                self._pending.result()

    def close(self) -> None:
        """Lets a write that is under way finish, and ends the thread."""
        self._thread.shutdown()

    def _plugins_by_part(self) -> dict[str, str]:
        """Each plugin's digest by its part's name, with the kind where two plugins have parts of one name."""
        digests: dict[str, str] = {}
        for part in self._spec.parts.values():
            if part.plugin and digests.setdefault(part.name, part.plugin) != part.plugin:
                digests[f"{part.name} ({part.kind})"] = part.plugin
        return digests

    def write(self, checkpoint: Checkpoint, state: Snapshot, totals: Mapping[str, Any]) -> None:
        """Writes a checkpoint in the calling thread, and removes older ones that need not be kept."""
        began = time.monotonic()
        description = {
            "spec": self._spec.model_dump(mode="json"),
            "seed": self._run.seed,
            "plugins": self._plugins_by_part(),
            "plugin_ids": self._run.plugin_ids,
            "sampling": self._run.evaluations[0].model_dump(include={"sampler", "sampler_options", "sampler_plugin"}),
        }
        plugins = active_plugins(self._run.plugin_ids)
        files: dict[str, bytes | Path] = {**self._tokenizer.files(), **plugin_files(plugins), **declared_files(plugins)}
        checkpoint.write(state, description | code_provenance(), files, totals)
        self._folder.prune()
        self._heartbeat.write_seconds = time.monotonic() - began

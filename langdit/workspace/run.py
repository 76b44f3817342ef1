"""A run's folder: the truth about one identity."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

from langdit.spec.run import Slot
from langdit.spec.values import Settings
from langdit.workspace.journal import Journal
from langdit.workspace.store import DamagedFileError, Store

MANIFEST, OPTIMIZER_FILE = "manifest.json", "optimizer.safetensors"
State = Literal["new", "partial", "done", "failed", "diverged"]
"""How far a run has come. An attempt ends in one of these too."""


class RunState(Settings):
    """How the latest attempt ended, and where each attempt ran."""

    fault: State | None = None
    cause: str = ""
    attempts: tuple[dict[str, Any], ...] = ()
    warnings: tuple[str, ...] = ()


def timestamp() -> str:
    return time.strftime("%Y%m%dT%H%M%S", time.gmtime()) + f"{time.time() % 1:.3f}"[1:]


class RunFolder:
    def __init__(self, store: Store, path: str) -> None:
        self.store, self.path = store, path
        self.journal = Journal(store, f"{path}/journal")

    def about(self) -> dict[str, Any]:
        """The run's id, seed and identity, and when its folder was made."""
        return self.store.read_json(f"{self.path}/run.json")

    def state(self) -> RunState:
        return RunState.model_validate(self.store.find_json(f"{self.path}/state.json") or {})

    def update_state(self, **changes: Any) -> None:
        self.store.write_json(f"{self.path}/state.json", self.state().model_dump() | changes, indent=1)

    def progress(self) -> dict[str, Any]:
        with suppress(DamagedFileError):  # It only feeds the progress view.
            return self.store.find_json(f"{self.path}/progress.json") or {}
        return {}

    def write_progress(self, step: int, phase: str) -> None:
        self.store.write_json(f"{self.path}/progress.json", {"step": step, "phase": phase, "time": time.time()})

    @property
    def log_url(self) -> str:
        return self.store.url(f"{self.path}/log.txt")

    def log(self, message: str) -> None:
        earlier = b""
        with suppress(FileNotFoundError):
            earlier = self.store.read(f"{self.path}/log.txt")
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S UTC', time.gmtime())}  {message}\n"
        self.store.write(f"{self.path}/log.txt", earlier + line.encode(errors="backslashreplace"))

    def warn(self, message: str) -> None:
        """Logs a message that the sweep's terminal shows too."""
        self.log(f"warning: {message}")
        self.update_state(warnings=(*self.state().warnings, message))

    def checkpoint_path(self, step: int) -> str:
        return f"{self.path}/checkpoints/step-{step:09d}"

    def checkpoint_steps(self) -> list[int]:
        """The steps whose manifest, which is written last, is there."""
        parts = (name.partition("/") for name in self.store.files(f"{self.path}/checkpoints"))
        steps = (folder.removeprefix("step-") for folder, _, file in parts if file == MANIFEST)
        return [int(step) for step in steps if step.isdigit()]

    def protected_steps(self) -> set[int]:
        return {int(name.removesuffix(".json")) for name in self.store.files(f"{self.path}/keep")}

    def protect(self, steps: Iterable[int]) -> None:
        """Marks checkpoints as never to be pruned. One file each, so that two sweeps cannot overwrite each other."""
        for step in set(steps) - self.protected_steps():
            self.store.write_json(f"{self.path}/keep/{step:09d}.json", {})

    def prune(self) -> None:
        """Keeps the protected checkpoints and the last two: one to resume from, and one in case that is damaged."""
        kept = self.protected_steps() | set(self.checkpoint_steps()[-2:])
        for name in self.store.children(f"{self.path}/checkpoints"):
            step = name.removeprefix("step-")
            if step.isdigit() and int(step) not in kept:
                self.store.delete(f"{self.checkpoint_path(int(step))}/{MANIFEST}")
                self.store.delete(self.checkpoint_path(int(step)))

    def set_aside_checkpoint(self, step: int) -> None:
        """Moves a damaged checkpoint out of the way, with its evaluations: that step is trained again."""
        target = f"{self.path}/damaged/step-{step:09d}-{timestamp()}"
        for kind in ("evaluations", "samples", "stages"):
            for name in self.store.files(f"{self.path}/{kind}"):
                if name.startswith(f"{step:09d}-"):
                    self.store.move(f"{self.path}/{kind}/{name}", f"{target}/{kind}-{name.partition('-')[2]}")
        self.store.move(self.checkpoint_path(step), f"{target}/checkpoint")

    def _slot_path(self, kind: str, slot: Slot) -> str:
        return f"{self.path}/{kind}/{slot[0]:09d}-{slot[1]}.json"

    def slots(self) -> set[Slot]:
        parts = (name.removesuffix(".json").partition("-") for name in self.store.files(f"{self.path}/evaluations"))
        return {(int(step), evaluation_id) for step, _, evaluation_id in parts if step.isdigit()}

    def evaluation(self, slot: Slot) -> dict[str, Any]:
        return self.store.read_json(self._slot_path("evaluations", slot))

    def write_evaluation(self, slot: Slot, record: Mapping[str, Any]) -> None:
        self.store.write_json(self._slot_path("evaluations", slot), record)

    def stage(self, step: int, name: str) -> dict[str, Any] | None:
        return self.store.find_json(self._slot_path("stages", (step, name)))

    def write_stage(self, step: int, name: str, stage: Mapping[str, Any]) -> None:
        self.store.write_json(self._slot_path("stages", (step, name)), stage)

    def _stage_rows(self, step: int, name: str) -> list[dict[str, Any]]:
        return list(self.store.read_json(self._slot_path("stages", (step, name)))["rows"])

    def samples(self, slot: Slot, *, token_ids: bool = True) -> list[dict[str, Any]]:
        """An evaluation's samples with their scores. A further metric's slot has none."""
        record = self.evaluation(slot)
        if "settings" not in record:
            return []
        if "stages" not in record:  # Format 1 keeps each evaluation's samples apart.
            return list(self.store.read_json(self._slot_path("samples", slot))["samples"])
        scored = self._stage_rows(slot[0], record["stages"]["scores"])
        drawn = self._stage_rows(slot[0], record["stages"]["samples"]) if token_ids else []
        return [
            {"sample_id": index, **({"token_ids": drawn[index]["token_ids"]} if drawn else {}), **scored[index]}
            for index in range(record["settings"]["samples"])
        ]

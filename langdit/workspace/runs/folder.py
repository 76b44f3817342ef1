"""A run's folder: the truth about one identity."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

from langdit.sweep.run import EvalKey
from langdit.values import Settings
from langdit.workspace.stores.documents import warn_of_damage
from langdit.workspace.runs.journal import Journal
from langdit.workspace.stores.base import Store

MANIFEST, OPTIMIZER_FILE = "manifest.json", "optimizer.safetensors"
_SLOT_FILE = r"\d{9,}-\w+(\.\w+)?\.json"
State = Literal["new", "partial", "done", "failed", "diverged"]
"""How far a run has come. An attempt ends in one of these too."""


class RunState(Settings):
    """How the latest attempt ended, and where each attempt ran."""

    fault: State | None = None
    cause: str = ""
    attempts: tuple[dict[str, Any], ...] = ()
    warnings: tuple[str, ...] = ()
    redo: tuple[int, ...] = ()
    """Steps whose checkpoints are damaged and needed."""


def timestamp() -> str:
    return time.strftime("%Y%m%dT%H%M%S", time.gmtime()) + f"{time.time() % 1:.3f}"[1:]


def _slot_of(file: str) -> EvalKey:
    step, _, name = file.removesuffix(".json").partition("-")
    return int(step), name


def _sample_files(record: Mapping[str, Any]) -> list[str]:
    """Those that an evaluation rests on, relative to its run."""
    step = f"{record['step']:09d}"
    if "stages" in record:
        return [f"stages/{step}-{name}.json" for name in record["stages"].values()]
    return [f"samples/{step}-{record['id']}.json"] if "settings" in record else []


class RunFolder:
    def __init__(self, store: Store, path: str, rebuilt_about: dict[str, Any] | None = None) -> None:
        """`rebuilt_about` stands in for a damaged run.json."""
        self.store, self.path, self.rebuilt_about = store, path, rebuilt_about
        self.journal = Journal(store, f"{path}/journal")

    def about(self) -> dict[str, Any]:
        """The run's id, seed and identity, and when its folder was made."""
        return self.rebuilt_about or self.store.read_json(f"{self.path}/run.json")

    def state(self) -> RunState:
        lost = "The run's results stand, without the list of its attempts. `langdit sweep run` writes it again."
        return RunState.model_validate(self.store.read_json_if_valid(f"{self.path}/state.json", lost) or {})

    def update_state(self, **changes: Any) -> None:
        state = self.state().model_dump() | changes
        if not state["redo"]:
            del state["redo"]  # Earlier versions that read this format do not know the key.
        self.store.write_json(f"{self.path}/state.json", state, indent=1)

    def mend_state(self) -> None:
        """The last checkpoint still says which code trained the run."""
        if "state.json" in self.store.children(self.path) and self.store.read_json_if_valid(f"{self.path}/state.json") is None:
            steps = self.checkpoint_steps()
            described = self.store.read_json_if_valid(f"{self.checkpoint_path(steps[-1])}/spec.json") if steps else None
            code = {key: value for key, value in (described or {}).items() if key.startswith("code_")}
            attempts = [code | {"trains": True, "time": 0, "data_checksum": None}] if code else []
            self.update_state(attempts=attempts)

    def progress(self) -> dict[str, Any]:
        return self.store.read_json_if_valid(f"{self.path}/progress.json") or {}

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
        names = (name.removesuffix(".json") for name in self.store.files(f"{self.path}/keep"))
        return {int(name) for name in names if name.isdigit()}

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

    def set_aside_checkpoint(self, step: int, with_evaluations: bool = True) -> None:
        """Moves a damaged checkpoint out of the way, with its evaluations: that step is trained again."""
        target = f"{self.path}/damaged/step-{step:09d}-{timestamp()}"
        for kind in ("evaluations", "samples", "stages") if with_evaluations else ():
            for name in self.store.files(f"{self.path}/{kind}"):
                if name.startswith(f"{step:09d}-"):
                    self.store.move(f"{self.path}/{kind}/{name}", f"{target}/{kind}-{name.partition('-')[2]}")
        if self.store.files(self.checkpoint_path(step)):  # An attempt that was killed may have moved it.
            self.store.move(self.checkpoint_path(step), f"{target}/checkpoint")

    def _slot_path(self, kind: str, eval_key: EvalKey) -> str:
        return f"{self.path}/{kind}/{eval_key[0]:09d}-{eval_key[1]}.json"

    def _evaluations(self) -> tuple[set[EvalKey], set[EvalKey]]:
        """Those that stand, and those to make again for their damaged samples. Deleted samples are not missed."""
        again = "That evaluation does not count. `langdit sweep run` makes it again."
        needs = self.store.records(f"{self.path}/evaluations", _SLOT_FILE, _sample_files, again)
        kinds = {file.partition("/")[0] for files in needs.values() for file in files}
        cut = {f"{kind}/{name}" for kind in kinds for name in self.store.cut_json_files(f"{self.path}/{kind}")}
        lacking = {_slot_of(name): lost for name, files in needs.items() if (lost := set(files) & cut)}
        kept = self.checkpoint_steps() if lacking else []
        redone = {eval_key for eval_key in lacking if eval_key[0] in kept}
        for file in sorted({file for eval_key in redone for file in lacking[eval_key]}):
            warn_of_damage(self.store.url(f"{self.path}/{file}"), again)
        return set(map(_slot_of, needs)) - redone, redone

    def eval_keys(self) -> set[EvalKey]:
        return self._evaluations()[0]

    def set_aside_evaluations_without_samples(self) -> None:
        """Before their stages are made again, perhaps with fewer samples than they had."""
        for eval_key in self._evaluations()[1]:
            self.set_aside_evaluation(eval_key)

    def set_aside_evaluation(self, eval_key: EvalKey) -> None:
        target = f"{self.path}/damaged/evaluation-{eval_key[0]:09d}-{eval_key[1]}-{timestamp()}.json"
        self.store.move(self._slot_path("evaluations", eval_key), target)

    def evaluation(self, eval_key: EvalKey) -> dict[str, Any]:
        return self.store.read_json(self._slot_path("evaluations", eval_key))

    def write_evaluation(self, eval_key: EvalKey, record: Mapping[str, Any]) -> None:
        self.store.write_json(self._slot_path("evaluations", eval_key), record)

    def stage(self, step: int, name: str) -> dict[str, Any] | None:
        return self.store.read_json_if_valid(self._slot_path("stages", (step, name)))

    def write_stage(self, step: int, name: str, stage: Mapping[str, Any]) -> None:
        self.store.write_json(self._slot_path("stages", (step, name)), stage)

    def _rows(self, eval_key: EvalKey, file: str, key: str, count: int) -> list[dict[str, Any]]:
        """All of an evaluation's or none, since a part would pass for the whole."""
        rows = list((self.store.read_json_if_valid(f"{self.path}/{file}") or {key: ()})[key])
        if len(rows) >= count:
            return rows[:count]
        consequence = "Its samples are left out."
        if eval_key[0] in self.checkpoint_steps():
            record = self.store.url(self._slot_path("evaluations", eval_key))
            consequence += f" To make them again, move {record} elsewhere and give `langdit sweep run`."
        warn_of_damage(self.store.url(f"{self.path}/{file}"), consequence, "damaged or missing")
        return []

    def samples(self, eval_key: EvalKey, *, token_ids: bool = True) -> list[dict[str, Any]]:
        """An evaluation's samples with their scores. A further metric's slot has none."""
        record = self.evaluation(eval_key)
        if "settings" not in record:
            return []
        files, count = _sample_files(record), record["settings"]["samples"]
        if "stages" not in record:  # Format 1 keeps each evaluation's samples apart.
            return self._rows(eval_key, files[0], "samples", count)
        stages = dict(zip(record["stages"], files, strict=True))
        scored = self._rows(eval_key, stages["scores"], "rows", count)
        if not token_ids:
            return [{"sample_id": index, **score} for index, score in enumerate(scored)]
        drawn = self._rows(eval_key, stages["samples"], "rows", count)
        return [
            {"sample_id": index, "token_ids": row["token_ids"], **score}
            for index, (row, score) in enumerate(zip(drawn, scored, strict=False))
        ]

"""A run's folder, which holds its state, logs, checkpoints and evaluations."""

import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, NamedTuple

from langdit.credentials import without_credentials
from langdit.sweep.run import FIRST_GENERATION, EvalKey, Run
from langdit.values import Settings
from langdit.workspace.run_folders.journal import Journal
from langdit.workspace.stores.base import Store
from langdit.workspace.stores.documents import warn_of_damage

RUN_FILE = "run.json"
STATE_FILE = "state.json"
SET_ASIDE_FILE = "set-aside.json"
MANIFEST = "manifest.json"
OPTIMIZER_FILE = "optimizer.safetensors"
EVALUATION_FILE = r"\d{9,}-\w+(\.\w+)?\.json"
PACK_NOTE = r"[0-9a-f]{16}\.json"

_PLUGIN_FILE = r"plugins/([0-9a-f]{16}/.+\.(py|json)|files/[0-9a-f]{64})"
_CHECKPOINT_FILE = rf"((model|ema|optimizer)\.safetensors|(manifest|spec|tokenizer\w*)\.json|{_PLUGIN_FILE})"
OWN_FILE = re.compile(
    rf"(run|state|progress|set-aside)\.json|log\.txt|(journal|keep)/\d+\.json|packed/{PACK_NOTE}|{_PLUGIN_FILE}"
    r"|(evaluations|stages)/\d{9,}-[\w.-]+\.json"
    rf"|checkpoints/(step-\d+|redone)/{_CHECKPOINT_FILE}"
    rf"|damaged/(evaluation-[\w.-]+\.json|step-[\w.-]+/(\w+s-[\w.-]+\.json|checkpoint/{_CHECKPOINT_FILE}))"
)
"""Matches the files that langdit writes in a run's folder. Any other is the user's, and is never removed."""

State = Literal["new", "partial", "done", "failed", "diverged"]
"""How far a run has come. An attempt ends in one of these too."""


def timestamp() -> str:
    """The present time in UTC, to the millisecond, as part of a file's name. Later ones sort later."""
    seconds, milliseconds = divmod(int(time.time() * 1000), 1000)
    return f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime(seconds))}.{milliseconds:03d}"


class RunLabel(Settings):
    """The contents of run.json, which say which run a folder holds."""

    run_id: str
    seed: int
    identity: dict[str, Any]
    parent: str | None
    """The id of the run that it continues."""
    created: str
    generation: str = FIRST_GENERATION
    parent_generation: str = FIRST_GENERATION

    @classmethod
    def of(cls, run: Run, created: str) -> "RunLabel":
        """The label of a new folder for the run."""
        generations = run.model_dump(include={"generation", "parent_generation"})
        named = run.model_dump(include={"run_id", "seed", "identity"})
        return cls(**named, **generations, parent=run.parent_run_id, created=created)

    @property
    def key(self) -> tuple[str, str]:
        """What tells the run from every other in the workspace."""
        return self.run_id, self.generation


class RunState(Settings):
    """How the latest attempt at a run ended, and where each attempt ran."""

    fault: State | None = None
    cause: str = ""
    diverged_at: int | None = None
    """The step at which training diverged. That holds for good, but only for a study that asks for the step."""
    attempts: tuple[dict[str, Any], ...] = ()
    warnings: tuple[str, ...] = ()
    redo: tuple[int, ...] = ()
    """The steps whose checkpoints are damaged and needed."""
    unprobed: tuple[int, ...] = ()
    """The steps whose checkpoints a probe found damaged. A probe trains nothing, so they are left out."""
    reached: int | None = None
    """For a run that came in a pack, the step at which it was finished there, or 0 if it was not."""


class PackNote(Settings):
    """What a pack says in place of the samples that it leaves out."""

    without_samples: tuple[EvalKey, ...]
    variances: dict[str, float]
    """The sampling variances of the contrasts that it is a side of, by `variance_key`."""


class _EvaluationEntry(NamedTuple):
    time: float
    stage_files: list[str]


def stage_files(record: Mapping[str, Any]) -> dict[str, str]:
    """The files of an evaluation's samples and scores, relative to its run. A further metric has none."""
    return {kind: f"stages/{record['step']:09d}-{name}.json" for kind, name in record.get("stages", {}).items()}


def _evaluation_entry(record: Mapping[str, Any]) -> _EvaluationEntry:
    return _EvaluationEntry(record["time"], list(stage_files(record).values()))


def _eval_key_of(file: str) -> EvalKey:
    step, _, name = file.removesuffix(".json").partition("-")
    return int(step), name


class RunFolder:
    """Reads and writes the files of one run."""

    def __init__(self, store: Store, path: str, label: RunLabel | None = None) -> None:
        self.store = store
        self.path = path
        self.journal = Journal(store, f"{path}/journal")
        if label is not None:
            self.label = label

    @cached_property
    def label(self) -> RunLabel:
        """Which run the folder holds."""
        return RunLabel.model_validate(self.store.read_json(f"{self.path}/{RUN_FILE}"))

    def state(self) -> RunState:
        """The run's attempts, warnings and last fault."""
        lost = "The run's results stand, without the list of its attempts. `langdit sweep run` writes it again."
        return RunState.model_validate(self.store.read_json_if_valid(f"{self.path}/{STATE_FILE}", lost) or {})

    def update_state(self, **changes: Any) -> None:
        """Changes some fields of the run's state."""
        self.store.write_json(f"{self.path}/{STATE_FILE}", self.state().model_dump() | changes, indent=1)

    def repair_state(self) -> None:
        """Writes a damaged state.json again. The last checkpoint still says which code trained the run."""
        if STATE_FILE not in self.store.children(self.path):
            return
        if self.store.read_json_if_valid(f"{self.path}/{STATE_FILE}") is not None:
            return
        attempts = []
        for step in self.checkpoint_steps()[-1:]:
            described = self.store.read_json_if_valid(f"{self.checkpoint_path(step)}/spec.json") or {}
            if code := {key: value for key, value in described.items() if key.startswith("code_")}:
                attempts.append(code | {"trains": True, "time": 0, "data_checksum": None})
        self.update_state(attempts=attempts)

    def progress(self) -> dict[str, Any]:
        """The step, phase and time that the run last reported. Empty if it never has."""
        return self.store.read_json_if_valid(f"{self.path}/progress.json") or {}

    def write_progress(self, step: int, phase: str) -> None:
        """Reports what the run is doing, for the progress view and `status`."""
        self.store.write_json(f"{self.path}/progress.json", {"step": step, "phase": phase, "time": time.time()})

    @property
    def log_url(self) -> str:
        """The location of the run's log."""
        return self.store.url(f"{self.path}/log.txt")

    def log(self, message: str) -> None:
        """Adds a line to the run's log."""
        earlier = b""
        with suppress(FileNotFoundError):
            earlier = self.store.read(f"{self.path}/log.txt")
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S UTC', time.gmtime())}  {without_credentials(message)}\n"
        self.store.write(f"{self.path}/log.txt", earlier + line.encode(errors="backslashreplace"))

    def warn(self, message: str) -> None:
        """Logs a message that the sweep's terminal shows too."""
        self.log(f"warning: {message}")
        self.update_state(warnings=(*self.state().warnings, message))

    def record_divergence(self, step: int, cause: str) -> None:
        """Marks the run as diverged at a step, so that it is never tried again."""
        self.log(f"Diverged: {cause}")
        self.update_state(diverged_at=step)

    def checkpoint_path(self, step: int) -> str:
        """The folder of a step's checkpoint, in the store."""
        return f"{self.path}/checkpoints/step-{step:09d}"

    def checkpoint_steps(self) -> list[int]:
        """The steps that have a whole checkpoint, in order. A checkpoint's manifest is written last."""
        names = self.store.files(f"{self.path}/checkpoints")
        return [int(found[1]) for name in names if (found := re.fullmatch(r"step-(\d+)/manifest\.json", name))]

    def protected_steps(self) -> set[int]:
        """The steps whose checkpoints are never pruned."""
        names = (name.removesuffix(".json") for name in self.store.files(f"{self.path}/keep"))
        return {int(name) for name in names if name.isdigit()}

    def protect(self, steps: Iterable[int]) -> None:
        """Marks checkpoints as never to be pruned. One file each, so that two sweeps cannot overwrite each other."""
        for step in set(steps) - self.protected_steps():
            self.store.write_json(f"{self.path}/keep/{step:09d}.json", {})

    def prune(self) -> None:
        """Deletes all checkpoints but the protected ones and the last two: one to resume from, and one in reserve."""
        kept = self.protected_steps() | set(self.checkpoint_steps()[-2:])
        for name in self.store.children(f"{self.path}/checkpoints"):
            step = name.removeprefix("step-")
            if step.isdigit() and int(step) not in kept:
                self.store.delete(self.checkpoint_path(int(step)))

    def set_aside_checkpoint(self, step: int, with_evaluations: bool = True) -> None:
        """Moves a damaged checkpoint to `damaged/`, by default with its evaluations, so that it is trained again."""
        target = f"{self.path}/damaged/step-{step:09d}-{timestamp()}"
        if with_evaluations:
            for kind in ("evaluations", "stages"):
                for name in self.store.files(f"{self.path}/{kind}"):
                    if name.startswith(f"{step:09d}-"):
                        self.store.move(f"{self.path}/{kind}/{name}", f"{target}/{kind}-{name.partition('-')[2]}")
        if self.store.files(self.checkpoint_path(step)):  # An attempt that was killed may have moved it.
            self.store.move(self.checkpoint_path(step), f"{target}/checkpoint")
        self.allow_probes(step)

    def allow_probes(self, step: int) -> None:
        """Forgets that a probe found the step's checkpoint damaged."""
        unprobed = self.state().unprobed
        if step in unprobed:
            self.update_state(unprobed=[each for each in unprobed if each != step])

    def _result_path(self, kind: str, step: int, name: str) -> str:
        return f"{self.path}/{kind}/{step:09d}-{name}.json"

    def _evaluations(self) -> tuple[dict[EvalKey, float], set[EvalKey]]:
        """The times of the evaluations that count, and those to make again because their samples are damaged."""
        again = "That evaluation does not count. `langdit sweep run` makes it again."
        records = self.store.records(f"{self.path}/evaluations", EVALUATION_FILE, _evaluation_entry, again)
        entries = {_eval_key_of(name): entry for name, entry in records.items() if entry}
        truncated = set()
        if entries:
            truncated = {f"stages/{name}" for name in self.store.truncated_json_files(f"{self.path}/stages")}
        # Without its checkpoint an evaluation cannot be made again, so then its figures stand.
        checkpoints = self.checkpoint_steps() if truncated else []
        to_redo = set()
        for (step, name), entry in entries.items():
            for file in sorted(truncated.intersection(entry.stage_files)):
                if step in checkpoints:
                    to_redo.add((step, name))
                    warn_of_damage(self.store.url(f"{self.path}/{file}"), again)
        return {key: entry.time for key, entry in entries.items() if key not in to_redo}, to_redo

    def evaluation_times(self) -> dict[EvalKey, float]:
        """When each of the run's evaluations was made."""
        return self._evaluations()[0]

    def eval_keys(self) -> set[EvalKey]:
        """The evaluations that the run has, whichever study asked for them."""
        return set(self.evaluation_times())

    def set_aside_evaluations_without_samples(self) -> None:
        """Sets aside evaluations with damaged samples, before their stages are made again with perhaps fewer."""
        for eval_key in self._evaluations()[1]:
            self.set_aside_evaluation(eval_key)

    def set_aside_evaluation(self, eval_key: EvalKey) -> None:
        """Moves an evaluation to `damaged/`, so that it is made again."""
        step, name = eval_key
        target = f"{self.path}/damaged/evaluation-{step:09d}-{name}-{timestamp()}.json"
        self.store.move(self._result_path("evaluations", step, name), target)

    def evaluation(self, eval_key: EvalKey) -> dict[str, Any]:
        """The stored record of an evaluation or a further metric."""
        return self.store.read_json(self._result_path("evaluations", *eval_key))

    def write_evaluation(self, eval_key: EvalKey, record: Mapping[str, Any]) -> None:
        """Stores the record of an evaluation or a further metric."""
        self.store.write_json(self._result_path("evaluations", *eval_key), record)

    def stage(self, step: int, name: str) -> dict[str, Any] | None:
        """A stored stage of an evaluation, or None if it is missing or damaged."""
        return self.store.read_json_if_valid(self._result_path("stages", step, name))

    def write_stage(self, step: int, name: str, stage: Mapping[str, Any]) -> None:
        """Stores a stage of an evaluation."""
        self.store.write_json(self._result_path("stages", step, name), stage)

    def pack_notes(self) -> list[PackNote]:
        """The notes of the packs that brought this run without samples."""
        lost = "Intervals with this run do not allow for sampling error. Delete it, and unpack its pack again."
        return list(
            filter(None, self.store.records(f"{self.path}/packed", PACK_NOTE, PackNote.model_validate, lost).values())
        )

    def _stage_rows(self, eval_key: EvalKey, file: str, count: int) -> list[dict[str, Any]]:
        """All of an evaluation's rows or none, since a part would pass for the whole."""
        stage = self.store.read_json_if_valid(f"{self.path}/{file}")
        if stage and len(stage["rows"]) >= count:
            return list(stage["rows"][:count])
        if any(eval_key in note.without_samples for note in self.pack_notes()):
            return []
        consequence = "Its samples are left out."
        if eval_key[0] in self.checkpoint_steps():
            record = self.store.url(self._result_path("evaluations", *eval_key))
            consequence += f" To make them again, move {record} elsewhere and give `langdit sweep run`."
        warn_of_damage(self.store.url(f"{self.path}/{file}"), consequence, "damaged or missing")
        return []

    def samples(self, eval_key: EvalKey, *, token_ids: bool = True) -> list[dict[str, Any]]:
        """An evaluation's samples with their scores. A further metric has none."""
        record = self.evaluation(eval_key)
        files = stage_files(record)
        if not files:
            return []
        count = record["settings"]["samples"]
        scored = self._stage_rows(eval_key, files["scores"], count)
        if not token_ids:
            return [{"sample_id": index, **score} for index, score in enumerate(scored)]
        drawn = self._stage_rows(eval_key, files["samples"], count)
        return [
            {"sample_id": index, "token_ids": row["token_ids"], **score}
            for index, (row, score) in enumerate(zip(drawn, scored, strict=False))
        ]

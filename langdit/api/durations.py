"""How long runs will take: by the like runs that a workspace has measured, or else by an assumed rate."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from statistics import fmean
from typing import Any, NamedTuple

from langdit.config.evaluations import Evaluation
from langdit.config.settings import ResourceSettings
from langdit.sweep.plan import SweepPlan
from langdit.sweep.run import PendingEval, Run
from langdit.text import listed
from langdit.workspace.run_folders.status import RunStatus, run_status
from langdit.workspace.workspace import Workspace

_GPU_FLOPS = 310e12
_CORE_FLOPS = 45e9
_NARROW_CORE_FLOPS = 12e9
_NARROW_WIDTH = 128
_shape = itemgetter(
    *("formulation.name", "model.width", "model.depth", "model.vocab_rows"),
    *("data.length", "train.batch", "train.precision"),
)
_RESOURCES = ("workers", "threads", "compile", "gpu_share")
"""Like runs agree in their shape, their kind of device and these."""
_UNSCALED = ("scorer", "nelbo_rows", "ode_rows", "ode_steps")
"""An evaluation says nothing of the time of one that differs in any of these."""
_MOST_READ = 6


class Rate(NamedTuple):
    """One worker's training speed, and where that figure comes from."""

    flops_per_second: float
    source: str

    @property
    def is_assumed(self) -> bool:
        """Whether neither the user nor a like run has given it."""
        return self.source.startswith("assumed")


class Duration(NamedTuple):
    """The seconds that some work takes one worker."""

    training: float
    evaluation: float | None
    """With metrics and probes. None if no like run has been evaluated, so that it is not known."""

    @property
    def total(self) -> float:
        """All of it that is known."""
        return self.training + (self.evaluation or 0)


@dataclass(frozen=True)
class _Timing:
    """What one run measured, in the seconds of one worker."""

    device_name: str
    flops: float
    training: float
    evaluations: dict[Evaluation, float]
    """What each took with all of its samples, even if it only added to those of a smaller one."""
    extras: dict[str, float]
    """What each further metric and probe took, by its id."""


def _without_samples(evaluation: Evaluation) -> Evaluation:
    return evaluation.model_copy(update={"samples": 0})


def _extra_id(record_id: str) -> str:
    """A further metric's record is named after its evaluation too."""
    return record_id.rpartition(".")[2]


def _timing(records: Sequence[Mapping[str, Any]], device_name: str, workers: int) -> _Timing | None:
    evaluated = sorted((each for each in records if "cost" in each), key=lambda each: each["settings"]["samples"])
    last = max((each["cost"] for each in evaluated), key=lambda cost: cost["flops"], default=None)
    if last is None or not last["train_seconds"]:
        return None
    so_far: dict[tuple[int, Evaluation], float] = defaultdict(float)
    evaluations = {}
    for record in evaluated:
        evaluation = Evaluation.model_validate(record["settings"])
        growing = record["step"], _without_samples(evaluation)
        so_far[growing] += record["cost"]["eval_seconds"] * workers
        evaluations[evaluation] = so_far[growing]
    extras = {_extra_id(each["id"]): each["seconds"] * workers for each in records if "seconds" in each}
    return _Timing(device_name, last["flops"], last["train_seconds"] * workers, evaluations, extras)


def _assumed_rate(run: Run) -> Rate:
    if run.resources.device == "cuda":
        return Rate(_GPU_FLOPS, "assumed: an H200's at the paper scale, which a smaller model may be far below")
    if run.settings["model.width"] < _NARROW_WIDTH:
        return Rate(_NARROW_CORE_FLOPS * run.resources.threads, f"assumed for a CPU at a width under {_NARROW_WIDTH}")
    return Rate(_CORE_FLOPS * run.resources.threads, f"assumed for a CPU at a width of {_NARROW_WIDTH} or more")


def _evaluation_seconds(evaluation: Evaluation, stored_samples: int, timings: Iterable[_Timing]) -> float | None:
    """By the most similar evaluations, in proportion to the samples that are not stored yet and to their steps."""

    def distance(other: Evaluation) -> tuple[bool, int]:
        return _without_samples(other) != _without_samples(evaluation), abs(other.samples - evaluation.samples)

    measured = [
        (other, seconds)
        for timing in timings
        for other, seconds in timing.evaluations.items()
        if all(getattr(other, name) == getattr(evaluation, name) for name in _UNSCALED)
    ]
    if not measured:
        return None
    nearest = min((other for other, _ in measured), key=distance)
    seconds = fmean(seconds for other, seconds in measured if other == nearest)
    return seconds * max(evaluation.samples - stored_samples, 0) * evaluation.nfe / (nearest.samples * nearest.nfe)


def _stored_samples(records: Iterable[Mapping[str, Any]], pending: PendingEval) -> int:
    """The most samples that a run has of an evaluation which is otherwise the pending one."""
    settings = [each["settings"] for each in records if "cost" in each and each["step"] == pending.step]
    wanted = _without_samples(pending.evaluation)
    alike = [each for each in map(Evaluation.model_validate, settings) if _without_samples(each) == wanted]
    return max((each.samples for each in alike), default=0)


class DurationEstimator:
    """Estimates the time of runs from a workspace as it is now. It reads a few like runs for each variant."""

    def __init__(self, workspace: Workspace, plans: Sequence[SweepPlan] | None = None) -> None:
        """`plans` are those whose runs it may go by. By default they are all studies', the latest first."""
        if plans is None:
            studies = workspace.studies.all() if workspace.exists else []
            plans = [plan for study in sorted(studies, key=lambda each: -each.last_run) for plan in study.plans]
        # A continued run's time is not all its own, and a short run's start weighs too much.
        runs = {run.key: run for plan in plans for run in plan.runs if workspace.exists and not run.parent_run_id}
        self._recorded = sorted(runs.values(), key=lambda run: -run.last_step)
        self._workspace = workspace
        self._timings: dict[tuple[object, ...], _Timing | None] = {}
        self._like: dict[tuple[object, ...], list[_Timing]] = {}

    def _timing_for(self, measured: Run, resources: ResourceSettings) -> _Timing | None:
        """What a run measured, if it trained on these resources."""
        key = measured.key, resources
        if key not in self._timings:
            self._timings[key] = self._read_timing(measured, resources)
        return self._timings[key]

    def _read_timing(self, measured: Run, resources: ResourceSettings) -> _Timing | None:
        folder = self._workspace.find_run(measured)
        if folder is None:
            return None
        # What other studies have added to the folder since is left out, so that they change no study's `status`.
        times = folder.evaluation_times()
        last = max((times[key] for key in times.keys() & measured.required_evals.keys()), default=-math.inf)
        eval_keys = [key for key, made in times.items() if made <= last or key in measured.wanted_probes]
        attempts = [each for each in folder.state().attempts if each["trains"] and each["time"] <= last]
        # A study holds its last command's resources, and the attempts say what each run really had.
        asked = measured.resources.model_dump() | {"device_name": measured.resources.device}
        used = [asked | attempt for attempt in attempts] or [asked]
        for each in used:
            is_same_device = (each["device_name"] == "cpu") == (resources.device == "cpu")
            if not is_same_device or any(each[name] != getattr(resources, name) for name in _RESOURCES):
                return None
        records = [folder.evaluation(eval_key) for eval_key in sorted(eval_keys)]
        return _timing(records, used[-1]["device_name"], resources.workers)

    def _first_timings(self, runs: Iterable[Run], resources: ResourceSettings) -> list[_Timing]:
        return list(islice(filter(None, (self._timing_for(run, resources) for run in runs)), _MOST_READ))

    def _like_runs(self, run: Run) -> list[_Timing]:
        """Those of the same variant, or without any those of the same shape."""
        key = run.variant_key, run.resources
        if key not in self._like:
            own = (other for other in self._recorded if other.variant_key == run.variant_key)
            alike = (other for other in self._recorded if _shape(other.settings) == _shape(run.settings))
            self._like[key] = self._first_timings(own, run.resources) or self._first_timings(alike, run.resources)
        return self._like[key]

    def rate(self, run: Run) -> Rate:
        """The rate that the user gave, or else that of like runs, or else an assumed one."""
        if tokens_per_second := run.resources.tokens_per_s:
            tokens_per_step = run.settings["train.batch"] * run.settings["data.length"]
            return Rate(tokens_per_second * run.step_flops / tokens_per_step, "from resources.tokens_per_s")
        timings = self._like_runs(run)
        if not timings:
            return _assumed_rate(run)
        devices = listed(list(dict.fromkeys(each.device_name for each in timings)))
        flops_per_second = sum(each.flops for each in timings) / sum(each.training for each in timings)
        return Rate(flops_per_second, f"measured in this workspace's like runs, on {devices}")

    def whole(self, run: Run) -> Duration:
        """The time of a run from its start."""
        return self.still_lacking(run, RunStatus("new"))

    def left(self, run: Run) -> Duration:
        """The time of what a run lacks now."""
        folder = self._workspace.find_run(run) if self._workspace.exists else None
        return self.still_lacking(run, run_status(run, folder))

    def still_lacking(self, run: Run, now: RunStatus) -> Duration:
        """The time of what a run lacks when it has this status."""
        if now.status in ("done", "diverged"):
            return Duration(0, 0)
        steps = max(run.furthest_step - max(now.step, run.first_step), 0)
        training = steps * run.step_flops / self.rate(run).flops_per_second
        return Duration(training, self._missing_evaluations(run, now))

    def _missing_evaluations(self, run: Run, now: RunStatus) -> float | None:
        """The seconds of the evaluations, metrics and probes that a run lacks, if like runs tell them."""
        timings = self._like_runs(run)
        missing = {key: each for key, each in run.required_evals.items() if key not in now.eval_keys}
        folder = self._workspace.find_run(run) if now.eval_keys else None
        records = [folder.evaluation(eval_key) for eval_key in now.eval_keys] if folder else []
        evaluations = [each for each in missing.values() if each.metric is None]
        seconds = [
            _evaluation_seconds(each.evaluation, _stored_samples(records, each), timings) for each in evaluations
        ]
        if None in seconds:
            return None
        extras = {name: taken for timing in timings for name, taken in timing.extras.items()}
        lacking = (missing.keys() | run.wanted_probes.keys()) - now.eval_keys
        seconds += [extras.get(_extra_id(record_id)) for _, record_id in lacking]
        return sum(filter(None, seconds))

"""A run as it is asked for. What it must evaluate and keep, and with which plugins, is derived here alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from langdit.config.dotted import nest
from langdit.config.evaluations import Evaluation
from langdit.config.identity import data_key
from langdit.config.settings import ResourceSettings, RunSpec
from langdit.registry import table as registry
from langdit.registry.kinds import KINDS
from langdit.registry.metrics import METRICS, Metric
from langdit.values import Settings

EvalKey = tuple[int, str]
"""One stored result of a run: its step and its fingerprint."""


def metric_key(eval_key: EvalKey, metric: Metric) -> EvalKey:
    return eval_key[0], f"{eval_key[1]}.{metric.id}"


def spec_from(settings: Mapping[str, Any], digests: Iterable[str]) -> RunSpec:
    """It needs the plugins of the run's identity. The parts of evaluations are left out, so it needs no others."""
    kinds = [kind for kind in KINDS.values() if not kind.shapes_the_run]
    left_out = [setting for kind in kinds for setting in (kind.chosen_by, kind.options_at)]
    if settings["report.metric"] not in METRICS:
        left_out += ["report.metric", "report.margin"]
    kept = {key: value for key, value in settings.items() if not key.startswith(tuple(left_out))}
    with registry.preferring(digests):
        return RunSpec.model_validate(nest(kept))


class PendingEval(NamedTuple):
    """An evaluation at a step, or a further metric of one."""

    step: int
    evaluation: Evaluation
    metric: Metric | None = None


class MicroBatchSizing(Settings):
    """The largest model of a sweep, from which its one micro-batch is chosen."""

    name: str
    row_bytes: int
    parameters: int


class Run(Settings):
    """One variant at one seed. Its settings are plain values, so storing, sending and reading it needs no plugin."""

    sweep: str
    scale: str
    variant: str
    seed: int
    run_id: str
    variant_key: str
    base_variant: str
    grid: str
    role: str
    rung: int | None
    change: str
    parameters: int
    parent_variant: str | None
    parent_run_id: str | None
    settings: dict[str, Any]
    content_hashes: dict[str, str]
    last_step: int
    evaluated_steps: tuple[int, ...]
    evaluations: tuple[Evaluation, ...]
    # Records of format 1 end here.
    metrics: tuple[Metric, ...] = ()
    """Those beyond the ones that every evaluation has."""
    identity: dict[str, Any] = {}  # noqa: RUF012
    plugin_ids: tuple[str, ...] = ()
    """The plugins of its identity."""
    continued_at: tuple[int, ...] = ()
    """The steps that other variants continue from."""
    uses_nfe: bool = True
    step_flops: float = 0
    call_flops: float | None = None
    choice_flops: float = 0
    """With `call_flops`, as in a `ModelCost`."""
    compared_steps: tuple[int, ...] = ()
    """Those that the sweep's tables read. The others only draw curves."""
    size: str = ""
    variant_label: str = ""
    """What tables call it, if not by its name."""
    ladder_length: int | None = None
    """The rungs of its ladder, whether or not the sweep runs them all."""
    sizing: MicroBatchSizing | None = None
    others: tuple[Run, ...] = ()
    """Other variants of the command that are this same run. One attempt serves them all."""
    earlier_slots: tuple[EvalKey, ...] = ()
    """Evaluations that earlier commands asked of this variant."""
    earlier_metrics: tuple[Metric, ...] = ()
    current: bool = True
    """False once the variant's settings have changed, and another run stands for it."""

    @property
    def label(self) -> str:
        return f"{self.variant} seed {self.seed}"

    @property
    def address(self) -> tuple[str, str, str, int, str]:
        return self.sweep, self.scale, self.variant, self.seed, self.run_id

    @property
    def first_step(self) -> int:
        return int(self.settings.get("train.continue_from.step", 0))

    @property
    def final_step(self) -> int:
        """As far as anyone wants it trained."""
        return max(run.last_step for run in (self, *self.others))

    @property
    def data_key(self) -> str:
        return data_key(self.identity)

    @property
    def resources(self) -> ResourceSettings:
        return ResourceSettings.model_validate(nest(self.settings)["resources"])

    @property
    def early_evaluations(self) -> tuple[Evaluation, ...]:
        """The evaluations as they are made at steps that only draw curves."""
        most = self.settings.get("eval.early_samples")
        return tuple(
            each.model_copy(update={"samples": most}) if most and most < each.samples else each
            for each in self.evaluations
        )

    @property
    def required_evals(self) -> dict[EvalKey, PendingEval]:
        """By step, with each evaluation before its further metrics."""
        found = {}
        for run in (self, *self.others):
            for full, early in zip(run.evaluations, run.early_evaluations, strict=True):
                # A distance depends on the number of samples, so fewer would bend its curve.
                early_metrics = [each for each in run.metrics if early is full or each.stage != "features"]
                at_compared, at_others = (full, full.id, run.metrics), (early, early.id, early_metrics)
                for step in run.evaluated_steps:
                    evaluation, name, metrics = at_compared if step in run.compared_steps else at_others
                    found[step, name] = PendingEval(step, evaluation)
                    found |= {metric_key((step, name), each): PendingEval(step, evaluation, each) for each in metrics}
        return dict(sorted(found.items(), key=lambda entry: entry[1].step))

    @property
    def required_steps(self) -> list[int]:
        return sorted({step for run in (self, *self.others) for step in run.evaluated_steps})

    @property
    def kept_steps(self) -> set[int]:
        """Those that are evaluated, stopped at, continued from or named in `resources.keep`."""
        named = ((run.last_step, *run.continued_at, *run.resources.keep) for run in (self, *self.others))
        return set(self.required_steps).union(*named)

    def sampling_flops(self, calls: float) -> float | None:
        """Of one sample. None for a model that has no formula."""
        if self.call_flops is None:
            return None
        return int(self.settings["data.length"]) * (calls * self.call_flops + self.choice_flops)

    def plugins_for(self, due: PendingEval) -> tuple[str, ...]:
        """All that a process may have loaded when it computes this, in the order of loading."""
        further = due.evaluation.sampler_plugin, due.metric.plugin_id if due.metric else None
        return tuple(dict.fromkeys([*self.plugin_ids, *filter(None, further)]))

    def spec(self) -> RunSpec:
        return spec_from(self.settings, self.identity.get("plugins", ()))

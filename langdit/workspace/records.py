"""What a sweep asked for, stored so that its results can be read without the sweep file or the corpus."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from langdit.spec.dotted import flatten
from langdit.spec.identity import Evaluation
from langdit.spec.sweep import Sweep, Trial
from langdit.spec.values import Settings
from langdit.workspace.run import Slot


class TrialRecord(Settings):
    """One variant at one seed. Settings are plain values, so reading it needs no plugin."""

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
    pins: dict[str, str]
    last_step: int
    evaluated_steps: tuple[int, ...]
    evaluations: tuple[Evaluation, ...]
    earlier_slots: tuple[Slot, ...] = ()
    """Evaluations that earlier commands asked of this trial."""
    current: bool = True
    """False once the variant's settings have changed, and another run stands for it."""

    @property
    def slots(self) -> list[Slot]:
        ids = [evaluation.id for evaluation in self.evaluations]
        return [(step, evaluation_id) for step in self.evaluated_steps for evaluation_id in ids]

    @property
    def address(self) -> tuple[str, str, str, int, str]:
        return self.sweep, self.scale, self.variant, self.seed, self.run_id


class SweepRecord(Settings):
    name: str
    scale: str
    time: float
    variant_keys: dict[str, str]
    contents: dict[str, str]
    trials: tuple[TrialRecord, ...]


def trial_record(sweep: Sweep, trial: Trial) -> TrialRecord:
    variant, parent = trial.variant, trial.variant.parent
    return TrialRecord(
        sweep=sweep.name,
        scale=sweep.scale,
        variant=variant.name,
        seed=trial.seed,
        run_id=trial.run_id,
        variant_key=variant.key,
        base_variant=variant.base_name,
        grid=variant.grid_label,
        role=variant.role,
        rung=variant.rung,
        change=variant.change,
        parameters=variant.parameters,
        parent_variant=parent.name if parent else None,
        parent_run_id=parent.run_id(trial.seed) if parent else None,
        settings=flatten(variant.spec),
        pins=dict(variant.pins),
        last_step=variant.spec.train.last_step,
        evaluated_steps=variant.spec.evaluated_steps,
        evaluations=variant.evaluations,
    )


def with_history(trials: Iterable[TrialRecord], records: Sequence[SweepRecord]) -> list[TrialRecord]:
    """Each trial with the other evaluations that were ever asked of it."""
    asked: dict[object, set[Slot]] = defaultdict(set)
    for record in records:
        for trial in record.trials:
            asked[trial.address].update(trial.slots)
    return [
        trial.model_copy(update={"earlier_slots": tuple(sorted(asked[trial.address] - set(trial.slots)))})
        for trial in trials
    ]


def merged_trials(records: Sequence[SweepRecord]) -> list[TrialRecord]:
    """Every trial on record, oldest first. Seeds and `--only` add up; changed settings supersede."""
    latest = {(record.name, record.scale): record for record in records}
    trials = {trial.address: trial for record in records for trial in record.trials}
    return [
        trial.model_copy(
            update={"current": latest[trial.sweep, trial.scale].variant_keys.get(trial.variant) == trial.variant_key}
        )
        for trial in with_history(trials.values(), records)
    ]

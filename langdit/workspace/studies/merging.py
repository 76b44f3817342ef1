"""The runs of several studies as one list, for `analysis.load` and MLflow. No study is read this way."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from langdit.sweep.plan import SweepPlan
from langdit.sweep.run import Run
from langdit.workspace.studies.record import Study


def merged(runs: Iterable[Run]) -> list[Run]:
    """Each run once, as it was last asked for. Its `others` are the earlier requests, which add their evaluations."""
    requests: dict[object, list[Run]] = {}
    for run in runs:
        requests.setdefault((run.address, run.generation), []).append(run)
    return [last.model_copy(update={"others": tuple(earlier)}) for *earlier, last in requests.values()]


def _variant_keys(plan: SweepPlan) -> set[tuple[str, str]]:
    """Each variant's name and key, as the plan has them after any search."""
    return {(run.variant, run.variant_key) for run in plan.whole.runs}


@dataclass(frozen=True)
class RecordedRuns:
    """Every run of a workspace's studies."""

    current: list[Run]
    """The runs of each sweep as it was last run. Seeds and `--only` add up."""
    superseded: list[Run]
    """Those whose variant was later run with other settings, or retrained."""

    @property
    def all(self) -> list[Run]:
        """The superseded runs, and then the current ones."""
        return [*self.superseded, *self.current]

    @classmethod
    def of(cls, studies: Sequence[Study]) -> "RecordedRuns":
        """Merges the studies in the order in which they last ran."""
        plans = [plan for study in sorted(studies, key=lambda study: study.last_run) for plan in study.plans]
        requests = []
        for plan in plans:
            # A round of samples replaces a run's evaluations, and the earlier ones are results too.
            for number, added in enumerate(plan.rounds):
                if added.samples:
                    requests += replace(plan, rounds=plan.rounds[:number]).runs
            requests += plan.runs
        latest_keys = {(plan.name, plan.scale): _variant_keys(plan) for plan in plans}
        latest_generations = {run.address: run.generation for run in requests}
        recorded = cls([], [])
        for run in merged(requests):
            has_latest_settings = (run.variant, run.variant_key) in latest_keys[run.sweep, run.scale]
            is_current = has_latest_settings and latest_generations[run.address] == run.generation
            (recorded.current if is_current else recorded.superseded).append(run)
        return recorded

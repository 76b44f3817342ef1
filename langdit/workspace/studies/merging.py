"""The runs of several studies as one list, for `analysis.load` and MLflow. No study is read this way."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from langdit.sweep.plan import SweepPlan
from langdit.sweep.run import Run
from langdit.workspace.studies.record import Study


def merged(runs: Iterable[Run]) -> list[Run]:
    """Each run once, as it was last asked for. Its `others` are the earlier requests, which add their evaluations."""
    requests: dict[object, list[Run]] = {}
    for run in runs:
        requests.setdefault((run.address, run.generation), []).append(run)
    return [last.model_copy(update={"others": tuple(earlier)}) for *earlier, last in requests.values()]


def _current_keys(plans: Iterable[SweepPlan]) -> set[tuple[str, str, str, str]]:
    """The sweep, scale, name and key of each variant, as the last of the plans to have that sweep gives them.

    A plan that has not ended a variant's search leaves current what the same search gave before.
    """
    latest: dict[tuple[str, str], dict[object, set[tuple[str, str, str, str]]]] = {}
    for plan in plans:
        before = latest.get((plan.name, plan.scale), {})
        now = latest[plan.name, plan.scale] = {}
        for run in plan.whole.runs:
            own = plan.variants[run.tuning_for or run.variant]
            variant = own.variant, own.variant_key, own.search
            inherited = before.get(variant, ()) if plan.is_searching(own.variant) else ()
            now.setdefault(variant, set(inherited)).add((plan.name, plan.scale, run.variant, run.variant_key))
    return {key for by_variant in latest.values() for keys in by_variant.values() for key in keys}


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
        requests = [run for plan in plans for version in plan.versions for run in version.runs]
        current_keys = _current_keys(plans)
        latest_generations = {run.address: run.generation for run in requests}
        recorded = cls([], [])
        for run in merged(requests):
            has_latest_settings = (run.sweep, run.scale, run.variant, run.variant_key) in current_keys
            is_current = has_latest_settings and latest_generations[run.address] == run.generation
            (recorded.current if is_current else recorded.superseded).append(run)
        return recorded

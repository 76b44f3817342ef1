"""What a plan will cost beyond the runs that it has: the rest of its searches, and the rounds of its `until` rule."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from langdit.api.durations import DurationEstimator
from langdit.api.study_lookup import with_finished_rounds
from langdit.api.study_update import with_generations
from langdit.config.adaptive import Round, Until
from langdit.sweep.plan import SweepPlan, distinct_runs
from langdit.sweep.run import Run
from langdit.workspace.run_folders.status import run_status
from langdit.workspace.workspace import Workspace

if TYPE_CHECKING:
    from langdit.stats.adaptive import Forecast
    from langdit.stats.findings import Findings

Work = dict[tuple[object, ...], float]
"""One worker's seconds for each piece of work, under a key that is equal wherever that work is shared."""


def _has_results(workspace: Workspace, runs: Iterable[Run]) -> bool:
    """Reading results takes pandas, which a plan without any need not wait for."""
    return workspace.exists and any(run_status(run, workspace.find_run(run)).eval_keys for run in runs)


def with_settled_searches(workspace: Workspace, plan: SweepPlan) -> SweepPlan:
    """The plan with the rounds of its searches that stored results decide already, as `sweep run` would add them."""
    while any(map(plan.is_searching, plan.selected)) and _has_results(workspace, plan.runs):
        from langdit.api.summary import read_searches
        from langdit.stats.tuning import next_search_round

        added = next_search_round(plan, read_searches(workspace, plan))
        if added is None:
            break
        (plan,) = with_generations(workspace, [plan.with_round(added)])
    return plan


def search_at_its_cap(plan: SweepPlan, estimator: DurationEstimator) -> dict[str, Any]:
    """A tuned plan's searches as they stand, and the most that they can add."""
    searches = {name: run.search for name, run in plan.selected.items() if run.search}
    further: dict[str, list[Run]] = {}
    for name in filter(plan.is_searching, searches):
        search = searches[name]
        run = plan.variants[name]
        values = min(search.max_values, len(search.values)) - len(plan.tried_values[name])
        further[run.variant_key] = [run.tuning_run(search.own, seed) for seed in search.seeds] * values
    runs = [run for own in further.values() for run in own]
    return {
        "sweep": plan.name,
        **next(iter(searches.values())).model_dump(include={"setting", "seeds", "max_values"}),
        "tried": {name: sorted(plan.tried_values[name]) for name in searches},
        "chosen": {name: plan.chosen_values.get(name) for name in searches},
        "runs": len(runs),
        "hours": sum(estimator.whole(run).training for run in runs) / 3600,
    }


def _samples_drawn(plan: SweepPlan) -> int:
    required = [pending for run in distinct_runs([plan]) for pending in run.required_evals.values()]
    return sum(pending.evaluation.samples for pending in required if pending.metric is None)


def until_at_its_caps(plan: SweepPlan, rule: Until, estimator: DurationEstimator) -> dict[str, Any]:
    """The most that `until` can add to a plan as it stands. A value that is yet to be chosen changes no cost."""
    own_values = {name: run.search.own for name, run in plan.variants.items() if run.search and plan.is_searching(name)}
    plan = plan.with_round(Round(chosen=own_values))
    seeds = {name: max(plan.seed_counts[name], rule.max_seeds) for name in plan.selected}
    samples = {name: max(plan.sample_counts[name], rule.max_samples) for name in plan.selected}
    largest = plan.with_round(Round(seeds=seeds, samples=samples))
    present = {run.run_id for run in plan.runs}
    added = [run for run in distinct_runs([largest]) if run.run_id not in present]
    return {
        "sweep": plan.name,
        **rule.model_dump(),
        "runs": len(added),
        "samples": _samples_drawn(largest) - _samples_drawn(plan),
        "flops": sum(run.training_flops for run in added),
        "disk_bytes": sum(run.disk_bytes for run in added),
        "hours": sum(estimator.whole(run).training for run in added) / 3600,
    }


@dataclass(frozen=True)
class CostedForecast:
    """A sweep's forecast of seeds, with all the work that is then left to do."""

    plan: SweepPlan
    findings: "Findings"
    forecast: "Forecast"
    likely: Work
    pessimistic: Work


def _work_up_to(plan: SweepPlan, counts: Mapping[str, float], estimator: DurationEstimator) -> Work:
    """What the plan lacks, and further seeds up to each variant's count."""
    work: Work = {}
    for run in plan.runs_with_awaited:
        pieces: Work = {(run.run_id, plan.awaits(run)): estimator.left(run).total}
        if not run.tuning_for and (more := counts[run.variant] - plan.seed_counts[run.variant]):
            pieces[run.variant_key, plan.seeds] = more * estimator.whole(run).total
        work |= {key: max(seconds, work.get(key, 0)) for key, seconds in pieces.items()}
    return work


def total_seconds(of_sweeps: Sequence[Work]) -> float:
    """The time of several sweeps' work. What they share counts once."""
    keys = {key for work in of_sweeps for key in work}
    return sum(max(work.get(key, 0) for work in of_sweeps) for key in keys)


def costed_forecast(workspace: Workspace, plan: SweepPlan, estimator: DurationEstimator) -> CostedForecast | None:
    """The forecast for a plan that has an `until` rule, or None if it has no results."""
    if not _has_results(workspace, plan.compared_runs):
        return None
    from langdit.api.summary import summarise
    from langdit.stats.adaptive import forecast_seeds

    summary = summarise(workspace, with_finished_rounds(workspace, plan))
    assert summary.progress is not None
    forecast = forecast_seeds(plan, summary.findings, summary.progress)
    likely = {name: needed.likely for name, needed in forecast.by_variant.items()}
    pessimistic = {name: needed.pessimistic for name, needed in forecast.by_variant.items()}
    return CostedForecast(
        plan,
        summary.findings,
        forecast,
        _work_up_to(plan, likely, estimator),
        _work_up_to(plan, pessimistic, estimator),
    )

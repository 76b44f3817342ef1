"""What `sweep plan` says of an `until` rule: the most that it can add, and with results what it is likely to."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from langdit.api.durations import DurationEstimator
from langdit.api.study_lookup import with_finished_rounds
from langdit.config.adaptive import Round, Until
from langdit.console import print_line, print_table
from langdit.sweep.plan import SweepPlan, distinct_runs
from langdit.text import duration, file_size
from langdit.workspace.run_folders.status import run_status
from langdit.workspace.workspace import Workspace

if TYPE_CHECKING:
    from langdit.stats.adaptive import Forecast
    from langdit.stats.findings import Findings


def _samples_drawn(plan: SweepPlan) -> int:
    required = [pending for run in distinct_runs([plan]) for pending in run.required_evals.values()]
    return sum(pending.evaluation.samples for pending in required if pending.metric is None)


def at_its_caps(plan: SweepPlan, rule: Until, estimator: DurationEstimator) -> dict[str, Any]:
    """The most that `until` can add to a plan as it stands. A value that is yet to be chosen changes no cost."""
    own_values = {name: run.search.own for name, run in plan.variants.items() if run.search and plan.is_searching(name)}
    plan = plan.with_round(Round(chosen=dict(own_values)))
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


def print_caps(most: Mapping[str, Any]) -> None:
    """Prints what `at_its_caps` gives."""
    print_line(
        f"{most['sweep']} goes on until its intervals are within {most['within']}. At its caps of "
        f"{most['max_seeds']} seeds and {most['max_samples']:,} samples, that adds at most {most['runs']:,} "
        f"run(s), {duration(3600 * most['hours'])} of training, {file_size(most['disk_bytes'])} of checkpoints and "
        f"{most['samples']:,} samples."
    )


class CostedForecast(NamedTuple):
    """A sweep's forecast of seeds, with one worker's seconds for all that is then left to do."""

    plan: SweepPlan
    findings: "Findings"
    forecast: "Forecast"
    likely_seconds: float
    pessimistic_seconds: float


def _seconds_up_to(plan: SweepPlan, counts: Mapping[str, float], estimator: DurationEstimator) -> float:
    """The time of what the plan lacks, and of further seeds up to each variant's count. Aliases share theirs."""
    awaited = {run.run_id: run for run in filter(plan.awaits, plan.runs_with_awaited)}
    left = sum(estimator.left(run).total for run in (*distinct_runs([plan]), *awaited.values()))
    added: dict[str, float] = {}
    for run in plan.runs_with_awaited:
        if not run.tuning_for and (more := counts[run.variant] - plan.seed_counts[run.variant]):
            added[run.variant_key] = max(added.get(run.variant_key, 0), more * estimator.whole(run).total)
    return left + sum(added.values())


def costed_forecast(workspace: Workspace, plan: SweepPlan, estimator: DurationEstimator) -> CostedForecast | None:
    """The forecast for a plan that has an `until` rule and results."""
    if plan.until is None or not workspace.exists:
        return None
    if not any(run_status(run, workspace.find_run(run)).eval_keys for run in plan.runs if not run.tuning_for):
        return None
    from langdit.api.summary import summarise  # pandas takes a second, which other plans need not wait for.
    from langdit.stats.adaptive import forecast_seeds

    summary = summarise(workspace, with_finished_rounds(workspace, plan))
    assert summary.progress is not None
    forecast = forecast_seeds(plan, summary.findings, summary.progress)
    likely = {name: needed.likely for name, needed in forecast.by_variant.items()}
    pessimistic = {name: needed.pessimistic for name, needed in forecast.by_variant.items()}
    seconds = (_seconds_up_to(plan, counts, estimator) for counts in (likely, pessimistic))
    return CostedForecast(plan, summary.findings, forecast, *seconds)


def _finite(figure: float) -> float | None:
    return figure if math.isfinite(figure) else None


def forecast_entry(sweeps: Sequence[CostedForecast]) -> dict[str, Any]:
    """The forecast as `--json` prints it: the most seeds of any sweep, and the hours of all."""
    forecasts = [each.forecast for each in sweeps]
    answers = {forecast.is_reachable for forecast in forecasts}
    contrasts = [
        {
            "sweep": each.plan.name,
            "variant": contrast.comparison.variant,
            "baseline": contrast.comparison.baseline,
            "n": contrast.estimate.n,
            "seeds": _finite(needed.likely),
            "pessimistic_seeds": _finite(needed.pessimistic),
        }
        for each in sweeps
        for contrast, needed in each.forecast.by_contrast.items()
    ]
    figures = {
        "seeds": max(forecast.seeds.likely for forecast in forecasts),
        "hours": sum(each.likely_seconds for each in sweeps) / 3600,
        "pessimistic_seeds": max(forecast.seeds.pessimistic for forecast in forecasts),
        "pessimistic_hours": sum(each.pessimistic_seconds for each in sweeps) / 3600,
    }
    is_known = bool(contrasts) or not any(forecast.unknown for forecast in forecasts)
    return {
        **{name: _finite(figure) if is_known else None for name, figure in figures.items()},
        "reachable": False if False in answers else None if None in answers else True,
        "contrasts": contrasts,
    }


def print_forecast(costed: CostedForecast) -> None:
    """Prints the seeds that each contrast needs, their cost, and whether the caps allow for them."""
    from langdit.report import forecast

    table = forecast.forecast_table(costed.plan, costed.findings, costed.forecast)
    if table.rows:
        print_line()
        print_table(table.title, table.columns, table.cells, ["Comparison"])
    seconds = costed.likely_seconds, costed.pessimistic_seconds
    print_line(" ".join(forecast.forecast_sentences(costed.findings, costed.forecast, *seconds)))

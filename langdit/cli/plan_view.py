"""What `sweep plan` shows."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from langdit.api.durations import DurationEstimator
from langdit.api.planning import costed_forecast, search_at_its_cap, until_at_its_caps
from langdit.cli.forecast_view import forecast_entry, print_forecast
from langdit.cli.status_view import run_entries
from langdit.cli.weights_view import print_starts
from langdit.config.dotted import show
from langdit.console import print_line, print_table
from langdit.sweep.mixtures import variants_by_corpora
from langdit.sweep.plan import SweepPlan
from langdit.text import duration, file_size, listed
from langdit.workspace.workspace import Workspace

_MOST_NAMED = 8


def _print_corpora(plan: SweepPlan) -> None:
    for corpora, alike in variants_by_corpora(plan).items():
        print_line(f"The data of {listed(alike, _MOST_NAMED)}", "bold")
        for share, source in corpora.shares:
            print_line(f"  {share} of the rows: {source}")
        print_line(f"  Evaluated on: {corpora.held_out}")
        print_line()


def _gigaflops(rate: float) -> str:
    return f"{rate / 1e9:.3g}" if rate < 1e11 else f"{rate / 1e9:,.0f}"


class PlanView:
    """The plans' runs with their costs and status, what their rules may add, and any forecast."""

    def __init__(self, workspace: Workspace, plans: Sequence[SweepPlan]) -> None:
        self._plans = plans
        self._estimator = DurationEstimator(workspace)
        self._runs = [run for plan in plans for run in plan.runs_with_awaited]
        self._entries = run_entries(workspace, plans, self._estimator)
        self._searches = [search_at_its_cap(plan, self._estimator) for plan in plans if plan.tried_values]
        self._caps = [until_at_its_caps(plan, plan.until, self._estimator) for plan in plans if plan.until]
        self._forecasts = [costed_forecast(workspace, plan, self._estimator) for plan in plans if plan.until]

    def as_json(self) -> dict[str, Any]:
        """All of it, as plain values. A key that would be empty is left out."""
        forecast = forecast_entry(self._forecasts)
        document = {"runs": self._entries, "tune": self._searches, "until": self._caps, "forecast": forecast}
        return {key: value for key, value in document.items() if value}

    def _print_variants(self) -> None:
        first_names: dict[object, str] = {}
        for plan in self._plans:
            rows = []
            for variant, run in plan.selected.items():
                own = [entry for entry in self._entries if (entry["sweep"], entry["variant"]) == (plan.name, variant)]
                first = own[0]
                same_runs = first["run_id"] or (run.run_id, run.search)  # One search gives one value.
                first_name = first_names.setdefault(same_runs, f"{plan.name}/{variant}")
                alias = "" if first_name == f"{plan.name}/{variant}" else f" (the same run as {first_name})"
                statuses = Counter(entry["status"] for entry in own)
                rows.append(
                    [
                        variant,
                        first["change"] + alias,
                        f"{first['parameters']:,}",
                        f"{first['flops']:.2e}",
                        file_size(first["disk_bytes"]),
                        f"{first['hours']:,.3g}" if first["hours"] < 100 else f"{first['hours']:,.0f}",
                        ", ".join(f"{count} {status}" for status, count in statuses.items()),
                    ]
                )
            columns = ["Variant", "Change", "Parameters", "FLOPs", "Disk", "Hours", "Status"]
            print_table(f"{plan.heading}; figures are for one run", columns, rows, ["Variant", "Change", "Status"])
            print_line()
            _print_corpora(plan)
            print_starts(plan)

    def _print_searches(self) -> None:
        for search in self._searches:
            rows = [
                [name, ", ".join(map(show, values)), "" if (best := search["chosen"][name]) is None else show(best)]
                for name, values in search["tried"].items()
            ]
            title = f"{search['sweep']} tunes {search['setting']} at seeds {', '.join(map(str, search['seeds']))}"
            print_table(title, ["Variant", "Values", "Best"], rows, ["Variant", "Values"])
            if search["runs"]:
                print_line(
                    f"A search goes on while its best is at an end, up to {search['max_values']} values. That adds at "
                    f"most {search['runs']:,} run(s) and {duration(3600 * search['hours'])} of training."
                )
            print_line()

    def _print_totals(self) -> None:
        # Of the entries that share a run, the one that asks the most counts.
        pairs = zip(self._runs, self._entries, strict=True)
        by_need = sorted(pairs, key=lambda pair: (pair[1]["status"] != "done", pair[0].last_step))
        distinct = {(run.run_id, entry["run_id"]): (run, entry) for run, entry in by_need}.values()
        entries = [entry for _, entry in distinct]
        evaluations = [self._estimator.left(run).evaluation for run, _ in distinct]
        worker = "GPU" if self._runs[0].resources.device == "cuda" else "CPU worker"
        evaluation = "Evaluation is left out, since no like run has measured it."
        if None not in evaluations:
            evaluation = f"Evaluation left: {duration(sum(filter(None, evaluations)))}, by like runs."
        print_line(
            f"{len(entries)} distinct run(s), {sum(entry['status'] == 'done' for entry in entries)} done. "
            f"Training left: {duration(3600 * sum(entry['hours_left'] for entry in entries))} of one {worker}. "
            f"{evaluation} Checkpoints: {file_size(sum(entry['disk_bytes'] for entry in entries))}."
        )
        finished = [entry for entry in self._entries if entry["status"] == "done"]
        if unprobed := {entry["run_id"] for entry in finished if entry["missing_probes"]}:
            print_line(
                f"Probes left: those of {len(unprobed)} finished run(s), which read checkpoints and train nothing."
            )

    def _print_caps(self) -> None:
        for most in self._caps:
            print_line(
                f"{most['sweep']} goes on until its intervals are within {most['within']}. At its caps of "
                f"{most['max_seeds']} seeds and {most['max_samples']:,} samples, that adds at most {most['runs']:,} "
                f"run(s), {duration(3600 * most['hours'])} of training, {file_size(most['disk_bytes'])} of checkpoints "
                f"and {most['samples']:,} samples."
            )

    def _print_rates(self) -> None:
        by_source: dict[str, dict[str, float]] = {}
        for entry in self._entries:
            if not entry["tuning_for"]:
                name = entry["variant"] if len(self._plans) == 1 else f"{entry['sweep']}/{entry['variant']}"
                by_source.setdefault(entry["rate_source"], {})[name] = entry["flops_per_s"]
        for source, rates in by_source.items():
            span = " to ".join(dict.fromkeys(map(_gigaflops, (min(rates.values()), max(rates.values())))))
            whose = "The hours" if len(by_source) == 1 else f"The hours of {listed(list(rates), _MOST_NAMED)}"
            print_line(f"{whose} rest on {span} GFLOP/s a worker ({source}).", "dim")
        if any(self._estimator.rate(run).is_assumed for run in self._runs):
            print_line(
                "A finished run gives a measured rate, and so does `langdit bench`, as resources.tokens_per_s.", "dim"
            )

    def print(self) -> None:
        """Prints each variant's change, size, cost and status, and then the totals and what they rest on."""
        self._print_variants()
        self._print_searches()
        self._print_totals()
        self._print_caps()
        self._print_rates()
        for forecast in filter(None, self._forecasts):
            print_forecast(forecast)

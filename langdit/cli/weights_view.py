"""What `sweep plan` shows of weights: which are loaded, frozen and fresh, and with `--weights` every name."""

from collections.abc import Iterator, Sequence
from typing import Any

from langdit.console import print_line, print_table
from langdit.sweep import costs
from langdit.sweep.plan import SweepPlan
from langdit.sweep.run import Run
from langdit.sweep.start import Start, WeightGroup
from langdit.text import listed

_MOST_NAMED = 8


def _groups(start: Start) -> dict[str, WeightGroup]:
    return {"loaded": start.loaded, "frozen": start.frozen, "fresh": start.fresh}


def start_entry(start: Start) -> dict[str, Any] | None:
    """A run's start as `--json` prints it. None if nothing is loaded or frozen."""
    if not start.identity:
        return None
    groups = {name: group.model_dump() for name, group in _groups(start).items()}
    return {"file": start.file.model_dump() if start.file else None, **groups}


def print_starts(plan: SweepPlan) -> None:
    """Prints what is loaded, frozen and fresh, once for all the variants that start alike."""
    variants: dict[tuple[str, ...], list[str]] = {}
    for run in plan.selected.values():
        if run.start.identity:
            lines = [f"From:   {run.start.origin}, checksum {run.start.file.sha256[:8]}"] if run.start.file else []
            for name, group in _groups(run.start).items():
                names = f"{listed(group.names, _MOST_NAMED)} ({group.parameters:,} parameters)" if group.names else ""
                lines.append(f"{name.title() + ':':<8}{names or 'nothing'}")
            variants.setdefault(tuple(lines), []).append(run.variant)
    for shown, alike in variants.items():
        print_line(f"The weights of {listed(alike, _MOST_NAMED)}", "bold")
        for line in shown:
            print_line(f"  {line}")
        print_line()


def _weights(run: Run) -> Iterator[dict[str, Any]]:
    from langdit.formulations.weights.patterns import matching

    for weight in costs.model_weights(run.spec()).weights:
        yield {
            "names": weight.names,
            "shape": weight.shape,
            "loaded": weight.names[0] in run.start.keys,
            "frozen": bool(weight.is_parameter and matching(run.settings["train.freeze"], weight.names)),
        }


def weight_entries(plans: Sequence[SweepPlan]) -> list[dict[str, Any]]:
    """Every weight of every selected variant, as `--weights --json` prints them."""
    runs = [run for plan in plans for run in plan.selected.values()]
    return [{"sweep": run.sweep, "variant": run.variant, **weight} for run in runs for weight in _weights(run)]


def print_weights(plans: Sequence[SweepPlan]) -> None:
    """Prints every weight's names, shape and start, once for all the variants that have the same."""
    for plan in plans:
        variants: dict[tuple[tuple[str, str, str], ...], list[str]] = {}
        for run in plan.selected.values():
            rows = []
            for weight in _weights(run):
                start = ("loaded" if weight["loaded"] else "fresh") + (", frozen" if weight["frozen"] else "")
                rows.append((" = ".join(weight["names"]), str(list(weight["shape"])), start))
            variants.setdefault(tuple(rows), []).append(run.variant)
        columns = ["Weight", "Shape", "Start"]
        for shown, alike in variants.items():
            print_table(f"{plan.name}: the weights of {listed(alike, _MOST_NAMED)}", columns, shown, columns)
            print_line()

"""What a sweep asked for, stored so that its results can be read without the sweep file or the corpus."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from langdit.registry.metrics import Metric
from langdit.sweep.run import EvalKey, Run
from langdit.values import Settings


class SweepRecord(Settings):
    name: str
    scale: str
    time: float
    variant_keys: dict[str, str]
    contents: dict[str, str]
    trials: tuple[Run, ...]
    study_id: str | None = None
    """None for a record from before there were studies."""


def with_history(runs: Iterable[Run], records: Sequence[SweepRecord]) -> list[Run]:
    """Each run with the other evaluations that were ever asked of it, and the latest of each other metric."""
    eval_keys: dict[object, set[EvalKey]] = defaultdict(set)
    metrics: dict[object, dict[str, Metric]] = defaultdict(dict)
    for record in records:
        for run in record.trials:
            eval_keys[run.address].update(
                eval_key for eval_key, due in run.required_evals.items() if due.metric is None
            )
            metrics[run.address] |= {metric.name: metric for metric in run.metrics}

    def remembering(run: Run) -> Run:
        asked = {metric.name for metric in run.metrics}
        earlier = {
            "earlier_slots": tuple(sorted(eval_keys[run.address] - run.required_evals.keys())),
            "earlier_metrics": tuple(metric for name, metric in metrics[run.address].items() if name not in asked),
        }
        return run.model_copy(update=earlier)

    return list(map(remembering, runs))


def merged_runs(records: Sequence[SweepRecord]) -> list[Run]:
    """Every run on record, oldest first. Seeds and `--only` add up; changed settings supersede."""
    latest = {(record.name, record.scale): record for record in records}
    runs = {run.address: run for record in records for run in record.trials}
    return [
        run.model_copy(
            update={"current": latest[run.sweep, run.scale].variant_keys.get(run.variant) == run.variant_key}
        )
        for run in with_history(runs.values(), records)
    ]

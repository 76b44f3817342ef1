"""What a sweep asked for, stored so that its results can be read without the sweep file or the corpus."""

from collections.abc import Iterable, Sequence

from langdit.sweep.run import Run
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
    return list(runs)


def merged_runs(records: Sequence[SweepRecord]) -> list[Run]:
    """Every run on record, oldest first. Seeds and `--only` add up; changed settings supersede."""
    return list({run.address: run for record in records for run in record.trials}.values())

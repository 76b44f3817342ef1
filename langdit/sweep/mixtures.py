"""Says what the variants of a plan train and are evaluated on, without reading any of it."""

from typing import NamedTuple

from langdit.config.dotted import nest
from langdit.config.settings import DataSettings
from langdit.config.sources import held_out_sources, training_sources
from langdit.sweep.plan import SweepPlan


class Corpora(NamedTuple):
    """A variant's corpora, in words."""

    shares: tuple[tuple[str, str], ...]
    """Each training source's share of the rows, as a percentage, and its name."""
    held_out: str


def _corpora(data: DataSettings) -> Corpora:
    shares = tuple((f"{100 * source.share:.3g}%", source.name) for source in training_sources(data))
    return Corpora(shares, held_out_sources(data)[0].name if data.held_out else "its own held-out documents")


def variants_by_corpora(plan: SweepPlan) -> dict[Corpora, list[str]]:
    """The selected variants that read alike. It is empty unless one has `data.mix` or `data.held_out`."""
    groups = {name: nest(run.settings)["data"] for name, run in plan.selected.items()}
    if not any(group.get("mix") or group.get("held_out") for group in groups.values()):
        return {}
    alike: dict[Corpora, list[str]] = {}
    for name, group in groups.items():
        alike.setdefault(_corpora(DataSettings.model_validate(group)), []).append(name)
    return alike

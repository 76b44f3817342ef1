"""Each variant's best grid value, by held-out likelihood. GenPPL plays no part."""

from dataclasses import dataclass

import pandas as pd

from langdit.registry.metrics import Metric
from langdit.report import formatting
from langdit.stats.alignment import likelihood_for, why_incomparable
from langdit.stats.results import Study

_NOT_A_PROTOCOL = ("eval.steps", "eval.every")
"""These follow `train.steps`, which a grid may vary."""


@dataclass(frozen=True)
class Choice:
    """Among the grid values of one variant, at one size and evaluated alike."""

    candidates: tuple[str, ...]
    metric: Metric
    best: str | None
    obstacle: str
    """Why there can be no best. Empty if there is one, or only results are missing."""


def _lowest(study: Study, names: list[str], metric: Metric) -> str | None:
    """A value with a failed or diverged run is out, so that diverging cannot help it.

    The others are compared on the seeds that all of them have, and until there is one, there is no best.
    """
    faulty = set(study.runs.loc[study.runs["status"].isin(["failed", "diverged"]), "variant"])
    by_seed = pd.DataFrame({name: study.reading(name).values(metric) for name in names if name not in faulty}).dropna()
    return str(by_seed.mean().idxmin()) if len(by_seed) else None


def choices(study: Study) -> list[Choice]:
    """From the whole study. Values that are one and the same run leave nothing to choose."""
    whole, groups = study.whole, dict[tuple[str, tuple[str, ...]], list[str]]()
    evaluation = [str(key) for key in whole.runs if str(key).startswith("eval.") and key not in _NOT_A_PROTOCOL]
    for base in dict.fromkeys(whole.variants[name]["base_variant"] for name in whole.matched):
        own = {name: row for name in whole.matched if (row := whole.variants[name])["base_variant"] == base}
        varied = [key for key in evaluation if len({formatting.setting(row[key]) for row in own.values()}) > 1]
        for name, row in own.items():
            setting = (row["size"], *(formatting.setting(row[key]) for key in varied))
            groups.setdefault((base, setting), []).append(name)
    found = []
    for names in groups.values():
        if len({(whole.trained_as(name), whole.step_of(name)) for name in names}) > 1:
            metric = likelihood_for(whole, names)
            obstacle = why_incomparable(whole, names, metric)
            best = None if obstacle else _lowest(whole, names, metric)
            found.append(Choice(tuple(names), metric, best, obstacle))
    return found

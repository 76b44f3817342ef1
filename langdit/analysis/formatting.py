"""Numbers as they are displayed. Nothing is rounded anywhere else."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from langdit.analysis.statistics import MOST_SEEDS, Estimate
from langdit.analysis.study import LOGARITHMIC
from langdit.spec.dotted import show
from langdit.text import MISSING

_SHARES = ("repetition", "duplicates")


def natural(metric: str, y: float) -> float:
    return math.exp(min(y, 700)) if metric in LOGARITHMIC else y


def difference(metric: str, d: float) -> float:
    """100(e^d − 1)% for a GenPPL, and d itself for the rest."""
    return 100 * (natural(metric, d) - 1) if metric in LOGARITHMIC else d


def number(metric: str, value: float) -> str:
    if math.isnan(value):
        return MISSING
    if metric in _SHARES:
        return f"{value:.1%}"
    if metric not in LOGARITHMIC:
        return f"{value:.3f}"
    return f"{value:.2f}" if value < 1000 else f"{value:,.0f}" if value < 1e7 else f"{value:.2g}"


def _with_interval(result: Estimate, show: Callable[[float], str]) -> str:
    if result.n == 0:
        return MISSING
    return show(result.mean) if result.n == 1 else f"{show(result.mean)} [{show(result.low)}, {show(result.high)}]"


def level(metric: str, result: Estimate, interval: bool = True) -> str:
    shown = result if interval else result._replace(n=min(result.n, 1))
    return _with_interval(shown, lambda y: number(metric, natural(metric, y)))


def change(metric: str, result: Estimate) -> str:
    return _with_interval(result, lambda d: f"{difference(metric, d):+.1f}%" if metric in LOGARITHMIC else f"{d:+.3f}")


def contrast(row: Mapping[Any, Any] | None) -> str:
    if row is None:
        return MISSING
    return change(row["metric"], Estimate(row["n"], row["estimate"], row["ci_low"], row["ci_high"]))


def verdict(row: Mapping[Any, Any] | None) -> str:
    if row is None:
        return MISSING
    needed = row["seeds_needed"]
    if row["verdict"] != "not resolved" or (row["n"] > 1 and math.isnan(needed)):
        return str(row["verdict"])
    if row["n"] == 1:
        return "not resolved (one seed)"
    return f"not resolved ({f'over {MOST_SEEDS}' if math.isinf(needed) else f'about {needed:.0f}'} seeds)"


def p_value(p: float) -> str:
    return MISSING if math.isnan(p) else f"{p:.2g}"


def setting(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return MISSING if pd.isna(value) else f"{value:.10g}"
    return MISSING if value is None else show(value)

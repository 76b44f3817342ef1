"""Numbers as they are displayed. Nothing is rounded anywhere else."""

import math
from collections.abc import Callable
from typing import Any

import pandas as pd

from langdit.config.dotted import show
from langdit.registry.metrics import Metric
from langdit.stats.intervals import Estimate
from langdit.text import MISSING
from langdit.values import parse_amount


def natural(metric: Metric, y: float) -> float:
    """A value in the metric's own unit, from its logarithm if it has a log scale."""
    return math.exp(min(y, 700)) if metric.logarithmic else y


def difference(metric: Metric, d: float) -> float:
    """100(e^d − 1)% on a log scale, and d itself for the rest."""
    return 100 * (natural(metric, d) - 1) if metric.logarithmic else d


def number(metric: Metric, value: float) -> str:
    """A value in the metric's own unit."""
    if math.isnan(value):
        return MISSING
    if metric.scale == "share":
        return f"{value:.1%}"
    if not metric.logarithmic:
        return f"{value:z.3f}"
    if value < 1000:
        return f"{value:.2f}"
    return f"{value:,.0f}" if value < 1e7 else f"{value:.2g}"


def _with_interval(result: Estimate, show: Callable[[float], str]) -> str:
    if result.n == 0:
        return MISSING
    return show(result.mean) if result.n == 1 else f"{show(result.mean)} [{show(result.low)}, {show(result.high)}]"


def level(metric: Metric, result: Estimate, interval: bool = True) -> str:
    """A variant's mean over seeds, such as '17.20 [16.90, 17.51]'."""
    shown = result if interval else result._replace(n=min(result.n, 1))
    return _with_interval(shown, lambda y: number(metric, natural(metric, y)))


def signed(metric: Metric, d: float) -> str:
    """A difference with its sign, such as '-2.1%'."""
    if metric.scale == "share":
        return f"{100 * d:+.2f} pp"
    return f"{difference(metric, d):+.1f}%" if metric.logarithmic else f"{d:+.3f}"


def magnitude(metric: Metric, d: float) -> str:
    """A difference without its sign, such as '2.1%'."""
    return signed(metric, d).lstrip("+-")


def change(metric: Metric, result: Estimate) -> str:
    """A difference with its interval, such as '-2.1% [-3.0%, -1.2%]'."""
    return _with_interval(result, lambda d: signed(metric, d))


def reach(metric: Metric, result: Estimate) -> float:
    """How far from zero the interval reaches, as it is displayed."""
    return max(abs(difference(metric, end)) for end in (result.low, result.high))


def at_most(metric: Metric, result: Estimate) -> str:
    """How large the effect can still be, either way."""
    return magnitude(metric, max(result.low, result.high, key=lambda d: abs(difference(metric, d))))


def half_width(metric: Metric, result: Estimate) -> str:
    """Half an interval's width, such as '±0.9%'."""
    return f"±{magnitude(metric, result.half_width)}" if result.n > 1 else "unbounded with one seed"


def amount(metric: Metric, written: str) -> str:
    """A margin or a width, as a percentage, in percentage points or in the metric's unit."""
    value = parse_amount(written)
    if metric.scale == "share":
        return f"{100 * value:.10g} pp"
    return f"{100 * value:.10g}%" if metric.logarithmic else f"{value:.10g} {metric.unit}".strip()


def calls(count: float) -> str:
    """A mean number of network calls."""
    return MISSING if math.isnan(count) else f"{count:,.1f}".removesuffix(".0")


def flops(count: float) -> str:
    """A number of FLOPs."""
    return MISSING if math.isnan(count) else f"{count:.2e}"


def p_value(p: float) -> str:
    """A p-value."""
    return MISSING if math.isnan(p) else f"{p:.2g}"


def setting(value: Any) -> str:
    """A value of the `runs` table, as a sweep file would give it."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return MISSING if pd.isna(value) else f"{value:.10g}"
    return MISSING if value is None else show(value)

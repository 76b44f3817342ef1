"""The contrasts, curves, trends, multipliers, seeds and outside rows as unrounded DataFrames, and as CSV."""

import math
import re
from typing import Any

import pandas as pd

from langdit.registry.metrics import METRICS
from langdit.report import formatting, multipliers, wording
from langdit.stats.contrasts import Contrast
from langdit.stats.findings import Findings
from langdit.stats.matched_entropy import TARGET_ENTROPY
from langdit.stats.results import Measurement

_CONTRAST_COLUMNS = [
    *("sweep", "family", "variant", "baseline", "metric", "step", "baseline_step"),
    *("nfe", "temperature", "protocol", "scorer", "n", "estimate", "ci_low", "ci_high", "p", "p_holm"),
    *("flag", "grid", "headline", "samples", "eval_seed", "self_cond", "baseline_self_cond"),
    *("baseline_nfe", "sampler", "baseline_sampler", "calls", "baseline_calls"),
    *("sampling_flops", "baseline_sampling_flops", "prompt_tokens", TARGET_ENTROPY),
    *("pooled_ci_low", "pooled_ci_high", "pooled_df", "pooled_p", "pooled_p_holm", "finding", "sampling_se", "size"),
    *("interval", "margin", "p_negligible_holm", "needs", "seeds_lower", "median", "unusual_runs", "replaces"),
]
_SEED_COLUMNS = ["variant", "seed", "metric", "value", "unusual", "sweep", "step"]
_CURVE_COLUMNS = [
    *("variant", "baseline", "probe", "series", "x", "n", "estimate", "ci_low", "ci_high"),
    *("axis", "sweep", "family", "grid", "step", "baseline_step"),
]


def _unusual_runs(findings: Findings, contrast: Contrast) -> str:
    if not contrast.is_headline:
        return "not searched"
    return "; ".join(f"{side.variant.name} seed {seed}" for side, seed in findings.unusual_in(contrast))


def _side(side: Measurement) -> dict[str, Any]:
    """What may differ between the sides."""
    return {
        "step": side.step,
        "self_cond": side.variant.settings["eval.self_cond"],
        "nfe": side.settings["nfe"],
        "sampler": side.settings["sampler"],
        "calls": side.mean["denoiser_calls"],
        "sampling_flops": side.mean["sampling_flops"],
    }


def _contrast_row(findings: Findings, contrast: Contrast) -> dict[str, Any]:
    first, *_, baseline = contrast.sides.values()
    at_matched_entropy = contrast.metric.stage == "temperatures"
    return {
        **{column: getattr(contrast.comparison, column) for column in ("family", "variant", "baseline", "grid")},
        **{
            column: first.settings[column] for column in ("protocol", "scorer", "samples", "eval_seed", "prompt_tokens")
        },
        **_side(first),
        **{f"baseline_{column}": value for column, value in _side(baseline).items()},
        "metric": contrast.metric.name,
        "size": first.variant.settings["size"],
        "headline": contrast.is_headline,
        "temperature": None if at_matched_entropy else first.settings["temperature"],
        TARGET_ENTROPY: first.mean[TARGET_ENTROPY] if at_matched_entropy else math.nan,
        "n": contrast.paired.n,
        "estimate": contrast.paired.mean,
        "ci_low": contrast.paired.low,
        "ci_high": contrast.paired.high,
        "p": contrast.paired.p,
        "p_holm": contrast.paired_p_holm,
        "pooled_ci_low": contrast.pooled.low,
        "pooled_ci_high": contrast.pooled.high,
        "pooled_df": contrast.pooled.df,
        "pooled_p": contrast.pooled.p,
        "pooled_p_holm": contrast.pooled_p_holm,
        "finding": contrast.finding,
        "flag": wording.flag(contrast),
        "sampling_se": contrast.sampling_se,
        "margin": contrast.margin,
        "p_negligible_holm": contrast.p_negligible_holm,
        "needs": contrast.needs,
        "interval": findings.interval,
        "seeds_lower": contrast.seeds_lower,
        "median": contrast.median,
        "unusual_runs": _unusual_runs(findings, contrast),
        "replaces": wording.replaced(findings, contrast.comparison),
    }


def contrasts_frame(sweep: str, findings: Findings) -> pd.DataFrame:
    """A row for each comparison, evaluation and metric. A metric on a log scale is in ln units."""
    rows = [_contrast_row(findings, each) | {"sweep": sweep} for each in findings.contrasts]
    return pd.DataFrame(rows, columns=_CONTRAST_COLUMNS)


def curves_frame(sweep: str, findings: Findings) -> pd.DataFrame:
    """A row for each comparison, series of a probe and x, with the paired interval."""
    rows = []
    for result, contrasts in findings.curve_contrasts.items():
        named = {column: getattr(result.comparison, column) for column in ("family", "variant", "baseline", "grid")}
        for series, contrast in contrasts.items():
            step, *_, baseline_step = result.steps.values()
            keys = series._asdict() | named | {"sweep": sweep, "step": step, "baseline_step": baseline_step}
            rows += [
                keys | {"x": x, "n": each.n, "estimate": each.mean, "ci_low": each.low, "ci_high": each.high}
                for x, each in contrast.points.items()
            ]
    return pd.DataFrame(rows, columns=_CURVE_COLUMNS)


def seeds_frame(sweep: str, findings: Findings) -> pd.DataFrame:
    """A row for each run and metric, at each step at which the tables read it. Values are in the metric's own unit."""
    rows = [
        (each.variant.name, seed, metric.name, formatting.natural(metric, y), seed in unusual, sweep, each.step)
        for each, by_metric in findings.unusual.items()
        if each.variant.name in findings.shown
        for metric, unusual in by_metric.items()
        for seed, y in each.values[metric.name].items()
    ]
    return pd.DataFrame(rows, columns=_SEED_COLUMNS)


def outside_frame(sweep: str, findings: Findings) -> pd.DataFrame:
    """A row for each file of outside samples and each metric. The error of a metric on a log scale is in ln units."""
    return pd.DataFrame(
        {
            "name": row.name,
            "metric": name,
            "value": row.values[name],
            "sampling_se": row.values.get(f"{name}_se", math.nan),
            "samples": row.samples,
            "tokens": row.lengths[0],
            "as_for": row.variants[0],
            "sweep": sweep,
        }
        for row in findings.outside
        for name in (*METRICS, *(metric.name for metric in findings.further_metrics))
        if name in row.values
    )


def trends_frame(sweep: str, findings: Findings) -> pd.DataFrame:
    """A row for each comparison that is made at several sizes, and each metric."""
    return pd.DataFrame(
        {
            "sweep": sweep,
            "family": trend.series.members[0].comparison.family,
            "comparison": wording.series_title(findings, trend.series),
            "metric": trend.metric.name,
            "sizes": len(trend.series.parameters),
            "fewest_parameters": trend.series.parameters[0],
            "most_parameters": trend.series.parameters[-1],
            "steps": "; ".join(wording.series_steps(findings, trend.series)),
            "n": trend.slope.n,
            "slope": trend.slope.mean,
            "ci_low": trend.slope.low,
            "ci_high": trend.slope.high,
            "p": trend.slope.p,
            "p_holm": trend.p_holm,
            "finding": trend.finding,
        }
        for trend in findings.trends
    )


def multipliers_frame(sweep: str, findings: Findings) -> pd.DataFrame:
    """A row for each comparison that is made at three sizes or more, at each size and under each measure of quality."""
    return pd.DataFrame(
        {
            "variant": each.result.comparison.variant,
            "baseline": each.result.comparison.baseline,
            "size": each.result.size,
            "metric": each.metric.name,
            **dict(zip(("multiplier", "ci_low", "ci_high"), each.ratio, strict=True)),
            "n": each.seeds,
            "reason": multipliers.reason(each),
            "flag": multipliers.flag(each),
            "reaches_past_sizes": each.reaches_past_sizes,
            "sweep": sweep,
            "family": each.result.comparison.family,
        }
        for each in findings.multipliers
    )


def csv_text(frame: pd.DataFrame) -> str:
    """The frame as CSV. Text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def guarded(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value

    return frame.map(guarded).to_csv(index=False, lineterminator="\n")

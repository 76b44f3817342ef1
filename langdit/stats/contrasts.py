"""Contrasts and their findings. A contrast is a weighted sum of variants, per seed, over the seeds that all have."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import pandas as pd

from langdit.registry.metrics import Metric
from langdit.stats.alignment import PROTOCOL_COLUMNS, Sides, aligned, comparable, is_headline, protocol_of
from langdit.stats.comparisons import all_comparisons
from langdit.stats.intervals import ALPHA, Estimate, estimate, holm, judge, pooled, seeds_to_resolve, verdict
from langdit.stats.matched import TARGET
from langdit.stats.results import Reading, Study
from langdit.stats.sampling_error import sampling_error
from langdit.sweep.comparison import Comparison
from langdit.values import parse_amount

COLUMNS = [
    *("sweep", "family", "variant", "baseline", "metric", "step", "baseline_step"),
    *("nfe", "temperature", "protocol", "scorer", "n", "estimate", "ci_low", "ci_high", "p", "p_holm"),
    *("verdict", "seeds_needed", "flag", "grid", "headline", "samples", "eval_seed", "self_cond", "baseline_self_cond"),
    *("baseline_nfe", "sampler", "baseline_sampler", "calls", "baseline_calls"),
    *("sampling_flops", "baseline_sampling_flops", "prompt_tokens", TARGET),
    *("pooled_ci_low", "pooled_ci_high", "pooled_df", "pooled_p", "pooled_p_holm", "finding", "sampling_se", "size"),
    *("interval", "margin", "p_negligible_holm", "needs"),
]
Row = Mapping[Any, Any]
_NORMAL_QUANTILE = 1.96


def in_own_scale(metric: Metric, amount: str) -> float:
    """A margin or a width in the units of the metric's contrasts."""
    return math.log1p(parse_amount(amount)) if metric.logarithmic else parse_amount(amount)


def by_seed(weights: Mapping[str, float], readings: Sides, metric: Metric) -> "pd.Series[float]":
    values = pd.DataFrame({name: readings[name].values(metric) for name in weights}).dropna()
    return (values * pd.Series(weights)).sum(axis=1)


def paired(weights: Mapping[str, float], readings: Sides, metric: Metric) -> Estimate:
    return estimate(by_seed(weights, readings, metric))


def shown(row: Row) -> Estimate:
    """The contrast under the interval that `report.interval` chose. Its p is the corrected one."""
    prefix = "pooled_" if row["interval"] == "pooled" else ""
    return Estimate(row["n"], row["estimate"], *(row[prefix + name] for name in ("ci_low", "ci_high", "p_holm")))


def headline_row(
    study: Study, contrasts: pd.DataFrame, comparison: Comparison, metric: Metric | None = None
) -> Row | None:
    found = contrasts["headline"].astype(bool) & (contrasts["metric"] == (metric or study.metric).name)
    for column in ("family", "variant", "baseline"):
        found &= contrasts[column] == getattr(comparison, column)
    return next(iter(contrasts[found].to_dict("records")), None)


@dataclass
class _Contrast:
    comparison: Comparison
    metric: Metric
    sides: Sides
    differences: "pd.Series[float]"
    corrected_with: tuple[Any, ...]
    row: dict[str, Any]
    beside: list["_Contrast"] = field(default_factory=list)
    """The same sides under every metric."""

    def sampling_error(self, study: Study) -> float:
        return sampling_error(study, self.comparison.weights, self.sides, self.metric, self.differences.index)


def _side(study: Study, reading: Reading) -> dict[str, Any]:
    """What may differ between the sides."""
    return {
        "step": reading.step,
        "self_cond": study.variants[reading.variant]["eval.self_cond"],
        "nfe": reading.setting("nfe"),
        "sampler": reading.setting("sampler"),
        "calls": reading.mean("denoiser_calls"),
        "sampling_flops": reading.mean("sampling_flops"),
    }


def _contrasts(study: Study, comparison: Comparison, matched: bool) -> Iterator[_Contrast]:
    """Of the metrics at matched entropy, which have one value for all temperatures, or of the others."""
    kind = [each for each in study.metrics.values() if each.contrasted and (each.stage == "temperatures") == matched]
    steps, names = study.steps_for(comparison), list(comparison.weights)
    size = study.variants[names[0]]["size"]
    for key, sides in aligned(study, steps, matched) if steps and kind else ():
        shared = {
            "sweep": study.name,
            "family": comparison.family,
            "variant": comparison.variant,
            "baseline": comparison.baseline,
            "grid": comparison.grid,
            "size": size,
            "headline": is_headline(study, sides),
            **dict(zip(PROTOCOL_COLUMNS, protocol_of(sides[names[0]], matched), strict=True)),
            TARGET: sides[names[0]].mean(TARGET) if matched else math.nan,
            **_side(study, sides[names[0]]),
            **{f"baseline_{name}": value for name, value in _side(study, sides[names[-1]]).items()},
        }
        together: list[_Contrast] = []
        for metric in kind:
            if len(differences := by_seed(comparison.weights, sides, metric)) and comparable(study, sides, metric):
                family, row = (comparison.family, size, metric.name, key), shared | {"metric": metric.name}
                together.append(_Contrast(comparison, metric, sides, differences, family, row, together))
        yield from together


def _weights_by_run(study: Study, contrast: _Contrast) -> dict[str, float]:
    """Aliases of one run count as one. So do its evaluations, for a metric that reads no samples."""
    weights: dict[str, float] = {}
    for name, side in contrast.sides.items():
        sampled = contrast.metric.stage not in ("likelihood", "bounds")
        run = f"{study.trained_as(name)} {side.step} {side.setting('evaluation_id') if sampled else ''}"
        weights[run] = weights.get(run, 0) + contrast.comparison.weights[name]
    return weights


def _needs(metric: Metric, result: Estimate, sampling_se: float) -> str:
    """What would narrow the interval more: samples, where their error is most of the variance, or seeds."""
    if result.n > 1 and metric.rewards_repetition and math.isnan(sampling_se):
        return ""
    return "samples" if sampling_se**2 > result.deviation**2 / 2 else "seeds"


def _judge(study: Study, family: Sequence[_Contrast]) -> None:
    metric, own = family[0].metric, [estimate(each.differences) for each in family]
    borrowed = pooled(own, pd.DataFrame([_weights_by_run(study, each) for each in family]).fillna(0).to_numpy(float))
    chosen, margin = borrowed if study.interval == "pooled" else own, in_own_scale(metric, study.margin)
    tests, judged = sum(pd.notna(each.p) for each in own), judge(chosen, margin)
    p_holm, pooled_p_holm = (holm([each.p for each in results]) for results in (own, borrowed))
    for index, contrast in enumerate(family):
        result, word = own[index], verdict(own[index].mean, p_holm[index])
        error = contrast.sampling_error(study) if metric.rewards_repetition else math.nan
        contrast.row |= {
            "n": result.n,
            "estimate": result.mean,
            "ci_low": result.low,
            "ci_high": result.high,
            "p": result.p,
            "p_holm": p_holm[index],
            "verdict": word,
            "seeds_needed": seeds_to_resolve(result, tests) if word == "not resolved" else math.nan,
            "pooled_ci_low": borrowed[index].low,
            "pooled_ci_high": borrowed[index].high,
            "pooled_df": borrowed[index].df,
            "pooled_p": borrowed[index].p,
            "pooled_p_holm": pooled_p_holm[index],
            "finding": judged[index].finding,
            "sampling_se": error,
            "interval": study.interval,
            "margin": margin,
            "p_negligible_holm": judged[index].p_negligible_holm,
            "needs": _needs(metric, chosen[index], error),
        }


def _loses_diversity(study: Study, contrast: _Contrast) -> bool:
    """By more than its noise: that of the samples, and that of the seeds if there are several."""
    row = contrast.row
    if not contrast.metric.diversity_loss or (row["estimate"] > 0) == (contrast.metric.better == "higher"):
        return False
    if row["n"] > 1 and not row["pooled_p" if study.interval == "pooled" else "p"] < ALPHA:
        return False
    noise = _NORMAL_QUANTILE * contrast.sampling_error(study) / math.sqrt(row["n"])
    return bool(row["n"] > 1 if math.isnan(noise) else abs(row["estimate"]) > noise)


def _flag(study: Study, contrast: _Contrast) -> str:
    """GenPPL rewards repetition, so a gain is shown with any diversity that it gave up."""
    gains = contrast.metric.rewards_repetition and contrast.row["estimate"] < 0
    losses = [each for each in contrast.beside if gains and _loses_diversity(study, each)]
    return ", ".join(f"{each.metric.diversity_loss} ({each.row['estimate']:+.2g})" for each in losses)


def contrast_frame(study: Study) -> pd.DataFrame:
    """A row for each comparison, protocol and metric. A metric on a log scale is in ln units.

    Each is judged within the whole study, whatever part of it is shown.
    """
    whole = study.whole
    asked = product(all_comparisons(whole), (False, True))
    found = [contrast for comparison, matched in asked for contrast in _contrasts(whole, comparison, matched)]
    families: dict[tuple[Any, ...], list[_Contrast]] = {}
    for contrast in found:
        families.setdefault(contrast.corrected_with, []).append(contrast)
    for family in families.values():
        _judge(whole, family)
    rows = [each.row | {"flag": _flag(whole, each)} for each in found if study.shows(each.comparison)]
    return pd.DataFrame(rows, columns=COLUMNS)

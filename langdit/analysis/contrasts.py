"""Paired contrasts: a weighted sum of variants, taken per seed over the seeds that all of them finished."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import pandas as pd

from langdit.analysis.alignment import PROTOCOL_COLUMNS, aligned, comparable, is_headline, protocol_of
from langdit.analysis.matched import TARGET
from langdit.analysis.statistics import Estimate, estimate, holm, seeds_to_resolve, verdict
from langdit.analysis.study import Reading, Study
from langdit.spec.metrics import Metric
from langdit.spec.sweep import Comparison, pair

COLUMNS = [
    *("sweep", "family", "variant", "baseline", "metric", "step", "baseline_step"),
    *("nfe", "temperature", "protocol", "scorer", "n", "estimate", "ci_low", "ci_high", "p", "p_holm"),
    *("verdict", "seeds_needed", "flag", "grid", "headline", "samples", "eval_seed", "self_cond", "baseline_self_cond"),
    *(
        "baseline_nfe",
        "sampler",
        "baseline_sampler",
        "calls",
        "baseline_calls",
        "sampling_flops",
        "baseline_sampling_flops",
    ),
    *("prompt_tokens", TARGET),
]


def paired(weights: Mapping[str, float], readings: Mapping[str, Reading], metric: Metric) -> Estimate:
    by_seed = pd.DataFrame({name: readings[name].values(metric) for name in weights}).dropna()
    return estimate((by_seed * pd.Series(weights)).sum(axis=1))


def _tuned(study: Study) -> list[Comparison]:
    """Every pair again, with each side at its own best grid value."""
    best, found = study.best_by_nelbo(), {}
    for comparison in study.comparisons:
        bases = tuple(study.variants[name]["base_variant"] for name in comparison.weights)
        if not comparison.factors and all(base in best for base in bases):
            found[bases] = pair("tuned", best[bases[0]], best[bases[1]], final_steps=comparison.final_steps)
    return list(found.values())


def _flag(results: Mapping[Metric, Estimate]) -> str:
    """GenPPL rewards repetition, so a gain is shown with any diversity that it gave up."""
    return ", ".join(
        f"{metric.diversity_loss} ({result.mean:+.2g})"
        for metric, result in results.items()
        if metric.diversity_loss and (result.mean < 0 if metric.better == "higher" else result.mean > 0)
    )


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


def _rows(study: Study, comparison: Comparison, matched: bool) -> Iterator[dict[str, Any]]:
    """Of the metrics at matched entropy, which have one value for all temperatures, or of the others."""
    kind = [each for each in study.metrics.values() if each.contrasted and (each.stage == "temperatures") == matched]
    steps, names = study.steps_for(comparison), list(comparison.weights)
    for key, sides in aligned(study, steps, matched) if steps and kind else ():
        metrics = [metric for metric in kind if comparable(study, sides, metric)]
        results = {metric: paired(comparison.weights, sides, metric) for metric in metrics}
        shared = {
            "sweep": study.name,
            "family": comparison.family,
            "variant": comparison.variant,
            "baseline": comparison.baseline,
            "grid": comparison.grid,
            "headline": is_headline(study, sides),
            **dict(zip(PROTOCOL_COLUMNS, protocol_of(sides[names[0]], matched), strict=True)),
            TARGET: sides[names[0]].mean(TARGET) if matched else math.nan,
            **_side(study, sides[names[0]]),
            **{f"baseline_{name}": value for name, value in _side(study, sides[names[-1]]).items()},
        }
        for metric, result in results.items():
            if result.n:
                yield shared | {
                    "metric": metric.name,
                    "n": result.n,
                    "estimate": result.mean,
                    "ci_low": result.low,
                    "ci_high": result.high,
                    "p": result.p,
                    "flag": _flag(results) if metric.rewards_repetition and result.mean < 0 else "",
                    "result": result,
                    "corrected_with": (comparison.family, metric.name, key),
                }


def _judge(family: Sequence[dict[str, Any]]) -> None:
    tests = sum(pd.notna(row["p"]) for row in family)
    for row, p_holm in zip(family, holm([row["p"] for row in family]), strict=True):
        row |= {"p_holm": p_holm, "verdict": verdict(row["estimate"], p_holm)}
        if row["verdict"] == "not resolved":
            row["seeds_needed"] = seeds_to_resolve(row["result"], tests)


def contrast_frame(study: Study) -> pd.DataFrame:
    """A row for each comparison, protocol and metric. A metric on a log scale is in ln units."""
    asked = product((*study.comparisons, *_tuned(study)), (False, True))
    rows = [row for comparison, matched in asked for row in _rows(study, comparison, matched)]
    families: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for row in rows:
        families.setdefault(row["corrected_with"], []).append(row)
    for family in families.values():
        _judge(family)
    return pd.DataFrame(rows, columns=COLUMNS)

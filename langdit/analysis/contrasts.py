"""Paired contrasts: a weighted sum of variants, taken per seed over the seeds that all of them finished."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from langdit.analysis.statistics import Estimate, estimate, holm, seeds_to_resolve, verdict
from langdit.analysis.study import LOGARITHMIC, PROTOCOL_COLUMNS, Reading, Study
from langdit.spec.sweep import Comparison, pair

METRICS = ("gen_ppl", "gen_ppl_byte", "entropy", "repetition", "nelbo", "ode_bound")
COLUMNS = [
    *("sweep", "family", "variant", "baseline", "metric", "step", "baseline_step"),
    *("nfe", "temperature", "protocol", "scorer", "n", "estimate", "ci_low", "ci_high", "p", "p_holm"),
    *("verdict", "seeds_needed", "flag", "grid", "headline", "samples", "eval_seed", "self_cond", "baseline_self_cond"),
]


def paired(weights: Mapping[str, float], readings: Mapping[str, Reading], metric: str) -> Estimate:
    by_seed = pd.DataFrame({name: readings[name].values(metric) for name in weights}).dropna()
    return estimate((by_seed * pd.Series(weights)).sum(axis=1))


def aligned(study: Study, comparison: Comparison) -> Iterator[tuple[dict[str, Any], dict[str, Reading]]]:
    """Each protocol that every side has, with the sides' readings under it."""
    steps = study.steps_for(comparison)
    if steps is None:
        return
    sides = {name: study.readings(name, step) for name, step in steps.items()}
    for protocol in next(iter(sides.values())):
        if all(protocol in side for side in sides.values()):
            yield (
                dict(zip(PROTOCOL_COLUMNS, protocol, strict=True)),
                {name: side[protocol] for name, side in sides.items()},
            )


def _tuned(study: Study) -> list[Comparison]:
    """Every pair again, with each side at its own best grid value."""
    best, found = study.best_by_nelbo(), {}
    for comparison in study.comparisons:
        bases = tuple(study.variants[name]["base_variant"] for name in comparison.weights)
        if not comparison.factors and all(base in best for base in bases):
            found[bases] = pair("tuned", best[bases[0]], best[bases[1]], final_steps=comparison.final_steps)
    return list(found.values())


def _flag(results: Mapping[str, Estimate]) -> str:
    """GenPPL rewards repetition, so a gain is shown with any diversity that it gave up."""
    entropy, repetition = results["entropy"].mean, results["repetition"].mean
    losses = [f"lower entropy ({entropy:+.2g})"] * (entropy < 0) + [f"more repetition ({repetition:+.2g})"] * (
        repetition > 0
    )
    return ", ".join(losses)


def _rows(study: Study, comparison: Comparison) -> Iterator[dict[str, Any]]:
    names = list(comparison.weights)
    for protocol, readings in aligned(study, comparison):
        results = {metric: paired(comparison.weights, readings, metric) for metric in METRICS}
        headline = all(
            len(study.reading(name, side.step).rows.index.intersection(side.rows.index))
            for name, side in readings.items()
        )
        for metric, result in results.items():
            if result.n:
                yield protocol | {
                    "sweep": study.name,
                    "family": comparison.family,
                    "variant": comparison.variant,
                    "baseline": comparison.baseline,
                    "metric": metric,
                    "step": readings[names[0]].step,
                    "baseline_step": readings[names[-1]].step,
                    "self_cond": study.variants[names[0]]["eval.self_cond"],
                    "baseline_self_cond": study.variants[names[-1]]["eval.self_cond"],
                    "n": result.n,
                    "estimate": result.mean,
                    "ci_low": result.low,
                    "ci_high": result.high,
                    "p": result.p,
                    "flag": _flag(results) if metric in LOGARITHMIC and result.mean < 0 else "",
                    "grid": comparison.grid,
                    "headline": headline,
                    "result": result,
                }


def _judge(family: Sequence[dict[str, Any]]) -> None:
    tests = sum(pd.notna(row["p"]) for row in family)
    for row, p_holm in zip(family, holm([row["p"] for row in family]), strict=True):
        row |= {"p_holm": p_holm, "verdict": verdict(row["estimate"], p_holm)}
        if row["verdict"] == "not resolved":
            row["seeds_needed"] = seeds_to_resolve(row["result"], tests)


def contrast_frame(study: Study) -> pd.DataFrame:
    """A row for each comparison, protocol and metric. Both GenPPLs are in ln units."""
    rows = [row for comparison in (*study.comparisons, *_tuned(study)) for row in _rows(study, comparison)]
    families: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for row in rows:
        families.setdefault(tuple(row[key] for key in ("family", "metric", *PROTOCOL_COLUMNS)), []).append(row)
    for family in families.values():
        _judge(family)
    return pd.DataFrame(rows, columns=COLUMNS)

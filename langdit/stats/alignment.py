"""Which evaluations of a comparison's sides are read against each other."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import combinations, product
from typing import Any, Literal

import pandas as pd

from langdit.config.settings import TRUTH
from langdit.registry.metrics import LIKELIHOOD, METRICS, Metric
from langdit.stats.matched_entropy import TARGET_ENTROPY
from langdit.stats.results import Measurement, Results, VariantInfo, comparable

Sides = Mapping[str, Measurement]
"""The measurements that a contrast is made from, by variant. The baseline is the last."""
Obstacle = Literal[
    "tokenizers", "held_out_text", "no_common_step", "no_final_step", "early_step", "no_common_evaluation", "no_runs"
]
"""Why variants cannot be compared under a metric."""

_SHARED_SETTINGS = ("protocol", "scorer", "samples", "eval_seed", "prompt_tokens")
"""What must be equal on all sides. The sampler and `eval.self_cond` may differ: they can be the change under test."""
_STAGE_COLUMNS = {
    "likelihood": ("nelbo_rows", "nelbo_estimator"),
    "bounds": ("ode_rows", "ode_steps"),
    "temperatures": (TARGET_ENTROPY,),
}
"""What must be equal too, but only for the metrics of one stage."""
_TOKENS = ("tokenizer_pin",)
_CUTTING = ("tokenizer_pin", "data.length")
"""What cuts one text into other rows, across which a figure a byte still holds."""
_CHECKSUMS = ("held_out_checksum", "data_checksum")
"""Of a run's held-out tokens, and of all its tokens. The first that two runs both have decides."""
_PIN = "held_out_pin"
_PER_BYTE = METRICS["nelbo_byte"]
_HEADLINE = None


def _pairings(offered: Mapping[str, list[Measurement]], column: str, may_differ: bool) -> dict[Any, dict[str, Any]]:
    """The ways to pair the sides on a setting: by each value that they share, and if `may_differ` by their first."""
    values = {name: list(dict.fromkeys(each.settings[column] for each in own)) for name, own in offered.items()}
    firsts = {name: own[0] for name, own in values.items()}
    found: dict[Any, dict[str, Any]] = {_HEADLINE: firsts} if may_differ else {}
    for value in dict.fromkeys(value for own in values.values() for value in own):
        if all(value in own or (may_differ and len(own) == 1) for own in values.values()):
            chosen = {name: value if value in own else own[0] for name, own in values.items()}
            found[_HEADLINE if chosen == firsts else value] = chosen
    return found


def _budget_key(sides: Sides) -> tuple[Any, ...]:
    """The baseline's NFE and numbers of held-out rows. Only contrasts that agree in them are corrected together."""
    asked = list(sides.values())[-1].variant.settings
    budgets = [side.settings["nfe"] for side in sides.values() if side.variant.uses_nfe]
    return budgets[-1] if budgets else asked["eval.nfe"][0], asked["eval.nelbo_rows"], asked["eval.ode_rows"]


def align(results: Results, steps: Mapping[str, int], any_temperature: bool) -> Iterator[tuple[tuple[Any, ...], Sides]]:
    """The sides under each evaluation that they share, with a key that is equal for like evaluations.

    With `any_temperature`, each side is read at its own first one: a metric at matched entropy has one value for all.
    """
    variants = [results.variants[name] for name in steps]
    offered = {name: results.measurements(name, step) for name, step in steps.items()}
    shared_columns: tuple[str, ...] = ("temperature", *_SHARED_SETTINGS)
    if any_temperature:
        shared_columns = _SHARED_SETTINGS
        for variant in variants:
            first = variant.settings["eval.temperature"][0]
            offered[variant.name] = [each for each in offered[variant.name] if each.settings["temperature"] == first]
    if not offered or not all(offered.values()):
        return
    # A step of one formulation is not a step of another, so across them each side keeps its own `nfe`.
    own_budgets = _differ(variants, ["formulation.name"]) or not all(variant.uses_nfe for variant in variants)
    samplers = _pairings(offered, "sampler", may_differ=True)
    budgets = _pairings(offered, "nfe", may_differ=own_budgets)
    for sampler, budget in product(samplers, budgets):
        by_settings: dict[tuple[Any, ...], dict[str, Measurement]] = {}
        for name, measurements in offered.items():
            for each in measurements:
                if (
                    each.settings["sampler"] == samplers[sampler][name]
                    and each.settings["nfe"] == budgets[budget][name]
                ):
                    shared = tuple(each.settings[column] for column in shared_columns)
                    by_settings.setdefault(shared, {})[name] = each
        for shared, sides in by_settings.items():
            if len(sides) == len(offered):
                yield (*shared, sampler, *_budget_key(sides)), sides


def _differ(variants: Collection[VariantInfo], columns: Iterable[str]) -> bool:
    return any(len({variant.comparable_value(column) for variant in variants}) > 1 for column in columns)


def likelihood_for(variants: Collection[VariantInfo]) -> Metric:
    """The NELBO by which these variants can be compared: per token, or per byte where they cut text differently."""
    return _PER_BYTE if _differ(variants, _CUTTING) else LIKELIHOOD


def _same_text(one: Mapping[Any, Any], other: Mapping[Any, Any]) -> bool:
    """Whether two runs hold out the same text.

    Checksums of tokens say nothing across tokenizers, and a run may have none. Then the two must read the same corpus
    in the same way.
    """

    def agree(columns: Iterable[str]) -> bool:
        return all(comparable(one.get(column)) == comparable(other.get(column)) for column in columns)

    # The held-out text of a mixture or of `data.held_out` does not follow from the training tokens.
    is_pinned = pd.notna(one.get(_PIN)) or pd.notna(other.get(_PIN))
    if agree(_TOKENS):
        for checksum in _CHECKSUMS[:1] if is_pinned else _CHECKSUMS:
            if pd.notna(one.get(checksum)) and pd.notna(other.get(checksum)):
                return agree([checksum])
    if is_pinned:
        return agree([_PIN])
    reading = {column for column in one if column.startswith("data.")} - {"data.source", "data.tokenizer", *_CUTTING}
    return agree(["data_pin", *reading])


def texts_differ(variants: Collection[VariantInfo]) -> bool:
    """Whether any two variants hold out different text.

    Seeds are taken singly, as a contrast takes them: a corpus may change under its name between two.
    """
    for one, other in combinations(variants, 2):
        pairs = [(one.runs[seed], other.runs[seed]) for seed in one.seeds & other.seeds]
        evaluated = [pair for pair in pairs if all(pd.notna(run.get(_CHECKSUMS[0])) for run in pair)]
        if not all(_same_text(*pair) for pair in evaluated or pairs):
            return True
    return False


def _rests_on_held_out_rows(variant: VariantInfo, metric: Metric) -> bool:
    matches_real_text = metric.stage == "temperatures" and pd.isna(variant.settings.get("report.entropy"))
    has_prompts = (variant.settings.get("eval.prompt_tokens") or 0) > 0
    # Another chain is another scorer, and rows of another length give the KL another floor.
    is_scored_by_chain = metric.stage in ("scores", "temperatures") and variant.settings.get("eval.scorer") == TRUTH
    reads_the_corpus = metric.stage in ("likelihood", "bounds", "features", "transitions")
    return reads_the_corpus or matches_real_text or has_prompts or is_scored_by_chain


def why_incomparable(variants: Collection[VariantInfo], metric: Metric) -> Obstacle | None:
    """What keeps the metric from meaning the same for these variants, if anything does."""
    if not metric.across_tokenizers and _differ(variants, _TOKENS):
        return "tokenizers"
    if any(_rests_on_held_out_rows(variant, metric) for variant in variants):
        # Rows are the held-out tokens, cut to a length and framed.
        layout = ("data.framing", *(() if metric == _PER_BYTE else _CUTTING))
        if _differ(variants, layout) or texts_differ(variants):
            return "held_out_text"
    return None


def are_comparable(sides: Sides, metric: Metric) -> bool:
    """Whether the metric means the same on all of these aligned sides."""
    for column in _STAGE_COLUMNS.get(metric.stage, ()):
        values = {value for side in sides.values() for value in side.rows.get(column, ()) if pd.notna(value)}
        if len(values) > 1:
            return False
    return not why_incomparable([side.variant for side in sides.values()], metric)


def are_measured_alike(measurements: Collection[Measurement], metric: Metric) -> bool:
    """Whether the metric means the same for measurements that no contrast has aligned, such as those of three sizes."""
    columns = () if metric.stage in ("likelihood", "bounds") else (*_SHARED_SETTINGS, "temperature", "nfe", "sampler")
    settings = {tuple(each.settings[column] for column in columns) for each in measurements}
    return len(settings) == 1 and are_comparable({each.variant.name: each for each in measurements}, metric)


def error_common_to_seeds(weights: Mapping[str, float], sides: Sides, metric: Metric) -> float:
    """The standard error of a difference in NELBO that no spread over seeds shows.

    Every seed gets the same rows and draws. Their error cancels between like sides, but not between those that cut the
    text differently, or whose formulations have other estimators.
    """
    variants = [side.variant for side in sides.values()]
    if metric.stage != "likelihood" or not _differ(variants, (*_CUTTING, "formulation.name")):
        return 0
    column = f"{(metric if metric == _PER_BYTE else LIKELIHOOD).name}_se"
    errors = [weights[name] * side.mean.get(column, math.nan) for name, side in sides.items()]
    return math.hypot(*(error for error in errors if not math.isnan(error)))


def weighted_sum(weights: Mapping[str, float], sides: Sides, metric: Metric) -> "pd.Series[float]":
    """The weighted sum of the sides' values, for each seed that all of them have."""
    values = pd.DataFrame({name: sides[name].values[metric.name] for name in weights}).dropna()
    return (values * pd.Series(weights)).sum(axis=1)

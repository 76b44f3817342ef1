"""The metrics that are read from a set of samples. `registry.metrics` declares them."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from langdit import registry
from langdit.errors import InputError
from langdit.evaluation.distances import TextFeatures
from langdit.registry.metrics import METRICS, Metric
from langdit.registry.plugin_code import definitions
from langdit.registry.table import Part, implements

_NGRAM = 4


class Score(NamedTuple):
    """A text's negative log-likelihood under the scorer, and the tokens and bytes that it covers."""

    nll_sum: float = 0.0
    scored_tokens: int = 0
    scored_bytes: int = 0


class Passage(NamedTuple):
    """A text to score, with its prompt."""

    text: str
    prompt: str = ""
    """What comes before the text. The scorer reads it, and does not score it."""


class ScorerOutput(NamedTuple):
    """What the scorer's one pass gives for a passage."""

    score: Score = Score()
    features: TextFeatures | None = None
    """[2, width], unless the text has no token."""


class Sample(NamedTuple):
    """One generated or held-out row, as a metric sees it. A prompt is no part of it.

    Example:
        @plugins.metric("words", better="higher")
        def words(samples: list[plugins.Sample]) -> float:
            return sum(len(sample.text.split()) for sample in samples) / len(samples)
    """

    token_ids: Sequence[int]
    """The ids in the model's own vocabulary, without padding."""
    text: str
    nll_sum: float
    """The scorer's negative log-likelihood of the text, in nats."""
    scored_tokens: int
    """The number of the scorer's tokens that `nll_sum` covers."""
    scored_bytes: int
    """The UTF-8 bytes of those tokens."""


def _pooled(losses: Sequence[float], counts: Sequence[int]) -> tuple[float, float]:
    """exp(y) with y = ΣL/ΣT, and y's sampling error √(N/(N − 1)·Σ(L − y·T)²)/ΣT."""
    total = sum(counts)
    size = len(counts)
    if total == 0:
        return math.nan, math.nan
    mean = math.fsum(losses) / total
    spread = math.fsum((loss - mean * count) ** 2 for loss, count in zip(losses, counts, strict=True))
    error = math.sqrt(size / (size - 1) * spread) / total if size > 1 else math.nan
    return math.exp(mean), error


@implements("metric", "gen_ppl")
def gen_ppl(samples: Sequence[Sample]) -> dict[str, float]:
    """Generation perplexity per token, pooled over the texts. The `_se` figure is in ln units."""
    counts = [sample.scored_tokens for sample in samples]
    value, error = _pooled([sample.nll_sum for sample in samples], counts)
    return {"gen_ppl": value, "gen_ppl_se": error, "scored_tokens": sum(counts)}


@implements("metric", "gen_ppl_byte")
def gen_ppl_byte(samples: Sequence[Sample]) -> dict[str, float]:
    """Generation perplexity per byte, pooled over the texts."""
    sizes = [sample.scored_bytes for sample in samples]
    value, error = _pooled([sample.nll_sum for sample in samples], sizes)
    return {"gen_ppl_byte": value, "gen_ppl_byte_se": error, "scored_bytes": sum(sizes)}


def row_entropy(ids: Sequence[int]) -> float:
    """The unigram entropy of one row of ids, in nats."""
    return math.fsum(count / len(ids) * math.log(len(ids) / count) for count in Counter(ids).values())


def row_repetition(ids: Sequence[int]) -> float:
    """The share of one row's 4-grams that repeat an earlier one."""
    grams = [tuple(ids[start : start + _NGRAM]) for start in range(len(ids) - _NGRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


@implements("metric", "entropy")
def entropy(samples: Sequence[Sample]) -> float:
    """The mean of each sample's own unigram entropy."""
    return fmean(row_entropy(sample.token_ids) for sample in samples)


@implements("metric", "repetition")
def repetition(samples: Sequence[Sample]) -> float:
    """The mean of each sample's share of repeated 4-grams."""
    return fmean(row_repetition(sample.token_ids) for sample in samples)


@implements("metric", "duplicates")
def duplicates(samples: Sequence[Sample]) -> float:
    """The share of samples that repeat an earlier one."""
    return 1 - len({tuple(sample.token_ids) for sample in samples}) / len(samples)


def measure(samples: Sequence[Sample], metrics: Iterable[Metric] = METRICS.values()) -> dict[str, float]:
    """Computes the metrics of samples and scores, with any figures that a built-in one gives beside its own."""
    values: dict[str, float] = {}
    for metric in metrics:
        if metric.stage in ("samples", "scores"):
            part = registry.recorded("metric", metric.name, metric.plugin_id)
            result = part.call(list(samples), options=part.options.model_validate_json(metric.options))
            if part.origin is None and isinstance(result, dict):
                values |= result
            else:
                values[metric.name] = _number(result, part)
    return values


def _number(result: Any, part: Part) -> float:
    try:
        return float(result)
    except (TypeError, ValueError):
        raise InputError(f"{definitions([part])} must give one number, not a {type(result).__name__}.") from None

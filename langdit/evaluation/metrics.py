"""The metrics that are read from a set of samples. `registry.metrics` declares them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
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


def sample_of(
    row: Sequence[int], scored: Mapping[str, Any], prompt_tokens: int, tokenizer_size: float, padding_id: float | None
) -> Sample:
    """Joins a whole row with its stored score. The prompt, padding and ids past the tokenizer's are left out."""
    ids = [token for token in row[prompt_tokens:] if token < tokenizer_size and token != padding_id]
    return Sample(ids, scored["text"], scored["nll_sum"], scored["scored_tokens"], scored.get("scored_bytes", 0))


def _row_entropy(ids: Sequence[int]) -> float:
    return math.fsum(count / len(ids) * math.log(len(ids) / count) for count in Counter(ids).values())


def _row_repetition(ids: Sequence[int]) -> float:
    grams = [tuple(ids[start : start + _NGRAM]) for start in range(len(ids) - _NGRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


SHARES: dict[str, Callable[[Sample], tuple[float, int]]] = {
    "gen_ppl": lambda sample: (sample.nll_sum, sample.scored_tokens),
    "gen_ppl_byte": lambda sample: (sample.nll_sum, sample.scored_bytes),
    "entropy": lambda sample: (_row_entropy(sample.token_ids), 1),
    "repetition": lambda sample: (_row_repetition(sample.token_ids), 1),
}
"""A sample's (L, T), for the metrics that are y = ΣL/ΣT or exp(y). Each metric and its sampling error come from it."""


def ratio(name: str, samples: Sequence[Sample]) -> tuple[float, list[float]]:
    """A metric's y = ΣL/ΣT, and each sample's residual (L − y·T)/ΣT."""
    shares = [SHARES[name](sample) for sample in samples]
    total = sum(count for _, count in shares) or math.nan
    mean = math.fsum(amount for amount, _ in shares) / total
    return mean, [(amount - mean * count) / total for amount, count in shares]


def standard_error(residuals: Sequence[float]) -> float:
    """The sampling error √(N/(N − 1)·Σr²), from the residuals that `ratio` gives or a weighted sum of such."""
    count = len(residuals)
    return math.sqrt(count / (count - 1) * math.fsum(each**2 for each in residuals)) if count > 1 else math.nan


def _perplexity(name: str, samples: Sequence[Sample]) -> dict[str, float]:
    """The `_se` figure is that of the perplexity's logarithm."""
    mean, residuals = ratio(name, samples)
    return {name: math.exp(mean), f"{name}_se": standard_error(residuals)}


@implements("metric", "gen_ppl")
def gen_ppl(samples: Sequence[Sample]) -> dict[str, float]:
    """Generation perplexity per token, pooled over the texts."""
    return _perplexity("gen_ppl", samples) | {"scored_tokens": sum(sample.scored_tokens for sample in samples)}


@implements("metric", "gen_ppl_byte")
def gen_ppl_byte(samples: Sequence[Sample]) -> dict[str, float]:
    """Generation perplexity per byte, pooled over the texts."""
    return _perplexity("gen_ppl_byte", samples) | {"scored_bytes": sum(sample.scored_bytes for sample in samples)}


@implements("metric", "entropy")
def entropy(samples: Sequence[Sample]) -> float:
    """The mean of each sample's own unigram entropy, in nats."""
    return ratio("entropy", samples)[0]


@implements("metric", "repetition")
def repetition(samples: Sequence[Sample]) -> float:
    """The mean of each sample's share of 4-grams that repeat an earlier one."""
    return ratio("repetition", samples)[0]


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

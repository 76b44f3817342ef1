"""Figures over a set of samples."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

_NGRAM = 4


class Score(NamedTuple):
    """What the scorer made of one text."""

    nll_sum: float = 0.0
    scored_tokens: int = 0
    scored_bytes: int = 0


def _pooled(losses: Sequence[float], counts: Sequence[int]) -> tuple[float, float]:
    """exp(y) with y = ΣL/ΣT, and y's sampling error √(N/(N − 1)·Σ(L − y·T)²)/ΣT."""
    total, size = sum(counts), len(counts)
    if total == 0:
        return math.nan, math.nan
    mean = math.fsum(losses) / total
    spread = math.fsum((loss - mean * count) ** 2 for loss, count in zip(losses, counts, strict=True))
    return math.exp(mean), math.sqrt(size / (size - 1) * spread) / total if size > 1 else math.nan


def perplexities(scores: Sequence[Score]) -> dict[str, float]:
    """GenPPL per token and per byte, pooled over the texts. The `_se` figures are in ln units."""
    losses = [score.nll_sum for score in scores]
    tokens, sizes = [score.scored_tokens for score in scores], [score.scored_bytes for score in scores]
    (per_token, token_error), (per_byte, byte_error) = _pooled(losses, tokens), _pooled(losses, sizes)
    return {
        "gen_ppl": per_token,
        "gen_ppl_byte": per_byte,
        "gen_ppl_se": token_error,
        "gen_ppl_byte_se": byte_error,
        "scored_tokens": sum(tokens),
        "scored_bytes": sum(sizes),
    }


def _entropy(ids: Sequence[int]) -> float:
    return math.fsum(count / len(ids) * math.log(len(ids) / count) for count in Counter(ids).values())


def _repeated_share(ids: Sequence[int]) -> float:
    grams = [tuple(ids[start : start + _NGRAM]) for start in range(len(ids) - _NGRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def diversity(samples: Sequence[Sequence[int]]) -> dict[str, float]:
    """Means of each sample's own unigram entropy and share of repeated 4-grams, and the share of duplicate samples."""
    return {
        "entropy": fmean(map(_entropy, samples)),
        "repetition": fmean(map(_repeated_share, samples)),
        "duplicates": 1 - len(set(map(tuple, samples))) / len(samples),
    }

"""What a known chain says of rows of its states. It needs no torch."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from langdit.config.corpus.chain import Chain
from langdit.data.tokenizer import Tokenizer, chain_of
from langdit.evaluation.metrics import Score, standard_error
from langdit.registry.metrics import TRANSITION_KL

Rows = NDArray[np.int64]
_FEATURE_WIDTH = 64


def generated(rows: ArrayLike, prompt_tokens: int) -> Rows:
    """The part of each row whose transitions end in a generated token. It starts at the prompt's last token."""
    return np.asarray(rows, np.int64)[:, max(prompt_tokens - 1, 0) :]


def true_scores(tokenizer: Tokenizer, rows: Rows) -> list[Score]:
    """Scores each transition by T. As under any scorer, a row's first token is only read."""
    pairs = zip(chain_of(tokenizer).transition_nll(rows).tolist(), rows[:, 1:].tolist(), strict=True)
    return [Score(nll, len(scored), tokenizer.text_bytes(scored)) for nll, scored in pairs]


def kl_ratio(rows: Rows, nll: ArrayLike) -> tuple[float, list[float]]:
    """Σ n_ij·ln((n_ij/n_i)/T_ij)/M, from each row's sum of −ln T. Also each row's residual, as `ratio` gives it.

    A row also moves the frequencies n_ij/n_i. They sum to one, so to first order that adds nothing to its residual.
    """
    size = int(rows.max()) + 1
    before = rows[:, :-1]
    pairs = before * size + rows[:, 1:]
    frequencies = np.bincount(pairs.ravel())[pairs] / np.bincount(before.ravel())[before]
    by_row = np.log(frequencies).sum(1) + np.asarray(nll)
    return math.fsum(by_row) / pairs.size, ((by_row - by_row.mean()) / pairs.size).tolist()


def transition_kl(chain: Chain, rows: Rows) -> dict[str, float]:
    """How far the rows' transitions are from the chain's, in nats, with its sampling error."""
    value, residuals = kl_ratio(rows, chain.transition_nll(rows))
    return {TRANSITION_KL.name: value, f"{TRANSITION_KL.name}_se": standard_error(residuals)}


def transition_kl_of_any_lengths(chain: Chain, rows: Sequence[Sequence[int]]) -> dict[str, float]:
    """As `transition_kl`, for rows that may differ in length."""
    pairs = np.array([pair for row in rows for pair in pairwise(row)], np.int64)
    owners = np.repeat(np.arange(len(rows)), [max(len(row) - 1, 0) for row in rows])
    value, residuals = kl_ratio(pairs, chain.transition_nll(pairs))
    by_row = np.bincount(owners, residuals, len(rows))
    return {TRANSITION_KL.name: value, f"{TRANSITION_KL.name}_se": standard_error(by_row.tolist())}


def transition_features(chain: Chain, rows: Rows) -> NDArray[np.float32]:
    """Stands in for a scorer's two states of each row: a fixed random projection of its counts of transitions."""
    left, right = np.random.default_rng(0).choice([-1, 1], (2, len(chain.states), _FEATURE_WIDTH))
    sums = np.array([(left[row[:-1]] * right[row[1:]]).sum(0) for row in rows])
    unit = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    return np.stack([unit, unit], 1).astype(np.float32)

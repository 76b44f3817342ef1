"""The error that a contrast owes to its finite number of samples. It is never added to an interval over seeds."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from langdit.evaluation.metrics import row_entropy, row_repetition
from langdit.registry.metrics import Metric
from langdit.stats.alignment import Sides
from langdit.stats.results import Measurement, SampleReader

_SHARES: dict[str, Callable[[Mapping[str, Any]], tuple[float, float]]] = {
    "gen_ppl": lambda sample: (sample["nll_sum"], sample["scored_tokens"]),
    "gen_ppl_byte": lambda sample: (sample["nll_sum"], sample.get("scored_bytes", math.nan)),
    "entropy": lambda sample: (row_entropy(sample["token_ids"]), 1),
    "repetition": lambda sample: (row_repetition(sample["token_ids"]), 1),
}
"""A sample's (L, T), for the metrics that are y = ΣL/ΣT."""


def _residuals(read: SampleReader, side: Measurement, seed: int, metric: Metric) -> NDArray[np.float64]:
    """r_i = (L_i − y·T_i)/ΣT, by sample id."""
    row = side.rows[side.rows["seed"] == seed].iloc[0]
    samples = read(row["run_id"], side.step, row["evaluation_id"], metric.stage == "samples")
    losses, counts = np.array([_SHARES[metric.name](sample) for sample in samples], float).reshape(-1, 2).T
    total = counts.sum() or math.nan
    residuals: NDArray[np.float64] = (losses - losses.sum() / total * counts) / total
    return residuals


def sampling_error(
    read: SampleReader, weights: Mapping[str, float], sides: Sides, metric: Metric, seeds: Iterable[int]
) -> float:
    """The sampling error of one seed's contrast, as the root mean square over seeds. NaN where it is unknown."""
    if metric.name not in _SHARES:
        return math.nan
    variances = []
    for seed in seeds:
        parts = [weight * _residuals(read, sides[name], seed, metric) for name, weight in weights.items()]
        count = min(map(len, parts))
        if count < 2 or count < max(map(len, parts)):
            return math.nan
        # Samples of equal id start from the same noise, so they are combined before they are squared.
        variances.append(count / (count - 1) * (np.sum(parts, axis=0) ** 2).sum())
    return math.sqrt(np.mean(variances))

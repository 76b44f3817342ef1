"""The error that a contrast owes to its finite number of samples. It is never added to an interval over seeds."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from langdit.config.settings import TRUTH
from langdit.evaluation.metrics import SHARES, ratio, sample_of, standard_error
from langdit.evaluation.truth import generated, kl_ratio
from langdit.registry.metrics import TRANSITION_KL, Metric
from langdit.stats.alignment import Sides
from langdit.stats.results import Measurement, SampleReader


def _residuals(read: SampleReader, side: Measurement, seed: int, metric: Metric) -> list[float]:
    """Each sample's residual, by sample id. Empty if the samples are not at hand."""
    row = side.rows[side.rows["seed"] == seed].iloc[0]
    if metric == TRANSITION_KL:
        # Only the scores of the chain itself say what T is.
        stored = read(row["run_id"], side.step, row["evaluation_id"], True) if row["scorer"] == TRUTH else []
        if not stored:
            return []
        ids = generated([each["token_ids"] for each in stored], int(row["prompt_tokens"]))
        return kl_ratio(ids, [each["nll_sum"] for each in stored])[1]
    of_ids = metric.stage == "samples"
    run = side.variant.runs[seed]
    knows_padding = pd.notna(run.get("tokenizer_size"))
    layout = int(row["prompt_tokens"]), run["tokenizer_size"] if knows_padding else math.inf, run.get("padding_id")
    stored = read(row["run_id"], side.step, row["evaluation_id"], of_ids)
    mean, residuals = ratio(
        metric.name, [sample_of(each["token_ids"] if of_ids else [], each, *layout) for each in stored]
    )
    if of_ids and not knows_padding and not math.isclose(mean, row[metric.name]):
        return []  # The stored figure left out some ids, and nothing says which.
    return residuals


def sampling_error(
    read: SampleReader, weights: Mapping[str, float], sides: Sides, metric: Metric, seeds: Iterable[int]
) -> float:
    """The sampling error of one seed's contrast, as the root mean square over seeds. NaN where it is unknown."""
    if metric.name not in SHARES and metric != TRANSITION_KL:
        return math.nan
    variances = []
    for seed in seeds:
        parts = [weight * np.array(_residuals(read, sides[name], seed, metric)) for name, weight in weights.items()]
        if len(set(map(len, parts))) > 1:
            return math.nan
        # Samples of equal id start from the same noise, so they are combined before they are squared.
        variances.append(standard_error(np.sum(parts, axis=0).tolist()) ** 2)
    return math.sqrt(np.mean(variances))

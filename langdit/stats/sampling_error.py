"""The error that a contrast owes to its finite number of samples. It is never added to an interval over seeds."""

import json
import math
from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from langdit.config.settings import TRUTH
from langdit.evaluation.metrics import SHARES, ratio, sample_of, standard_error
from langdit.evaluation.truth import generated, kl_ratio
from langdit.registry.metrics import GEN_PPL, TRANSITION_KL, Metric
from langdit.stats.alignment import Sides
from langdit.stats.results import Measurement, Results, SampleReader
from langdit.values import fingerprint
from langdit.workspace.results import VARIANCES


def _row(side: Measurement, seed: int) -> "pd.Series[Any]":
    return side.rows[side.rows["seed"] == seed].iloc[0]


def _residuals(read: SampleReader, side: Measurement, seed: int, metric: Metric) -> list[float]:
    """Each sample's residual, by sample id. Empty if the samples are not at hand."""
    row = _row(side, seed)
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


def variance_key(weights: Mapping[str, float], sides: Sides, metric: Metric, seed: int) -> str:
    """Names one seed's contrast by its evaluations. Their figures are part of it, since a run may be trained again."""
    terms = []
    for name, weight in weights.items():
        row = _row(sides[name], seed)
        terms.append((row["run_id"], int(row["step"]), row["evaluation_id"], float(row[GEN_PPL.name]), float(weight)))
    return fingerprint({"metric": metric.name, "terms": sorted(terms)})


def _variance(results: Results, weights: Mapping[str, float], sides: Sides, metric: Metric, seed: int) -> float:
    """One seed's sampling variance: from the samples, or else as a pack without them has stored it."""
    read = results.read_samples
    parts = [weight * np.array(_residuals(read, sides[name], seed, metric)) for name, weight in weights.items()]
    variance = math.nan
    if len(set(map(len, parts))) == 1:
        # Samples of equal id start from the same noise, so they are combined before they are squared.
        variance = standard_error(np.sum(parts, axis=0).tolist()) ** 2
    keeper = min((sides[name].variant.runs[seed] for name in weights), key=itemgetter("run_id"))
    key = variance_key(weights, sides, metric, seed)
    if math.isnan(variance) and isinstance(keeper.get(VARIANCES), str):
        variance = json.loads(keeper[VARIANCES]).get(key, math.nan)
    if not math.isnan(variance):
        results.variances[keeper["run_id"]][key] = variance
    return variance


def sampling_error(
    results: Results, weights: Mapping[str, float], sides: Sides, metric: Metric, seeds: Iterable[int]
) -> float:
    """The sampling error of one seed's contrast, as the root mean square over seeds. NaN where it is unknown."""
    if metric.name not in SHARES and metric != TRANSITION_KL:
        return math.nan
    return math.sqrt(np.mean([_variance(results, weights, sides, metric, seed) for seed in seeds]))

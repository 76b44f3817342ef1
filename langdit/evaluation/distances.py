"""How far samples are from real text, by the scorer's last-layer states.

Features are [texts, 2, width]: each text's mean state and its last one, both of unit length.
"""

import math
import warnings
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from langdit import registry
from langdit.registry.metrics import FEWEST_COMPARED, Metric
from langdit.registry.table import implements

TextFeatures = NDArray[np.float32]
MOST_COMPARED = 10_000
"""The most texts a side, since MMD's memory grows with the square."""
_MEAN = 0
_LAST = 1
_KEPT_VARIANCE = 0.9
_TEXTS_A_CLUSTER = 10
_STARTS = 5
_MIXTURES = np.linspace(1e-6, 1 - 1e-6, 25)
_SCALING = 5


def stack_features(features: Iterable[TextFeatures | None]) -> TextFeatures:
    """Stacks the features of single texts. A text without a token has none, and is left out."""
    return np.array([each for each in features if each is not None][:MOST_COMPARED], np.float32)


def distance(metric: Metric, samples: TextFeatures, real: TextFeatures) -> float:
    """Computes a metric of features, such as MMD. It is NaN if either side has too few texts."""
    if min(len(samples), len(real)) < FEWEST_COMPARED:
        return math.nan
    part = registry.recorded("metric", metric.name, None)
    return float(part.call(samples.astype(np.float64), real.astype(np.float64), options=part.options()))


@implements("metric", "mmd")
def mmd(samples: NDArray[np.float64], real: NDArray[np.float64]) -> float:
    """sign·√|MMD²| by the unbiased estimate, with kernel exp(−‖a − b‖²/2h²) and real texts' median distance as h."""
    from scipy.spatial.distance import cdist, pdist

    ours = samples[:, _MEAN]
    theirs = real[:, _MEAN]
    among_real = pdist(theirs)
    width = np.median(among_real)
    if not width > 0:
        return math.nan

    def kernel(distances: NDArray[np.float64]) -> float:
        return float(np.exp(-((distances / width) ** 2) / 2).mean())

    squared = kernel(pdist(ours)) + kernel(among_real) - 2 * kernel(cdist(ours, theirs))
    return math.copysign(math.sqrt(abs(squared)), squared)


@implements("metric", "mauve")
def mauve(samples: NDArray[np.float64], real: NDArray[np.float64]) -> float:
    """The area under the divergence curve of the two sets' histograms, over clusters of both together."""
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA

    both = np.concatenate([samples[:, _LAST], real[:, _LAST]])
    count = max(2, round(min(len(samples), len(real)) / _TEXTS_A_CLUSTER))
    with warnings.catch_warnings(action="ignore"):  # Repeated texts can leave fewer points than clusters.
        reduced = PCA(_KEPT_VARIANCE, svd_solver="full").fit_transform(both)
        clusters = KMeans(count, n_init=_STARTS, random_state=0).fit_predict(reduced)
    p, q = (np.bincount(side, minlength=count) / len(side) for side in np.split(clusters, [len(samples)]))
    return _area(p, q)


def _area(p: NDArray[np.float64], q: NDArray[np.float64]) -> float:
    """The area under the points (exp(−5·KL(Q‖R)), exp(−5·KL(P‖R))), for R = λP + (1 − λ)Q."""
    from scipy.special import rel_entr

    mixtures = np.outer(_MIXTURES, p) + np.outer(1 - _MIXTURES, q)
    x, y = (np.exp(-_SCALING * rel_entr(side, mixtures).sum(1)) for side in (q, p))
    return float(-np.trapezoid([0, *y, 1], [1, *x, 0]))

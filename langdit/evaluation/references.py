"""Measures real and shuffled text, to compare samples with. Runs on one corpus share the results."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from filelock import Timeout
from safetensors import SafetensorError
from safetensors.numpy import load, save

from langdit.config.evaluations import Evaluation
from langdit.data.tokenizer import chain_of
from langdit.data.tokens import Corpus
from langdit.evaluation.distances import TextFeatures, distance
from langdit.evaluation.metrics import measure
from langdit.evaluation.sample_scorer import SampleScorer, TokenRows
from langdit.evaluation.truth import generated, transition_kl
from langdit.registry.metrics import REFERENCES, Metric, why_no_distance
from langdit.training.distributed import DistributedContext
from langdit.training.trainer import device_provenance
from langdit.values import fingerprint, key
from langdit.workspace.workspace import Workspace

LOCK_SECONDS = 120
"""How long to wait for another run that measures the same rows. It may be frozen."""


class References:
    """Computes the reference values of metrics on a corpus's held-out rows, and stores them in the workspace."""

    def __init__(
        self,
        workspace: Workspace,
        corpus: Corpus,
        sample_scorer: SampleScorer,
        distributed: DistributedContext,
        plugin_ids: Sequence[str],
    ) -> None:
        self._workspace = workspace
        self._store = workspace.store
        self._corpus = corpus
        self._sample_scorer = sample_scorer
        self._distributed = distributed
        self._plugin_ids = plugin_ids

    def _identity(self, evaluation: Evaluation) -> dict[str, Any]:
        """What a stored reference depends on.

        That includes the code, so that --retrain after a correction does not serve the old figures. It includes this
        process's plugins, so that they reach no run that does without them.
        """
        data = self._corpus.settings
        identity = evaluation.model_dump(include={"samples", "seed", "scorer", "protocol", "prompt_tokens"})
        identity |= {"tokens": self._corpus.reference_checksum, "length": data.length, "framing": data.framing}
        # Two tokenizers can give the same ids, and decode them to different texts.
        identity["tokenizer"] = hashlib.sha256(b"".join(self._corpus.tokenizer.files().values())).hexdigest()
        return identity | {"bos": True, "plugins": self._plugin_ids} | device_provenance(self._distributed.device)

    def _rows(self, evaluation: Evaluation) -> tuple[TokenRows, TokenRows]:
        """Held-out rows, and the same with each row's tokens shuffled. A frame and a prompt stay in place."""
        real = self._corpus.held_out_rows(evaluation.seed, evaluation.samples)
        if self._corpus.settings.is_markov and (lacking := evaluation.samples - len(real)):
            # The floor of the KL falls with the number of rows, so it needs as many as there are samples.
            source = np.random.default_rng(key(evaluation.seed, "further rows"))
            further = chain_of(self._corpus.tokenizer).draw(lacking * real.shape[1], source)
            real = np.concatenate([real, further.reshape(lacking, -1)])
        frame = 1 if self._corpus.settings.framing else 0
        inner = slice(max(evaluation.prompt_tokens, frame), real.shape[1] - frame)
        shuffled = real.copy()
        shuffled[:, inner] = np.random.default_rng(key(evaluation.seed, "reference")).permuted(real[:, inner], axis=1)
        return real.tolist(), shuffled.tolist()

    def real_features(self, evaluation: Evaluation) -> TextFeatures:
        """The features of the held-out rows after the reference rows. They share no prompt with those or a sample."""
        path = f"references/{fingerprint(self._identity(evaluation))}.safetensors"
        stored = None
        if self._distributed.is_rank_zero:
            with suppress(FileNotFoundError, SafetensorError):
                stored = load(self._store.read(path))
        stored = self._distributed.broadcast(stored)
        if stored is not None:
            return stored["features"]
        rows = self._corpus.held_out_at(evaluation.seed, range(evaluation.samples, 2 * evaluation.samples))
        features = self._sample_scorer.features(rows.tolist(), evaluation)
        if self._distributed.is_rank_zero:
            self._store.write(path, save({"features": features}))
        return features

    def _distance(self, rows: TokenRows, evaluation: Evaluation, metric: Metric) -> float:
        """Computes a metric of features between these rows and real text. It is NaN if there are too few."""
        if why_no_distance(metric, evaluation.samples, self._corpus.held_out_count):
            return math.nan
        return distance(metric, self._sample_scorer.features(rows, evaluation), self.real_features(evaluation))

    def measure(
        self,
        rows: TokenRows,
        evaluation: Evaluation,
        metrics: Sequence[Metric],
        scores: Sequence[Mapping[str, Any]] = (),
    ) -> dict[str, float]:
        """Computes the metrics of any rows. They are scored first, unless their `scores` are given."""
        scores = scores or self._sample_scorer.scores(rows, evaluation)
        values = measure(self._sample_scorer.samples(rows, scores, evaluation), metrics)
        for metric in metrics:
            if metric.stage == "features":
                values[metric.name] = self._distance(rows, evaluation, metric)
            elif metric.stage == "transitions":
                values |= transition_kl(chain_of(self._corpus.tokenizer), generated(rows, evaluation.prompt_tokens))
        return values

    def measure_as(
        self, kind: str, rows: TokenRows, evaluation: Evaluation, metrics: Sequence[Metric]
    ) -> dict[str, float]:
        """Computes the metrics of text on a reference's rows, under the names of its columns."""
        measured = self.measure(rows, evaluation, metrics)
        return {f"{kind}_{metric.name}": measured[metric.name] for metric in metrics if metric.of_text}

    def values(self, evaluation: Evaluation, metrics: Sequence[Metric]) -> dict[str, float]:
        """Gives each metric of text on held-out rows and on shuffled ones, as `real_*` and `shuffled_*`."""
        identity = self._identity(evaluation) | {"of": [metric.id for metric in metrics]}
        with ExitStack() as held:  # A sweep's first runs all arrive here together.
            if self._distributed.is_rank_zero:
                with suppress(Timeout):
                    held.enter_context(self._workspace.lock(fingerprint(identity)).acquire(LOCK_SECONDS))
            return self._read_or_measure(identity, evaluation, metrics)

    def _read_or_measure(
        self, identity: dict[str, Any], evaluation: Evaluation, metrics: Sequence[Metric]
    ) -> dict[str, float]:
        path = f"references/{fingerprint(identity)}.json"
        stored = self._distributed.broadcast(self._store.read_json_if_valid(path))
        if stored is not None:
            return dict(stored["metrics"])
        values: dict[str, float] = {}
        for kind, rows in zip(REFERENCES, self._rows(evaluation), strict=True):
            values |= self.measure_as(kind, rows, evaluation, metrics)
        if self._distributed.is_rank_zero:
            self._store.write_json(path, {**identity, "metrics": values}, indent=1)
        return values

"""Real text, as the measure of samples. Runs on one corpus share what is computed from it."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from filelock import Timeout
from safetensors import SafetensorError
from safetensors.numpy import load, save

from langdit.config.evaluations import Evaluation
from langdit.data.tokens import Corpus
from langdit.evaluation.distances import TextFeatures, distance
from langdit.evaluation.metrics import measure
from langdit.evaluation.sample_scorer import Rows, SampleScorer
from langdit.registry.metrics import REFERENCES, Metric, lack_for_distance
from langdit.training.distributed import DistributedContext
from langdit.training.trainer import device_provenance
from langdit.values import fingerprint, key
from langdit.workspace.workspace import Workspace

_PATIENCE_SECONDS = 120
"""With another run that measures the same rows. It may be frozen."""


class References:
    def __init__(
        self,
        workspace: Workspace,
        corpus: Corpus,
        judge: SampleScorer,
        distributed: DistributedContext,
        plugin_ids: Sequence[str],
    ) -> None:
        self._workspace, self._store, self._corpus = workspace, workspace.store, corpus
        self._judge, self._team, self._plugin_ids = judge, distributed, plugin_ids

    def _described(self, evaluation: Evaluation) -> dict[str, Any]:
        """The code is part of a name, so that --retrain after a correction does not serve the old figures.

        So are the plugins in this process, so that they reach no run that does without them.
        """
        data = self._corpus.settings
        described = evaluation.model_dump(include={"samples", "seed", "scorer", "protocol", "prompt_tokens"})
        described |= {"tokens": self._corpus.checksum, "length": data.length, "framing": data.framing}
        return described | {"bos": True, "plugins": self._plugin_ids} | device_provenance(self._team.device)

    def _rows(self, evaluation: Evaluation) -> tuple[Rows, Rows]:
        """Held-out rows, and the same with each row's tokens shuffled. A frame and a prompt stay in place."""
        real, framing = self._corpus.held_out_rows(evaluation.seed, evaluation.samples), self._corpus.settings.framing
        inner = slice(max(evaluation.prompt_tokens, framing), -1 if framing else None)
        shuffled = real.copy()
        shuffled[:, inner] = np.random.default_rng(key(evaluation.seed, "reference")).permuted(real[:, inner], axis=1)
        return real.tolist(), shuffled.tolist()

    def _other_features(self, evaluation: Evaluation) -> TextFeatures:
        """Of the next held-out rows after the reference rows, which share no prompt with them or with the samples."""
        path, stored = f"references/{fingerprint(self._described(evaluation))}.safetensors", None
        with suppress(FileNotFoundError, SafetensorError):
            stored = load(self._store.read(path)) if self._team.is_rank_zero else None
        if (stored := self._team.broadcast(stored)) is not None:
            return stored["features"]
        rows = self._corpus.held_out_at(evaluation.seed, range(evaluation.samples, 2 * evaluation.samples))
        features = self._judge.features(rows.tolist(), evaluation)
        if self._team.is_rank_zero:
            self._store.write(path, save({"features": features}))
        return features

    def distance(self, rows: Rows, evaluation: Evaluation, metric: Metric) -> float:
        """From these rows to real text."""
        if lack_for_distance(metric, evaluation.samples, self._corpus.held_out_count):
            return math.nan
        return distance(metric, self._judge.features(rows, evaluation), self._other_features(evaluation))

    def _measured(self, rows: Rows, evaluation: Evaluation, metrics: Sequence[Metric]) -> dict[str, float]:
        values = measure(self._judge.samples(rows, self._judge.scores(rows, evaluation), evaluation), metrics)
        return values | {
            each.name: self.distance(rows, evaluation, each) for each in metrics if each.stage == "features"
        }

    def values(self, evaluation: Evaluation, metrics: Sequence[Metric]) -> dict[str, float]:
        """Those of the two reference rows that every metric of text stands beside."""
        described = self._described(evaluation) | {"of": [metric.id for metric in metrics]}
        with ExitStack() as held:  # A sweep's first runs all arrive here together.
            if self._team.is_rank_zero:
                with suppress(Timeout):
                    held.enter_context(self._workspace.lock(fingerprint(described)).acquire(_PATIENCE_SECONDS))
            return self._stored_or_measured(described, evaluation, metrics)

    def _stored_or_measured(
        self, described: dict[str, Any], evaluation: Evaluation, metrics: Sequence[Metric]
    ) -> dict[str, float]:
        path = f"references/{fingerprint(described)}.json"
        if (stored := self._team.broadcast(self._store.read_json_if_valid(path))) is not None:
            return dict(stored["metrics"])
        values: dict[str, float] = {}
        for kind, rows in zip(REFERENCES, self._rows(evaluation), strict=True):
            measured = self._measured(rows, evaluation, metrics)
            values |= {f"{kind}_{metric.name}": measured[metric.name] for metric in metrics if metric.of_text}
        if self._team.is_rank_zero:
            self._store.write_json(path, {**described, "metrics": values}, indent=1)
        return values

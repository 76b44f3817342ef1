"""Scoring rows of tokens, and the two reference rows that every metric of text stands beside."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from langdit.data.tokens import Corpus
from langdit.errors import InputError
from langdit.evaluation.measure import Sharder
from langdit.evaluation.metrics import Sample, Score, measure
from langdit.model.randomness import key
from langdit.spec.evaluations import Evaluation
from langdit.spec.metrics import REFERENCES, Metric
from langdit.spec.values import fingerprint
from langdit.training.loop import device_provenance
from langdit.training.memory import is_out_of_memory
from langdit.training.team import Team
from langdit.workspace.store import Store

_SCORED_TOGETHER = 128


class Judge:
    def __init__(
        self, corpus: Corpus, scorers: Mapping[str, Path], team: Team, sharder: Sharder, gpu_share: float
    ) -> None:
        """`scorers` gives the local folder of each evaluation's scorer."""
        self._corpus, self._scorers, self._team, self._sharder = corpus, scorers, team, sharder
        self._gpu_share = gpu_share

    def revision(self, evaluation: Evaluation) -> str:
        """A hub snapshot's folder is named by its commit, and a node's copy by its contents."""
        return "" if evaluation.scorer.startswith("sha256:") else self._scorers[evaluation.scorer].name

    def scores(self, rows: Sequence[Sequence[int]], evaluation: Evaluation) -> list[dict[str, Any]]:
        """Each row's text, and what the scorer made of it."""
        from langdit.evaluation.scorer import load_scorer  # transformers takes seconds, which a restart need not wait.

        texts = [self._corpus.tokenizer.decode(row, keep_special=evaluation.protocol != "paper") for row in rows]
        scorer = load_scorer(self._scorers[evaluation.scorer])

        def work(ids: range) -> list[Score]:
            return scorer.score(texts[ids.start : ids.stop], evaluation.protocol)

        try:
            scorer.to(self._team.device, self._gpu_share)
            scores = self._sharder.map(range(len(texts)), _SCORED_TOGETHER, work)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                "the scorer ran out of memory. Choose a smaller eval.scorer, or give the run more memory, as with "
                "resources.gpu_share. The checkpoint and its samples are kept."
            ) from None
        finally:
            scorer.to(torch.device("cpu"))  # Training needs the GPU's memory back.
        return [{"text": text, **score._asdict()} for text, score in zip(texts, scores, strict=True)]

    def samples(self, rows: Sequence[Sequence[int]], scores: Sequence[Mapping[str, Any]]) -> list[Sample]:
        return [
            Sample(self._corpus.tokenizer.without_padding(row), *(scored[field] for field in Sample._fields[1:]))
            for row, scored in zip(rows, scores, strict=True)
        ]

    def references(
        self, store: Store, evaluation: Evaluation, metrics: Sequence[Metric], plugin_ids: Sequence[str]
    ) -> dict[str, float]:
        """Of held-out text, and of the same with each row's tokens shuffled. Runs on one corpus share them."""
        data, corpus = self._corpus.settings, self._corpus
        described = evaluation.model_dump(include={"samples", "seed", "scorer", "protocol"})
        described |= {"tokens": corpus.checksum, "length": data.length, "framing": data.framing}
        # The code is part of the name, so that --retrain after a correction does not serve the old figures,
        # and so are the plugins in this process, so that they reach no run that does without them.
        described |= {"of": [metric.id for metric in metrics], "plugins": plugin_ids}
        path = f"references/{fingerprint(described | device_provenance(self._team.device))}.json"
        if (stored := self._team.from_leader(store.find_json(path))) is not None:
            return dict(stored["metrics"])
        real = corpus.held_out_rows(evaluation.seed, evaluation.samples)
        inner = slice(1, -1) if data.framing else slice(None)
        shuffled = real.copy()
        shuffled[:, inner] = np.random.default_rng(key(evaluation.seed, "reference")).permuted(real[:, inner], axis=1)
        values: dict[str, float] = {}
        for kind, rows in zip(REFERENCES, (real.tolist(), shuffled.tolist()), strict=True):
            measured = measure(self.samples(rows, self.scores(rows, evaluation)), metrics)
            values |= {f"{kind}_{metric.name}": measured[metric.name] for metric in metrics if metric.of_text}
        if self._team.leads:
            store.write_json(path, {**described, "metrics": values}, indent=1)
        return values

"""The loop's evaluation callback: it reads a checkpoint's averaged weights, so it cannot disturb training."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from langdit import formulations
from langdit.data.tokens import Corpus
from langdit.evaluation.measure import Measurer, Sharder, StoppedError
from langdit.evaluation.metrics import Score, diversity, perplexities
from langdit.model.randomness import key
from langdit.spec.identity import Evaluation, fingerprint
from langdit.training.checkpoint import Checkpoint
from langdit.training.loop import Task, device_provenance
from langdit.training.team import Team
from langdit.workspace.run import RunFolder

_SCORED_TOGETHER = 128
_REFERENCE_METRICS = ("gen_ppl", "gen_ppl_byte", "entropy", "repetition", "duplicates")


class Evaluator:
    def __init__(
        self,
        task: Task,
        folder: RunFolder,
        corpus: Corpus,
        due: Mapping[int, Sequence[Evaluation]],
        scorers: Mapping[str, Path],
        team: Team | None = None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        """`scorers` gives the local folder of each evaluation's scorer."""
        self._task, self._folder, self._corpus, self._due, self._scorers = task, folder, corpus, due, scorers
        self._team = team or Team()
        self._sharder = Sharder(self._team, should_stop)

    def __call__(self, step: int) -> None:
        finished = self._team.from_leader(self._folder.slots())
        missing = [evaluation for evaluation in self._due.get(step, ()) if (step, evaluation.id) not in finished]
        if missing:
            with suppress(StoppedError):
                self._evaluate(step, missing)

    def _evaluate(self, step: int, evaluations: list[Evaluation]) -> None:
        checkpoint, device = Checkpoint.of(self._folder, step), self._team.device
        model = formulations.build(self._task.spec, self._task.seed)
        model.load_state_dict(checkpoint.tensors("ema"))
        measurer = Measurer(model.to(device), self._corpus, self._sharder, self._task.micro_batch)
        totals = checkpoint.manifest()
        held_out: dict[object, tuple[dict[str, float], dict[str, list[float]]]] = {}
        for evaluation in evaluations:
            started = time.perf_counter()
            # Bounds do not depend on the sampler's settings, so a list of those computes them once.
            shared = evaluation.seed, evaluation.nelbo_rows, evaluation.ode_rows, evaluation.ode_steps
            if shared not in held_out:
                held_out[shared] = measurer.bounds(evaluation), measurer.curves(evaluation)
            bounds, curves = held_out[shared]
            metrics, samples = self._judge(measurer.samples(evaluation), evaluation)
            record = {
                "step": step,
                "id": evaluation.id,
                "label": evaluation.label,
                "settings": evaluation.model_dump(),
                "metrics": metrics | bounds | self._references(evaluation),
                "cost": {
                    "denoiser_calls": model.denoiser_calls(evaluation.nfe),
                    "flops": totals["flops"],
                    "train_seconds": totals["train_seconds"],
                    "eval_seconds": time.perf_counter() - started,
                },
                "curves": curves,
                "provenance": device_provenance(device) | {"scorer_revision": self._scorer_revision(evaluation)},
                "time": time.time(),
            }
            if self._team.leads:
                self._folder.write_evaluation((step, evaluation.id), record, samples)
                self._folder.log(f"Evaluated step {step} under {evaluation.label}.")

    def _scorer_revision(self, evaluation: Evaluation) -> str:
        """A hub snapshot's folder is named by its commit, and a node's copy by its contents."""
        return "" if evaluation.scorer.startswith("sha256:") else self._scorers[evaluation.scorer].name

    def _judge(self, rows: list[list[int]], evaluation: Evaluation) -> tuple[dict[str, float], list[dict[str, Any]]]:
        from langdit.evaluation.scorer import load_scorer  # transformers takes seconds, which a restart need not wait.

        tokenizer = self._corpus.tokenizer
        texts = [tokenizer.decode(row, keep_special=evaluation.protocol != "paper") for row in rows]
        scorer = load_scorer(self._scorers[evaluation.scorer]).to(self._team.device)

        def work(ids: range) -> list[Score]:
            return scorer.score(texts[ids.start : ids.stop], evaluation.protocol)

        try:
            scores = self._sharder.map(len(texts), _SCORED_TOGETHER, work)
        finally:
            scorer.to(torch.device("cpu"))  # Training needs the GPU's memory back.
        samples = [
            {"sample_id": index, "token_ids": row, "text": text, **score._asdict()}
            for index, (row, text, score) in enumerate(zip(rows, texts, scores, strict=True))
        ]
        return perplexities(scores) | diversity([tokenizer.without_padding(row) for row in rows]), samples

    def _references(self, evaluation: Evaluation) -> dict[str, float]:
        """Held-out text, and the same with each row's tokens shuffled. All runs on one corpus share them."""
        data, store = self._task.spec.data, self._folder.store
        scoring = evaluation.model_dump(include={"samples", "seed", "scorer", "protocol"})
        described = scoring | {"tokens": self._corpus.checksum, "length": data.length, "framing": data.framing}
        # The code is part of the name, so that --retrain after a correction does not serve the old figures.
        path = f"references/{fingerprint(described | device_provenance(self._team.device))}.json"
        if (stored := self._team.from_leader(store.find_json(path))) is not None:
            return dict(stored["metrics"])
        real = self._corpus.held_out_rows(evaluation.seed, evaluation.samples)
        inner = slice(1, -1) if data.framing else slice(None)
        shuffled = real.copy()
        shuffled[:, inner] = np.random.default_rng(key(evaluation.seed, "reference")).permuted(real[:, inner], axis=1)
        metrics: dict[str, float] = {}
        for name, rows in (("real", real), ("shuffled", shuffled)):
            measured = self._judge(rows.tolist(), evaluation)[0]
            metrics |= {f"{name}_{metric}": measured[metric] for metric in _REFERENCE_METRICS}
        if self._team.leads:
            store.write_json(path, {**described, "metrics": metrics}, indent=1)
        return metrics

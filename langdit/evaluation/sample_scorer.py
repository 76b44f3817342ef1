"""Scoring rows of tokens. Each passage goes through the scorer once, whatever is read from it."""

from collections.abc import Mapping, Sequence
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from langdit.config.evaluations import Evaluation
from langdit.data.tokenizer import Tokenizer
from langdit.errors import InputError
from langdit.evaluation.distances import TextFeatures, stacked
from langdit.evaluation.metrics import Passage, Reading, Sample
from langdit.evaluation.model_evaluator import Sharder
from langdit.training.memory import is_out_of_memory

if TYPE_CHECKING:
    from langdit.evaluation.scorer import Scorer

_SCORED_TOGETHER = 128
Rows = Sequence[Sequence[int]]


class SampleScorer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        scorers: Mapping[str, Path],
        sharder: Sharder,
        device: torch.device,
        gpu_share: float,
    ) -> None:
        """`scorers` gives the local folder of each evaluation's scorer."""
        self._tokenizer, self._scorers, self._sharder = tokenizer, scorers, sharder
        self._device, self._gpu_share = device, gpu_share
        self._known: dict[tuple[str, str], dict[Passage, Reading]] = {}

    def _scorer(self, evaluation: Evaluation) -> "Scorer":
        from langdit.evaluation.scorer import load_scorer  # transformers takes seconds, which a restart need not wait.

        return load_scorer(self._scorers[evaluation.scorer])

    def revision(self, evaluation: Evaluation) -> str:
        """A hub snapshot's folder is named by its commit, and a node's copy by its contents."""
        files = "" if evaluation.scorer.startswith("sha256:") else self._scorers[evaluation.scorer].name
        return f"{files}+bos" if self._scorer(evaluation).bos is not None else files

    def _passage(self, row: Sequence[int], evaluation: Evaluation) -> Passage:
        keep_special = evaluation.protocol != "paper"
        whole, start = (self._tokenizer.decode(ids, keep_special) for ids in (row, row[: evaluation.prompt_tokens]))
        # The prompt may end inside a character, which then belongs to the text.
        prompt = commonprefix([whole, start])  # noqa: RUF071
        return Passage(whole[len(prompt) :], prompt)

    def _read(self, passages: Sequence[Passage], evaluation: Evaluation) -> dict[Passage, Reading]:
        scorer = self._scorer(evaluation)
        # Texts of like length share a batch, with little padding.
        ordered = sorted(passages, key=lambda passage: -len(scorer.encode(passage.prompt + passage.text)))

        def work(ids: range) -> list[Reading]:
            return scorer.read(ordered[ids.start : ids.stop], evaluation.protocol)

        try:
            scorer.to(self._device, self._gpu_share)
            return dict(zip(ordered, self._sharder.map(range(len(ordered)), _SCORED_TOGETHER, work), strict=True))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                "the scorer ran out of memory. Choose a smaller eval.scorer, or give the run more memory, as with "
                "resources.gpu_share. The checkpoint and its samples are kept."
            ) from None
        finally:
            scorer.to(torch.device("cpu"))  # Training needs the GPU's memory back.

    def _readings(self, rows: Rows, evaluation: Evaluation) -> list[tuple[Passage, Reading]]:
        passages = [self._passage(row, evaluation) for row in rows]
        known = self._known.setdefault((evaluation.scorer, evaluation.protocol), {})
        if new := [passage for passage in passages if passage not in known]:
            known.update(self._read(new, evaluation))
        return [(passage, known[passage]) for passage in passages]

    def scores(self, rows: Rows, evaluation: Evaluation) -> list[dict[str, Any]]:
        """Each row's text, and what the scorer made of it."""
        return [
            (passage._asdict() if evaluation.prompt_tokens else {"text": passage.text}) | reading.score._asdict()
            for passage, reading in self._readings(rows, evaluation)
        ]

    def are_scores_of(self, scores: Sequence[Mapping[str, Any]], rows: Rows, evaluation: Evaluation) -> bool:
        """As far as both go."""
        pairs = zip(scores, rows, strict=False)
        return all(scored["text"] == self._passage(row, evaluation).text for scored, row in pairs)

    def features(self, rows: Rows, evaluation: Evaluation) -> TextFeatures:
        return stacked(reading.features for _, reading in self._readings(rows, evaluation))

    def samples(self, rows: Rows, scores: Sequence[Mapping[str, Any]], evaluation: Evaluation) -> list[Sample]:
        generated = (self._tokenizer.without_padding(row[evaluation.prompt_tokens :]) for row in rows)
        return [
            Sample(ids, *(scored[field] for field in Sample._fields[1:]))
            for ids, scored in zip(generated, scores, strict=True)
        ]

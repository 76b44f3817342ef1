"""Scores rows of a model's tokens. Each passage goes through the scorer once, whatever is read from it."""

import math
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from langdit.config.evaluations import Evaluation
from langdit.config.settings import TRUTH
from langdit.data.tokenizer import Tokenizer, chain_of
from langdit.errors import InputError
from langdit.evaluation.distances import TextFeatures, stack_features
from langdit.evaluation.metrics import Passage, Sample, ScorerOutput, sample_of
from langdit.evaluation.model_evaluator import Sharder
from langdit.evaluation.truth import generated, transition_features, true_scores
from langdit.training.memory import is_out_of_memory

if TYPE_CHECKING:
    from langdit.evaluation.scorer import Scorer

_SCORED_TOGETHER = 128
TokenRows = Sequence[Sequence[int]]


class SampleScorer:
    """Decodes rows of tokens and runs an evaluation's scorer on them, shared out among a run's workers."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        scorers: Mapping[str, Path],
        sharder: Sharder,
        device: torch.device,
        gpu_share: float,
    ) -> None:
        """`scorers` gives the local folder of each evaluation's scorer."""
        self._tokenizer = tokenizer
        self._scorers = scorers
        self._sharder = sharder
        self._device = device
        self._gpu_share = gpu_share
        self._known: dict[tuple[str, str], dict[Passage, ScorerOutput]] = {}

    def _scorer(self, evaluation: Evaluation) -> "Scorer":
        from langdit.evaluation.scorer import load_scorer  # transformers takes seconds, which a restart need not wait.

        return load_scorer(self._scorers[evaluation.scorer])

    def revision(self, evaluation: Evaluation) -> str:
        """Names the scorer's exact files, and whether it is given a BOS. It is part of a scores stage's name."""
        if evaluation.scorer == TRUTH:
            return ""  # The chain is part of the run's identity.
        # A hub snapshot's folder is named by its commit, and a node's copy by its contents.
        files = "" if evaluation.scorer.startswith("sha256:") else self._scorers[evaluation.scorer].name
        return f"{files}+bos" if self._scorer(evaluation).bos is not None else files

    def context(self, evaluation: Evaluation) -> float:
        """The most tokens of a text that the scorer reads."""
        return math.inf if evaluation.scorer == TRUTH else self._scorer(evaluation).context or math.inf

    def _passage(self, row: Sequence[int], evaluation: Evaluation) -> Passage:
        keep_special = evaluation.keeps_special_tokens
        whole = self._tokenizer.decode(row, keep_special)
        start = self._tokenizer.decode(row[: evaluation.prompt_tokens], keep_special)
        # The prompt may end inside a character, which then belongs to the text.
        prompt = commonprefix([whole, start])  # noqa: RUF071
        return Passage(whole[len(prompt) :], prompt)

    def _read(self, passages: Sequence[Passage], evaluation: Evaluation) -> dict[Passage, ScorerOutput]:
        scorer = self._scorer(evaluation)
        # Texts of like length share a batch, with little padding.
        ordered = sorted(passages, key=lambda passage: -len(scorer.encode(passage.prompt + passage.text)))

        def work(ids: range) -> list[ScorerOutput]:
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

    def outputs(self, passages: Sequence[Passage], evaluation: Evaluation) -> list[ScorerOutput]:
        """Gives what the evaluation's scorer, which is not a chain, makes of each passage."""
        known = self._known.setdefault((evaluation.scorer, evaluation.protocol), {})
        new = [passage for passage in passages if passage not in known]
        if new:
            known.update(self._read(new, evaluation))
        return [known[passage] for passage in passages]

    def _outputs(self, rows: TokenRows, evaluation: Evaluation) -> list[tuple[Passage, ScorerOutput]]:
        passages = [self._passage(row, evaluation) for row in rows]
        if evaluation.scorer == TRUTH:
            ids = generated(rows, evaluation.prompt_tokens)
            features = transition_features(chain_of(self._tokenizer), ids)
            return list(zip(passages, map(ScorerOutput, true_scores(self._tokenizer, ids), features), strict=True))
        return list(zip(passages, self.outputs(passages, evaluation), strict=True))

    def scores(self, rows: TokenRows, evaluation: Evaluation) -> list[dict[str, Any]]:
        """Gives each row's text and `Score`, as a scores stage stores them."""
        scores = []
        for passage, output in self._outputs(rows, evaluation):
            texts = passage._asdict() if evaluation.prompt_tokens else {"text": passage.text}
            scores.append(texts | output.score._asdict())
        return scores

    def scores_match(self, scores: Sequence[Mapping[str, Any]], rows: TokenRows, evaluation: Evaluation) -> bool:
        """Whether stored scores are of these rows' texts, up to the length of the shorter list."""
        pairs = zip(scores, rows, strict=False)
        return all(scored["text"] == self._passage(row, evaluation).text for scored, row in pairs)

    def features(self, rows: TokenRows, evaluation: Evaluation) -> TextFeatures:
        """Gives the scorer's features of the rows, for MMD and MAUVE."""
        return stack_features(output.features for _, output in self._outputs(rows, evaluation))

    def samples(self, rows: TokenRows, scores: Sequence[Mapping[str, Any]], evaluation: Evaluation) -> list[Sample]:
        """Joins rows with their scores, as metrics take them."""
        return [
            sample_of(row, scored, evaluation.prompt_tokens, self._tokenizer.size, self._tokenizer.pad)
            for row, scored in zip(rows, scores, strict=True)
        ]

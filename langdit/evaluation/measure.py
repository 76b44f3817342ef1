"""Measurements of one model, with the rows shared out among a run's workers."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch import Tensor

from langdit.data.tokens import Corpus
from langdit.formulations.base import Formulation, add_noise
from langdit.model.randomness import Draws
from langdit.spec.identity import Evaluation
from langdit.training.team import Team

T = TypeVar("T")
_CHUNK_TOKENS = {"cpu": 2048, "cuda": 65536}
_CURVE_LEVELS = 25
_CURVE_TOKENS = 1024


class StoppedError(Exception):
    """The run was told to stop. Every worker raises it at the same point."""


def chunk_rows(length: int, device: torch.device) -> int:
    return max(_CHUNK_TOKENS["cuda" if device.type == "cuda" else "cpu"] // length, 1)


class Sharder:
    def __init__(self, team: Team, should_stop: Callable[[], bool]) -> None:
        self._team, self._should_stop = team, should_stop

    def map(self, count: int, size: int, work: Callable[[range], Sequence[T]]) -> list[T]:
        """`work` over range(count), in order. The chunks are the same for any number of workers."""
        chunks = [range(start, min(start + size, count)) for start in range(0, count, size)]
        mine = [work(chunks[index]) for index in self._team.share(len(chunks)) if not self._should_stop()]
        results = [item for share in self._team.gather(mine) for chunk in share for item in chunk]
        if len(results) < count:
            raise StoppedError
        return results


def _by_row(terms: dict[str, Tensor]) -> list[dict[str, float]]:
    return [dict(zip(terms, row, strict=True)) for row in zip(*(term.tolist() for term in terms.values()), strict=True)]


def _means(rows: list[dict[str, float]]) -> dict[str, float]:
    return {name: sum(row[name] for row in rows) / len(rows) for name in (rows[0] if rows else ())}


class Measurer:
    def __init__(self, model: Formulation, corpus: Corpus, sharder: Sharder, micro_batch: int) -> None:
        self._model, self._corpus, self._sharder = model.eval().requires_grad_(False), corpus, sharder
        # Without gradients a row needs far less memory than in training. The ODE bound keeps two passes, in float32.
        self._rows = min(chunk_rows(model.spec.data.length, model.device), 4 * micro_batch)
        self._gradient_rows = min(self._rows, max(micro_batch // 4, 1) if model.device.type == "cuda" else micro_batch)
        if model.spec.resources.compile:
            model.network.compile_blocks()
        self._exact = model.vocabulary()

    def _draws(self, evaluation: Evaluation, rows: range) -> Draws:
        return Draws(evaluation.seed, 0, rows, self._model.device)

    def _held_out(self, evaluation: Evaluation, count: int) -> Tensor:
        return torch.from_numpy(self._corpus.held_out_rows(evaluation.seed, count)).to(self._model.device)

    def samples(self, evaluation: Evaluation) -> list[list[int]]:
        """In the precision that the model was trained in."""
        vocabulary = self._model.vocabulary(bfloat16=self._model.spec.train.precision == "bf16")
        options = evaluation.nfe, evaluation.temperature, evaluation.self_cond == "weighted"

        def work(ids: range) -> list[list[int]]:
            return self._model.sample(self._draws(evaluation, ids), vocabulary, *options).tolist()

        return self._sharder.map(evaluation.samples, self._rows, work)

    def bounds(self, evaluation: Evaluation) -> dict[str, float]:
        """Nats a token on held-out rows, in float32. Row i of N gets a t from stratum i."""
        tokens, further = (
            self._held_out(evaluation, evaluation.nelbo_rows),
            self._held_out(evaluation, evaluation.ode_rows),
        )

        def nelbo(rows: range) -> list[dict[str, float]]:
            draws = self._draws(evaluation, rows)
            t = (torch.tensor(rows, device=draws.device) + draws.uniform("stratum", 1)[:, 0].double()) / len(tokens)
            return _by_row(self._model.nelbo_terms(tokens[rows.start : rows.stop], t, draws, self._exact))

        def costly(rows: range) -> list[dict[str, float]]:
            draws, chosen = self._draws(evaluation, rows), further[rows.start : rows.stop]
            return _by_row(self._model.further_bounds(chosen, draws, self._exact, evaluation.ode_steps)) or [{}] * len(
                rows
            )

        terms = _means(self._sharder.map(len(tokens), self._rows, nelbo))
        return {
            "nelbo": sum(terms.values()),
            **{f"nelbo_{name}": value for name, value in terms.items()},
            "held_out_rows": len(tokens),
            **_means(self._sharder.map(len(further), self._gradient_rows, costly)),
        }

    @torch.no_grad()
    def curves(self, evaluation: Evaluation) -> dict[str, list[float]]:
        """The schedule, the shortcut's multiplier and the mean feedback weight on held-out text, over the levels."""
        model = self._model
        x = self._exact.rows(self._held_out(evaluation, max(_CURVE_TOKENS // model.spec.data.length, 1)))
        draws = self._draws(evaluation, range(len(x)))
        # Closer together at the ends, where γ moves fastest.
        t = (1 - torch.linspace(0, torch.pi, _CURVE_LEVELS, dtype=torch.float64, device=model.device).cos()) / 2
        levels, noise = model.noise_level(t)[0], draws.normal("curves", *x.shape[1:])
        curves: dict[str, Any] = {"t": t.tolist(), "gamma": levels.tolist(), "shortcut": [], "feedback": []}
        for gamma in levels:
            features, gain = model.features(add_noise(x, gamma, noise), gamma, None, self._exact)
            curves["shortcut"].append(fmean(gain.tolist()))
            curves["feedback"].append(float(model.gate_weights(self._exact.posterior(features)[1], draws).mean()))
        return curves

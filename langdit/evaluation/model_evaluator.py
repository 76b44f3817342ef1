"""Samples from one model and measures it on held-out rows, with the rows shared out among a run's workers."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from langdit import registry
from langdit.config.evaluations import OWN_SAMPLER, Evaluation
from langdit.data.tokenizer import chain_of
from langdit.data.tokens import Corpus
from langdit.formulations.language_model import Given, LanguageModel, Sampling
from langdit.formulations.perfect import with_perfect_denoiser
from langdit.formulations.sampling import draw
from langdit.model.counting import count_flops
from langdit.model.head.vocabulary import Vocabulary
from langdit.model.randomness import Draws
from langdit.registry.metrics import LIKELIHOOD
from langdit.training.distributed import DistributedContext
from langdit.training.memory import rows_at_once, rows_token_by_token

T = TypeVar("T")
_CURVE_TOKENS = 1024


class StoppedError(Exception):
    """The run was told to stop. Every worker raises it at the same point."""


class Sharder:
    """Shares work out among a run's workers, and gathers the results on all of them."""

    def __init__(self, distributed: DistributedContext, should_stop: Callable[[], bool]) -> None:
        self._distributed = distributed
        self._should_stop = should_stop

    def map(self, items: range, size: int, work: Callable[[range], Sequence[T]]) -> list[T]:
        """Applies `work` to chunks of `size` items, the same for any number of workers, and joins the results."""
        chunks = [items[start : start + size] for start in range(0, len(items), size)]
        mine = [work(chunks[index]) for index in self._distributed.share(len(chunks)) if not self._should_stop()]
        results = [item for share in self._distributed.gather(mine) for chunk in share for item in chunk]
        if len(results) < len(items):
            raise StoppedError
        return results


def _by_row(terms: dict[str, Tensor]) -> list[dict[str, float]]:
    columns = [term.tolist() for term in terms.values()]
    return [dict(zip(terms, row, strict=True)) for row in zip(*columns, strict=True)]


def _means(rows: list[dict[str, float]]) -> dict[str, float]:
    return {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}


def _standard_error(values: Sequence[float]) -> float:
    return float(torch.tensor(values).double().std()) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def stratified_error(values: Sequence[float]) -> float:
    """The standard error of a mean with one value a stratum, from the differences between neighbouring strata."""
    count = len(values)
    squares = math.fsum((after - before) ** 2 for before, after in pairwise(values))
    return math.sqrt(squares / (2 * count * (count - 1))) if count > 1 else math.nan


class ModelEvaluator:
    """Computes the stages that need a model's weights."""

    def __init__(self, model: LanguageModel, corpus: Corpus, sharder: Sharder, micro_batch: int) -> None:
        self._model = model.eval().requires_grad_(False)
        self._corpus = corpus
        self._sharder = sharder
        self._micro_batch = micro_batch
        self._rows = rows_at_once(model, micro_batch, gradients=False)
        self._gradient_rows = rows_at_once(model, micro_batch, gradients=True)
        if model.spec.resources.compile:
            model.compile_networks()
        self._vocabulary = model.vocabulary()

    def perfect(self, evaluation: Evaluation) -> "ModelEvaluator | None":
        """The same for the perfect denoiser of the corpus's chain. None if that cannot take the network's place."""
        model = with_perfect_denoiser(self._model, chain_of(self._corpus.tokenizer))
        if model is None:
            return None
        perfect = copy.copy(self)
        perfect._model = model
        perfect._vocabulary = model.vocabulary()
        has_plugins = model.spec.plugin_ids or evaluation.sampler_plugin
        return None if has_plugins and not perfect._runs_without_network(evaluation) else perfect

    @torch.no_grad()
    def _runs_without_network(self, evaluation: Evaluation) -> bool:
        """Tries one row. A plugin may call the network by a way of its own, or need it to have the network's width."""
        passes: list[object] = []
        draws = self._draws(evaluation, range(1))
        with ExitStack() as hooks:
            for network in self._model.shared_networks():
                hooks.enter_context(network.register_forward_pre_hook(lambda *called: passes.append(called)))
            try:
                tokens, _ = self._sample(evaluation, range(1), self._vocabulary)
                self._model.nelbo_terms(tokens, draws.uniform("stratum", 1)[:, 0].double(), draws, self._vocabulary)
            except Exception:  # The plugin's own code can raise anything, and has run well on the network.
                return False
        return not passes

    def _draws(self, evaluation: Evaluation, rows: range) -> Draws:
        return Draws(evaluation.seed, 0, rows, self._model.device)

    def _held_out(self, evaluation: Evaluation, count: int) -> Tensor:
        return torch.from_numpy(self._corpus.held_out_rows(evaluation.seed, count)).to(self._model.device)

    def _sample(self, evaluation: Evaluation, ids: range, vocabulary: Vocabulary) -> tuple[Tensor, float]:
        sampler = None
        if evaluation.sampler != OWN_SAMPLER:
            part = registry.recorded("sampler", evaluation.sampler, evaluation.sampler_plugin)
            sampler = part, part.options.model_validate_json(evaluation.sampler_options)
        weighted = evaluation.self_cond == "weighted"
        sampling = Sampling(evaluation.nfe, evaluation.temperature, weighted, given=self._prompts(evaluation, ids))
        return draw(self._model, sampler, self._draws(evaluation, ids), vocabulary, sampling)

    def _prompts(self, evaluation: Evaluation, ids: range) -> Given | None:
        """Sample i continues held-out row i. The rest of the row is blanked, so that no sampler can see it."""
        if not evaluation.prompt_tokens:
            return None
        rows = torch.from_numpy(self._corpus.held_out_at(evaluation.seed, ids)).to(self._model.device)
        where = torch.arange(rows.shape[1], device=rows.device) < evaluation.prompt_tokens
        return Given(rows * where, where)

    def samples(self, evaluation: Evaluation, ids: range) -> list[dict[str, Any]]:
        """Draws the samples with these ids, in the precision that the model was trained in."""
        vocabulary = self._model.vocabulary(bfloat16=self._model.spec.train.precision == "bf16")

        def work(chunk: range) -> list[dict[str, Any]]:
            tokens, calls = self._sample(evaluation, chunk, vocabulary)
            return [{"token_ids": row, "calls": calls} for row in tokens.tolist()]

        by_token = self._model.samples_token_by_token and evaluation.sampler == OWN_SAMPLER
        return self._sharder.map(ids, rows_token_by_token(self._micro_batch) if by_token else self._rows, work)

    def counted_sampling_flops(self, evaluation: Evaluation) -> float:
        """Counts the FLOPs of one sample by drawing it, for a sampler that has no formula."""
        return count_flops(lambda: self._sample(evaluation, range(1), self._model.vocabulary(plain=True)))

    @torch.no_grad()
    def likelihood(self, evaluation: Evaluation) -> dict[str, float]:
        """Estimates the NELBO in nats a token on held-out rows, in float32. Row i of N gets a t from stratum i."""
        tokens = self._held_out(evaluation, evaluation.nelbo_rows)

        def work(rows: range) -> list[dict[str, float]]:
            draws = self._draws(evaluation, rows)
            t = (torch.tensor(rows, device=draws.device) + draws.uniform("stratum", 1)[:, 0].double()) / len(tokens)
            return _by_row(self._model.nelbo_terms(tokens[rows.start : rows.stop], t, draws, self._vocabulary))

        by_row = self._sharder.map(range(len(tokens)), self._rows, work)
        terms = _means(by_row)
        named = {f"{LIKELIHOOD.name}_{name}": value for name, value in terms.items()}
        further = self._error_and_bytes([sum(row.values()) for row in by_row], tokens)
        return {LIKELIHOOD.name: sum(terms.values()), **named, **further, "held_out_rows": len(tokens)}

    def _error_and_bytes(self, losses: Sequence[float], tokens: Tensor) -> dict[str, float]:
        """The standard error of the rows' mean, and the same nats over their text's bytes."""
        nats = [loss * tokens.shape[1] for loss in losses]
        sizes = [self._corpus.tokenizer.text_bytes(row) for row in tokens.tolist()]
        mean_size = sum(sizes) / len(sizes) or math.nan
        per_byte = sum(nats) / len(nats) / mean_size
        residuals = [(loss - per_byte * size) / mean_size for loss, size in zip(nats, sizes, strict=True)]
        name = LIKELIHOOD.name
        return {
            f"{name}_se": stratified_error(losses),
            f"{name}_byte": per_byte,
            f"{name}_byte_se": stratified_error(residuals),
        }

    def bounds(self, evaluation: Evaluation) -> dict[str, float]:
        """Computes the formulation's further bounds, such as the ODE bound, with their standard errors."""
        tokens = self._held_out(evaluation, evaluation.ode_rows)

        def work(rows: range) -> list[dict[str, float]]:
            draws = self._draws(evaluation, rows)
            chosen = tokens[rows.start : rows.stop]
            bounds = self._model.further_bounds(chosen, draws, self._vocabulary, evaluation.ode_steps)
            return _by_row(bounds) if bounds else [{} for _ in rows]

        by_row = self._sharder.map(range(len(tokens)), self._gradient_rows, work)
        errors = {f"{name}_se": _standard_error([row[name] for row in by_row]) for name in by_row[0]}
        return _means(by_row) | errors

    @torch.no_grad()
    def curves(self, evaluation: Evaluation) -> dict[str, list[float]]:
        """Computes the formulation's diagnostic curves on a few held-out rows."""
        tokens = self._held_out(evaluation, max(_CURVE_TOKENS // self._model.spec.data.length, 1))
        return self._model.diagnostic_curves(tokens, self._draws(evaluation, range(len(tokens))), self._vocabulary)

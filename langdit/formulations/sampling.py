"""Draws samples with the model's own sampler, or with one that `eval.sampler` chooses."""

from contextlib import ExitStack

import torch
from torch import Tensor

from langdit.errors import InputError
from langdit.formulations.gaussian import samplers
from langdit.formulations.language_model import LanguageModel, Sampling
from langdit.model.head.vocabulary import Vocabulary
from langdit.model.randomness import Draws, seeded
from langdit.registry.plugin_code import definitions
from langdit.registry.table import Part
from langdit.values import Settings

BUILT_IN_MODULES = (samplers,)
"""Where the built-in samplers are. Importing a module runs its `@implements`, which binds their code."""
Sampler = tuple[Part, Settings]
"""A chosen sampler, with its options."""


@torch.no_grad()
def draw(
    model: LanguageModel, sampler: Sampler | None, draws: Draws, vocabulary: Vocabulary, sampling: Sampling
) -> tuple[Tensor, float]:
    """Returns sampled ids [rows, L], and the network's calls for each row. A chosen sampler's calls are counted."""
    rows_passed: list[int] = []
    given = sampling.given
    part = sampler[0] if sampler else model.spec.parts["formulation"]
    length = model.spec.data.length if sampling.start is None else sampling.start.shape[1]

    def sample() -> Tensor:
        if sampler is None:
            tokens = model.draw_samples(draws, vocabulary, sampling)
        else:
            tokens = part.call(model, draws, vocabulary, sampling, options=sampler[1])
        if part.origin and (sampler or not model.traits.gaussian):
            _check_tokens(tokens, (len(draws.rows), length), model, part)
        return tokens

    def count_rows(network: object, inputs: object, outputs: tuple[Tensor, Tensor]) -> None:
        rows_passed.append(len(outputs[0]))

    with ExitStack() as hooks:
        # Keyed, so that a plugin which uses torch's own generator still gives the same samples every time.
        hooks.enter_context(seeded(model.device, draws.seed, "sampling", draws.rows[0]))
        if sampler:
            for network in model.shared_networks():
                hooks.enter_context(network.register_forward_hook(count_rows))
        tokens = sample() if given is None else model.conditioned(sample, given, draws, vocabulary)
    if given is not None and not torch.equal(given.written_over(tokens), tokens):
        raise InputError(
            f"{definitions([part])} does not keep the tokens in sampling.given, so it cannot continue a prompt."
        )
    counted_calls = sum(rows_passed) / len(draws.rows)
    return tokens, counted_calls or model.denoiser_calls(sampling.nfe)


def _check_tokens(tokens: object, shape: tuple[int, int], model: LanguageModel, part: Part) -> None:
    rows = model.spec.model.vocab_rows
    if (
        not isinstance(tokens, Tensor)
        or tokens.shape != shape
        or tokens.is_floating_point()
        or tokens.min() < 0
        or tokens.max() >= rows
    ):
        raise InputError(f"{definitions([part])} must give token ids below {rows}, in the shape {list(shape)}.")

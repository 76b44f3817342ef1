"""Finds the weights that `train.freeze` cuts off from the loss, by holding a layer after them at zero."""

import io
from collections.abc import Iterable
from contextlib import redirect_stdout
from typing import NamedTuple

import torch
from torch import nn

from langdit.config.settings import RunSpec
from langdit.formulations.building import build, cannot_run, with_two_rows
from langdit.formulations.language_model import LanguageModel
from langdit.formulations.weights.freezing import frozen_parameters
from langdit.model.randomness import Draws, seeded

_SPREAD = 0.02


class CutOff(NamedTuple):
    """The frozen weights that stay at zero, and the weights that have no effect because of them, by name."""

    zeros: tuple[str, ...] = ()
    idle: tuple[str, ...] = ()


def _move_from_zero(parameters: Iterable[nn.Parameter]) -> None:
    for parameter in parameters:
        if parameter.is_floating_point() and not parameter.any():
            nn.init.normal_(parameter, std=_SPREAD)


def _with_gradient(model: LanguageModel) -> set[str]:
    """The parameters on which the loss depends at the last step, when every warm-up is over."""
    train = model.spec.train
    tokens = torch.randint(model.spec.model.vocab_rows, (train.batch, model.spec.data.length))
    batch = model.training_batch(tokens, Draws(0, train.steps, range(train.batch), model.device))
    model.zero_grad()
    model.loss(batch, model.vocabulary(plain=True)).value.backward()
    return {name for name, value in model.named_parameters() if value.grad is not None and value.grad.any()}


def _cut_off(model: LanguageModel) -> CutOff:
    named = dict(model.named_parameters())
    held = {each for each in frozen_parameters(model) if not each.any()}
    zeros = [name for name, value in named.items() if value in held]
    if all(name.endswith("bias") for name in zeros):  # A bias stops nothing, and this spares two passes.
        return CutOff()
    _move_from_zero(each for each in named.values() if each not in held)  # As training or loading would.
    with seeded(model.device, "cut off"):
        reached = _with_gradient(model)
    _move_from_zero(named[name] for name in zeros)
    with seeded(model.device, "cut off"):
        lost = _with_gradient(model) - reached - set(zeros)
    return CutOff(tuple(name for name in zeros if not name.endswith("bias")), tuple(filter(lost.__contains__, named)))


def cut_off_weights(spec: RunSpec) -> CutOff:
    """Compares the gradients of two rows with and without the frozen zeros. It takes every frozen weight to be fresh.

    It needs values, so it builds the model on the CPU.
    """
    try:
        with seeded(torch.device("cpu"), "counting"), redirect_stdout(io.StringIO()):
            return _cut_off(build(with_two_rows(spec), 0))
    except Exception as error:  # The plugin's own code can raise anything.
        raise cannot_run(spec, error) from None

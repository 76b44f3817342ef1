"""`train.freeze`, and what planning needs to know of a model's weights."""

import io
import math
from contextlib import redirect_stdout
from typing import NamedTuple

import torch
from torch import nn

from langdit.config.settings import RunSpec
from langdit.formulations.building import build, with_two_rows, without_memory
from langdit.formulations.language_model import LanguageModel
from langdit.formulations.weights.patterns import matching
from langdit.model.counting import count_flops
from langdit.model.randomness import Draws, seeded


class Weight(NamedTuple):
    """A parameter of a model, or a buffer that its checkpoints hold."""

    names: tuple[str, ...]
    """A tied weight has several."""
    shape: tuple[int, ...]
    is_float: bool
    is_parameter: bool
    learns: bool
    """Whether it is trained unless it is frozen."""

    @property
    def parameters(self) -> int:
        """What it adds to its model's number of parameters."""
        return math.prod(self.shape) if self.is_parameter else 0


class ModelWeights(NamedTuple):
    """The weights of a spec's model."""

    weights: tuple[Weight, ...]
    saved_flops: float
    """The FLOPs a token that the backward pass leaves out because of `train.freeze`."""


def frozen_parameters(model: LanguageModel) -> list[nn.Parameter]:
    """Returns the parameters that `train.freeze` names. Any name of a tied weight freezes it."""
    # By the names that the plan and the identity have. A shared block has others in its later layers.
    named = {name: each for name, each in model.state_dict(keep_vars=True).items() if isinstance(each, nn.Parameter)}
    return list(dict.fromkeys(named[name] for name in matching(model.spec.train.freeze, named)))


def freeze(model: LanguageModel) -> list[nn.Parameter]:
    """Turns off the gradients of the parameters that `train.freeze` names, and returns those."""
    frozen = frozen_parameters(model)
    for parameter in frozen:
        parameter.requires_grad_(False)
    return frozen


def weights_of(model: LanguageModel) -> tuple[Weight, ...]:
    """Lists what a checkpoint of the model holds."""
    names: dict[torch.Tensor, list[str]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        names.setdefault(value, []).append(name)
    weights = []
    for value, own in names.items():
        is_parameter = isinstance(value, nn.Parameter)
        shape = tuple(value.shape)
        weights.append(Weight(tuple(own), shape, value.is_floating_point(), is_parameter, value.requires_grad))
    return tuple(weights)


def _flops_per_token(model: LanguageModel) -> float:
    """Counts the loss and its backward pass, as the last training step makes them."""
    train = model.spec.train
    tokens = torch.zeros(train.batch, model.spec.data.length, dtype=torch.int64)
    batch = model.training_batch(tokens, Draws(0, train.steps, range(train.batch), model.device))

    def accumulate() -> None:
        with model.vocabulary_for_step(bfloat16=False, plain=False) as vocabulary:
            loss = model.loss(batch, vocabulary).value
            if loss.requires_grad:
                loss.backward()

    with seeded(torch.device("cpu"), "counting"):
        return count_flops(accumulate) / tokens.numel()


def _counted_on(device: str, spec: RunSpec) -> ModelWeights:
    with torch.device(device), redirect_stdout(io.StringIO()):
        model = build(with_two_rows(spec), 0)
        weights = weights_of(model)
        if not spec.train.freeze:
            return ModelWeights(weights, 0)
        unfrozen = _flops_per_token(model)
        freeze(model)
        return ModelWeights(weights, unfrozen - _flops_per_token(model))


def counted_weights(spec: RunSpec) -> ModelWeights:
    """Builds the spec's model to list its weights, and counts its backward pass with and without freezing."""
    return without_memory(_counted_on, spec)

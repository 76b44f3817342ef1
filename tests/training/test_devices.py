"""No formulation leaves a tensor on the host. Fake tensors refuse to mix devices as a GPU does, and need none."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from langdit import registry
from langdit.config.corpus.chain import Chain
from langdit.formulations.building import build
from langdit.formulations.gaussian import formulation
from langdit.formulations.language_model import Given, Sampling
from langdit.formulations.perfect import with_perfect_denoiser
from langdit.formulations.weights.freezing import freeze
from langdit.model.layers import rotary_tables
from langdit.model.randomness import Draws
from tests.support import RUNGS, tiny_spec

DEVICE = torch.device("meta")
ROWS = 8
FORMULATIONS = [part for part in registry.parts_of(None) if part.kind == "formulation"]


@pytest.fixture
def on_device():
    """Builds a model, whose weights and whatever is made afterwards are fake tensors on a stand-in device."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def make(part):
        changes = {key: value for key, value in RUNGS["R7"].items() if key not in part.traits.refused}
        spec = tiny_spec(changes, {"formulation.name": part.name, "train.batch": ROWS})
        with DEVICE:
            return build(spec, 0)

    rotary_tables.cache_clear()
    with mode:
        yield make
    rotary_tables.cache_clear()


def readable(array):
    """A tensor on the device that the host may read back, which it does once for a whole batch."""
    tensor = torch.from_numpy(array).to(DEVICE)
    tensor.cpu = lambda: SimpleNamespace(numpy=lambda: array)
    return tensor


def tokens_for(model):
    return torch.zeros(ROWS, model.spec.data.length, dtype=torch.int64, device=DEVICE)


def draws():
    return Draws(0, 1, range(ROWS), DEVICE)


def train(model):
    with model.vocabulary_for_step(bfloat16=False, plain=False) as vocabulary:
        model.loss(model.training_batch(tokens_for(model), draws()), vocabulary).value.backward()
    return model.output_layer().weight.grad


def sample(model):
    return model.draw_samples(draws(), model.vocabulary(), Sampling(3, weighted=True))


def continue_prompts(model):
    given = Given(tokens_for(model), readable(np.arange(model.spec.data.length) < 2))
    vocabulary = model.vocabulary()
    return model.conditioned(
        lambda: model.draw_samples(draws(), vocabulary, Sampling(3, given=given)), given, draws(), vocabulary
    )


def nelbo(model):
    t = readable((np.arange(ROWS) + 0.5) / ROWS)
    return sum(model.nelbo_terms(tokens_for(model), t, draws(), model.vocabulary()).values())


EVERY_TASK = pytest.mark.parametrize("task", [train, sample, continue_prompts, nelbo])


@EVERY_TASK
@pytest.mark.parametrize("part", FORMULATIONS, ids=lambda part: part.name)
def test_everything_stays_on_the_device(on_device, part, task):
    assert task(on_device(part)).device == DEVICE


@pytest.mark.parametrize("task", [sample, continue_prompts, nelbo])
@pytest.mark.parametrize("part", FORMULATIONS, ids=lambda part: part.name)
def test_the_perfect_denoiser_stays_on_the_device(on_device, part, task):
    model = on_device(part)
    states = model.spec.model.vocab_rows
    chain = Chain.of(list(map(str, range(states))), np.ones((states, states)))
    assert task(with_perfect_denoiser(model, chain)).device == DEVICE


@pytest.mark.parametrize("part", FORMULATIONS, ids=lambda part: part.name)
def test_training_with_frozen_inputs_stays_on_the_device(on_device, part):
    model = on_device(part)
    model.spec = tiny_spec({"formulation.name": part.name, "train.freeze": ["[!n]*"]})
    assert freeze(model)
    assert train(model).device == DEVICE


@EVERY_TASK
def test_a_tensor_on_the_host_is_caught(on_device, task, monkeypatch):
    monkeypatch.setattr(formulation, "alpha_sigma", lambda gamma: torch.ones(2, 1, 1, 1))
    with pytest.raises(RuntimeError, match=r"two different devices|same device"):
        task(on_device(registry.find("formulation", "langflow")))

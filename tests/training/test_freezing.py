"""`train.freeze` in a training step, against PyTorch's own optimiser and against counts by hand."""

import pytest
import torch
from torch.testing import assert_close

from langdit import registry
from langdit.formulations.weights.freezing import counted_weights
from langdit.formulations.weights.patterns import matching, shortened
from langdit.model.randomness import Draws
from langdit.training.distributed import DistributedContext
from langdit.training.step import TrainStep
from tests.support import AUTOREGRESSIVE, CPU, MASKED, PLAID, batch_for, busy_model, tiny_spec

FORMULATIONS = [part.name for part in registry.parts_of(None) if part.kind == "formulation"]


def stepper(model, micro_batch=3, plain=False):
    return TrainStep(model, 0, DistributedContext(), micro_batch, plain)


def trained(model, **options):
    train_step = stepper(model, **options)
    for step in range(1, 4):
        train_step.step(step, batch_for(model, step).tokens)
    return train_step.state()


def copy_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def test_a_pattern_is_a_shells_or_a_layers_name():
    names = ["embedding", "blocks.1.weight", "blocks.1.bias", "blocks.10.weight", "noise_embedding.weight"]
    assert matching(["embedding"], names) == ["embedding"]
    assert matching(["blocks.1"], names) == ["blocks.1.weight", "blocks.1.bias"]
    assert matching(["*.bias", "blocks.1?.*"], names) == ["blocks.1.bias", "blocks.10.weight"]
    assert shortened(names[:3], names) == ["embedding", "blocks.1.*"]
    assert shortened(names[1:], names) == ["blocks.*", "noise_embedding.weight"]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("pattern", ["[!n]*", "network.head", "network.blocks"], ids=["input", "head", "blocks"])
@pytest.mark.parametrize("name", FORMULATIONS)
def test_frozen_weights_keep_their_bits_and_the_others_learn(name, pattern, optimizer):
    settings = {"formulation.name": name, "train.optimizer": optimizer, "train.weight_decay": 0.5}
    model = busy_model(settings, {"train.freeze": [pattern]}, dtype=torch.float32)
    before = copy_of(model)
    parameters = dict(model.named_parameters())
    frozen = matching([pattern], parameters)
    state = trained(model)
    assert frozen
    for part in ("model", "ema"):
        assert [name for name in parameters if torch.equal(state[part][name], before[name])] == frozen
    assert {entry.partition("/")[0] for entry in state["optimizer"]} == parameters.keys() - frozen


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("frozen", [["embedding"], ["network.head"], ["embedding", "network.head", "network.blocks"]])
@pytest.mark.parametrize("change", [{}, PLAID, MASKED, AUTOREGRESSIVE], ids=["langflow", "plaid", "masked", "ar"])
def test_the_other_weights_get_the_gradients_of_plain_autograd(change, frozen, plain):
    model = busy_model(change, {"train.freeze": frozen})
    tokens = batch_for(model).tokens
    stepper(model, plain=plain).accumulate(3, tokens)
    whole = busy_model(change)
    whole.loss(whole.training_batch(tokens, Draws(0, 3, range(8), CPU)), whole.vocabulary(plain=True)).value.backward()
    for (name, ours), theirs in zip(model.named_parameters(), whole.parameters(), strict=True):
        if matching(frozen, [name]):
            assert ours.grad is None
        else:
            assert_close(ours.grad, theirs.grad)


def test_clipping_counts_only_the_weights_that_learn():
    settings = {"train.clip": 0.01, "train.warmup": 0, "train.weight_decay": 0}
    model = busy_model(MASKED, settings, {"train.freeze": ["network.head"]})
    whole = busy_model(MASKED, settings)
    batch = batch_for(model)
    whole.loss(batch, whole.vocabulary(plain=True)).value.backward()
    learning = [value for name, value in whole.named_parameters() if not name.startswith("network.head.")]
    norm = torch.nn.utils.clip_grad_norm_(learning, 0.01)
    torch.optim.AdamW(learning, lr=3e-3, weight_decay=0).step()
    assert_close(stepper(model).step(1, batch.tokens)["train/grad_norm"], norm)
    assert_close(model.state_dict(), whole.state_dict())


def test_finishing_a_step_cannot_move_a_frozen_weight():
    model = busy_model({"train.freeze": ["schedule"]})
    model.schedule.beta.detach().fill_(1e-4)  # LangFlow clamps it to ten times that.
    state = trained(model)
    assert state["model"]["schedule.beta"] == 1e-4
    assert state["ema"]["schedule.beta"] == 1e-4


def test_muon_can_train_the_matrices_alone():
    names = dict(busy_model().named_parameters())
    matrices = [name for name in names if name.endswith(("qkv.weight", "out.weight", "up.weight", "down.weight"))]
    model = busy_model({"train.optimizer": "muon", "train.freeze": sorted(names.keys() - matrices)})
    before = copy_of(model)
    after = trained(model)["model"]
    assert [name for name in names if not torch.equal(after[name], before[name])] == matrices


def test_a_micro_batch_may_use_no_weight_that_learns():
    gated = {"self_cond.gate": "learned"}
    others = [name for name, _ in busy_model(gated).named_parameters() if not name.startswith("network.gate.")]
    one_row = trained(busy_model(gated, {"train.freeze": others}), micro_batch=1)
    assert_close(one_row, trained(busy_model(gated, {"train.freeze": others}), micro_batch=8))


def test_the_saved_flops_are_those_of_the_products_left_out():
    def saved(*patterns):
        return counted_weights(tiny_spec(AUTOREGRESSIVE, {"train.freeze": patterns})).saved_flops

    width = 16
    feed_forward = 2 * 2 * width * 4 * width
    attention = 2 * 4 * width * width + 2 * 2 * 8 * width
    assert saved("network.blocks.0.ff") == feed_forward  # The weights' gradients, and not their input's.
    assert saved("embedding", "network.blocks") == 2 * (feed_forward + attention)
    assert saved("network.head") == 0  # The blocked loss computes its gradient all the same.

"""A frozen layer that starts at zero, and the weights that it leaves without effect."""

import pytest
import torch
from safetensors.torch import save_file

from langdit.errors import InputError
from langdit.formulations.building import build
from langdit.formulations.weights.cut_off import cut_off_weights
from langdit.formulations.weights.patterns import matching
from langdit.training.distributed import DistributedContext
from langdit.training.step import TrainStep
from tests.plugins.support import planned
from tests.support import batch_for, tiny_spec, write_sweep

FORMULATIONS = ["langflow", "plaid", "flm", "uniform", "masked", "autoregressive"]


def never_moved(settings):
    """The weights that are not frozen, and that ten real steps leave as they were."""
    model = build(tiny_spec(settings, {"train.weight_decay": 0}), 0)
    before = {name: value.detach().clone() for name, value in model.named_parameters()}
    train_step = TrainStep(model, 0, DistributedContext(), 8)
    for step in range(1, 11):
        train_step.step(step, batch_for(model, step).tokens)
    return {name for name, value in model.named_parameters() if value.requires_grad and value.equal(before[name])}


@pytest.mark.parametrize(
    ("name", "pattern"),
    [*((name, "network.head") for name in FORMULATIONS), ("langflow", "network.blocks.0.modulation")],
)
def test_the_weights_that_are_cut_off_are_those_that_training_never_moves(name, pattern):
    settings = {"formulation.name": name, "train.freeze": [pattern]}
    found = cut_off_weights(tiny_spec(settings))
    assert found.zeros == (f"{pattern}.weight",)
    assert matching(["network.blocks.0.ff"], found.idle)
    assert set(found.idle) == never_moved(settings)


@pytest.mark.parametrize("pattern", ["embedding", "*.bias", "network.head_modulation", "*.ff", "*.attention"])
def test_other_frozen_weights_cut_nothing_off(pattern):
    assert not cut_off_weights(tiny_spec({"train.freeze": [pattern]})).idle
    assert not never_moved({"train.freeze": [pattern]})


def test_planning_refuses_a_frozen_zero_unless_it_is_loaded(tmp_path, scorer):
    with pytest.raises(InputError, match=r"train.freeze: network.head.weight would stay at zero.*network.blocks.\*"):
        planned(write_sweep(tmp_path, scorer, {"train.freeze": "network.head"}))
    with pytest.raises(InputError, match=r"network.blocks.0.modulation.weight would stay at zero.*blocks.0.ff.\*"):
        planned(write_sweep(tmp_path, scorer, {"train.freeze": "network.blocks.0"}))  # It would be no random block.
    save_file({"network.head.weight": torch.ones(257, 16)}, tmp_path / "head.safetensors")
    loaded = {"train.freeze": "network.head", "train.init_from": "head.safetensors"}
    assert planned(write_sweep(tmp_path, scorer, loaded))["R1"].start.frozen.parameters == 257 * 17

"""One training step, against PyTorch's own optimisers and across precisions and devices."""

import copy
import gc
import math
import weakref
from dataclasses import replace
from importlib import import_module

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close

from langdit.config.rate_schedule import rate_factor
from langdit.formulations.building import build
from langdit.model.randomness import Draws
from langdit.training.distributed import DistributedContext
from langdit.training.step import TrainStep
from tests.support import AUTOREGRESSIVE, CPU, FLM, MASKED, PLAID, RUNGS, UNIFORM, batch_for, busy_model, tiny_spec

EVERY = pytest.mark.parametrize(
    "change",
    [
        RUNGS["R7"] | {"self_cond.gate": "shuffled"},
        PLAID | {"self_cond.gate": "learned"},
        FLM,
        UNIFORM,
        MASKED,
        AUTOREGRESSIVE,
    ],
    ids=["langflow", "plaid", "flm", "uniform", "masked", "autoregressive"],
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def trained(model, micro_batch=8, plain=False, steps=4):
    train_step = TrainStep(model, 0, DistributedContext(device=model.device), micro_batch, plain)
    metrics = [train_step.step(step, batch_for(model, step).tokens.to(model.device)) for step in range(1, steps + 1)]
    return train_step.state(), [{name: float(value) for name, value in row.items()} for row in metrics]


@EVERY
@pytest.mark.parametrize("options", [{"micro_batch": 3}, {"micro_batch": 1}, {"plain": True}])
def test_accumulation_and_the_fast_path_change_nothing(change, options):
    assert_close(
        trained(busy_model(change), **options), trained(busy_model(change)), rtol=1e-6, atol=1e-8, check_dtype=False
    )


def test_a_step_is_clipped_adamw_and_a_moving_average():
    settings = {
        "train.clip": 0.05,
        "train.schedule_lr": 0.01,
        "train.betas": (0.8, 0.9),
        "train.ema": 0.22,
        "train.weight_decay": 0.1,
    }
    model = busy_model(settings)
    reference = copy.deepcopy(model)
    named = dict(reference.named_parameters())
    rates = {name: 0.01 if name.startswith("schedule.") else 3e-3 for name in named}
    groups = [
        {"params": [value], "lr": rates[name], "weight_decay": 0.1 * (value.ndim > 1)} for name, value in named.items()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.9))
    average = {name: value.detach().clone() for name, value in named.items()}
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min((done + 1) / 2, 1))
    for step in (1, 2, 3, 4):
        batch = replace(batch_for(reference, step), ramp=min(step / 2, 1))
        reference.loss(batch, reference.vocabulary(plain=True)).value.backward()
        assert torch.nn.utils.clip_grad_norm_(named.values(), 0.05) > 0.05
        optimizer.step()
        optimizer.zero_grad()
        warm_up.step()
        decay = min(0.22, (1 + step) / (10 + step))
        average = {name: decay * average[name] + (1 - decay) * value.detach() for name, value in named.items()}
    state, _ = trained(model)
    assert_close(state["model"], reference.state_dict())
    assert_close(state["ema"], average)


def test_muon_takes_the_blocks_matrices_and_adamw_the_rest():
    settings = {"train.optimizer_options.lr": 0.05, "train.weight_decay": 0.2, "train.clip": None, "train.warmup": 0}
    model = busy_model(RUNGS["R7"], settings, {"train.optimizer": "muon", "shortcut.warmup": 0})
    reference = copy.deepcopy(model)
    named = dict(reference.named_parameters())
    layers = ("attention.qkv", "attention.out", "ff.up", "ff.down")
    matrices = [named.pop(f"network.blocks.0.{layer}.weight") for layer in layers]
    rest = [{"params": [value], "weight_decay": 0.2 * (value.ndim > 1)} for value in named.values()]
    optimizers = torch.optim.Muon(matrices, lr=0.05, weight_decay=0.2), torch.optim.AdamW(rest, lr=3e-3)
    for step in (1, 2, 3, 4):
        reference.loss(batch_for(reference, step), reference.vocabulary(plain=True)).value.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(trained(model)[0]["model"], reference.state_dict())


def test_plaids_own_rates_do_not_follow_the_networks():
    model = busy_model(PLAID, {"train.warmup": 0, "train.clip": None, "train.lr": 1e-5})
    before = copy.deepcopy(model.state_dict())
    after = trained(model, steps=1)[0]["model"]
    # Adam's first update has the size of the rate.
    moved = {name: float((after[name] - before[name]).abs().max()) for name in before}
    assert moved["embedding"] == pytest.approx(1e-2, rel=1e-2)
    assert moved["shape.w1"] == pytest.approx(1e-2, rel=1e-2)
    assert moved["state_input.weight"] == pytest.approx(1e-5, rel=1e-2)
    assert abs(float(after["gamma_1"] - before["gamma_1"] * (1 - 1e-2 * 0.1))) == pytest.approx(1e-2, rel=1e-3)


def test_rate_schedules():
    def factors(settings, *steps):
        return [rate_factor(tiny_spec({"train.steps": 100, "train.warmup": 10} | settings), step) for step in steps]

    assert factors({}, 1, 10, 100) == [0.1, 1, 1]
    assert factors({"train.decay": "linear", "train.decay_from": 50}, 51, 76, 100) == pytest.approx([1, 0.5, 0.02])
    assert factors({"train.decay": "cosine", "train.decay_from": 20}, 21, 41, 61) == pytest.approx(
        [1, (1 + math.sqrt(0.5)) / 2, 0.5]
    )
    assert factors({"train.decay": "cosine", "train.warmup_from": 30}, 31, 40, 71) == pytest.approx([0.1, 1, 0.5])


def gradients(model):
    train_step = TrainStep(model, 0, DistributedContext(device=model.device), 8)
    loss = train_step.accumulate(3, batch_for(model).tokens.to(model.device))["train/loss"]
    return float(loss), torch.cat([value.grad.flatten().cpu() for value in model.parameters()])


def assert_near(ours, exact, tolerance):
    assert ours[0] == pytest.approx(exact[0], rel=tolerance)
    assert float((ours[1] - exact[1]).norm() / exact[1].norm()) < tolerance


@EVERY
def test_bfloat16_is_near_float32(change):
    half, full = (
        gradients(busy_model(change, {"train.precision": kind}, dtype=torch.float32)) for kind in ("bf16", "fp32")
    )
    assert half[0] != full[0]
    assert_near(half, full, 0.02)


@pytest.mark.slow
def test_compiled_blocks_give_the_same_gradients():
    torch.compiler.reset()
    counters.clear()
    compiled, eager = (
        gradients(busy_model(RUNGS["R7"], {"resources.compile": flag}, dtype=torch.float32)) for flag in (True, False)
    )
    assert_near(compiled, eager, 1e-4)
    # A block has one graph for the first pass and one for the second.
    assert counters["stats"]["unique_graphs"] == 2
    assert counters["graph_break"] == {}


@pytest.mark.slow
def test_compiled_dropout_is_keyed_by_step_from_its_first_call():
    def loss(step):
        settings = {"model.dropout": 0.5, "resources.compile": True}
        model = busy_model(AUTOREGRESSIVE, settings, dtype=torch.float32)  # It draws nothing else.
        train_step = TrainStep(model, 0, DistributedContext(), 8)
        return float(train_step.accumulate(step, batch_for(model).tokens)["train/loss"])

    first = loss(1)
    assert loss(2) != first
    assert loss(1) == first


@pytest.mark.slow
def test_a_compiled_model_frees_its_weights_as_soon_as_it_is_dropped():
    def weight_of_a_used_model():
        model = busy_model(AUTOREGRESSIVE, dtype=torch.float32).requires_grad_(False)
        model.compile_networks()
        model.hidden(batch_for(model).tokens, model.vocabulary())
        return weakref.ref(model.network.matrices()[0])

    weight_of_a_used_model()  # The compiler's own garbage holds the model that it traced.
    gc.disable()
    try:
        assert weight_of_a_used_model()() is None
    finally:
        gc.enable()


def test_dropout_is_keyed_by_step():
    def loss(step, dropout):
        model = busy_model(AUTOREGRESSIVE, {"model.dropout": dropout})  # It draws nothing else.
        torch.rand(step)
        return float(TrainStep(model, 0, DistributedContext(), 8).step(step, batch_for(model).tokens)["train/loss"])

    assert loss(1, 0) == loss(2, 0)
    assert loss(1, 0.5) == loss(1, 0.5)
    assert loss(1, 0.5) != loss(2, 0.5)


@EVERY
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_step_never_reads_a_value_back_from_the_device(change, optimizer, monkeypatch):
    """A tensor on the meta device has no values, so anything that would make the host wait for a GPU raises here."""
    monkeypatch.setattr(import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda _: None)
    model = build(tiny_spec(change, {"train.optimizer": optimizer}), 0).to("meta")
    train_step = TrainStep(model, 0, DistributedContext(device=model.device), 4)
    for step in (1, 2):
        metrics = train_step.step(step, torch.zeros(8, 8, dtype=torch.long, device="meta"))
    assert all(value.is_meta for value in metrics.values())
    assert "train/grad_norm" in metrics


@needs_gpu
@EVERY
@pytest.mark.parametrize(
    ("settings", "tolerance"), [({}, 1e-3), ({"train.precision": "bf16", "resources.compile": True}, 0.03)]
)
def test_cuda_agrees_with_the_cpu(change, settings, tolerance, monkeypatch):
    def from_the_cpu(draw):
        return lambda self, *arguments: draw(replace(self, device=CPU), *arguments).to(self.device)

    # Draws match only within a device type, so here both take the CPU's.
    monkeypatch.setattr(Draws, "normal", from_the_cpu(Draws.normal))
    monkeypatch.setattr(Draws, "uniform", from_the_cpu(Draws.uniform))
    on_gpu = busy_model(change, settings, dtype=torch.float32).cuda()
    assert_near(gradients(on_gpu), gradients(busy_model(change, dtype=torch.float32)), tolerance)
    assert all(math.isfinite(row["train/loss"]) for row in trained(on_gpu)[1])

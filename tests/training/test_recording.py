"""A recorded loss against the model as it is written."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close

from langdit.formulations.building import build
from langdit.model import recording
from langdit.model.randomness import seeded
from langdit.model.recording import STEPS_BEFORE_REPLAY, Compiled, Replayed
from langdit.model.replay import replay_of
from langdit.training.distributed import DistributedContext
from langdit.training.step import TrainStep
from tests.support import CPU, PLAID, RUNGS, batch_for, busy_model, tiny_spec

STEPS = STEPS_BEFORE_REPLAY + 4


def trained(model, micro_batch, *, as_written=False, seed=0, steps=STEPS):
    stepper = TrainStep(model, seed, DistributedContext(), micro_batch)
    if as_written:
        stepper.recorded = None
    metrics = [stepper.step(step, batch_for(model, step).tokens) for step in range(1, steps + 1)]
    return stepper, (metrics, stepper.state())


def assert_replay_changes_no_bit(settings, micro_batch=8, steps=STEPS):
    spec = tiny_spec({"model.vocab_rows": 23, "shortcut.warmup": steps - 2}, settings)
    stepper, replayed = trained(build(spec, 0), micro_batch, steps=steps)
    assert any(each.program for each in stepper.recorded.recordings.values())
    assert_close(replayed, trained(build(spec, 0), micro_batch, as_written=True, steps=steps)[1], rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        RUNGS["R1"],
        RUNGS["R7"] | {"model.dropout": 0.2},
        RUNGS["R4"] | {"self_cond.gate": "learned", "shortcut.calibration": "learned"},
        RUNGS["R7"] | {"self_cond.fraction": 0},
        RUNGS["R7"] | {"model.vocab_rows": 1100},
    ],
    ids=["R1", "dropout", "learned", "no feedback", "two tiles"],
)
def test_a_replay_changes_no_bit(settings):
    assert_replay_changes_no_bit(settings)


def test_nor_where_micro_batches_and_their_feedback_vary():
    assert_replay_changes_no_bit(RUNGS["R7"] | {"self_cond.fraction": 0.3}, micro_batch=5, steps=3 * STEPS)


def test_nor_with_onednn(always_onednn):
    assert_replay_changes_no_bit(RUNGS["R7"])


def test_a_replay_keeps_apart_what_only_looks_alike():
    """Buffers that are written to, and random draws, must not be merged or become constants."""

    def function(x):
        first, second = torch.zeros(2, 2).T.reshape(4), torch.zeros(2)
        first.add_(x, alpha=3)
        second.sub_(torch.stack(x.split(2)).max(0).values)
        return [first, second, torch.rand(2) - torch.rand(2)]

    program = replay_of(function, [torch.ones(4)])
    for step in range(3):
        x = torch.arange(4.0) + step
        with seeded(CPU, step):
            expected = function(x)
        with seeded(CPU, step):
            assert_close(program(x), expected, rtol=0, atol=0)


@pytest.mark.parametrize("fault", [None, "reads the host", "no TorchScript"])
def test_a_faulty_recording_is_never_used(fault, monkeypatch):
    if fault == "no TorchScript":
        monkeypatch.delattr(torch._C, "_create_function_from_graph")
    weight, host = torch.ones(3, requires_grad=True), {}

    def loss(x):
        return (x * weight).sum() * (host["step"] if fault == "reads the host" else 1), {}

    replayed = Replayed(loss, [weight])
    for host["step"] in range(1, STEPS):
        x = torch.arange(3.0) + host["step"]
        (gradient,) = torch.autograd.grad(2 * replayed(host["step"], x)[0], weight)
        assert torch.equal(gradient, 2 * x * (host["step"] if fault == "reads the host" else 1))
    assert (replayed.program is None) == bool(fault)


@pytest.mark.parametrize(
    "settings", [{"self_cond.gate": "shuffled"}, {"train.precision": "bf16"}, {"model.width": 512}, PLAID]
)
def test_other_models_run_as_they_are_written(settings):
    assert TrainStep(busy_model(settings, dtype=torch.float32), 0, DistributedContext(), 8).recorded is None


@pytest.mark.slow
def test_one_compiled_graph_serves_every_seed_and_step_and_rounds_alike_each_time(monkeypatch):
    def run(seed, compiles):
        settings = {"resources.compile": compiles, "shortcut.warmup": 3, "train.batch": 256}
        return trained(busy_model(RUNGS["R7"], settings, seed=seed, dtype=torch.float32), 256, seed=seed, steps=5)[1]

    monkeypatch.setattr(recording, "_compiled_graphs", {})
    found = [run(seed, True) for seed in (1, 2)]
    assert len(recording._compiled_graphs) == 1
    for seed, (metrics, _) in enumerate(found, 1):
        assert_close(metrics, run(seed, False)[0], rtol=1e-4, atol=0)
    recording._compiled_graphs.clear()  # As in another process, which has only the cache on disk.
    torch.compiler.reset()
    counters.clear()
    assert_close(run(2, True), found[1], rtol=0, atol=0)
    assert counters["inductor"]["fxgraph_cache_hit"] > counters["inductor"]["fxgraph_cache_miss"] == 0


@pytest.mark.slow
def test_a_compiled_graph_gives_the_same_gradients(always_onednn):
    def gradients(compiles):
        model = busy_model(RUNGS["R7"], {"resources.compile": compiles}, dtype=torch.float32)
        loss = TrainStep(model, 0, DistributedContext(), 8).accumulate(3, batch_for(model).tokens)["train/loss"]
        return float(loss), torch.cat([value.grad.flatten() for value in model.parameters()])

    compiled, eager = gradients(True), gradients(False)
    assert compiled[0] == pytest.approx(eager[0], rel=1e-4)
    assert 0 < float((compiled[1] - eager[1]).norm() / eager[1].norm()) < 1e-4


@pytest.mark.slow
def test_compiled_dropout_follows_the_seed_from_its_first_call():
    weight = torch.ones(64, requires_grad=True)
    compiled = Compiled(lambda x: (torch.nn.functional.dropout(x * weight, 0.5).sum(), {}), [weight])

    def mask(step):
        with seeded(CPU, step):
            return torch.autograd.grad(compiled(step, torch.ones(64))[0], weight)[0].tolist()

    first = mask(1)
    assert set(first) == {0, 2}
    assert mask(2) != first == mask(1)

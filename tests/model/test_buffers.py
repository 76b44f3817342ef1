import weakref

import pytest
import torch
from torch.testing import assert_close

from langdit.model import buffers
from langdit.model.buffers import Recycler, large_empty
from langdit.model.head import logit_table
from langdit.training.distributed import DistributedContext
from langdit.training.step import TrainStep
from tests.support import MASKED, PLAID, RUNGS, batch_for, busy_model

LIKE = torch.zeros(())


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(buffers, "_LARGE_ELEMENTS", 1)


def test_memory_is_lent_again_only_when_no_tensor_uses_it():
    recycler = Recycler()
    with recycler.step():
        first = large_empty(LIKE, 4, 6)
        address, corner = first.data_ptr(), first[1:].detach()
        del first
        other = large_empty(LIKE, 4, 6)
        assert other.data_ptr() != address
        del corner
    with recycler.step():
        assert large_empty(LIKE, 24).data_ptr() == address


@pytest.mark.parametrize("released", [False, True])
def test_memory_that_is_not_needed_is_let_go(released):
    recycler = Recycler()
    with recycler.step():
        memory = weakref.ref(recycler.take((5,)).base)
    assert memory() is not None
    if released:
        recycler.release()
    else:
        with recycler.step():
            large_empty(LIKE, 6)
    assert memory() is None


@pytest.mark.parametrize("change", [RUNGS["R1"], RUNGS["R7"], PLAID, MASKED], ids=["R1", "R7", "plaid", "masked"])
def test_recycled_buffers_give_the_plain_gradients(change, monkeypatch):
    monkeypatch.setattr(logit_table, "_CPU_TILE_ROWS", 10)

    def gradients(plain):
        model = busy_model(change, dtype=torch.float32)
        stepper = TrainStep(model, 0, DistributedContext(), 3, plain)
        for step in (1, 2, 3):
            model.zero_grad()
            with stepper.buffers.step():
                stepper.accumulate(step, batch_for(model, step).tokens)
        return {name: value.grad for name, value in model.named_parameters()}

    assert_close(gradients(False), gradients(True), rtol=1e-3, atol=1e-5)


def test_a_plugin_may_look_up_rows_inside_a_transform():
    vocabulary, tokens = busy_model(dtype=torch.float32).vocabulary(), torch.tensor([3, 3, 5])
    _, slope = torch.func.jvp(lambda scale: scale * vocabulary.rows(tokens), (torch.ones(()),), (torch.ones(()),))
    assert_close(slope, vocabulary.codebook[tokens])

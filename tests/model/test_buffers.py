"""The pool of large buffers that one training step keeps for the next."""

import weakref

import pytest
import torch
from torch.testing import assert_close

from langdit.model.buffers import BufferPool, large_empty
from langdit.training.distributed import DistributedContext
from langdit.training.step import TrainStep
from tests.support import MASKED, PLAID, RUNGS, batch_for, busy_model

LIKE = torch.zeros(())
LARGE = 2**22


def test_memory_is_lent_again_only_when_no_tensor_uses_it():
    pool = BufferPool()
    with pool.step():
        first = large_empty(LIKE, 4, LARGE)
        address = first.data_ptr()
        corner = first[1:].detach()
        del first
        other = large_empty(LIKE, 4, LARGE)
        assert other.data_ptr() != address
        del corner
    with pool.step():
        assert large_empty(LIKE, 4 * LARGE).data_ptr() == address


def test_the_smallest_spare_buffer_that_fits_is_lent():
    pool = BufferPool()
    with pool.step():
        arrays = [pool.take((size,)) for size in (30, 10, 20)]
        addresses = [array.ctypes.data for array in arrays]
        del arrays
        first, second, third = (pool.take((3, 5)) for _ in range(3))
    assert [first.ctypes.data, second.ctypes.data] == [addresses[2], addresses[0]]
    assert third.ctypes.data not in addresses


@pytest.mark.parametrize("released", [False, True])
def test_memory_that_is_not_needed_is_let_go(released):
    pool = BufferPool()
    with pool.step():
        memory = weakref.ref(pool.take((5,)).base)
    assert memory() is not None
    if released:
        pool.release()
    else:
        with pool.step():
            large_empty(LIKE, LARGE)
    assert memory() is None


@pytest.mark.parametrize("change", [RUNGS["R1"], RUNGS["R7"], PLAID, MASKED], ids=["R1", "R7", "plaid", "masked"])
def test_reused_buffers_give_the_plain_gradients(change, monkeypatch):
    monkeypatch.setattr("langdit.model.buffers.is_large", lambda like, *shape: like.dtype == torch.float32)

    def gradients(plain):
        model = busy_model(change, {"model.vocab_rows": 2100}, dtype=torch.float32)  # Three tiles.
        train_step = TrainStep(model, 0, DistributedContext(), 3, plain)
        for step in (1, 2, 3):
            model.zero_grad()
            with train_step.buffers.step():
                train_step.accumulate(step, batch_for(model, step).tokens)
        return {name: value.grad for name, value in model.named_parameters()}

    assert_close(gradients(False), gradients(True), rtol=1e-3, atol=1e-5)


def test_a_plugin_may_look_up_rows_inside_a_transform():
    vocabulary = busy_model(dtype=torch.float32).vocabulary()
    tokens = torch.tensor([3, 3, 5])
    _, slope = torch.func.jvp(lambda scale: scale * vocabulary.rows(tokens), (torch.ones(()),), (torch.ones(()),))
    assert_close(slope, vocabulary.codebook[tokens])

"""The gradients that three real processes exchange, against those of one worker."""

from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn
from torch.testing import assert_close

from langdit.training.distributed import DistributedContext
from langdit.training.step import TrainStep
from tests.support import AUTOREGRESSIVE, MASKED, PLAID, RUNGS, batch_for, busy_model

DEEP = {"model.depth": 3}
WORKERS = 3


def head_as_codebook():
    """Its gradient is added to after the last backward pass."""
    model = busy_model(DEEP)
    model.embedding = model.network.head.weight
    return model


def layer_that_one_row_uses():
    model = busy_model(AUTOREGRESSIVE, DEEP)
    block = model.network.blocks[1]
    loss = model.loss
    block.rare = torch.nn.Parameter(torch.ones((), dtype=torch.float64))

    def with_rare(batch, vocabulary):
        usual = loss(batch, vocabulary)
        return usual._replace(value=usual.value + block.rare**2) if 7 in batch.draws.rows else usual

    model.loss = with_rare
    return model


def block_that_is_frozen_later():
    model = busy_model(AUTOREGRESSIVE, DEEP)

    def freeze(metrics):
        model.network.blocks[2].requires_grad_(False)
        return {}

    model.finish_step = freeze
    return model


MODELS = {
    "langflow": lambda: busy_model(RUNGS["R7"], DEEP),
    "plaid": lambda: busy_model(PLAID, DEEP, {"self_cond.gate": "learned"}),
    "masked": lambda: busy_model(MASKED, DEEP),
    "head as codebook": head_as_codebook,
    "rare layer": layer_that_one_row_uses,
    "frozen block": block_that_is_frozen_later,
}


def trained(name, distributed):
    """The state and the metrics after two steps."""
    model = MODELS[name]()
    train_step = TrainStep(model, 0, distributed, 2)
    metrics = [train_step.step(step, batch_for(model, step).tokens[train_step.rows]) for step in (1, 2)]
    return {"state": train_step.state(), "metrics": metrics}


def work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/group", timedelta(seconds=60), WORKERS, rank)
    torch.save({name: trained(name, DistributedContext(rank, WORKERS)) for name in MODELS}, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exchange")
    with patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"):
        spawn(work, (folder,), WORKERS)
    return [torch.load(folder / f"{rank}.pt") for rank in range(WORKERS)]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_worker_takes_the_steps_of_one(workers, name):
    alone = trained(name, DistributedContext())
    for part in ("state", "metrics"):
        assert_close(workers[0][name][part], alone[part], rtol=1e-6, atol=1e-8)
        for other in workers[1:]:
            assert_close(other[name][part], workers[0][name][part], rtol=0, atol=0)

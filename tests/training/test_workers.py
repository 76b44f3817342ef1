"""Two real processes, joined by Gloo without Ray, so that one start serves every kind of run."""

import subprocess
import sys

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from langdit.analysis import load_probes
from langdit.orchestration.worker.attempt import attempt
from langdit.training.heartbeat import Heartbeat
from tests.plugins.support import HEADER
from tests.plugins.test_loss_parts import LEARNED, PARTS
from tests.support import (
    AUTOREGRESSIVE,
    MASKED,
    PLAID,
    ROOT,
    RUNGS,
    InProcessScheduler,
    assert_equal_up_to_rounding,
    run_folder,
    run_here,
    write_sweep,
)

SECOND_WORKER = """
import sys
import torch.distributed as dist
from langdit.orchestration.messages import Job, Setup
from langdit.orchestration.worker.attempt import attempt
from langdit.training.heartbeat import Heartbeat
dist.init_process_group("gloo", sys.argv[1], rank=1, world_size=2)
for line in sys.stdin:
    job = Job.model_validate_json(next(sys.stdin))
    attempt(Setup.model_validate_json(line), job, 1, 2, lambda: False, Heartbeat())
"""


@pytest.mark.slow
def test_two_workers_give_the_run_of_one(tmp_path, scorer, workspace, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    changes = {"masked": MASKED, "autoregressive": AUTOREGRESSIVE, "muon": RUNGS["R7"] | {"train.optimizer": "muon"}}
    # Muon rounds to bfloat16, so a difference in the last bit can grow to a thousandth of its rate.
    changes["muon"] |= {"train.optimizer_options.lr": 1e-3, "eval.sampler": "heun"}
    save_file({"embedding": torch.arange(257 * 16.0).sin().view(257, 16)}, tmp_path / "table.safetensors")
    changes["frozen"] = {"train.init_from": "table.safetensors", "train.freeze": ["embedding", "*.head_norm"]}
    mix = [{"source": "corpus.txt", "weight": 2}, {"source": "sotu", "max_documents": 1}]
    changes["mixed"] = {"data.mix": mix, "data.held_out": {"source": "corpus.txt", "held_out_every": 20}}
    changes["loss"] = PLAID | LEARNED
    (tmp_path / "parts.py").write_text(HEADER + PARTS)
    probes = {"eval.probes": "loss_by_noise,attention,codebook_gradient,confidence"}
    sweep = write_sweep(
        tmp_path,
        scorer,
        {"resources.micro_batch": 1, "eval.metrics": "distinct,mmd", "eval.samples": 8, "eval.prompt_tokens": 2}
        | probes,
        ladder={},
        variants={name: {"set": change} for name, change in changes.items()},
        plugins=[str(ROOT / "sweeps" / "examples" / "metric.py"), "parts.py"],
    )
    rendezvous = f"file://{tmp_path}/rendezvous"
    with subprocess.Popen(
        [sys.executable, "-c", SECOND_WORKER, rendezvous], stdin=subprocess.PIPE, text=True
    ) as second:

        class Pair(InProcessScheduler):
            def attempt(self, job):
                print(self.setup.model_dump_json(), job.model_dump_json(), sep="\n", file=second.stdin, flush=True)
                return attempt(self.setup, job, 0, 2, lambda: False, Heartbeat())

        dist.init_process_group("gloo", rendezvous, rank=0, world_size=2)
        try:
            for options in ([], ["--set", "eval.samples=11"]):
                run_here(sweep, *options, scheduler=Pair)
                run_here(sweep, *options, "--workspace", tmp_path / "alone")
        finally:
            second.kill()
            dist.destroy_process_group()
    for name in changes:
        assert {each["workers"] for each in run_folder(workspace, name).state().attempts} == {2}
        assert_equal_up_to_rounding(run_folder(workspace, name), run_folder(tmp_path / "alone", name))
    pd.testing.assert_frame_equal(load_probes(workspace), load_probes(tmp_path / "alone"), rtol=1e-3, atol=1e-3)

"""Whole runs on a GPU, in this process. They need neither Ray nor MLflow."""

import math

import pytest
import torch
import yaml

import langdit
from langdit import bench
from langdit.formulations.building import build
from langdit.sweep.planner import scale_spec
from langdit.training.distributed import DistributedContext
from langdit.training.step import TrainStep
from tests.support import (
    AUTOREGRESSIVE,
    FLM,
    MASKED,
    PLAID,
    RUNGS,
    UNIFORM,
    assert_equal_up_to_rounding,
    logged,
    run_folder,
    run_here,
    write_sweep,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_GPU = "--set", "resources.device=cuda"
EVERY = pytest.mark.parametrize(
    "change",
    [RUNGS["R7"] | {"eval.ode_rows": 2, "eval.ode_steps": 3}, PLAID, FLM, UNIFORM, MASKED, AUTOREGRESSIVE],
    ids=["langflow", "plaid", "flm", "uniform", "masked", "autoregressive"],
)


def final_evaluation(folder):
    evaluations = logged(folder)[1]
    return evaluations[max(evaluations)]


@EVERY
def test_a_resumed_run_is_the_whole_one_and_its_model_gives_its_samples(change, tmp_path, scorer, workspace):
    sweep = write_sweep(tmp_path, scorer, change | {"model.dropout": 0.1, "eval.steps": [4, 12]})
    run_here(sweep, *ON_GPU, "--set", "train.stop_at=4")
    run_here(sweep, *ON_GPU)
    run_here(sweep, *ON_GPU, "--workspace", tmp_path / "whole")
    folder = run_folder(workspace, "R1")
    attempts = folder.state().attempts
    assert [each["resumed_from"] for each in attempts] == [0, 4]
    assert {each["device_name"] for each in attempts} == {torch.cuda.get_device_name()}
    assert_equal_up_to_rounding(folder, run_folder(tmp_path / "whole", "R1"))
    (path,) = (workspace / "trials").iterdir()
    stored = [sample["token_ids"] for sample in final_evaluation(folder)[1]]
    assert langdit.load(path, device="cuda").sample(len(stored)).tolist() == stored


@EVERY
def test_a_compiled_bfloat16_run_learns_as_the_cpus_does(change, tmp_path, scorer, workspace):
    settings = {"train.steps": 60, "train.batch": 32, "eval.nelbo_rows": 64, "train.optimizer": "muon"}
    sweep = write_sweep(tmp_path, scorer, change | settings | {"train.precision": "bf16"})
    run_here(sweep, *ON_GPU, "--set", "resources.compile=true")
    run_here(sweep, "--workspace", tmp_path / "cpu")
    ours, theirs = (final_evaluation(run_folder(each, "R1"))[0] for each in (workspace, tmp_path / "cpu"))
    assert ours.keys() == theirs.keys()
    assert all(map(math.isfinite, ours.values()))
    assert ours["real_gen_ppl"] == pytest.approx(theirs["real_gen_ppl"], rel=1e-4)
    # Only the autoregressive model draws no noise, which differs between the two devices.
    assert ours["nelbo"] == pytest.approx(theirs["nelbo"], rel=0.01 if change is AUTOREGRESSIVE else 0.25)


@EVERY
def test_prompts_and_distances_on_a_gpu(change, tmp_path, scorer, workspace):
    asked = {"eval.prompt_tokens": 3, "eval.metrics": "mmd", "eval.samples": 16, "train.precision": "bf16"}
    sweep = write_sweep(tmp_path, scorer, change | asked)
    run_here(sweep, *ON_GPU)
    run_here(sweep, "--workspace", tmp_path / "cpu")
    ours, theirs = (final_evaluation(run_folder(each, "R1"))[0] for each in (workspace, tmp_path / "cpu"))
    assert math.isfinite(ours["mmd"])
    assert ours["real_mmd"] == pytest.approx(theirs["real_mmd"], abs=1e-3)
    (path,) = (workspace / "trials").iterdir()
    assert langdit.load(path, device="cuda").sample(2, prompt="ab")[:, :2].tolist() == [[97, 98]] * 2


def test_a_run_moves_between_a_gpu_and_a_cpu(tmp_path, scorer, workspace):
    sweep = write_sweep(tmp_path, scorer, AUTOREGRESSIVE | {"eval.steps": [4, 8, 12]})
    run_here(sweep, *ON_GPU, "--set", "train.stop_at=4")
    run_here(sweep, "--set", "train.stop_at=8")
    run_here(sweep, *ON_GPU)
    run_here(sweep, "--workspace", tmp_path / "cpu")
    assert_equal_up_to_rounding(run_folder(workspace, "R1"), run_folder(tmp_path / "cpu", "R1"))


def test_the_gpu_scale_fits_in_six_gigabytes_of_a_card():
    share = 6e9 / torch.cuda.get_device_properties(0).total_memory
    spec = scale_spec("gpu", [f"resources.gpu_share={share}", "resources.compile=false"])
    device = torch.device("cuda", 0)
    rows = bench.micro_batch(spec, device)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(share)
    try:
        tokens = torch.randint(spec.model.vocab_rows, (spec.train.batch, spec.data.length), device=device)
        train_step = TrainStep(build(spec, 0).to(device), 0, DistributedContext(device=device), rows)
        losses = [float(train_step.step(step, tokens)["train/loss"]) for step in (1, 2)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert rows >= 16
    assert all(map(math.isfinite, losses))


@EVERY
def test_probes_and_the_perfect_denoiser_on_a_gpu(change, tmp_path, workspace):
    table = tmp_path / "chain.csv"
    table.write_text("a,b,c\n8,1,1\n1,8,1\n2,1,7\n")
    settings = change | {"data.transitions": str(table), "train.steps": 30, "train.warmup": 5, "eval.steps": "100%"}
    settings |= {"train.precision": "bf16", "resources.compile": True, "resources.device": "cuda"}
    sweep = tmp_path / "chain.yaml"
    sweep.write_text(yaml.safe_dump({"scale": "markov", "seeds": [1], "ladder": {"R1": settings}}))
    probes = ["loss_by_noise", "attention"]
    if change not in (FLM, UNIFORM, MASKED, AUTOREGRESSIVE):
        probes += ["codebook_gradient", "confidence"]
    run_here(sweep, "--set", f"eval.probes={','.join(probes)}")
    (found,) = langdit.analysis.load(workspace).evaluations.itertuples()
    assert abs(found.perfect_excess_nelbo) < 4 * found.nelbo_se + 0.02
    assert found.perfect_transition_kl < found.shuffled_transition_kl / 10
    curves = langdit.analysis.load_probes(workspace)
    assert set(curves["probe"]) == set(probes)
    assert curves[curves["series"] != "rank_correlation"]["value"].map(math.isfinite).all()

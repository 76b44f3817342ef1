"""What a card's size and age lead to. Only the card's description of itself is a stand-in."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from langdit.evaluation.scorer import Scorer
from langdit.evaluation.scorer_files import scorer_bytes
from langdit.model.head.blocked import block_tokens
from langdit.orchestration.worker import attempt as worker
from langdit.sweep import costs
from langdit.sweep.planner import scale_spec
from langdit.training.memory import fitting_micro_batch, memory_warning, needed_bytes
from tests.support import assert_identical, langdit_here, run_folder, run_here, tiny_spec, write_sweep

GPU = torch.device("cuda", 0)
GIB = 2**30
GPT2_LARGE = 4 * 774_000_000


@pytest.fixture
def card(monkeypatch):
    def insert(gib, capability=(9, 0), start=lambda: None):
        described = SimpleNamespace(total_memory=gib * GIB)
        monkeypatch.setattr("torch.version.cuda", "13.0")
        monkeypatch.setattr("torch.cuda.init", start)
        monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
        monkeypatch.setattr("torch.cuda.get_device_name", lambda device: "Tesla T4")
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: capability)
        monkeypatch.setattr("torch.cuda.get_device_properties", lambda device: described)

    return insert


def sizes(scale):
    spec = scale_spec(scale, [])
    return costs.activation_bytes_per_row(spec), costs.parameters(spec)


@pytest.mark.parametrize(("gib", "share"), [(8, 1), (80, 0.1)])
def test_a_small_card_or_share_trains_the_gpu_scale_in_real_batches(card, gib, share):
    card(gib)
    row_bytes, parameters = sizes("gpu")
    rows = fitting_micro_batch(GPU, share, row_bytes, parameters)
    assert rows >= 32
    assert needed_bytes(GPU, share, rows * row_bytes, parameters) < 8 * GIB
    assert 10 * 50_257 * block_tokens(GPU, share, 50_257) < 2 * GIB
    assert memory_warning(GPU, share, row_bytes, parameters, GPT2_LARGE) is None


@pytest.mark.parametrize(
    ("gib", "share", "scale", "words"),
    [
        (8, 1, "paper", ["the micro-batch is 1", "a larger GPU"]),
        (80, 0.1, "paper", ["the micro-batch is 1", "resources.gpu_share"]),
        (80, 0.05, "gpu", ["Scoring needs", "eval.scorer"]),
    ],
)
def test_too_little_memory_is_said(card, gib, share, scale, words):
    card(gib)
    warning = memory_warning(GPU, share, *sizes(scale), GPT2_LARGE)
    for word in words:
        assert word in warning


def test_the_scorers_size_is_that_of_its_loaded_weights(scorer):
    loaded = AutoModelForCausalLM.from_pretrained(scorer, dtype=torch.float32)
    assert scorer_bytes(scorer) == sum(each.nbytes for each in loaded.parameters())


def test_running_out_while_scoring_names_the_scorer_and_loses_nothing(tmp_path, scorer, workspace, monkeypatch):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError

    sweep = write_sweep(tmp_path, scorer)
    with monkeypatch.context() as patches:
        patches.setattr(Scorer, "read", exhausted)
        said = "".join(run_here(sweep, expect=1))
    assert "eval.scorer" in said
    assert "micro_batch" not in said
    monkeypatch.setattr("langdit.training.step.TrainStep.step", None)
    monkeypatch.setattr("langdit.evaluation.model_evaluator.ModelEvaluator.samples", None)
    run_here(sweep)


def old_driver():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")


@pytest.mark.parametrize(
    ("options", "compiler", "words"),
    [
        ({"start": old_driver}, "gcc", ["driver on your system is too old", "CUDA 13.0"]),
        ({"capability": (7, 5)}, "gcc", ["Tesla T4", "train.precision=fp32"]),
        ({}, "no-such-gcc", ["needs no-such-gcc", "resources.compile=false"]),
    ],
)
def test_an_unfit_machine_is_refused_before_any_data_is_read(
    card, options, compiler, words, tmp_path, scorer, workspace, monkeypatch
):
    card(80, **options)
    monkeypatch.setenv("CC", compiler)
    settings = {"resources.device": "cuda", "resources.compile": True, "train.precision": "bf16"}
    code, _, errors = langdit_here("sweep", "run", write_sweep(tmp_path, scorer, settings))
    assert code == 2
    assert not workspace.exists()
    for word in words:
        assert word in " ".join(errors.split())


def test_a_part_of_a_sweep_trains_with_the_micro_batch_of_the_whole(tmp_path, scorer, monkeypatch):
    ladder = {"R1": {}, "wide": {"model.width": 64}}
    sweep = write_sweep(tmp_path, scorer, {"model.dropout": 0.1}, ladder=ladder)
    widest = costs.activation_bytes_per_row(tiny_spec(ladder["wide"]))
    monkeypatch.setattr(worker, "fitting_micro_batch", lambda _, __, row_bytes, ___: 2 * widest // row_bytes)
    run_here(sweep, "--workspace", tmp_path / "whole")
    run_here(sweep, "--workspace", tmp_path / "part", "--only", "R1")
    assert_identical(run_folder(tmp_path / "part", "R1"), run_folder(tmp_path / "whole", "R1"))


@pytest.mark.parametrize(("later_room", "expected"), [(2, 2), (8, 4)])
def test_a_resumed_run_keeps_its_micro_batch_unless_the_card_is_smaller(
    later_room, expected, tmp_path, scorer, workspace, monkeypatch
):
    sweep = write_sweep(tmp_path, scorer, {"eval.steps": [4, 12]})
    monkeypatch.setattr(worker, "fitting_micro_batch", lambda *_: 4)
    run_here(sweep, "--set", "train.stop_at=4")
    monkeypatch.setattr(worker, "fitting_micro_batch", lambda *_: later_room)
    run_here(sweep)
    assert [each["micro_batch"] for each in run_folder(workspace, "R1").state().attempts] == [4, expected]

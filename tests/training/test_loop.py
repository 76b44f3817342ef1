"""Resuming, pruning, damage and lineage, through the real command with the loop in this process."""

import errno
import json
import shutil
import threading
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from langdit.data.tokens import Corpus
from langdit.training.checkpoint import Checkpoint
from langdit.training.memory import is_out_of_memory
from langdit.training.step import TrainStep
from langdit.workspace.run_folders.folder import RunFolder
from tests.support import (
    AUTOREGRESSIVE,
    FLM,
    MASKED,
    PLAID,
    RUNGS,
    UNIFORM,
    assert_identical,
    final_state,
    langdit_here,
    logged,
    run_folder,
    run_here,
    write_sweep,
)

EVERY = pytest.mark.parametrize(
    "change",
    [
        RUNGS["R7"],
        PLAID,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (FLM, UNIFORM)),
        MASKED,
        AUTOREGRESSIVE,
        RUNGS["R7"] | {"train.optimizer": "muon"},
    ],
    ids=["langflow", "plaid", "flm", "uniform", "masked", "autoregressive", "muon"],
)


@pytest.fixture
def undisturbed(tmp_path):
    def run(sweep, label="R1-seed1"):
        run_here(sweep, "--workspace", tmp_path / "undisturbed")
        return run_folder(tmp_path / "undisturbed", label)

    return run


def failing_at(monkeypatch, step, error, times=1):
    """Makes a training step raise, and gives the list of all steps that were tried."""
    original = TrainStep.step
    tried = []

    def step_or_fail(self, number, tokens):
        tried.append(number)
        if number == step and tried.count(step) <= times:
            raise error
        return original(self, number, tokens)

    monkeypatch.setattr(TrainStep, "step", step_or_fail)
    return tried


@EVERY
def test_stopping_and_crashing_change_no_bit(change, tmp_path, scorer, workspace, undisturbed, monkeypatch):
    sweep = write_sweep(
        tmp_path, scorer, change | {"model.dropout": 0.1, "eval.steps": [6, 12], "resources.micro_batch": 3}
    )
    expected = undisturbed(sweep)
    tried = failing_at(monkeypatch, 11, RuntimeError("lost"))
    run_here(sweep, "--set", "train.stop_at=5")
    assert run_folder(workspace, "R1-seed1").eval_keys() == set()
    assert "tried again (1 of 2): RuntimeError: lost" in run_here(sweep)[1]
    assert tried == [*range(1, 12), *range(9, 13)]
    assert_identical(run_folder(workspace, "R1-seed1"), expected)
    assert "Nothing to train: 1 run(s) done" in run_here(sweep)[1]
    assert len(tried) == 15


def test_evaluating_does_not_change_training(tmp_path, scorer, workspace, undisturbed):
    sweep = write_sweep(tmp_path, scorer, {"model.dropout": 0.1})
    run_here(sweep, "--set", "eval.steps=1,2,7,12")
    often = run_folder(workspace, "R1-seed1")
    once = undisturbed(sweep)
    assert_close(final_state(often), final_state(once), rtol=0, atol=0)
    assert logged(often)[0] == logged(once)[0]
    names = {
        "train/loss",
        "train/grad_norm",
        "train/lr",
        "train/flops",
        "train/tokens_per_s",
        "schedule/mu",
        "gate/feedback",
        "gate/shortcut",
    }
    assert names <= often.journal.read()[-1]["values"].keys()


def test_all_rungs_get_the_same_batches(tmp_path, scorer, workspace, monkeypatch):
    original = TrainStep.step
    seen = {}

    def watched_step(self, step, tokens):
        seen.setdefault((self.seed, step), []).append(tokens)
        return original(self, step, tokens)

    monkeypatch.setattr(TrainStep, "step", watched_step)
    run_here(write_sweep(tmp_path, scorer, {"train.stop_at": 2}, ladder=RUNGS, seeds=[1, 2]))
    assert [len(batches) for batches in seen.values()] == [7] * 4
    assert all(torch.equal(batch, batches[0]) for batches in seen.values() for batch in batches)
    assert len({str(batches[0].tolist()) for batches in seen.values()}) == 4


def test_pruning_spares_milestones_and_a_pruned_step_lists_them(tmp_path, scorer, workspace):
    sweep = write_sweep(tmp_path, scorer, {"resources.checkpoint_every": 1})
    run_here(sweep, "--set", "eval.steps=2", "--set", "resources.keep=3", "--set", "train.stop_at=5")
    run_here(sweep)
    assert run_folder(workspace, "R1-seed1").checkpoint_steps() == [2, 3, 5, 11, 12]
    assert "Kept steps: 2, 3, 5, 11, 12" in run_here(sweep, "--set", "eval.steps=7", expect=2)[1]
    code, _, errors = langdit_here("sample", "R1-seed1", "--step", "7")
    assert code == 2
    assert "Kept steps: 2, 3, 5, 11, 12" in errors


@pytest.mark.parametrize("damage", ["truncated", "flipped", "missing", "manifest"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, tmp_path, scorer, workspace, undisturbed):
    sweep = write_sweep(tmp_path, scorer, {"eval.steps": [8, 12]})
    run_here(sweep, "--set", "train.stop_at=8")
    folder = run_folder(workspace, "R1-seed1")
    name = "manifest.json" if damage == "manifest" else "optimizer.safetensors"
    file = workspace / folder.checkpoint_path(8) / name
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]) if damage == "flipped" else content[:50])
    if damage == "missing":
        file.unlink()
    assert "Going back to step 4" in run_here(sweep)[1]
    assert_identical(folder, undisturbed(sweep))


def test_a_diverged_run_is_not_retried_and_the_others_go_on(tmp_path, scorer, workspace):
    sweep = write_sweep(tmp_path, scorer, ladder={"wild": {"train.lr": 1e30}, "calm": {"train.lr": 1e-3}})
    for _ in range(2):
        output, errors = run_here(sweep, expect=1)
        assert "wild seed 1 diverged" in errors
        assert "diverged" in output.partition("missing or unfinished")[2]
    assert len(run_folder(workspace, "wild-seed1").state().attempts) == 1
    runs = json.loads(langdit_here("sweep", "plan", sweep, "--json")[1])["runs"]
    assert [run["status"] for run in runs] == ["diverged", "done"]


@pytest.mark.parametrize(
    ("error", "cause", "attempts"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), "resources.micro_batch", 1),
        (OSError(errno.ENOSPC, "No space left on device"), "the disk is full", 1),
        (ValueError("a bug"), "ValueError: a bug", 1),
        (RuntimeError("a lasting fault"), "RuntimeError: a lasting fault", 2),
        (ConnectionError("no answer"), "no answer", 3),
    ],
)
def test_a_failure_shows_its_cause_and_log_and_the_same_command_finishes_the_run(
    error, cause, attempts, tmp_path, scorer, workspace, monkeypatch
):
    sweep = write_sweep(tmp_path, scorer)
    tried = failing_at(monkeypatch, 2, error, times=attempts)
    errors = run_here(sweep, expect=1)[1]
    log = run_folder(workspace, "R1-seed1").log_url
    assert tried.count(2) == attempts
    for shown in (errors, langdit_here("sweep", "status", sweep)[1]):
        assert cause in shown
        assert log in shown
    assert "step_or_fail" in (workspace / log).read_text()
    run_here(sweep)


def test_a_real_allocation_failure_is_recognised():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(failure.value)


def continued(tmp_path, scorer, change):
    child = {"from": "base", "set": {"train.continue_from": {"variant": "base", "step": 5}, **change}}
    return write_sweep(tmp_path, scorer, ladder={}, variants={"child": child, "base": {}})


def test_a_continued_run_takes_weights_optimiser_average_and_step(tmp_path, scorer, workspace):
    run_here(continued(tmp_path, scorer, {}))
    base, child = run_folder(workspace, "base-seed1"), run_folder(workspace, "child-seed1")
    assert_close(final_state(child), final_state(base), rtol=0, atol=0)
    assert logged(child)[0] == {step: values for step, values in logged(base)[0].items() if step > 5}
    assert child.label.parent == base.label.run_id
    assert 5 in base.checkpoint_steps()


def test_a_parents_damaged_checkpoint_is_redone_before_its_child_starts(tmp_path, scorer, workspace, undisturbed):
    child = {"set": {"train.continue_from": {"variant": "base", "step": 5}}}
    sweep = write_sweep(tmp_path, scorer, ladder={}, variants={"base": {"set": {"train.stop_at": 5}}, "child": child})
    run_here(sweep, "--only", "base")
    (workspace / run_folder(workspace, "base-seed1").checkpoint_path(5) / "model.safetensors").write_bytes(b"")
    assert "Going back to step 4" in run_here(sweep)[1]
    assert_identical(run_folder(workspace, "child-seed1"), undisturbed(sweep, "child-seed1"))


def test_retrain_sets_a_run_and_its_descendants_aside(tmp_path, scorer, workspace, monkeypatch):
    sweep = continued(tmp_path, scorer, {"train.decay": "cosine"})
    run_here(sweep)
    tried = failing_at(monkeypatch, None, None)
    run_here(sweep, "--retrain", "base", "--only", "base")
    assert sorted(path.name[:-9] for path in workspace.glob("set-aside/*/*")) == ["base-seed1", "child-seed1"]
    assert len(list(workspace.glob("set-aside/*/*/checkpoints/step-000000012/manifest.json"))) == 2
    run_here(sweep)
    assert tried == [*range(1, 13), *range(6, 13)]


@pytest.mark.parametrize(("interrupted", "repeats_the_flag"), [("prepare_data", True), ("RunMonitor.follow", False)])
def test_an_interrupted_retrain_says_how_to_really_continue(interrupted, repeats_the_flag, tmp_path, scorer, workspace):
    sweep = write_sweep(tmp_path, scorer, {"train.stop_at": 1})
    run_here(sweep)
    with patch(f"langdit.orchestration.session.{interrupted}", side_effect=KeyboardInterrupt):
        assert ("--retrain R1" in run_here(sweep, "--retrain", "R1", expect=130)[1]) == repeats_the_flag


def test_a_renamed_folder_and_a_moved_corpus_are_the_same_run(tmp_path, scorer, workspace):
    run_here(write_sweep(tmp_path / "here", scorer))
    (workspace / run_folder(workspace, "R1-seed1").path).rename(workspace / "trials" / "my favourite")
    shutil.move(tmp_path / "here", tmp_path / "there")
    sweep = tmp_path / "there" / "tiny.yaml"
    assert "Nothing to train: 1 run(s) done" in run_here(sweep)[1]
    (tmp_path / "there" / "corpus.txt").unlink()
    assert langdit_here("export", sweep, "--out", tmp_path / "export")[1].splitlines()[2].endswith(" 1 rows")


def test_other_tokens_under_the_same_name_are_refused(tmp_path, scorer, workspace, monkeypatch):
    sweep = write_sweep(tmp_path, scorer)
    run_here(sweep, "--set", "train.stop_at=4")
    original = Corpus.__init__

    def with_other_checksum(self, *arguments):
        original(self, *arguments)
        self.checksum = "other"

    monkeypatch.setattr(Corpus, "__init__", with_other_checksum)
    assert "token files differ" in run_here(sweep, expect=1)[1]
    Checkpoint.of(run_folder(workspace, "R1-seed1"), 4).verify()


def test_steps_go_on_while_the_progress_is_being_written(tmp_path, scorer, workspace, monkeypatch):
    sweep = write_sweep(tmp_path, scorer, {"resources.checkpoint_every": 12, "resources.retries": 0})
    write_progress = RunFolder.write_progress
    take_step = TrainStep.step
    reached_last_step = threading.Event()
    waits = []

    def slow_write(self, step, phase):
        if 0 < step < 12:
            waits.append(reached_last_step.wait(30))
        write_progress(self, step, phase)

    def noted_step(self, number, tokens):
        if number == 12:
            reached_last_step.set()
        return take_step(self, number, tokens)

    monkeypatch.setattr(RunFolder, "write_progress", slow_write)
    monkeypatch.setattr(TrainStep, "step", noted_step)
    run_here(sweep)
    assert waits == [True]
    assert [entry["step"] for entry in run_folder(workspace, "R1").journal.read()] == list(range(1, 13))

"""`--debug`, `langdit.run`, and a plugin's prints, breakpoints and mistakes in a normal run."""

import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import langdit
from tests.support import assert_identical, command, langdit_process, run_folder, run_here, write_sweep

PLUGIN = """
import os, signal, torch
from langdit import plugins

@plugins.norm("mine")
class Mine(torch.nn.Identity):
    calls = 0

    def forward(self, x):
        Mine.calls += x.requires_grad
        if Mine.calls == 20 and x.requires_grad:
            print("the shape is", x.shape[-1])
            {then}
        return x
"""


def sweep_with(folder, scorer, then, **keys):
    path = write_sweep(folder, scorer, {"model.norm": "mine"}, plugins=["mine.py"], **keys)
    (folder / "mine.py").write_text(PLUGIN.format(then=then))
    return path


@pytest.mark.slow
def test_a_breakpoint_fails_a_normal_run_and_opens_under_debug(tmp_path, scorer, workspace, monkeypatch):
    path = sweep_with(tmp_path, scorer, "breakpoint() if 'STOP' in os.environ else None")
    one_core = {min(os.sched_getaffinity(0))}
    options = ["--seeds", "1,2", "--workspace", tmp_path / "normal"]
    errors = langdit_process(
        "sweep", "run", path, *options, preexec_fn=lambda: os.sched_setaffinity(0, one_core)
    ).stderr
    first, second = (run_folder(tmp_path / "normal", f"R1-seed{seed}") for seed in (1, 2))
    assert second.state().attempts[0]["time"] > first.progress()["time"]
    assert "the shape is" not in errors
    assert "the shape is" in Path(first.log_url).read_text()
    monkeypatch.setenv("STOP", "1")
    errors = langdit_process("sweep", "run", path, expect=1).stderr
    assert "mine.py:13" in errors
    assert "--debug" in errors
    assert "tried again" not in errors
    apart = ["--workspace", tmp_path / "debug"]
    output = langdit_process("sweep", "run", path, "--debug", *apart, input="p x.ndim * 1001\nc\n").stdout
    assert "the shape is" in output
    assert "(Pdb) 3003" in output
    assert_identical(run_folder(tmp_path / "debug", "R1"), first)
    assert not (tmp_path / "debug" / "logs").exists()
    left = subprocess.run(command("sweep", "run", path, "--debug"), input=b"q\n", capture_output=True, check=False)
    assert left.returncode == 130


@pytest.mark.slow
def test_debug_shows_the_traceback_and_stops_at_a_checkpoint(tmp_path, scorer, workspace):
    errors = run_here(sweep_with(tmp_path / "a", scorer, "raise OSError('no luck')"), "--debug", expect=1)[1]
    assert "raise OSError('no luck')" in errors
    assert "tried again" not in errors
    path = sweep_with(tmp_path / "b", scorer, f"os.kill(os.getpid(), {int(signal.SIGINT)})")
    run_here(path, "--debug", "--workspace", tmp_path / "stopped", expect=130)
    (step,) = run_folder(tmp_path / "stopped", "R1").checkpoint_steps()[-1:]
    assert 0 < step < 8


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        ("NameError('x')", 1),
        ("RuntimeError('bad shape')", 2),
        ("RuntimeError('my cuda kernel timed out: out of memory, no NCCL connection')", 2),
        ("FileNotFoundError('table')", 2),
        ("__import__('torch').distributed.DistBackendError('lost')", 3),
        ("ConnectionResetError()", 3),
    ],
)
def test_only_what_may_pass_is_tried_to_the_end(error, attempts, tmp_path, scorer, workspace):
    path = sweep_with(tmp_path, scorer, f"Mine.calls = 0; raise {error}")
    run_here(path, "--set", "resources.checkpoint_every=100", expect=1)
    assert len(run_folder(workspace, "R1").state().attempts) == attempts


def test_python_gives_what_the_command_does(tmp_path, scorer, workspace, monkeypatch):
    ladder = {"R1": {}, "<b>R2</b>": {"model": {"norm": "rms"}}}
    printed = run_here(write_sweep(tmp_path, scorer, {"eval.nfe": [4, 2]}, ladder=ladder, seeds=[1, 2]))[0]
    monkeypatch.chdir(tmp_path)
    options = {"scale": Path("mini.yaml"), "seeds": range(1, 3), "set": {"eval.nfe": np.array([4, 2])}, "debug": True}
    result = langdit.run({"ladder": ladder}, name="typed", **options)
    assert result.study == "typed"
    assert result.failures == []
    assert result.findings[0] in printed
    assert result.table["Comparison"].tolist() == ["<b>R2</b> vs R1"]
    assert len(result.tables.runs) == 4
    assert set(result.contrasts["nfe"]) == {4, 2}
    assert "<b>R2" not in result._repr_html_()
    assert "&lt;b&gt;R2" in result._repr_html_()
    monkeypatch.chdir(workspace)
    assert langdit.run("typed").findings == result.findings
    with pytest.raises(langdit.InputError, match=r"unknown setting 'model\.nrom'"):
        langdit.run({"ladder": {"R1": {"model.nrom": "rms"}}})


PATCHING = """
import torch
from langdit import plugins

gelu = torch.nn.functional.gelu
torch.nn.functional.gelu = lambda *arguments, **options: 2 * gelu(*arguments, **options)

@plugins.norm("idle")
class Idle(torch.nn.Identity):
    pass
"""


@pytest.mark.slow
def test_debug_keeps_a_plugins_patch_from_the_baseline(tmp_path, scorer, workspace, monkeypatch):
    monkeypatch.setattr("torch.nn.functional.gelu", torch.nn.functional.gelu)  # So that it is put back.
    clean = ["--workspace", tmp_path / "clean"]
    run_here(write_sweep(tmp_path, scorer), *clean)
    (tmp_path / "patch.py").write_text(PATCHING)
    path = write_sweep(tmp_path, scorer, ladder={"R1": {}, "R2": {"model.norm": "idle"}}, plugins=["patch.py"])
    run_here(path, "--debug")
    assert_identical(run_folder(workspace, "R1"), run_folder(tmp_path / "clean", "R1"))
    run_here(path, "--only", "R1", "--workspace", tmp_path / "patched")
    with pytest.raises(AssertionError):
        assert_identical(run_folder(tmp_path / "patched", "R1"), run_folder(tmp_path / "clean", "R1"))

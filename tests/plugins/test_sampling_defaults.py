"""A loaded model samples as its run was evaluated, unless it is told otherwise."""

import json

import pytest

import langdit
from langdit.registry.plugin_code import deactivate_all
from tests.plugins.support import HEADER, stored_token_ids
from tests.support import langdit_here, run_folder, run_here, write_sweep

SAMPLER = """
from pathlib import Path

class Options(plugins.Settings):
    token: int = 0

@plugins.sampler("mine", Options)
def mine(model, draws, vocabulary, sampling, options):
    return torch.full((len(draws.rows), 8), options.token + int(Path(__file__).with_name("more.txt").read_text()))
"""


def test_the_defaults_are_the_runs_own(tmp_path, scorer, workspace):
    asked = {"eval.self_cond": "weighted", "eval.temperature": [0.5, 1], "eval.seed": 7, "eval.sampler": "ddpm"}
    settings = {"self_cond.gate": "fixed", "self_cond.value": 0.01, "train.lr": 0.05, "eval.nfe": 8}
    run_here(write_sweep(tmp_path, scorer, asked | settings))
    folder = run_folder(workspace, "R1")
    recorded = langdit.analysis.load(workspace).samples.query("temperature == 0.5")["token_ids"].map(list).tolist()
    model = langdit.load(workspace / folder.path)
    assert model.sample(6).tolist() == recorded
    for other in ({"self_cond": "plain"}, {"temperature": 1}, {"seed": 0}, {"sampler": "own"}):
        assert model.sample(6, **other).tolist() != recorded
    assert langdit_here("sample", "R1-seed1", "-n", 6, "--out", tmp_path / "out.jsonl")[0] == 0
    assert [json.loads(line)["token_ids"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == recorded


def test_a_plugins_sampler_is_asked_for_and_gets_the_runs_options(tmp_path, scorer, workspace):
    (tmp_path / "mine.py").write_text(HEADER + SAMPLER)
    (tmp_path / "more.txt").write_text("2")
    settings = {"eval.sampler": "mine", "eval.sampler_options.mine.token": 65}
    run_here(write_sweep(tmp_path, scorer, settings, plugins=[{"path": "mine.py", "files": "more.txt"}]))
    folder = run_folder(workspace, "R1")
    assert stored_token_ids(folder) == [[67] * 8] * 6
    deactivate_all()
    with pytest.raises(langdit.InputError, match="'mine', comes from a plugin"):
        langdit.load(workspace / folder.path).sample(1)
    assert langdit.load(workspace / folder.path, plugins=[tmp_path / "mine.py"]).sample(1).tolist() == [[67] * 8]

"""Plugins and runs from the first release. What is stored keeps working, whatever a sweep file may ask for now."""

import json
import shutil

import pytest

import langdit
from langdit.sweep.planner import plan_sweeps
from tests.support import FIXTURES, run_folder, run_here


def copy_of(fixture, tmp_path):
    for name in ("format-1", fixture):
        shutil.copytree(FIXTURES / name, tmp_path / name)
    return tmp_path / fixture


@pytest.mark.parametrize(
    ("fixture", "variant"),
    [("format-1-plugin", "swapped"), ("format-1-plugin", "masked"), ("format-1-plaid-subclass", "mine")],
)
def test_a_stored_checkpoint_loads_and_gives_its_stored_samples(fixture, variant):
    (folder,) = (FIXTURES / fixture).glob(f"workspace/trials/{variant}-*")
    (samples,) = folder.glob("samples/*.json")
    recorded = [sample["token_ids"] for sample in json.loads(samples.read_text())["samples"]]
    model = langdit.load(folder / "checkpoints" / "step-000000003", plugins=[FIXTURES / fixture / "parts.py"])
    assert model.sample(4).tolist() == recorded


def test_stored_runs_of_a_plugin_continue_as_they_would_have(tmp_path, workspace):
    stored = copy_of("format-1-plugin", tmp_path)
    shutil.move(stored / "workspace", workspace)
    run_here(stored / "stored.yaml", "--set", "train.stop_at=6")
    for label, expected in json.loads((stored / "continued.json").read_text()).items():
        folder = run_folder(workspace, label)
        assert folder.state().attempts[-1]["resumed_from"] == 3
        assert [row["values"]["train/loss"] for row in folder.journal.read()] == pytest.approx(expected, rel=1e-4)


def test_a_name_that_is_built_in_now_stays_the_plugins_in_its_own_sweep():
    stored, shipped = plan_sweeps([str(FIXTURES / "format-1-plugin" / "stored.yaml"), "baselines"])
    assert stored.variants["masked"].spec().traits.gaussian
    assert "plugins" in stored.variants["masked"].identity
    assert not shipped.variants["masked"].spec().traits.gaussian
    assert "plugins" not in shipped.variants["masked"].identity


def test_a_sweep_that_breaks_plaids_rules_is_refused_even_beside_its_stored_run(tmp_path, workspace):
    stored = copy_of("format-1-plaid-subclass", tmp_path)
    shutil.move(stored / "workspace", workspace)
    _, errors = run_here(stored / "stored.yaml", expect=2)
    assert "shortcut.detach does not apply" in errors

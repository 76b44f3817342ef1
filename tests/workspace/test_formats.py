"""What a release stored must open in every later one. The fixtures are never remade."""

import json
import shutil

import pytest

import langdit
from langdit.workspace.run_folders.journal import Journal
from langdit.workspace.stores.base import LocalStore
from langdit.workspace.workspace import Workspace
from tests.support import FIXTURES, langdit_here, run_folder, run_here


@pytest.fixture
def stored(tmp_path, workspace):
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "stored")
    shutil.move(folder / "workspace", workspace)
    Workspace(workspace)  # Opening it migrates it.
    return folder


def test_stored_checkpoints_give_their_samples(stored, workspace):
    for label in ("R2-seed1", "plaid-seed1"):
        folder = run_folder(workspace, label)
        recorded = [sample["token_ids"] for sample in folder.samples(*folder.eval_keys())]
        assert langdit.load(workspace / folder.path).sample(len(recorded)).tolist() == recorded


def test_stored_runs_are_found_and_continue_as_they_did(stored, workspace):
    assert "Nothing to train" in run_here(stored / "stored.yaml")[1]
    assert "Preparing" not in run_here(stored / "stored.yaml", "--seeds", "1", "--set", "train.stop_at=6")[1]
    for label, expected in json.loads((stored / "continued.json").read_text()).items():
        folder = run_folder(workspace, label)
        assert folder.state().attempts[-1]["resumed_from"] == 3
        assert [row["values"]["train/loss"] for row in folder.journal.read()] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "pattern",
    [
        "workspace.json",
        "studies/*",
        "trials/R1*/run.json",
        "trials/R1*/state.json",
        "trials/R1*/journal/*",
        "trials/R1*/evaluations/*",
        "trials/R1*/stages/*-samples-*",
    ],
)
def test_a_newer_format_is_refused(pattern, stored, workspace, tmp_path):
    file = next(workspace.glob(pattern))
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    code, _, errors = langdit_here("export", stored / "stored.yaml", "--out", tmp_path / "export")
    assert code == 2
    assert file.name in errors
    assert "Upgrade langdit" in errors


@pytest.mark.parametrize("pattern", ["data/*/manifest.json", "trials/R1-seed1*/checkpoints/*/manifest.json"])
def test_newer_tokens_and_checkpoints_are_refused_and_left_alone(pattern, stored, workspace):
    file = next(workspace.glob(pattern))
    file.write_text(newer := json.dumps(json.loads(file.read_text()) | {"format": 99}))
    assert "Upgrade langdit" in run_here(stored / "stored.yaml", "--set", "train.stop_at=6", expect=2)[1]
    assert file.read_text() == newer


def test_a_newer_export_is_refused(stored):
    from pyarrow import parquet

    file = stored / "export" / "runs.parquet"
    parquet.write_table(parquet.read_table(file).replace_schema_metadata({"langdit_format": "99"}), file)
    with pytest.raises(langdit.InputError, match="Upgrade langdit"):
        langdit.analysis.load(stored / "export")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    store = LocalStore(tmp_path)
    store.write("file", b"old")
    with pytest.raises(KeyboardInterrupt), store.writing("file") as partial:
        partial.write_bytes(b"half")
        raise KeyboardInterrupt
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_a_journal_rewinds_across_segments(tmp_path):
    journal = Journal(LocalStore(tmp_path), "journal")
    for step in range(1, 451):
        journal.append(step, 1, {"x": step})
    journal.flush()
    resumed = Journal(LocalStore(tmp_path), "journal")
    resumed.rewind(250)
    resumed.append(251, 2, {"x": 0})
    resumed.flush()
    assert [(row["step"], row["attempt"]) for row in resumed.read()] == [
        *((step, 1) for step in range(1, 251)),
        (251, 2),
    ]


def test_samples_of_format_3_are_added_to(tmp_path, workspace):
    for name in ("format-1", "format-3"):
        shutil.copytree(FIXTURES / name, tmp_path / name)
    shutil.move(tmp_path / "format-3" / "workspace", workspace)
    sweep = tmp_path / "format-3" / "stored.yaml"
    assert "Nothing to train: 1 run(s) done" in run_here(sweep, "--set", "eval.probes=[]")[1]
    run_here(sweep, "--set", "eval.samples=9")
    samples = langdit.analysis.load(workspace).samples.query("step == 3")
    assert samples.groupby("sample_id")["text"].nunique().tolist() == [1] * 9

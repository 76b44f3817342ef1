"""What a release stored must open in every later one. The fixtures are never remade."""

import json
import shutil

import pandas as pd
import pytest

import langdit
from langdit.workspace.runs.journal import Journal
from langdit.workspace.stores.base import LocalStore
from tests.support import FIXTURES, langdit_here, run_folder, run_here


@pytest.fixture
def stored(tmp_path, workspace):
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "stored")
    shutil.move(folder / "workspace", workspace)
    return folder


def test_a_stored_workspace_reads_as_its_export(stored, workspace):
    ours, exported = langdit.analysis.load(workspace), langdit.analysis.load(stored / "export")
    for name in exported.keys():  # noqa: SIM118
        assert len(exported[name])
        pd.testing.assert_frame_equal(ours[name][exported[name].columns], exported[name])
    assert langdit_here("report", stored / "stored.yaml")[0] == 0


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
        "sweeps/*",
        "trials/R1*/run.json",
        "trials/R1*/state.json",
        "trials/R1*/journal/*",
        "trials/R1*/evaluations/*",
        "trials/R1*/samples/*",
    ],
)
def test_a_newer_format_is_refused(pattern, stored, workspace, tmp_path):
    file = next(workspace.glob(pattern))
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    code, _, errors = langdit_here("export", stored / "stored.yaml", "--out", tmp_path / "export")
    assert (code, file.name in errors, "Upgrade langdit" in errors) == (2, True, True)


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


def opened_as_exported(fixture, tmp_path, workspace):
    """A copy of the fixture, whose workspace must hold all that its release exported."""
    for name in ("format-1", fixture):
        shutil.copytree(FIXTURES / name, tmp_path / name)
    stored = tmp_path / fixture
    shutil.move(stored / "workspace", workspace)
    ours, exported = langdit.analysis.load(workspace), langdit.analysis.load(stored / "export")
    for name in exported.keys():  # noqa: SIM118
        pd.testing.assert_frame_equal(ours[name][exported[name].columns], exported[name])
    return stored


def test_a_workspace_of_format_2_opens_whole_and_continues(tmp_path, workspace):
    stored = opened_as_exported("format-2", tmp_path, workspace)
    for label in ("masked", "autoregressive"):
        folder = run_folder(workspace, label)
        recorded = [sample["token_ids"] for sample in folder.samples(min(folder.eval_keys()))]
        assert langdit.load(workspace / folder.path, trust_stored_plugins=True).sample(4).tolist() == recorded
    assert "Nothing to train" in run_here(stored / "stored.yaml")[1]
    run_here(stored / "stored.yaml", "--set", "train.stop_at=6")
    for label, expected in json.loads((stored / "continued.json").read_text()).items():
        folder = run_folder(workspace, label)
        assert folder.state().attempts[-1]["resumed_from"] == 3
        assert [row["values"]["train/loss"] for row in folder.journal.read()] == pytest.approx(expected, rel=1e-3)


def test_a_workspace_of_format_3_opens_whole_and_is_done(tmp_path, workspace):
    stored = opened_as_exported("format-3", tmp_path, workspace)
    assert "Nothing to train: 1 run(s) done" in run_here(stored / "stored.yaml")[1]
    run_here(stored / "stored.yaml", "--set", "eval.samples=9")
    samples = langdit.analysis.load(workspace).samples.query("step == 3")
    assert samples.groupby("sample_id")["text"].nunique().tolist() == [1] * 9

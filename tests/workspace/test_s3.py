import pytest

import langdit
from langdit.errors import InputError
from langdit.workspace.s3 import Lease, S3Store
from langdit.workspace.store import encode_json
from langdit.workspace.workspace import Workspace
from tests.support import assert_identical, langdit_here, run_folder, run_here, write_sweep


def test_a_sweep_on_s3_equals_one_on_a_disk(tmp_path, scorer, workspace, aws):
    sweep, remote = write_sweep(tmp_path, scorer, {"resources.checkpoint_every": 2}), f"s3://{aws}/my runs"
    run_here(sweep)
    run_here(sweep, "--workspace", remote, "--set", "train.stop_at=5")
    run_here(sweep, "--workspace", remote)
    local = run_folder(workspace, "R1-seed1")
    folder = Workspace(remote).find_run(local.about()["run_id"])
    assert_identical(folder, local)
    assert folder.checkpoint_steps() == [5, 10, 12]
    assert len(langdit.analysis.load(remote).samples) == 6
    assert langdit_here("sample", "R1-seed1", "--workspace", remote)[1] == langdit_here("sample", "R1-seed1")[1]
    run_here(sweep, "--workspace", remote, "--retrain", "R1")
    assert folder.checkpoint_steps() == [10, 12]
    assert sum(name.endswith("manifest.json") for name in folder.store.files("set-aside")) == 3


def test_a_live_lease_refuses_a_second_sweep(tmp_path, scorer, aws):
    workspace = Workspace(f"s3://{aws}/runs")
    workspace.create()
    with Lease(workspace.store, print, seconds=30):
        assert (
            "one at a time" in run_here(write_sweep(tmp_path, scorer), "--workspace", workspace.location, expect=2)[1]
        )
    assert workspace.store.children("trials") == []


def test_a_dead_lease_expires_and_its_owner_finds_out(aws):
    store, notes = S3Store(f"s3://{aws}"), []
    store.write("lease.json", encode_json({"seconds": 4}))
    with Lease(store, notes.append, seconds=4) as lease:
        assert "its lease ends in" in notes[0]
        store.write("lease.json", taken := encode_json({"seconds": 60}))
        assert lease.lost.wait(60)
    assert store.read("lease.json") == taken


def test_of_two_first_writers_one_wins(aws):
    store = S3Store(f"s3://{aws}")
    store.create("choice", b"first")
    store.create("choice", b"second")
    assert store.read("choice") == b"first"


def test_a_bucket_that_is_not_there(aws):
    with pytest.raises(InputError, match="NoSuchBucket"):
        Workspace("s3://absent/runs")

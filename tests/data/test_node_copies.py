"""Token files and scorers on a worker's node: read in place, or copied from S3 piece by piece."""

import hashlib
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock

from langdit.data.assets import publish_scorer
from langdit.data.node_copies import node_disk, readable
from langdit.errors import InputError
from langdit.orchestration.messages import Job
from langdit.orchestration.worker.local_files import local_files
from langdit.training.heartbeat import Heartbeat
from langdit.workspace.stores import base
from langdit.workspace.stores.documents import DamagedFileError
from langdit.workspace.stores.s3 import S3Store
from langdit.workspace.workspace import Workspace
from tests.support import run_here, write_sweep

FILES = {"train.bin": np.random.default_rng(0).bytes(20_500), "held_out.bin": b"", "tokenizer.json": b"{}"}
SIZE = 20_502


class Killed(Exception):
    pass


@pytest.fixture
def store(aws, monkeypatch):
    monkeypatch.setattr(base, "_PIECE_BYTES", 1000)
    store = S3Store(f"s3://{aws}/runs")
    for name, content in FILES.items():
        store.write(f"data/x/{name}", content)
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
    store.write_json("data/x/manifest.json", {"files": digests})
    return store


def cut_short(store, folder):
    """Leaves a part of a copy, and gives its unfinished file."""

    def kill(copied, size):
        if copied > 9000:
            raise Killed

    with pytest.raises(Killed):
        readable(store, "data/x", lambda: folder, kill)
    (partial,) = folder.glob("assets/*/*")
    return partial


def is_whole(folder):
    return {name: (folder / name).read_bytes() for name in FILES} == FILES


def test_a_copy_goes_on_where_it_was_cut_short(store, tmp_path):
    kept = cut_short(store, tmp_path).stat().st_size
    progress = []
    assert is_whole(readable(store, "data/x", lambda: tmp_path, lambda *told: progress.append(told)))
    assert 9000 < kept == progress[0][0]
    assert progress == sorted(progress)
    assert {size for _, size in progress} == {SIZE}
    store.delete("data/x/train.bin")
    assert is_whole(readable(store, "data/x", lambda: tmp_path))


def test_a_part_that_a_crash_spoilt_is_copied_again(store, tmp_path):
    cut_short(store, tmp_path).write_bytes(bytes(5000))
    assert is_whole(readable(store, "data/x", lambda: tmp_path))


def test_a_damaged_original_is_never_handed_out(store, tmp_path):
    store.write("data/x/train.bin", bytes(20_500))
    for _ in range(2):
        with pytest.raises(DamagedFileError, match=r"train\.bin fails its checksum"):
            readable(store, "data/x", lambda: tmp_path)


def test_a_worker_that_waits_for_anothers_copy_can_stop(store, tmp_path):
    partial = cut_short(store, tmp_path)
    progress = []

    def stop_soon(copied, size):
        progress.append(copied)
        if len(progress) == 2:
            raise Killed

    with FileLock(partial.parent.with_suffix(".lock")), pytest.raises(Killed):
        readable(store, "data/x", lambda: tmp_path, stop_soon)
    assert progress == [partial.stat().st_size] * 2


def test_a_disk_that_is_too_small_is_refused_first(store, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=SIZE - 1))
    with pytest.raises(InputError, match=r"takes 21 kB.*LANGDIT_CACHE"):
        readable(store, "data/x", lambda: tmp_path)


def test_a_node_keeps_its_copies_out_of_the_home_and_private(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("LANGDIT_CACHE", str(tmp_path / "chosen"))
    assert node_disk() == tmp_path / "chosen"
    monkeypatch.delenv("LANGDIT_CACHE")
    assert node_disk().parent == tmp_path
    assert node_disk().stat().st_mode & 0o077 == 0


def test_a_scorer_that_is_read_in_place_is_mended_first(tmp_path, scorer):
    workspace = Workspace(tmp_path)
    folder = readable(workspace.store, publish_scorer(workspace, scorer))
    assert folder.parent == tmp_path / "scorers"
    (folder / "model.safetensors").write_bytes(b"cut")
    publish_scorer(workspace, scorer)
    assert (folder / "model.safetensors").read_bytes() == (scorer / "model.safetensors").read_bytes()


def test_a_scorer_has_one_revision_in_place_and_copied(tmp_path, scorer, aws):
    workspaces = Workspace(tmp_path), Workspace(f"s3://{aws}/runs")
    in_place, copied = (readable(each.store, publish_scorer(each, scorer)) for each in workspaces)
    assert in_place.name == copied.name


@pytest.mark.slow
def test_a_worker_beats_shows_progress_and_stops_while_it_copies(tmp_path, scorer, aws, monkeypatch):
    workspace = Workspace(f"s3://{aws}/runs")
    run_here(write_sweep(tmp_path, scorer), "--workspace", workspace.location)
    monkeypatch.setenv("LANGDIT_CACHE", str(tmp_path / "node"))
    monkeypatch.setattr(base, "_PIECE_BYTES", 10_000)
    (run,) = workspace.recorded_runs().all
    job = Job(runs=(run,), plugins=(), scorers={run.content_hashes["eval.scorer"]: publish_scorer(workspace, scorer)})
    heartbeat, shown = Heartbeat(), []
    assert local_files(workspace, job, True, lambda: heartbeat.beats == 2, heartbeat, shown.append) is None
    corpus, scorers = local_files(workspace, job, True, lambda: False, heartbeat, shown.append)
    assert heartbeat.beats > 4
    assert shown[0].startswith("copying ")
    assert shown[0].endswith(" to its node, 0%")
    assert corpus.checksum == workspace.find_run(run).state().attempts[0]["data_checksum"]
    assert [folder.parent for folder in scorers.values()] == [tmp_path / "node" / "assets"]

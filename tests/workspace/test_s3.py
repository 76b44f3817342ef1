import pytest
from moto.server import DomainDispatcherApplication

import langdit
from langdit.errors import InputError
from langdit.values import fingerprint
from langdit.workspace.stores.documents import encode_json
from langdit.workspace.stores.lease import Lease
from langdit.workspace.stores.s3 import S3Store
from langdit.workspace.workspace import Workspace
from tests.processes import wait_for
from tests.support import assert_identical, langdit_here, run_folder, run_here, write_sweep


def only_folder(location):
    (folder,) = Workspace(location).index.all()
    return folder


@pytest.mark.slow
def test_a_sweep_on_s3_equals_one_on_a_disk(tmp_path, scorer, workspace, aws):
    sweep, remote = write_sweep(tmp_path, scorer, {"resources.checkpoint_every": 2}), f"s3://{aws}/my runs"
    run_here(sweep)
    run_here(sweep, "--workspace", remote, "--set", "train.stop_at=5", "--name", "pilot")
    run_here(sweep, "--workspace", remote)
    local = run_folder(workspace, "R1-seed1")
    folder = only_folder(remote)
    assert_identical(folder, local)
    assert folder.checkpoint_steps() == [5, 10, 12]
    assert len(langdit.analysis.load(remote).samples) == 6
    assert langdit_here("sample", "R1-seed1", "--workspace", remote)[1] == langdit_here("sample", "R1-seed1")[1]
    assert langdit_here("rm", "pilot", "--yes", "--workspace", remote)[0] == 0
    run_here(sweep, "--workspace", remote, "--retrain", "R1")
    folder = only_folder(remote)
    assert [attempt["resumed_from"] for attempt in folder.state().attempts] == [0]
    assert folder.checkpoint_steps() == [5, 10, 12]  # A retrained run keeps the steps that the old one kept.
    assert sum(name.endswith("manifest.json") for name in folder.store.files("set-aside")) == 3


def test_a_live_lease_refuses_a_second_sweep(tmp_path, scorer, aws):
    workspace = Workspace(f"s3://{aws}/runs")
    workspace.create()
    with Lease(workspace.store, print, seconds=30):
        assert (
            "one at a time" in run_here(write_sweep(tmp_path, scorer), "--workspace", workspace.location, expect=2)[1]
        )
    assert workspace.store.children("trials") == []


@pytest.mark.slow
def test_a_dead_lease_expires_and_its_owner_finds_out(aws):
    store, notes = S3Store(f"s3://{aws}"), []
    store.write("lease.json", encode_json({"seconds": 4}))
    with Lease(store, notes.append, seconds=4) as lease:
        assert "its lease ends in" in notes[0]
        store.write("lease.json", taken := encode_json({"seconds": 60}))
        wait_for(lease.is_lost, "the loss to be noticed")
    assert store.read("lease.json") == taken


def test_a_renewal_whose_reply_is_lost_keeps_the_lease(aws, monkeypatch):
    store, calls = S3Store(f"s3://{aws}"), []
    put_if = store.put_if

    def first_reply_lost(*arguments):
        calls.append(put_if(*arguments))
        return None if len(calls) == 1 else calls[-1]

    with Lease(store, print, seconds=10) as lease:
        monkeypatch.setattr(store, "put_if", first_reply_lost)
        wait_for(lambda: len(calls) > 1, "the next renewal", 60)
        assert calls[1] is not None
        assert not lease.is_lost()


@pytest.mark.parametrize("refuses_quotes", [True, False], ids=["Ceph", "strict"])
def test_a_lease_works_whichever_way_a_server_wants_its_etag(aws, monkeypatch, refuses_quotes):
    answer = DomainDispatcherApplication.__call__

    def filtered(application, request, respond):
        if "HTTP_IF_MATCH" in request and request["HTTP_IF_MATCH"].startswith('"') == refuses_quotes:
            request["HTTP_IF_MATCH"] = "another"
        return answer(application, request, respond)

    monkeypatch.setattr(DomainDispatcherApplication, "__call__", filtered)
    store = S3Store(f"s3://{aws}")
    for _ in range(2):
        with Lease(store, None, seconds=10) as lease:
            taken = store.read("lease.json")
            wait_for(lambda: store.read("lease.json") != taken, "a renewal", 30)  # noqa: B023
            assert not lease.is_lost()
    assert store.put_if("lease.json", b"late", '"stale"') is None


def test_of_two_first_writers_one_wins(aws):
    store = S3Store(f"s3://{aws}")
    store.create("choice", b"first")
    store.create("choice", b"second")
    assert store.read("choice") == b"first"


def test_a_bucket_that_is_not_there(aws):
    with pytest.raises(InputError, match="NoSuchBucket"):
        Workspace("s3://absent/runs")


@pytest.mark.slow
def test_the_requests_for_one_run_do_not_grow_with_the_others(tmp_path, scorer, aws, monkeypatch):
    sweep, remote, counts = write_sweep(tmp_path, scorer), f"s3://{aws}/runs [1]", []
    run_here(sweep, "--workspace", remote)
    opened, requests, answer = Workspace(remote), [], DomainDispatcherApplication.__call__
    (run,) = opened.recorded_runs().all
    monkeypatch.setattr(DomainDispatcherApplication, "__call__", lambda *given: requests.append(1) or answer(*given))
    for seeds in (range(2, 4), range(4, 30)):
        for seed in seeds:
            opened.make_run(run.model_copy(update={"seed": seed, "run_id": fingerprint({"seed": seed})}))
        requests.clear()
        assert "1 of 1 done" in langdit_here("status", sweep, "--workspace", remote)[1]
        counts.append(len(requests))
    assert 0 < counts[0] == counts[1]

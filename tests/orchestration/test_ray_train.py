"""One small sweep through Ray Tune and Ray Train, with real processes."""

from contextlib import suppress

import psutil

import langdit
from langdit.tracking.client import connect
from langdit.workspace.workspace import Workspace
from tests.support import (
    PLAID,
    RUNGS,
    assert_equal_up_to_rounding,
    assert_identical,
    command,
    run_folder,
    run_here,
    write_sweep,
)


def listeners(started):
    found = set()
    for process in started.family():
        with suppress(psutil.Error):
            found |= {
                connection.laddr.ip for connection in process.net_connections("tcp") if connection.status == "LISTEN"
            }
    return found


def test_workers_accumulation_and_launcher_give_the_same_run(tmp_path, scorer, workspace, start, traps):
    changes = {
        "langflow": RUNGS["R7"],
        "plaid": PLAID | {"self_cond.gate": "shuffled"},
        "single": {},
        "direct": {"model.depth": 2},
    }
    resources = {
        "langflow": {"resources.workers": 2},
        "plaid": {"resources.workers": 2, "resources.micro_batch": 3},
        "single": {"resources.launcher": "train"},
        "direct": {},
    }
    variants = {name: {"set": change | resources[name]} for name, change in changes.items()}
    sweep = write_sweep(tmp_path, scorer, ladder={}, variants=variants, plugins=["trap.py"])
    traps.arm("evaluation")
    running = start(command("sweep", "run", sweep))

    traps.caught("evaluation", running)
    assert listeners(running) - {"::ffff:127.0.0.1"} == {"127.0.0.1"}
    running.wait_for((workspace / "mlflow.db").exists, "the database")
    client = connect(Workspace(workspace))
    live = running.wait_for(
        lambda: client.search_runs(["1"], "metrics.`train/loss` > 0 and attributes.status = 'RUNNING'"), "live curves"
    )
    assert live[0].data.params["seed"] == "1"
    traps.release("evaluation")

    output = running.finish()
    assert "[4/4]" in output
    assert not [word for word in ("INFO", "WARNING", "pid=", "\x1b") if word in output]
    assert running.family() == []
    assert langdit.analysis.load(workspace / "mlflow.db").runs["workers"].tolist() == [2, 2, 1, 1]

    alone = write_sweep(
        tmp_path, scorer, name="alone", ladder={}, variants={name: {"set": change} for name, change in changes.items()}
    )
    run_here(alone, "--workspace", tmp_path / "alone")
    for name in changes:
        compare = assert_equal_up_to_rounding if name in ("langflow", "plaid") else assert_identical
        compare(run_folder(workspace, name), run_folder(tmp_path / "alone", name))

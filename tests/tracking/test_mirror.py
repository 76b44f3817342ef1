import json
import re
import shutil

import pandas as pd
import pytest
from mlflow.exceptions import RestException

import langdit
from langdit.tracking.client import connect
from langdit.tracking.links import study_links
from langdit.tracking.mirror import Mirror
from langdit.tracking.sync_state import mirrored_runs
from langdit.training.step import TrainStep
from langdit.workspace.workspace import Workspace
from tests.support import evaluation_keys, langdit_here, run_folder, run_here, write_sweep

LADDER = {"R1": {}, "R2": {"model.norm": "rms"}}


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("database"))
    connect(workspace)
    return workspace.local_folder / "mlflow.db"


@pytest.fixture
def client(workspace, empty_database):
    workspace.mkdir()
    shutil.copy(empty_database, workspace)  # Creating one takes seconds.
    return connect(Workspace(workspace))


def runs_of(client, experiment):
    found = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    assert len({run.info.run_name for run in found if run.data.tags["langdit.current"] == "true"}) == sum(
        run.data.tags["langdit.current"] == "true" for run in found
    )
    return {run.info.run_name: run for run in found if run.data.tags["langdit.current"] == "true"}


def assert_same_tables(one, other):
    for name in one.keys():  # noqa: SIM118
        order = [
            key
            for key in ("sweep", "variant", "seed", "step", "metric", "evaluation_id", "sample_id")
            if key in one[name]
        ]
        assert len(one[name])
        pd.testing.assert_frame_equal(*(tables[name].sort_values(order, ignore_index=True) for tables in (one, other)))


def test_a_reused_run_is_in_each_sweeps_experiment(tmp_path, scorer, workspace, client):
    ladder = write_sweep(tmp_path, scorer, ladder=LADDER)
    removal = write_sweep(tmp_path, scorer, name="removal", ladder="tiny.yaml", removal=["R2"])
    run_here(ladder, removal, "--set", "train.stop_at=6", mirror=True)
    run_here(ladder, removal, "--set", "eval.nfe=2,3", mirror=True)
    assert len(list(workspace.glob("trials/*"))) == 2
    first, second = runs_of(client, "tiny/mini"), runs_of(client, "removal/mini")
    assert sorted(first) == ["R1-seed1", "R2-seed1"]
    assert sorted(second) == ["R2-no-R2-seed1", "R2-seed1"]
    run = first["R1-seed1"]
    assert run.data.metrics == second["R2-no-R2-seed1"].data.metrics
    assert run.info.status == "FINISHED"
    assert run.data.params["model.norm"] == "layer"
    assert run.data.params["seed"] == "1"
    assert run.data.tags["eval.nfe"] == "[2, 3]"
    assert not [key for key in run.data.params if key.startswith(("eval.", "resources.", "train.stop_at"))]
    assert [key[:25] for key in sorted(run.data.metrics) if key.endswith("/gen_ppl")] == [
        "eval/paper_local_nfe2_t1_",
        "eval/paper_local_nfe3_t1_",
    ]
    assert [point.step for point in client.get_metric_history(run.info.run_id, "train/loss")] == list(range(1, 13))

    from_folders = langdit.analysis.load(workspace)
    assert_same_tables(from_folders, langdit.analysis.load(f"sqlite:///{workspace}/mlflow.db"))
    assert langdit_here("export", ladder, removal, "--set", "eval.nfe=2,3", "--out", tmp_path / "export")[0] == 0
    assert_same_tables(from_folders, langdit.analysis.load(tmp_path / "export"))


def test_steps_taken_twice_are_read_once(tmp_path, scorer, workspace, client, monkeypatch):
    sweep, original = write_sweep(tmp_path, scorer, {"resources.retries": 0}), TrainStep.step
    monkeypatch.setattr(
        TrainStep, "step", lambda self, step, tokens: original(self, step, tokens) if step < 8 else 1 / 0
    )
    run_here(sweep, mirror=True, expect=1)
    assert runs_of(client, "tiny/mini")["R1-seed1"].info.status == "FAILED"
    monkeypatch.setattr(TrainStep, "step", original)
    run_here(sweep, mirror=True)
    run = runs_of(client, "tiny/mini")["R1-seed1"]
    assert len(client.get_metric_history(run.info.run_id, "train/loss")) == 12 + 3
    assert_same_tables(langdit.analysis.load(workspace), langdit.analysis.load(workspace / "mlflow.db"))


def test_retrained_and_superseded_runs_are_not_served(tmp_path, scorer, workspace, client):
    sweep = write_sweep(tmp_path, scorer)
    run_here(sweep, mirror=True)
    old = runs_of(client, "tiny/mini")["R1-seed1"].info.run_id
    run_here(sweep, "--retrain", "R1", mirror=True)
    assert client.get_run(old).info.lifecycle_stage == "deleted"
    run_here(sweep, "--seeds", "2", mirror=True)
    assert sorted(runs_of(client, "tiny/mini")) == ["R1-seed1", "R1-seed2"]
    run_here(sweep, "--set", "train.lr=1e-4", mirror=True)
    for source in (workspace, workspace / "mlflow.db"):
        with pytest.warns(UserWarning, match=r"2 run\(s\) are left out"):
            assert langdit.analysis.load(source).runs["train.lr"].tolist() == [1e-4]


def test_a_missing_database_is_rebuilt_and_a_broken_one_stops_nothing(tmp_path, scorer, workspace):
    sweep = write_sweep(tmp_path, scorer)
    workspace.mkdir()
    (workspace / "mlflow.db").write_text("not a database " * 100)
    assert "MLflow is behind" in run_here(sweep, mirror=True)[1]
    assert run_folder(workspace, "R1-seed1").eval_keys()
    moved = Workspace(shutil.copytree(workspace, tmp_path / "moved", ignore=shutil.ignore_patterns("mlflow*")))
    Mirror(moved).sync(mirrored_runs(moved, active=()))
    assert_same_tables(langdit.analysis.load(workspace), langdit.analysis.load(tmp_path / "moved" / "mlflow.db"))

    again = Workspace(shutil.move(tmp_path / "moved", tmp_path / "moved again"))
    Mirror(again).sync(mirrored_runs(again, active=()))
    assert_same_tables(langdit.analysis.load(workspace), langdit.analysis.load(again.local_folder / "mlflow.db"))


def test_short_keys_follow_the_headline_evaluation(tmp_path, scorer, workspace, client):
    sweep = write_sweep(tmp_path, scorer)
    for budgets, headline in (("2,3", 2), ("3,2", 3), ("2", 2)):
        run_here(sweep, "--set", f"eval.nfe={budgets}", mirror=True)
        evaluations = langdit.analysis.load(workspace).evaluations.set_index("nfe")
        assert evaluations["gen_ppl"].nunique() == 2
        run = runs_of(client, "tiny/mini")["R1-seed1"]
        assert run.data.metrics["gen_ppl"] == evaluations.loc[headline, "gen_ppl"]
        assert f"_nfe{headline}_" in run.data.tags["headline"]
    assert_same_tables(langdit.analysis.load(workspace), langdit.analysis.load(workspace / "mlflow.db"))


def test_a_duration_is_the_time_worked_on_a_copy_too(tmp_path, scorer, workspace, client):
    run_here(write_sweep(tmp_path, scorer), mirror=True)
    folder = run_folder(workspace, "R1")
    (cost,) = [folder.evaluation(eval_key)["cost"] for eval_key in evaluation_keys(folder)]
    copy = Workspace(shutil.copytree(workspace, tmp_path / "copy", ignore=shutil.ignore_patterns("mlflow*")))
    Mirror(copy).sync(mirrored_runs(copy, active=()))
    for each in (client, connect(copy)):
        info = runs_of(each, "tiny/mini")["R1-seed1"].info
        worked = cost["train_seconds"] + cost["eval_seconds"]
        assert (info.end_time - info.start_time) / 1000 == pytest.approx(worked, abs=0.001)


def test_each_link_chooses_the_runs_of_its_study(tmp_path, scorer, workspace, client):
    sweep = write_sweep(tmp_path, scorer, ladder=LADDER)
    run_here(sweep, "--name", "both", mirror=True)
    run_here(sweep, "--name", "it's `slow`", "--only", "R2", "--set", "train.lr=1e-4", mirror=True)
    opened, chosen = Workspace(workspace), {}
    for title, link in study_links(opened, Mirror(opened)):
        experiment, key = re.fullmatch(r"#/experiments/(\d+)/runs\?.*viewStateShareKey=(\w+)", link).groups()
        view = json.loads(client.get_experiment(experiment).tags[f"mlflow.sharedViewState.{key}"])
        runs = client.search_runs([experiment], view["searchFilter"], order_by=[view["orderByKey"]])
        assert {chart["metricKey"] for chart in view["compareRunCharts"]} <= runs[0].data.metrics.keys()
        assert set(view["selectedColumns"]) <= {f"metrics.`{name}`" for name in runs[0].data.metrics}
        chosen[title] = sorted((run.info.run_name, run.data.params["train.lr"]) for run in runs)
    assert chosen == {"both": [("R1-seed1", "0.003"), ("R2-seed1", "0.003")], "it's `slow`": [("R2-seed1", "0.0001")]}


def test_following_an_active_run_fetches_no_other(tmp_path, scorer, workspace, client, monkeypatch):
    run_here(write_sweep(tmp_path, scorer, ladder=LADDER, seeds=[1, 2]), mirror=True)
    opened, search, fetched = Workspace(workspace), type(client).search_runs, []

    def counting(*arguments, **options):
        page = search(*arguments, **options)
        fetched.extend(run.info.run_name for run in page)
        return page

    monkeypatch.setattr(type(client), "search_runs", counting)
    (active,) = [run for run in opened.recorded_runs().all if (run.variant, run.seed) == ("R2", 1)]
    Mirror(opened).sync_few(mirrored_runs(opened, {active.run_id}, among={active.run_id}))
    assert fetched == ["R2-seed1"]


def test_mlflow_is_opened_only_when_the_runs_or_its_database_have_changed(
    tmp_path, scorer, workspace, client, monkeypatch
):
    sweep, opened, sync = write_sweep(tmp_path, scorer), [], Mirror.sync
    monkeypatch.setattr(Mirror, "sync", lambda *arguments: opened.append(1) or sync(*arguments))

    def opens(*options):
        opened.clear()
        run_here(sweep, *options, mirror=True)
        return bool(opened)

    assert opens()
    assert not opens()
    run_here(sweep, "--seeds", "2")  # As if it were killed before MLflow caught up.
    assert opens()
    assert not opens()
    client.delete_run(runs_of(client, "tiny/mini")["R1-seed2"].info.run_id)
    assert opens()
    assert not opens()
    assert sorted(runs_of(client, "tiny/mini")) == ["R1-seed1", "R1-seed2"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{workspace}/mlflow.db")
    assert opens()
    assert opens()


def test_the_experiment_is_the_one_that_the_environment_names(tmp_path, scorer, workspace, client, monkeypatch):
    sweep, other = write_sweep(tmp_path, scorer), write_sweep(tmp_path, scorer, {"train.lr": 1e-4}, name="other")
    run_here(sweep, mirror=True)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "the team's 'first' try")
    run_here(sweep, mirror=True)
    assert list(runs_of(client, "the team's 'first' try")) == ["R1-seed1"]
    assert runs_of(client, "tiny/mini") == {}
    run_here(other, mirror=True)
    run_here(sweep, "--set", "train.lr=2e-4", mirror=True)
    assert client.get_experiment_by_name("other/mini") is None
    with pytest.warns(UserWarning, match=r"1 run\(s\) are left out"):
        assert sorted(langdit.analysis.load(workspace / "mlflow.db").runs["train.lr"]) == [1e-4, 2e-4]

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "")
    run_here(other, mirror=True)
    assert list(runs_of(client, "other/mini")) == ["R1-seed1"]


def test_a_workspace_with_a_named_experiment_can_be_moved(tmp_path, scorer, workspace, client, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    run_here(write_sweep(tmp_path, scorer), mirror=True)
    moved = Workspace(shutil.move(workspace, tmp_path / "moved"))
    Mirror(moved).sync(mirrored_runs(moved, active=()))
    assert_same_tables(langdit.analysis.load(moved.location), langdit.analysis.load(moved.local_folder / "mlflow.db"))


@pytest.mark.parametrize("may_restore", [True, False])
def test_a_deleted_experiment_stops_nothing(tmp_path, scorer, workspace, client, monkeypatch, may_restore):
    def refuse(*_):
        raise RestException({"error_code": "PERMISSION_DENIED", "message": "Permission denied"})

    sweep = write_sweep(tmp_path, scorer)
    run_here(sweep, mirror=True)
    run_here(sweep, "--retrain", "R1", mirror=True)
    client.delete_experiment(client.get_experiment_by_name("tiny/mini").experiment_id)
    if not may_restore:
        monkeypatch.setattr(type(client), "restore_experiment", refuse)
    assert "MLflow" not in run_here(sweep, "--seeds", "1,2", mirror=True)[1]
    assert sorted(runs_of(client, "tiny/mini" if may_restore else "tiny/mini (2)")) == ["R1-seed1", "R1-seed2"]
    assert_same_tables(langdit.analysis.load(workspace), langdit.analysis.load(workspace / "mlflow.db"))


def test_each_sweep_of_a_study_keeps_its_link_in_one_experiment(tmp_path, scorer, workspace, client, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    run_here(write_sweep(tmp_path, scorer), write_sweep(tmp_path, scorer, name="other"), "--name", "two", mirror=True)
    opened, experiment, chosen = Workspace(workspace), client.get_experiment_by_name("mine").experiment_id, {}
    for title, link in list(study_links(opened, Mirror(opened))):
        view = json.loads(client.get_experiment(experiment).tags[f"mlflow.sharedViewState.{link.rpartition('=')[2]}"])
        chosen[title] = [run.data.tags["sweep"] for run in client.search_runs([experiment], view["searchFilter"])]
    assert chosen == {"two, tiny": ["tiny"], "two, other": ["other"]}

"""Workspaces of the released formats become studies, whole, with nothing retrained. The fixtures are never remade."""

import errno
import json
import shutil
from itertools import count

import pandas as pd
import pytest
from scipy import stats

import langdit
from langdit.evaluation.model_evaluator import ModelEvaluator
from langdit.training.step import TrainStep
from langdit.workspace.locks import Locks
from langdit.workspace.stores.base import LocalStore
from langdit.workspace.stores.lease import Lease
from langdit.workspace.stores.s3 import S3Store
from langdit.workspace.workspace import Workspace
from tests.support import FIXTURES, langdit_here, listed_studies, run_here, shown

EXPORTED = ["format-1", "format-3", "format-3-studies"]


@pytest.fixture
def released(tmp_path, workspace):
    """Puts a fixture's workspace in place, and gives the folder of its sweep files."""

    def copy(fixture):
        for name in {"format-1", fixture}:
            shutil.copytree(FIXTURES / name, tmp_path / name)
        shutil.move(tmp_path / fixture / "workspace", workspace)
        return tmp_path / fixture

    return copy


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.delattr(TrainStep, "step")


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder): file.read_bytes() for file in files if file.suffix not in (".lock", ".partial")}


def assert_holds_export(tables, exported):
    for ours, theirs in zip(tables, exported, strict=True):
        assert len(theirs)
        # A row's place depends on the order in which the studies last ran.
        keys = [
            key for key in ("sweep", "seed", "variant", "step", "metric", "evaluation_id", "sample_id") if key in theirs
        ]
        ours, theirs = (frame.sort_values(keys, ignore_index=True) for frame in (ours[theirs.columns], theirs))
        pd.testing.assert_frame_equal(ours, theirs)


@pytest.mark.parametrize("fixture", ["format-1", "format-3"])
def test_a_workspace_holds_all_that_its_release_exported(fixture, released, workspace):
    stored = released(fixture)
    assert_holds_export(langdit.analysis.load(workspace), langdit.analysis.load(stored / "export"))
    assert json.loads((workspace / "workspace.json").read_text())["format"] == 4
    assert not [*workspace.glob("sweeps"), *workspace.glob("trials/*/samples")]


def test_a_workspace_that_only_shares_its_token_files_is_not_migrated(tmp_path, workspace):
    theirs = shutil.copytree(FIXTURES / "format-3" / "workspace", tmp_path / "theirs")
    before = contents(theirs)
    workspace.mkdir()
    (workspace / "data").symlink_to(theirs / "data")
    Workspace(workspace).create()

    assert "nothing to remove" in langdit_here("prune", "--yes")[1]
    assert {path: content for path, content in contents(theirs).items() if ".linked-from" not in path.parts} == before


def test_a_divergence_keeps_its_step(released, workspace):
    released("format-3")
    path = min(workspace.glob("trials/*/state.json"))
    cause = "the loss or its gradient became NaN or infinite at step 3. Try a lower train.lr."
    path.write_text(json.dumps(json.loads(path.read_text()) | {"fault": "diverged", "cause": cause}))
    shutil.rmtree(path.with_name("evaluations"))

    runs = langdit.analysis.load(workspace).runs

    assert set(runs.loc[runs["status"] == "diverged", "cause"]) == {cause}
    assert json.loads(path.read_text())["diverged_at"] == 3


@pytest.mark.parametrize(("study", "stem"), [("with rounds", "stored"), ("continued-68dfd", "continued")])
def test_a_study_of_format_3_keeps_its_tables_and_contrasts(study, stem, released, workspace, tmp_path):
    stored = released("format-3-studies")
    exported = langdit.analysis.load(stored / f"{stem}-export")
    if stem == "stored":
        exported.runs.loc[0, "attempts"] -= 1  # The release also counted the attempt of the other study.
    assert_holds_export(langdit.analysis.load(workspace, study), exported)
    expected = pd.read_csv(stored / f"{stem}-contrasts.csv", dtype={"pooled_df": float})
    expected = expected.drop(columns=["verdict", "seeds_needed"])
    for reference in (study, stored / f"{stem}.yaml"):
        assert langdit_here("report", reference, "--out", tmp_path / "report")[0] == 0
        found = pd.read_csv(tmp_path / "report" / "contrasts.csv")[expected.columns]
        # Today's rule judges it, and widens a pooled interval to its sampling error.
        widened = (found["n"] > 1) & (found["sampling_se"] > 0)
        pooled = [*expected.filter(regex="^pooled_(ci|p)"), "p_negligible_holm"]
        pd.testing.assert_frame_equal(found.drop(columns=pooled), expected.drop(columns=pooled))
        pd.testing.assert_frame_equal(found.loc[~widened, pooled], expected.loc[~widened, pooled])
        for row in found[widened].itertuples():
            least = stats.t.ppf(0.975, row.n - 1) * row.sampling_se / row.n**0.5
            assert row.pooled_ci_high == pytest.approx(max(row.ci_high, row.estimate + least))
    assert not (workspace / "rounds").exists()


def test_studies_of_format_3_go_on_without_training(released, workspace, no_training):
    stored = released("format-3-studies")
    assert len(langdit.analysis.load(workspace).evaluations) == len(
        langdit.analysis.load(stored / "export").evaluations
    )
    assert "6 run(s) to do, 0 done already. Nothing to train" in run_here(stored / "stored.yaml")[1]  # Only probes.
    assert "Nothing to train" in run_here(stored / "continued.yaml")[1]
    assert [study["name"] for study in listed_studies()] == ["with rounds", "continued-68dfd"]
    assert langdit_here("prune", "--yes")[0] == 0
    assert list(workspace.glob("set-aside/*")) == []


def test_a_study_of_format_3_goes_on_from_its_own_copies(released, no_training):
    shutil.rmtree(released("format-3-studies"))
    assert "6 run(s) to do, 0 done already. Nothing to train" in run_here("with rounds")[1]  # Only probes.


def test_prune_keeps_a_run_that_an_earlier_retrain_took_from_its_study(released, workspace):
    released("format-3-studies")
    shutil.rmtree(next(workspace.glob("trials/longer-*")))
    assert "nothing to remove" in langdit_here("prune", "--yes")[1]


@pytest.mark.parametrize("fixture", ["format-1", "format-3-studies"])
def test_a_migration_that_is_killed_anywhere_is_finished_by_the_next_command(fixture, tmp_path, monkeypatch):
    source = FIXTURES / fixture / "workspace"
    Workspace(shutil.copytree(source, tmp_path / "whole"))
    whole = contents(tmp_path / "whole")

    class Killed(BaseException):
        pass

    def dying(method, changes, last):
        def change(*arguments):
            if next(changes) == last:
                raise Killed
            method(*arguments)

        return change

    for last in count(0, 3 if fixture == "format-1" else 1):
        folder = shutil.copytree(source, tmp_path / f"killed-{last}")
        with monkeypatch.context() as patches:
            changes = count()
            for name in ("write", "delete"):
                patches.setattr(LocalStore, name, dying(getattr(LocalStore, name), changes, last))
            try:
                Workspace(folder)
                break
            except Killed:
                pass
        Workspace(folder)
        assert contents(folder) == whole
    assert last > 10


@pytest.mark.parametrize("fixture", EXPORTED)
def test_a_workspace_that_cannot_be_written_is_migrated_in_memory(fixture, released, workspace, monkeypatch, tmp_path):
    released(fixture)
    before = contents(workspace)
    migrated = shutil.copytree(workspace, tmp_path / "migrated")
    expected = langdit.analysis.load(migrated)

    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Locks, "exclusive", refuse)
    for ours, theirs in zip(langdit.analysis.load(workspace), expected, strict=True):
        pd.testing.assert_frame_equal(ours, theirs)
    for study in listed_studies():
        assert shown(study["name"]) == shown(study["name"], "--workspace", migrated)
    assert contents(workspace) == before


def test_nothing_is_migrated_under_a_running_sweep(released, workspace):
    stored = released("format-3")
    before = contents(workspace)
    with Locks(workspace / "locks").shared("0123456789abcdef"):
        assert listed_studies()[0]["done"] == 1
        assert "an earlier langdit is running" in run_here(stored / "stored.yaml", expect=2)[1]
    assert contents(workspace) == before


def test_on_s3_the_migration_takes_the_lease(released, workspace, aws):
    stored = released("format-1")
    store = S3Store(f"s3://{aws}/runs")
    for name, content in contents(workspace).items():
        if "checkpoints" not in name.parts:
            store.write(str(name), content)
    with Lease(store, None):
        assert len(Workspace(store.root).studies.all()) == 1
        assert store.children("studies") == []
    assert_holds_export(langdit.analysis.load(store.root), langdit.analysis.load(stored / "export"))
    assert store.children("sweeps") == []


def test_a_users_sweeps_folder_and_a_copied_in_workspace_survive(released, workspace):
    released("format-3")
    (workspace / "sweeps" / "mine.yaml").write_text("mine")
    assert len(listed_studies()) == 1
    marker = (workspace / "workspace.json").read_bytes()
    shutil.copytree(FIXTURES / "format-3-studies" / "workspace", workspace, dirs_exist_ok=True)
    (workspace / "workspace.json").write_bytes(marker)
    assert [study["done"] for study in listed_studies()] == [1, 6, 2]
    assert [file.name for file in (workspace / "sweeps").iterdir()] == ["mine.yaml"]


@pytest.mark.parametrize("fixture", [*EXPORTED, "format-1-plugin", "format-1-plaid-subclass"])
def test_every_study_of_a_released_workspace_is_shown_and_removed(fixture, released, workspace):
    released(fixture)
    studies = listed_studies()
    assert studies
    for study in studies:
        assert study["done"] == study["runs"]
        assert "0.1.0" in shown(study["name"])
        assert langdit_here("rm", study["name"], "--yes")[0] == 0
    assert listed_studies() == []
    assert [*workspace.glob("trials/*"), *workspace.glob("data/*")] == []


def nelbo_contrast(sweep, out):
    code, _, errors = langdit_here("report", sweep, "--out", out)
    assert code == 0, errors
    (row,) = pd.read_csv(out / "contrasts.csv").query("metric == 'nelbo' and variant == 'plaid'").itertuples()
    return row.estimate, errors


def test_evaluations_of_format_1_stay_a_study_beside_todays(released, workspace, tmp_path, monkeypatch, no_training):
    sweep = released("format-1") / "stored.yaml"
    monkeypatch.delattr(ModelEvaluator, "samples")

    def difference(estimator):
        rows = langdit.analysis.load(workspace).evaluations.query(f"nelbo_estimator == {estimator}")
        means = rows.groupby("variant")["nelbo"].mean()
        return pytest.approx(means["plaid"] - means["R1"])

    estimate, errors = nelbo_contrast(sweep, tmp_path / "report")
    assert estimate == difference(1)
    assert "first estimator" in errors
    (old,) = listed_studies()
    before = shown(old["name"])

    assert "only to evaluate" in run_here(sweep)[1]
    estimate, errors = nelbo_contrast(sweep, tmp_path / "report")
    assert estimate == difference(2)
    assert "first estimator" not in errors
    assert shown(old["name"]) == before
    both = langdit.analysis.load(workspace).evaluations.set_index(["nelbo_estimator", "run_id"]).sort_index()
    assert both.loc[1, "gen_ppl"].to_dict() == both.loc[2, "gen_ppl"].to_dict()


def test_a_run_of_format_1_without_its_checkpoints_is_not_retrained_unasked(released, workspace, no_training):
    sweep = released("format-1") / "stored.yaml"
    shutil.rmtree(next(workspace.glob("trials/R2-seed1*/checkpoints")))
    assert "--retrain" in run_here(sweep, expect=2)[1]
    assert [study["done"] for study in listed_studies()] == [6]

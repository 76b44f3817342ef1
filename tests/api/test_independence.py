"""No command on one study changes or destroys the figures of another."""

import json
import math
import shutil

import pandas as pd
import pytest

from langdit.analysis import load
from langdit.api import sweep_runner
from langdit.errors import InputError
from langdit.training.step import TrainStep
from tests.support import langdit_here, listed_studies, run_here, shown, write_corpus, write_sweep

TWO_RUNGS = {"ladder": {"R1": {}, "R2": {"train.lr": 0.2}}, "seeds": [1, 2]}
ONE_MORE_SEED = {"within": "0.001%", "max_seeds": 3, "max_samples": 6}


def figures(study, folder):
    """All that the reading commands give of a study."""
    assert langdit_here("export", study, "--out", folder)[0] == 0
    status = json.loads(langdit_here("status", study, "--json")[1])
    return langdit_here("show", study)[1], status, load(folder)


def assert_unchanged(study, before, folder):
    text, status, tables = figures(study, folder)
    assert text == before[0]
    assert status == before[1]
    for ours, theirs in zip(tables, before[2], strict=True):
        pd.testing.assert_frame_equal(ours, theirs)


def test_a_pilot_keeps_its_figures_once_the_full_study_has_run(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, {"eval.steps": ["25%", "50%", "100%"], "report.step": "50%"}, **TWO_RUNGS)
    run_here(path, "--set", "train.stop_at=25%", "--name", "pilot")
    before = figures("pilot", tmp_path / "before")
    run_here(path, "--name", "full")
    assert_unchanged("pilot", before, tmp_path / "after")
    assert before[2].metrics["step"].max() == 3
    assert set(load(workspace, "full").evaluations["step"]) == {3, 6, 12}


def test_an_extended_run_keeps_its_figures_when_another_study_raises_its_stop(tmp_path, scorer, workspace):
    def sweep(stop):
        longer = {"train.steps": 20, "train.stop_at": stop, "eval.steps": [16, 20]}
        longer["train.continue_from"] = {"variant": "R1", "step": 12}
        return write_sweep(tmp_path, scorer, variants={"longer": {"from": "R1", "set": longer}})

    run_here(sweep(16), "--name", "short")
    before = figures("short", tmp_path / "before")
    run_here(sweep(20), "--name", "long")
    assert_unchanged("short", before, tmp_path / "after")


def test_the_runs_that_only_left_out_do_not_join_a_study_later(tmp_path, scorer, workspace):
    ladder = TWO_RUNGS["ladder"] | {"R3": {"train.lr": 0.01}}
    path = write_sweep(tmp_path, scorer, {"train.steps": 4}, ladder=ladder, seeds=[1, 2])
    run_here(path, "--only", "R1,R2", "--name", "part")
    before = figures("part", tmp_path / "before")
    run_here(path, "--name", "whole")
    run_here("part")
    assert_unchanged("part", before, tmp_path / "after")
    assert shown(path, "--only", "R1,R2") == shown("whole", "--only", "R1,R2")
    assert shown("part") != shown("whole", "--only", "R1,R2")


def test_rounds_belong_to_the_study_that_ran_them(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, {"train.steps": 4}, **TWO_RUNGS)
    run_here(path, "--name", "a")
    before = shown("a")
    printed, _ = run_here(
        write_sweep(tmp_path, scorer, {"train.steps": 4}, until=ONE_MORE_SEED, **TWO_RUNGS), "--name", "b"
    )
    assert shown("b").strip() == printed.strip()
    assert "Nothing to train: 4 run(s)" in run_here("a")[1]
    assert shown("a") == before
    assert [study["runs"] for study in listed_studies()] == [4, 6]
    assert langdit_here("rm", "b", "--yes")[0] == 0
    assert shown("a") == before
    assert len(list(workspace.glob("trials/*"))) == 4


def test_seeds_that_were_picked_from_known_results_are_warned_of(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, {"train.steps": 2}, **TWO_RUNGS)
    run_here(path, "--name", "both")
    run_here(path, "--seeds", "2", "--name", "picked")
    assert "leaves out results of the same sweep at seed 1" in shown("picked")
    assert "leaves out" not in shown("both")


def test_a_renamed_variant_keeps_the_seeds_that_rounds_added(tmp_path, scorer, workspace):
    def sweep(name, **more):
        ladder = {"R1": {}, name: {"train.lr": 0.2}}
        return write_sweep(tmp_path, scorer, {"train.steps": 4}, ladder=ladder, seeds=[1, 2], **more)

    run_here(sweep("AA", until=ONE_MORE_SEED))
    before = shown(sweep("AA"))
    assert "seeds 1, 2, 3" in before
    assert shown(sweep("BB")).split("round")[0] == before.replace("AA", "BB").split("round")[0]
    assert "Nothing to train: 6 run(s)" in run_here(sweep("BB"))[1]
    (study,) = listed_studies()
    assert load(workspace, study["name"]).runs.groupby("variant").size().to_dict() == {"R1": 3, "BB": 3}


def test_retraining_and_pruning_leave_another_studys_continued_run(tmp_path, scorer, workspace):
    child = {"from": "R1", "set": {"train.decay": "cosine", "train.continue_from": {"variant": "R1", "step": 12}}}
    child["set"]["train.steps"] = 16
    run_here(write_sweep(tmp_path, scorer, {"model.dropout": 0.1}, name="base"), "--name", "first")
    continued = write_sweep(tmp_path, scorer, {"model.dropout": 0.1}, name="more", variants={"child": child})
    run_here(continued, "--name", "second")
    before = figures("second", tmp_path / "before")

    # Another micro-batch gives other dropout masks, so the new run can be told from the old one.
    retrain = ["--retrain", "R1", "--set", "resources.micro_batch=1"]
    assert "The earlier runs stay as they are for second" in run_here("first", *retrain)[1]
    assert langdit_here("prune", "--yes")[0] == 0
    assert "Nothing to train: 2 run(s)" in run_here("second")[1]
    assert_unchanged("second", before, tmp_path / "after")
    retrained = load(workspace, "first").evaluations["nelbo"].item()
    assert retrained != before[2].evaluations.query("variant == 'R1'")["nelbo"].item()

    # A later study takes the retrained run, and never a continuation of the old one.
    assert "1 run(s) to do, 1 done already" in run_here(continued, "--name", "third")[1]
    assert load(workspace, "third").evaluations.query("variant == 'R1'")["nelbo"].item() == retrained
    assert langdit_here("rm", "second", "--yes")[0] == 0
    assert len(list(workspace.glob("trials/*"))) == 2


def test_retraining_one_variant_of_a_file_stays_in_its_study(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, {"train.steps": 2}, **TWO_RUNGS)
    run_here(path)
    assert "2 run(s) to do" in run_here(path, "--only", "R2", "--retrain", "R2")[1]
    (study,) = listed_studies()
    assert study["done"] == 4
    assert "--only" not in study["command"]
    assert len(list(workspace.glob("set-aside/*/R2-*"))) == 2


@pytest.mark.parametrize("command", ["show", "report", "export"])
@pytest.mark.parametrize("edited", ["file", "scorer", "corpus"])
def test_an_edited_file_never_gives_the_old_figures_as_current(command, edited, tmp_path, scorer, workspace):
    scorer = shutil.copytree(scorer, tmp_path / "scorer")
    path = write_sweep(tmp_path, scorer, {"train.steps": 2, "train.lr": 0.02})
    run_here(path, "--name", "mine")
    if edited == "file":
        write_sweep(tmp_path, scorer, {"train.steps": 2, "train.lr": 0.03})
    elif edited == "scorer":
        (scorer / "config.json").write_text((scorer / "config.json").read_text() + "\n")
    else:
        write_corpus(tmp_path / "corpus.txt", 201)
    out = [] if command == "show" else ["--out", tmp_path / "out"]
    code, output, errors = langdit_here(command, path, *out)
    change = {
        "file": "train.lr was 0.02 and is 0.03",
        "scorer": "the contents of eval.scorer have changed",
        "corpus": "the contents of data.source have changed",
    }
    assert code == 2
    assert output == ""
    assert change[edited] in errors
    assert "the nearest study, mine" in errors
    assert langdit_here(command, "mine", *out)[0] == 0


def test_a_name_means_one_study_after_workspaces_are_copied_together(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, {"train.steps": 2})
    run_here(path, "--name", "m", "--set", "train.lr=0.02")
    run_here(path, "--name", "m", "--set", "train.lr=0.03", "--workspace", tmp_path / "other")
    shutil.copytree(tmp_path / "other", workspace, dirs_exist_ok=True)
    first, second = (study["name"] for study in listed_studies())
    for words in (["show", "m"], ["rm", "m", "--yes"], ["status", "m"], ["sweep", "run", "m"]):
        code, _, errors = langdit_here(*words)
        assert code == 2
        assert f"\n  {first}: " in errors
        assert f"\n  {second}: " in errors
    before = shown(second)
    assert langdit_here("rm", first, "--yes")[0] == 0
    assert shown(second) == before
    assert load(workspace, "m").runs["train.lr"].tolist() == [0.03]


def test_a_study_cannot_be_removed_between_two_rounds(tmp_path, scorer, workspace, monkeypatch):
    answers = []
    save_study = sweep_runner.save_study

    def meddling(opened, study):
        if study.plans[0].rounds:
            answers.append(langdit_here("rm", "mine", "--yes"))
        return save_study(opened, study)

    monkeypatch.setattr(sweep_runner, "save_study", meddling)
    run_here(write_sweep(tmp_path, scorer, {"train.steps": 2}, until=ONE_MORE_SEED, **TWO_RUNGS), "--name", "mine")
    ((code, _, errors),) = answers
    assert code == 2
    assert "is running" in errors
    assert listed_studies()[0]["done"] == 6


def test_every_study_has_a_report_of_its_own(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, {"train.steps": 2})
    names = ["lr", "lr+", "LR", "学习率", "消融"]
    pages = []
    for name in names:
        run_here(path, "--name", name)
        pages.append(langdit_here("report", name)[1].strip())
    assert len({page.casefold() for page in pages}) == len(names)
    assert len(list(workspace.glob("reports/*/report.html"))) == len(names)


def test_an_export_leaves_a_users_own_file(tmp_path, scorer, workspace):
    run_here(write_sweep(tmp_path, scorer, {"train.steps": 2}), "--name", "mine")
    (tmp_path / "out").mkdir()
    pd.DataFrame({"mine": [1]}).to_parquet(tmp_path / "out" / "samples.parquet")
    code, _, errors = langdit_here("export", "mine", "--out", tmp_path / "out")
    assert code == 2
    assert "samples.parquet is not from an export" in errors
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["samples.parquet"]


def test_a_divergence_holds_only_for_studies_that_reach_its_step(tmp_path, scorer, workspace, monkeypatch):
    step = TrainStep.step

    def diverging_at_10(self, number, tokens):
        metrics = step(self, number, tokens)
        return metrics | {"train/loss": metrics["train/loss"] * math.inf} if number == 10 else metrics

    monkeypatch.setattr(TrainStep, "step", diverging_at_10)
    path = write_sweep(tmp_path, scorer)
    run_here(path, "--name", "long", expect=1)
    before = shown("long")

    run_here(path, "--set", "train.stop_at=8", "--set", "eval.steps=8", "--name", "pilot")

    assert load(workspace, "pilot").runs["status"].tolist() == ["done"]
    assert "infinite at step 10" in before
    assert shown("long") == before


THREE_RUNGS = {"ladder": {"R1": {}, "R2": {"train.lr": 0.2}, "R3": {"train.lr": 0.1}}}


def exported_runs(folder, *words):
    code, _, errors = langdit_here("export", *words, "--out", folder)
    assert code == 0, errors
    return load(folder).runs


def test_a_name_with_options_means_that_study_and_no_fuller_one(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, **THREE_RUNGS)
    run_here(path, "--name", "whole")
    run_here(path, "--only", "R1,R2", "--name", "part", "--retrain", "R2")
    own = load(workspace, "part").runs["folder"].tolist()

    assert exported_runs(tmp_path / "out", "part", "--set", "report.margin=5%")["folder"].tolist() == own
    errors = run_here("part", "--only", "R3", "--retrain", "R3", expect=2)[1]
    assert "is the study whole, not part" in errors
    with pytest.raises(InputError, match="retrained R2 seed 1"):
        load(workspace, ["whole", "part"])


def test_a_file_means_a_study_that_ran_the_variants_which_are_asked_for(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, **THREE_RUNGS)
    run_here(path, "--only", "R1,R2", "--name", "one")
    run_here(path, "--only", "R3", "--name", "two")
    before = figures("two", tmp_path / "two")

    run_here("one", "--retrain", "R2")

    assert exported_runs(tmp_path / "out", path, "--only", "R1,R2")["status"].tolist() == ["done", "done"]
    assert langdit_here("rm", "one", "--yes")[0] == 0
    assert_unchanged("two", before, tmp_path / "two")


def test_retraining_under_a_new_name_leaves_the_first_study(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer)
    run_here(path)
    (first,) = [study["name"] for study in listed_studies()]
    before = figures(first, tmp_path / "out")

    run_here(path, "--name", "again", "--retrain", "R1")

    assert_unchanged(first, before, tmp_path / "out")
    assert f"the new name of the study {first}" in run_here(path, "--name", "renamed")[1]


def test_more_seeds_in_the_file_leave_the_study_that_had_rounds(tmp_path, scorer, workspace):
    until = ONE_MORE_SEED | {"max_seeds": 4}
    run_here(write_sweep(tmp_path, scorer, **TWO_RUNGS, until=until))

    run_here(write_sweep(tmp_path, scorer, **TWO_RUNGS | {"seeds": [1, 2, 3]}))

    assert [study["runs"] for study in listed_studies()] == [8, 6]


def test_rounds_outlive_a_resource_flag_and_an_edit(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, **TWO_RUNGS, until=ONE_MORE_SEED)
    run_here(path, "--set", "resources.threads=1")

    run_here(write_sweep(tmp_path, scorer, {"report.margin": "5%"}, **TWO_RUNGS))

    assert [study["runs"] for study in listed_studies()] == [6, 6]


def test_an_edited_file_does_not_fall_back_on_a_study_with_options(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer)
    run_here(path)
    run_here(path, "--set", "train.lr=0.1")
    write_sweep(tmp_path, scorer, {"train.lr": 0.2})

    code, _, errors = langdit_here("show", path)

    assert code == 2
    assert "train.lr was" in errors


def test_status_of_a_sweep_that_was_split_by_seeds(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, seeds=[1, 2])
    run_here(path, "--seeds", "1")
    run_here(path, "--seeds", "2")
    assert "2 of 2 done" in langdit_here("status", path)[1]

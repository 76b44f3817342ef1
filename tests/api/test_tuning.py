"""`tune`: the search on made-up results, and the command on real runs."""

import json
import math
import shutil
import warnings

import pandas as pd
import pytest

import langdit
from langdit.api.summary import next_round, summarise
from langdit.config.adaptive import Round
from langdit.evaluation.model_evaluator import ModelEvaluator
from langdit.sweep.planner import Overrides, plan_sweeps
from langdit.workspace.workspace import Workspace
from tests.api.test_until import interrupted_in, planned
from tests.support import langdit_here, listed_studies, run_here, shown, write_sweep
from tests.synthetic import fill, noise, plant, table_of

LADDER = "scale: smoke\nseeds: [5, 6]\nladder: {A: {}, B: {model.depth: 3}}\n"
TUNE = "tune: {train.lr: {factor: 2, seeds: [1, 2], max_values: 6}}\n"
TWO_RUNGS = {"ladder": {"R1": {}, "R2": {"model.norm": "rms"}}, "seeds": [5, 6]}
TINY_SEARCH = {"train.lr": {"factor": 3, "seeds": [1], "max_values": 4}}


def bowl(best):
    """A NELBO with its minimum at each variant's best rate, and a GenPPL that would choose the lowest rate."""

    def truth(run, seed, *_):
        rate = run.settings["train.lr"]
        distance = math.log(rate / best[run.base_variant, run.size] if run.size else rate / best[run.base_variant])
        return {"y": 3 + rate + noise(run.variant, seed), "nelbo": 2 + distance**2}

    return truth


def tuned(folder, text, truth, diverges=lambda run: False, **options):
    """Follows the rounds to their end, with made-up results."""
    (folder / "sweep.yaml").write_text(text)
    (plan,) = plan_sweeps([str(folder / "sweep.yaml")], Overrides(**options))
    workspace = Workspace(folder / "runs")
    while True:
        fill(workspace, plan, lambda run, *rest: None if diverges(run) else truth(run, *rest))
        for run in filter(diverges, plan.runs):
            workspace.find_run(run).update_state(diverged_at=1)
        summary = summarise(workspace, plan)
        if not (added := next_round(summary)):
            return summary
        plan = plan.with_round(added)


def test_each_variant_walks_to_its_own_best_by_nelbo_and_only_then_runs_its_seeds(tmp_path):
    summary = tuned(tmp_path, LADDER + TUNE, bowl({"A": 0.005, "B": 0.021}))
    plan = summary.plan
    assert plan.tried_values == {"A": {0.0025, 0.005, 0.01}, "B": {0.0025, 0.005, 0.01, 0.02, 0.04}}
    assert [(each.tried, each.chosen) for each in plan.rounds] == [
        ({"B": 0.02}, {"A": 0.005}),
        ({"B": 0.04}, {}),
        ({}, {"B": 0.02}),
    ]
    compared = {(run.variant, run.seed, run.settings["train.lr"]) for run in plan.runs if not run.tuning_for}
    assert compared == {("A", 5, 0.005), ("A", 6, 0.005), ("B", 5, 0.02), ("B", 6, 0.02)}
    assert {run.seed for run in plan.runs if run.tuning_for} == {1, 2}
    row = summary.contrasts.query("metric == 'gen_ppl'").iloc[0]
    assert (row["variant"], row["baseline"], row["n"]) == ("B", "A", 2)
    assert row["estimate"] == pytest.approx(0.015 + sum(noise("B", s) - noise("A", s) for s in (5, 6)) / 2)
    assert set(summary.seeds["seed"]) == {5, 6}
    assert summary.warnings == []
    assert "0.005 for A; 0.02 for B" in summary.sentences[-1]
    assert "0.005 for A; 0.02 for B" in " ".join(table_of(summary, "table4").notes)
    a, b = table_of(summary, "tuning").rows
    assert (a["Chosen"], a["0.005"], a["0.02"], b["Chosen"]) == ("0.005", "2.000", "", "0.02")
    assert b["0.01"] == f"{2 + math.log(0.01 / 0.021) ** 2:.3f}"


def test_a_search_that_reaches_its_cap_at_an_end_warns(tmp_path):
    summary = tuned(tmp_path, LADDER + TUNE, bowl({"A": 1e-9, "B": 0.005}))
    assert len(summary.plan.tried_values["A"]) == 6
    assert summary.plan.chosen_values["A"] == 0.005 / 16
    (warning,) = summary.warnings
    assert "still at an end of the search, the lowest value tried: 0.0003125 for A." in warning


def test_one_diverged_run_makes_a_value_the_worst(tmp_path):
    def diverges(run):
        return run.settings["train.lr"] >= 0.02 and run.seed == 2

    summary = tuned(tmp_path, LADDER + TUNE, bowl({"A": 0.02, "B": 0.005}), diverges)
    assert summary.plan.chosen_values == {"A": 0.01, "B": 0.005}
    assert table_of(summary, "tuning").rows[0]["0.02"] == "diverged"
    assert summary.warnings == []


def test_a_search_of_diverged_values_goes_downward_and_never_chooses_one(tmp_path):
    def diverges(run):
        return run.base_variant == "B" or run.settings["train.lr"] > 0.002

    summary = tuned(tmp_path, LADDER + TUNE, bowl({"A": 0.005}), diverges)
    assert summary.plan.chosen_values == {"A": 0.00125}
    assert min(summary.plan.tried_values["B"]) == 0.005 / 16
    assert not [run for run in summary.plan.runs if run.variant == "B"]
    assert summary.warnings == ["B diverged at every value of train.lr that was tried, so none is best."]


def test_a_failed_run_holds_its_search_up_and_is_named(tmp_path):
    (tmp_path / "sweep.yaml").write_text(LADDER + TUNE)
    workspace, plan = plant(tmp_path / "runs", tmp_path / "sweep.yaml", lambda run, seed, *_: None if seed == 2 else 3)
    workspace.find_run(plan.runs[1]).update_state(fault="failed", cause="the disk is full.")
    summary = summarise(workspace, plan)
    assert next_round(summary) is None
    assert summary.warnings == ["The search waits for A,lr=0.0025 seed 2, which failed: the disk is full."]
    assert [table_of(summary, "tuning").rows[0][value] for value in ("0.0025", "0.005")] == ["failed", "–"]


def test_values_that_tie_end_the_walk_at_the_variants_own(tmp_path):
    summary = tuned(tmp_path, LADDER + "tune: train.clip", lambda *_: 3)
    assert summary.plan.tried_values["A"] == {0.5, 1, 2}
    assert summary.plan.chosen_values == {"A": 1, "B": 1}


def test_each_size_has_its_own_search_from_the_variants_own_value(tmp_path):
    text = "scale: smoke\nladder: {A: {}, B: {train.lr: 0.1}}\nsizes: {s: {model.width: 16}, m: {}}\n" + TUNE
    best = {("A", "s"): 0.01, ("A", "m"): 0.0025, ("B", "s"): 0.1, ("B", "m"): 0.05}
    plan = tuned(tmp_path, text, bowl(best)).plan
    assert plan.chosen_values == {f"{name},size={size}": value for (name, size), value in best.items()}
    assert plan.tried_values["B,size=s"] == {0.05, 0.1, 0.2}


def test_added_seeds_pass_over_those_of_the_search_and_run_at_the_best(tmp_path):
    text = LADDER + "tune: {train.lr: {seeds: [7, 9]}}\nuntil: {within: 0.0001%, max_seeds: 4}"
    summary = tuned(tmp_path, text, bowl({"A": 0.01, "B": 0.005}))
    assert summary.plan.all_seeds == (5, 6, 8, 10)
    assert [run.settings["train.lr"] for run in summary.plan.runs if run.variant == "A"] == [0.01] * 4
    assert "after 2 round(s)" in summary.sentences[-1]


@pytest.mark.parametrize(
    ("setting", "start", "value"),
    [("train.lr", "1.2e-3", 3e-4), ("train.lr", "3e-4", 6e-4), ("train.warmup", "10", 5), ("train.clip", "2", 1.0)],
)
def test_a_tuned_run_is_the_very_run_that_setting_its_value_gives(setting, start, value, tmp_path):
    plan = planned(tmp_path, f"{LADDER}set: {{{setting}: {start}}}\ntune: {setting}")
    chosen = plan.with_round(Round(chosen={"A": value, "B": value}))
    plain = planned(tmp_path, f"{LADDER}set: {{{setting}: {value}}}")
    compared = [run for run in chosen.runs if not run.tuning_for]
    assert [(run.run_id, run.settings) for run in compared] == [(run.run_id, run.settings) for run in plain.runs]


def test_a_search_stops_short_of_invalid_values_and_at_the_step_that_tables_read(tmp_path):
    plan = planned(
        tmp_path, LADDER + "set: {model.dropout: 0.3, eval.steps: [10, 40], report.step: 10}\ntune: model.dropout"
    )
    assert max(plan.variants["A"].search.values) == 0.6
    assert {(run.last_step, run.evaluated_steps) for run in plan.runs} == {(10, (10,))}


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("tune: {train.lr: {seeds: [1, 43]}}", [], ":2: tune: seed 43 is also one of the study's seeds"),
        ("tune: train.lr", ["--seeds", "2,3"], ":2: tune: seed 2 is also"),
        ("tune: {train.lr: {seeds: [1, 1]}}", [], ":2: seeds: duplicate seed 1"),
        ("tune: {train.lr: {seeds: []}}", [], ":2: seeds is empty"),
        ("tune: {train.lr: {factor: 1}}", [], ":2: tune.train.lr.factor"),
        ("tune: {train.lr: {max_values: 2}}", [], ":2: tune.train.lr.max_values"),
        ("tune: {train.lr: {max_value: 5}}", [], "Did you mean 'max_values'?"),
        ("tune: {train: {lr: {factor: 2}}}", [], "Name the setting in full"),
        ("tune: {train.lr: [1e-3, 3e-3]}", [], ":2: tune.train.lr: expected 'key: value' entries"),
        ("tune: train.rl", [], ":2: tune: R1 has no setting 'train.rl'. Did you mean 'train.lr'?"),
        ("tune: {train.lr: {}, train.clip: {}}", [], "a sweep tunes one setting"),
        ("tune: train.lr\ngrid: {train.lr: [1, 2]}", [], ":2: tune: the grid also sets train.lr"),
        ("tune: eval.samples", [], "no setting of training"),
        ("tune: train.weight_decay", [], "must be a number above 0, and in R1 it is 0.0"),
        ("tune: model.norm", [], "must be a number above 0"),
        ("tune: train.steps", [], "a larger budget would pass for a gain"),
        ("tune: model.depth", [], "a larger budget would pass for a gain"),
        ("tune: train.schedule_lr\nrungs: {M: {train.lr: 1}}", ["--set", "train.stop_at=1"], "before its first"),
        (
            "tune: train.lr\nvariants: {more: {from: R1, set: {train.continue_from: {variant: R1, step: 9}}}}",
            [],
            "more continues from R1",
        ),
        (
            "tune: train.schedule_lr\nvariants: {m: {from: R1, set: {formulation.name: masked}}}",
            [],
            "cannot be tuned in m: it has no effect there",
        ),
    ],
)
def test_a_slip_is_refused_at_its_line(text, flags, expected, tmp_path, workspace):
    (tmp_path / "sweep.yaml").write_text(f"ladder: ladder\n{text}")
    code, _, errors = langdit_here("sweep", "plan", tmp_path / "sweep.yaml", *flags)
    assert code == 2
    assert expected in errors


@pytest.mark.parametrize(
    ("grid", "best", "expected"),
    [
        ("train.lr: [1e-3, 2e-3, 4e-3]", 1, "The best lr is at an end of the grid, its highest value, for A,lr=0.004"),
        ("train.lr: [2e-3, 1e-5, 4e-3]", 1e-9, "its lowest value, for A,lr=1e-05 and B,lr=1e-05."),
        ("train.lr: [2e-3, 1e-3, 4e-3]", 2e-3, None),
        ("train.lr: [1e-3, 2e-3, 4e-3], train.weight_decay: [0, 0.1], model.norm: [rms, layer]", 2e-3, None),
    ],
)
def test_a_plain_grid_warns_when_its_best_is_at_an_end(grid, best, expected, tmp_path):
    (tmp_path / "sweep.yaml").write_text(f"{LADDER}grid: {{{grid}}}")
    warnings = summarise(*plant(tmp_path / "runs", tmp_path / "sweep.yaml", bowl({"A": best, "B": best}))).warnings
    assert len(warnings) == bool(expected)
    assert all(expected in warning for warning in warnings)


def test_the_plan_counts_the_search_and_the_seeds_that_wait_for_it(workspace):
    plan = json.loads(langdit_here("sweep", "plan", "tuning", "--only", "R1,R7", "--json")[1])
    assert sum(bool(run["tuning_for"]) for run in plan["runs"]) == 2 * 3 * 2
    assert [run["run_id"] for run in plan["runs"] if not run["tuning_for"]] == [None] * 6
    (search,) = plan["tune"]
    assert search["tried"]["R7"] == [0.0025, 0.005, 0.01]
    assert search["runs"] == 2 * 4 * 2
    assert "18 distinct run(s), 0 done" in langdit_here("sweep", "plan", "tuning", "--only", "R1,R7")[1]


def best_by_hand(tables):
    runs = tables.runs.query("role == 'tuning'").merge(tables.evaluations[["run_id", "nelbo"]], on="run_id")
    return runs.sort_values("nelbo").groupby("tuning_for")["train.lr"].first().to_dict()


def test_the_command_resumes_its_search_and_every_output_shows_it(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, **TWO_RUNGS, tune=TINY_SEARCH)
    errors = run_here(path, expect=130, scheduler=interrupted_in(2))[1]
    assert "round 1: The best train.lr is at an end, so the search goes on to 0.027 for R1 and R2" in errors
    assert "Provisional" not in errors
    (study,) = listed_studies()
    assert (study["done"], study["runs"]) == (7, 12)
    assert "The seeds of R1 and R2 have not run yet" in shown(path)
    assert "waits for its search" in langdit_here("status", path)[1]
    assert langdit_here("report", path, "--out", tmp_path / "early")[0] == 0

    output, errors = run_here(path)
    assert "1 run(s) to do, 7 done already" in errors
    assert "round 1" not in errors
    assert "Nothing to train: 12 run(s)" in run_here(study["name"])[1]
    assert len(listed_studies()) == 1
    tables = langdit.analysis.load(workspace)
    compared = tables.runs.query("role == 'rung'")
    assert set(compared["seed"]) == {5, 6}
    assert dict(zip(compared["variant"], compared["train.lr"], strict=True)) == best_by_hand(tables)
    assert shown(path).strip() == shown(study["name"]).strip() == output.strip()
    with pytest.warns(UserWarning, match="still at an end"):
        assert "its own best train.lr" in langdit.analysis.ladder_table(tables).to_markdown()
    assert langdit_here("report", path, "--out", tmp_path / "out")[0] == 0
    assert set(pd.read_csv(tmp_path / "out" / "contrasts.csv")["n"]) == {2}
    assert (tmp_path / "out" / "figures" / "tiny-tuning.png").exists()
    assert "own best train.lr" in (tmp_path / "out" / "tables" / "tiny-compact.tex").read_text()

    wider = json.loads(langdit_here("sweep", "plan", path, "--seeds", "5,6,7", "--within", "1%", "--json")[1])
    assert wider["tune"][0]["chosen"] == best_by_hand(tables)
    assert [run["seed"] for run in wider["runs"] if run["status"] != "done"] == [7, 7]
    assert wider["forecast"]["seeds"] > 2

    before = shown(study["name"])
    path.write_text(path.read_text().replace("max_values: 4", "max_values: 3"))
    assert "'tune:' has changed" in langdit_here("show", path)[2]
    assert "leaves out" not in run_here(path)[0]
    assert langdit_here("rm", listed_studies()[1]["name"], "--yes")[0] == 0
    assert shown(study["name"]) == before
    assert langdit_here("rm", study["name"], "--yes")[0] == 0
    assert list((workspace / "trials").glob("*-seed*")) == []


def test_a_value_without_a_finite_bound_has_diverged_and_fails_nothing(tmp_path, scorer, workspace, monkeypatch):
    likelihood = ModelEvaluator.likelihood

    def overflowing(self, evaluation):
        is_too_fast = self._model.spec.train.lr > 0.005
        return likelihood(self, evaluation) | ({"nelbo": math.inf} if is_too_fast else {})

    monkeypatch.setattr(ModelEvaluator, "likelihood", overflowing)
    path = write_sweep(tmp_path, scorer, seeds=[5], tune=TINY_SEARCH)
    output = run_here(path)[0]
    assert "0.003 for R1" in output
    assert "diverged" in output
    assert "Nothing to train" in run_here(path)[1]
    shutil.rmtree(workspace)
    assert "its search found no train.lr" in run_here(path, "--set", "train.lr=1", expect=1)[1]


def test_retraining_a_variant_repeats_its_search_and_chooses_again(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, seeds=[5], tune={"train.lr": {"seeds": [1], "max_values": 3}})
    output = run_here(path)[0]
    first = {folder.name for folder in (workspace / "trials").glob("*-seed*")}
    again, errors = run_here(path, "--retrain", "R1")
    assert errors.index("3 run(s) to do") < errors.index("seeds run at the best") < errors.index("1 run(s) to do")
    second = {folder.name for folder in (workspace / "trials").glob("*-seed*")}
    assert len(first) == len(second) == 4
    assert not first & second
    assert again == output
    assert "Nothing to train: 4 run(s)" in run_here(path)[1]


def test_after_retraining_a_search_takes_up_no_older_run(tmp_path, scorer, workspace, monkeypatch):
    likelihood = ModelEvaluator.likelihood

    def best_at(rate):
        def planted(self, evaluation):
            return likelihood(self, evaluation) | {"nelbo": 1 + abs(math.log(self._model.spec.train.lr / rate))}

        monkeypatch.setattr(ModelEvaluator, "likelihood", planted)

    best_at(0.006)
    run_here(write_sweep(tmp_path, scorer, seeds=[5], name="plain"))
    path = write_sweep(tmp_path, scorer, seeds=[5], tune={"train.lr": {"seeds": [1], "max_values": 3}})
    assert "0.006 for R1" in run_here(path, "--name", "searched")[0]
    best_at(0.003)
    assert "0.003 for R1" in run_here("searched", "--retrain", "R1")[0]
    assert langdit.analysis.load(workspace, "searched").evaluations.query("seed == 5")["nelbo"].tolist() == [1]
    assert "Nothing to train: 4 run(s)" in run_here("searched")[1]


def test_a_later_subset_leaves_the_other_variants_runs_current(tmp_path, scorer, workspace):
    path = write_sweep(
        tmp_path, scorer, **TWO_RUNGS | {"seeds": [5]}, tune={"train.lr": {"seeds": [1], "max_values": 4}}
    )
    run_here(path)
    assert "leaves out results of the same sweep at seed 5," in run_here(path, "--only", "R1", "--seeds", "7")[0]
    with warnings.catch_warnings(action="error", category=UserWarning):
        runs = langdit.analysis.load(workspace).runs.query("role == 'rung'")
    assert set(zip(runs["variant"], runs["seed"], strict=True)) == {("R1", 5), ("R2", 5), ("R1", 7)}

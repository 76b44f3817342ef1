"""Rounds of seeds and samples: their rule on made-up results, and the command on real runs."""

import json
import math

import numpy as np
import pandas as pd
import pytest

from langdit.api.summary import summarise
from langdit.config.adaptive import Round
from langdit.stats.adaptive import next_round
from langdit.stats.intervals import estimate, judge, pooled
from langdit.sweep.planner import Overrides, plan_sweeps
from langdit.workspace.rounds import add_round, record_rule, with_rounds
from langdit.workspace.workspace import Workspace
from tests.analysis.synthetic import fill, noise, plant
from tests.support import InProcessScheduler, langdit_here, run_here, write_sweep

LADDER = "scale: smoke\nseeds: [1, 5, 2]\nladder: {A: {}, B: {model.depth: 3}, C: {model.depth: 4}}\n"
TWO_RUNGS = {"ladder": {"R1": {}, "R2": {"model.norm": "rms"}}, "seeds": [1, 2]}


def narrowed(folder, text, truth):
    folder.mkdir(exist_ok=True)
    (folder / "sweep.yaml").write_text(text)
    workspace, sweep = plant(folder / "runs", folder / "sweep.yaml", truth)
    summary = summarise(workspace, sweep)
    while added := next_round(summary.sweep, summary.study, summary.headlines, sweep.until):
        summary = summarise(*fill(workspace, add_round(workspace, summary.sweep, added), truth))
    return summary


def half_widths(summary):
    return [(each.row["pooled_ci_high"] - each.row["pooled_ci_low"]) / 2 for each in summary.headlines]


def test_seeds_go_to_the_families_that_need_them_whatever_the_effects(tmp_path):
    text = LADDER + "variants: {noisy: {from: A, set: {model.depth: 5}}}\nuntil: {within: 3%}"
    summaries = []
    for effect in (0, 0.5):

        def truth(variant, seed, *_, effect=effect):
            return effect * variant.spec.model.depth + (0.025 if variant.name == "noisy" else 0.001) * (-1) ** seed

        summaries.append(narrowed(tmp_path / str(effect), text, truth))
    without, with_effects = summaries
    assert without.sweep.rounds == with_effects.sweep.rounds
    assert without.sweep.seed_counts == {"A": 6, "B": 3, "C": 3, "noisy": 6}
    assert without.sweep.all_seeds == (1, 5, 2, 6, 7, 8)
    assert 0.02 < max(half_widths(without)) <= math.log(1.03)
    assert without.findings[-1].startswith("Every headline interval is within ±3%, after 3 round(s)")


def test_samples_are_doubled_while_their_error_is_most_of_the_variance(tmp_path):
    def truth(variant, seed, step, evaluation):
        losses = 3 + 0.5 * np.random.default_rng([variant.rung, seed]).normal(size=evaluation.samples)
        return {"y": losses.mean(), "rows": [{"nll_sum": loss} for loss in losses]}

    settings = "set: {eval.steps: [50%, 100%]}\nuntil: {within: 0.1%, max_samples: 50, max_seeds: 4}"
    summary = narrowed(tmp_path, LADDER + settings, truth)
    assert [(each.samples.get("A"), each.seeds.get("A")) for each in summary.sweep.rounds] == [
        (32, None),
        (50, None),
        (None, 4),
    ]
    assert summary.study.history("A").groupby("step")["samples"].max().to_dict() == {20: 16, 40: 50}
    assert "The cap of 4 seeds is reached" in summary.findings[-1]


def test_a_diverged_seed_counts_toward_the_cap_and_a_parent_gets_its_seed(tmp_path):
    child = "{from: A, compare: false, versus: [B], set: {train.continue_from: {variant: base, step: 20}}}"
    variants = f"variants: {{base: {{from: A, compare: false, set: {{train.lr: 0.1}}}}, child: {child}}}\n"
    text = LADDER + variants + "until: {within: 1%, max_seeds: 5}"
    summary = narrowed(
        tmp_path, text, lambda v, seed, *_: None if seed == 6 else noise(seed) * 99 * (v.name == "child")
    )
    assert summary.sweep.seed_counts == {"A": 3, "B": 5, "C": 3, "base": 5, "child": 5}
    assert summary.overview.rows[-1]["Seeds"] == "4 of 5"


def reopened(folder, text, **choices):
    (folder / "sweep.yaml").write_text(text)
    (sweep,) = plan_sweeps([str(folder / "sweep.yaml")], Overrides(**choices))
    return with_rounds(Workspace(folder / "runs"), sweep)


def test_a_damaged_round_is_decided_again(tmp_path):
    workspace, sweep = Workspace(tmp_path / "runs"), reopened(tmp_path, LADDER)
    workspace.create()
    rounds = [Round(within="", widest="", half_width="", seeds=dict.fromkeys("ABC", seeds)) for seeds in (4, 5, 6)]
    for added in rounds:
        sweep = add_round(workspace, sweep, added)
    next(tmp_path.glob("runs/rounds/*/round-0002.json")).write_bytes(b"")
    with pytest.warns(UserWarning, match="round-0002.json is damaged"):
        sweep = reopened(tmp_path, LADDER)
    assert sweep.seed_counts == dict.fromkeys("ABC", 4)
    assert add_round(workspace, sweep, rounds[1]).seed_counts == dict.fromkeys("ABC", 6)


def test_rounds_outlive_an_added_or_removed_variant_but_not_a_changed_one(tmp_path):
    workspace, sweep = Workspace(tmp_path / "runs"), reopened(tmp_path, LADDER)
    workspace.create()
    for added in ({"seeds": dict.fromkeys("ABC", 4)}, {"samples": dict.fromkeys("ABC", 32)}):
        sweep = add_round(workspace, sweep, Round(within="", widest="", half_width="", **added))
    edited = LADDER.replace("C: {model.depth: 4}", "D: {model.depth: 5}")
    sweep = reopened(tmp_path, edited)
    assert sweep.seed_counts == {"A": 4, "B": 4, "D": 3}
    assert {run.variant: run.evaluations[0].samples for run in sweep.runs} == dict.fromkeys("ABD", 32)
    add_round(workspace, sweep, Round(within="", widest="", half_width="", seeds={"D": 4}))
    assert reopened(tmp_path, edited).seed_counts == {"A": 4, "B": 4, "D": 4}
    assert reopened(tmp_path, LADDER).seed_counts == {"A": 4, "B": 4, "C": 4}
    assert not reopened(tmp_path, LADDER.replace("depth: 3", "depth: 6")).rounds


def test_the_outcome_claims_no_more_than_was_measured(tmp_path):
    def outcome(text, **choices):
        return summarise(workspace, reopened(tmp_path, LADDER + text, **choices)).findings[-1]

    workspace, rule = Workspace(tmp_path / "runs"), "until: {within: 0.001%, max_seeds: 3}"
    _, sweep = fill(workspace, reopened(tmp_path, LADDER + rule, within="0.002%"), lambda v, s, *_: noise(v.name, s))
    record_rule(workspace, sweep, sweep.until)
    assert "are within ±0.002%" in outcome(rule)
    assert "The cap of 3 seeds is reached" in outcome("")
    assert outcome(rule.replace("3", "4")).endswith("--within 0.002% goes on.")
    assert outcome(rule, within="9%").startswith("Every headline interval is within ±9%")
    assert outcome(rule, within="9%", only="A,B").startswith("Every headline interval shown here is within")
    assert "nothing to compare" in outcome(rule, within="9%", only="A")
    text, workspace = "set: {eval.steps: [50%, 100%]}", Workspace(tmp_path / "early")
    fill(workspace, reopened(tmp_path, LADDER + text), lambda v, s, step, _: noise(v.name, s) if step == 20 else None)
    assert "at a step that no run has reached" in outcome(text, within="9%")


def test_stopping_on_width_keeps_the_family_wise_error_and_stopping_on_a_finding_does_not():
    weights, by_width, by_finding = np.eye(7)[1:] - np.eye(7)[:-1], [], []
    for y in np.random.default_rng(0).normal(size=(600, 7, 24)):
        stages = [pooled([estimate(each) for each in weights @ y[:, :n]], weights) for n in range(3, 25)]
        wrong = [any(each.finding != "open" for each in judge(stage, 0)) for stage in stages]
        narrow = [max(each.high - each.low for each in stage) / 2 < 1.2 for stage in stages]
        by_width.append(wrong[narrow.index(True) if any(narrow) else -1])
        by_finding.append(any(wrong))
    assert np.mean(by_width) < 0.06
    assert np.mean(by_finding) > 0.12


def test_the_plan_shows_the_most_that_it_can_cost(workspace):
    plan = json.loads(langdit_here("sweep", "plan", "ladder", "--within", "3%", "--json")[1])
    (most,) = plan["until"]
    assert (most["runs"], most["samples"]) == (7 * 7, 70 * (4096 + 2 * 64) - 21 * (640 + 2 * 64))
    assert most["flops"] == pytest.approx(7 / 3 * sum(run["flops"] for run in plan["runs"]))
    assert "adds at most 49 run(s)" in langdit_here("sweep", "plan", "ladder", "--within", "3%")[1]


def interrupted_in(session):
    """A scheduler that is interrupted after one run of the command's given session."""

    class Interrupted(InProcessScheduler):
        sessions = 0

        def send(self, plan):
            type(self).sessions += 1
            self.attempts = 0
            super().send(plan)

        def attempt(self, plan):
            self.attempts += 1
            if (self.sessions, self.attempts) == (session, 2):
                raise KeyboardInterrupt
            return super().attempt(plan)

    return Interrupted


def reported(path, out):
    assert langdit_here("report", path, "--out", out)[0] == 0
    return pd.read_csv(out / "contrasts.csv").query("metric == 'gen_ppl'").iloc[0]


def test_the_command_resumes_its_rounds_and_the_report_records_them(tmp_path, scorer, workspace):
    until = {"within": "50%", "max_seeds": 4, "max_samples": 6}
    path = write_sweep(tmp_path, scorer, {"train.lr": 0.05}, **TWO_RUNGS, until=until)
    errors = run_here(path, "--within", "0.001%", expect=130, scheduler=interrupted_in(2))[1]
    assert errors.index("R2 seed 1: done") < errors.index("Provisional") < errors.index("R1 seed 2: done")
    assert "Adding seed 3 for every variant. That costs 2 run(s)" in errors
    output, errors = run_here(path, "--within", "0.001%")
    assert ("1 run(s) to do, 5 done already" in errors, "round 1" in errors, "round 2" in errors) == (True, False, True)
    assert "The cap of 4 seeds is reached" in output
    assert "Nothing to train: 8 run(s)" in run_here(path, "--within", "0.001%")[1]
    assert reported(path, tmp_path / "out")["n"] == 4
    rounds = (tmp_path / "out" / "tables" / "tiny-rounds.md").read_text()
    assert ("seed 4 for every variant" in rounds, "half-width is 0.001% or less" in rounds) == (True, True)


def test_a_report_keeps_its_results_while_samples_are_added(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, **TWO_RUNGS)
    run_here(path)
    added = Round(within="±1%", widest="R2 vs R1", half_width="±9%", samples={"R1": 12, "R2": 12})
    add_round(Workspace(workspace), *plan_sweeps([str(path)]), added)
    assert "only to evaluate" in run_here(path, expect=130, scheduler=interrupted_in(1))[1]
    assert reported(path, tmp_path / "out")[["samples", "n"]].tolist() == [6, 2]
    run_here(path)
    assert reported(path, tmp_path / "out")[["samples", "n"]].tolist() == [12, 2]

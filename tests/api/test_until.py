"""Rounds of seeds and samples: their rule on made-up results, and the command on real runs."""

import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from langdit.api.study_lookup import find_sweeps
from langdit.api.study_update import save_study
from langdit.api.summary import next_round, summarise
from langdit.config.adaptive import Round
from langdit.stats.adaptive import more_seeds
from langdit.sweep.planner import Overrides, plan_sweeps
from langdit.workspace.studies.equivalence import with_rounds_of
from langdit.workspace.workspace import Workspace
from tests.stats import simulation
from tests.support import InProcessScheduler, langdit_here, record_study, run_here, write_sweep
from tests.synthetic import fill, noise, plant, table_of

LADDER = "scale: smoke\nseeds: [1, 5, 2]\nladder: {A: {}, B: {model.depth: 3}, C: {model.depth: 4}}\n"
TWO_RUNGS = {"ladder": {"R1": {}, "R2": {"model.norm": "rms"}}, "seeds": [1, 2]}


def with_round(plan, added):
    return replace(plan, rounds=(*plan.rounds, added))


def narrowed(folder, text, truth):
    folder.mkdir(exist_ok=True)
    (folder / "sweep.yaml").write_text(text)
    workspace, sweep = plant(folder / "runs", folder / "sweep.yaml", truth)
    summary = summarise(workspace, sweep)
    while added := next_round(summary):
        summary = summarise(*fill(workspace, with_round(summary.plan, added), truth))
    return summary


def half_widths(summary):
    return [each.pooled.half_width for each in summary.findings.headlines]


def test_seeds_go_to_the_contrasts_that_need_them_whatever_the_effects(tmp_path):
    text = LADDER + "variants: {noisy: {from: A, set: {model.depth: 5}}}\nuntil: {within: 3%}"
    summaries = []
    for effect in (0, 0.5):

        def truth(variant, seed, *_, effect=effect):
            return (
                effect * variant.settings["model.depth"]
                + (0.025 if variant.variant == "noisy" else 0.001) * (-1) ** seed
            )

        summaries.append(narrowed(tmp_path / str(effect), text, truth))
    without, with_effects = summaries
    assert without.plan.rounds == with_effects.plan.rounds
    assert without.plan.seed_counts == {"A": 6, "B": 3, "C": 3, "noisy": 6}
    assert without.plan.all_seeds == (1, 5, 2, 6, 7, 8)
    assert 0.02 < max(half_widths(without)) <= math.log(1.03)
    assert without.sentences[-1].startswith("Every headline interval is within ±3%, after 3 round(s)")


def test_a_noisy_rung_gets_seeds_with_its_neighbours_and_the_tables_say_so(tmp_path):
    def truth(run, seed, *_):
        return 3 + noise(run.variant, seed, scale=0.001) + 0.1 * (run.variant == "R3") * (-1) ** seed

    summary = narrowed(tmp_path, "ladder: ladder\nscale: smoke\nuntil: {within: 3%, max_seeds: 5}", truth)
    assert summary.plan.seed_counts == {"R1": 3, "R2": 5, "R3": 5, "R4": 5, "R5": 3, "R6": 3, "R7": 3}
    assert [row["Seeds"] for row in summary.overview.rows] == ["3", "3", "5", "5", "3", "3", "3"]
    assert table_of(summary, "table4").rows[1]["GenPPL/byte"].endswith("(5 seeds)")
    assert [row["Added"] for row in table_of(summary, "rounds").rows] == [
        "seed 45 for R2, R3 and R4",
        "seed 46 for R2, R3 and R4",
    ]
    assert "The cap of 5 seeds is reached" in summary.sentences[-1]


def test_the_side_that_is_behind_catches_up_first_and_the_cap_holds():
    counts = {"A": 3, "B": 5, "C": 5, "D": 6, "E": 6}
    assert more_seeds(counts, ["AB"], cap=6) == {"A": 4}
    assert more_seeds(counts, ["AB", "BC", "DE"], cap=6) == {"A": 4, "B": 6, "C": 6}


def test_samples_are_doubled_while_their_error_is_most_of_the_variance(tmp_path):
    def truth(variant, seed, step, evaluation):
        losses = 3 + 0.5 * np.random.default_rng([variant.rung, seed]).normal(size=evaluation.samples)
        return {"y": losses.mean(), "rows": [{"nll_sum": loss} for loss in losses]}

    settings = "set: {eval.steps: [50%, 100%]}\nuntil: {within: 0.1%, max_samples: 50, max_seeds: 4}"
    summary = narrowed(tmp_path, LADDER + settings, truth)
    assert [(each.samples.get("A"), each.seeds.get("A")) for each in summary.plan.rounds] == [
        (32, None),
        (50, None),
        (None, 4),
    ]
    assert {each.step: each.highest["samples"] for each in summary.findings.history["A"]} == {20: 16, 40: 50}
    assert "The cap of 4 seeds is reached" in summary.sentences[-1]


def test_a_diverged_seed_counts_toward_the_cap_and_a_parent_gets_its_seed(tmp_path):
    child = "{from: A, compare: false, versus: [B], set: {train.continue_from: {variant: base, step: 20}}}"
    variants = f"variants: {{base: {{from: A, compare: false, set: {{train.lr: 0.1}}}}, child: {child}}}\n"
    text = LADDER + variants + "until: {within: 1%, max_seeds: 5}"
    summary = narrowed(
        tmp_path, text, lambda v, seed, *_: None if seed == 6 else noise(seed) * 99 * (v.variant == "child")
    )
    assert summary.plan.seed_counts == {"A": 3, "B": 5, "C": 3, "base": 5, "child": 5}
    assert summary.overview.rows[-1]["Seeds"] == "4 of 5"


def planned(folder, text):
    (folder / "sweep.yaml").write_text(text)
    (plan,) = plan_sweeps([str(folder / "sweep.yaml")])
    return plan


def test_rounds_outlive_an_added_removed_or_renamed_variant_but_not_a_changed_one(tmp_path):
    stored = planned(tmp_path, LADDER)
    for added in ({"seeds": dict.fromkeys("ABC", 4)}, {"samples": dict.fromkeys("ABC", 32)}, {"seeds": {"B": 5}}):
        stored = with_round(stored, Round(within="", widest="", half_width="", **added))

    def edited(old, new):
        return with_rounds_of(stored, planned(tmp_path, LADDER.replace(old, new)))

    other = edited("C: {model.depth: 4}", "D: {model.depth: 5}")
    assert other.seed_counts == {"A": 4, "B": 5, "D": 3}
    assert other.sample_counts == dict.fromkeys("ABD", 32)
    assert edited("B:", "E:").seed_counts == {"A": 4, "E": 5, "C": 4}
    swapped = edited("B: {model.depth: 3}, C:", "C: {model.depth: 3}, B:")
    assert swapped.seed_counts == {"A": 4, "C": 5, "B": 4}
    assert edited("depth: 3", "depth: 6").rounds == ()


def test_of_two_commands_on_one_study_the_one_that_is_ahead_decides_the_rounds(tmp_path):
    workspace = Workspace(tmp_path / "runs")
    plan = planned(tmp_path, LADDER)
    record_study(workspace, plan)
    (behind,) = workspace.studies.all()
    grown = with_round(plan, Round(within="", widest="", half_width="", seeds=dict.fromkeys("ABC", 4)))
    save_study(workspace, behind.model_copy(update={"plans": (grown,)}))
    assert len(save_study(workspace, behind).runs) == 12


def test_the_outcome_claims_no_more_than_was_measured(tmp_path):
    def outcome(text, **options):
        (tmp_path / "sweep.yaml").write_text(LADDER + text)
        ((_, plan),) = find_sweeps(workspace, [str(tmp_path / "sweep.yaml")], Overrides(**options))
        return summarise(workspace, plan).sentences[-1]

    workspace = Workspace(tmp_path / "runs")
    rule = "until: {within: 0.001%, max_seeds: 3}"
    fill(workspace, planned(tmp_path, LADDER + rule.replace("0.001", "0.002")), lambda v, s, *_: noise(v.variant, s))
    assert "are within ±0.002%" in outcome(rule)
    assert "The cap of 3 seeds is reached" in outcome("")
    assert outcome(rule.replace("3", "4")).endswith("--within 0.002% goes on.")
    assert outcome(rule, within="9%").startswith("Every headline interval is within ±9%")
    assert outcome(rule, within="9%", only="A,B").startswith("Every headline interval shown here is within")
    assert "nothing to compare" in outcome(rule, within="9%", only="A")
    text, workspace = "set: {eval.steps: [50%, 100%]}", Workspace(tmp_path / "early")
    fill(workspace, planned(tmp_path, LADDER + text), lambda v, s, step, _: noise(v.variant, s) if step == 20 else None)
    assert "at a step that no run has reached" in outcome(text, within="9%")


def test_stopping_on_width_keeps_the_family_wise_error_and_stopping_on_a_finding_does_not():
    error, _ = simulation.adding_seeds("equal", 250, target=1.5)
    assert error < 0.06
    assert simulation.stopping_at_a_finding(150) > 0.12


def test_the_plan_shows_the_most_that_it_can_cost(workspace):
    plan = json.loads(langdit_here("sweep", "plan", "ladder", "--within", "3%", "--json")[1])
    (most,) = plan["until"]
    assert most["runs"] == 7 * 7
    assert most["samples"] == 70 * (4096 + 2 * 64) - 21 * (640 + 2 * 64)
    assert most["flops"] == pytest.approx(7 / 3 * sum(run["flops"] for run in plan["runs"]))
    assert "adds at most 49 run(s)" in langdit_here("sweep", "plan", "ladder", "--within", "3%")[1]


def interrupted_in(session):
    """A scheduler that is interrupted after one run of the command's given session."""

    class Interrupted(InProcessScheduler):
        sessions = 0

        def send(self, job):
            type(self).sessions += 1
            self.attempts = 0
            super().send(job)

        def attempt(self, job):
            self.attempts += 1
            if (self.sessions, self.attempts) == (session, 2):
                raise KeyboardInterrupt
            return super().attempt(job)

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
    assert "1 run(s) to do, 5 done already" in errors
    assert "round 1" not in errors
    assert "round 2" in errors
    assert "The cap of 4 seeds is reached" in output
    assert "Nothing to train: 8 run(s)" in run_here(path, "--within", "0.001%")[1]
    assert reported(path, tmp_path / "out")["n"] == 4
    rounds = (tmp_path / "out" / "tables" / "tiny-rounds.md").read_text()
    assert "seed 4 for every variant" in rounds
    assert "half-width is 0.001% or less" in rounds


@pytest.mark.slow
def test_a_report_keeps_its_results_while_samples_are_added(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, **TWO_RUNGS)
    run_here(path)
    added = Round(within="±1%", widest="R2 vs R1", half_width="±9%", samples={"R1": 12, "R2": 12})
    opened = Workspace(workspace)
    (study,) = opened.studies.all()
    save_study(opened, study.model_copy(update={"plans": (with_round(study.plans[0], added),)}))
    assert "only to evaluate" in run_here(path, expect=130, scheduler=interrupted_in(1))[1]
    assert reported(path, tmp_path / "out")[["samples", "n"]].tolist() == [6, 2]
    run_here(path)
    assert reported(path, tmp_path / "out")[["samples", "n"]].tolist() == [12, 2]

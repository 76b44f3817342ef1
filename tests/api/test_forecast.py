"""Planning: the seeds that a width needs, the rates behind the hours, and `--budget`."""

import json
import math
from itertools import count

import numpy as np
import pytest
from scipy import stats

import langdit
from langdit.api import budget
from langdit.api.budget import finishing_time
from langdit.api.durations import DurationEstimator
from langdit.api.summary import summarise
from langdit.stats.forecast import seeds_needed
from langdit.stats.intervals import estimate, with_fixed_error
from langdit.values import parse_duration
from tests.api.test_until import TWO_RUNGS, planned
from tests.support import InProcessScheduler, langdit_here, listed_studies, run_here, write_sweep
from tests.synthetic import plant

PAIR = "scale: smoke\nseeds: [1, 2, 3]\nladder: {A: {}, B: {model.depth: 3}}\n"
DIFFERENCES = {1: 0.05, 2: -0.05, 3: 0.0}


def by_hand(std, half_width):
    return next(n for n in count(3) if stats.t.ppf(0.975, n - 1) * std / math.sqrt(n) <= half_width)


def planted(folder, workspace, text=PAIR, effect=0.0):
    (folder / "sweep.yaml").write_text(text)

    def truth(run, seed, *_):
        return 3 + (effect + DIFFERENCES[seed]) * (run.variant != "A") if seed in DIFFERENCES else None

    return plant(workspace, folder / "sweep.yaml", truth)


def plan_json(*words):
    code, output, errors = langdit_here("sweep", "plan", *words, "--json")
    assert code == 0, errors
    return json.loads(output)


@pytest.mark.parametrize("half_width", [0.2, 0.05, 0.02, 0.003])
def test_the_seeds_are_the_fewest_that_give_the_width(half_width):
    needed = seeds_needed(estimate(DIFFERENCES.values()), half_width)
    larger = 2 / stats.chi2.ppf(0.2, 2)
    assert larger == pytest.approx(4.5, abs=0.02)
    assert (needed.likely, needed.pessimistic) == (by_hand(0.05, half_width), by_hand(0.05 * larger**0.5, half_width))


def test_the_pessimistic_figure_is_enough_four_times_in_five():
    source = np.random.default_rng(0)
    truly_needed = by_hand(1, 0.1)
    enough = [seeds_needed(estimate(source.normal(size=3)), 0.1).pessimistic >= truly_needed for _ in range(1000)]
    assert np.mean(enough) == pytest.approx(0.8, abs=0.035)


def test_no_seed_narrows_an_error_that_all_seeds_share():
    today = with_fixed_error(estimate(DIFFERENCES.values()), 0.02)
    assert seeds_needed(today, 0.03, 0.02).likely == math.inf
    needed = seeds_needed(today, 0.045, 0.02).likely
    widths = [stats.t.ppf(0.975, n - 1) * math.sqrt(0.05**2 / n + 0.02**2) for n in (needed - 1, needed)]
    assert widths[0] > 0.045 >= widths[1]


@pytest.mark.parametrize(("within", "reachable"), [("2%", False), ("5%", True), ("50%", True)])
@pytest.mark.parametrize("effect", [0, 1])
def test_the_plan_forecasts_seeds_and_measured_hours_whatever_the_effect(
    within, reachable, effect, tmp_path, workspace
):
    planted(tmp_path, workspace, effect=effect)
    words = tmp_path / "sweep.yaml", "--within", within
    forecast = plan_json(*words)["forecast"]
    seeds = by_hand(0.05, math.log1p(float(within[:-1]) / 100))
    assert (forecast["seeds"], forecast["reachable"]) == (seeds, reachable)
    assert forecast["hours"] * 3600 == pytest.approx((seeds - 3) * 2 * (1 + 1))  # Each took 1 s, and 1 s to evaluate.
    assert forecast["pessimistic_hours"] * 3600 == pytest.approx((forecast["pessimistic_seeds"] - 3) * 4)
    output = langdit_here("sweep", "plan", *words)[1]
    assert ("The cap of 10 seeds cannot reach it" in output) == (not reachable)
    assert (f"would take about {seeds} seeds" in output) == (seeds > 3)


def test_there_is_no_forecast_without_a_variance(tmp_path, workspace):
    assert "forecast" not in plan_json("ladder", "--within", "5%")
    planted(tmp_path, workspace, PAIR.replace("1, 2, 3", "1"))
    forecast = plan_json(tmp_path / "sweep.yaml", "--within", "5%")["forecast"]
    assert (forecast["seeds"], forecast["hours"], forecast["reachable"]) == (None, None, None)
    assert (
        "1 comparison(s) without an interval"
        in langdit_here("sweep", "plan", tmp_path / "sweep.yaml", "--within", "5%")[1]
    )


def test_sides_that_cannot_be_compared_and_a_sweep_without_results_are_not_within_the_width(tmp_path, workspace):
    planted(tmp_path, workspace, PAIR.replace("model.depth: 3", "eval.samples: 32"))
    assert plan_json(tmp_path / "sweep.yaml", "--within", "50%")["forecast"]["reachable"] is None
    planted(tmp_path, workspace)
    forecast = plan_json(tmp_path / "sweep.yaml", "ladder", "--within", "50%")["forecast"]
    assert (forecast["hours"], forecast["reachable"]) == (None, None)


def test_sweeps_that_share_their_runs_share_their_hours(tmp_path, workspace):
    planted(tmp_path, workspace)
    (tmp_path / "twin.yaml").write_text(PAIR)
    alone = plan_json(tmp_path / "sweep.yaml", "--within", "2%")["forecast"]
    both = plan_json(tmp_path / "sweep.yaml", tmp_path / "twin.yaml", "--within", "2%")["forecast"]
    assert both["hours"] == pytest.approx(alone["hours"])
    assert len(both["contrasts"]) == 2


@pytest.mark.parametrize(("max_samples", "reachable"), [(16, False), (32, False), (4096, None)])
def test_a_width_that_more_samples_may_give_is_not_called_out_of_reach(max_samples, reachable, tmp_path, workspace):
    def truth(run, seed, _, evaluation):
        losses = 0.5 * np.random.default_rng([run.rung, seed]).normal(size=evaluation.samples)
        return {"y": 3, "rows": [{"nll_sum": 3 + loss} for loss in losses - losses.mean()]}

    (tmp_path / "sweep.yaml").write_text(PAIR + f"until: {{within: 3%, max_samples: {max_samples}}}")
    plant(workspace, tmp_path / "sweep.yaml", truth)
    forecast = plan_json(tmp_path / "sweep.yaml")["forecast"]
    assert forecast["seeds"] > 100
    assert forecast["reachable"] is reachable
    assert ("may reach it all the same" in langdit_here("sweep", "plan", tmp_path / "sweep.yaml")[1]) == (
        reachable is None
    )


def test_an_evaluation_is_charged_for_its_new_samples_and_not_priced_by_an_unlike_one(tmp_path):
    opened, plan = planted(tmp_path, tmp_path / "runs")
    larger = plan.runs[0].with_samples(64)
    assert DurationEstimator(opened).left(larger) == pytest.approx((0, 3))
    assert DurationEstimator(opened).whole(larger) == pytest.approx((1, 4))
    with_ode = planned(tmp_path, PAIR + "set: {eval.ode_rows: 8}").runs[0]
    assert DurationEstimator(opened).whole(with_ode).evaluation is None


def test_a_diverged_seed_adds_to_the_forecast(tmp_path, workspace):
    opened, plan = planted(tmp_path, workspace, PAIR.replace("2, 3]", "2, 3, 4]"))
    for run in plan.runs[-2:]:
        opened.find_run(run).update_state(diverged_at=1)
    forecast = plan_json(tmp_path / "sweep.yaml", "--within", "5%")["forecast"]
    assert forecast["seeds"] == by_hand(0.05, math.log(1.05)) + 1


@pytest.mark.parametrize(("rule", "width"), [("", 2), ("until: {within: 4%}", 4), ("until: {within: 40%}", 2)])
def test_an_open_finding_gives_its_seeds_for_the_rules_width_or_else_the_margin(rule, width, tmp_path):
    sentence = summarise(*planted(tmp_path, tmp_path / "runs", PAIR + rule)).sentences[0]
    assert f"A width of ±{width}% would take about {by_hand(0.05, math.log1p(width / 100))} seeds" in sentence


def test_hours_come_from_like_runs_and_the_plan_says_where_each_rate_came_from(tmp_path, workspace):
    _, measured = planted(tmp_path, workspace)
    variants = (
        "variants: {twin: {from: A, set: {train.lr: 1, train.steps: 400}}, wide: {from: A, set: {model.width: 256}}}"
    )
    path = tmp_path / "other.yaml"
    path.write_text(PAIR + variants)
    runs = {run["variant"]: run for run in plan_json(path)["runs"]}
    assert [runs[name]["hours"] * 3600 for name in ("A", "B", "twin")] == pytest.approx([1, 1, 10])
    assert runs["twin"]["evaluation_hours"] * 3600 == pytest.approx(1)
    assert runs["wide"]["hours"] * 3600 == pytest.approx(runs["wide"]["flops"] / 45e9)
    for run in runs.values():
        assert run["flops_per_s"] == pytest.approx(run["flops"] / run["hours"] / 3600)
    output = langdit_here("sweep", "plan", path)[1]
    slowest, fastest = (f"{run.training_flops / 1e9:.3g}" for run in measured.variants.values())
    assert f"of A, B and twin rest on {slowest} to {fastest} GFLOP/s a worker (measured" in output
    assert "The hours of wide rest on 45 GFLOP/s a worker (assumed" in output
    for other in ("resources.device=cuda", "resources.threads=2", "train.batch=64"):
        assert plan_json(path, "--set", other)["runs"][0]["rate_source"].startswith("assumed")
    assert plan_json(path, "--set", "resources.tokens_per_s=1024")["runs"][0]["hours"] * 3600 == pytest.approx(40)


def test_a_run_counts_for_the_resources_that_trained_it_not_those_that_its_study_now_asks_for(tmp_path):
    opened, plan = planted(tmp_path, tmp_path / "runs")
    for run in plan.runs:
        opened.find_run(run).update_state(
            attempts=[{"trains": True, "time": 0, "device_name": "Some GPU", "workers": 4}]
        )
    assert DurationEstimator(opened).rate(plan.runs[0]).source.startswith("assumed")
    on_gpus = planned(tmp_path, PAIR + "set: {resources: {device: cuda, workers: 4}}").runs[0]
    assert DurationEstimator(opened).rate(on_gpus).source.endswith("on Some GPU")
    assert DurationEstimator(opened).whole(on_gpus) == pytest.approx((4, 4))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("2h", 7200), ("1h30m", 5400), ("90 min", 5400), ("1.5 Hours", 5400), ("3d", 259200), ("45s", 45)],
)
def test_a_budget_is_read_as_people_write_it(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["2", "0h", "-1h", "soon", "2 months", "1:30", ""])
def test_a_budget_without_a_clear_meaning_is_refused(text, workspace):
    assert "expected a time above 0 with its unit" in run_here("ladder", "--budget", text, expect=2)[1]
    assert not workspace.exists()


def test_runs_share_the_places_that_are_free():
    assert finishing_time([4, 4, 4], 2) == 8
    assert finishing_time([9, 2, 2, 2], 2) == 9
    assert finishing_time([3, 5], 1) == 8


def test_planned_runs_that_are_far_over_the_budget_are_refused_before_any_starts(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, {"resources.tokens_per_s": 0.1, "resources.parallel": 1}, **TWO_RUNGS)
    errors = run_here(path, "--budget", "2h", expect=2)[1]
    assert "the 4 run(s) that are planned already would take about 8.5 h, with 1 run(s) at a time" in errors
    assert listed_studies() == []
    path = write_sweep(tmp_path, scorer)
    assert "rests on an assumed rate and is only minutes over" in run_here(path, "--budget", "1s")[1]
    assert "Raise the budget" in run_here(path, "--budget", "1s", "--seeds", "1,2", expect=2)[1]


@pytest.fixture
def slow_runs(monkeypatch):
    """A scheduler whose runs take 100 s each on the budget's clock, and the settings under which plans know that."""
    clock = [0]
    monkeypatch.setattr(budget, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))

    class Slow(InProcessScheduler):
        def attempt(self, job):
            clock[0] += 100
            return super().attempt(job)

    return Slow, {"resources.tokens_per_s": 12 * 8 * 8 / 100, "resources.parallel": 1}


def test_no_round_starts_that_would_end_later_and_the_same_command_goes_on(tmp_path, scorer, workspace, slow_runs):
    scheduler, settings = slow_runs
    path = write_sweep(tmp_path, scorer, settings, **TWO_RUNGS, until={"within": "0.001%", "max_samples": 6})
    output, errors = run_here(path, "--budget", "790s", scheduler=scheduler)
    assert listed_studies()[0]["done"] == listed_studies()[0]["runs"] == 6
    assert "The cap is 10" in errors
    assert "The budget of 790s has 3 min left, so tiny stops: its next round would take about 4 min" in output
    assert "Left open: R2 vs R1 (±" in output
    run_here(path, "--budget", "5min", scheduler=scheduler)
    assert [study["done"] for study in listed_studies()] == [8]
    result = langdit.run(path, budget="1s", debug=True)
    assert "Left open: R2 vs R1" in result.left_open[0]
    assert result.left_open[0] in repr(result)


def test_a_budget_stops_a_search_and_says_whose_seeds_are_left(tmp_path, scorer, workspace, slow_runs):
    scheduler, settings = slow_runs
    path = write_sweep(tmp_path, scorer, settings, seeds=[5, 6], tune={"train.lr": {"seeds": [1], "max_values": 3}})
    output = run_here(path, "--budget", "450s", scheduler=scheduler)[0]
    assert "Left open: the seeds of R1." in output
    assert [(study["done"], study["runs"]) for study in listed_studies()] == [(3, 5)]
    assert "Left open" not in run_here(path, "--budget", "450s", scheduler=scheduler)[0]
    assert [study["done"] for study in listed_studies()] == [5]

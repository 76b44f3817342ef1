"""The compute multiplier, on planted power laws."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

from langdit.api.summary import summarise
from langdit.stats.multipliers import fieller
from tests.stats import simulation
from tests.support import langdit_here
from tests.synthetic import noise, plant, table_of

LADDER = "scale: smoke\nseeds: [1, 2, 3, 4]\nladder: {A: {}, B: {model.depth: 3}}\n"
SIZES = "sizes: {m: {}, s: {model.width: 16}, l: {model.width: 64}}\n"


def flops(run):
    return run.step_flops * run.last_step


def power_law(multiplier, slope=-0.1, spread=0.002):
    """B at some FLOPs does as well as A does at so many times those."""

    def truth(run, seed, *_):
        worth = flops(run) * (multiplier if run.settings["model.depth"] == 3 else 1)
        return 6 + slope * math.log(worth) + noise(run.variant, seed, scale=spread)

    return truth


def summary_of(folder, text, truth):
    (folder / "sweep.yaml").write_text(text)
    return summarise(*plant(folder / "runs", folder / "sweep.yaml", truth))


def headline_rows(summary):
    return summary.multipliers.query("metric == 'gen_ppl_byte'").set_index("size")


def test_the_interval_is_the_ratios_that_a_t_test_accepts():
    source = np.random.default_rng(0)
    b = -1 + 0.2 * source.normal(size=5)
    d = 0.5 * b + 0.1 * source.normal(size=5)
    value, low, high = fieller(d, b)

    def excess(ratio):
        return stats.ttest_1samp(d - ratio * b, 0).pvalue - 0.05

    assert value == pytest.approx(d.mean() / b.mean())
    assert (low, high) == pytest.approx((optimize.brentq(excess, -9, value), optimize.brentq(excess, value, 9)))
    assert fieller(d, b - b.mean() + 0.01) is None
    assert fieller(d, b, shared_error=0.1).high > high


@pytest.mark.parametrize("seeds", [3, 6])
def test_planted_power_laws_give_no_bias_and_full_coverage(seeds):
    given, bias, coverage = simulation.multipliers(seeds, trials=1500)
    assert given > 0.97
    assert abs(bias) < 0.01
    assert 0.935 < coverage < 0.965


def test_the_report_gives_the_planted_multiplier_though_the_variant_costs_more(tmp_path, workspace):
    truth = power_law(1.3)
    (tmp_path / "sweep.yaml").write_text(LADDER + SIZES)
    opened, plan = plant(workspace, tmp_path / "sweep.yaml", truth)
    assert langdit_here("report", tmp_path / "sweep.yaml", "--out", tmp_path / "out")[0] == 0
    table = pd.read_csv(tmp_path / "out" / "tables" / "multipliers.csv")
    assert list(table)[:7] == ["variant", "baseline", "size", "metric", "multiplier", "ci_low", "ci_high"]
    rows = table.query("metric == 'gen_ppl_byte'").set_index("size")
    assert rows["multiplier"].tolist() == pytest.approx([1.3] * 3, rel=0.03)

    baselines = [plan.variants[f"A,size={size}"] for size in "sml"]
    a, b = plan.variants["A,size=m"], plan.variants["B,size=m"]
    x = np.log(list(map(flops, baselines)))
    slopes = [stats.linregress(x, [truth(each, seed) for each in baselines]).slope for seed in plan.seeds]
    ends = np.exp(fieller([truth(b, seed) - truth(a, seed) for seed in plan.seeds], slopes)) * flops(a) / flops(b)
    assert flops(b) > 1.2 * flops(a)
    assert rows.loc["m", ["multiplier", "ci_low", "ci_high"]].tolist() == pytest.approx(ends)
    sentence = f"At size=m, B does as well as A with 1.3× the compute ({ends[1]:.1f}× to {ends[2]:.1f}×)."
    assert any(sentence in text for text in summarise(opened, plan).sentences)
    assert (tmp_path / "out" / "figures" / "sweep-compute.png").exists()


def test_the_slope_is_that_of_the_nearest_three_sizes_which_may_differ_in_steps_alone(tmp_path):
    def truth(run, seed, *_):
        steps = run.last_step
        return 3 - 0.1 * math.log(min(steps, 400)) - 0.3 * math.log(max(steps / 400, 1)) - 0.03 * (run.rung - 1)

    sizes = "sizes: {a: {train.steps: 100}, b: {train.steps: 200}, c: {train.steps: 400}, d: {train.steps: 800}}"
    text = "scale: smoke\nseeds: [1, 2]\nladder: {A: {}, B: {model.norm: rms}}\n" + sizes
    found = headline_rows(summary_of(tmp_path, text, truth))["multiplier"]
    assert found.tolist() == pytest.approx(np.exp([0.3, 0.3, 0.15, 0.15]))


@pytest.mark.parametrize(
    ("truth", "lacking", "why"),
    [
        (power_law(1.2, slope=0), "sml", "do not show that the baseline gains"),
        (power_law(1.2, slope=0.1), "sml", "gets worse with more compute"),
        (power_law(2.5), "l", "over twice the most FLOPs that ran"),
        (power_law(0.25), "s", "under half the fewest FLOPs that ran"),
        (lambda run, seed, *_: power_law(1.2)(run, seed) if seed == 1 else None, "sml", "it takes two seeds"),
        (lambda run, *rest: None if run.variant == "B,size=m" else power_law(1.2)(run, *rest), "m", "has no result"),
    ],
)
def test_where_the_rule_gives_no_value_every_output_says_why(truth, lacking, why, tmp_path):
    summary = summary_of(tmp_path, LADDER + SIZES, truth)
    rows = headline_rows(summary)
    without = rows[rows["multiplier"].isna()]
    assert set(without.index) == set(lacking)
    assert without[["ci_low", "ci_high"]].isna().all(axis=None)
    assert without["reason"].str.contains(why).all()
    assert any(
        text.startswith(f"No compute multiplier for {len(lacking)} of") and why in text for text in summary.sentences
    )
    assert sum(why in row["Remark"] for row in table_of(summary, "multipliers").rows[:3]) == len(lacking)


def test_a_gain_that_gave_up_diversity_says_so_beside_its_multiplier(tmp_path):
    def truth(run, seed, *_):
        return {"y": power_law(1.2)(run, seed), "entropy": 4 - run.rung + noise(run.variant, seed, "entropy")}

    summary = summary_of(tmp_path, LADDER + SIZES, truth)
    assert headline_rows(summary)["flag"].str.startswith("lower entropy").all()
    assert any("×), but the gain comes with lower entropy" in text for text in summary.sentences)
    assert "lower entropy" in table_of(summary, "multipliers").rows[0]["Remark"]


def test_sizes_that_are_sampled_otherwise_give_no_slope_and_two_sizes_no_multiplier(tmp_path):
    summary = summary_of(tmp_path, LADDER + SIZES.replace("64}", "64, eval.nfe: 16}"), power_law(1.2))
    assert set(headline_rows(summary)["reason"]) == {"the baseline's sizes are not evaluated alike"}
    assert summary_of(tmp_path, LADDER + "sizes: {m: {}, s: {model.width: 16}}", power_law(1.2)).multipliers.empty


def test_best_grid_values_have_multipliers_and_a_crossings_terms_say_that_they_have_none(tmp_path):
    def truth(run, *rest):
        return {
            "y": power_law(1.2)(run, *rest),
            "nelbo": abs(run.settings["model.width"] * run.settings["train.lr"] - 3),
        }

    found = summary_of(tmp_path, LADDER + SIZES + "grid: {train.lr: [0.05, 0.2]}\ncrossing: {deep: [B]}", truth)
    rows = headline_rows(found)
    assert rows.query("family == 'tuned'")["multiplier"].tolist() == pytest.approx([1.2] * 3, rel=0.05)
    assert set(rows.query("family == 'factorial'")["reason"]) == {"a term of a crossing has no one baseline"}

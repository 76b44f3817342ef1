"""The pooled interval and the findings, against formulas and by seeded simulation."""

import math
import statistics

import numpy as np
import pytest
from scipy import stats

from langdit.analysis import ladder_table, load
from langdit.api.summary import summarise
from langdit.stats.intervals import estimate, judge, p_negligible, pooled
from tests.stats import simulation
from tests.stats.simulation import LADDER, REMOVALS, intervals
from tests.synthetic import noise, plant, table_of

CROSSING = np.array([[-1, -1, 1, 1], [-1, 1, -1, 1], [1, -1, -1, 1]]) / 2
TRIALS = 1000


def plain_rule(weights, y, sampling_errors):
    """(mean, standard error, df) of each contrast, as the manual words the rule."""
    differences = [
        [value for value in sum(w * runs for w, runs in zip(row, y, strict=True) if w) if not math.isnan(value)]
        for row in weights
    ]
    squares = sum((a @ b) ** 2 / (a @ a) / (b @ b) for a in weights for b in weights)
    typical = statistics.median(
        statistics.variance(d) / (row @ row) / (stats.chi2.median(len(d) - 1) / (len(d) - 1))
        for d, row in zip(differences, weights, strict=True)
    )
    found = []
    for d, row, error in zip(differences, weights, sampling_errors, strict=True):
        df = len(d) - 1
        own = statistics.variance(d)
        candidates = [own, error**2]
        spare = min(df * len(weights) ** 2 / squares, 5) - df
        if spare > 1e-9:
            candidates.append(typical * (row @ row))
            df += spare * min(1, candidates[-1] / own)
        found.append((statistics.mean(d), math.sqrt(max(candidates) / len(d)), df))
    return found


@pytest.mark.parametrize("weights", [LADDER, LADDER[:2], LADDER[:1], REMOVALS, CROSSING], ids=lambda w: str(w.shape))
@pytest.mark.parametrize("counts", [[2], [3], [5], [6], [2, 3, 4, 8]], ids=str)
def test_the_rule_equals_a_plain_version(weights, counts):
    random = np.random.default_rng([len(weights), *counts])
    y = random.normal(size=(weights.shape[1], 8)) * random.lognormal(size=(weights.shape[1], 1))
    for row in y:
        row[random.choice(counts) :] = np.nan
    errors = random.uniform(0, 3, len(weights))
    ours = pooled(intervals(y, "paired", weights), weights, errors)
    for result, (mean, error, df) in zip(ours, plain_rule(weights, y, errors), strict=True):
        assert result.df == pytest.approx(df)
        assert (result.low, result.high) == pytest.approx(stats.t.interval(0.95, df, mean, error))
        assert result.p == pytest.approx(2 * stats.t.sf(abs(mean) / error, df))


@pytest.mark.parametrize(("weights", "seeds"), [(LADDER[:1], 3), (LADDER[:1] / 3, 2), (LADDER, 6)])
def test_one_contrast_or_six_seeds_keep_the_paired_interval(weights, seeds):
    y = np.random.default_rng(1).normal(size=(7, seeds))
    assert intervals(y, "pooled", weights) == intervals(y, "paired", weights)


def test_a_bad_run_widens_only_its_own_contrast_however_bad_it_is():
    y = np.random.default_rng(1).normal(size=(7, 3))
    y[0, 1] = 15
    bad = intervals(y)
    y[0, 1] = 1500
    worse = intervals(y)
    assert worse[1:] == bad[1:]
    assert worse[0].df == pytest.approx(2, abs=1e-4)


def test_a_contrast_with_one_seed_has_no_interval_and_no_part_in_the_pool():
    y = np.random.default_rng(1).normal(size=(7, 3))
    y[6, 1:] = np.nan
    *others, single = intervals(y)
    assert math.isnan(single.low)
    assert others == intervals(y, weights=LADDER[:5])


def test_seeds_that_agree_exactly_get_the_pool_or_else_no_width():
    y = np.random.default_rng(1).normal(size=(7, 3))
    y[:2] = [[0], [1]]
    assert intervals(y)[0].half_width > 0.1
    assert intervals(y)[0].df == 5
    assert [each.half_width for each in intervals(np.ones((7, 3)))] == [0] * 6


@pytest.mark.parametrize(
    ("rule", "case", "expected"), [("paired", "equal", 0.21), ("pooled", "equal", 0.56), ("pooled", "bad runs", 0.48)]
)
def test_power_for_an_effect_of_three_standard_deviations(rule, case, expected):
    assert simulation.power(case, TRIALS, rule) == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("weights", [LADDER, REMOVALS], ids=["ladder", "removals"])
@pytest.mark.parametrize("case", ["equal", "random walk", "noisy middle"])
def test_family_wise_error_and_coverage(weights, case):
    error, coverage = simulation.without_effects(case, TRIALS, weights=weights)
    assert error < 0.05
    assert coverage > 0.91


def test_rare_bad_runs_make_few_false_findings_but_cost_coverage():
    error, coverage = simulation.without_effects("bad runs", TRIALS)
    assert error < 0.05
    assert 0.73 < coverage < 0.87


def test_an_effect_at_the_margin_is_rarely_called_negligible():
    y = 0.002 * simulation.draw("equal", TRIALS) + 0.02 * np.arange(7)[:, None]
    wrong = [any(found.finding == "negligible" for found in judge(intervals(each), 0.02)) for each in y]
    assert 0 < np.mean(wrong) < 0.05


def test_the_equivalence_test_equals_two_one_sided_tests():
    values = [0.004, 0.011, -0.002, 0.009]
    sides = [
        stats.ttest_1samp(values, -0.02, alternative="greater"),
        stats.ttest_1samp(values, 0.02, alternative="less"),
    ]
    assert p_negligible(estimate(values), 0.02) == pytest.approx(max(test.pvalue for test in sides))


def headline(summary, family):
    rows = summary.contrasts.query("metric == 'gen_ppl_byte' and family == @family")
    return rows.set_index(["variant", "baseline"])


@pytest.mark.parametrize(
    ("margin", "expected"),
    [
        ("2%", ["lower", "negligible", "higher", "negligible", "open", "open"]),
        ("0.5%", ["lower", "lower", "higher", "open", "open", "open"]),
    ],
)
def test_the_four_findings(margin, expected, tmp_path):
    levels = np.cumsum([3, -0.1, -0.011, 0.05, 0.0035, 0, 0])

    def truth(run, seed, *_):
        if run.rung > 5 and seed > 1:
            return None
        return levels[run.rung - 1] + 0.002 * (-1) ** (seed + run.rung)

    options = {"scale": "smoke", "seeds": "1,2,3,4,5,6", "assignments": [f"report.margin={margin}"]}
    assert headline(summarise(*plant(tmp_path, "ladder", truth, **options)), "ladder")["finding"].tolist() == expected


def test_the_paired_interval_is_a_setting_and_the_released_columns_do_not_move(tmp_path):
    def truth(run, seed, *_):
        return 3 - 0.06 * (run.rung > 3) + noise(run.variant, seed, scale=0.01)

    by_default, paired = (
        summarise(*plant(tmp_path, "ladder", truth, scale="smoke", assignments=overrides))
        for overrides in ([], ["report.interval=paired"])
    )
    same = by_default.contrasts.columns.drop(["finding", "interval", "p_negligible_holm", "needs", "flag"])
    assert by_default.contrasts[same].equals(paired.contrasts[same])
    for summary, prefix, finding in ((by_default, "pooled_", "lower"), (paired, "", "open*")):
        row = headline(summary, "ladder").loc["R4", "R3"]
        shown = summary.overview.rows[3]
        assert row["p_holm"] > 0.05
        assert shown["Finding"] == finding
        assert f"[{math.expm1(row[f'{prefix}ci_low']):+.1%}, " in shown["GenPPL/byte"]
        has_a_star = any(each["Finding"] == "open*" for each in summary.overview.rows)
        assert any("correct" in text for text in summary.sentences) == has_a_star
        assert summary.overview.notes[0].startswith("* Open") == has_a_star


def test_aliases_and_repeated_contrasts_stay_out_of_the_pool(tmp_path):
    plain = "ladder: {A: {}}\nseeds: [1, 2, 3]\nscale: smoke\nvariants:\n"
    plain += "  B: {from: A, set: {model.depth: 3}}\n  C: {from: A, set: {model.depth: 4}}\n"
    aliased = plain + "  same: {from: A, match: {parameters: A, by: model.depth}, versus: [B]}\n"
    found = []
    for text in (plain, aliased):
        (tmp_path / "sweep.yaml").write_text(text)
        planted = plant(
            tmp_path / "runs", tmp_path / "sweep.yaml", lambda run, seed, *_: noise(run.variant_key, seed, scale=0.05)
        )
        found.append(headline(summarise(*planted), "control"))
    columns = ["pooled_ci_low", "pooled_ci_high", "pooled_df"]
    assert found[1].loc[found[0].index, columns].to_numpy() == pytest.approx(found[0][columns].to_numpy())
    assert found[1].loc["same", "B"]["pooled_ci_low"] == pytest.approx(-found[0].loc["B", "A"]["pooled_ci_high"])
    assert found[1].loc["same", "A"]["finding"] == "negligible"
    assert found[1].loc["same", "A"]["pooled_ci_high"] == 0


def test_the_sampling_error_pairs_samples_by_id(tmp_path):
    def losses(name, seed):
        shared, own = (np.random.default_rng(key).normal(size=16) for key in (0, [int(name[1]), seed]))
        return 10 + 3 * shared + own

    def truth(run, seed, *_):
        rows = [{"nll_sum": loss, "scored_bytes": 4} for loss in losses(run.variant, seed)]
        return {"y": losses(run.variant, seed).mean() / 4, "rows": rows}

    row = headline(summarise(*plant(tmp_path, "ladder", truth, scale="smoke", only="R1,R2")), "ladder").iloc[0]
    errors = [stats.sem((losses("R2", seed) - losses("R1", seed)) / 4) for seed in (42, 43, 44)]
    assert row["sampling_se"] == pytest.approx(math.sqrt(np.mean(np.square(errors))))


def test_seeds_that_agree_more_than_their_samples_allow_get_the_sampling_error(tmp_path):
    def truth(run, seed, *_):
        losses = 3 + 0.4 * np.random.default_rng(run.rung).normal(size=16)
        return {"y": 3 - 0.05 * run.rung + noise(run.variant, seed), "rows": [{"nll_sum": loss} for loss in losses]}

    summary = summarise(*plant(tmp_path, "ladder", truth, scale="smoke", only="R1,R2,R3"))
    row = headline(summary, "ladder").iloc[0]
    expected = stats.t.ppf(0.975, row["pooled_df"]) * row["sampling_se"] / math.sqrt(3)
    assert row["pooled_ci_high"] - row["estimate"] == pytest.approx(expected)
    assert row["p_holm"] < 0.05
    assert row["finding"] == "open"
    assert row["needs"] == "samples"
    total = summary.findings.ladders[0].rungs[2].total
    assert total.half_width > 0.2
    with pytest.warns(UserWarning) as raised:
        table = ladder_table(load(tmp_path))
    assert table.rows[1]["Vs rung before"] == table_of(summary, "table4").rows[1]["Vs rung before"]
    assert not any("lack samples" in str(each.message) for each in raised)
    with pytest.warns(UserWarning) as raised:
        ladder_table(load(tmp_path, samples=False))
    assert "lack samples" in str(raised[-1].message)


@pytest.mark.parametrize(("seeds", "spread"), [("1,2,3", 0.01), ("1,2,3", 1e-6), ("1", 0)])
@pytest.mark.parametrize("collapsed", [False, True])
def test_a_loss_of_diversity_is_flagged_only_above_its_noise(collapsed, seeds, spread, tmp_path):
    def truth(run, seed, *_):
        gains = run.variant == "R2"
        draw = np.random.default_rng([run.rung, seed])
        rows = [{"token_ids": draw.integers(2 if gains and collapsed else 8, size=32).tolist()} for _ in range(16)]
        entropy = 2 - gains * (1.2 if collapsed else 0.00027) + run.rung * {1: 0, 2: spread, 3: -spread}[seed]
        return {"y": 3 - gains, "entropy": entropy, "rows": rows}

    summary = summarise(*plant(tmp_path, "ladder", truth, scale="smoke", only="R1,R2", seeds=seeds))
    assert headline(summary, "ladder")["flag"].tolist() == ["lower entropy (-1.2)" if collapsed else ""]

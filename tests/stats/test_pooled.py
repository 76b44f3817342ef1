"""The pooled interval and the findings, against formulas and by seeded simulation."""

import math

import numpy as np
import pytest
from scipy import stats

from langdit.api.summary import summarise
from langdit.stats.intervals import estimate, judge, p_negligible, pooled
from tests.synthetic import noise, plant

LADDER = np.eye(7)[1:] - np.eye(7)[:-1]
REMOVALS = np.eye(7)[:-1] - np.eye(7)[-1]
FAMILIES = {"ladder": LADDER, "removals": REMOVALS}
TRIALS = 3000
SPREADS = {
    "equal": lambda draw, shape: draw.normal(size=shape),
    "random walk": lambda draw, shape: draw.normal(size=shape).cumsum(axis=1),
    "one noisy variant": lambda draw, shape: draw.normal(size=shape) * np.array([3, 1, 1, 1, 1, 1, 1])[:, None],
    "rare slow seeds": lambda draw, shape: draw.normal(size=shape) + 6 * (draw.random(shape) < 0.05),
}


def both_intervals(weights, y):
    paired = [estimate(differences) for differences in weights @ y]
    return paired, pooled(paired, weights)


def simulated(weights, spread, effect=0):
    """The paired and the pooled intervals of each trial, for 7 variants and 3 seeds. The effect is on the first."""
    y = SPREADS[spread](np.random.default_rng(0), (TRIALS, 7, 3))
    y[:, 0] += effect
    return zip(*(both_intervals(weights, each) for each in y), strict=True)


@pytest.mark.parametrize(("family", "expected"), [("ladder", (0.21, 0.84)), ("removals", (0.21, 0.70))])
def test_power_for_an_effect_of_three_standard_deviations(family, expected):
    trials = simulated(FAMILIES[family], "equal", 3 * math.sqrt(2))
    power = [np.mean([judge(each, 0)[0].finding != "open" for each in kind]) for kind in trials]
    assert power == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("spread", SPREADS)
def test_family_wise_error_and_coverage(family, spread):
    paired, borrowed = simulated(FAMILIES[family], spread)
    for kind, least_coverage in ((paired, 0.935), (borrowed, 0.875)):
        errors = [any(found.finding != "open" for found in judge(each, 0)) for each in kind]
        assert np.mean(errors) < 0.05 + 2 * math.sqrt(0.05 * 0.95 / TRIALS)
        worst = np.mean([[result.low <= 0 <= result.high for result in each] for each in kind], axis=0).min()
        assert worst > least_coverage
    if spread == "one noisy variant":
        assert worst < 0.92  # The weak case that the manual states.


def test_a_noisy_rung_in_the_middle_raises_the_family_wise_error_a_little():
    y = np.random.default_rng(0).normal(size=(4 * TRIALS, 7, 3))
    y[:, 3] *= 3
    errors = [any(found.finding != "open" for found in judge(both_intervals(LADDER, each)[1], 0)) for each in y]
    assert np.mean(errors) == pytest.approx(0.062, abs=0.006)


def test_an_effect_at_the_margin_is_rarely_called_negligible():
    y = np.random.default_rng(0).normal(0, 0.002, (TRIALS, 7, 3)) + 0.02 * np.arange(7)[:, None]
    wrong = [any(found.finding == "negligible" for found in judge(both_intervals(LADDER, each)[1], 0.02)) for each in y]
    assert 0.01 < np.mean(wrong) < 0.058


def test_the_formula_on_one_ladder():
    y = np.random.default_rng(1).normal(size=(7, 3))
    variances = (LADDER @ y).var(axis=1, ddof=1)
    errors = np.sqrt(np.maximum(variances, variances.mean()) / 3)
    df = 2 * 36 / (6 + 10 / 4)
    for result, mean, error in zip(both_intervals(LADDER, y)[1], (LADDER @ y).mean(axis=1), errors, strict=True):
        assert (result.low, result.high) == pytest.approx(stats.t.interval(0.95, df, mean, error))
        assert result.df == pytest.approx(df)
        assert result.p == pytest.approx(2 * stats.t.sf(abs(mean) / error, df))


def test_one_contrast_keeps_its_paired_interval():
    paired, borrowed = both_intervals(LADDER[:1], np.random.default_rng(1).normal(size=(7, 4)))
    assert borrowed[0] == pytest.approx(paired[0])


def test_contrasts_are_weighted_by_their_seeds():
    paired = [estimate([0, 0.1]), estimate([0, 1, 2, 3, 4]), estimate([7])]
    few, many, single = pooled(paired, np.kron(np.eye(3), [1, -1]))
    assert few.std**2 == pytest.approx((0.005 + 4 * 2.5) / 5)
    assert few.df == pytest.approx(5)
    assert many.std**2 == pytest.approx(2.5)
    assert math.isnan(single.low)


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

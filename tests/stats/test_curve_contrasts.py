"""Contrasts of the probes' curves, and the probes that set an unusual run apart."""

import math

import numpy as np
import pytest
from scipy import stats

from langdit.api.summary import summarise
from langdit.stats.unusual import Peers, set_apart
from tests.planted_probes import plant_probes
from tests.stats import simulation
from tests.synthetic import noise, plant

XS = (-3.0, -1.5, 0.5)
SEEDS = (42, 43, 44)


def value(variant, seed, step, x):
    return 2 + x / 10 - step / 1000 + noise(variant, seed, step, x, scale=0.05)


def curve(run, step, xs=XS):
    return {"cross_entropy": {x: value(run.variant, run.seed, step, x) for x in xs}}


def curves_of(tmp_path, sweep, curves=lambda run, step, _: curve(run, step), step=None):
    (tmp_path / "sweep.yaml").write_text(sweep)
    planted = plant(tmp_path / "runs", tmp_path / "sweep.yaml", lambda *_: 3, scale="smoke", seeds="42,43,44")
    plant_probes(*planted, curves)
    return summarise(*planted, step).curves


def against_base(change):
    return f"ladder: {{base: {{}}}}\nvariants: {{other: {{from: base, set: {{{change}}}}}}}\n"


PAIR = against_base("model.depth: 3")


@pytest.mark.parametrize("step", [None, 2])
def test_the_band_is_scipys_paired_interval_at_the_compared_step(tmp_path, step):
    found = curves_of(tmp_path, PAIR + "set: {eval.steps: [2, 4], train.steps: 4}", step=step)
    assert list(found)[:9] == ["variant", "baseline", "probe", "series", "x", "n", "estimate", "ci_low", "ci_high"]
    assert found["x"].tolist() == list(XS)
    for row in found.itertuples():
        sides = [[value(name, seed, step or 4, row.x) for seed in SEEDS] for name in ("other", "base")]
        assert (row.variant, row.baseline, row.n) == ("other", "base", 3)
        assert row.estimate == pytest.approx(np.mean(sides[0]) - np.mean(sides[1]))
        assert (row.ci_low, row.ci_high) == pytest.approx(stats.ttest_rel(*sides).confidence_interval())


def test_each_x_has_the_seeds_that_both_sides_have_there(tmp_path):
    def gaps(run, step, _):
        planted = curve(run, step, XS if run.variant == "base" else (*XS[1:], 9.0))
        if (run.variant, run.seed) == ("other", 43):
            planted["cross_entropy"][0.5] = math.nan
        return None if (run.variant, run.seed) == ("base", 42) else planted

    found = curves_of(tmp_path, PAIR, gaps).set_index("x")
    step = int(found["step"].iloc[0])
    assert found["n"].to_dict() == {-1.5: 2, 0.5: 1}
    assert found.loc[0.5, "estimate"] == pytest.approx(value("other", 44, step, 0.5) - value("base", 44, step, 0.5))
    assert math.isnan(found.loc[0.5, "ci_low"])


@pytest.mark.parametrize(
    ("change", "is_compared"),
    [
        ("formulation.name: plaid", True),
        ("formulation.name: masked", False),
        ("formulation.name: autoregressive", False),
        ("data.length: 24", False),
        ("eval.seed: 5", False),
    ],
)
def test_equal_xs_are_compared_only_if_they_mean_the_same(tmp_path, change, is_compared):
    assert len(curves_of(tmp_path, against_base(change))) == len(XS) * is_compared


def test_a_factorial_effect_is_on_minus_off(tmp_path):
    def planted(run, *_):
        effect = 0.3 * run.settings["model.qk_norm"] + 0.1 * (run.settings["model.norm"] == "rms")
        return {"mine": {1.0: effect + run.seed}}

    sweep = "ladder: {base: {}, a: {model.qk_norm: true}, b: {model.norm: rms}}\ncrossing: {qk: [a], rms: [b]}"
    found = curves_of(tmp_path, sweep, planted).query("family == 'factorial'").set_index("variant")
    assert found["estimate"].to_dict() == pytest.approx({"qk": 0.3, "rms": 0.1, "qk × rms": 0})


@pytest.mark.parametrize(("variants", "correlation"), [(7, 0), (7, 0.9), (2, 0.9)])
def test_a_probe_seldom_sets_a_run_apart_by_chance(variants, correlation):
    assert simulation.sets_apart(40, variants, correlation=correlation) <= 0.1


def test_a_noisier_variant_is_held_to_its_own_spread():
    assert simulation.sets_apart(40, noisier=3) <= 0.25


def test_a_probe_mostly_finds_a_run_that_is_fifteen_deviations_away():
    assert simulation.sets_apart(40, shift=15) >= 0.9


def apart(run, others, variants=()):
    return set_apart({"series": Peers(np.arange(len(run)), np.array(run), np.array(others), variants)})


def test_the_limit_is_the_prediction_interval():
    others = np.array([[1.0], [1.1], [1.3], [math.nan]])
    limit = others[:3].mean() + stats.t.ppf(0.975, 2) * others[:3].std(ddof=1) * math.sqrt(1 + 1 / 3)
    assert apart([limit - 0.001], others) == []
    assert apart([limit + 0.001], others) == [("series", 0, limit + 0.001, [1.0, 1.1, 1.3])]


@pytest.mark.parametrize("seeds", [0, 1])
def test_fewer_than_two_other_seeds_tell_nothing(seeds):
    others = np.array([[1.0], [1.1]])
    assert apart([99.0], others[:seeds], [others]) is None


def test_a_difference_where_a_curve_is_all_but_zero_sets_nothing_apart():
    assert apart([1e-3, 2.0], [[1e-6, 2.0], [1.1e-6, 2.1], [1e-6, 2.05]]) == []

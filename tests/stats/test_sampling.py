"""Matched entropy, samplers at equal calls, and steps with fewer samples, on made-up results."""

import math

import pytest
import yaml
from scipy import stats

from langdit.api.summary import summarise
from langdit.report.figures import draw_figures
from tests.support import langdit_here
from tests.synthetic import plant, table_of

TEMPERATURES = {"eval.temperature": [1, 0.8, 1.2, 1.5]}


def summary(tmp_path, settings, truth, step=None, **keys):
    sweep = {"scale": "smoke", "seeds": [1, 2, 3], "set": settings, "ladder": {"A": {}, "B": {"model.norm": "rms"}}}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep | keys, sort_keys=False))
    return summarise(*plant(tmp_path / "runs", tmp_path / "sweep.yaml", truth), step)


def table(found, name):
    return table_of(found, name).to_frame()


def colder_but_worse(run, seed, step, evaluation):
    """Both lie on ln GenPPL = entropy², with B a little above it and 0.2 lower in entropy. Real text has 3.1."""
    is_b = run.variant == "B"
    entropy = 2 + evaluation.temperature - 0.2 * is_b
    return {"entropy": entropy, "y": entropy**2 + is_b * (0.1 + seed / 100)}


def chord(low, high, target):
    return low**2 + (high**2 - low**2) * (target - low) / (high - low)


@pytest.mark.parametrize(
    ("settings", "target", "a", "b"),
    [({}, 3.1, (3, 3.2), (3, 3.3)), ({"report.entropy": 2.9}, 2.9, (2.8, 3), (2.8, 3))],
)
def test_a_gain_from_lower_entropy_is_gone_at_matched_entropy(settings, target, a, b, tmp_path):
    found = summary(tmp_path, TEMPERATURES | settings | {"report.metric": "gen_ppl_matched"}, colder_but_worse)
    plain = found.contrasts[(found.contrasts["metric"] == "gen_ppl") & found.contrasts["headline"]]
    assert plain["finding"].tolist() == ["lower"]
    differences = [chord(*b, target) - chord(*a, target) + 0.1 + seed / 100 for seed in (1, 2, 3)]
    expected = stats.ttest_1samp(differences, 0)
    for name in ("gen_ppl_matched", "gen_ppl_byte_matched"):
        (row,) = found.contrasts[found.contrasts["metric"] == name].itertuples()
        assert (row.ci_low, row.ci_high, row.p) == pytest.approx((*expected.confidence_interval(), expected.pvalue))
        assert row.finding == "higher"
        assert row.headline
        assert row.matched_entropy == target
        assert math.isnan(row.temperature)
    assert table(found, "table4")["Finding"].tolist() == ["", "higher"]
    assert table(found, "measures")["Finding"].tolist() == ["lower", "higher"]
    assert langdit_here("report", tmp_path / "sweep.yaml", "--workspace", tmp_path / "runs")[0] == 0


@pytest.mark.parametrize(("target", "lacking", "way"), [(3.4, "B", "higher"), (2.7, "A", "lower")])
def test_a_run_that_does_not_bracket_the_target_has_no_value(target, lacking, way, tmp_path):
    found = summary(tmp_path, TEMPERATURES | {"report.entropy": target}, colder_but_worse)
    assert not found.contrasts["metric"].str.endswith("matched").any()
    (warning,) = [each for each in found.warnings if "matched" in each]
    assert f"for {lacking} seed 1, {lacking} seed 2, {lacking} seed 3:" in warning
    assert f"Add a {way} one" in warning


def test_a_run_waits_for_all_its_temperatures(tmp_path):
    def truth(run, seed, step, evaluation):
        return None if (seed, evaluation.temperature) == (3, 1.2) else colder_but_worse(run, seed, step, evaluation)

    contrasts = summary(tmp_path, TEMPERATURES, truth).contrasts
    assert contrasts[contrasts["metric"] == "gen_ppl_matched"]["n"].tolist() == [2]


@pytest.mark.parametrize(
    ("setting", "message"),
    [("report.metric=gen_ppl_matched", "Give eval.temperature a list"), ("eval.prompt_tokens=32", "Lower it to 31")],
)
def test_settings_that_cannot_be_met(setting, message, workspace):
    code, _, errors = langdit_here("sweep", "plan", "ladder", "--set", setting)
    assert code == 2
    assert message in errors


def test_samplers_stand_side_by_side_at_equal_calls(tmp_path):
    def truth(run, seed, step, evaluation):
        return 3 + seed + 1 / evaluation.nfe - 0.1 * (evaluation.sampler == "heun")

    found = summary(tmp_path, {"eval.sampler": "euler,heun", "eval.nfe": [8, 4]}, truth)
    rows = table(found, "sampling").query("Variant == 'B'")[["Calls", "Sampler", "Vs first sampler"]]
    gain = "-9.5% [-9.5%, -9.5%]"
    assert rows.to_numpy().tolist() == [
        ["4", "euler", ""],
        ["4", "heun", gain],
        ["8", "euler", ""],
        ["8", "heun", gain],
    ]
    figure, _ = draw_figures(found.findings)["samplers"]
    heun = figure.axes[0].lines[1].get_xydata()
    assert heun.flatten().tolist() == pytest.approx([4, math.exp(5.15), 8, math.exp(5.025)])


def test_only_the_steps_that_tables_read_get_all_the_samples(tmp_path):
    settings = {"eval.steps": "10%,25%,50%,100%", "eval.early_samples": 4, "report.step": 20}
    longer = {"longer": {"from": "A", "set": {"train.steps": "200%"}, "versus": ["B"]}}
    found = summary(tmp_path, settings, lambda run, seed, step, evaluation: seed / 10, variants=longer)
    counts = {
        name: {each.step: each.settings["samples"] for each in found.findings.history[name]} for name in ("A", "longer")
    }
    assert counts == {"A": {4: 4, 10: 4, 20: 16, 40: 16}, "longer": {8: 4, 20: 16, 40: 16, 80: 16}}
    read = set(found.contrasts[["family", "step", "samples", "headline"]].itertuples(index=False))
    assert read == {("ladder", 20, 16, True), ("control", 20, 16, True), ("final", 80, 16, True)}
    early = summary(tmp_path, settings, lambda run, seed, step, evaluation: seed / 10, step=10)
    assert set(early.contrasts[["step", "samples", "headline"]].itertuples(index=False)) == {(10, 4, True)}


def test_each_side_is_matched_over_its_own_temperatures(tmp_path):
    ladder = {"A": {"eval.temperature": [1, 1.2]}, "B": {"model.norm": "rms", "eval.temperature": [1.4, 1.1]}}
    found = summary(tmp_path, {"report.metric": "gen_ppl_matched"}, colder_but_worse, ladder=ladder)
    (row,) = found.contrasts[found.contrasts["metric"] == "gen_ppl_matched"].itertuples()
    assert row.estimate == pytest.approx(chord(2.9, 3.2, 3.1) - chord(3, 3.2, 3.1) + 0.12)
    assert row.headline
    assert table(found, "table4")["Total"][1] == table(found, "table4")["Vs rung before"][1] != "–"

"""How the figures of a chain, whose truth is known, show in the terminal, the tables and the figures."""

import math

import pytest
import yaml

from langdit.api.summary import summarise
from langdit.report.figures import draw_figures
from langdit.report.terminal import print_summary
from tests.synthetic import noise, plant, table_of

RUNGS = {"A": {}, "B": {"model.norm": "rms"}, "C": {"model.qk_norm": True}}
KL = {"A": 0.8, "B": 1.2, "C": 0.9}


def summary_of(folder, changes=lambda *_: {}, step=None, **keys):
    def truth(run, seed, step, evaluation):
        nelbo = 3 + noise(run.variant, seed, scale=0.1)
        figures = {"y": 3, "nelbo": nelbo, "nelbo_se": 0.03, "excess_nelbo": nelbo - 2.4, "true_nll": 2.4}
        figures |= {"transition_kl": KL.get(run.variant, 1) + (seed - 2) * KL.get(run.variant, 1) ** 2}
        figures |= {"real_transition_kl": 0.07, "shuffled_transition_kl": 2.6, "perfect_excess_nelbo": -1e-7}
        figures |= {"perfect_transition_kl": 0.08 + KL.get(run.variant, 1) / 100}
        return figures | {"rows": [{"token_ids": [0, 1]}] * evaluation.samples} | changes(run, evaluation)

    sweep = {"scale": "markov", "seeds": [1, 2, 3], "ladder": RUNGS} | keys
    sweep["set"] = {"eval.samples": 8} | keys.get("set", {})
    (folder / "sweep.yaml").write_text(yaml.safe_dump(sweep, sort_keys=False))
    return summarise(*plant(folder / "runs", folder / "sweep.yaml", truth), step)


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    return summary_of(tmp_path_factory.mktemp("chain"), variants={"D": {"from": "A", "set": {"model.depth": 3}}})


def test_the_findings_say_how_far_the_models_are_from_the_truth(summary):
    assert summary.sentences[-1] == (
        "The variants' Transition KL is 0.800 to 1.200, where real text has 0.070 and shuffled text 2.600. "
        "With a perfect denoiser in the place of the network, it is 0.088 to 0.092."
    )


@pytest.mark.parametrize("change", [{"data.length": 8}, {"eval.samples": 64}])
def test_they_do_not_where_the_floors_differ(tmp_path, change):
    summary = summary_of(
        tmp_path,
        lambda run, _: {"real_transition_kl": 0.3} if run.variant == "D" else {},
        variants={"D": {"from": "A", "set": change}},
    )
    assert "real text" not in " ".join(summary.sentences)
    assert "(perfect denoiser, as D)" in table_of(summary, "quality").to_markdown()


def test_the_nelbos_differences_are_not_repeated_as_the_excesss(summary):
    assert "NELBO is open" in summary.sentences[0]
    assert "Excess" not in " ".join(summary.sentences)
    assert [each for each in table_of(summary, "controls").columns if "NELBO" in each] == ["NELBO"]


def test_nor_the_other_way_round(tmp_path):
    summary = summary_of(tmp_path, set={"report.metric": "excess_nelbo"})
    labels = [axes.get_ylabel() for axes in draw_figures(summary.findings)["steps"][0].axes]
    assert labels == ["Excess NELBO", "GenPPL/token", "Transition KL"]


def test_the_terminal_says_each_thing_once_within_80_columns(summary, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    print_summary(summary)
    output = capsys.readouterr().out
    text = " ".join(output.split())
    assert "under each measure" not in output
    assert output.count("(real text)") == 1
    assert output.count("(perfect denoiser, as") == 1
    assert "-0.000" not in output
    assert "zero but for the NELBO's noise, whose standard error is up to 0.030" in text
    assert text.index("Transition KL is how far") < text.index("(o open")


def test_a_table_that_continues_below_leaves_its_empty_rows_behind(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    print_summary(summary_of(tmp_path, variants={"D": {"from": "A", "set": {"formulation.name": "masked"}}}))
    output = capsys.readouterr().out
    assert output.index("Excess NELBO") < output.index("(real text)") < output.index("Sampling FLOPs")
    assert output.count("(real text)") == 1


def test_and_repeats_the_columns_that_tell_its_rows_apart(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    print_summary(summary_of(tmp_path, set={"eval.sampler": "euler,heun"}))
    (heading,) = [line for line in capsys.readouterr().out.splitlines() if "Perfect denoiser's KL" in line]
    assert heading.split()[:2] == ["Variant", "Sampler"]


def test_an_early_step_says_why_it_has_no_kl(tmp_path):
    def lacking(run, evaluation):
        return {"transition_kl": math.nan} if evaluation.samples == 4 else {}

    summary = summary_of(tmp_path, lacking, step=400, set={"eval.early_samples": 4})
    assert summary.sentences == ["No result for 3 of the 3 comparisons: not measured at a step with fewer samples."]


def test_a_perfect_denoiser_that_differs_keeps_its_row(tmp_path):
    summary = summary_of(
        tmp_path,
        lambda run, _: {"perfect_transition_kl": 0.12} if run.variant == "C" else {},
        variants={"D": {"from": "A", "set": {"eval.sampler": "ddpm"}}},
    )
    names = [row["Variant"] for row in table_of(summary, "quality").rows if "perfect" in row["Variant"]]
    assert names == [f"(perfect denoiser, as {name})" for name in "ACD"]


def test_samplers_are_compared_by_the_kl_which_repetition_cannot_win(tmp_path):
    def repetitive(run, evaluation):
        return {"y": 2, "transition_kl": 0.75} if evaluation.sampler == "heun" else {"transition_kl": 0.5}

    summary = summary_of(tmp_path, repetitive, set={"eval.sampler": "euler,heun"})
    row = table_of(summary, "sampling").rows[1]
    assert row["Vs first sampler"] == "+0.250 [+0.250, +0.250]"
    assert row["GenPPL/token"] == "7.39"
    assert "Excess NELBO" not in row
    assert draw_figures(summary.findings)["samplers"][0].axes[0].lines[1].get_ydata() == [0.75]


def test_a_crossing_is_drawn_in_the_kl(tmp_path):
    def effects(run, _):
        return {"transition_kl": 1 + 0.2 * run.settings["model.qk_norm"] + 0.1 * (run.settings["model.norm"] == "rms")}

    summary = summary_of(tmp_path, effects, crossing={"rms": ["B"], "qk": ["C"]})
    (axes,) = draw_figures(summary.findings)["interactions"][0].axes
    assert [y for line in axes.lines for y in line.get_ydata()] == pytest.approx([1, 1.1, 1.2, 1.3])


@pytest.mark.parametrize(
    ("change", "error", "finding"), [({"formulation.name": "masked"}, math.hypot(0.03, 0.03), "open"), ({}, 0, "lower")]
)
@pytest.mark.parametrize("metric", ["nelbo", "excess_nelbo"])
def test_a_nelbo_across_formulations_allows_for_its_estimators_noise(tmp_path, change, error, finding, metric):
    def nelbo(run, _):
        value = 3 - 0.08 * (run.variant == "D") + noise(run.variant, run.seed, scale=1e-4)
        return {"nelbo": value, "excess_nelbo": value - 2.4}

    variants = {"D": {"from": "A", "set": {"model.depth": 3} | change}}
    summary = summary_of(tmp_path, nelbo, variants=variants, set={"report.metric": metric})
    (contrast,) = (each for each in summary.findings.headlines if "D" in each.sides)
    assert contrast.paired.std / math.sqrt(3) == pytest.approx(error, abs=1e-3)
    assert contrast.finding == finding

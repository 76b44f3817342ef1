"""The report says what moved with a settled finding, and which probe sets an unusual run apart."""

import math

import numpy as np
import pandas as pd
import pytest

from langdit.api.summary import summarise
from langdit.report.figures import draw_figures
from langdit.report.tables.table import latex_text
from langdit.report.terminal import print_summary
from langdit.report.writer import write_report
from tests.planted_probes import plant_probes
from tests.report.test_unusual import one_bad_run
from tests.synthetic import noise, plant, table_of

LEVELS = [round(-2.7 + 0.3 * (index - 8), 1) for index in range(16)]
PAIR = "ladder: {base: {}, other: {model.depth: 3}}\nseeds: [42, 43, 44]\n"


def planted_pair(tmp_path, y, nelbo, gain=None, more=""):
    """Each effect is a difference and a spread: the three seeds' differences are d − s, d and d + s."""

    def effect(run, planted):
        return (run.variant == "other") * (planted[0] + planted[1] * (run.seed - 43))

    def truth(run, *_):
        return {"y": 3 + effect(run, (y, 0.001)), "nelbo": 2 + effect(run, nelbo)}

    def curves(run, *_):
        return gain and {"context_gain": {x: 0.3 + effect(run, gain(x)) for x in LEVELS}}

    (tmp_path / "sweep.yaml").write_text(PAIR + more)
    planted = plant(tmp_path / "runs", tmp_path / "sweep.yaml", truth, scale="smoke")
    plant_probes(*planted, curves)
    return summarise(*planted)


@pytest.mark.parametrize(
    ("y", "nelbo", "gain", "ending"),
    [
        (-0.1, (0.041, 0.01), None, "%). The NELBO moved against it, for the worse (+0.041 [+0.016, +0.066])."),
        (0.1, (-0.041, 0.01), None, "%). The NELBO moved against it, for the better (-0.041 [-0.066, -0.016])."),
        (
            0.1,
            (0.041, 0.01),
            lambda _: (-0.05, 0.01),
            "which is worse. The NELBO moved with it (+0.041 [+0.016, +0.066]), "
            "and the context gain moved with it (-0.050 [-0.075, -0.025]).",
        ),
        (-0.1, (-0.08, 0.04), None, "which is better. The NELBO is not resolved (-0.080 [-0.179, +0.019])."),
        (
            -0.1,
            (0.011, 0.01),
            None,
            "Only the samples show it: the NELBO did not move with it by more than 0.02 nats a token "
            "(+0.011 [-0.014, +0.036]).",
        ),
        (0.1, (0.011, 0.01), None, "which is worse. The NELBO is not resolved (+0.011 [-0.014, +0.036])."),
        (
            -0.1,
            (0.004, 0.001),
            None,
            "which is better. Only the samples show it: the NELBO stayed within ±0.02 nats a token "
            "(+0.004 [+0.002, +0.006]).",
        ),
        (
            -0.1,
            (0.001, 0.002),
            lambda _: (0.001, 0.002),
            "Only the samples show it: the NELBO stayed within ±0.02 nats a token (+0.001 [-0.004, +0.006]), "
            "and the context gain stayed within ±0.02 nats a token at every level (+0.001 [-0.004, +0.006]).",
        ),
        (
            -0.1,
            (-0.041, 0.01),
            lambda x: ({-2.7: 0.116, -2.4: -0.1}.get(x, 0), 0.002),
            "context gain did not move with it by more than 0.02 nats a token on average (+0.001 [-0.004, +0.006]).",
        ),
    ],
)
def test_a_settled_finding_says_what_moved_with_it(tmp_path, y, nelbo, gain, ending):
    (sentence,) = planted_pair(tmp_path, y, nelbo, gain).sentences
    assert sentence.endswith(ending)


def test_where_the_nelbo_is_the_headline_the_samples_take_its_place(tmp_path):
    summary = planted_pair(tmp_path, 0.1, (-0.1, 0.001), lambda _: (0.05, 0.01), "set: {report.metric: nelbo}")
    (sentence,) = summary.sentences
    assert "). The GenPPL/token moved against it, for the worse (+10.5% [" in sentence
    assert sentence.endswith("and the context gain moved with it (+0.050 [+0.025, +0.075]).")


def test_two_samplers_of_one_run_have_nothing_else_to_compare(tmp_path):
    (tmp_path / "sweep.yaml").write_text(
        "ladder: {base: {}}\nseeds: [1, 2, 3]\nvariants: {heun: {from: base, set: {eval.sampler: heun}}}"
    )

    def truth(run, seed, step, evaluation):
        return 3 - 0.1 * (evaluation.sampler == "heun") + noise(seed, evaluation.sampler)

    planted = plant(tmp_path / "runs", tmp_path / "sweep.yaml", truth, scale="smoke")
    plant_probes(*planted, lambda run, *_: {"context_gain": {0.0: run.seed}})
    summary = summarise(*planted)
    assert summary.sentences[0].endswith("which is better. Only the sampling differs: the sides are the same runs.")
    assert "noise" not in draw_figures(summary.findings)


def test_findings_that_are_only_counted_get_a_row_each(tmp_path, capsys):
    def truth(run, seed, *_):
        nelbo = 2 - 0.1 * run.rung + 0.3 * (run.rung > 1)
        return {"y": 9 - 0.05 * run.rung**2 + noise(run.variant, seed), "nelbo": nelbo + noise(seed, run.variant)}

    summary = summarise(*plant(tmp_path, "ladder", truth, scale="smoke"))
    rows = table_of(summary, "evidence").rows
    print_summary(summary)
    assert (
        summary.sentences[5]
        == "Of the 6 rungs, 2 more are lower. Of those, the NELBO moved with 1 and moved against 1."
    )
    assert {row["Comparison"]: row["NELBO"].split()[0] for row in rows} == {"R3 vs R2": "with", "R2 vs R1": "against"}
    assert rows[1]["NELBO"] in capsys.readouterr().out


def gain_of(run, step, x):
    return 0.32 * math.exp(-((x + 2.7) ** 2)) + noise(run.variant, run.seed, step, x, scale=0.007)


def ladder_with_probes(folder, special, assignments=()):
    def curves(run, step, probe):
        if probe.name == "attention":
            return {"max_logit": {layer: 20 + noise(run.variant, run.seed, layer, scale=2) for layer in (0, 1)}}
        return {
            "cross_entropy": {x: 2 + 1 / step + noise(x, run.variant, run.seed, scale=0.05) for x in LEVELS},
            "context_gain": {x: special.get((run.variant, run.seed, x), gain_of(run, step, x)) for x in LEVELS},
        }

    assignments = ["eval.probes=[loss_by_noise, attention]", *assignments]
    planted = plant(folder, "ladder", one_bad_run, scale="smoke", assignments=assignments)
    plant_probes(*planted, curves)
    return planted


def test_the_probe_that_sets_an_unusual_run_apart_is_named(tmp_path):
    special = {("R1", 42, -2.7): 0.32, ("R1", 43, -2.7): 0.21, ("R1", 44, -2.7): 0.31}
    sentence = summarise(*ladder_with_probes(tmp_path, special)).sentences[-1]
    assert r"context\_gain at $\gamma$ = -2.7" in latex_text(sentence)
    assert sentence == (
        "The probe loss_by_noise sets R1 seed 43 apart: its context_gain at γ = -2.7 is 0.21, "
        "where the variant's other seeds have 0.31 and 0.32."
    )


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return ladder_with_probes(tmp_path_factory.mktemp("runs"), {}, ["train.steps=4", "eval.steps=[2, 4]"])


@pytest.fixture(scope="module")
def summary(planted):
    return summarise(*planted)


def test_so_is_the_lack_of_one(summary):
    assert summary.sentences[-1].startswith("No probe sets R1 seed 43 apart")


def test_the_figures_draw_the_differences_and_the_validation_curve(summary):
    figures = draw_figures(summary.findings)
    panels = {axes.get_title().split(" (")[0]: axes for axes in figures["noise"][0].axes}
    rows = summary.curves.query("variant == 'R3' and series == 'context_gain'")
    band = panels["R3 vs R2"].collections[1].get_paths()[0].vertices[:, 1]
    level = 2 + np.mean([noise(x, "R1", seed, scale=0.05) for x in LEVELS for seed in (42, 43, 44)])
    assert len(panels) == 7
    assert panels["R3 vs R2"].lines[1].get_xydata() == pytest.approx(rows[["x", "estimate"]].to_numpy())
    assert set(band) == {*rows["ci_low"], *rows["ci_high"]}
    assert figures["validation"][0].axes[0].lines[0].get_xydata() == pytest.approx(
        np.array([[2, level + 1 / 2], [4, level + 1 / 4]])
    )


def test_one_evaluated_step_gives_each_variant_a_row(tmp_path):
    findings = summarise(*ladder_with_probes(tmp_path, {}, ["eval.steps=100%"])).findings
    (axes,) = draw_figures(findings)["validation"][0].axes
    assert [label.get_text() for label in axes.get_yticklabels()] == [f"R{rung}" for rung in range(1, 8)]


def test_the_report_has_every_probe_and_folds_their_figures(planted, summary, tmp_path):
    page = write_report(planted[0], [summary], tmp_path).read_text()
    curves = pd.read_csv(tmp_path / "curves.csv")
    assert curves.groupby("probe").size().to_dict() == {"attention": 7 * 2, "loss_by_noise": 7 * 2 * 16}
    assert page.index('class="noise"') < page.index("<details>") < page.index('class="probe-attention"')

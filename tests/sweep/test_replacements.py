"""A rung that takes back what an earlier one changed says so."""

import json

import pandas as pd
import pytest

from langdit.analysis import ladder_table, load
from langdit.errors import InputError
from langdit.sweep.planner import plan_sweeps
from tests.support import ROOT, langdit_here
from tests.synthetic import noise, plant


def changes(folder, rungs, more=""):
    ladder = ", ".join(f"R{place}: {{{rung}}}" for place, rung in enumerate(rungs, 1))
    (folder / "sweep.yaml").write_text(f"scale: smoke\nseeds: [1]\nladder: {{{ladder}}}\n{more}")
    (plan,) = plan_sweeps([str(folder / "sweep.yaml")])
    return [run.change for run in plan.runs]


@pytest.mark.parametrize(
    ("rungs", "replaced"),
    [
        (["", "model.norm: rms", "model.depth: 3", "model.norm: layer"], "R2's model.norm: rms"),
        (["formulation.name: plaid", "formulation.name: masked"], "R1's formulation.name: plaid"),
        (["", "train.lr: 0.1", "train.lr: 0.2", "train.lr: 0.3"], "R3's train.lr: 0.2"),
        (["", "train.lr: 0.1", "train.lr: 0.1, model.depth: 3", "train.lr: 0.3"], "R2's train.lr: 0.1"),
        (
            ["", "self_cond.gate: fixed, self_cond.value: 0.5", "self_cond.value: 0.3", "self_cond.gate: confidence"],
            "R2's self_cond.gate: fixed and R3's self_cond.value: 0.3",
        ),
        (
            ["", "formulation.name: plaid", "formulation.state_width: 8", "formulation.name: masked"],
            "R2's formulation.name: plaid and R3's formulation.state_width: 8",
        ),
        (["", "self_cond.fraction: 0.9", "formulation.name: masked"], "R2's self_cond.fraction: 0.9"),
        (["", "train.decay_from: 30", "train.decay: none"], "R2's train.decay_from: 30"),
        (["", "eval.sampler: heun", "formulation.name: masked"], "R2's eval.sampler: heun"),
        (["", "eval.nfe: 4", "formulation.name: autoregressive"], "R2's eval.nfe: 4"),
    ],
)
def test_the_last_rung_names_what_it_replaces(rungs, replaced, tmp_path):
    assert changes(tmp_path, rungs)[-1] == f"{rungs[-1]} (replaces {replaced})"


def test_a_part_that_is_set_for_every_rung_is_replaced_too(tmp_path):
    change = changes(tmp_path, ["", "formulation.name: masked"], "set: {formulation.name: plaid}")[-1]
    assert change == "formulation.name: masked (replaces R1's formulation.name: plaid)"


@pytest.mark.parametrize(
    "rungs",
    [
        ["", "model.norm: rms", "model.depth: 3"],
        ["", "model.norm: rms", "model.norm: rms, model.depth: 3"],
        ["", "train.warmup: 50%", "train.steps: 200%"],
        ["", "model.ff_width: 256", "model.width: 64"],
        ["", "eval.metrics: [mmd]", "eval.metrics: [mmd, mauve]"],
        ["", "eval.sampler: ddpm", "formulation.name: plaid"],
    ],
)
def test_a_rung_that_keeps_the_earlier_changes_replaces_nothing(rungs, tmp_path):
    assert "replaces" not in " ".join(changes(tmp_path, rungs))


def test_an_option_that_the_chosen_part_takes_stays_and_a_misspelt_one_is_refused(tmp_path):
    rungs = ["formulation.name: plaid, formulation.state_width: 8", "formulation.name: plaid, model.depth: 3"]
    assert changes(tmp_path, rungs) == rungs
    with pytest.raises(InputError, match=r"unknown setting 'formulation\.bata'"):
        changes(tmp_path, ["formulation.bata: 1", "formulation.name: plaid"])


def test_each_grid_value_has_its_own_ladder(tmp_path):
    found = changes(tmp_path, ["model.depth: 3", "model.depth: 4"], "grid: {train.lr: [0.1, 0.2]}")
    assert found == ["model.depth: 3", "model.depth: 4 (replaces R1's model.depth: 3)"] * 2


@pytest.mark.slow
def test_the_plan_and_every_table_of_a_stored_study_say_that_a_plugin_formulation_is_replaced(tmp_path, workspace):
    path = tmp_path / "sweep.yaml"
    path.write_text(
        f"scale: smoke\nplugins: [{ROOT / 'sweeps' / 'examples' / 'formulation.py'}]\nlabels: {{R3: Plaid}}\n"
        "ladder: {R1: {}, R2: {formulation.name: linear}, R3: {formulation.name: plaid}}"
    )
    said = "replaces R2's formulation.name: linear"
    assert said in json.loads(langdit_here("sweep", "plan", path, "--only", "R3", "--json")[1])["runs"][0]["change"]
    assert said in langdit_here("sweep", "plan", path)[1]

    opened, _ = plant(workspace, path, lambda run, seed, *_: 3 + noise(run.variant, seed))
    (study,) = opened.studies.all()
    path.unlink()
    assert "replaces" not in study.model_dump_json()
    out = tmp_path / "out"
    assert langdit_here("report", study.name, "--out", out)[0] == 0
    assert "Plaid vs R2 (replaces" in langdit_here("show", study.name)[1]
    assert said in ladder_table(load(workspace)).rows[2]["Change"]
    for name in ("report.html", "tables/sweep-table4.tex", "tables/sweep-overview.md", "tables/sweep-compact.tex"):
        assert "replaces R2" in (out / name).read_text()
    replacing = pd.read_csv(out / "contrasts.csv").dropna(subset="replaces")
    assert set(replacing["variant"] + " replaces " + replacing["replaces"]) == {f"R3 {said}"}

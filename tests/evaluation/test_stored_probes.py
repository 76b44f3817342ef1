"""Probes in a study: how they are made, added, isolated and read, and what happens when one cannot be made."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from mlflow import MlflowClient

import langdit
from langdit.analysis import load_probes
from langdit.evaluation.probes.held_out import HeldOut, Rows, starting_levels
from langdit.evaluation.probes.prober import Prober
from langdit.formulations.building import build
from langdit.tracking.mirror import Mirror
from langdit.tracking.sync_state import mirrored_runs
from langdit.training.step import TrainStep
from langdit.workspace.workspace import Workspace
from tests.plugins.support import FEED_FORWARD, HEADER
from tests.support import (
    AUTOREGRESSIVE,
    FIXTURES,
    FLM,
    MASKED,
    PLAID,
    ROOT,
    UNIFORM,
    InProcessScheduler,
    final_state,
    langdit_here,
    listed_studies,
    run_folder,
    run_here,
    shown,
    tiny_spec,
    write_sweep,
)

EXAMPLES = ROOT / "sweeps" / "examples"
BUILT_IN = ["loss_by_noise", "attention", "codebook_gradient", "confidence"]
TWO_STEPS = {"eval.steps": [4, 12]}


def with_plugins(folder, scorer, settings, **sources):
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(HEADER + source)
    return write_sweep(folder, scorer, settings, plugins=[f"{name}.py" for name in sources])


def forbid_training(monkeypatch):
    monkeypatch.setattr(TrainStep, "step", lambda *_: pytest.fail("A step was trained."))


def steps_by_probe(workspace, study=None):
    return {name: sorted(set(rows["step"])) for name, rows in load_probes(workspace, study).groupby("probe")}


def test_each_variant_gets_the_probes_that_apply_to_it(tmp_path, scorer, workspace):
    changes = {"plaid": PLAID, "flm": FLM, "uniform": UNIFORM, "masked": MASKED, "causal": AUTOREGRESSIVE}
    changes |= {name: {"formulation.name": name} for name in ("linear", "bigram")}
    sweep = write_sweep(
        tmp_path,
        scorer,
        {"eval.probes": [*BUILT_IN, "residual"], "train.steps": 4},
        variants={name: {"set": change} for name, change in changes.items()},
        plugins=[str(EXAMPLES / name) for name in ("formulation.py", "language_model.py", "probe.py")],
    )
    run_here(sweep)
    probes = load_probes(workspace)
    every = {*BUILT_IN, "residual"}
    discrete = {"loss_by_noise", "attention"}
    assert probes.groupby("variant")["probe"].agg(set).to_dict() == {
        **dict.fromkeys(("R1", "plaid", "linear"), every),
        **dict.fromkeys(("uniform", "masked", "causal"), discrete),
        "flm": {*discrete, "residual"},
    }
    assert probes["value"].notna().all()
    assert set(probes.query("variant == 'causal'")["axis"]) == {"position", "layer"}
    levels = probes.query("variant == 'R1' and series == 'alone'")["x"]
    assert tuple(levels) == starting_levels(build(tiny_spec(), 0))


@pytest.mark.parametrize("name", ["masked", "flm"])
def test_a_probe_that_serves_no_variant_is_refused(name, tmp_path, scorer, workspace):
    sweep = write_sweep(tmp_path, scorer, {"formulation.name": name, "eval.probes": "confidence"})
    errors = " ".join(run_here(sweep, expect=2)[1].split())
    assert f"'confidence' is for gaussian models with a codebook, and {name} is not one" in errors


def test_one_name_cannot_have_two_sets_of_options(tmp_path, scorer, workspace):
    source = "class Options(plugins.Settings):\n    n: int = 1\nplugins.probe('mine', Options)(print)"
    (tmp_path / "mine.py").write_text(HEADER + source)
    variants = {"other": {"set": {"model.depth": 2, "eval.probe_options.mine.n": 2}}}
    sweep = write_sweep(tmp_path, scorer, {"eval.probes": "mine"}, plugins=["mine.py"], variants=variants)
    assert "the probe mine has other options" in run_here(sweep, expect=2)[1]


def test_probes_change_neither_the_run_nor_its_evaluations(tmp_path, scorer, workspace):
    sweep = write_sweep(tmp_path, scorer, TWO_STEPS | {"model.dropout": 0.1})
    run_here(sweep, "--set", f"eval.probes={','.join(BUILT_IN)}")
    run_here(sweep, "--set", "eval.probes=[]", "--workspace", tmp_path / "bare")
    folders = [run_folder(each, "R1") for each in (workspace, tmp_path / "bare")]
    torch.testing.assert_close(*map(final_state, folders), rtol=0, atol=0)
    tables = [langdit.analysis.load(each).evaluations for each in (workspace, tmp_path / "bare")]
    pd.testing.assert_frame_equal(*(each.drop(columns=["train_seconds", "eval_seconds"]) for each in tables))
    assert load_probes(tmp_path / "bare").empty


def test_probes_are_added_to_the_same_study_and_stay(tmp_path, scorer, workspace, monkeypatch):
    sweep = write_sweep(tmp_path, scorer, TWO_STEPS)
    run_here(sweep)
    forbid_training(monkeypatch)
    run_here(sweep, "--set", "eval.probes=[attention]")
    assert "Nothing to train: 1 run(s) done" in run_here(sweep)[1]
    (study,) = listed_studies()
    assert steps_by_probe(workspace, study["name"]) == {"attention": [4, 12], "loss_by_noise": [4, 12]}
    assert langdit_here("export", sweep, "--out", tmp_path / "out")[0] == 0
    assert steps_by_probe(tmp_path / "out") == steps_by_probe(workspace)


@pytest.mark.parametrize("fixture", ["format-1", "format-3", "format-3-studies"])
def test_a_released_study_is_complete_and_then_gains_probes(fixture, tmp_path, workspace, monkeypatch):
    for name in {"format-1", fixture}:
        shutil.copytree(FIXTURES / name, tmp_path / name)
    shutil.move(tmp_path / fixture / "workspace", workspace)
    sweep = tmp_path / fixture / "stored.yaml"
    before = listed_studies()
    assert [study["done"] for study in before] == [study["runs"] for study in before]
    assert load_probes(workspace).empty
    summary = shown(sweep)
    forbid_training(monkeypatch)
    run_here(sweep)
    probes = load_probes(workspace)
    assert set(probes["probe"]) == {"loss_by_noise"}
    if fixture != "format-1":  # Its NELBO is by the first estimator, so its file now asks for another evaluation.
        assert [study["name"] for study in listed_studies()] == [study["name"] for study in before]
        assert shown(sweep).splitlines()[0] == summary.splitlines()[0]
    assert "Nothing to train: " in run_here(sweep)[1]


def test_an_export_of_an_earlier_release_has_no_probes():
    probes = load_probes(FIXTURES / "format-3" / "export")
    assert probes.empty
    assert list(probes)[:9] == ["sweep", "variant", "seed", "run_id", "step", "probe", "series", "x", "value"]


@pytest.mark.parametrize("gone", [[4], [12], [4, 8, 12]])
def test_a_deleted_checkpoint_is_said_once_and_trains_nothing(gone, tmp_path, scorer, workspace, monkeypatch):
    sweep = write_sweep(tmp_path, scorer, TWO_STEPS)
    run_here(sweep, "--set", "eval.probes=[]")
    for step in gone:
        shutil.rmtree(workspace / run_folder(workspace, "R1").checkpoint_path(step))
    forbid_training(monkeypatch)
    assert run_here(sweep)[1].count("checkpoints are gone, in R1 seed 1") == 1
    again = run_here(sweep)[1]
    assert "gone" not in again
    assert "Nothing to train: 1 run(s) done" in again
    assert set(load_probes(workspace)["step"]) == {4, 12} - set(gone)


@pytest.mark.parametrize("mend", ["restored", "trained again"])
@pytest.mark.parametrize("step", [4, 12])
def test_a_damaged_checkpoint_is_probed_only_once_it_is_mended(mend, step, tmp_path, scorer, workspace, monkeypatch):
    sweep = write_sweep(tmp_path, scorer, TWO_STEPS)
    run_here(sweep, "--set", "eval.probes=[]")
    weights = workspace / run_folder(workspace, "R1").checkpoint_path(step) / "ema.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(b"half")
    with monkeypatch.context() as meanwhile:
        forbid_training(meanwhile)
        assert "Its probes are left out" in run_here(sweep)[1]
        assert "Nothing to train: 1 run(s) done" in run_here(sweep)[1]
    assert steps_by_probe(workspace) == {"loss_by_noise": [16 - step]}
    if mend == "restored":
        weights.write_bytes(whole)
        run_here(sweep)
    else:
        run_here(sweep, "--set", "eval.nfe=2")
    assert steps_by_probe(workspace) == {"loss_by_noise": [4, 12]}


def test_a_plan_counts_the_probes_that_finished_runs_lack(tmp_path, scorer, workspace):
    sweep = write_sweep(tmp_path, scorer, TWO_STEPS)
    assert "probe" not in langdit_here("sweep", "plan", sweep)[1].lower()
    run_here(sweep, "--set", "eval.probes=[]")
    assert "Probes left: those of 1 finished run(s)" in langdit_here("sweep", "plan", sweep)[1]
    run_here(sweep)
    assert "Probes left" not in langdit_here("sweep", "plan", sweep)[1]


@pytest.mark.parametrize("lack", ["corpus", "device"])
def test_a_finished_study_is_shown_where_its_probes_cannot_be_made(lack, tmp_path, scorer, workspace, monkeypatch):
    sweep = write_sweep(tmp_path, scorer)
    run_here(sweep, "--set", "eval.probes=[]", "--name", "old")
    given = ["old", "--set", "eval.probes=[loss_by_noise]"]
    if lack == "corpus":
        (tmp_path / "corpus.txt").unlink()
        shutil.rmtree(workspace / "data")
    else:
        given += ["--set", "resources.workers=8", "--set", "resources.threads=4096"]
    output, errors = run_here(*given)
    assert "Probes are left out of R1 seed 1" in errors
    assert "GenPPL" in output
    assert load_probes(workspace).empty


def test_a_built_in_probe_that_fails_on_a_plugins_formulation_loses_nothing(tmp_path, scorer, workspace, monkeypatch):
    monkeypatch.setattr(HeldOut, "by_level", lambda *_: 1 / 0)
    source = "plugins.formulation('mine')(type('Mine', (plugins.LangFlow,), {}))"
    sweep = with_plugins(tmp_path, scorer, TWO_STEPS | {"formulation.name": "mine"}, mine=source)
    assert "ZeroDivisionError" in run_here(sweep, expect=1)[1]
    assert langdit.analysis.load(workspace).runs["status"].tolist() == ["done"]


def test_a_file_whose_probe_was_edited_does_not_show_its_old_curves(tmp_path, scorer, workspace):
    source = "plugins.probe('mine')(lambda model, held_out: {'a': {0: 1}})"
    settings = {"eval.probes": ["loss_by_noise", "mine"]}
    run_here(with_plugins(tmp_path, scorer, settings, probe=source))
    sweep = with_plugins(tmp_path, scorer, settings, probe=source.replace("1", "2"))
    code, _, errors = langdit_here("export", sweep, "--out", tmp_path / "out")
    assert code == 0
    assert "The probe mine has changed" in errors
    assert steps_by_probe(tmp_path / "out") == {"loss_by_noise": [12]}


def test_a_continued_run_and_an_alias_have_their_own_steps(tmp_path, scorer, workspace):
    variants = {
        "alias": {"from": "R1", "set": {"eval.steps": [8, 12], "eval.seed": 1}},
        "later": {"from": "R1", "set": {"train.continue_from": {"variant": "R1", "step": 8}, "train.lr": 1e-3}},
    }
    errors = run_here(write_sweep(tmp_path, scorer, TWO_STEPS, variants=variants))[1]
    assert "left out" not in errors
    probes = load_probes(workspace).groupby("variant")
    assert probes["step"].agg(set).to_dict() == {"R1": {4, 12}, "alias": {8, 12}, "later": {12}}
    assert (probes["probe_id"].nunique() == 1).all()


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("1 / 0", "the plugin's probe 'bad' raised ZeroDivisionError"),
        ("{'a': {2: torch.tensor(torch.nan)}}", "the plugin's probe 'bad' gave nan for 'a' at x = 2, at step 4"),
        ("{'a': {0: torch.ones(2)}}", "must give {series: {x: value}}"),
        ("{'a': 1.0}", "Its series 'a' is not so"),
        ("None", "not a NoneType"),
        ("{'a': {torch.ones(()): 1, torch.ones(()): 2}}", "gave 'a' twice at x = 1"),
        ("held_out.by_level(lambda gamma: 1.0)", "must give {series: value}, not a float"),
    ],
)
def test_a_failing_probe_is_named_and_loses_nothing(body, said, tmp_path, scorer, workspace):
    # It shares its file with a layer, so the process that trains has it loaded.
    source = f"{FEED_FORWARD}\n@plugins.probe('bad')\ndef bad(model, held_out):\n    return {body}\n"
    settings = TWO_STEPS | {"model.ff": "mine", "eval.probes": ["bad", "loss_by_noise"], "train.steps": 14}
    errors = run_here(with_plugins(tmp_path, scorer, settings, parts=source), expect=1)[1]
    assert said in " ".join(errors.split())
    assert "parts.py:" in errors
    tables = langdit.analysis.load(workspace)
    assert tables.runs["status"].tolist() == ["done"]
    assert tables.evaluations["step"].tolist() == [4, 12]
    assert steps_by_probe(workspace) == {"loss_by_noise": [4, 12]}


VANDAL = """
@plugins.probe("vandal", x="layer")
def vandal(model, held_out):
    model.network.blocks[0].register_forward_hook(lambda block, inputs, h: 0 * h)
    model.network.head.weight.zero_()
    held_out.tokens.zero_()
    torch.set_grad_enabled(True)
    return {"done": {0: 1}}
"""
WITNESS = """
@plugins.probe("witness", x="position")
def witness(model, held_out):
    gamma = held_out.levels[3]
    losses = torch.cat([rows.vocabulary.cross_entropy(rows.features(gamma), rows.tokens) for rows in held_out])
    return {"loss": {0: losses.double().mean()}, "gradients": {0: torch.is_grad_enabled()}}
"""


def test_a_probe_that_changes_its_model_affects_no_other(tmp_path, scorer, workspace):
    settings = {"eval.probes": ["vandal", "witness", "loss_by_noise"]}
    run_here(with_plugins(tmp_path, scorer, settings, both=VANDAL + WITNESS))
    values = load_probes(workspace).groupby("series")["value"].agg(list)
    assert values["done"] == [1]
    assert values["gradients"] == [0]
    assert values["loss"] == pytest.approx([values["cross_entropy"][3]])


GRADIENT = """
@plugins.probe("gradient", x="layer", family="Gaussian")
def gradient(model, held_out):
    model.requires_grad_()
    with torch.enable_grad():
        for rows in held_out:
            rows.vocabulary.loss(rows.features(0.0), rows.tokens, torch.ones(len(rows.tokens))).total.backward()
    return {"norm": {0: model.embedding.grad.norm()}}
"""


def test_a_probes_gradient_is_the_same_however_many_rows_come_at_once(tmp_path, scorer, workspace):
    sweep = with_plugins(tmp_path, scorer, {"eval.probes": []}, probe=GRADIENT)
    run_here(sweep)
    shutil.copytree(workspace, tmp_path / "fewer")
    run_here(sweep, "--set", "eval.probes=gradient")
    run_here(
        sweep, "--set", "eval.probes=gradient", "--set", "resources.micro_batch=3", "--workspace", tmp_path / "fewer"
    )
    one, other = (load_probes(place)["value"].item() for place in (workspace, tmp_path / "fewer"))
    assert one > 0
    assert one == pytest.approx(other, rel=1e-4)


def test_a_probe_that_was_interrupted_stores_nothing_and_is_made_again(tmp_path, scorer, workspace, monkeypatch):
    sweep = write_sweep(tmp_path, scorer)
    run_here(sweep, "--set", "eval.probes=[]")
    levels = []
    level = Rows.level
    with monkeypatch.context() as meanwhile:
        meanwhile.setattr(Rows, "level", lambda rows, gamma: levels.append(gamma) or level(rows, gamma))
        prober = Prober.probe_step
        meanwhile.setattr(
            Prober, "probe_step", lambda self, *given: prober(replace(self, should_stop=lambda: bool(levels)), *given)
        )
        run_here(sweep, expect=1)
    assert len(set(levels)) == 1
    assert load_probes(workspace).empty
    run_here(sweep)
    assert len(load_probes(workspace)) == 4 * 16


def test_a_probes_plugin_has_an_attempt_of_its_own_and_an_edit_replaces_its_curves(tmp_path, scorer, workspace):
    loaded = []

    class Watching(InProcessScheduler):
        def attempt(self, job):
            loaded.append([Path(plugin.label).stem for plugin in job.plugins])
            return super().attempt(job)

    settings = {"model.ff": "mine", "eval.probes": ["loss_by_noise", "mine"]}
    for value in (1, 2):
        source = f"plugins.probe('mine')(lambda model, held_out: {{'a': {{0: {value}}}}})"
        run_here(with_plugins(tmp_path, scorer, settings, layer=FEED_FORWARD, probe=source), scheduler=Watching)
        opened = Workspace(workspace)
        Mirror(opened).sync(mirrored_runs(opened, active=()))
    assert loaded == [["layer"], ["layer", "probe"], ["layer", "probe"]]
    for place in (workspace, workspace / "mlflow.db"):
        assert load_probes(place).query("probe == 'mine'")["value"].tolist() == [2]


def test_hooks_fire_in_a_run_whose_blocks_are_compiled(tmp_path, scorer, workspace, monkeypatch):
    sweep = write_sweep(tmp_path, scorer, plugins=[str(EXAMPLES / "probe.py")])
    run_here(sweep, "--set", "eval.probes=[]")
    shutil.copytree(workspace, tmp_path / "eager")
    probes = ["--set", "eval.probes=[attention,residual]"]
    run_here(sweep, *probes, "--workspace", tmp_path / "eager")
    run_here(sweep, *probes, "--set", "resources.compile=true")
    assert steps_by_probe(workspace) == {"attention": [12], "residual": [12]}
    pd.testing.assert_frame_equal(load_probes(workspace), load_probes(tmp_path / "eager"))


def test_every_source_gives_the_same_curves_and_mlflow_has_the_validation_curve(tmp_path, scorer, workspace):
    run_here(write_sweep(tmp_path, scorer, TWO_STEPS), "--name", "all", mirror=True)
    assert langdit_here("export", "all", "--out", tmp_path / "out")[0] == 0
    probes = load_probes(workspace)
    assert len(probes) == 2 * 4 * 16
    pd.testing.assert_frame_equal(load_probes(tmp_path / "out"), probes)
    pd.testing.assert_frame_equal(load_probes(workspace / "mlflow.db"), probes)
    client = MlflowClient(f"sqlite:///{workspace / 'mlflow.db'}")
    (run,) = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    logged = client.get_metric_history(run.info.run_id, "validation/cross_entropy")
    expected = probes.query("series == 'cross_entropy'").groupby("step")["value"].mean()
    assert {point.step: point.value for point in logged} == pytest.approx(expected.to_dict())
    assert len(logged) == 2


def test_the_manuals_probe_is_added_to_a_finished_study(tmp_path, scorer, workspace, monkeypatch):
    page = (ROOT / "docs" / "guides" / "write-a-plugin.md").read_text()
    (tmp_path / "skip.py").write_text(re.search(r"Save this as `skip.py`.*?```python\n(.*?)```", page, re.DOTALL)[1])
    run_here(write_sweep(tmp_path, scorer, {"train.lr": 0.05}))
    forbid_training(monkeypatch)
    run_here(write_sweep(tmp_path, scorer, {"train.lr": 0.05}, plugins=["skip.py"]), "--set", "eval.probes=skip")
    values = load_probes(workspace).groupby("series")["value"].agg(list)
    assert values["whole"][0] > values["whole"][-1]
    assert values["whole"] != values["skipped"]
    assert len(values["cross_entropy"]) == 16
    assert len(listed_studies()) == 1

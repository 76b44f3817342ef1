"""From sweep files to plans, and the identities of their runs."""

import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from safetensors.numpy import save_file

from langdit.config.dotted import flatten, nest
from langdit.config.settings import ModelSettings, RunSpec
from langdit.sweep.planner import Overrides, plan_sweeps, scale_spec
from tests.support import FIXTURES, ROOT, RUNGS

SHIPPED = sorted(path.stem for path in (ROOT / "sweeps").glob("*.yaml"))
RELEASED = json.loads((FIXTURES / "fingerprints.json").read_text())
RELEASED_IN_FORMAT_3 = json.loads((FIXTURES / "format-3-fingerprints.json").read_text())
SCALES = ["smoke", "laptop", "gpu", "paper"]


def variants(reference, **options):
    """One run of each selected variant, by name."""
    (plan,) = plan_sweeps([str(reference)], Overrides(**options))
    return {run.variant: run for run in plan.runs if run.seed == plan.seeds[0]}


def from_text(folder, text, **options):
    (folder / "sweep.yaml").write_text(text)
    return variants(folder / "sweep.yaml", **options)


def test_parameter_counts_at_paper_scale():
    counts = [variant.parameters for variant in variants("ladder", scale="paper").values()]
    assert counts == [327_085_955, 327_085_955, 327_087_491, 334_444_163, 334_444_163, 334_452_420, 334_452_420]
    with_gpt2 = variants("ladder", scale="paper", assignments=["data.tokenizer=gpt2", "model.vocab_rows=null"])
    assert with_gpt2["R1"].parameters == 170_805_332


def test_a_scale_resolves_after_the_current_folder_is_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert scale_spec("paper").data.source == "Skylion007/openwebtext"


def test_specs_are_frozen_and_closed():
    with pytest.raises(ValidationError):
        RunSpec().model.width = 3
    with pytest.raises(ValidationError):
        RunSpec.model_validate({"model": {"widht": 3}})


def as_released(sweep, folder):
    """A shipped sweep's name. `tuning` was a grid, so for that it is the file that the changelog gives in its place."""
    if sweep != "tuning":
        return sweep
    (folder / "tuning.yaml").write_text("ladder: ladder\ngrid: {train.lr: [3e-4, 1e-3, 5e-3]}")
    return str(folder / "tuning.yaml")


@pytest.mark.parametrize("name", RELEASED)
def test_released_fingerprints_have_not_moved(name, tmp_path):
    """Those of evaluations are for the first estimator, and the settings that the scales had then."""
    sweep, scale = name.split("/")
    sweep = as_released(sweep, tmp_path)
    overrides = ["eval.samples=128", "eval.nelbo_rows=1024"] if scale == "laptop" else []
    current = {}
    for variant, run in variants(sweep, scale=scale, seeds="42", assignments=overrides).items():
        evaluation = run.evaluations[0].model_copy(update={"nelbo_estimator": 1})
        current[variant] = [run.run_id, evaluation.id]
    assert current == RELEASED[name]


@pytest.mark.parametrize("sweep", RELEASED_IN_FORMAT_3)
def test_no_shipped_sweep_retrains_or_evaluates_again_after_format_3(sweep, tmp_path):
    """The shipped plugins' source is part of these ids."""
    runs = variants(as_released(sweep, tmp_path), scale="smoke", seeds="42")
    current = {name: [run.run_id, *sorted(key for _, key in run.required_evals)] for name, run in runs.items()}
    assert current == RELEASED_IN_FORMAT_3[sweep]


@pytest.mark.parametrize("scale", SCALES)
def test_every_shipped_sweep_can_be_planned(scale):
    assert [plan.name for plan in plan_sweeps(SHIPPED, Overrides(scale=scale))] == SHIPPED


def test_released_defaults_have_not_moved():
    """A fingerprint leaves defaults out, so a changed default would serve old runs for new settings."""
    for formulation, released in json.loads((FIXTURES / "defaults.json").read_text()).items():
        current = flatten(RunSpec.model_validate({"formulation": {"name": formulation}}))
        assert {key: current[key] for key in released} == released


def test_new_evaluations_keep_the_ids_of_the_second_estimator():
    (evaluation,) = variants("ladder")["R1"].evaluations
    assert evaluation.nelbo_estimator == 2
    assert evaluation.id == "8568dc338bbbf56d"


def test_planning_without_plugins_imports_no_torch():
    code = "import sys; from langdit.sweep.planner import plan_sweeps; plan_sweeps(['matched']); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "langdit.sweep.costs" in imported
    assert "torch" not in imported


def test_a_new_setting_at_its_default_moves_no_fingerprint():
    class Later(ModelSettings):
        window: int = 0

    assert flatten(Later(width=96), skip_defaults=True) == flatten(ModelSettings(width=96), skip_defaults=True)
    assert flatten(Later(window=3), skip_defaults=True) == {"window": 3}


def test_ladder_removal_and_crossing_are_24_runs_a_seed():
    plans = plan_sweeps(["ladder", "removal", "crossing"], Overrides(seeds="42"))
    assert [len(plan.runs) for plan in plans] == [7, 7, 16]
    named = {run.variant: run.run_id for plan in plans for run in plan.runs}
    assert len(set(named.values())) == 24
    assert named["R7-no-R7"] == named["R6"]
    assert named["x-norm1-width0-detach1-calibration1"] == named["R7-no-R4"] != named["R7"]


def test_a_new_rung_moves_no_control(tmp_path):
    shutil.copytree(ROOT / "sweeps", tmp_path, dirs_exist_ok=True)
    with (tmp_path / "ladder.yaml").open("a") as file:
        file.write("  R8: {model.depth: 3}\n")
    for name in ("removal", "crossing", "gates"):
        with_r8 = [run.run_id for run in variants(tmp_path / f"{name}.yaml").values()]
        assert with_r8 == [run.run_id for run in variants(name).values()]


@pytest.mark.parametrize("scale", SCALES)
def test_matching_finds_the_nearest_whole_number(scale):
    found = variants("matched", scale=scale)
    start = found["R3"].spec().model
    wide = found["wide-ff"]
    target = found["R4"].parameters
    per_unit = start.depth * (2 * start.width + 1)
    assert wide.settings["model.ff_width"] == start.ff_width + round((target - found["R3"].parameters) / per_unit)
    assert f"(parameters of R4 {wide.parameters / target - 1:+.3%})" in wide.change
    longer = found["R1-equal-flops"]
    ratio = found["R7"].step_flops / found["R1"].step_flops
    assert longer.settings["train.steps"] == round(ratio * found["R7"].settings["train.steps"])
    assert longer.evaluated_steps[-1] == longer.settings["train.steps"]


def test_matching_passes_over_invalid_values(tmp_path):
    text = "ladder: ladder\nvariants: {wide: {from: R3, match: {parameters: R4, by: model.width}}}"
    found = from_text(tmp_path, text)
    target = variants("ladder")["R4"].parameters
    sizes = {
        width: variants("ladder", assignments=[f"model.width={width}"])["R3"].parameters for width in range(28, 60, 4)
    }
    assert found["wide"].spec().model.width == min(sizes, key=lambda width: abs(sizes[width] - target))


def test_extended_runs_follow_the_paper():
    found = variants("extended", scale="paper", only="langflow-extended,plaid-extended")
    assert len(found) == 4
    langflow = found["langflow-extended"].spec()
    assert langflow.train.steps == 10**6
    assert langflow.train.decay_start == 270_000
    assert langflow.train.first_step == 450_000
    assert langflow.evaluated_steps == (660_000,)
    assert langflow.eval.nfe == (128, 1024)
    plaid = found["plaid-extended"].spec()
    assert plaid.train.first_step == 250_000
    assert plaid.train.decay_start == 252_500
    assert plaid.train.ema == 0.999
    assert plaid.evaluated_steps == (520_000,)


def test_the_later_layer_wins_and_shares_follow_the_steps(tmp_path):
    text = "scale: laptop\nset: {train: {steps: 1k, lr: 1e-3}, model.depth: 5}\nladder: {A: {}, B: {model.depth: 7}}"
    found = from_text(tmp_path, text, assignments=["train.steps=400", "train.stop_at=60%"])
    assert [variant.spec().model.depth for variant in found.values()] == [5, 7]
    assert found["A"].settings["train.lr"] == 1e-3
    assert found["A"].evaluated_steps == (100, 200)


def test_grid_names_and_selection(tmp_path):
    text = "ladder: ladder\ngrid: {train.lr: [3e-4, 1e-3, 5e-3]}"
    assert list(from_text(tmp_path, text, only="R7,lr=0.001,R1")) == [
        "R1,lr=0.0003",
        "R1,lr=0.001",
        "R7,lr=0.001",
        "R1,lr=0.005",
    ]
    assert from_text(tmp_path, text)["R3,lr=0.005"].variant_key == variants("ladder")["R3"].variant_key


@pytest.mark.parametrize(
    "override",
    [
        *("train.stop_at=50%", "eval.nfe=4,8", "eval.protocol=mdlm", "resources.workers=2", "resources.micro_batch=3"),
        *("report.metric=nelbo", "model.ff_width=128", "model.vocab_rows=257", "self_cond.value=0.3", "train.lr=0.005"),
    ],
)
def test_what_is_no_part_of_an_identity(override):
    assert variants("ladder", assignments=[override])["R7"].variant_key == variants("ladder")["R7"].variant_key


def another_value(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, float):
        return value / 2 or 0.5
    if isinstance(value, int):
        return value + 1
    return 3


def test_every_training_setting_is_part_of_the_identity(tmp_path):
    base = variants("ladder")["R1"]
    words = {"train.decay": "cosine", "train.precision": "bf16", "formulation.name": "plaid", "train.betas": "0.8,0.9"}
    words |= {"data.source": "lab/corpus", "data.tokenizer": "gpt2", "model.heads": 4, "model.width": 64}
    words |= {"data.mix": "[{source: sotu}, {source: lab/corpus}]"}
    words |= RUNGS["R7"] | {"train.optimizer": "muon", "train.decay_floor": 0.1}
    of_plugins = {"loss.times": "logit-normal", "loss.weight": "min-snr", "loss.terms": "z-loss"}
    of_plugins |= {"model.network": "shared"}
    examples = ("logit_normal", "min_snr", "z_loss", "shared_blocks")
    plugins = [str(ROOT / "sweeps" / "examples" / f"{name}.py") for name in examples]
    stored = tmp_path / "stored.safetensors"
    table = np.ones((257, base.settings["model.width"]), np.float32)
    save_file({"embedding": table, "network.head.weight": table}, stored)
    words |= of_plugins | {"train.init_from.path": stored, "train.init_from.only": "embedding"}
    words |= {"train.freeze": "embedding"}
    unused = {
        "shortcut.value",
        "self_cond.value",
        "shortcut.float32",
        "train.stop_at",
        "train.continue_from",
        "model.ff",
        "model.attention",
        "model.block",
        "data.held_out",
        "data.transitions",  # It needs a chain, whose tests show that its table is in the identity.
    }
    unused |= {
        f"data.{name}" for name in ("config", "split", "revision", "text_column", "document", "format", "encoding")
    }
    keys = {base.variant_key}
    for key, value in base.settings.items():
        if key.startswith(("eval.", "resources.", "report.")) or key in unused:
            continue
        changed = words.get(key, another_value(value))
        assignments = [f"{key}={changed}"] + [f"train.init_from.path={stored}"] * (key == "train.init_from.only")
        sweep = f"ladder: {{R1: {{}}}}\nplugins: {plugins if key in of_plugins else []}"
        run = from_text(tmp_path, sweep, assignments=assignments)["R1"]
        if key in of_plugins:  # Its plugin alone would move the key.
            assert run.identity[key] == run.settings[key]
        new = run.variant_key
        assert new not in keys, key
        keys.add(new)
    assert len(keys) > 30


def test_how_a_local_corpus_is_read_is_part_of_the_identity(tmp_path):
    (tmp_path / "a.txt").write_text("one")
    ways = ["format=jsonl", "encoding=cp1252", "separator=END", "document=file", "text_column=body", "framing=true"]
    keys = {
        variants("ladder", assignments=[f"data.source={tmp_path}", f"data.{way}"])["R1"].variant_key for way in ways
    }
    assert len(keys) == len(ways)


def test_local_files_are_identified_by_their_contents(tmp_path):
    def key(name):
        return variants("ladder", assignments=[f"data.source={tmp_path / name}"])["R1"].variant_key

    for name, text in {"a.txt": "one", "moved é.txt": "one", "b.txt": "two"}.items():
        (tmp_path / name).write_text(text)
    assert key("a.txt") == key("moved é.txt") == key("a*.txt") != key("b.txt")


def test_a_child_takes_its_parents_fingerprint_and_not_its_name(tmp_path):
    def child(parent, rate):
        own = f"{{train.lr: 1e-3, train.continue_from: {{variant: {parent}, step: 10}}}}"
        text = f"variants: {{{parent}: {{set: {{train.lr: {rate}}}}}, kid: {{set: {own}}}}}"
        return from_text(tmp_path, text)["kid"].run_id

    assert child("one", 1e-2) == child("other", 1e-2) != child("one", 2e-2)


CHANGES = {
    "model.norm": "rms",
    "model.qk_norm": True,
    "model.depth": 3,
    "shortcut.detach": True,
    "train.lr": 0.001,
    "self_cond.gate": "learned",
}


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.permutations(list(CHANGES)), st.integers(1, len(CHANGES)), st.integers(0, 2**32))
def test_properties_of_any_ladder(tmp_path_factory, order, count, seed):
    folder = tmp_path_factory.mktemp("ladder")
    keys = order[:count]
    chance = random.Random(seed)

    def spell(change):
        return nest(change) if chance.random() < 0.5 else change

    rungs = {"base": {}} | {f"r{index}": spell({key: CHANGES[key]}) for index, key in enumerate(keys)}
    names = list(rungs)[1:]
    crossing = {f"f{name}": [name] for name in names[:3]}
    found = from_text(
        folder, yaml.safe_dump({"ladder": rungs, "removal": names, "crossing": crossing}, sort_keys=False)
    )

    def written_out(subset):
        change = spell({key: CHANGES[key] for key in chance.sample(subset, len(subset))})
        return from_text(folder, yaml.safe_dump({"name": "other", "ladder": {"x": change}}, sort_keys=False))[
            "x"
        ].variant_key

    assert len(found) == 1 + 2 * count + 2 ** len(crossing)
    assert len({found[name].variant_key for name in rungs}) == count + 1
    assert len({variant.variant_key for variant in found.values() if variant.role == "cell"}) == 2 ** len(crossing)
    for index, name in enumerate(names):
        assert found[name].variant_key == written_out(keys[: index + 1])
        assert found[f"{names[-1]}-no-{name}"].variant_key == written_out(keys[:index] + keys[index + 1 :])
    (plan,) = plan_sweeps([str(folder / "sweep.yaml")], Overrides(seeds=f"{seed},{seed + 1}"))
    assert plan.runs[0].run_id != plan.runs[1].run_id

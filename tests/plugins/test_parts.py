"""Every kind of part, from a plugin's source to its results."""

import inspect
import json
import re
import shutil
import textwrap

import pandas as pd
import pytest
import torch
import yaml
from safetensors.torch import save_file
from torch.testing import assert_close

import langdit
from langdit import plugins
from langdit.formulations.building import build
from langdit.model.counting import count_flops
from langdit.plugins import Draws, Sampling
from langdit.registry.kinds import KINDS
from langdit.registry.plugin_code import deactivate_all
from langdit.sweep.planner import plan_sweeps
from tests.plugins.support import HEADER, planned, trained_model
from tests.support import (
    AUTOREGRESSIVE,
    CPU,
    MASKED,
    ROOT,
    assert_identical,
    evaluation_keys,
    final_state,
    langdit_here,
    run_folder,
    run_here,
    write_sweep,
)

STACK = ROOT / "sweeps" / "examples" / "stack.yaml"
EVERY_KIND = """
import torch
from torch import nn
from langdit import plugins

class Strength(plugins.Settings):
    strength: float = 0.5

@plugins.norm("tanh", Strength)
class Tanh(nn.Linear):
    def __init__(self, spec, options):
        super().__init__(spec.model.width, spec.model.width)
        nn.init.constant_(self.bias, options.strength)

    def forward(self, h):
        return super().forward(h).tanh()

@plugins.calibration("half")
class Half(nn.Module):
    def __init__(self, spec):
        super().__init__()

    def forward(self, conditioning):
        return conditioning.new_full((len(conditioning),), 0.5)

@plugins.gate("constant", Strength)
class Constant(nn.Module):
    def __init__(self, spec, options):
        super().__init__()
        self.strength = options.strength

    def forward(self, confidence, draws):
        return torch.full_like(confidence, self.strength)

class Extra(plugins.LangFlowSettings):
    calls: int = 0

@plugins.formulation("longer", Extra)
class Longer(plugins.LangFlow):
    def denoiser_calls(self, nfe):
        return nfe + self.spec.formulation.calls
"""
CHANGES = {
    "model.norm": "tanh",
    "model.norm_options.strength": 0.25,
    "shortcut.calibration": "half",
    "self_cond": {"gate": "constant", "options": {"strength": 0.75}},
    "formulation": {"name": "longer", "calls": 4},
}


@pytest.mark.parametrize("reference", ["parts.py", "lab.parts"])
def test_every_kind_of_part(reference, tmp_path, scorer, workspace):
    (tmp_path / "lab").mkdir()
    for name, source in {"parts.py": EVERY_KIND, "lab/parts.py": EVERY_KIND, "lab/__init__.py": ""}.items():
        (tmp_path / name).write_text(source)
    sweep = write_sweep(tmp_path, scorer, plugins=[reference], ladder={"R1": {}, "mine": CHANGES})
    run_here(sweep)
    folder = run_folder(workspace, "mine-seed1")
    values = folder.journal.read()[-1]["values"]
    assert values["gate/shortcut"] == 0.5
    assert values["gate/feedback"] == 0.75
    assert folder.evaluation(*evaluation_keys(folder))["cost"]["denoiser_calls"] == 7
    run = planned(sweep)["mine"]
    model = build(run.spec(), 0)
    assert run.parameters == sum(value.numel() for value in model.parameters())
    assert (model.network.head_norm.bias == 0.25).all()
    assert langdit_here("export", sweep, "--out", tmp_path / "export")[0] == 0


@pytest.mark.parametrize(
    ("source", "change", "expected"),
    [
        (EVERY_KIND, CHANGES | {"model.norm_options.strenght": 1}, "Did you mean 'model.norm_options.strength'?"),
        (EVERY_KIND, CHANGES | {"model.norm_options.strength": "much"}, "valid number"),
        (
            HEADER + "plugins.formulation('mine')(lambda spec: plugins.LangFlow(spec))",
            {},
            "parts.py:4: the plugin failed to load: the formulation 'mine' must be a subclass",
        ),
        ("x = 1\nx = (", {}, "parts.py:2"),
        (EVERY_KIND.replace(".tanh()", ".tahn()"), CHANGES, "'tanh' cannot be built and run: AttributeError"),
    ],
    ids=["misspelt option", "bad option", "function as a formulation", "syntax", "broken forward"],
)
def test_a_bad_plugin_stops_before_anything_starts(source, change, expected, tmp_path, scorer, workspace):
    (tmp_path / "parts.py").write_text(source)
    _, errors = run_here(write_sweep(tmp_path, scorer, plugins=["parts.py"], ladder={"mine": change}), expect=2)
    assert expected in errors
    assert not workspace.exists()


def test_the_example_rung_trains_alone_and_its_source_is_its_identity(tmp_path, scorer, workspace):
    shutil.copytree(ROOT / "sweeps", tmp_path / "sweeps")
    example = tmp_path / "sweeps" / "swiglu.yaml"
    plugin = example.with_suffix(".py")
    options = ["--scale", write_sweep(tmp_path, scorer).with_name("mini.yaml"), "--seeds", "1"]
    run_here("ladder", *options, "--only", "R7")
    options += ["--only", "R7,R8"]
    assert "1 run(s) to do, 1 done already" in run_here(example, *options)[1]
    assert langdit_here("report", example, *options, "--out", tmp_path / "report")[0] == 0
    assert "| R8 | model.ff: swiglu |" in (tmp_path / "report" / "tables" / "swiglu-table4.md").read_text()

    deactivate_all()
    code, _, errors = langdit_here("sample", "R8-seed1")
    assert code == 2
    assert "never imports code" in errors
    assert len(langdit_here("sample", "R8-seed1", "--plugin", plugin)[1].splitlines()) == 8

    plugin.write_text(plugin.read_text().replace("silu", "gelu"))
    runs = json.loads(langdit_here("sweep", "plan", example, *options, "--json")[1])["runs"]
    assert [run["status"] for run in runs] == ["done", "new"]


@pytest.mark.slow
def test_the_examples_stack_as_rungs(tmp_path, scorer, workspace):
    options = ["--scale", write_sweep(tmp_path, scorer).with_name("mini.yaml"), "--seeds", "1"]
    options += ["--only", "R1,R7,attention,block,norm,gates,optimizer,sampler,linear,bigram"]
    output, errors = run_here("examples", *options)
    assert "9 run(s) to do" in errors  # The sampler's rung is the optimiser's run.
    assert "Distinct n-grams: higher is better" in output
    runs, _, evaluations, samples = langdit.analysis.load(workspace)
    assert evaluations["nelbo"].nunique() == 9
    by_variant = evaluations.set_index("variant")
    assert by_variant.loc["sampler", "sampler"] == "renoise"
    assert by_variant.loc["sampler", "denoiser_calls"] == 3
    assert by_variant.loc["sampler", "gen_ppl"] != by_variant.loc["optimizer", "gen_ppl"]
    assert by_variant.loc["bigram", "sampling_flops"] == 8 * 2 * 16 * 257
    for name, texts in samples.groupby("variant")["text"]:
        grams = [gram for text in texts for gram in re.findall("(?s)(?=(...))", text)]
        assert by_variant.loc[name, "distinct"] == len(set(grams)) / len(grams)
    for run in runs.itertuples():
        model = build(langdit.load(workspace / run.folder).spec, 0)
        assert run.parameters == sum(value.numel() for value in model.parameters())
    assert langdit_here("report", "examples", *options, "--out", tmp_path / "report")[0] == 0
    contrasts = pd.read_csv(tmp_path / "report" / "contrasts.csv")
    assert set(contrasts[contrasts["metric"] == "distinct"]["variant"]) == set(by_variant.index) - {"R1", "R7"}


def test_every_example_is_in_a_sweep():
    (plan,) = plan_sweeps(["examples"])
    used = {plugin.label.rpartition("/")[2] for plugin in plan.plugins}
    stacked = {*yaml.safe_load(STACK.read_text())["plugins"], "codebook.py"}
    assert {path.name for path in STACK.parent.glob("*.py")} == used | stacked
    assert len(stacked) == 8
    assert max(len(STACK.with_name(name).read_text().splitlines()) for name in stacked) <= 20


@pytest.mark.slow
def test_eight_ideas_stack_as_rungs(tmp_path, scorer, workspace, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = torch.randn(257, 16, generator=torch.Generator().manual_seed(0))
    save_file({"embedding": table}, "codebook.safetensors")
    scale = write_sweep(tmp_path, scorer).with_name("mini.yaml")
    run_here(STACK, "--scale", scale, "--seeds", "1", "--set", "model.depth=2", "--set", "train.decay_from=4")
    runs, metrics, evaluations, _ = langdit.analysis.load(workspace)
    assert evaluations["nelbo"].nunique() == 9
    runs = runs.set_index("variant")
    assert runs.loc["unet", "parameters"] == runs.loc["R1", "parameters"] + 1
    assert runs.loc["shared", "parameters"] < runs.loc["R1", "parameters"]
    for name in ("unet", "shared"):
        logged_names = set(metrics[metrics["variant"] == name]["metric"])
        assert {"train/term/z-loss", "train/term/label-smoothing"} <= logged_names
        assert torch.equal(final_state(run_folder(workspace, name))["ema"]["embedding"], table)


def test_the_manuals_ladder_with_an_attention_and_muon(tmp_path, scorer, workspace):
    page = (ROOT / "docs" / "guides" / "write-a-plugin.md").read_text()
    for name, text in re.findall(r"Save this as `([\w.]+)`.*?```\w+\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    assert (tmp_path / "alibi.py").read_text() == (ROOT / "sweeps" / "examples" / "attention.py").read_text()
    options = ["--scale", write_sweep(tmp_path, scorer).with_name("mini.yaml"), "--seeds", "1", "--only", "R7,R8,R9"]
    output, _ = run_here(tmp_path / "mine.yaml", *options)
    assert re.search(r"R8 vs R7 .*%.*\nR9 vs R8 .*%", output)
    assert (
        "network.blocks.0.attention.qkv.weight/momentum_buffer" in final_state(run_folder(workspace, "R9"))["optimizer"]
    )


def test_the_examples_in_the_decorators_docstrings_run(sweep_with, workspace):
    examples = {kind: inspect.getdoc(getattr(plugins, kind)).partition("Example:")[2] for kind in KINDS}
    settings = {KINDS[kind].chosen_by: re.search(r'@plugins.\w+\("(.+?)"', examples[kind])[1] for kind in KINDS}
    block = {"model.block": settings.pop("model.block"), "model.ff": "gelu"}  # It builds no feed-forward layer.
    source = "\n".join(textwrap.dedent(example) for example in examples.values())
    run_here(sweep_with(source, settings, ladder={"R1": {}, "R2": block}))
    evaluations = langdit.analysis.load(workspace).evaluations
    assert evaluations["sampler"].tolist() == ["one-step", "one-step"]
    assert evaluations["words"].notna().all()


EXAMPLES = [str(ROOT / "sweeps" / "examples" / f"{name}.py") for name in ("attention", "block", "optimizer")]


@pytest.mark.parametrize(
    ("change", "cached"), [({"model.attention": "alibi"}, True), ({"model.block": "parallel"}, False)], ids=str
)
def test_parts_combine_with_the_baselines(change, cached, tmp_path, scorer, workspace):
    variants = {"ar": {"set": AUTOREGRESSIVE}, "masked": {"set": MASKED}}
    settings = change | {"train.optimizer": "muon", "model.norm": "rms"}
    sweep = write_sweep(tmp_path, scorer, settings, plugins=EXAMPLES, ladder={}, variants=variants)
    run_here(sweep)
    model = trained_model(planned(sweep)["ar"], run_folder(workspace, "ar"))
    assert model.uses_cache == cached
    recorded = langdit.analysis.load(workspace).evaluations.set_index("variant")["sampling_flops"]
    plain = model.vocabulary(plain=True)
    assert recorded["ar"] == count_flops(lambda: model.draw_samples(Draws(0, 0, [0], CPU), plain, Sampling(1)))


def test_a_block_that_builds_the_same_parts_starts_from_the_same_weights(tmp_path, scorer):
    sweep = write_sweep(tmp_path, scorer, plugins=EXAMPLES, ladder={"R1": {}, "R2": {"model.block": "parallel"}})
    built_in, parallel = (build(run.spec(), 3).network.blocks[0] for run in planned(sweep).values())
    for name in ("attention", "ff"):
        assert_close(parallel.get_submodule(name).state_dict(), built_in.get_submodule(name).state_dict())


COUNTING_OPTIMIZER = """
import torch
from langdit import plugins

@plugins.optimizer("counting")
class Counting(torch.optim.Optimizer):
    def __init__(self, spec, groups):
        super().__init__(groups, {"boost": 1.0})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            group["boost"] *= 1.1
            for each in group["params"]:
                state = self.state[each]
                state["count"] = state.get("count", 0) + 1
                state["recent"] = [*state.get("recent", [])[-1:], (each.grad.clone(), {0: None})]
                each -= group["lr"] * group["boost"] / state["count"] * sum(grad for grad, _ in state["recent"])
                each += 1e-3 / self.steps * torch.randn_like(each)
"""


def test_any_state_and_noise_of_an_optimiser_survive_a_resume(tmp_path, scorer, workspace):
    (tmp_path / "parts.py").write_text(COUNTING_OPTIMIZER)
    sweep = write_sweep(tmp_path, scorer, {"train.optimizer": "counting"}, plugins=["parts.py"])
    run_here(sweep, "--set", "train.stop_at=5")
    for location in (workspace, tmp_path / "undisturbed"):
        run_here(sweep, "--workspace", location)
    assert_identical(run_folder(workspace, "R1"), run_folder(tmp_path / "undisturbed", "R1"))

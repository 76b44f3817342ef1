import json
import shutil

import pytest

from langdit.formulations.building import build
from langdit.spec.expand import load_sweeps
from tests.support import ROOT, langdit_here, langdit_process, run_folder, run_here, write_sweep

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


@pytest.fixture(autouse=True)
def no_plugins():
    from langdit.spec import plugin_source

    yield
    while plugin_source._ACTIVE:
        plugin_source._deactivate(plugin_source._ACTIVE.popitem()[1])


@pytest.mark.parametrize("reference", ["parts.py", "lab.parts"])
def test_every_kind_of_part(reference, tmp_path, scorer, workspace):
    (tmp_path / "lab").mkdir()
    for name, source in {"parts.py": EVERY_KIND, "lab/parts.py": EVERY_KIND, "lab/__init__.py": ""}.items():
        (tmp_path / name).write_text(source)
    sweep = write_sweep(tmp_path, scorer, plugins=[reference], ladder={"R1": {}, "mine": CHANGES})
    run_here(sweep)
    folder, variant = run_folder(workspace, "mine-seed1"), load_sweeps([str(sweep)])[0].variants[1]
    values, model = folder.journal.read()[-1]["values"], build(variant.spec, 0)
    assert (values["gate/shortcut"], values["gate/feedback"]) == (0.5, 0.75)
    assert folder.evaluation(*folder.slots())["cost"]["denoiser_calls"] == 7
    assert variant.parameters == sum(value.numel() for value in model.parameters())
    assert (model.network.head_norm.bias == 0.25).all()
    assert langdit_here("export", sweep, "--out", tmp_path / "export")[0] == 0


@pytest.mark.parametrize(
    ("source", "change", "expected"),
    [
        (EVERY_KIND, CHANGES | {"model.norm_options.strenght": 1}, "Did you mean 'model.norm_options.strength'?"),
        (EVERY_KIND, CHANGES | {"model.norm_options.strength": "much"}, "valid number"),
        (
            EVERY_KIND.replace('"tanh"', '"rms"'),
            {},
            "parts.py:9: the plugin failed to load: a norm called 'rms' is built in",
        ),
        ("x = 1\nx = (", {}, "parts.py:2"),
        (EVERY_KIND.replace(".tanh()", ".tahn()"), CHANGES, "'tanh' cannot be built and run: AttributeError"),
    ],
    ids=["misspelt option", "bad option", "taken name", "syntax", "broken forward"],
)
def test_a_bad_plugin_stops_before_anything_starts(source, change, expected, tmp_path, scorer, workspace):
    (tmp_path / "parts.py").write_text(source)
    assert (
        expected in run_here(write_sweep(tmp_path, scorer, plugins=["parts.py"], ladder={"mine": change}), expect=2)[1]
    )
    assert not workspace.exists()


def test_the_example_rung_trains_alone_and_its_source_is_its_identity(tmp_path, scorer, workspace):
    shutil.copytree(ROOT / "sweeps", tmp_path / "sweeps")
    example, plugin = tmp_path / "sweeps" / "swiglu.yaml", tmp_path / "sweeps" / "swiglu.py"
    options = ["--scale", write_sweep(tmp_path, scorer).with_name("mini.yaml"), "--seeds", "1"]
    assert len(plugin.read_text().splitlines()) < 40
    run_here("ladder", *options)
    assert "1 run(s) to do, 7 done already" in run_here(example, *options)[1]
    assert langdit_here("report", example, *options, "--out", tmp_path / "report")[0] == 0
    assert "| R8 | model.ff: swiglu |" in (tmp_path / "report" / "tables" / "swiglu-table4.md").read_text()

    assert "never imports code" in langdit_process("sample", "R8-seed1", expect=2).stderr
    assert len(langdit_process("sample", "R8-seed1", "--plugin", plugin).stdout.splitlines()) == 8

    plugin.write_text(plugin.read_text().replace("silu", "gelu"))
    runs = json.loads(langdit_here("sweep", "plan", example, *options, "--json")[1])["runs"]
    assert [run["status"] for run in runs] == ["done"] * 7 + ["new"]

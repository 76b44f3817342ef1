"""A listed plugin's part wins over a built-in one of its name, and is in the identity of every run that uses it."""

import pytest
from torch import nn

from langdit.formulations.building import build
from langdit.sweep.planner import plan_sweeps
from tests.plugins.support import planned
from tests.support import MASKED, PLAID, final_state, run_folder, run_here, write_sweep

IDLE_LAYER = """
@plugins.KIND("NAME")
class Mine(nn.Module):
    def __init__(self, spec):
        super().__init__()

    def forward(self, h, *others):
        return RESULT
"""


def idle_layer(kind, name, result="h"):
    return IDLE_LAYER.replace("KIND", kind).replace("NAME", name).replace("RESULT", result)


DEFAULTS = {
    "norm": idle_layer("norm", "layer"),
    "attention": idle_layer("attention", "rotary"),
    "feed_forward": idle_layer("feed_forward", "gelu"),
    "block": idle_layer("block", "modulated"),
    "calibration": idle_layer("calibration", "none", "h[:, 0]"),
    "gate": idle_layer("gate", "none"),
    "optimizer": "plugins.optimizer('adamw')(lambda spec, groups: torch.optim.SGD(groups))",
    "formulation": "@plugins.formulation('langflow')\nclass Mine(plugins.LangFlow):\n    pass",
}


@pytest.mark.parametrize("kind", DEFAULTS)
def test_a_replaced_default_is_in_the_identity_of_just_the_sweep_that_lists_it(kind, sweep_with, tmp_path, scorer):
    plain = write_sweep(tmp_path, scorer, name="plain")
    before = planned(plain)["R1"]
    listing, beside = plan_sweeps([str(sweep_with(DEFAULTS[kind])), str(plain)])
    (run,) = listing.runs
    (plugin,) = listing.plugins
    assert run.identity["plugins"] == [plugin.digest]
    assert run.spec().parts[kind].plugin == plugin.digest
    assert run.run_id != before.run_id
    assert beside.runs[0].run_id == before.run_id
    assert beside.runs[0].spec().parts[kind].plugin is None


def test_only_the_runs_that_use_the_replaced_part_are_new(sweep_with, tmp_path, scorer):
    ladder = {"R1": {}, "R2": {"model.norm": "rms"}}
    plain = planned(write_sweep(tmp_path, scorer, name="plain", ladder=ladder))
    replaced = planned(sweep_with(DEFAULTS["norm"], ladder=ladder))
    assert replaced["R2"].run_id == plain["R2"].run_id
    assert replaced["R1"].parameters == plain["R1"].parameters - 3 * 16
    assert not any(isinstance(layer, nn.LayerNorm) for layer in build(replaced["R1"].spec(), 0).modules())


WITH_OPTIONS = """
class Options(plugins.LangFlowSettings):
    extra: int = 3

@plugins.formulation("langflow", Options)
class Mine(plugins.LangFlow):
    pass

class Momentum(plugins.Settings):
    momentum: float = 0.5

plugins.optimizer("adamw", Momentum)(lambda spec, groups, options: torch.optim.SGD(groups, momentum=options.momentum))

@plugins.gate("none", Momentum)
class Gate(nn.Identity):
    def forward(self, confidence, draws):
        return confidence
"""


def test_a_replaced_default_has_its_own_options_and_is_what_trains(sweep_with, workspace):
    sweep = sweep_with(WITH_OPTIONS)
    settings = planned(sweep)["R1"].settings
    assert settings["formulation.extra"] == 3
    assert settings["self_cond.options.momentum"] == 0.5
    run_here(sweep)
    state = final_state(run_folder(workspace, "R1"))
    assert "network.head.weight/momentum_buffer" in state["optimizer"]


def test_the_value_of_a_replaced_fixed_gate_is_in_the_identity(sweep_with):
    ladder = {"low": {"self_cond.gate": "fixed", "self_cond.value": 0.25}, "high": {"self_cond.value": 0.5}}
    runs = planned(sweep_with(idle_layer("gate", "fixed"), ladder=ladder))
    assert runs["low"].run_id != runs["high"].run_id


@pytest.mark.parametrize("formulation", [PLAID, MASKED], ids=["plaid", "masked"])
def test_a_replaced_default_that_does_not_apply_is_refused(formulation, sweep_with, workspace):
    _, errors = run_here(sweep_with(DEFAULTS["calibration"], formulation), expect=2)
    assert "shortcut.calibration does not apply" in errors
    assert "A plugin replaces its default" in errors


@pytest.mark.parametrize("name", ["gen_ppl", "Entropy", "nelbo", "duplicates"])
def test_a_metric_cannot_take_the_column_of_one_that_every_evaluation_has(name, sweep_with, workspace):
    _, errors = run_here(sweep_with(f"plugins.metric('{name}', better='lower', label='Mine')(len)"), expect=2)
    assert "Give your metric another name" in errors

"""Decays of the learning rate, against their formulas."""

import math

import pytest
import torch

from langdit.config.rate_schedule import rate_factor
from langdit.errors import InputError
from tests.plugins.support import planned
from tests.support import ROOT, assert_identical, final_state, logged, run_folder, run_here, tiny_spec, write_sweep

EXAMPLE = str(ROOT / "sweeps" / "examples" / "decay.py")
DECAY = """
@plugins.decay("mine")
def mine(done):
    return FACTOR
"""
POWER = """
class Options(plugins.Settings):
    power: float = 1

@plugins.decay("power", Options)
def power(done, options):
    return (1 - done) ** options.power
"""


def factors(spec):
    return [rate_factor(spec, step) for step in range(1, spec.train.steps + 1)]


def logged_rates(folder):
    return [values["train/lr"] for values in logged(folder)[0].values() if "train/lr" in values]


@pytest.mark.parametrize(("decay", "halfway", "last"), [("linear", 0.6, 0.2008), ("cosine", 0.6, 0.200002)])
def test_a_decay_falls_to_its_floor(decay, halfway, last):
    spec = tiny_spec({"train.steps": 1002, "train.decay": decay, "train.decay_floor": 0.2})
    assert [rate_factor(spec, step) for step in (1, 2, 3, 503, 1002)] == pytest.approx([0.5, 1, 1, halfway, last])


def test_a_floor_may_be_a_percentage():
    assert tiny_spec({"train.decay": "linear", "train.decay_floor": "7%"}).train.decay_floor == 0.07


def test_the_example_branches_off_a_run_without_plugins(tmp_path, scorer, workspace):
    decay = {"train.decay": "sqrt", "train.decay_from": 8, "train.decay_floor": 0.1}
    variants = {
        "whole": {"set": decay},
        "branch": {"set": decay | {"train.continue_from": {"variant": "R1", "step": 8}}},
    }
    run_here(write_sweep(tmp_path, scorer, {"resources.log_every": 1}, plugins=[EXAMPLE], variants=variants))
    whole, branch = (run_folder(workspace, name) for name in variants)
    expected = [0.5, *[1] * 7, *(0.1 + 0.9 * (1 - math.sqrt(quarters / 4)) for quarters in range(4))]
    assert logged_rates(whole) == pytest.approx([3e-3 * factor for factor in expected])
    torch.testing.assert_close(final_state(branch), final_state(whole), rtol=0, atol=0)


@pytest.mark.slow
def test_a_plugins_linear_decay_gives_the_built_in_ones_run(sweep_with, workspace):
    sweep = sweep_with(POWER, ladder={"R1": {"train.decay": "linear"}, "R2": {"train.decay": "power"}})
    run_here(sweep, "--set", "train.stop_at=7")
    run_here(sweep)
    assert_identical(run_folder(workspace, "R1"), run_folder(workspace, "R2"))


def test_options_and_the_floor_change_the_rate_and_the_identity(sweep_with):
    rungs = {"R1": {}, "R2": {"train.decay_options.power": 2}, "R3": {"train.decay_floor": 0.5}}
    runs = planned(sweep_with(POWER, {"train.decay": "power"}, ladder=rungs)).values()
    assert [rate_factor(run.spec(), 8) for run in runs] == [0.5, 0.25, 0.625]
    assert len({run.run_id for run in runs}) == 3


@pytest.mark.parametrize("name", ["mine", "none"])
def test_a_decay_has_no_effect_before_it_starts(name, sweep_with):
    source = DECAY.replace("FACTOR", "0.25").replace('"mine"', f'"{name}"')
    rungs = {"R1": {"train.decay_from": 10}, "R2": {"train.decay_from": 4}}
    late, early = planned(sweep_with(source, {"train.decay": name}, ladder=rungs)).values()
    assert factors(late.spec()) == [0.5, *[1] * 9, 0.25, 0.25]
    assert early.run_id != late.run_id


@pytest.mark.parametrize(
    ("factor", "problem"),
    [
        ("0.85 - done", "gives -0.05 for 0.9, but a factor"),
        ("float('nan') if done == 0.3 else 1", "gives nan for 0.3"),
        ("float('inf')", "gives inf for 0"),
        ("1 / done", "gives no number for 0: ZeroDivisionError"),
        ("None", "gives no number for 0: TypeError"),
    ],
)
def test_a_factor_that_no_rate_can_have_is_refused_in_planning(factor, problem, sweep_with):
    sweep = sweep_with(DECAY.replace("FACTOR", factor), {"train.decay": "mine", "train.stop_at": 3})
    with pytest.raises(InputError, match=rf"parts.py:\d: the plugin's decay 'mine' {problem}"):
        planned(sweep)


@pytest.mark.parametrize(
    ("decay", "problem"), [("none", "decay_floor would have no effect"), ("mine", "ends at 0.5 and not at 0")]
)
def test_a_floor_that_would_not_be_reached_is_refused(decay, problem, sweep_with):
    sweep = sweep_with(DECAY.replace("FACTOR", "1 - done / 2"), {"train.decay": decay, "train.decay_floor": 0.1})
    with pytest.raises(InputError, match=problem):
        planned(sweep)


def test_the_benchmarks_steps_past_the_end_keep_the_last_rate():
    spec = tiny_spec({"train.decay": "linear"})
    assert [rate_factor(spec, step) for step in (12, 13, 500)] == pytest.approx([0.1] * 3)

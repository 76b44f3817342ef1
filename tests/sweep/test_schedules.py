"""A warm-up or decay that does not do what it seems to is told. The laptop's warm-ups are 400 and 50 of 2,000 steps."""

import pytest

from langdit.sweep.planner import Overrides, plan_sweeps
from langdit.sweep.schedules import planned_schedule_warnings
from tests.support import langdit_here, run_here, shown, write_sweep


def warnings_of(tmp_path, settings):
    (tmp_path / "a.yaml").write_text(f"scale: laptop\nladder: {{R1: {{}}}}\nset: {{{settings}}}")
    return planned_schedule_warnings(plan_sweeps([str(tmp_path / "a.yaml")]))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("train.steps: 399", "train.warmup ends at step 400, after train.steps (399)"),
        ("shortcut.warmup: 2001", "shortcut.warmup ends at step 2,001, after train.steps (2,000)"),
        ("train.stop_at: 399", "at step 399 the learning rate is still warming up"),
        ("report.step: 500, shortcut.warmup: 501", "at step 500 the shortcut is still warming up"),
        ("train.decay_from: 100%", "never decays"),
        ("train.decay_from: auto, train.warmup: 100%", "never decays"),
        ("train.decay_from: 399", "never reaches train.lr"),
        ("train.warmup_from: 100", "the steps up to it have no warm-up"),
    ],
)
def test_each_fault_gets_one_warning(settings, expected, tmp_path):
    (warning,) = warnings_of(tmp_path, settings)
    assert warning.startswith("In R1, ")
    assert expected in warning


@pytest.mark.parametrize(
    "settings",
    [
        "train.stop_at: 400",
        "train.decay_from: 400",
        "train.warmup: 100%, train.decay: none",
        "eval.every: 100",
        "formulation.name: masked, shortcut.warmup: 5000",
    ],
)
def test_a_sound_schedule_gets_none(settings, tmp_path):
    assert warnings_of(tmp_path, settings) == []


@pytest.mark.parametrize("scale", ["smoke", "laptop", "gpu", "paper"])
def test_the_shipped_schedules_get_none(scale):
    assert planned_schedule_warnings(plan_sweeps(["ladder", "extended"], Overrides(scale))) == []


def test_both_the_plan_and_the_run_warn(tmp_path, scorer, workspace):
    sweep = write_sweep(tmp_path, scorer, {"train.steps": 2, "train.warmup": 3})
    expected = "Warning: In R1, train.warmup ends at step 3"
    assert expected in langdit_here("sweep", "plan", sweep)[2]
    assert expected in run_here(sweep)[1]
    assert expected in shown(sweep)

"""The transfer sweep, and which settings apply to `flm` and `uniform`."""

import pytest

from langdit import registry
from langdit.errors import InputError
from langdit.sweep.planner import Overrides, plan_sweeps, scale_spec

BOTH = pytest.mark.parametrize("name", ["flm", "uniform"])


def identities(sweep, *assignments):
    (plan,) = plan_sweeps([sweep], Overrides(assignments=assignments))
    return {name: run.identity for name, run in plan.variants.items()}


def test_each_formulation_is_contrasted_with_itself_over_the_same_change():
    (plan,) = plan_sweeps(["transfer"])
    contrasted = []
    for comparison in plan.comparisons:
        changed, baseline = (plan.variants[name].settings for name in (comparison.variant, comparison.baseline))
        assert {key for key in changed if changed[key] != baseline[key]} == {"model.norm", "model.qk_norm"}
        contrasted.append(changed["formulation.name"])
    assert sorted(contrasted) == sorted(part.name for part in registry.parts_of(None) if part.kind == "formulation")


def test_it_shares_the_runs_of_the_other_sweeps():
    others = [identity for sweep in ("ladder", "plaid", "baselines") for identity in identities(sweep).values()]
    own = {name for name, identity in identities("transfer").items() if identity not in others}
    assert own == {"flm", "flm-R3", "uniform", "uniform-R3"}


@BOTH
def test_the_conditioning_is_in_the_identity_and_the_shortcut_is_not(name):
    usual = identities("transfer")[name]
    assert identities("transfer", "model.cond_width=16")[name] != usual
    assert identities("transfer", "shortcut.warmup=7", "self_cond.fraction=0.5")[name] == usual


@BOTH
@pytest.mark.parametrize("setting", ["shortcut.detach=true", "shortcut.calibration=noise", "self_cond.gate=confidence"])
def test_r5_to_r7_are_refused(name, setting):
    with pytest.raises(InputError, match=f"does not apply to {name}, which has no"):
        scale_spec("laptop", [f"formulation.name={name}", setting])

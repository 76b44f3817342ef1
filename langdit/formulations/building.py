"""From a spec to its model: for use, or to be counted."""

from contextlib import suppress
from dataclasses import replace

import torch

from langdit.config.cost_formulas import ModelCost
from langdit.config.settings import RunSpec
from langdit.errors import InputError, first_line
from langdit.formulations import autoregressive  # noqa: F401 (Importing a built-in part binds its code.)
from langdit.formulations.discrete import masked  # noqa: F401
from langdit.formulations.gaussian import langflow, plaid, samplers  # noqa: F401
from langdit.formulations.language_model import LanguageModel
from langdit.model.assembly import kinds_built
from langdit.model.randomness import initial_seed, named, seeded
from langdit.registry.kinds import KINDS
from langdit.registry.plugin_code import blame, definitions


def build(spec: RunSpec, seed: int, end_of_text: int | None = None) -> LanguageModel:
    """The spec's model with its starting weights, on the CPU."""
    with initial_seed(seed):
        model: LanguageModel = named("formulation", spec.parts["formulation"].build, spec)
    if end_of_text is not None:
        model.end_of_text = end_of_text
    return model


def check_wiring(model: LanguageModel) -> list[str]:
    """Before training, and again on trained weights, since a layer that starts at zero hides what it will do."""
    if not model.spec.plugin_ids or not model.traits.causal:
        return []
    training = model.training
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        warnings = model.eval().check_wiring()
    model.train(training)
    return warnings


def _counted_on(device: str, spec: RunSpec) -> tuple[ModelCost, set[str]]:
    with torch.device(device), seeded(torch.device("cpu"), "counting"):
        with kinds_built() as built:
            model = build(spec, 0)
        shapes = {name: tuple(value.shape) for name, value in model.state_dict().items()}
        return replace(model.counted_cost(), shapes=shapes), built


def _counted(spec: RunSpec) -> tuple[ModelCost, set[str]]:
    # The meta device needs no memory, but has no values for code that branches on them.
    with suppress(Exception):
        return _counted_on("meta", spec)
    try:
        return _counted_on("cpu", spec)
    except Exception as error:  # The plugin's own code can raise anything.
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"{blame(error, spec.parts.values())} cannot be built and run: {cause}") from None


def counted_cost(spec: RunSpec) -> ModelCost:
    cost, built = _counted(spec)
    for kind in [KINDS[name] for name in spec.parts if KINDS[name].chosen_by.startswith("model.")]:
        # The run would pass for a test of a change that it does not have.
        if kind.name not in built and spec.parts[kind.name].name != kind.default:
            raise InputError(
                f"{definitions(spec.parts[name] for name in ('formulation', 'block'))} builds no {kind.label}, so "
                f"{kind.chosen_by} would have no effect. Remove it, or call plugins.build_part('{kind.name}', …)."
            )
    return cost

"""Public: how a plugin registers a part of its own.

Each decorator takes the name that a sweep file will use, and optionally a class of validated options. The decorated
class is built as `Part(spec)`, or as `Part(spec, options)` if it has options. Its parameters and FLOPs are counted
by building it without memory, so it needs no formula.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from langdit.errors import InputError, first_line
from langdit.formulations.base import Batch, Formulation, Loss, RateGroup, add_noise, alpha_sigma
from langdit.formulations.langflow import LangFlow
from langdit.formulations.plaid import Plaid
from langdit.model.randomness import Draws, named
from langdit.model.vocabulary import Regression, Vocabulary
from langdit.spec import registry
from langdit.spec.parts import FormulationSettings, LangFlowSettings, PlaidSettings
from langdit.spec.plugin_source import loading
from langdit.spec.registry import Cost, Kind, Part
from langdit.spec.settings import RunSpec
from langdit.spec.values import Settings

__all__ = [
    "Batch",
    "Draws",
    "Formulation",
    "FormulationSettings",
    "LangFlow",
    "LangFlowSettings",
    "Loss",
    "Plaid",
    "PlaidSettings",
    "RateGroup",
    "Regression",
    "RunSpec",
    "Settings",
    "Vocabulary",
    "add_noise",
    "alpha_sigma",
    "calibration",
    "feed_forward",
    "formulation",
    "gate",
    "named",
    "norm",
]

Builder = TypeVar("Builder", bound=Callable[..., nn.Module])
_OPTIONS_AT = {
    "norm": "model.norm_options",
    "feed_forward": "model.ff_options",
    "calibration": "shortcut.options",
    "gate": "self_cond.options",
    "formulation": "formulation",
}


def _count(kind: Kind, module: Any, spec: RunSpec) -> Cost:
    length = spec.data.length
    with FlopCounterMode(display=False) as counter:
        if kind == "formulation":
            state = torch.empty(1, length, module.state_width)
            module.embed(state, torch.empty(1), state)
        elif kind != "gate":
            module(
                torch.empty(1, spec.model.conditioning)
                if kind == "calibration"
                else torch.empty(1, length, spec.model.width)
            )
    parameters, flops = sum(value.numel() for value in module.parameters()), counter.get_total_flops() / length
    if kind != "formulation":
        return Cost(parameters, flops)
    shared = sum(value.numel() for value in module.network.parameters())
    return Cost(parameters - shared, flops, module.state_width, module.trains_posterior_mean)


def _measured_cost(kind: Kind, name: str, spec: RunSpec) -> Cost:
    try:
        with torch.device("meta"):
            return _count(kind, registry.find(kind, name).build(spec), spec)
    except Exception as error:  # The plugin's own code can raise anything.
        raise InputError(
            f"the plugin's {kind} '{name}' cannot be built and run: {type(error).__name__}: {first_line(error)}"
        ) from None


def _register(kind: Kind, name: str, options: type[Settings] | None) -> Callable[[Builder], Builder]:
    base = FormulationSettings if kind == "formulation" else Settings
    if options is not None and not issubclass(options, base):
        raise InputError(f"the options of '{name}' must be a subclass of langdit.plugins.{base.__name__}.")

    def decorate(builder: Builder) -> Builder:
        def build(spec: RunSpec) -> nn.Module:
            takes_options = options is not None and kind != "formulation"
            return builder(spec, attrgetter(_OPTIONS_AT[kind])(spec)) if takes_options else builder(spec)

        # Imported in any other way, as by its author's tests, the plugin has no fingerprint and registers nothing.
        if (plugin := loading.get()) is not None:
            cost = partial(_measured_cost, kind, name.lower())
            registry.register(Part(kind, name.lower(), build, cost, options or base, plugin=plugin))
        return builder

    return decorate


def norm(name: str, options: type[Settings] | None = None) -> Callable[[Builder], Builder]:
    """For `model.norm`, with `model.norm_options`. It maps [rows, tokens, width] to the same."""
    return _register("norm", name, options)


def feed_forward(name: str, options: type[Settings] | None = None) -> Callable[[Builder], Builder]:
    """For `model.ff`, with `model.ff_options`. It maps [rows, tokens, width] to the same."""
    return _register("feed_forward", name, options)


def calibration(name: str, options: type[Settings] | None = None) -> Callable[[Builder], Builder]:
    """For `shortcut.calibration`, with `shortcut.options`. It maps c_γ [rows, conditioning] to a multiplier [rows]."""
    return _register("calibration", name, options)


def gate(name: str, options: type[Settings] | None = None) -> Callable[[Builder], Builder]:
    """For `self_cond.gate`, with `self_cond.options`. It maps (confidence [rows, tokens], draws) to weights."""
    return _register("gate", name, options)


def formulation(name: str, options: type[FormulationSettings] | None = None) -> Callable[[Builder], Builder]:
    """For `formulation.name`: a subclass of `Formulation`, built as `Part(spec)`, with `spec.formulation`."""
    return _register("formulation", name, options)

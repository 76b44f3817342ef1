"""Public: how a plugin registers a part of its own.

Each decorator takes the name that a sweep file will use, and optionally a class of validated options, which the part
then gets as its last argument. A model with a plugin in it is counted by building it, so a part needs no formula.
"""

import re
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Protocol, TypeVar

from langdit.config.evaluations import OWN_SAMPLER
from langdit.config.settings import RunSpec
from langdit.errors import InputError
from langdit.evaluation.metrics import Sample
from langdit.formulations.autoregressive import Autoregressive
from langdit.formulations.discrete.masked import Masked
from langdit.formulations.gaussian.formulation import Formulation
from langdit.formulations.gaussian.langflow import LangFlow
from langdit.formulations.gaussian.noise import add_noise, alpha_sigma
from langdit.formulations.gaussian.plaid import Plaid
from langdit.formulations.language_model import Batch, Given, LanguageModel, Loss, RateGroup, Sampling
from langdit.model.assembly import build_part
from langdit.model.cache import KeyValueCache
from langdit.model.head.vocabulary import Features, Regression, Vocabulary
from langdit.model.layers import Attention
from langdit.model.network import Network
from langdit.model.randomness import Draws, named
from langdit.registry import table as registry
from langdit.registry import traits as families
from langdit.registry.metrics import Metric
from langdit.registry.plugin_code import innermost_line, loading
from langdit.registry.table import Origin, Part
from langdit.registry.traits import FormulationSettings, LangFlowSettings, PlaidSettings, Traits
from langdit.values import Settings
from langdit.workspace.results import refuse_taken_column

__all__ = [
    "Attention",
    "Autoregressive",
    "Batch",
    "Draws",
    "Features",
    "Formulation",
    "FormulationSettings",
    "Given",
    "KeyValueCache",
    "LangFlow",
    "LangFlowSettings",
    "LanguageModel",
    "Loss",
    "Masked",
    "Network",
    "Plaid",
    "PlaidSettings",
    "RateGroup",
    "Regression",
    "RunSpec",
    "Sample",
    "Sampling",
    "Settings",
    "Traits",
    "Vocabulary",
    "add_noise",
    "alpha_sigma",
    "attention",
    "block",
    "build_part",
    "calibration",
    "feed_forward",
    "formulation",
    "gate",
    "metric",
    "named",
    "norm",
    "optimizer",
    "sampler",
]

Builder = TypeVar("Builder", bound=Callable[..., Any])


class Decorator(Protocol):
    def __call__(self, builder: Builder, /) -> Builder: ...


def _require_subclass(name: str, options: type[Settings] | None, base: type[Settings]) -> None:
    if options is not None and not issubclass(options, base):
        raise InputError(f"the options of '{name}' must be a subclass of langdit.plugins.{base.__name__}.")


def _decorator(kind: str, name: str, options: type[Settings] | None, **described: Any) -> Decorator:
    _require_subclass(name, options, Settings)

    def decorate(builder: Builder) -> Builder:
        _register(Part(kind, name.lower(), builder, options or Settings, options is not None, **described))
        return builder

    return decorate


def _register(part: Part) -> None:
    # Imported in any other way, as by its author's tests, the plugin has no fingerprint and registers nothing.
    if (plugin := loading.get()) is not None:
        origin = Origin(plugin.digest, plugin.module, *(innermost_line(traceback.extract_stack()) or (plugin.label, 1)))
        declared = part.metric and part.metric.model_copy(update={"plugin_id": plugin.id})
        registry.register(replace(part, origin=origin, metric=declared))


def _require_plain_name(name: str) -> None:
    """It becomes part of a setting, a column and a key in MLflow."""
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name.lower()) or name.lower() == OWN_SAMPLER:
        raise InputError(
            f"'{name}' cannot be used. Give a word of letters, digits, '_' and '-', other than '{OWN_SAMPLER}'."
        )


def norm(name: str, options: type[Settings] | None = None) -> Decorator:
    """For `model.norm`: built as `Part(spec)`. It maps [rows, tokens, width] to the same."""
    return _decorator("norm", name, options)


def feed_forward(name: str, options: type[Settings] | None = None) -> Decorator:
    """For `model.ff`: built as `Part(spec)`. It maps [rows, tokens, width] to the same."""
    return _decorator("feed_forward", name, options)


def attention(name: str, options: type[Settings] | None = None) -> Decorator:
    """For `model.attention`: built as `Part(spec)`, and called as `(h, cos, sin)`."""
    return _decorator("attention", name, options)


def block(name: str, options: type[Settings] | None = None) -> Decorator:
    """For `model.block`: built as `Part(spec)`, and called as `(h, conditioning, cos, sin)`."""
    return _decorator("block", name, options)


def calibration(name: str, options: type[Settings] | None = None) -> Decorator:
    """For `shortcut.calibration`: built as `Part(spec)`. It maps c_γ [rows, conditioning] to a multiplier [rows]."""
    return _decorator("calibration", name, options)


def gate(name: str, options: type[Settings] | None = None) -> Decorator:
    """For `self_cond.gate`: built as `Part(spec)`. It maps (confidence [rows, tokens], draws) to weights."""
    return _decorator("gate", name, options)


def optimizer(name: str, options: type[Settings] | None = None) -> Decorator:
    """For `train.optimizer`: a function of `(spec, groups)` that gives one of PyTorch's optimisers, or a list."""
    return _decorator("optimizer", name, options)


def sampler(name: str, options: type[Settings] | None = None, *, family: str = "gaussian") -> Decorator:
    """For `eval.sampler`: a function of `(model, draws, vocabulary, sampling)` that gives ids [rows, tokens]."""
    _require_plain_name(name)
    return _decorator("sampler", name, options, traits=Traits(family))


def metric(
    name: str,
    options: type[Settings] | None = None,
    *,
    better: Literal["lower", "higher"],
    label: str | None = None,
    unit: str = "",
    scale: Literal["log", "linear", "share"] = "linear",
    across_tokenizers: bool = False,
) -> Decorator:
    """For `eval.metrics`: a function of a list of `Sample` that gives a number."""
    _require_plain_name(name)
    declared = Metric(
        name=name.lower(),
        label=label or name,
        unit=unit,
        better=better,
        scale=scale,
        stage="scores",
        across_tokenizers=across_tokenizers,
    )
    refuse_taken_column(declared)
    return _decorator("metric", name, options, metric=declared)


def _traits_of(builder: Callable[..., Any], options: type[FormulationSettings] | None) -> Traits:
    if not (isinstance(builder, type) and issubclass(builder, LanguageModel)):  # A function that gives a Formulation.
        return families.PLAID if options and issubclass(options, PlaidSettings) else families.GAUSSIAN
    has_bounds = builder.traits.further_bounds or builder.further_bounds is not LanguageModel.further_bounds
    return replace(builder.traits, further_bounds=has_bounds)


def formulation(name: str, options: type[FormulationSettings] | None = None) -> Decorator:
    """For `formulation.name`: a subclass of `LanguageModel`, built as `Part(spec)`, with `spec.formulation`."""
    _require_subclass(name, options, FormulationSettings)

    def decorate(builder: Builder) -> Builder:
        traits = _traits_of(builder, options)
        _register(Part("formulation", name.lower(), builder, options or traits.options, traits=traits))
        return builder

    return decorate

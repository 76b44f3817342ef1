"""The interface for plugins: decorators that register a part, and the classes that parts are written with.

A sweep file lists a plugin under `plugins:`, and a setting chooses its part by name. In that sweep the part wins over a
built-in one of the same name. A model with a plugin in it is counted by building it, so a part needs no cost formula.

In the shapes below, B is rows, L tokens, d `spec.model.width`, and c `spec.model.conditioning`.
"""

import inspect
import re
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Protocol, TypeVar

from langdit import registry
from langdit.config.evaluations import OWN_SAMPLER
from langdit.config.settings import RunSpec
from langdit.errors import InputError
from langdit.evaluation.metrics import Sample
from langdit.evaluation.probes.held_out import HeldOut, Rows
from langdit.formulations.autoregressive import Autoregressive
from langdit.formulations.discrete.masked import Masked
from langdit.formulations.discrete.uniform import Uniform
from langdit.formulations.gaussian.flm import FLM
from langdit.formulations.gaussian.formulation import Formulation
from langdit.formulations.gaussian.langflow import LangFlow
from langdit.formulations.gaussian.noise import add_noise, alpha_sigma, euler_step
from langdit.formulations.gaussian.one_hot import OneHotFormulation
from langdit.formulations.gaussian.plaid import Plaid
from langdit.formulations.language_model import Batch, Given, LanguageModel, Loss, RateGroup, Sampling
from langdit.formulations.loss_parts import LOSS_KINDS, LossParts
from langdit.model.arrangement import Blocks
from langdit.model.assembly import build_part
from langdit.model.cache import KeyValueCache
from langdit.model.head.vocabulary import Features, Regression, Vocabulary
from langdit.model.layers import Attention
from langdit.model.network import Network
from langdit.model.randomness import Draws, named, to_device
from langdit.registry.metrics import Metric
from langdit.registry.plugin_code import innermost_line, loading
from langdit.registry.table import Origin, Part
from langdit.registry.traits import FormulationSettings, LangFlowSettings, PlaidSettings, Traits
from langdit.values import Settings
from langdit.workspace.results import refuse_taken_column

__all__ = [
    "FLM",
    "Attention",
    "Autoregressive",
    "Batch",
    "Blocks",
    "Draws",
    "Features",
    "Formulation",
    "FormulationSettings",
    "Given",
    "HeldOut",
    "KeyValueCache",
    "LangFlow",
    "LangFlowSettings",
    "LanguageModel",
    "Loss",
    "LossParts",
    "Masked",
    "Network",
    "OneHotFormulation",
    "Plaid",
    "PlaidSettings",
    "RateGroup",
    "Regression",
    "Rows",
    "RunSpec",
    "Sample",
    "Sampling",
    "Settings",
    "Traits",
    "Uniform",
    "Vocabulary",
    "add_noise",
    "alpha_sigma",
    "attention",
    "block",
    "build_part",
    "calibration",
    "decay",
    "euler_step",
    "feed_forward",
    "formulation",
    "gate",
    "loss_term",
    "loss_weight",
    "metric",
    "named",
    "network",
    "norm",
    "optimizer",
    "probe",
    "sampler",
    "times",
    "to_device",
]

Builder = TypeVar("Builder", bound=Callable[..., Any])


class Decorator(Protocol):
    """A decorator that registers a class or function, and gives it back unchanged."""

    def __call__(self, builder: Builder, /) -> Builder: ...


def _require_subclass(name: str, options: type[Settings] | None, base: type[Settings]) -> None:
    if options is not None and not issubclass(options, base):
        raise InputError(f"the options of '{name}' must be a subclass of langdit.plugins.{base.__name__}.")


def _decorator(kind: str, name: str, options: type[Settings] | None, **described: Any) -> Decorator:
    _require_subclass(name, options, Settings)

    def decorate(builder: Builder) -> Builder:
        if kind in (*LOSS_KINDS, "network") and inspect.isfunction(builder):
            raise InputError(
                f"'{name}' must be a subclass of torch.nn.Module, and is a function. Make the function its forward, "
                "and give it an __init__(self, spec)."
            )
        _register(Part(kind, name.lower(), builder, options or Settings, options is not None, **described))
        return builder

    return decorate


def _register(part: Part) -> None:
    plugin = loading.get()
    # Imported in any other way, as by its author's tests, the plugin has no fingerprint and registers nothing.
    if plugin is None:
        return
    if part.metric:
        part = replace(part, metric=part.metric.model_copy(update={"plugin_id": plugin.id}))
    file, line = innermost_line(traceback.extract_stack()) or (plugin.label, 1)
    registry.register(replace(part, origin=Origin(plugin.digest, plugin.module, file, line)))


def _require_plain_name(name: str) -> None:
    """The names of some parts become part of a setting, a column, a key in MLflow or the name of a weight."""
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name.lower()) or name.lower() == OWN_SAMPLER:
        raise InputError(
            f"'{name}' cannot be used. Give a word of letters, digits, '_' and '-', other than '{OWN_SAMPLER}'."
        )


def norm(name: str, options: type[Settings] | None = None) -> Decorator:
    """Registers a module as a norm.

    It is built as `Part(spec)`, and `forward(h)` maps [B, L, d] to [B, L, d].

    Args:
        name: The name by which `model.norm` chooses it.
        options: A subclass of `Settings`, set under `model.norm_options` and given as a last argument.

    Example:
        @plugins.norm("no-gain")
        class NoGain(nn.LayerNorm):
            def __init__(self, spec):
                super().__init__(spec.model.width, elementwise_affine=False)
    """
    return _decorator("norm", name, options)


def feed_forward(name: str, options: type[Settings] | None = None) -> Decorator:
    """Registers a module as a feed-forward layer.

    It is built as `Part(spec)`, and `forward(h)` maps [B, L, d] to [B, L, d].

    Args:
        name: The name by which `model.ff` chooses it.
        options: A subclass of `Settings`, set under `model.ff_options` and given as a last argument.

    Example:
        class Options(plugins.Settings):
            slope: float = 0.1

        @plugins.feed_forward("leaky", Options)
        class Leaky(nn.Sequential):
            def __init__(self, spec, options):
                up = nn.Linear(spec.model.width, spec.model.ff_width)
                down = nn.Linear(spec.model.ff_width, spec.model.width)
                super().__init__(up, nn.LeakyReLU(options.slope), down)
    """
    return _decorator("feed_forward", name, options)


def attention(name: str, options: type[Settings] | None = None) -> Decorator:
    """Registers a module as an attention.

    It is built as `Part(spec)`, and `forward(h, cos, sin)` maps [B, L, d] and the rotary tables to [B, L, d].

    Args:
        name: The name by which `model.attention` chooses it.
        options: A subclass of `Settings`, set under `model.attention_options` and given as a last argument.

    Example:
        @plugins.attention("halved")
        class Halved(plugins.Attention):
            def forward(self, h, cos, sin, cache=None):
                return super().forward(h, cos, sin, cache) / 2
    """
    return _decorator("attention", name, options)


def block(name: str, options: type[Settings] | None = None) -> Decorator:
    """Registers a module as the network's block.

    It is built as `Part(spec)`, and `forward(h, conditioning, cos, sin)` gives [B, L, d]. `conditioning` is the noise
    embedding [B, c], or None in a model without a noise level.

    Args:
        name: The name by which `model.block` chooses it.
        options: A subclass of `Settings`, set under `model.block_options` and given as a last argument.

    Example:
        @plugins.block("attention-only")
        class AttentionOnly(nn.Module):
            def __init__(self, spec):
                super().__init__()
                self.norm = plugins.build_part("norm", spec, "attention_norm")
                self.attention = plugins.build_part("attention", spec, "attention")

            def forward(self, h, conditioning, cos, sin):
                return h + self.attention(self.norm(h), cos, sin)
    """
    return _decorator("block", name, options)


def network(name: str, options: type[Settings] | None = None) -> Decorator:
    """Registers a module as the arrangement of the network's blocks: their skips, sharing and loops.

    It is built as `Part(spec)`, and `forward(h, conditioning, blocks)` gives [B, L, d]. It may call each of the
    `model.depth` blocks any number of times, as `block(h, conditioning)`, but in the same order in every pass.

    Args:
        name: The name by which `model.network` chooses it.
        options: A subclass of `Settings`, set under `model.network_options` and given as a last argument.

    Example:
        @plugins.network("twice")
        class Twice(nn.Module):
            def __init__(self, spec):
                super().__init__()

            def forward(self, h, conditioning, blocks):
                for block in [*blocks, *blocks]:
                    h = block(h, conditioning)
                return h
    """
    return _decorator("network", name, options)


def calibration(name: str, options: type[Settings] | None = None) -> Decorator:
    """Registers a module as a calibration of the shortcut.

    It is built as `Part(spec)`, and `forward(conditioning)` maps the noise embedding [B, c] to a multiplier [B].

    Args:
        name: The name by which `shortcut.calibration` chooses it.
        options: A subclass of `Settings`, set under `shortcut.options` and given as a last argument.

    Example:
        @plugins.calibration("sigmoid")
        class Sigmoid(nn.Linear):
            def __init__(self, spec):
                super().__init__(spec.model.conditioning, 1)

            def forward(self, conditioning):
                return 2 * super().forward(conditioning)[:, 0].sigmoid()
    """
    return _decorator("calibration", name, options)


def gate(name: str, options: type[Settings] | None = None) -> Decorator:
    """Registers a module as a gate on self-conditioning.

    It is built as `Part(spec)`, and `forward(confidence, draws)` maps [B, L] to the feedback's weights [B, L].

    Args:
        name: The name by which `self_cond.gate` chooses it.
        options: A subclass of `Settings`, set under `self_cond.options` and given as a last argument.

    Example:
        @plugins.gate("squared")
        class Squared(nn.Module):
            def __init__(self, spec):
                super().__init__()

            def forward(self, confidence, draws):
                return confidence**2
    """
    return _decorator("gate", name, options)


def times(name: str, options: type[Settings] | None = None) -> Decorator:
    """Registers a module as the spread of the training times.

    It is built as `Part(spec)`, and `forward(u)` maps a stratified uniform [B] to times [B] from 0 to 1, where 1 is the
    most noise.

    Args:
        name: The name by which `loss.times` chooses it.
        options: A subclass of `Settings`, set under `loss.times_options` and given as a last argument.

    Example:
        @plugins.times("noisier")
        class Noisier(nn.Module):
            def __init__(self, spec):
                super().__init__()

            def forward(self, u):
                return u.sqrt()
    """
    _require_plain_name(name)
    return _decorator("times", name, options)


def loss_weight(name: str, options: type[Settings] | None = None) -> Decorator:
    """Registers a module as a factor on the formulation's own weight of each row.

    It is built as `Part(spec)`, and `forward(t, gamma)` maps the times and noise levels, [B] each, to factors [B].

    Args:
        name: The name by which `loss.weight` chooses it.
        options: A subclass of `Settings`, set under `loss.weight_options` and given as a last argument.

    Example:
        @plugins.loss_weight("sigmoid")
        class SigmoidWeight(nn.Module):
            def __init__(self, spec):
                super().__init__()

            def forward(self, t, gamma):
                return gamma.sigmoid()
    """
    _require_plain_name(name)
    return _decorator("loss_weight", name, options)


def loss_term(name: str, options: type[Settings] | None = None) -> Decorator:
    """Registers a module as a further term of the loss, which is added to each position's cross-entropy.

    It is built as `Part(spec)`, and `forward(logits, tokens)` maps a block of logits [n, V] and their true tokens [n]
    to a loss [n].

    Args:
        name: The name by which `loss.terms` lists it.
        options: A subclass of `Settings`, set under `loss.term_options.NAME` and given as a last argument.

    Example:
        @plugins.loss_term("small-logits")
        class SmallLogits(nn.Module):
            def __init__(self, spec):
                super().__init__()

            def forward(self, logits, tokens):
                return 1e-3 * logits.square().mean(-1)
    """
    _require_plain_name(name)
    return _decorator("loss_term", name, options)


def optimizer(name: str, options: type[Settings] | None = None) -> Decorator:
    """Registers a function of `(spec, groups)` that gives a PyTorch optimiser, or a list of them.

    `groups` are PyTorch's parameter groups, each with a `role`: matrix, embedding, gain or schedule.

    Args:
        name: The name by which `train.optimizer` chooses it.
        options: A subclass of `Settings`, set under `train.optimizer_options` and given as a last argument.

    Example:
        @plugins.optimizer("sgd")
        def sgd(spec, groups):
            return torch.optim.SGD(groups, momentum=0.9)
    """
    return _decorator("optimizer", name, options)


def decay(name: str, options: type[Settings] | None = None) -> Decorator:
    """Registers a function from the share of the decay that is done, 0 to 1, to a factor of the learning rate.

    Args:
        name: The name by which `train.decay` chooses it.
        options: A subclass of `Settings`, set under `train.decay_options` and given as a last argument.

    Example:
        @plugins.decay("quadratic")
        def quadratic(done):
            return (1 - done) ** 2
    """
    return _decorator("decay", name, options)


def sampler(name: str, options: type[Settings] | None = None, *, family: str = "gaussian") -> Decorator:
    """Registers a function of `(model, draws, vocabulary, sampling)` that gives token ids [B, L].

    A sampler reads stored checkpoints, so choosing one retrains nothing.

    Args:
        name: The name by which `eval.sampler` chooses it.
        options: A subclass of `Settings`, set under `eval.sampler_options.NAME` and given as a last argument.
        family: The formulations that it is for: "gaussian", "uniform", "masked" or "autoregressive".

    Example:
        @plugins.sampler("one-step")
        def one_step(model, draws, vocabulary, sampling):
            z = draws.normal("start", model.spec.data.length, model.state_width)
            gamma = model.sampling_levels(sampling.nfe)[0]
            features, _ = model.features(z, gamma, None, vocabulary)
            return vocabulary.argmax(features)
    """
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
    """Registers a function of a list of `Sample` that gives one number.

    It is computed from stored samples, so it is filled in for finished runs without generating again.

    Args:
        name: The name by which `eval.metrics` chooses it.
        options: A subclass of `Settings`, set under `eval.metric_options.NAME` and given as a last argument.
        better: Whether "lower" or "higher" values are better.
        label: What tables and figures call it. By default its name.
        unit: Its unit, for tables and figures.
        scale: "log" gives geometric means and differences in percent, and "share" shows a percentage.
        across_tokenizers: Whether models with different tokenizers can be compared by it.

    Example:
        @plugins.metric("words", better="higher", label="Words a sample", across_tokenizers=True)
        def words(samples):
            return sum(len(sample.text.split()) for sample in samples) / len(samples)
    """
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


def probe(
    name: str, options: type[Settings] | None = None, *, x: str = "gamma", family: str | None = None
) -> Decorator:
    """Registers a function of `(model, held_out)` that gives curves, as `{series: {x: value}}`.

    It gets a model of its own with a stored checkpoint's averaged weights, so it may leave hooks or change weights.

    Args:
        name: The name by which `eval.probes` chooses it.
        options: A subclass of `Settings`, set under `eval.probe_options.NAME` and given as a last argument.
        x: What its x is: "gamma", "layer", "position" or a word of your own.
        family: The formulations that it is for: "gaussian", "uniform", "masked" or "autoregressive". By default all.

    Example:
        @plugins.probe("accuracy", family="gaussian")
        def accuracy(model, held_out):
            def measure(gamma):
                right = [rows.vocabulary.argmax(rows.features(gamma)) == rows.tokens for rows in held_out]
                return {"accuracy": torch.cat(right).float().mean()}

            return held_out.by_level(measure)
    """
    _require_plain_name(name)
    if not isinstance(x, str) or not isinstance(family, str | None):
        raise InputError(f"the x and the family of the probe '{name}' must each be one word, such as x='layer'.")
    return _decorator("probe", name, options, axis=x, families=(family,) if family else ())


def _traits_of(name: str, builder: Callable[..., Any]) -> Traits:
    if not (isinstance(builder, type) and issubclass(builder, LanguageModel)):
        raise InputError(f"the formulation '{name}' must be a subclass of langdit.plugins.LanguageModel.")
    has_bounds = builder.traits.further_bounds or builder.further_bounds is not LanguageModel.further_bounds
    return replace(builder.traits, further_bounds=has_bounds)


def formulation(name: str, options: type[FormulationSettings] | None = None) -> Decorator:
    """Registers a subclass of `LanguageModel` as a formulation.

    It is built as `Part(spec)`. A subclass of a built-in formulation keeps its parent's settings and validation.

    Args:
        name: The name by which `formulation.name` chooses it.
        options: A subclass of `FormulationSettings`, set under `formulation` and found in `spec.formulation`.

    Example:
        class Options(plugins.LangFlowSettings):
            extra_calls: int = 4

        @plugins.formulation("longer", Options)
        class Longer(plugins.LangFlow):
            def denoiser_calls(self, nfe):
                return nfe + self.spec.formulation.extra_calls
    """
    _require_subclass(name, options, FormulationSettings)

    def decorate(builder: Builder) -> Builder:
        traits = _traits_of(name, builder)
        _register(Part("formulation", name.lower(), builder, options or traits.options, traits=traits))
        return builder

    return decorate

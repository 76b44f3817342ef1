"""Builds the model that a spec describes, checks it, and counts its cost."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from typing import TypeVar

import torch

from langdit.config.cost_formulas import ModelCost
from langdit.config.settings import RunSpec
from langdit.errors import InputError
from langdit.formulations import autoregressive
from langdit.formulations.discrete import masked, uniform
from langdit.formulations.gaussian import flm, langflow, plaid
from langdit.formulations.language_model import LanguageModel
from langdit.formulations.loss_checks import check_loss_parts
from langdit.formulations.loss_parts import LOSS_KINDS, LossPartError
from langdit.model.assembly import kinds_built
from langdit.model.corrections import corrections_used
from langdit.model.randomness import Draws, initial_seed, named, seeded
from langdit.registry.kinds import KINDS
from langdit.registry.plugin_code import blame, definitions, explained

T = TypeVar("T")
BUILT_IN_MODULES = (autoregressive, flm, langflow, masked, plaid, uniform)
"""Where the built-in formulations are. Importing a module runs its `@implements`, which binds their code."""
_GAUSSIAN_METHODS = ("codebook", "embed", "noise_level")
_CALLERS = ("loss", "hidden", "draw_samples", "nelbo_terms")
_NOISE_METHODS = ("noisy_state", "noisy_features")
_NOISE_CALLERS = ("loss", "training_batch", "training_features")


def build(spec: RunSpec, seed: int, end_of_text: int | None = None) -> LanguageModel:
    """Builds the spec's model with its starting weights, on the CPU."""
    with initial_seed(seed):
        model: LanguageModel = named("formulation", spec.parts["formulation"].build, spec)
    if end_of_text is not None and not spec.data.is_markov:  # A chain has none.
        model.end_of_text = end_of_text
    return model


def check_wiring(model: LanguageModel) -> list[str]:
    """Refuses a causal model whose plugin lets it see later tokens, and returns warnings.

    Call it before training and again on trained weights, since a layer that starts at zero hides what it will do.
    """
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
        _refuse_idle_override(model)
        shapes = {name: tuple(value.shape) for name, value in model.state_dict().items()}
        networks = model.shared_networks()
        built.discard("network")  # It counts only if it runs, since a formulation may call the blocks itself.
        for network in networks:
            network.arrangement.register_forward_pre_hook(lambda *_: built.add("network"))
        extra_layers = max((len(network.blocks) - spec.model.depth for network in networks), default=0)
        cost = model.counted_cost()
        by_formula = type(model).counted_cost is not LanguageModel.counted_cost  # That one runs the loss.
        if by_formula and spec.parts["network"].origin and "network" in built:
            skipped = sum(network.skipped_backward_flops(spec.data.length) for network in networks)
            cost = replace(cost, training_flops=cost.training_flops - skipped)
        if by_formula:
            cost = replace(cost, training_flops=cost.training_flops + model.loss_part_flops(cost.call_flops or 0))
        return replace(cost, shapes=shapes, extra_layers=extra_layers), built


def with_two_rows(spec: RunSpec) -> RunSpec:
    """Returns the spec with a batch of at most two rows, which is enough to try its loss."""
    return spec.model_copy(update={"train": spec.train.model_copy(update={"batch": min(spec.train.batch, 2)})})


def cannot_run(spec: RunSpec, error: Exception) -> InputError:
    """The error for a model that failed when it was tried. It names the part at fault."""
    return InputError(f"{blame(error, spec.parts.values())} cannot be built and run: {explained(error)}")


def without_memory(action: Callable[[str, RunSpec], T], spec: RunSpec) -> T:
    """Runs an action on the meta device, or else on the CPU, which has values for code that branches on them."""
    with suppress(Exception):
        return action("meta", spec)
    try:
        return action("cpu", spec)
    except LossPartError:  # It names its part already.
        raise
    except Exception as error:  # The plugin's own code can raise anything.
        raise cannot_run(spec, error) from None


def _try_loss(device: str, spec: RunSpec) -> LanguageModel:
    """Computes the loss of two rows at the first and the last step, since a warm-up may hold something back."""
    spec = with_two_rows(spec)
    rows = range(spec.train.batch)
    with torch.device(device), seeded(torch.device("cpu"), "counting"), redirect_stdout(io.StringIO()):
        model = build(spec, 0)
        tokens = torch.zeros(len(rows), spec.data.length, dtype=torch.int64)
        for step in (1, spec.train.steps):
            model.loss(model.training_batch(tokens, Draws(0, step, rows, model.device)), model.vocabulary(plain=True))
    return model


def _check_loss(device: str, spec: RunSpec) -> None:
    check_loss_parts(spec, _try_loss(device, spec))


def _corrections(spec: RunSpec) -> tuple[str, ...]:
    with corrections_used() as used:
        for device in ("meta", "cpu") if spec.plugin_ids else ():
            with suppress(Exception):  # A loss that cannot run at all fails in training, where its traceback is kept.
                _try_loss(device, spec)
                break
    return tuple(sorted(used))


def _refuse_idle_override(model: LanguageModel) -> None:
    """Refuses a method that the parent's loss never calls, since the run would pass for a test of it."""
    classes = type(model).__mro__
    built_in = {name for each in classes if each.__module__.startswith("langdit.") for name in vars(each)}
    own = {name for each in classes if not each.__module__.startswith(("langdit.", "torch.")) for name in vars(each)}
    idle = sorted(own.intersection(_GAUSSIAN_METHODS) - built_in)
    if idle and own.isdisjoint(_CALLERS):
        raise InputError(
            f"its {idle[0]} would have no effect, since only a Gaussian formulation calls that. Remove it."
        )
    idle = sorted(own.intersection(_NOISE_METHODS))
    if idle and own.isdisjoint(_NOISE_CALLERS) and not isinstance(model, (flm.FLM, uniform.Uniform)):
        raise InputError(
            f"its {idle[0]} would change the probes and not the training. Call it from a loss of your own."
        )


def counted_cost(spec: RunSpec) -> ModelCost:
    """Counts the spec's parameters and FLOPs by building its model. Refuses a chosen part that is never built."""
    cost, built = without_memory(_counted_on, spec)
    if any(part.origin and part.kind in LOSS_KINDS for part in spec.parts.values()):
        without_memory(_check_loss, spec)
    for name, part in spec.parts.items():
        kind = KINDS[part.kind]
        # The run would pass for a test of a change that it does not have.
        if kind.chosen_by.startswith("model.") and name not in built and part.name != kind.default:
            if name == "network":
                raise InputError(
                    f"{definitions([spec.parts['formulation']])} runs no plugins.Network, so model.network would "
                    "have no effect. Remove it, or set self.network = plugins.Network(spec) and call that."
                )
            builders = definitions([spec.parts["formulation"], spec.parts["block"]])
            raise InputError(
                f"{builders} builds no {kind.label}, so {kind.chosen_by} would have no effect. "
                f"Remove it, or call plugins.build_part('{name}', …)."
            )
    return replace(cost, corrections=_corrections(spec))

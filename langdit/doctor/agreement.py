"""Checks a formulation's loss, gradients and samples on the device against the plain path in float64 on the CPU."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from langdit import registry
from langdit.config.dotted import nest
from langdit.config.settings import RunSpec
from langdit.doctor.check import SEND_REPORT
from langdit.doctor.machine import relative_error, require_near
from langdit.errors import InputError
from langdit.formulations.building import build
from langdit.formulations.language_model import LanguageModel, Sampling
from langdit.formulations.sampling import draw
from langdit.model.head.blocked import BlockedVocabulary
from langdit.model.head.vocabulary import Vocabulary
from langdit.model.randomness import Draws
from langdit.values import key

_CPU = torch.device("cpu")
_SMALL = {
    "model.width": 64,
    "model.depth": 2,
    "model.heads": 2,
    "model.cond_width": 32,
    "model.dropout": 0,
    "model.vocab_rows": 2501,  # Odd, as GPT-2's is.
    "shortcut.warmup": 0,
    "data.length": 16,
    "train.batch": 32,
}
_CHANGES = {
    "model.norm": "rms",
    "model.qk_norm": True,
    "model.cond_factor": 2,
    "shortcut.detach": True,
    "shortcut.calibration": "noise",
    "self_cond.gate": "confidence",
}
_BLOCK_TOKENS = 128
_NFE = 8
_HEAD_SPREAD = 1.0


class _Limits(NamedTuple):
    error: float
    same_tokens: float
    """One token that rounding flips can change the rest of its sample. By chance almost none would be the same."""


_LIMITS = {"fp32": _Limits(1e-4, 0.95), "bf16": _Limits(3e-2, 0.25)}


class _Results(NamedTuple):
    loss: Tensor
    gradients: dict[str, Tensor]
    samples: Tensor


class _HostDraws(Draws):
    """Draws match only within a type of device, so here every device takes the CPU's."""

    def _draw(self, purpose: str, shape: tuple[int, ...], *, normal: bool) -> Tensor:
        return Draws._draw(replace(self, device=_CPU), purpose, shape, normal=normal).to(self.device)


def _model(name: str, compiles: bool) -> LanguageModel:
    """A small model with the ladder's changes and no layer still at zero, so that every path carries signal."""
    refused = registry.find("formulation", name).traits.refused
    changes = {setting: value for setting, value in _CHANGES.items() if setting not in refused}
    settings = _SMALL | changes | {"formulation.name": name, "resources.compile": compiles}
    model = build(RunSpec.model_validate(nest(settings)), 0)
    with torch.no_grad():
        for label, parameter in model.named_parameters():
            spread = _HEAD_SPREAD if parameter is model.output_layer().weight else 0.05
            parameter.add_(spread * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(key(label))))
    if compiles:
        model.compile_networks()
    return model


def _in_blocks(vocabulary: Vocabulary) -> Vocabulary:
    if isinstance(vocabulary, BlockedVocabulary):
        vocabulary.block = _BLOCK_TOKENS
    return vocabulary


def _results(model: LanguageModel, bfloat16: bool, plain: bool) -> _Results:
    spec = model.spec
    shape = (spec.train.batch, spec.data.length)
    draws = _HostDraws(0, 1, range(spec.train.batch), model.device)
    tokens = torch.randint(spec.model.vocab_rows, shape, generator=torch.Generator().manual_seed(0)).to(model.device)
    with model.vocabulary_for_step(bfloat16=bfloat16, plain=plain) as vocabulary:
        loss = model.loss(model.training_batch(tokens, draws), _in_blocks(vocabulary)).value
        loss.backward()
    gradients = {name: each.grad.cpu() for name, each in model.named_parameters() if each.grad is not None}
    vocabulary = _in_blocks(model.eval().vocabulary(bfloat16=bfloat16, plain=plain))
    samples, _ = draw(model, None, draws, vocabulary, Sampling(_NFE))
    return _Results(loss.detach().cpu(), gradients, samples.cpu())


def _compare(label: str, ours: _Results, exact: _Results, limits: _Limits) -> str:
    loss = require_near(f"The loss in {label}", relative_error(ours.loss, exact.loss), limits.error)
    # One by one, or a small parameter's wrong gradient would be lost beside the head's.
    errors = {name: relative_error(ours.gradients[name], each) for name, each in exact.gradients.items()}
    for name, error in errors.items():
        require_near(f"The gradient of {name} in {label}", error, 10 * limits.error)
    same = float((ours.samples == exact.samples).double().mean())
    if same < limits.same_tokens:
        raise InputError(f"Only {same:.0%} of the tokens sampled in {label} are those of the plain path. {SEND_REPORT}")
    return f"In {label}: loss to {loss}, gradients to {max(errors.values()):.0e}, {same:.0%} of sampled tokens."


def agreement(name: str, device: torch.device, bfloat16: bool, compiles: bool) -> str:
    """Checks the named formulation in each precision. If `compiles`, the last precision is compiled."""
    torch.set_num_threads(1)
    exact = _results(_model(name, compiles=False).double(), bfloat16=False, plain=True)
    found = []
    precisions = ["fp32", "bf16"] if bfloat16 else ["fp32"]
    for precision in precisions:
        compiled = compiles and precision == precisions[-1]
        ours = _results(_model(name, compiled).to(device), bfloat16=precision == "bf16", plain=False)
        found.append(_compare(f"compiled {precision}" if compiled else precision, ours, exact, _LIMITS[precision]))
    return f"Agrees with float64. {' '.join(found)}"

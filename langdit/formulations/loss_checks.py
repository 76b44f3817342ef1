"""What planning refuses of the chosen times, loss weight and loss terms, before anything trains."""

import copy

import torch
from torch import Tensor

from langdit.config.settings import RunSpec
from langdit.formulations.gaussian.plaid import Plaid
from langdit.formulations.language_model import LanguageModel
from langdit.formulations.loss_parts import LossPartError, LossParts
from langdit.registry.kinds import KINDS
from langdit.registry.plugin_code import definitions
from langdit.registry.table import Part

_TIMES = 1001
_LEVELS = (-2.0, -1.0, 0.0, 1.0, 2.0, 4.0)
"""Levels at which every built-in formulation trains. Others are checked as training meets them."""
_POSITIONS = 4
_CALLS = {"times": "times", "loss_weight": "weight", "loss_term": "cross_entropy"}


def check_loss_parts(spec: RunSpec, model: LanguageModel) -> None:
    """Refuses a part that is unsound, or that the model's loss, which has just run, did not call."""
    for part in model.loss_parts.chosen():
        if part not in model.loss_parts.called:
            formulation = definitions([spec.parts["formulation"]]) or spec.formulation.name
            raise LossPartError(
                f"{formulation} never calls self.loss_parts.{_CALLS[part.kind]} in its loss, so "
                f"{KINDS[part.kind].chosen_by}: {part.name} would have no effect. Remove the setting, or add the call."
            )
    with_values = LossParts(spec)  # The model may be on the meta device.
    for part in with_values.chosen():
        _refuse_unsound(with_values, part, _inputs(model, part))


def _inputs(model: LanguageModel, part: Part) -> tuple[Tensor, ...]:
    if part.kind == "times":
        return (torch.linspace(1e-6, 1 - 1e-6, _TIMES, dtype=torch.float64),)
    if part.kind == "loss_weight":
        gamma = torch.tensor(_LEVELS, dtype=torch.float64)
        t = gamma.sigmoid()
        if isinstance(model, Plaid):  # Its reconstruction rows are at t = 0.
            t[0] = 0
        return t, gamma
    rows = model.spec.model.vocab_rows
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_POSITIONS, rows, generator=generator), torch.randint(rows, (_POSITIONS,), generator=generator)


@torch.no_grad()
def _refuse_unsound(parts: LossParts, part: Part, inputs: tuple[Tensor, ...]) -> None:
    """Workers, micro-batches and blocks are no part of a run's identity, so a part must not notice them."""
    layer = parts.layer(part)
    before = copy.deepcopy((layer.state_dict(), inputs))
    parts.apply_part(part, *inputs)
    culprit = definitions([part])
    if not all(torch.equal(value, before[0][name]) for name, value in layer.state_dict().items()):
        raise LossPartError(
            f"{culprit} changes its own state when it is called, so workers and micro-batches would change the run. "
            "Keep what it learns in parameters, for the optimiser to update."
        )
    if part.kind == "loss_term" and not torch.equal(inputs[0], before[1][0]):
        raise LossPartError(f"{culprit} changes the logits in place, and other terms read them too. Change a copy.")
    layer.eval()

    def values(rows: slice) -> Tensor:
        return parts.apply_part(part, *(each[rows].clone() for each in before[1]))

    whole = values(slice(None))
    if not whole.isfinite().all():
        raise LossPartError(f"{culprit} must return finite values, and returned {whole[~whole.isfinite()][0]}.")
    halves = torch.cat([values(slice(len(whole) // 2)), values(slice(len(whole) // 2, None))])
    if not torch.allclose(halves, whole, rtol=1e-3, atol=1e-5 * float(whole.abs().max())):
        raise LossPartError(
            f"{culprit} gives a row a value that depends on other rows or on chance, so workers and micro-batches "
            "would change the run. Compute each value from its own row, and normalise over a fixed grid if you must."
        )

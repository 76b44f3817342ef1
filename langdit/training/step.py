"""One optimiser step: accumulation, exchange, clipping, AdamW and the moving average."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from langdit.formulations.base import Batch, Formulation
from langdit.model.randomness import Draws, seeded
from langdit.spec.settings import TrainSettings
from langdit.training.team import Team

State = dict[str, dict[str, Tensor]]
"""Tensors by name, for each of `model`, `ema` and `optimizer`."""


def rate_factor(train: TrainSettings, step: int) -> float:
    """The share of the peak rate for the update that completes `step`, counted from 1."""
    warm = min((step - train.warmup_from) / train.warmup, 1) if train.warmup and step > train.warmup_from else 1
    # Measured before the update, so that the last step still has a rate above zero.
    done = max(step - 1 - train.decay_start, 0) / max(train.steps - train.decay_start, 1)
    return warm * {"none": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[train.decay]


def ema_decay(train: TrainSettings, step: int) -> float:
    return min(train.ema, (1 + step) / (10 + step))


def _parameter_groups(model: Formulation) -> list[dict[str, Any]]:
    train, own = model.spec.train, model.rate_groups()
    taken = {parameter for group in own for parameter in group.parameters}
    rest = [parameter for parameter in model.parameters() if parameter not in taken and parameter.requires_grad]
    groups = [
        ([parameter for parameter in rest if parameter.ndim > 1], train.lr, train.weight_decay),
        ([parameter for parameter in rest if parameter.ndim <= 1], train.lr, 0.0),
        *((group.parameters, train.schedule_lr or group.default_rate or train.lr, group.weight_decay) for group in own),
    ]
    return [{"params": members, "peak": rate, "weight_decay": decay} for members, rate, decay in groups]


class Stepper:
    """`plain` gives the reference: full logits, and AdamW as PyTorch runs it by default."""

    def __init__(self, model: Formulation, seed: int, team: Team, micro_batch: int, plain: bool = False) -> None:
        self.model, self._seed, self._team, self._micro_batch, self._plain = model, seed, team, micro_batch, plain
        self._spec = model.spec
        self._named = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._parameters: list[Tensor] = list(self._named.values())
        self._average = [parameter.detach().clone() for parameter in self._parameters]
        self._optimizer = torch.optim.AdamW(
            _parameter_groups(model), betas=self._spec.train.betas, fused=not plain or None
        )
        self.rows = team.share(self._spec.train.batch)
        """This worker's rows of the global batch."""
        model.train()
        if self._spec.resources.compile and not plain:
            model.network.compile_blocks()

    def accumulate(self, step: int, tokens: Tensor) -> dict[str, Tensor]:
        """Leaves the global batch's gradient in the parameters, and gives its metrics."""
        spec, model, device = self._spec, self.model, self._team.device
        ramp = min(step / spec.shortcut.warmup, 1) if spec.shortcut.warmup else 1
        # The codebook is normalised once. Micro-batches add up their gradients in this leaf.
        codebook = model.codebook()
        leaf = codebook.detach().requires_grad_()
        vocabulary = model.vocabulary(leaf, bfloat16=spec.train.precision == "bf16", plain=self._plain)
        sums: dict[str, Tensor] = {}
        for start in range(0, len(self.rows), self._micro_batch):
            place = slice(start, start + self._micro_batch)
            batch = Batch(tokens[place], Draws(self._seed, step, self.rows[place], device), spec.train.batch, ramp)
            with seeded(device, self._seed, "dropout", step, self.rows[start]):
                loss = model.loss(batch, vocabulary)
            loss.value.backward()
            for name, value in {"train/loss": loss.value.detach(), **loss.metrics}.items():
                sums[name] = sums[name] + value if name in sums else value.double()
        del vocabulary
        if codebook.requires_grad and leaf.grad is not None:
            codebook.backward(leaf.grad)
        # A parameter that these rows left unused counts as zero, so that every worker updates it alike.
        gradients = [torch.zeros_like(value) if value.grad is None else value.grad for value in self._parameters]
        for parameter, gradient in zip(self._parameters, self._team.summed(gradients), strict=True):
            parameter.grad = gradient
        return dict(zip(sums, self._team.summed(list(sums.values())), strict=True))

    def step(self, step: int, tokens: Tensor) -> dict[str, Tensor]:
        """Takes update number `step`, counted from 1, on this worker's tokens. Nothing here waits for the device."""
        train = self._spec.train
        metrics = self.accumulate(step, tokens)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        metrics["train/grad_norm"] = norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        if train.clip is not None:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, train.clip, norm, foreach=True)
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak"] * rate_factor(train, step)
        self._optimizer.step()
        self._optimizer.zero_grad()
        with torch.no_grad():
            metrics |= self.model.finish_step(metrics)
            get_ema_multi_avg_fn(ema_decay(train, step))(self._average, self._parameters, step)
        return metrics

    def state(self) -> State:
        """A copy on the CPU, which stays as it is while training goes on."""
        weights = self.model.state_dict()
        moments = {
            f"{name}/{kind}": value
            for name, parameter in self._named.items()
            for kind, value in self._optimizer.state[parameter].items()
        }
        live = {
            "model": weights,
            "ema": weights | dict(zip(self._named, self._average, strict=True)),
            "optimizer": moments,
        }
        return {
            part: {name: value.to("cpu", copy=True) for name, value in tensors.items()}
            for part, tensors in live.items()
        }

    def restore(self, state: State) -> None:
        self.model.load_state_dict(state["model"])
        for name, average in zip(self._named, self._average, strict=True):
            average.copy_(state["ema"][name])
        for entry, value in state["optimizer"].items():
            name, _, kind = entry.rpartition("/")
            self._optimizer.state[self._named[name]][kind] = value.to(self._team.device, copy=True)

"""One optimiser step: accumulation, exchange, clipping, the update and the moving average."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from langdit.config.settings import TrainSettings
from langdit.formulations.gaussian.recorded import recorded_loss
from langdit.formulations.language_model import LanguageModel
from langdit.model.buffers import Recycler
from langdit.model.randomness import Draws, seeded
from langdit.training.distributed import DistributedContext
from langdit.training.exchange import GradientExchange
from langdit.training.optimizer_state import OptimizerState
from langdit.training.optimizers import build_optimizers

Snapshot = dict[str, dict[str, Tensor]]
"""Tensors by name, for each of `model`, `ema` and `optimizer`."""


def rate_factor(train: TrainSettings, step: int) -> float:
    """The share of the peak rate for the update that completes `step`, counted from 1."""
    warm = min((step - train.warmup_from) / train.warmup, 1) if train.warmup and step > train.warmup_from else 1
    # Measured before the update, so that the last step still has a rate above zero.
    done = max(step - 1 - train.decay_start, 0) / max(train.steps - train.decay_start, 1)
    return warm * {"none": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[train.decay]


def ema_decay(train: TrainSettings, step: int) -> float:
    return min(train.ema, (1 + step) / (10 + step))


class TrainStep:
    """`plain` gives the reference: full logits, and AdamW as PyTorch runs it by default."""

    def __init__(
        self, model: LanguageModel, seed: int, distributed: DistributedContext, micro_batch: int, plain: bool = False
    ) -> None:
        self.model, self._seed, self._team, self._micro_batch = model, seed, distributed, micro_batch
        self._spec = model.spec
        self._named = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._parameters: list[Tensor] = list(self._named.values())
        self._average = [parameter.detach().clone() for parameter in self._parameters]
        self._optimizers = build_optimizers(model)
        self._peaks = [(group, group["lr"]) for optimizer in self._optimizers for group in optimizer.param_groups]
        for group, _ in self._peaks:
            if plain and "fused" in group:
                group["fused"] = None
        self._optimizer_state = OptimizerState(self._optimizers, self._named)
        self._exchange = GradientExchange(model, distributed)
        self.buffers = Recycler()
        self.rows = distributed.share(self._spec.train.batch)
        """This worker's rows of the global batch."""
        model.train()
        self._plain, self.recorded = plain, None if plain else recorded_loss(model)
        if self._spec.resources.compile and not (plain or self.recorded):
            model.compile_networks()

    def accumulate(self, step: int, tokens: Tensor) -> dict[str, Tensor]:
        """Leaves the global batch's gradient in the parameters, and gives its metrics."""
        spec, model, device = self._spec, self.model, self._team.device
        sums: dict[str, Tensor] = {}
        plain = self._plain or self.recorded is not None  # A recording makes its own table of logits.
        with model.vocabulary_for_step(bfloat16=spec.train.precision == "bf16", plain=plain) as vocabulary:
            for start in range(0, len(self.rows), self._micro_batch):
                place = slice(start, start + self._micro_batch)
                batch = model.training_batch(tokens[place], Draws(self._seed, step, self.rows[place], device))
                with seeded(device, self._seed, "dropout", step, self.rows[start]):
                    loss = (self.recorded or model.loss)(batch, vocabulary)
                with self._exchange.overlapping() if place.stop >= len(self.rows) else nullcontext():
                    loss.value.backward()
                for name, value in {"train/loss": loss.value.detach(), **loss.metrics}.items():
                    sums[name] = sums[name] + value if name in sums else value.double()
            del vocabulary  # Its buffers are freed before the gradients are finished and exchanged.
        self._exchange.finish()
        return dict(zip(sums, self._team.all_reduce(list(sums.values())), strict=True))

    def step(self, step: int, tokens: Tensor) -> dict[str, Tensor]:
        """Takes update number `step`, counted from 1, on this worker's tokens. Nothing here waits for the device."""
        train = self._spec.train
        with self.buffers.step():
            metrics = self.accumulate(step, tokens)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        metrics["train/grad_norm"] = norm = torch.nn.utils.get_total_norm(gradients)
        if train.clip is not None:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, train.clip, norm)
        for group, peak in self._peaks:
            group["lr"] = peak * rate_factor(train, step)
        with seeded(self._team.device, self._seed, "update", step):  # A plugin's optimiser may draw noise.
            for optimizer in self._optimizers:
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            metrics |= self.model.finish_step(metrics)
            get_ema_multi_avg_fn(ema_decay(train, step))(self._average, self._parameters, step)
        return metrics

    def state(self) -> Snapshot:
        """A copy on the CPU, which stays as it is while training goes on."""
        weights, average = self.model.state_dict(), dict(zip(self._parameters, self._average, strict=True))
        every_name = self.model.named_parameters(remove_duplicate=False)  # A tied weight has several.
        live = {
            "model": weights,
            "ema": weights | {name: average[value] for name, value in every_name if value in average},
            "optimizer": self._optimizer_state.tensors(),
        }
        return {
            part: {name: value.detach().to("cpu", copy=True).contiguous() for name, value in tensors.items()}
            for part, tensors in live.items()
        }

    def restore(self, state: Snapshot) -> None:
        self.model.load_state_dict(state["model"])
        for name, average in zip(self._named, self._average, strict=True):
            average.copy_(state["ema"][name])
        self._optimizer_state.restore(state["optimizer"], self._team.device)

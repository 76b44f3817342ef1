"""One optimiser step: accumulation, exchange, clipping, the update and the moving average."""

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from langdit.config.rate_schedule import rate_factor
from langdit.config.settings import TrainSettings
from langdit.formulations.language_model import LanguageModel
from langdit.formulations.weights.freezing import freeze
from langdit.model.buffers import BufferPool
from langdit.model.randomness import Draws, seeded
from langdit.training.distributed import DistributedContext
from langdit.training.optimizer_state import OptimizerState
from langdit.training.optimizers import build_optimizers

Snapshot = dict[str, dict[str, Tensor]]
"""Tensors by name, for each of `model`, `ema` and `optimizer`."""


def ema_decay(train: TrainSettings, step: int) -> float:
    """Returns the moving average's decay at a step. It starts low, so that the starting weights are soon forgotten."""
    return min(train.ema, (1 + step) / (10 + step))


class TrainStep:
    """Updates a model, and holds its optimisers and the moving average of its weights.

    `plain` gives the reference for tests and benchmarks: all logits at once, and AdamW as PyTorch runs it by default.
    """

    def __init__(
        self, model: LanguageModel, seed: int, distributed: DistributedContext, micro_batch: int, plain: bool = False
    ) -> None:
        self.model = model
        self.seed = seed
        self._distributed = distributed
        self._micro_batch = micro_batch
        self._plain = plain
        self._spec = model.spec
        self._frozen = {parameter: parameter.detach().clone() for parameter in freeze(model)}
        self._named = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._parameters: list[Tensor] = list(self._named.values())
        self._average = [parameter.detach().clone() for parameter in self._parameters]
        self._optimizers = build_optimizers(model)
        self._peak_rates = [(group, group["lr"]) for optimizer in self._optimizers for group in optimizer.param_groups]
        for group, _ in self._peak_rates:
            if plain and "fused" in group:
                group["fused"] = None
        self._optimizer_state = OptimizerState(self._optimizers, self._named)
        self.buffers = BufferPool()
        self.rows = distributed.share(self._spec.train.batch)
        """This worker's rows of the global batch."""
        model.train()
        if self._spec.resources.compile and not plain:
            model.compile_networks()

    def accumulate(self, step: int, tokens: Tensor) -> dict[str, Tensor]:
        """Leaves the global batch's gradient in the parameters, and returns its metrics."""
        model = self.model
        device = self._distributed.device
        bfloat16 = self._spec.train.precision == "bf16"
        sums: dict[str, Tensor] = {}  # For each metric, the sum of its weighted values and that of their weights.
        summed = {"train/loss", *model.summed_metrics, *model.loss_parts.metric_names}
        with model.vocabulary_for_step(bfloat16=bfloat16, plain=self._plain) as vocabulary:
            for start in range(0, len(self.rows), self._micro_batch):
                place = slice(start, start + self._micro_batch)
                batch = model.training_batch(tokens[place], Draws(self.seed, step, self.rows[place], device))
                with seeded(device, self.seed, "dropout", step, self.rows[start]):
                    loss = model.loss(batch, vocabulary)
                # With weights frozen, a micro-batch may use none of those that learn.
                if loss.value.requires_grad or not self._frozen:
                    loss.value.backward()
                share = len(batch.tokens) / batch.size
                for name, value in {"train/loss": loss.value, **loss.metrics}.items():
                    value = torch.as_tensor(value, dtype=torch.float64, device=device).detach()
                    weighted = torch.stack([value, torch.ones_like(value)]) * (1 if name in summed else share)
                    sums[name] = sums[name] + weighted if name in sums else weighted
            del vocabulary  # Its buffers are freed before the gradients are finished and exchanged.
        self._all_reduce_gradients()
        totals = zip(sums, self._distributed.all_reduce(list(sums.values())), strict=True)
        return {name: total if name in summed else total / weight for name, (total, weight) in totals}

    def _all_reduce_gradients(self) -> None:
        """An unused parameter's gradient counts as zero, so that every worker updates it alike."""
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in self._parameters]
        for parameter, gradient in zip(self._parameters, self._distributed.all_reduce(gradients), strict=True):
            parameter.grad = gradient

    def step(self, step: int, tokens: Tensor) -> dict[str, Tensor]:
        """Takes update number `step`, counted from 1, on this worker's tokens. Nothing here waits for the device."""
        train = self._spec.train
        with self.buffers.step():
            metrics = self.accumulate(step, tokens)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        metrics["train/grad_norm"] = norm
        if train.clip is not None:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, train.clip, norm)
        factor = rate_factor(self._spec, step)
        for group, peak in self._peak_rates:
            group["lr"] = peak * factor
        with seeded(self._distributed.device, self.seed, "update", step):  # A plugin's optimiser may draw noise.
            for optimizer in self._optimizers:
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            metrics |= self.model.finish_step(metrics)
            for parameter, value in self._frozen.items():  # `finish_step` may have clamped or rescaled it.
                parameter.copy_(value)
            get_ema_multi_avg_fn(ema_decay(train, step))(self._average, self._parameters, step)
        return metrics

    def state(self) -> Snapshot:
        """Returns a copy of the weights, their average and the optimisers' state on the CPU, for a checkpoint."""
        weights = self.model.state_dict()
        average = dict(zip(self._parameters, self._average, strict=True))
        named = self.model.named_parameters(remove_duplicate=False)  # A tied weight has several names.
        live = {
            "model": weights,
            "ema": weights | {name: average[value] for name, value in named if value in average and name in weights},
            "optimizer": self._optimizer_state.tensors(),
        }
        return {
            part: {name: value.detach().to("cpu", copy=True).contiguous() for name, value in tensors.items()}
            for part, tensors in live.items()
        }

    def restore(self, state: Snapshot) -> None:
        """Loads what `state` returned."""
        self.model.load_state_dict(state["model"])
        for parameter, value in self._frozen.items():
            value.copy_(parameter)
        for name, average in zip(self._named, self._average, strict=True):
            average.copy_(state["ema"][name])
        self._optimizer_state.restore(state["optimizer"], self._distributed.device)

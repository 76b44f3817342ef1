"""Sums the workers' gradients, most of them while the last backward pass is still running."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from langdit.formulations.language_model import LanguageModel
from langdit.training.distributed import DistributedContext

_MIN_BUCKET_ELEMENTS = 2**22
"""A smaller exchange costs more to start than it saves."""


def early_buckets(model: LanguageModel, min_elements: int = _MIN_BUCKET_ELEMENTS) -> list[list[Tensor]]:
    """Groups the head and then the blocks, last to first, into buckets in the order that a backward pass finishes them.

    The order comes from the model and is never observed, so that a resumed run rounds alike.
    """
    blocks = [block for network in model.shared_networks() for block in network.blocks]
    buckets: list[list[Tensor]] = [[]]
    taken: set[Tensor] = set()
    for layer in (model.output_layer(), *reversed(blocks)):
        buckets[-1] += [each for each in layer.parameters() if each.requires_grad and each not in taken]
        taken.update(buckets[-1])
        if sum(each.numel() for each in buckets[-1]) >= min_elements:
            buckets.append([])
    return buckets[:-1]


def _taken_gradients(parameters: list[Tensor]) -> list[Tensor]:
    """Removes and returns the gradients. An unused parameter's is zero, so that every worker updates it alike."""
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
    for parameter in parameters:
        parameter.grad = None
    return gradients


class GradientExchange:
    """All-reduces a model's gradients. Every worker sends the same buckets in the same order, used or not."""

    def __init__(self, model: LanguageModel, distributed: DistributedContext) -> None:
        self._distributed = distributed
        self._buckets = early_buckets(model) if distributed.size > 1 else []
        self._early = [parameter for bucket in self._buckets for parameter in bucket]
        early = set(self._early)
        self._rest: list[Tensor] = [each for each in model.parameters() if each.requires_grad and each not in early]
        self._sent: list[Callable[[], list[Tensor]]] = []

    def _send_while(self, is_ready: Callable[[list[Tensor]], bool]) -> None:
        for bucket in self._buckets[len(self._sent) :]:
            if not is_ready(bucket):
                return
            self._sent.append(self._distributed.start_summing(_taken_gradients(bucket)))

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Sends each bucket as soon as its gradients exist. Wrap the step's last backward pass in it."""
        arrived = {parameter for parameter in self._early if not parameter.requires_grad}  # A plugin may freeze some.

        def on_gradient(parameter: Tensor) -> None:
            arrived.add(parameter)
            self._send_while(arrived.issuperset)

        with ExitStack() as hooks:
            for parameter in set(self._early) - arrived:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(on_gradient))
            yield

    def _added_to_since_sent(self) -> list[Tensor]:
        """The sent parameters that got a further gradient on any worker, as a head that is also the codebook does."""
        if not self._early:
            return []
        has_gradient = torch.tensor([int(each.grad is not None) for each in self._early])
        (counts,) = self._distributed.all_reduce([has_gradient])
        return [parameter for parameter, count in zip(self._early, counts.tolist(), strict=True) if count]

    def finish(self) -> None:
        """Sends the rest, waits, and leaves the sum over the workers in every parameter."""
        self._send_while(lambda bucket: True)
        last = self._rest + self._added_to_since_sent()
        for parameter, gradient in zip(last, self._distributed.all_reduce(_taken_gradients(last)), strict=True):
            parameter.grad = gradient
        early_sums = [gradient for wait in self._sent for gradient in wait()]
        for parameter, gradient in zip(self._early, early_sums, strict=True):
            parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)
        self._sent = []

"""Adding up the workers' gradients, most of them while the last backward pass is still running."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from langdit.formulations.language_model import LanguageModel
from langdit.training.distributed import DistributedContext

_LEAST_BUCKET_ELEMENTS = 2**22
"""A smaller exchange costs more to start than it saves."""


def early_buckets(model: LanguageModel) -> list[list[Tensor]]:
    """The head, then the blocks from last to first, as a backward pass finishes them.

    Their order comes from the model and is never observed, so that a resumed run rounds alike.
    """
    blocks = [block for network in model.shared_networks() for block in network.blocks]
    buckets: list[list[Tensor]] = [[]]
    taken: set[Tensor] = set()
    for layer in (model.output_layer(), *reversed(blocks)):
        buckets[-1] += [each for each in layer.parameters() if each.requires_grad and each not in taken]
        taken.update(buckets[-1])
        if sum(each.numel() for each in buckets[-1]) >= _LEAST_BUCKET_ELEMENTS:
            buckets.append([])
    return buckets[:-1]


def _taken_gradients(parameters: list[Tensor]) -> list[Tensor]:
    """A parameter that this worker's rows left unused counts as zero, so that every worker updates it alike."""
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
    for parameter in parameters:
        parameter.grad = None
    return gradients


class GradientExchange:
    """Every worker sends the same buckets in the same order, whichever parameters its own rows used."""

    def __init__(self, model: LanguageModel, distributed: DistributedContext) -> None:
        self._team, self._buckets = distributed, early_buckets(model) if distributed.size > 1 else []
        self._early = [parameter for bucket in self._buckets for parameter in bucket]
        early = set(self._early)
        self._rest: list[Tensor] = [each for each in model.parameters() if each.requires_grad and each not in early]
        self._sent: list[Callable[[], list[Tensor]]] = []

    def _send_while(self, is_ready: Callable[[list[Tensor]], bool]) -> None:
        for bucket in self._buckets[len(self._sent) :]:
            if not is_ready(bucket):
                return
            self._sent.append(self._team.start_summing(_taken_gradients(bucket)))

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Spans the step's last backward pass."""
        arrived = {parameter for parameter in self._early if not parameter.requires_grad}  # A plugin may freeze some.

        def on_gradient(parameter: Tensor) -> None:
            arrived.add(parameter)
            self._send_while(arrived.issuperset)

        with ExitStack() as hooks:
            for parameter in set(self._early) - arrived:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(on_gradient))
            yield

    def _added_to_since_sent(self) -> list[Tensor]:
        """On any worker. A head that is also the codebook gets a second gradient, for one."""
        if not self._early:
            return []
        (counts,) = self._team.all_reduce([torch.tensor([int(each.grad is not None) for each in self._early])])
        return [parameter for parameter, count in zip(self._early, counts.tolist(), strict=True) if count]

    def finish(self) -> None:
        """Leaves the sum over the workers in every parameter."""
        self._send_while(lambda bucket: True)
        last = self._rest + self._added_to_since_sent()
        for parameter, gradient in zip(last, self._team.all_reduce(_taken_gradients(last)), strict=True):
            parameter.grad = gradient
        early_sums = [gradient for wait in self._sent for gradient in wait()]
        for parameter, gradient in zip(self._early, early_sums, strict=True):
            parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)
        self._sent = []

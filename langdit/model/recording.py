"""A small model's loss and gradients as one list of operations. It spares a CPU the calls from Python.

What a recorded function works out on the host becomes a constant, so a plugin's code is never recorded.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from langdit.model.replay import Program, replay_of

STEPS_BEFORE_REPLAY = 8
"""Any earlier, layers that start at zero would hide a wrong gradient from the check."""

Purpose = Literal["replay", "compiler"]
recording_for: ContextVar[Purpose | None] = ContextVar("recording_for", default=None)
_LossAndMetrics = tuple[Tensor, dict[str, Tensor]]


class _WithGradients(torch.autograd.Function):
    """A value whose gradients are known already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *learned: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, *torch._foreach_mul(gradients, incoming[0])


class Recording:
    """Of a function, for inputs of one shape. It may read no tensor that changes but these and the parameters."""

    def __init__(self, function: Callable[..., _LossAndMetrics], parameters: Sequence[Tensor]) -> None:
        self._function, self._parameters = function, parameters
        self._metrics: list[str] = []
        self._learned: list[int] = []
        self.program: Program | None = None

    def _leaves(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [*(each.detach().requires_grad_(each.requires_grad) for each in inputs), *self._parameters]

    def _results(self, *leaves: Tensor) -> list[Tensor]:
        """The loss, then its metrics, then its gradients."""
        value, metrics = self._function(*leaves[: -len(self._parameters)])
        places = [place for place, leaf in enumerate(leaves) if leaf.requires_grad]
        found = torch.autograd.grad(value, [leaves[place] for place in places], allow_unused=True)
        gradients = {place: gradient for place, gradient in zip(places, found, strict=True) if gradient is not None}
        self._metrics, self._learned = list(metrics), list(gradients)
        return [value.detach(), *metrics.values(), *gradients.values()]

    def _record(
        self, record: Callable[[Program, Sequence[Tensor]], Program], inputs: Sequence[Tensor], purpose: Purpose
    ) -> Program:
        leaves = self._leaves(inputs)
        with torch.random.fork_rng([]):  # Dropout must not draw twice.
            self._results(*leaves)  # This fills caches, so that the graph does not depend on what ran before.
            token = recording_for.set(purpose)
            try:
                return record(self._results, leaves)
            finally:
                recording_for.reset(token)

    def __call__(self, step: int, *inputs: Tensor) -> _LossAndMetrics:
        if self.program is None:
            return self._function(*inputs)
        tensors = [*inputs, *self._parameters]
        with torch.inference_mode():
            value, *rest = self.program(*tensors)
        metrics, gradients = rest[: len(self._metrics)], rest[len(self._metrics) :]
        apply: Callable[..., Tensor] = _WithGradients.apply
        learned = (tensors[place] for place in self._learned)
        return apply(value, gradients, *learned), dict(zip(self._metrics, metrics, strict=True))


class Compiled(Recording):
    """It rounds otherwise than the function, so it takes every step."""

    def __call__(self, step: int, *inputs: Tensor) -> _LossAndMetrics:
        self.program = self.program or self._record(_compiled, inputs, "compiler")
        return super().__call__(step, *inputs)


class Replayed(Recording):
    """The same kernels in the same order, called from C++. It is used only if it gives the function's very bits."""

    _steps = 0
    _latest_step: int | None = None
    _unchecked: Program | None = None

    def __call__(self, step: int, *inputs: Tensor) -> _LossAndMetrics:
        if step != self._latest_step:
            self._steps, self._latest_step = self._steps + 1, step
            # TorchScript is deprecated. Where it no longer works, steps are slower and no different.
            with suppress(Exception):
                if self._steps == STEPS_BEFORE_REPLAY - 1:
                    self._unchecked = self._record(replay_of, inputs, "replay")
                elif self._steps == STEPS_BEFORE_REPLAY and self._unchecked and self._agrees(self._unchecked, inputs):
                    self.program = self._unchecked
        return super().__call__(step, *inputs)

    def _agrees(self, program: Program, inputs: Sequence[Tensor]) -> bool:
        """On other rows and weights than it was recorded with."""
        leaves = self._leaves(inputs)
        with torch.random.fork_rng([]):
            expected = self._results(*leaves)
        with torch.random.fork_rng([]), torch.inference_mode():
            return all(map(torch.equal, program(*leaves), expected))


_compiled_graphs: dict[str, Program] = {}


def _compiled(function: Program, inputs: Sequence[Tensor]) -> Program:
    """Once for all seeds in a process. Another process finds the kernels in torch's cache on disk."""
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(function)(*inputs)
    constants = [getattr(graph, node.target).tolist() for node in graph.graph.find_nodes(op="get_attr")]
    shapes = [node.meta["val"].shape for node in graph.graph.find_nodes(op="placeholder")]
    name = repr((graph.code, constants, shapes, torch.get_num_threads()))
    if name not in _compiled_graphs:
        _compiled_graphs[name] = torch.compile(graph.forward, dynamic=False, fullgraph=True)
    return _compiled_graphs[name]

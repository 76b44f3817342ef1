"""The operations of one call, written down as they run, for TorchScript's interpreter to run again."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.jit._fuser import optimized_execution
from torch.utils._python_dispatch import TorchDispatchMode

Program = Callable[..., Sequence[Tensor]]
_script: Any = torch._C
_NUMBERED = {torch.strided: 0, torch.contiguous_format: 0, torch.preserve_format: 1}
"""TorchScript knows these by their numbers alone."""


class _Recorder(TorchDispatchMode):
    """A tensor that is neither an input nor the result of an operation becomes a constant."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = _script.Graph()
        self._values = {tensor: self.graph.addInput() for tensor in inputs}

    def value_of(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return self.graph.insertConstant(_NUMBERED.get(argument, argument))
        return self._values[argument] if argument in self._values else self.graph.insertConstant(argument.detach())

    def list_of(self, items: Sequence[Any], kind: Any) -> Any:
        if items and kind == _script.ListType.ofInts():  # A shape is built once, and not at every step.
            return self.graph.insertConstant(list(items))
        node = self.graph.create("prim::ListConstruct", [self.value_of(item) for item in items])
        return self.graph.insertNode(node).output().setType(kind)

    def _arguments(self, schema: Any, positional: Sequence[Any], named: dict[str, Any]) -> Iterator[Any]:
        for place, declared in enumerate(schema.arguments):
            given = positional[place] if place < len(positional) else named.get(declared.name, declared.default_value)
            kind = declared.type.getElementType() if isinstance(declared.type, _script.OptionalType) else declared.type
            yield self.list_of(given, kind) if isinstance(given, list | tuple) else self.value_of(given)

    def __torch_dispatch__(self, operation: Any, types: Any, positional: Any = (), named: Any = None) -> Any:
        schema, result = operation._schema, operation(*positional, **(named or {}))
        arguments = list(self._arguments(schema, positional, named or {}))
        node = self.graph.insertNode(self.graph.create(schema.name, arguments, len(schema.returns)))
        for value, declared in zip(node.outputs(), schema.returns, strict=True):
            value.setType(declared.type)
        if isinstance(result, list):
            node = self.graph.insertNode(self.graph.create("prim::ListUnpack", [node.output()], len(result)))
        results = result if isinstance(result, list | tuple) else [result]
        self._values.update(zip(results, node.outputs(), strict=False))
        return result


def replay_of(function: Program, inputs: Sequence[Tensor]) -> Program:
    """torch's own way, by make_fx and torch.jit.script, takes ten times as long."""
    with _Recorder(inputs) as recorder:
        results = function(*inputs)
    graph = recorder.graph
    graph.registerOutput(recorder.list_of(results, _script.ListType.ofTensors()))
    # TorchScript's optimiser would round otherwise, and can turn a buffer that is written to into a constant.
    program: Program = optimized_execution(False)(_script._create_function_from_graph("replay", graph))
    return program

"""Any optimiser's state as named tensors, since a checkpoint holds no pickle.

A parameter's tensors are stored as `parameter/kind`. Whatever else there is, such as counts, lists, and values that an
optimiser keeps in its groups, is described in one entry of JSON.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from langdit.errors import InputError

_DESCRIBED = "described.json"
_SET_BY_THE_STEP = ("params", "lr")


def _packed(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[path] = value
        return {"tensor": path}
    if isinstance(value, dict):
        return {"dict": _packed(list(value.items()), path, tensors)}
    if isinstance(value, list | tuple):
        items = [_packed(item, f"{path}#{index}", tensors) for index, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise InputError(
        f"the optimiser keeps a {type(value).__name__} in {path}, which a checkpoint cannot hold. "
        "Keep tensors, numbers and text, or lists and dictionaries of them."
    )


def _unpacked(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"tensor": path}:
            return tensors[path]
        case {"dict": items}:
            return dict(_unpacked(items, tensors))
        case {"tuple": items}:
            return tuple(_unpacked(items, tensors))
        case list():
            return [_unpacked(item, tensors) for item in value]
    return value


class OptimizerState:
    def __init__(self, optimizers: Sequence[Optimizer], parameters: Mapping[str, Tensor]) -> None:
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        owners = {each: owner for owner in optimizers for group in owner.param_groups for each in group["params"]}
        self._owned = {name: (owners[each], each) for name, each in parameters.items()}
        self._as_built = [dict(group) for group in self._groups]

    def _of(self, name: str) -> dict[str, Any]:
        owner, parameter = self._owned[name]
        state: dict[str, Any] = owner.state[parameter]
        return state

    def tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        states = {}
        for name in self._owned:
            tensors |= {f"{name}/{kind}": value for kind, value in self._of(name).items() if isinstance(value, Tensor)}
            if others := {kind: value for kind, value in self._of(name).items() if not isinstance(value, Tensor)}:
                states[name] = others
        # What is still as it was built is a setting, which a continued run may change.
        groups = [
            {
                key: value
                for key, value in group.items()
                if key not in _SET_BY_THE_STEP
                and (value is not built.get(key) or isinstance(value, Tensor | list | dict))
            }
            for group, built in zip(self._groups, self._as_built, strict=True)
        ]
        if states or any(groups):
            described = json.dumps(_packed([states, groups], _DESCRIBED, tensors))
            tensors[_DESCRIBED] = torch.tensor(list(described.encode()), dtype=torch.uint8)
        return tensors

    def restore(self, stored: Mapping[str, Tensor], device: torch.device) -> None:
        tensors = {entry: value.to(device, copy=True) for entry, value in stored.items()}
        for entry, value in tensors.items():
            if not entry.startswith(_DESCRIBED):
                name, _, kind = entry.rpartition("/")
                self._of(name)[kind] = value
        if _DESCRIBED in stored:
            states, groups = _unpacked(json.loads(bytes(stored[_DESCRIBED].tolist())), tensors)
            for name, others in states.items():
                self._of(name).update(others)
            for group, changed in zip(self._groups, groups, strict=True):
                group.update(changed)

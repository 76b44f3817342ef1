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

_JSON_ENTRY = "described.json"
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


def _group_state(group: Mapping[str, Any], as_built: Mapping[str, Any]) -> dict[str, Any]:
    """What is still as it was built is left out: it is a setting, which a continued run may change."""
    state = {}
    for key, value in group.items():
        may_have_changed = value is not as_built.get(key) or isinstance(value, Tensor | list | dict)
        if may_have_changed and key not in _SET_BY_THE_STEP:
            state[key] = value
    return state


def _assigned_attributes(optimizer: Optimizer, as_built: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers and tensors that its steps have assigned to it, such as a count of those steps."""
    plain = {name: value for name, value in vars(optimizer).items() if type(value) in (bool, int, float, Tensor)}
    return {name: value for name, value in plain.items() if value is not as_built.get(name)}


class OptimizerState:
    """Saves and restores the state of a model's optimisers, by the names of its parameters."""

    def __init__(self, optimizers: Sequence[Optimizer], parameters: Mapping[str, Tensor]) -> None:
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        owners = {each: owner for owner in optimizers for group in owner.param_groups for each in group["params"]}
        self._owned = {name: (owners[each], each) for name, each in parameters.items()}
        self._as_built = [dict(group) for group in self._groups]
        self._optimizers = [(optimizer, dict(vars(optimizer))) for optimizer in optimizers]

    def _of(self, name: str) -> dict[str, Any]:
        owner, parameter = self._owned[name]
        state: dict[str, Any] = owner.state[parameter]
        return state

    def tensors(self) -> dict[str, Tensor]:
        """Returns the whole state as tensors by name."""
        tensors: dict[str, Tensor] = {}
        other_state: dict[str, dict[str, Any]] = {}
        for name in self._owned:
            for kind, value in self._of(name).items():
                if isinstance(value, Tensor):
                    tensors[f"{name}/{kind}"] = value
                else:
                    other_state.setdefault(name, {})[kind] = value
        groups = [_group_state(group, built) for group, built in zip(self._groups, self._as_built, strict=True)]
        attributes = [_assigned_attributes(*each) for each in self._optimizers]
        if other_state or any(groups) or any(attributes):
            text = json.dumps(_packed([other_state, groups, *attributes], _JSON_ENTRY, tensors))
            tensors[_JSON_ENTRY] = torch.tensor(list(text.encode()), dtype=torch.uint8)
        return tensors

    def restore(self, stored: Mapping[str, Tensor], device: torch.device) -> None:
        """Loads what `tensors` returned into the optimisers. A parent's state of what is now frozen is left out."""
        tensors = {entry: value.to(device, copy=True) for entry, value in stored.items()}
        for entry, value in tensors.items():
            name, _, kind = entry.rpartition("/")
            if name in self._owned:
                self._of(name)[kind] = value
        if _JSON_ENTRY in stored:
            states, groups, *attributes = _unpacked(json.loads(bytes(stored[_JSON_ENTRY].tolist())), tensors)
            for name in states.keys() & self._owned.keys():
                self._of(name).update(states[name])
            for group, changed in zip(self._groups, groups, strict=True):
                group.update(changed)
            for (optimizer, _), assigned in zip(self._optimizers, attributes, strict=False):
                vars(optimizer).update(assigned)

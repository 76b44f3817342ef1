"""Loads a model from the workspace's copy of the file that `train.init_from` names."""

from contextlib import suppress

from safetensors import safe_open
from torch import nn

from langdit.errors import InputError
from langdit.files import file_digest
from langdit.sweep.start import Start
from langdit.workspace.stores.base import Store


def load_weights(model: nn.Module, start: Start, store: Store) -> None:
    """Copies the stored weights of a start into a model. Only the workspace's copy is read, never the user's file."""
    if start.file is None:
        return
    with suppress(FileNotFoundError), store.reading(start.file.stored_at) as copy:
        if file_digest(copy) == start.file.sha256:
            weights = model.state_dict()
            with safe_open(copy, "pt") as file:
                for name, key in start.keys.items():
                    weights[name].copy_(file.get_tensor(key))
            return
    raise InputError(
        f"train.init_from: the workspace's copy of {start.origin}, {store.url(start.file.stored_at)}, is damaged or "
        "gone. Run the same command again, which stores it anew."
    )

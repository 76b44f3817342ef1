"""The workspace's copy of the file that `train.init_from` names: storing it, and loading a model from it.

torch is imported only to load, so that the sweep's own process can store the file without it.
"""

from __future__ import annotations

import shutil
from contextlib import suppress
from typing import TYPE_CHECKING

from langdit.errors import InputError
from langdit.files import file_digest
from langdit.registry.plugin import DeclaredFile
from langdit.sweep.start import Start
from langdit.workspace.stores.base import Store

if TYPE_CHECKING:
    from torch import nn


def store_weights(store: Store, file: DeclaredFile) -> None:
    """Makes sure that the workspace has a whole copy of the file, as it was when it was planned."""
    with suppress(FileNotFoundError), store.reading(file.stored_at) as copy:
        if file_digest(copy) == file.sha256:
            return
    with store.writing(file.stored_at) as copy:
        with suppress(FileNotFoundError):
            shutil.copyfile(file.path, copy)
        if not copy.exists() or file_digest(copy) != file.sha256:
            raise InputError(
                f"train.init_from: {file.path} has changed or is gone since it was planned, and the workspace has no "
                "whole copy. Restore it, or give the sweep file again to start from what is there now."
            )


def load_weights(model: nn.Module, start: Start, store: Store) -> None:
    """Copies the stored weights of a start into a model. Only the workspace's copy is read, never the user's file."""
    from safetensors import safe_open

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

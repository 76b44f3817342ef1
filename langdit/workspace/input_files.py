"""The workspace's copies of starting weights and outside samples, which it keeps by their checksums."""

import shutil
from contextlib import suppress

from langdit.errors import InputError
from langdit.files import file_digest
from langdit.registry.plugin import DeclaredFile
from langdit.workspace.stores.base import Store


def has_copy(store: Store, file: DeclaredFile) -> bool:
    """Whether the workspace has a whole copy of the file."""
    with suppress(FileNotFoundError), store.reading(file.stored_at) as copy:
        return file_digest(copy) == file.sha256
    return False


def store_input(store: Store, file: DeclaredFile, setting: str) -> None:
    """Makes sure that the workspace has a whole copy of the file, as it was when it was planned."""
    if has_copy(store, file):
        return
    with store.writing(file.stored_at) as copy:
        with suppress(FileNotFoundError):
            shutil.copyfile(file.path, copy)
        if not copy.exists() or file_digest(copy) != file.sha256:
            raise InputError(
                f"{setting}: {file.path} has changed or is gone since it was planned, and the workspace has no "
                "whole copy. Restore it, or give the sweep file again to start from what is there now."
            )

"""Puts a report's files into a folder, and never overwrites or deletes a file that is the user's."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from langdit.errors import InputError
from langdit.files import file_digest
from langdit.text import listed
from langdit.workspace.stores.base import LocalStore

_RECORD = ".written.json"
"""Lists the files that a report wrote, with the checksums that each may have."""
_SUBFOLDERS = ("tables", "figures")
_MOST_NAMED = 5


def _refuse(folder: Path, names: list[str], cause: str) -> None:
    if names:
        raise InputError(
            f"the report would replace or remove {listed([str(folder / name) for name in names], _MOST_NAMED)}, which "
            f"{cause}. Move or delete {'it' if len(names) == 1 else 'them'}, or choose another folder with --out."
        )


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes the files, and removes those of an earlier report that would pass for current ones.

    Before it changes anything, it raises InputError if that would cost a file that the user wrote or has edited.
    """
    store = LocalStore(folder)
    record = store.read_json_if_valid(_RECORD) or {}
    checksums = record.get("checksums", {})
    present = [f"{subfolder}/{name}" for subfolder in _SUBFOLDERS for name in store.children(subfolder)]
    stale = [name for name in present if name in checksums and name not in files]
    affected = [name for name in (*files, *stale) if (folder / name).exists() or (folder / name).is_symlink()]
    ours = {
        name: file_digest(folder / name)
        for name in affected
        if name in checksums and (folder / name).is_file() and not (folder / name).is_symlink()
    }
    _refuse(folder, [name for name in _SUBFOLDERS if (folder / name).is_file()], "langdit has no record of writing")
    _refuse(folder, [name for name in affected if name not in ours], "langdit has no record of writing")
    edited = [name for name, digest in ours.items() if digest not in checksums[name]]
    _refuse(folder, edited, "changed after the last report")

    new = {name: [hashlib.sha256(content).hexdigest()] for name, content in files.items()}
    # Until all is written, a file may have its old contents or its new ones. So a kill does not block the next report.
    either = new | {name: [digest, *new.get(name, [])] for name, digest in ours.items()}
    store.write_json(_RECORD, {"checksums": either})
    for name in stale:
        store.delete(name)
    for name, content in files.items():
        store.write(name, content)
    store.write_json(_RECORD, {"checksums": new})

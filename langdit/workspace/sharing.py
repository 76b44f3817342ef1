"""Finding the other workspaces that share this one's `trials/` or `data/` through a link.

The workspace that holds the real folder cannot see a link to it. So each one that links leaves a note in the folder.
"""

from pathlib import Path

from langdit.errors import InputError
from langdit.values import fingerprint
from langdit.workspace.stores.base import LocalStore, Store
from langdit.workspace.stores.documents import MARKER

_NOTES = ".linked-from"


def _workspace_id(store: Store) -> str:
    return str((store.read_json_if_valid(MARKER) or {}).get("id"))


def announce_links(store: Store) -> None:
    """Leaves this workspace's note in each of the two folders that is a link."""
    if not isinstance(store, LocalStore):
        return
    for top in ("trials", "data"):
        note = f"{top}/{_NOTES}/{fingerprint({'at': store.root})}.json"
        if (store.folder / top).is_symlink() and not (store.folder / note).exists():
            store.write_json(note, {"workspace": store.root, "id": _workspace_id(store)})


def sharing_workspaces(store: Store, top: str) -> list[Path]:
    """The other workspaces whose folder `top` is the same as this one's."""
    if not isinstance(store, LocalStore):
        return []
    shared = (store.folder / top).resolve()
    candidates = [shared.parent]
    for name in store.children(f"{top}/{_NOTES}"):
        note = store.read_json(f"{top}/{_NOTES}/{name}")
        other = Path(note["workspace"])
        if not (other / MARKER).exists() and note["id"] != _workspace_id(store):
            raise InputError(
                f"the workspace {other} shares {shared} and cannot be read, so what it needs is not known. "
                f"If it is gone for good, delete {shared / _NOTES / name}."
            )
        candidates.append(other)
    others = {other.resolve() for other in candidates} - {store.folder.resolve()}
    return sorted(other for other in others if (other / MARKER).exists() and (other / top).resolve() == shared)

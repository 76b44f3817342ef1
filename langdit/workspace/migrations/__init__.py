"""Bringing what earlier releases stored to today's format. No other module knows that older formats existed.

Formats 1 and 3 were released. Every step writes the new form before it deletes the old one, and the workspace's marker
is raised last. So a migration that was killed is finished by the next command.
"""

import json
from contextlib import suppress

from langdit.errors import InputError
from langdit.workspace.locks import Locks
from langdit.workspace.migrations.logs import remove_credentials
from langdit.workspace.migrations.memory import MemoryOverlay
from langdit.workspace.migrations.runs import mark_set_aside_runs, record_divergence_steps, split_whole_evaluations
from langdit.workspace.migrations.studies import convert_studies, delete_old_records, sweep_records
from langdit.workspace.stores.base import Store
from langdit.workspace.stores.documents import FORMAT, MARKER
from langdit.workspace.stores.locations import sole_writer


def _is_outdated(store: Store) -> bool:
    """The old records count too, since an old workspace may have been copied into a new one."""
    with suppress(ValueError, KeyError, TypeError):  # A damaged marker says nothing.
        if json.loads(store.read(MARKER))["format"] < FORMAT:
            return True
    return bool(sweep_records(store))


def _migrate(store: Store) -> None:
    split_whole_evaluations(store)
    record_divergence_steps(store)
    convert_studies(store)
    mark_set_aside_runs(store)
    delete_old_records(store)
    if marker := store.read_json_if_valid(MARKER):
        store.write_json(MARKER, marker)


def migrate_in_place(store: Store, locks: Locks) -> None:
    """Migrates a workspace's own files. On S3 the caller holds the lease."""
    with locks.gate():
        if not _is_outdated(store):
            return  # Another command was first.
        if locks.is_shared():
            raise InputError(f"a sweep of an earlier langdit is running in {store.root}. Let it end, or stop it.")
        remove_credentials(store)
        _migrate(store)


def readable(store: Store, locks: Locks, in_place: bool) -> Store:
    """The workspace in today's format: migrated in place if that is allowed and possible now, and else in memory."""
    if not _is_outdated(store):
        return store
    if in_place:
        with suppress(OSError, InputError), sole_writer(store, None):
            migrate_in_place(store, locks)
            return store
    overlay = MemoryOverlay(store)
    _migrate(overlay)
    overlay.freeze()
    return overlay

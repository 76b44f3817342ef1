"""Logs and causes of failures, into which earlier releases copied URIs with their credentials."""

from contextlib import suppress

from langdit.credentials import log_without_credentials, without_credentials
from langdit.workspace.run_folders.folder import STATE_FILE
from langdit.workspace.stores.base import Store


def remove_credentials(store: Store) -> None:
    """Rewrites each of Ray's logs, the runs' logs and the runs' states that holds credentials, and no other file."""
    set_aside = [f"set-aside/{time}" for time in store.children("set-aside")]
    folders = [f"{parent}/{name}" for parent in ("trials", *set_aside) for name in store.children(parent)]
    ray_logs = [f"logs/{name}" for name in store.children("logs") if name.startswith("ray-")]
    for path in (*ray_logs, *(f"{folder}/log.txt" for folder in folders)):
        with suppress(FileNotFoundError):
            log = store.read(path)
            if (cleaned := log_without_credentials(log)) != log:
                store.write(path, cleaned)
    for path in (f"{folder}/{STATE_FILE}" for folder in folders):
        state = store.read_json_if_valid(path) or {}
        cause = str(state.get("cause", ""))
        if without_credentials(cause) != cause:
            store.write_json(path, state | {"cause": without_credentials(cause)}, indent=1)

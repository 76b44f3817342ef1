"""Prepares token files in a process of its own. Runs share them, so no plugin may be loaded where they are made."""

from collections.abc import Callable
from typing import Any

from langdit.config.settings import DataSettings
from langdit.data.assets import ensure_tokens
from langdit.data.prepare import OnProgress
from langdit.errors import InputError
from langdit.processes import Parent, Subprocess, SubprocessDiedError
from langdit.workspace.workspace import Workspace


def ensure_tokens_in_subprocess(
    workspace: Workspace, data_key: str, data: DataSettings, on_progress: OnProgress, warn: Callable[[str], None]
) -> dict[str, Any]:
    """Calls `ensure_tokens` in a new process that has no plugin loaded, and gives the manifest."""

    def on_message(message: str | tuple[int, int]) -> None:
        if isinstance(message, str):
            warn(message)
        else:
            on_progress(*message)

    with Subprocess(_ensure_tokens, workspace.location, data_key, data) as child:
        try:
            return child.result(on_message)
        except SubprocessDiedError:
            raise InputError(
                "data.source: the process that prepared it died. Run the same command again to continue."
            ) from None


def _ensure_tokens(parent: Parent, location: str, data_key: str, data: DataSettings) -> dict[str, Any]:
    return ensure_tokens(Workspace(location), data_key, data, lambda *counts: parent.send(counts), parent.send)

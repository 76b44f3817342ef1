"""Preparing token files in a process of its own. Runs share them, so no plugin may be loaded where they are made."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from langdit.config.settings import DataSettings
from langdit.data.assets import ensure_tokens
from langdit.data.prepare import OnProgress
from langdit.errors import InputError
from langdit.processes import python_command
from langdit.workspace.workspace import Workspace


def ensure_tokens_in_subprocess(
    workspace: Workspace, data_key: str, data: DataSettings, on_progress: OnProgress, warn: Callable[[str], None]
) -> dict[str, Any]:
    """As `ensure_tokens`."""
    arguments = [*python_command(__name__), workspace.location, data_key, data.model_dump_json()]
    # In a session of its own, so that Ctrl-C reaches us alone.
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout is not None
        try:
            with suppress(EOFError):
                while True:
                    match pickle.load(process.stdout):
                        case ("progress", documents, tokens):
                            on_progress(documents, tokens)
                        case ("warning", message):
                            warn(message)
                        case ("error", error):
                            raise error
                        case ("done", manifest):
                            return dict(manifest)
        finally:
            process.kill()
    raise InputError("data.source: the process that prepared it died. Run the same command again to continue.")


def main() -> None:
    location, data_key, data = sys.argv[1:]
    messages = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def tell(*message: object) -> None:
        pickle.dump(message, messages)
        messages.flush()

    with suppress(BrokenPipeError):  # The command that asked has gone.
        try:
            settings = DataSettings.model_validate_json(data)
            tell(
                "done",
                ensure_tokens(
                    Workspace(location), data_key, settings, partial(tell, "progress"), partial(tell, "warning")
                ),
            )
        except (InputError, OSError) as error:
            tell("error", error)

"""Holds a hub data set to the commit that was first read, since only its name is in a run's identity."""

import re
from collections.abc import Callable
from contextlib import suppress

from langdit.config.content_hashes import is_on_the_hub
from langdit.config.settings import DataSettings
from langdit.config.sources import commit_decision
from langdit.workspace.workspace import Workspace

_ANSWER_SECONDS = 10


def _is_commit(revision: str | None) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", revision or "") is not None


def _commit_now(data: DataSettings) -> str | None:
    from huggingface_hub import HfApi

    with suppress(Exception):  # The hub's client raises many kinds, for a name, a token or a network.
        return HfApi().dataset_info(data.source, revision=data.revision, timeout=_ANSWER_SECONDS, expand=["sha"]).sha
    return None


def commit_to_read(workspace: Workspace, data: DataSettings, warn: Callable[[str], None]) -> str | None:
    """The commit at which this workspace reads a hub data set, every time. None for any other source."""
    if not is_on_the_hub(data.source):
        return None
    if _is_commit(data.revision):
        return data.revision
    name = commit_decision(data)
    decided = workspace.decision(name)
    if decided is None:
        commit = _commit_now(data)
        if not commit:
            warn(
                f"The hub did not say which commit {data.source} is at, so it is not pinned. Give one as data.revision."
            )
            return None
        decided = workspace.decide_once(name, {"commit": commit})
    return str(decided["commit"])


def warn_if_moved(data: DataSettings, commit: str | None, warn: Callable[[str], None]) -> None:
    """Warns if a hub data set is no longer at the commit at which it was read."""
    if not commit or _is_commit(data.revision):
        return
    now = _commit_now(data)
    if now and now != commit:
        warn(
            f"{data.source} has moved on the hub since it was read at commit {commit}. This workspace keeps to that "
            f"one, and others need it as data.revision. For the new data, and new runs, set data.revision={now}."
        )

"""Holding a hub data set to the commit that was first read, since its name alone is in a run's identity."""

import re
from collections.abc import Callable
from contextlib import suppress

from langdit.config.content_hashes import is_on_the_hub
from langdit.config.settings import DataSettings
from langdit.values import fingerprint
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
    """The same for every tokenizer and held-out part, after a kill, and when damaged token files are made again."""
    if not is_on_the_hub(data.source):
        return None
    if _is_commit(data.revision):
        return data.revision
    name = "commit-" + fingerprint({"source": data.source, "revision": data.revision})
    if (decided := workspace.decision(name)) is None and (commit := _commit_now(data)):
        decided = workspace.decide_once(name, {"commit": commit})
    if decided is None:
        warn(f"The hub did not say which commit {data.source} is at, so it is not pinned. Give one as data.revision.")
    return decided["commit"] if decided else None


def warn_if_moved(data: DataSettings, commit: str | None, warn: Callable[[str], None]) -> None:
    if commit and not _is_commit(data.revision) and (now := _commit_now(data)) and now != commit:
        warn(
            f"{data.source} has moved on the hub since it was read at commit {commit}. This workspace keeps to that "
            f"one, and others need it as data.revision. For the new data, and new runs, set data.revision={now}."
        )

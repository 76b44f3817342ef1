"""Preparing the token files of some variants, as the only writer of the workspace."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from langdit.data.assets import check_corpus, ensure_tokens
from langdit.data.overview import doubts, what_was_read
from langdit.data.subprocess_preparation import ensure_tokens_in_subprocess
from langdit.orchestration.observer import Observer
from langdit.registry.plugin_code import active_digests
from langdit.sweep.run import Run
from langdit.workspace.stores.base import LocalStore
from langdit.workspace.workspace import Workspace

STARTING = "starting"
"""A command is present under this name until its study says which runs and token files it needs."""


@contextmanager
def sole_writer(workspace: Workspace, observer: Observer) -> Iterator[Callable[[], bool]]:
    """On S3, holds the lease and gives a check for whether it was lost. A folder has its locks instead."""
    if isinstance(workspace.store, LocalStore):
        yield lambda: False
        return
    from langdit.workspace.stores.lease import Lease
    from langdit.workspace.stores.s3 import S3Store

    assert isinstance(workspace.store, S3Store)
    with Lease(workspace.store, observer.note) as lease:
        yield lease.is_lost


def prepare_data(
    workspace: Workspace, variants: Sequence[Run], observer: Observer, shown: Collection[str] = ()
) -> dict[str, dict[str, Any]]:
    """The manifests of the variants' token files, by their keys. What was read is told unless its key is `shown`."""
    manifests, warnings = {}, []
    ensure = ensure_tokens_in_subprocess if active_digests() else ensure_tokens
    for variant in variants:
        if variant.data_key not in manifests:

            def on_progress(documents: int, tokens: int, source: str = variant.spec().data.source) -> None:
                observer.preparing(source, documents, tokens)

            with variant.blamed("data.source"):
                manifests[variant.data_key] = ensure(
                    workspace, variant.data_key, variant.spec().data, on_progress, observer.warn
                )
            if variant.data_key not in shown:
                observer.note(what_was_read(manifests[variant.data_key], variant.spec().data))
            for doubt in doubts(manifests[variant.data_key], variant.spec().data):
                observer.warn(doubt)
        with variant.blamed("data.source"):
            warnings += check_corpus(manifests[variant.data_key], variant)
    for warning in dict.fromkeys(warnings):
        observer.warn(warning)
    return manifests

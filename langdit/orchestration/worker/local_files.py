"""Finds a run's token files and scorers on a worker's node, and shows the progress of copying them from S3."""

from collections.abc import Callable
from pathlib import Path

from langdit.data.assets import open_corpus
from langdit.data.node_copies import node_disk, readable
from langdit.data.tokens import Corpus
from langdit.evaluation.model_evaluator import StoppedError
from langdit.files import cache_folder
from langdit.orchestration.messages import Job
from langdit.text import file_size
from langdit.training.heartbeat import Heartbeat
from langdit.workspace.stores.base import Store
from langdit.workspace.workspace import Workspace


def local_files(
    workspace: Workspace,
    job: Job,
    on_cluster: bool,
    should_stop: Callable[[], bool],
    heartbeat: Heartbeat,
    show: Callable[[str], None],
) -> tuple[Corpus, dict[str, Path]] | None:
    """Gives the run's corpus, and the folder of each of its scorers by content hash. None if it was told to stop."""
    last_copied = 0
    last_shown = ""

    def on_copied(copied: int, size: int) -> None:
        nonlocal last_copied, last_shown
        if should_stop():
            raise StoppedError
        if copied != last_copied:  # Waiting for another worker's copy is progress only while that grows.
            heartbeat.beat()
        phase = f"copying {file_size(size)} to its node, {copied / size:.0%}"
        if phase != last_shown:
            show(phase)
        last_copied, last_shown = copied, phase

    def locate(store: Store, path: str) -> Path:
        return readable(store, path, node_disk if on_cluster else cache_folder, on_copied)

    needed = {pending.evaluation.scorer for pending in job.run.required_evals.values()}
    try:
        return open_corpus(workspace, job.run, locate), {
            content_hash: locate(workspace.store, location) if on_cluster else Path(location)
            for content_hash, location in job.scorers.items()
            if content_hash in needed
        }
    except StoppedError:
        return None

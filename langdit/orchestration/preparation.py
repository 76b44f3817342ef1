"""What is written before any run starts: token files, and the runs' folders."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from filelock import Timeout

from langdit.data.assets import check_corpus, ensure_tokens
from langdit.data.overview import corpus_warnings, describe_corpus
from langdit.data.subprocess_preparation import ensure_tokens_in_subprocess
from langdit.orchestration.observer import Observer
from langdit.registry.plugin import Plugin
from langdit.registry.plugin_code import active_digests
from langdit.sweep.run import Run
from langdit.text import listed
from langdit.workspace.run_folders.plugin_copies import plugin_files
from langdit.workspace.run_folders.status import run_status
from langdit.workspace.workspace import Workspace

_MOST_NAMED = 4


def prepare_data(
    workspace: Workspace, runs: Sequence[Run], observer: Observer, already_shown: Collection[str] = ()
) -> dict[str, dict[str, Any]]:
    """Makes the runs' token files where they are missing, and gives their manifests by data key.

    The observer is told what was read from each corpus, unless its key is in `already_shown`.
    """
    manifests = {}
    warnings = []
    # What a plugin has patched in this process must not reach token files that every run shares.
    ensure = ensure_tokens_in_subprocess if active_digests() else ensure_tokens
    for run in {(run.sweep, run.variant): run for run in runs}.values():
        key = run.data_key
        with run.blamed("data.source"):
            if key not in manifests:
                data = run.spec().data
                manifests[key] = ensure(workspace, key, data, partial(observer.preparing, data.source), observer.warn)
                if key not in already_shown:
                    observer.note(describe_corpus(manifests[key], data))
                for warning in corpus_warnings(manifests[key], data):
                    observer.warn(warning)
            warnings += check_corpus(manifests[key], run)
    for warning in dict.fromkeys(warnings):
        observer.warn(warning)
    return manifests


def make_run_folders(workspace: Workspace, runs: Sequence[Run], plugins: Sequence[Plugin]) -> None:
    """Gives each run a folder, marks the checkpoints that it keeps, and stores the source of its plugins there."""
    for run in runs:
        folder = workspace.make_run(run)
        folder.repair_state()
        folder.protect(run.kept_steps)
        results = run.required_evals | run.wanted_probes
        used = set(run.plugin_ids).union(*map(run.plugins_for, results.values()))
        if not used:
            continue
        stored = {f"plugins/{name}" for name in folder.store.files(f"{folder.path}/plugins")}
        for name, content in plugin_files(plugin for plugin in plugins if plugin.id in used).items():
            if name not in stored:
                folder.store.write(f"{folder.path}/{name}", content)


def note_lost_probes(workspace: Workspace, runs: Sequence[Run], observer: Observer) -> None:
    """Says which runs lack a checkpoint that a probe needs. Each run's log keeps that, and it is not said again."""
    labels = []
    for run in runs:
        folder = workspace.find_run(run)
        now = run_status(run, folder)
        notes = [f"Step {step} has no {probe.name}, since its checkpoint is gone." for step, probe in now.lost_probes]
        unsaid = [note for note in notes if note not in now.state.warnings]
        if folder and unsaid:
            labels.append(run.label)
            with suppress(Timeout), workspace.lock(run.run_id).acquire(timeout=0):
                for note in unsaid:
                    folder.warn(note)
    if labels:
        observer.note(f"Probes are left out at the steps whose checkpoints are gone, in {listed(labels, _MOST_NAMED)}.")

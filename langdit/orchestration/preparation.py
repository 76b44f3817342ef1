"""What is written before any run starts: starting weights, token files, and the runs' folders."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import Timeout

from langdit.config.source_files import is_placeholder
from langdit.config.sources import Source, held_out_sources, training_sources
from langdit.data.assets import Manifests, check_run_data, ensure_tokens, epochs_of
from langdit.data.leaks import leak_warnings
from langdit.data.overview import corpus_warnings, describe_corpus
from langdit.data.subprocess_preparation import ensure_tokens_in_subprocess
from langdit.errors import InputError
from langdit.orchestration.observer import Observer
from langdit.registry.plugin import Plugin
from langdit.registry.plugin_code import active_digests
from langdit.sweep.run import Run, variant_requests
from langdit.text import listed
from langdit.workspace.input_files import store_input
from langdit.workspace.run_folders.plugin_copies import plugin_files
from langdit.workspace.run_folders.status import run_status
from langdit.workspace.workspace import Workspace

_MOST_NAMED = 4


def corpora_of(runs: Sequence[Run]) -> dict[str, tuple[Run, Source]]:
    """Each corpus that the runs need, with one of those runs, by the name of its token files."""
    found: dict[str, tuple[Run, Source]] = {}
    for run in variant_requests(runs):
        for key, source in run.sources.items():
            found.setdefault(key, (run, source))
    return found


def _describe_mixtures(runs: Sequence[Run], manifests: Manifests) -> list[str]:
    """Says for each mixture which variants train on it, and each source's share and epochs."""
    variants: dict[str, list[str]] = {}
    for run in runs:
        data = run.spec().data
        if data.mix:
            lines = ""
            for source in training_sources(data):
                epochs = epochs_of(source, manifests, run)
                count = f"{epochs:,.0f}" if epochs >= 100 else f"{epochs:.3g}"
                lines += f"\n  {100 * source.share:.3g}% of the rows, {count} epochs: {source.name}"
            variants.setdefault(lines, []).append(run.variant)
    return [f"The mixture of {listed(names, _MOST_NAMED)}:{lines}" for lines, names in variants.items()]


def store_starting_weights(workspace: Workspace, runs: Sequence[Run], observer: Observer) -> None:
    """Copies the files that the runs start from into the workspace, where every worker reads them."""
    loading = [run for run in runs if run.start.file and not run.parent_run_id]
    needed = {run.start.file for run in loading if not run_status(run, workspace.find_run(run)).step}
    for file, run in {run.start.file: run for run in loading if run.start.file}.items():
        try:
            with run.blamed("train.init_from.path"):
                store_input(workspace.store, file, "train.init_from")
        except InputError:
            if file in needed:  # The other runs go on from their checkpoints.
                raise
        if file in needed and not Path(file.path).exists() and not is_placeholder(file.path):
            observer.note(f"{file.path} is gone, so runs start from the workspace's copy of it.")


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
    requests = variant_requests(runs)
    corpora = corpora_of(runs)
    evaluated = {source.key(run.content_hashes) for run in requests for source in held_out_sources(run.spec().data)}
    for key, (run, source) in corpora.items():
        data = source.data
        with run.blamed("data.source"), source.blamed():
            manifests[key] = ensure(workspace, key, data, partial(observer.preparing, data.source), observer.warn)
        if key not in already_shown:
            observer.note(describe_corpus(manifests[key], data))
        for warning in corpus_warnings(manifests[key], data, key in evaluated):
            observer.warn(f"{source.name}: {warning}" if len(corpora) > 1 else warning)
    for run in requests:
        with run.blamed("data.source"):
            warnings += check_run_data(workspace, manifests, run)
        warnings += leak_warnings(workspace, manifests, run)
    for description in _describe_mixtures(requests, manifests):
        observer.note(description)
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

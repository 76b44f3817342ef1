"""What `rm`, `prune` and `--retrain` take away. A file goes only if the workspace's records say langdit made it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from langdit.errors import InputError
from langdit.registry.plugin import STORED_FILES
from langdit.sweep.outside import STORED_SCORES
from langdit.sweep.run import Run, RunKey
from langdit.workspace.cleanup.needs import Needs
from langdit.workspace.run_folders.folder import (
    MANIFEST,
    OPTIMIZER_FILE,
    OWN_FILE,
    RUN_FILE,
    SET_ASIDE_FILE,
    RunFolder,
    timestamp,
)
from langdit.workspace.run_folders.index import folder_ending
from langdit.workspace.run_folders.status import run_status
from langdit.workspace.stores.base import Store, commit_markers_first
from langdit.workspace.studies.record import Study
from langdit.workspace.workspace import Workspace

Kind = Literal[
    "runs",
    "set-aside runs",
    "token files",
    "input files",
    "damaged checkpoints",
    "earlier checkpoints",
    "optimiser states",
    "records",
]
_BEING_REMOVED = "being-removed.json"
_DATA_KEY = re.compile(r"[0-9a-f]{16}")
_TOKEN_RECORDS = (MANIFEST, "progress.json", _BEING_REMOVED)
_TOKEN_FILE = re.compile(
    r"(train|held_out|document_ends)\.bin|(tokenizer|tokenizer_roles|manifest|progress|being-removed)\.json"
)


@dataclass(frozen=True)
class Removal:
    """One thing to remove: a file, or those files of a folder that are langdit's."""

    kind: Kind
    path: str
    files: dict[str, int]
    """The bytes of each file by its path in the store, in the order of deleting."""

    @property
    def size(self) -> int:
        """The bytes that it frees."""
        return sum(self.files.values())


def _removal(store: Store, kind: Kind, folder: str, own: re.Pattern[str], part: str = "") -> list[Removal]:
    """A folder's own files, or just those of its `part`. Whatever lies behind a link may be another's, and stays."""
    path = f"{folder}/{part}".rstrip("/")
    sizes = {f"{folder}/{name}": size for name, size in store.sizes(folder).items() if own.fullmatch(name)}
    inside = [file for file in sizes if f"{file}/".startswith(f"{path}/") and not store.leads_outside(file)]
    names = commit_markers_first([file.removeprefix(path).lstrip("/") for file in inside])
    # These say that the folder is ours, so that a removal which was killed can be finished.
    names.sort(key=lambda name: name in (SET_ASIDE_FILE, "progress.json", _BEING_REMOVED))
    files = [f"{path}/{name}".rstrip("/") for name in names]
    return [Removal(kind, path, {file: sizes[file] for file in files})] if files else []


def _token_removals(store: Store, keys: set[str]) -> Iterator[Removal]:
    for key in store.children("data"):
        if key in keys and any(store.read_json_if_valid(f"data/{key}/{name}") is not None for name in _TOKEN_RECORDS):
            yield from _removal(store, "token files", f"data/{key}", _TOKEN_FILE)


def _input_file_removals(store: Store, needs: Needs) -> Iterator[Removal]:
    needed = needs.input_files()
    for folder, own in {STORED_FILES: r"[0-9a-f]{64}", STORED_SCORES: r"[0-9a-f]{16}\.json"}.items():
        for name, size in store.sizes(folder).items():
            path = f"{folder}/{name}"
            is_behind_a_link = store.leads_outside(f"./{path}")
            if re.fullmatch(own, name) and path not in needed and not is_behind_a_link:
                yield Removal("input files", path, {path: size})


def _children_first(runs: Sequence[Run]) -> list[Run]:
    """Were a command killed halfway, no run may be left that continues one which is gone."""
    return sorted({run.key: run for run in runs}.values(), key=lambda run: -run.first_step)


def to_remove(workspace: Workspace, study: Study) -> list[Removal]:
    """What `rm` removes. The study's record goes last, so that the same command finishes a removal that was killed."""
    store = workspace.store
    needs = Needs(workspace, without=study.id)
    going = needs.unneeded({run.key for run in study.needed_runs})
    names = store.children("trials")
    removals = []
    for run in _children_first([run for run in study.needed_runs if run.key in going]):
        if run.key in needs.folders:
            paths = [needs.folders[run.key].path]
        else:  # It may be half removed. A user's copy of a run still has its run.json.
            paths = [f"trials/{name}" for name in names if name.endswith(folder_ending(run))]
            paths = [path for path in paths if RUN_FILE not in store.children(path)]
        for path in paths:
            removals += _removal(store, "runs", path, OWN_FILE)
    data_keys = {key for run in study.needed_runs for key in run.data_keys}
    removals += _token_removals(store, data_keys - needs.token_files(going))
    removals += _input_file_removals(store, needs)
    for path in workspace.studies.paths_of(study):
        folder, _, name = path.partition("/")
        removals.append(Removal("records", path, {path: store.sizes(folder).get(name, 0)}))
    return removals


def _checkpoint_removals(needs: Needs, key: RunKey, optimizer_state: bool, earlier: bool) -> Iterator[Removal]:
    folder = needs.folders[key]
    requests = needs.requests[key]
    steps = folder.checkpoint_steps()
    resumable = needs.continued_steps(key)
    if steps and steps[-1] < requests[0].settings["train.steps"]:
        resumable.add(steps[-1])
    read = {step for run in requests for step in (run.last_step, *run.compared_steps, *run.resources.keep)}
    for step in steps:
        checkpoint = folder.checkpoint_path(step).removeprefix(f"{folder.path}/")
        if step in resumable:
            continue
        if earlier and step not in read and step != steps[-1]:
            yield from _removal(folder.store, "earlier checkpoints", folder.path, OWN_FILE, checkpoint)
        elif optimizer_state:
            yield from _removal(
                folder.store, "optimiser states", folder.path, OWN_FILE, f"{checkpoint}/{OPTIMIZER_FILE}"
            )


def to_prune(workspace: Workspace, optimizer_state: bool, earlier_checkpoints: bool) -> list[Removal]:
    """What `prune` removes. The two options reach only runs that are done for every study, and in none that runs."""
    store = workspace.store
    needs = Needs(workspace)
    removals = []
    for name in store.files("set-aside"):
        path = f"set-aside/{name}".removesuffix(f"/{SET_ASIDE_FILE}")
        # The note names its own folder, so a user's copy of it does not count.
        if name.endswith(SET_ASIDE_FILE) and store.read_json_if_valid(f"set-aside/{name}") == {"path": path}:
            removals += _removal(store, "set-aside runs", path, OWN_FILE)
    keys = {name for name in store.children("data") if _DATA_KEY.fullmatch(name)}  # A user's copy has another name.
    removals += _token_removals(store, keys - needs.token_files())
    removals += _input_file_removals(store, needs)
    for key, folder in needs.folders.items():
        removals += _removal(store, "damaged checkpoints", folder.path, OWN_FILE, "damaged")
        if not (optimizer_state or earlier_checkpoints) or key not in needs.requests or key in needs.running:
            continue
        if all(run_status(run, folder).status == "done" for run in needs.requests[key]):
            removals += _checkpoint_removals(needs, key, optimizer_state, earlier_checkpoints)
    return removals


def remove(workspace: Workspace, removal: Removal) -> None:
    """Carries out one removal, in an order that leaves nothing which passes for whole if it is killed."""
    store = workspace.store
    parent = removal.path.rpartition("/")[0]
    files = list(removal.files)
    if removal.kind == "optimiser states":
        if manifest := store.read_json_if_valid(f"{parent}/{MANIFEST}"):
            manifest["files"].pop(OPTIMIZER_FILE, None)
            store.write_json(f"{parent}/{MANIFEST}", manifest, indent=1)
    elif removal.kind == "token files":
        files.append(f"{removal.path}/{_BEING_REMOVED}")
        store.write_json(files[-1], {})
    elif removal.kind == "runs" and store.read_json_if_valid(f"{removal.path}/{RUN_FILE}"):
        workspace.index.disown_copies(RunFolder(store, removal.path))
    store.delete_files(files, within=parent if removal.kind == "set-aside runs" else removal.path)


def set_aside(workspace: Workspace, replaced: Sequence[Run]) -> list[str]:
    """Moves the folders of runs that `--retrain` replaced to `set-aside/`, unless a study still needs them.

    Gives their new locations.
    """
    locations = []
    with suppress(InputError), workspace.lock("trials"):  # If what is needed cannot be known, all of them stay.
        needs = Needs(workspace)
        going = needs.unneeded({run.key for run in replaced}) & needs.folders.keys()
        for run in _children_first([run for run in replaced if run.key in going]):
            folder = needs.folders[run.key]
            if workspace.is_locked(run.run_id) or workspace.store.leads_outside(folder.path):
                continue
            target = f"set-aside/{timestamp()}/{folder.path.removeprefix('trials/')}"
            workspace.store.write_json(f"{folder.path}/{SET_ASIDE_FILE}", {"path": target})
            workspace.index.disown_copies(folder)
            workspace.store.move(folder.path, target)
            locations.append(workspace.store.url(target))
    return locations

"""Opens a pack as a workspace that holds one study. It runs none of the pack's code."""

import re
from pathlib import Path
from typing import NamedTuple

from langdit.config.source_files import DICTIONARY
from langdit.config.sweep_file import check_name
from langdit.files import user_path
from langdit.registry.plugin import STORED_FILES
from langdit.workspace.packs.archive import PackStore, leaves_its_folder
from langdit.workspace.studies.record import Study
from langdit.workspace.workspace import Workspace

READABLE = "files"
"""The folder of a pack in which people can read its sweep files and plugins."""
_ID = re.compile(r"[0-9a-f]{16}")
_GENERATION = re.compile(r"(\d{8}T\d{6}\.\d{3})?")


class Pack(NamedTuple):
    """A pack that has passed its checks."""

    store: PackStore
    workspace: Workspace
    study: Study


def readable_files(study: Study) -> dict[str, bytes]:
    """The study's sweep files, scale files and plugins, by their paths in a pack."""
    if study.request is None:
        return {}
    copies = study.request.sources.texts.items()
    texts = {f"{path.parent.name}/{path.name.replace(DICTIONARY, 'dictionary.yaml')}": text for path, text in copies}
    for plugin in study.plugin_modules:
        for name, source in plugin.files.items():
            is_one_file = plugin.folder is None and len(plugin.files) == 1
            texts[f"plugin-{plugin.source_digest}/{Path(plugin.label).name if is_one_file else name}"] = source
    return {f"{READABLE}/{name}": text.encode() for name, text in texts.items()}


def _check_record(store: PackStore, study: Study) -> None:
    """Refuses a record from which a path could be made that leaves the workspace, or which hides its code."""
    check_name(study.name, "study", store.root)
    runs = [run for plan in study.plans for run in plan.whole.runs]
    plugins = study.plugin_modules
    is_safe = (
        all(map(_ID.fullmatch, (study.id, *(run.run_id for run in runs))))
        and all(_GENERATION.fullmatch(run.generation or "") for run in runs)
        and not any(leaves_its_folder(name) for plugin in plugins for name in plugin.files)
    )
    if not is_safe:
        store.refuse("its record holds a path that would leave the workspace")
    shown = {f"{READABLE}/{name}": store.read(f"{READABLE}/{name}") for name in store.files(READABLE)}
    if shown != readable_files(study):
        store.refuse(f"its folder {READABLE}/ does not hold the code of its record")
    for file in (file for plugin in plugins for file in plugin.data.values()):
        if file.sha256 not in store.files(STORED_FILES):
            store.refuse(f"it lacks {Path(file.path).name}, which a plugin reads")


def open_pack(path: str | Path) -> Pack:
    """Opens and checks a pack. Its checkpoints and input files are checked by `PackStore.verify`."""
    store = PackStore(user_path(path))
    records = store.files("studies")
    try:
        (record,) = records
        study = Study.model_validate(store.read_json(f"studies/{record}"))
        _check_record(store, study)
    except (ValueError, KeyError):
        store.refuse("it does not hold the record of one study")
    return Pack(store, Workspace(store, read_only=True), study)

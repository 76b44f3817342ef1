"""`langdit pack` and `unpack`."""

import shlex
import shutil
import time
import zipfile
from pathlib import Path

from langdit.api.study_lookup import as_recorded, check_study_name
from langdit.config.yaml_file import parse_document
from langdit.console import say
from langdit.errors import InputError
from langdit.text import file_size
from langdit.workspace.locks import STARTING
from langdit.workspace.packs.archive import MANIFEST
from langdit.workspace.packs.merging import Merged, merge_runs, with_own_generations
from langdit.workspace.packs.reading import Pack, open_pack
from langdit.workspace.packs.writing import Contents, Packed, Variances, write_pack
from langdit.workspace.studies.record import Study, unused_id
from langdit.workspace.workspace import Workspace


def _refuse_foreign_file(out: Path) -> None:
    if out.exists() and not (zipfile.is_zipfile(out) and zipfile.Path(out, MANIFEST).exists()):
        raise InputError(f"{out} is not a pack, so it is not written over. Choose another --out.")


def pack_study(workspace: Workspace, study: Study, out: Path, contents: Contents) -> Packed:
    """Writes a study as a pack. It changes nothing in the workspace."""
    _refuse_foreign_file(out)

    def variances() -> Variances:
        from langdit.api.summary import sampling_variances

        return sampling_variances(workspace, [version for plan in as_recorded(study) for version in plan.versions])

    return write_pack(workspace, study, out, contents, variances)


def _has_plugins(study: Study) -> bool:
    """Whether planning the study would run code. Its files count too, since they could list any installed module."""
    texts = study.request.sources.texts if study.request else {}
    return bool(study.plugins) or any(parse_document(text, path).get("plugins") for path, text in texts.items())


def _refuse_taken_name(workspace: Workspace, name: str) -> None:
    if workspace.exists and (other := workspace.studies.named(name)):
        raise InputError(
            f"the name {shlex.quote(name)} is taken in {workspace.location}, by the study of `{other.command}`. "
            "Give the pack's study another with --name."
        )


def _refuse_without_room(workspace: Workspace, pack: Pack) -> None:
    if "://" not in workspace.location:
        folder = workspace.local_folder
        free = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
        if pack.store.unpacked_bytes > free:
            needed = file_size(pack.store.unpacked_bytes)
            raise InputError(f"the pack unpacks to {needed}, and {file_size(free)} is free in {folder}.")


def _as_own(workspace: Workspace, packed: Study, name: str, trusted: bool) -> Study:
    """The pack's study as this workspace records it. It has never run here, so it supersedes no study that has."""
    study = with_own_generations(workspace, packed).model_copy(deep=True)
    study_id = unused_id(study.id, workspace.studies.all())
    is_named = study.is_named or name != study.name
    command = study.command
    if study.request:
        study.request.sources.is_trusted = trusted
        command = study.request.command(name, is_named)
    times = {"created": time.time(), "last_run": 0.0}
    return study.model_copy(update={"id": study_id, "name": name, "is_named": is_named, "command": command, **times})


def unpack_study(workspace: Workspace, path: Path, name: str | None, trusted: bool) -> tuple[Study, Merged]:
    """Merges a pack into a workspace. Every check comes before the first change, and the study's record last."""
    pack = open_pack(path)
    name = pack.study.name if name is None else name
    check_study_name(name)
    _refuse_taken_name(workspace, name)
    _refuse_without_room(workspace, pack)
    pack.store.verify()
    trusted = trusted or not _has_plugins(pack.study)
    for run in pack.study.needed_runs:
        if workspace.is_locked(run.run_id):
            raise InputError(f"{run.label} is running in {workspace.location}. Unpack once it has ended.")
    # Until the record is written, the shared lock keeps `rm` and `prune` from what only this study needs.
    with workspace.writable(say), workspace.locks.shared(STARTING):
        study = _as_own(workspace, pack.study, name, trusted)
        merged = merge_runs(workspace, pack, study)
        with workspace.lock("studies"):
            _refuse_taken_name(workspace, name)
            workspace.studies.write(study)
    return study, merged

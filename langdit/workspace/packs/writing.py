"""Writes a study as a pack. It takes just the study's part of each run folder, so other studies do not change it."""

import hashlib
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from langdit.credentials import has_credentials
from langdit.errors import InputError
from langdit.registry.plugin import DeclaredFile
from langdit.sweep.run import EvalKey, Run
from langdit.values import fingerprint
from langdit.workspace.input_files import has_copy
from langdit.workspace.packs.archive import ArchiveWriter
from langdit.workspace.packs.reading import readable_files
from langdit.workspace.results import StoredRun
from langdit.workspace.run_folders.folder import (
    MANIFEST,
    RUN_FILE,
    STATE_FILE,
    PackNote,
    RunFolder,
    RunLabel,
    RunState,
    stage_files,
)
from langdit.workspace.run_folders.index import folder_path
from langdit.workspace.run_folders.stages import WITHHELD, stages_of
from langdit.workspace.stores.base import LocalStore
from langdit.workspace.stores.documents import MARKER, DamagedFileError, encode_json
from langdit.workspace.studies.record import Study
from langdit.workspace.studies.relocation import Relocation
from langdit.workspace.token_files import describe_token_files
from langdit.workspace.workspace import Workspace

Variances = Mapping[str, Mapping[str, float]]
"""Sampling variances by their keys, under the id of the run that keeps each."""
_HOLDS_PATHS = re.compile(r"spec\.json|plugins/[0-9a-f]{16}/[^/]+\.json")


@dataclass(frozen=True)
class Contents:
    """What a pack holds beside the study's record, files and results."""

    samples: bool = True
    checkpoints: bool = False
    training_curves: bool = True


@dataclass
class Packed:
    """What went into a pack."""

    runs: int = 0
    unfinished: int = 0
    checkpoints: int = 0
    warnings: list[str] = field(default_factory=list)


def _refuse_credentials(study: Study) -> None:
    """A plugin's source is part of its runs' identities, so nothing can be taken out of it."""
    for plugin in study.plugins:
        for name, source in plugin.files.items():
            for number, line in enumerate(source.splitlines(), 1):
                if any("{" not in uri and has_credentials(uri) for uri in re.findall(r"\w+://[^\s\"']+", line)):
                    raise InputError(
                        f"{plugin.user_path(name)}:{number}: the study's copy of this plugin holds a URI's "
                        "credentials, so it is not packed. `langdit export` shares its results without code."
                    )


def _without_prompt(row: dict[str, Any], prompt_tokens: int) -> dict[str, Any]:
    """A sample or its score without its prompt, which is text of the corpus. An evaluation puts it back."""
    if prompt_tokens and "token_ids" in row:
        row["token_ids"][:prompt_tokens] = [WITHHELD] * prompt_tokens
    if prompt_tokens and "prompt" in row:
        row["prompt"] = ""
    return row


class _Packer:
    """Adds one study to an archive. `variances` computes what stands in for samples, and is called only if need be."""

    def __init__(
        self,
        workspace: Workspace,
        study: Study,
        contents: Contents,
        variances: Callable[[], Variances],
        archive: ArchiveWriter,
    ) -> None:
        self._workspace = workspace
        self._store = workspace.store
        self._study = study
        self._contents = contents
        self._variances = variances
        self._archive = archive
        self._relocation = Relocation(study, [workspace.location])
        self._without_samples: dict[str, list[EvalKey]] = {}
        self._packed = Packed()

    def pack(self) -> Packed:
        # Times of commands would make two packs of one study differ.
        portable = self._relocation.study().model_copy(update={"created": 0.0, "last_run": 0.0})
        self._archive.add(f"studies/{portable.id}.json", encode_json(portable.model_dump(mode="json")))
        for name, content in readable_files(portable).items():
            self._archive.add(name, content)
        self._archive.add_document(MARKER, {"id": portable.id})
        self._add_shared_files()

        labels = {requests[0].key: requests[0] for requests in portable.requests}
        paths = {}
        for requests in self._study.requests:
            run = labels[requests[0].key]
            paths[run.run_id] = folder_path(run)
            self._add_run(requests, run)
        variances = self._variances() if any(self._without_samples.values()) else {}
        for run_id, eval_keys in self._without_samples.items():
            note = PackNote(
                without_samples=tuple(eval_keys), variances=dict(sorted(variances.get(run_id, {}).items()))
            ).model_dump()
            if any(note.values()):
                self._archive.add_document(f"{paths[run_id]}/packed/{fingerprint(note)}.json", note)
        self._archive.finish()
        for path in self._relocation.kept_paths:
            self._packed.warnings.append(
                f"A plugin or its options hold the path {path}. It is part of the runs' identities, and stays."
            )
        return self._packed

    def _add_shared_files(self) -> None:
        study = self._study
        for path in study.shared_documents:
            if (document := self._store.read_json_if_valid(path)) is not None:
                self._archive.add_document(path, document)
        files = [*study.input_files, *(study.outside_files if self._contents.samples else ())]
        for file in {file.sha256: file for file in files}.values():
            self._add_input_file(file)

    def _add_input_file(self, file: DeclaredFile) -> None:
        if has_copy(self._store, file):
            with self._store.reading(file.stored_at) as copy:
                self._archive.add_file(file.stored_at, copy)
        elif any(file in plugin.data.values() for plugin in self._study.plugins):
            place = self._store.url(file.stored_at)
            raise DamagedFileError(f"the workspace's copy of {file.path} is damaged or gone. Copy the file to {place}.")
        else:
            self._packed.warnings.append(f"The workspace has no whole copy of {file.path}, so the pack lacks it.")

    def _add_run(self, requests: Sequence[Run], portable: Run) -> None:
        stored = [StoredRun.read(self._workspace, run) for run in requests]
        is_done = all(each.status == "done" for each in stored)
        self._packed.runs += 1
        self._packed.unfinished += not is_done
        folder = stored[0].folder
        if folder is None:
            return
        path = folder_path(portable)
        last_step = max(run.last_step for run in requests)
        state = folder.state()
        attempts = tuple(attempt for attempt in state.attempts if any(attempt in each.attempts for each in stored))
        if is_done:
            state = RunState(attempts=attempts, reached=last_step)
        else:
            cause = self._relocation.text(state.cause)
            state = RunState(attempts=attempts, fault=state.fault, cause=cause, diverged_at=state.diverged_at)
        self._archive.add_document(f"{path}/{RUN_FILE}", RunLabel.of(portable, created="packed").model_dump())
        self._archive.add_document(f"{path}/{STATE_FILE}", state.model_dump(exclude_defaults=True))

        eval_keys = sorted({eval_key for each in stored for eval_key in each.eval_keys})
        records = {eval_key: self._evaluation(folder, eval_key, stored[0]) for eval_key in eval_keys}
        for (step, name), record in records.items():
            self._archive.add_document(f"{path}/evaluations/{step:09d}-{name}.json", record)
        self._without_samples[portable.run_id] = self._add_stages(folder, portable, records)
        if self._contents.training_curves and (
            rows := [row for row in folder.journal.read() if row["step"] <= last_step]
        ):
            self._archive.add(f"{path}/journal/{rows[0]['step']:09d}.json", encode_json({"rows": rows}))
        if self._contents.checkpoints:
            present = [step for step in folder.checkpoint_steps() if step <= last_step]
            kept = {step for run in requests for step in run.kept_steps}
            for step in sorted({*kept.intersection(present), *present[-1:]}):
                self._add_checkpoint(folder.checkpoint_path(step), f"{path}/checkpoints/step-{step:09d}")

    def _evaluation(self, folder: RunFolder, eval_key: EvalKey, stored: StoredRun) -> dict[str, Any]:
        """An evaluation's record, with what a reader would otherwise take from the token files."""
        record = folder.evaluation(eval_key)
        if "settings" in record and "token_files" not in record:
            data_key = min(stored.run.data_shares)
            record["token_files"] = describe_token_files(self._store, data_key, stored.row.get("data_checksum"))
        return record

    def _add_stages(self, folder: RunFolder, run: Run, records: Mapping[EvalKey, Mapping[str, Any]]) -> list[EvalKey]:
        """Adds the evaluations' stages, and gives the evaluations whose samples are not among them."""
        evaluations = {eval_key: record for eval_key, record in records.items() if "settings" in record}
        by_count = sorted(evaluations.values(), key=lambda record: record["settings"]["samples"])
        settings = {file: record["settings"] for record in by_count for file in stages_of(record)}
        added = set()
        for file in sorted(settings) if self._contents.samples else ():
            if stage := self._store.read_json_if_valid(f"{folder.path}/{file}"):
                # Another study may have added rows, and each time a line of provenance.
                stage["provenance"] = list({fingerprint(each): each for each in stage.get("provenance", ())}.values())
                if "rows" in stage:
                    prompt_tokens = 0 if run.data.is_markov else settings[file].get("prompt_tokens", 0)
                    stage["rows"] = [
                        _without_prompt(row, prompt_tokens) for row in stage["rows"][: settings[file]["samples"]]
                    ]
                self._archive.add(f"{folder_path(run)}/{file}", encode_json(stage))
                added.add(file)
        return [key for key, record in evaluations.items() if not added.issuperset(stage_files(record).values())]

    def _add_checkpoint(self, source: str, target: str) -> None:
        manifest = self._store.read_json(f"{source}/{MANIFEST}")
        digests = {}
        for name, expected in manifest["files"].items():
            found = None
            with suppress(FileNotFoundError), self._store.reading(f"{source}/{name}") as file:
                if _HOLDS_PATHS.fullmatch(name):
                    found, digests[name] = self._add_relocated(f"{target}/{name}", file.read_bytes())
                else:
                    found = digests[name] = self._archive.add_file(f"{target}/{name}", file)
            if found != expected:
                raise DamagedFileError(
                    f"the checkpoint {self._store.url(source)} is damaged: {name} is missing, truncated or corrupt. "
                    "Leave out --checkpoints, or delete that folder."
                )
        self._archive.add(f"{target}/{MANIFEST}", encode_json(manifest | {"files": digests}, indent=1))
        self._packed.checkpoints += 1

    def _add_relocated(self, name: str, content: bytes) -> Iterator[str]:
        """Adds a checkpoint's document without its paths, and gives its checksums from before and after."""
        relocated = content
        with suppress(ValueError):  # Its checksum shows the damage.
            relocated = json.dumps(self._relocation.document(json.loads(content)), indent=1).encode()
        self._archive.add(name, relocated)
        return (hashlib.sha256(each).hexdigest() for each in (content, relocated))


def write_pack(
    workspace: Workspace, study: Study, out: Path, contents: Contents, variances: Callable[[], Variances]
) -> Packed:
    """Writes the pack, which appears whole or not at all."""
    _refuse_credentials(study)
    with LocalStore(out.parent).writing(out.name) as file, zipfile.ZipFile(file, "w") as archive:
        return _Packer(workspace, study, contents, variances, ArchiveWriter(archive)).pack()

"""From a command's words to its plans, with what the workspace's studies add: their copies, hashes and trust."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from langdit.api.inputs import find_moved_inputs
from langdit.config.content_hashes import ContentHasher
from langdit.config.layers import parse_overrides
from langdit.config.source_files import BaseStudy, SourceFiles, StudyOptions
from langdit.console import say
from langdit.errors import InputError
from langdit.files import user_path
from langdit.sweep.plan import SweepPlan
from langdit.sweep.planner import Overrides, plan_sweeps
from langdit.workspace.studies.record import Request, Study
from langdit.workspace.studies.relocation import Relocation
from langdit.workspace.workspace import Workspace


def _with_absolute_paths(overrides: Overrides) -> Overrides:
    """A study's own paths start from the folder of its first command. Those that are given now start from here."""
    given = parse_overrides(overrides.assignments)
    values = {key: ContentHasher().locate_value(key, setting.value, Path()) for key, setting in given.items()}
    located = [
        f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value in values.items()
        if value != given[key].value
    ]
    scale = str(user_path(overrides.scale)) if overrides.scale and Path(overrides.scale).is_file() else overrides.scale
    return replace(overrides, scale=scale, assignments=(*overrides.assignments, *located))


def request_of(study: Study | None, references: Sequence[str], overrides: Overrides) -> Request:
    """What a command asks for. Options that are given with a study's name go on top of its own."""
    if study is None:
        return Request(references=tuple(references), overrides=overrides, sources=SourceFiles())
    if study.request is None:
        raise InputError(f"{study.name} holds no copy of its files. Give its command in place of it: {study.command}")
    if study.request.sources.folder != Path.cwd():
        overrides = _with_absolute_paths(overrides)
    return study.request.model_copy(update={"overrides": study.request.overrides.merged_with(overrides)}, deep=True)


def with_trust(workspace: Workspace, study: Study) -> Study:
    """Records that the plugins of a study from a pack may run."""
    if study.request is None or study.request.sources.is_trusted:
        return study
    with workspace.writable(say), workspace.lock("studies"):
        study = (workspace.studies.with_id(study.id) or study).model_copy(deep=True)
        assert study.request is not None
        study.request.sources.is_trusted = True
        workspace.studies.write(study)
    return study


def _base_study(workspace: Workspace, trusted: bool, name: str) -> BaseStudy | None:
    """What `ladder: STUDY` takes. Its files get placeholders for paths, since the user's own may have been edited."""
    stored = workspace.studies.named(name) if workspace.exists else None
    if stored is None:
        return None
    study = Relocation(with_trust(workspace, stored) if trusted else stored).study()
    request = request_of(study, (), Overrides())
    sources = request.sources
    sources.fetch_from(workspace.store.download)
    given = request.overrides
    options = StudyOptions(
        scale=given.scale, seeds=given.seeds, assignments=tuple(given.assignments), folder=sources.folder
    )
    path = sources.paths[sources.key("sweep", request.references[0], Path())]
    return BaseStudy(path, sources, options, study.plans[0].file_hashes)


def plans_of(
    workspace: Workspace,
    request: Request,
    remembering: Sequence[Study],
    inputs: Sequence[str] = (),
    trusted: bool = False,
) -> list[SweepPlan]:
    """Plans a request, without its `--only`.

    Args:
        workspace: Where `ladder` may name a study, and copies of input files are kept.
        request: What is asked. Its `sources` gain all that is read.
        remembering: The studies whose content hashes stand in for local files that are gone.
        inputs: The paths of `--input`.
        trusted: Whether the plugins of a study that `ladder` names may run, if it came from a pack.
    """
    by_last_run = partial(sorted, key=lambda study: study.last_run)
    studies = by_last_run(workspace.studies.all() if workspace.exists else [])
    sources = request.sources
    sources.find_studies_with(lambda name: _base_study(workspace, trusted, name))
    for earlier in filter(None, (study.request for study in studies)):
        sources.remember_files_of(earlier.sources)
    hashes = {
        key: value
        for study in by_last_run(remembering)
        for plan in study.plans
        for key, value in plan.file_hashes.items()
    }
    plan = partial(plan_sweeps, request.references, replace(request.overrides, only=None), hashes, sources)
    # Where an input was found last time is only a hint, since that file may have changed.
    hints = sources.moved
    sources.moved = {}
    plans = plan()
    sources.moved = find_moved_inputs(plans, hints, inputs, studies)
    for entry, value in plans[0].file_hashes.items():
        if any(old in entry for old in sources.moved):
            sources.file_hashes[entry] = value
    return plan() if sources.moved else plans

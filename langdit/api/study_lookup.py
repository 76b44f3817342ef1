"""Finding the study that a command's words mean: a study's name, or sweep files with options."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from langdit.api.study_requests import plans_of, request_of
from langdit.config.source_files import SourceFiles
from langdit.config.sweep_file import check_name, find_sweep
from langdit.console import say
from langdit.errors import InputError, suggest
from langdit.files import shipped, user_path
from langdit.sweep.plan import SweepPlan
from langdit.sweep.planner import Overrides, select_variants, until_with
from langdit.sweep.run import Run
from langdit.text import listed
from langdit.workspace.packs.archive import is_pack
from langdit.workspace.packs.reading import open_pack
from langdit.workspace.run_folders.status import run_status
from langdit.workspace.studies.equivalence import (
    changes_between,
    earlier_names,
    edited_probes,
    experiment_id,
    has_same_results,
    with_rounds_of,
)
from langdit.workspace.studies.record import Request, Study
from langdit.workspace.workspace import Workspace

_MOST_CHANGES = 4


class NoStudyError(InputError):
    """No study has the plan that a sweep file and its options give."""


class Found(NamedTuple):
    """One sweep of a study, as a command is to show it."""

    study: Study
    plan: SweepPlan


def check_study_name(name: str) -> None:
    """Refuses a name that a later command would not take for a study's."""
    check_name(name, "study", "--name")
    if name.startswith("-"):
        raise InputError(f"--name {name}: a command would take that for an option. Choose another name.")
    if Path(name).is_file() or (shipped("sweeps") / f"{name}.yaml").is_file():
        raise InputError(f"--name {name}: that is a sweep's own name, which means its file. Choose another name.")


def require_study(workspace: Workspace, name: str) -> Study:
    """The study of this name, which must exist."""
    study = workspace.studies.named(name)
    if study is None:
        names = [each.name for each in workspace.studies.all()]
        raise InputError(f"there is no study '{name}' in {workspace.location}. {suggest(name, names)}")
    return study


def named_study(workspace: Workspace, references: Sequence[str]) -> Study | None:
    """The study that a command names, if it names one. A file of the same name has to be written as `./NAME`."""
    for reference in references:
        if workspace.exists and (study := workspace.studies.named(reference)):
            if len(references) > 1:
                raise InputError(f"{reference} is a study, so give it alone.")
            return study
        if is_pack(reference):
            raise InputError(
                f"{reference} is a pack. `show`, `report` and `export` read one at a time. For anything else, "
                "`langdit unpack` it first."
            )
    return None


def _as_asked(stored: SweepPlan, asked: SweepPlan, has_within: bool) -> SweepPlan:
    """A study's runs, evaluations, probes and rounds, under the names and report settings of its file now."""
    names = earlier_names(stored, asked)
    edited = edited_probes(stored, asked)
    for name in edited:
        say(f"Warning: The probe {name} has changed, so its curves are left out until `sweep run`.", "yellow")

    def as_stored(run: Run) -> Run:
        earlier = stored.variants[names[run.variant]]
        probes = tuple(probe for probe in earlier.shown_probes if probe.name not in edited)
        return run.model_copy(update={"evaluations": earlier.evaluations, "probes": probes, "earlier_probes": ()})

    until = asked.until or stored.until
    if stored.until and not has_within:
        until = until_with(until, stored.until.within)
    return replace(
        with_rounds_of(stored, asked),
        planned=tuple(map(as_stored, asked.planned)),
        until=until,
        generations=stored.generations,
        seeds_left_out=stored.seeds_left_out,
    )


def _sweeps_called(studies: Sequence[Study], name: str) -> list[Found]:
    return [Found(study, plan) for study in studies for plan in study.plans if plan.name == name]


def _no_study(asked: SweepPlan, studies: Sequence[Study]) -> NoStudyError:
    namesakes = _sweeps_called(studies, asked.name)
    if not namesakes:
        return NoStudyError(f"nothing of {asked.name} has been run here. `langdit list` shows the studies.")

    def distance(found: Found) -> tuple[bool, int, float]:
        return found.plan.scale != asked.scale, len(changes_between(found.plan, asked)), -found.study.last_run

    study, plan = min(namesakes, key=distance)
    return NoStudyError(
        f"nothing of {asked.name} has been run as it stands now. Against the nearest study, {study.name}, "
        f"{listed(changes_between(plan, asked), _MOST_CHANGES)}. To read that study, give its name: "
        f"{shlex.quote(study.name)}. `langdit sweep run` does what is missing, and reuses the rest."
    )


def _study_of(asked: SweepPlan, together: Sequence[SweepPlan], studies: Sequence[Study], has_within: bool) -> Found:
    """The study that has the asked plan.

    Of several, it takes one that ran all of the asked variants, then the fullest, then the one that `sweep run` would
    continue. The fullest comes before an exact match so that `--only` changes no finding.
    """
    candidates = [found for found in _sweeps_called(studies, asked.name) if has_same_results(found.plan, asked)]
    if not candidates:
        raise _no_study(asked, studies)

    def preference(found: Found) -> tuple[int, ...]:
        names = earlier_names(found.plan, asked)
        evaluation_ids = [{run.evaluations[0].id for run in plan.variants.values()} for plan in (found.plan, asked)]
        return (
            evaluation_ids[0] == evaluation_ids[1],
            all(found.plan.selects(names[name]) for name in asked.variants if asked.selects(name)),
            len({run.variant for run in found.plan.whole.runs if run.generation is not None}),
            found.plan.only is None,
            {plan.name for plan in found.study.plans} == {plan.name for plan in together},
            experiment_id(found.plan) == experiment_id(asked),
            found.plan.until == asked.until,
        )

    study, stored = max(candidates, key=preference)
    plan = _as_asked(stored, asked, has_within)
    if any(other.rounds != stored.rounds or other.generations != stored.generations for _, other in candidates):
        say(f"Several studies have this plan. Reading {study.name}: {study.command}")
    return Found(study, plan)


def _under_its_own_options(workspace: Workspace, file: Path, found: Found) -> Found | None:
    """The study, if the file as it is now gives its plan under the options that it was run with."""
    request = found.study.request
    if request is None:
        return None
    scales = {key: path for key, path in request.sources.paths.items() if key.startswith("scale ") and path.is_file()}
    sources = SourceFiles(folder=request.sources.folder, paths=scales)
    try:
        as_it_is_now = Request(references=(str(file),), overrides=request.overrides, sources=sources)
        (asked,) = plans_of(workspace, as_it_is_now, [found.study])
        return _study_of(asked, [asked], [found.study], has_within=False)
    except InputError:
        return None


def _only_one(candidates: Sequence[Found], reference: str) -> Found:
    if len(candidates) > 1:
        lines = "".join(f"\n  {study.name}: {study.command}" for study, _ in candidates)
        raise NoStudyError(f"{reference} has no study without options, and several with them. Name one:{lines}")
    say(f"Reading the study {candidates[0].study.name}: {candidates[0].study.command}")
    return candidates[0]


def _without_options(workspace: Workspace, reference: str, studies: Sequence[Study]) -> Found:
    """The study of a sweep without options, or else its only study with some."""
    try:
        file = user_path(find_sweep(reference, Path()))
    except InputError:
        candidates = _sweeps_called(studies, Path(reference).stem)
        if not candidates:
            raise
        found = _only_one(candidates, reference)
        request = found.study.request
        edited = request.sources.edited() if request else []
        for path in edited:
            say(f"Warning: {path} has changed since. These are the figures of the study's own copy.", "yellow")
        return found
    (asked,) = plans_of(workspace, request_of(None, [reference], Overrides()), studies)
    try:
        return _study_of(asked, [asked], studies, has_within=False)
    except NoStudyError:
        namesakes = _sweeps_called(studies, asked.name)
        if any(study.request and not study.request.overrides.changes_runs for study, _ in namesakes):
            raise  # It has been run without options, so the file has changed since.
        replanned = (_under_its_own_options(workspace, file, found) for found in namesakes)
        candidates = [found for found in replanned if found]
        if not candidates:
            raise
        return _only_one(candidates, reference)


def _selecting(sweeps: Sequence[Found], only: str | None) -> list[Found]:
    studies = {plan.name: study for study, plan in sweeps}
    return [Found(studies[plan.name], plan) for plan in select_variants([plan for _, plan in sweeps], only)]


def _limited_to(plan: SweepPlan, run_ids: Collection[str]) -> SweepPlan:
    """The plan without the runs that its study does not need, since another study may remove or retrain those."""
    generations = {run.run_id: run.generation if run.run_id in run_ids else None for run in plan.whole.runs}
    return replace(plan, generations=generations)


def as_recorded(study: Study) -> list[SweepPlan]:
    """A study's plans, as reading it by its name takes them."""
    needed = {run.run_id for run in study.needed_runs}
    return [_limited_to(plan, needed) for plan in study.plans]


def _recorded_sweeps(study: Study, overrides: Overrides) -> list[Found]:
    plans = [replace(plan, until=until_with(plan.until, overrides.within)) for plan in as_recorded(study)]
    return _selecting([Found(study, plan) for plan in plans], overrides.only)


def open_sweeps(location: str, references: Sequence[str], overrides: Overrides) -> tuple[Workspace, list[Found]]:
    """The sweeps that a reading command means, and where they are: in a pack, or in the workspace at `location`."""
    if len(references) == 1 and is_pack(references[0]):
        if overrides.changes_runs:
            raise InputError("a pack is read as it is, so it takes no --scale, --seeds or --set. Unpack it for those.")
        pack = open_pack(references[0])
        return pack.workspace, _recorded_sweeps(pack.study, overrides)
    workspace = Workspace(location)
    try:
        return workspace, find_sweeps(workspace, references, overrides)
    except NoStudyError:
        workspace.require()
        raise


def find_sweeps(workspace: Workspace, references: Sequence[str], overrides: Overrides) -> list[Found]:
    """The stored sweeps that a reading command means. A study's name alone opens none of its files or plugins."""
    study = named_study(workspace, references)
    if study and not overrides.changes_runs:
        return _recorded_sweeps(study, overrides)
    studies = workspace.studies.all() if workspace.exists else []
    if study is None and len(references) == 1 and overrides == Overrides():
        return [_without_options(workspace, references[0], studies)]
    request = request_of(study, references, overrides)
    asked = select_variants(plans_of(workspace, request, [study] if study else studies), request.overrides.only)
    if study and all(any(has_same_results(stored, plan) for stored in study.plans) for plan in asked):
        studies = [study]
    return [_study_of(plan, asked, studies, request.overrides.within is not None) for plan in asked]


def with_finished_rounds(workspace: Workspace, plan: SweepPlan) -> SweepPlan:
    """The plan without a last round of samples that is still under way, in which a contrast's sides would differ."""
    if not plan.rounds or not plan.rounds[-1].samples:
        return plan
    before = replace(plan, rounds=plan.rounds[:-1])

    def done(version: SweepPlan) -> int:
        return sum(run_status(run, workspace.find_run(run)).status == "done" for run in version.whole.runs)

    return before if done(before) > done(plan) else plan

"""From the words of a command to its sweeps: files, shipped sweeps, or the name of a study."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from langdit.config.content_hashes import LOCATED_SETTINGS, ContentHasher
from langdit.config.resolve import parse_overrides
from langdit.config.source_files import SourceFiles
from langdit.console import say
from langdit.errors import InputError
from langdit.evaluation.upgrade import as_begun, as_stored
from langdit.files import user_path
from langdit.sweep.plan import L, SweepPlan
from langdit.sweep.planner import Overrides, plan_sweeps, rule_with, selected
from langdit.sweep.variants.variant import Sweep
from langdit.workspace.earlier_studies import LACKS_COMPARISONS, lacks_comparisons
from langdit.workspace.rounds import as_far_as_done, with_rounds
from langdit.workspace.runs.status import run_status
from langdit.workspace.studies import Request, StudyRecord, studies_of
from langdit.workspace.workspace import Workspace

Reading = Literal["results", "progress"]
_AS_STORED = "this reads an earlier version's evaluations. `langdit sweep run` updates them, and retrains nothing."


def named_study(workspace: Workspace, references: Sequence[str]) -> StudyRecord | None:
    """A file outranks a study of the same name."""
    names = [each for each in references if not Path(each).is_file()]
    found = next((study for study in studies_of(workspace) if study.name in names), None) if names else None
    if found and len(references) > 1:
        raise InputError(f"{found.name} is a study, so give it alone.")
    return found


def _anchored(choices: Overrides) -> Overrides:
    """A study's own paths start from the folder of its first command. Those that are given now start from here."""
    given = parse_overrides(choices.overrides)
    located = [
        f"{key}={ContentHasher().locate(key, given[key].value, Path())}"
        for key in LOCATED_SETTINGS
        if key in given and isinstance(given[key].value, str)
    ]
    scale = str(user_path(choices.scale)) if choices.scale and Path(choices.scale).is_file() else choices.scale
    return replace(choices, scale=scale, overrides=(*choices.overrides, *located))


def request_of(study: StudyRecord | None, references: Sequence[str], choices: Overrides) -> Request:
    """Options that are given with a study's name go on top of its own."""
    if study is None:
        return Request(references=tuple(references), choices=choices, sources=SourceFiles())
    if study.request is None:
        raise InputError(
            f"an earlier version recorded {study.name} without its files. Give its command in place of its name: "
            f"{study.command}"
        )
    later = choices if study.request.sources.folder == Path.cwd() else _anchored(choices)
    return study.request.model_copy(update={"choices": study.request.choices.under(later)}, deep=True)


def sweeps_for_reading(workspace: Workspace, request: Request, reading: Reading) -> list[Sweep]:
    """They can do without a local corpus that has gone, and show what an earlier version left."""
    sweeps = []
    for asked in plan_sweeps(request.references, request.choices, workspace.remembered_contents(), request.sources):
        sweeps.append((as_stored if reading == "results" else as_begun)(workspace, asked))
        if sweeps[-1] is not asked:
            say(f"{asked.name}: {_AS_STORED}", "yellow")
    return _for(reading, workspace, [with_rounds(workspace, sweep) for sweep in sweeps])


def _for(reading: Reading, workspace: Workspace, sweeps: Sequence[L]) -> list[L]:
    return [as_far_as_done(workspace, sweep) if reading == "results" else sweep for sweep in sweeps]


def _as_recorded(workspace: Workspace, study: StudyRecord, choices: Overrides, reading: Reading) -> Sequence[SweepPlan]:
    layouts = selected(study.layouts, choices.only)
    if choices.within:
        layouts = [replace(each, until=rule_with(each.until, choices.within)) for each in layouts]
    if reading == "results" and study.request is None and any(map(lacks_comparisons, layouts)):
        say(f"Warning: {LACKS_COMPARISONS}", "yellow")
    return _for(reading, workspace, layouts)


def _has_results(workspace: Workspace, sweep: SweepPlan) -> bool:
    """Of its own: a run that it merely shares with another sweep does not count."""
    recorded = {run.address for run in workspace.recorded_runs()}
    own = (run for run in sweep.runs if run.address in recorded)
    return any(run_status(run, workspace.find_run(run)).eval_keys & run.required_evals.keys() for run in own)


def _only_study_of(workspace: Workspace, name: str) -> StudyRecord | None:
    found = [study for study in studies_of(workspace) if any(each.name == name for each in study.layouts)]
    if len(found) > 1:
        lines = "".join(f"\n  {study.name}: {study.command}" for study in found)
        raise InputError(f"{name} has no results without options, and several studies with them. Name one:{lines}")
    if not found:
        return None
    say(f"Reading the study {found[0].name}: {found[0].command}")
    return found[0].model_copy(update={"layouts": tuple(each for each in found[0].layouts if each.name == name)})


def _bare(workspace: Workspace, reference: str, reading: Reading) -> Sequence[SweepPlan]:
    """The sweep without options if that has results, or else its only study."""
    try:
        (sweep,) = sweeps_for_reading(workspace, request_of(None, [reference], Overrides()), reading)
    except InputError:
        study = None if Path(reference).is_file() else _only_study_of(workspace, Path(reference).stem)
        if study is None:
            raise
        return _as_recorded(workspace, study, Overrides(), reading)
    if _has_results(workspace, sweep) or any(each.is_of([sweep]) for each in studies_of(workspace)):
        return [sweep]
    study = _only_study_of(workspace, sweep.name)
    return _as_recorded(workspace, study, Overrides(), reading) if study else [sweep]


def open_for_reading(
    workspace: Workspace, references: Sequence[str], choices: Overrides, reading: Reading
) -> Sequence[SweepPlan]:
    """A study is read as it was recorded, so none of its files or plugins is opened."""
    study = named_study(workspace, references)
    if study and not choices.change_the_runs:
        return _as_recorded(workspace, study, choices, reading)
    if study is None and workspace.exists and len(references) == 1 and choices == Overrides():
        return _bare(workspace, references[0], reading)
    return sweeps_for_reading(workspace, request_of(study, references, choices), reading)

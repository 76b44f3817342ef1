"""Studies: each `sweep run`, under a name, with all that it takes to read it and to run it again."""

import shlex
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from langdit.config.source_files import DICTIONARY, SourceFiles
from langdit.errors import InputError, suggest
from langdit.sweep.plan import StoredLayout, SweepPlan
from langdit.sweep.planner import Overrides
from langdit.sweep.variants.variant import Sweep
from langdit.values import Settings, fingerprint
from langdit.workspace.earlier_studies import rebuilt_layout
from langdit.workspace.rounds import rule_of
from langdit.workspace.workspace import Workspace, slug


class Request(Settings):
    """What a command asked for."""

    references: tuple[str, ...]
    choices: Overrides
    sources: SourceFiles

    @property
    def command(self) -> str:
        flags = {f"--{name}": getattr(self.choices, name) for name in ("scale", "seeds", "only", "within")}
        given = [
            *((flag, value) for flag, value in flags.items() if value),
            *(("--set", each) for each in self.choices.overrides),
        ]
        return shlex.join(["langdit", "sweep", "run", *self.references, *(word for pair in given for word in pair)])


class StudyRecord(Settings):
    id: str
    name: str
    time: float
    command: str
    layouts: tuple[StoredLayout, ...]
    request: Request | None = None
    """None for a study from before requests were stored."""
    is_named: bool = False
    """Whether its user chose the name."""

    @property
    def path(self) -> str:
        return f"studies/{self.id}.json"

    def is_of(self, sweeps: Sequence[SweepPlan]) -> bool:
        return experiment_of(self.layouts) == experiment_of(sweeps)

    def has_any(self, run_ids: Collection[str]) -> bool:
        return any(run.run_id in run_ids for layout in self.layouts for run in layout.runs)

    def with_sweeps(self, workspace: Workspace, sweeps: Sequence[Sweep]) -> "StudyRecord":
        return self.model_copy(update={"layouts": _as_stored(workspace, sweeps)})


def _as_stored(workspace: Workspace, sweeps: Sequence[Sweep]) -> tuple[StoredLayout, ...]:
    """With their rounds and rule as they are now, so that another study's later rounds never change this one."""
    return tuple(replace(sweep, until=sweep.until or rule_of(workspace, sweep)) for sweep in sweeps)


def _asked_of(layouts: Sequence[SweepPlan]) -> set[str]:
    """For each run, all that decides what a table shows of it."""
    return {
        fingerprint(
            {
                "run": [run.address, run.last_step],
                "evaluations": [run.evaluations[0].id, sorted(run.required_evals)],
                "report": {key: value for key, value in run.settings.items() if key.startswith("report.")},
            }
        )
        for layout in layouts
        for run in layout.planned
        if layout.selects(run.variant)
    }


def experiment_of(layouts: Sequence[SweepPlan]) -> str:
    """Equal for two commands that differ only in their resources, or in how they were written."""
    return fingerprint({"runs": sorted(_asked_of(layouts))})


def _made_name(layouts: Sequence[SweepPlan], study_id: str) -> str:
    """Never a sweep's own name, which means its file."""
    return f"{slug(layouts[0].name)[:30]}-{study_id[:5]}"


def _rebuilt_studies(workspace: Workspace, stored_ids: Collection[str]) -> list[StudyRecord]:
    """Each command that an earlier version recorded, and each study whose own record is lost."""
    records, found = workspace.sweep_record_files(), dict[str, StudyRecord]()
    for path, record in records.items():
        if (study_id := record.study_id or earlier_id(path)) not in stored_ids:
            layout = rebuilt_layout(record, list(records.values()))
            others = [each for each in found[study_id].layouts if each.name != layout.name] if study_id in found else []
            layouts = (*others, layout)
            only = ",".join(name for name in layout.described if layout.selects(name)) if layout.only else None
            choices = Overrides(layout.scale, ",".join(map(str, layout.seeds)), only)
            request = Request(references=tuple(each.name for each in layouts), choices=choices, sources=SourceFiles())
            command, name = f"{request.command}  # Any --set was not recorded.", _made_name(layouts, study_id)
            found[study_id] = StudyRecord(id=study_id, name=name, time=record.time, command=command, layouts=layouts)
    return list(found.values())


def earlier_id(record_path: str) -> str:
    return fingerprint({"record": record_path})


def _stored_studies(workspace: Workspace) -> list[StudyRecord]:
    lost = "That study is listed without its files or a name of yours, until its `langdit sweep run` is given again."
    return list(workspace.store.records("studies", r"[0-9a-f]{16}\.json", StudyRecord.model_validate, lost).values())


def studies_of(workspace: Workspace) -> list[StudyRecord]:
    """Oldest first."""
    if not workspace.exists:
        return []
    stored = _stored_studies(workspace)
    return sorted([*_rebuilt_studies(workspace, {each.id for each in stored}), *stored], key=lambda study: study.time)


def store_earlier_studies(workspace: Workspace, going: Collection[str]) -> None:
    """They are rebuilt from each other's records, so they are stored before any of the paths `going` is removed."""
    if removed := {earlier_id(path) for path in going if path.startswith("sweeps/")}:
        earlier = [each for each in studies_of(workspace) if each.request is None]
        record_studies(workspace, [each for each in earlier if each.id not in removed])


def find_study(workspace: Workspace, name: str) -> StudyRecord:
    studies = {study.name: study for study in studies_of(workspace)}
    if name not in studies:
        raise InputError(f"there is no study '{name}' in {workspace.location}. {suggest(name, studies)}")
    return studies[name]


def _same_options(study: StudyRecord, request: Request, sweeps: Sequence[Sweep]) -> bool:
    def options(each: Request) -> Overrides:
        return replace(each.choices, overrides=tuple(each.choices.overrides), within=None)

    same_sweeps = [each.name for each in study.layouts] == [each.name for each in sweeps]
    return same_sweeps and study.request is not None and options(study.request) == options(request)


def _continues(study: StudyRecord, request: Request, sweeps: Sequence[Sweep]) -> bool:
    """The same experiment, or the same command on a file that has only gained runs. A named study grows by name."""
    gained = _same_options(study, request, sweeps) and _asked_of(study.layouts) <= _asked_of(sweeps)
    return (gained and not study.is_named) or study.is_of(sweeps)


def _command(request: Request, name: str, is_named: bool) -> str:
    if DICTIONARY in request.references:
        return f"langdit sweep run {shlex.quote(name)}  # From a dictionary in Python."
    return f"{request.command} --name {shlex.quote(name)}" if is_named else request.command


def _displaced(holder: StudyRecord, request: Request, sweeps: Sequence[Sweep]) -> StudyRecord:
    """The same command on edited files keeps the name. What they gave before stays, under a name of its own."""
    if holder.request is None or not _same_options(holder, request, sweeps):
        raise InputError(
            f"--name {holder.name}: that is the study of `{holder.command}`. Choose another name, or free this one "
            f"with `langdit rm {shlex.quote(holder.name)}`."
        )
    name = _made_name(holder.layouts, holder.id)
    return holder.model_copy(update={"name": name, "is_named": False, "command": _command(holder.request, name, False)})


def plan_study(
    workspace: Workspace, request: Request, sweeps: Sequence[Sweep], name: str | None, resumed: StudyRecord | None
) -> list[StudyRecord]:
    """The records to write: any study that gives up its name, and last this command's own."""
    studies = studies_of(workspace)
    holder = next((study for study in studies if study.name == name), None) if name else resumed
    if holder and holder.request and _asked_of(holder.layouts) <= _asked_of(sweeps) and name:
        own: StudyRecord | None = holder
    else:
        # A name that a user chose is never taken from its study by a second one.
        free = [study for study in filter(None, (holder, *studies)) if study.request and not (name and study.is_named)]
        own = next((study for study in free if _continues(study, request, sweeps)), None)
    displaced = [_displaced(holder, request, sweeps)] if name and holder and own is not holder else []
    study_id = own.id if own else _new_id(sweeps, name, studies)
    is_named = bool(name or (own and own.is_named))
    name = name or (own.name if own else _made_name(sweeps, study_id))
    record = StudyRecord(
        id=study_id,
        name=name,
        is_named=is_named,
        time=own.time if own else time.time(),
        command=_command(request, name, is_named),
        layouts=_as_stored(workspace, sweeps),
        request=request,
    )
    return [*displaced, record]


def _new_id(sweeps: Sequence[Sweep], name: str | None, studies: Sequence[StudyRecord]) -> str:
    """From the experiment, so that one command that is given twice at once is one study."""
    study_id = fingerprint({"of": experiment_of(sweeps), "name": name})
    # A study that was rebuilt for want of its record gets it back.
    while any(each.id[:5] == study_id[:5] and (each.request or each.id != study_id) for each in studies):
        study_id = fingerprint({"after": study_id})
    return study_id


def record_studies(workspace: Workspace, records: Sequence[StudyRecord]) -> None:
    for record in records:
        workspace.store.write_json(record.path, record.model_dump(mode="json"))

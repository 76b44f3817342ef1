"""`langdit.run`, and the part of it that `langdit sweep run` shares."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from langdit.api.study_lookup import named_study, request_of
from langdit.api.sweep_runner import SweepRunner
from langdit.config.source_files import DICTIONARY
from langdit.config.sweep_file import check_name
from langdit.console import say
from langdit.errors import InputError
from langdit.evaluation.upgrade import as_possible
from langdit.files import shipped
from langdit.orchestration.session import Placement
from langdit.sweep.planner import Overrides, parse_variant_names, plan_sweeps
from langdit.sweep.variants.variant import Sweep
from langdit.workspace.rounds import with_rounds
from langdit.workspace.stores.locations import DEFAULT_WORKSPACE, WORKSPACE_VARIABLE
from langdit.workspace.studies import Request, StudyRecord, plan_study
from langdit.workspace.workspace import Workspace

if TYPE_CHECKING:
    from langdit.api.result import Result


def _cluster_of_this_job(workspace: str) -> str | None:
    """The cluster's address if `ray job submit` started this command. RAY_ADDRESS alone never redirects a sweep."""
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ:
        return None
    if "/runtime_resources/" in workspace:
        raise InputError(
            "the workspace is inside the job's working folder, which Ray deletes. "
            "Give --workspace an s3:// address or a shared mount."
        )
    return os.environ.get("RAY_ADDRESS", "auto")


def _retrained_runs(sweeps: Sequence[Sweep], written: Sequence[str]) -> set[str]:
    runs = [run for sweep in sweeps for run in sweep.runs]
    names = {name for each in written for name in parse_variant_names(each, runs, "--retrain")}
    return {run.run_id for run in runs if run.variant in names}


def _runnable(workspace: Workspace, sweep: Sweep, retrained: set[str]) -> Sweep:
    if (possible := as_possible(workspace, sweep, retrained)) is not sweep:
        say(f"{sweep.name}: some checkpoints are gone, so it is evaluated as the earlier version did it.", "yellow")
    return with_rounds(workspace, possible)


def _check_study_name(name: str) -> None:
    check_name(name, "study", "--name")
    if name.startswith("-"):
        raise InputError(f"--name {name}: a command would take that for an option. Choose another name.")
    if Path(name).is_file() or (shipped("sweeps") / f"{name}.yaml").is_file():
        raise InputError(f"--name {name}: that is a sweep's own name, which means its file. Choose another name.")


def _sweeps_of(workspace: Workspace, request: Request, study: StudyRecord | None) -> list[Sweep]:
    remembered = workspace.remembered_contents() if study else None
    sweeps = plan_sweeps(request.references, request.choices, remembered, request.sources)
    for path in request.sources.edited() if study else ():
        say(f"Warning: {path} has changed. The study goes on with its own copy; give the file to run that.", "yellow")
    return sweeps


def _refuse_other_runs(study: StudyRecord, sweeps: Sequence[Sweep]) -> None:
    recorded = {(each.name, run.variant, run.variant_key) for each in study.layouts for run in each.planned}
    if any((sweep.name, run.variant, run.variant_key) not in recorded for sweep in sweeps for run in sweep.planned):
        raise InputError(
            f"the study {study.name} would now be other runs, since its corpus or tokenizer has changed, or an "
            f"earlier version misread it. Restore it, or start a new study with: {study.command}"
        )


def campaign_for(
    references: Sequence[str],
    choices: Overrides,
    location: str,
    *,
    name: str | None,
    address: str | None,
    retrain: Sequence[str],
    debug: bool,
    document: Mapping[str, Any] | None = None,
) -> SweepRunner:
    """`document` is the sweep that the reference `DICTIONARY` stands for."""
    workspace = Workspace(location)
    if name is not None:
        _check_study_name(name)
    if debug and address:
        raise InputError("--debug runs in this process, so it takes no --address.")
    study = named_study(workspace, references)
    request = request_of(study, references, choices)
    if document is not None:
        request.sources.hold_sweep(document)
    asked = _sweeps_of(workspace, request, study)
    if study and not choices.change_the_runs:
        _refuse_other_runs(study, asked)
    sweeps = [_runnable(workspace, sweep, _retrained_runs(asked, retrain)) for sweep in asked]
    records = plan_study(workspace, request, sweeps, name, study)
    placement = Placement(None if debug else address or _cluster_of_this_job(workspace.location), debug)
    return SweepRunner(workspace, sweeps, records, placement, _retrained_runs(sweeps, retrain))


def _written(value: Any) -> str:
    """A value as it would stand after `--set key=`."""
    return str(value) if isinstance(value, str | Path) else json.dumps(value, default=_plain)


def _plain(value: Any) -> Any:
    """For paths, and for numpy's numbers and arrays."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _joined(value: Any, write: Callable[[Any], str] = str) -> str | None:
    if value is None:
        return None
    return ",".join(map(write, value)) if isinstance(value, Iterable) and not isinstance(value, str) else write(value)


def run(
    sweep: str | Path | Mapping[str, Any] | Sequence[str | Path],
    *,
    scale: str | Path | None = None,
    seeds: int | str | Iterable[int] | None = None,
    only: str | Iterable[str] | None = None,
    set: Mapping[str, Any] | Sequence[str] = (),
    within: str | float | None = None,
    workspace: str | Path | None = None,
    name: str | None = None,
    address: str | None = None,
    retrain: str | Sequence[str] = (),
    debug: bool = False,
) -> "Result":
    """Does what `langdit sweep run` does, with the same options, and gives the findings and tables.

    `sweep` is a shipped sweep, a study's name, a path, a list of sweeps, or a dictionary with a sweep file's keys.
    Bad input raises `InputError` before anything trains. A run that fails is listed in the result's `failures`.
    """
    document = json.loads(json.dumps(dict(sweep), default=_plain)) if isinstance(sweep, Mapping) else None
    references = [DICTIONARY] if document is not None else [sweep] if isinstance(sweep, str | Path) else sweep
    if isinstance(set, Mapping):
        overrides = [f"{key}={_written(value)}" for key, value in set.items()]
    else:
        overrides = [set] if isinstance(set, str) else list(set)
    return campaign_for(
        [str(each) for each in references],
        Overrides(_joined(scale), _joined(seeds), _joined(only), tuple(overrides), _joined(within)),
        str(workspace or os.environ.get(WORKSPACE_VARIABLE) or DEFAULT_WORKSPACE),
        name=name,
        address=address,
        retrain=[retrain] if isinstance(retrain, str) else retrain,
        debug=debug,
        document=document,
    ).run()

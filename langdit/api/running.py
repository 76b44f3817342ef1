"""`langdit.run`, and the part of it that `langdit sweep run` shares."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from langdit.api.budget import Budget
from langdit.api.inputs import refuse_other_inputs
from langdit.api.study_lookup import check_study_name, named_study
from langdit.api.study_requests import plans_of, request_of, with_trust
from langdit.api.sweep_runner import SweepRunner
from langdit.config.source_files import DICTIONARY
from langdit.console import say
from langdit.errors import InputError
from langdit.orchestration.session import Placement
from langdit.sweep.plan import SweepPlan
from langdit.sweep.planner import Overrides, parse_variant_names, select_variants
from langdit.text import listed
from langdit.workspace.stores.locations import DEFAULT_WORKSPACE, WORKSPACE_VARIABLE
from langdit.workspace.studies.equivalence import changes_between, has_same_results
from langdit.workspace.studies.record import Study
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


def _refuse_other_results(study: Study, plans: Sequence[SweepPlan]) -> None:
    """Refuses to continue a study whose corpus or scorer has changed. It holds only their checksums."""
    asked = {plan.name: plan for plan in plans}
    for stored in study.plans:
        if not has_same_results(stored, asked[stored.name]):
            changes = listed(changes_between(stored, asked[stored.name]))
            raise InputError(
                f"the study {study.name} cannot go on as it was recorded: {changes}. Restore what it had, or start a "
                f"new study with: {study.command}"
            )


def runner_for(
    references: Sequence[str],
    overrides: Overrides,
    location: str,
    *,
    name: str | None,
    address: str | None,
    retrain: Sequence[str],
    debug: bool,
    budget: str | None,
    inputs: Sequence[str],
    trust_stored_plugins: bool,
    document: Mapping[str, Any] | None = None,
) -> SweepRunner:
    """Plans a `sweep run`, and refuses bad input. `document` is the sweep that `DICTIONARY` stands for."""
    workspace = Workspace(location)
    if name is not None:
        check_study_name(name)
    if debug and address:
        raise InputError("--debug runs in this process, so it takes no --address.")
    placement = Placement(None if debug else address or _cluster_of_this_job(workspace.location), debug)
    allowed = None if budget is None else Budget(budget, workspace, placement)
    resumed = named_study(workspace, references)
    if resumed and trust_stored_plugins:
        resumed = with_trust(workspace, resumed)
    request = request_of(resumed, references, overrides)
    if document is not None:
        request.sources.hold_sweep(document)
    plans = plans_of(workspace, request, [resumed] if resumed else [], inputs, trust_stored_plugins)
    if resumed:
        for path in request.sources.edited():
            say(f"Warning: {path} has changed. The study goes on with its copy; give the file to run that.", "yellow")
        if not overrides.changes_runs:
            _refuse_other_results(resumed, plans)
        elif name is None:
            refuse_other_inputs(resumed, plans)
    runs = [run for plan in select_variants(plans, request.overrides.only) for run in plan.selected.values()]
    retrained = {variant for written in retrain for variant in parse_variant_names(written, runs, "--retrain")}
    return SweepRunner(workspace, request, plans, name, resumed, placement, retrained, allowed)


def _written(value: Any) -> str:
    """A value as it would stand after `--set key=`."""
    return str(value) if isinstance(value, str | Path) else json.dumps(value, default=_plain)


def _plain(value: Any) -> Any:
    """A path, or one of numpy's numbers or arrays, as JSON can hold it."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _joined(value: Any) -> str | None:
    """An option as it would stand on the command line, with commas between the items of a list."""
    if value is None:
        return None
    return ",".join(map(str, value)) if isinstance(value, Iterable) and not isinstance(value, str) else str(value)


def run(
    sweep: str | Path | Mapping[str, Any] | Sequence[str | Path],
    *,
    scale: str | Path | None = None,
    seeds: int | str | Iterable[int] | None = None,
    only: str | Iterable[str] | None = None,
    set: Mapping[str, Any] | Sequence[str] = (),
    within: str | float | None = None,
    budget: str | None = None,
    workspace: str | Path | None = None,
    name: str | None = None,
    address: str | None = None,
    retrain: str | Sequence[str] = (),
    debug: bool = False,
    inputs: str | Path | Sequence[str | Path] = (),
    trust_stored_plugins: bool = False,
) -> "Result":
    """Trains and evaluates whatever is missing of a sweep, as `langdit sweep run` does.

    Args:
        sweep: A shipped sweep's or a study's name, a path, a list of sweeps, or a dictionary with a sweep file's keys.
        scale: The name of a scale, or the path of a scale file.
        seeds: The seeds, in place of the file's.
        only: The variants to run, if not all.
        set: Settings for every variant, as a dictionary or as "key=value" strings.
        within: Adds seeds or samples until every headline interval is this narrow, such as "5%".
        budget: Starts no round that would end later than this from now, such as "2h".
        workspace: A folder or an s3:// address. By default $LANGDIT_WORKSPACE, or else "runs".
        name: The study's name. By default a short one is made.
        address: A Ray cluster to join. By default Ray starts embedded.
        retrain: Variants to train anew in this study, with those that continue from them.
        debug: Runs in this process without Ray, so that prints and breakpoints work.
        inputs: Where a study's local corpus, tokenizer or scorer is now. Any path with the same contents will do.
        trust_stored_plugins: Lets the plugins of a study that came from a pack run.

    Returns:
        The findings and tables. A run that fails raises nothing, and is listed in the result's `failures`.

    Raises:
        InputError: For bad input, before anything trains.

    Example:
        >>> result = langdit.run("ladder", only=["R1", "R7"], set={"train.lr": 1e-3}, name="slow-rate")
        >>> print(result.findings[0])
    """
    document = None
    if isinstance(sweep, Mapping):
        document = json.loads(json.dumps(dict(sweep), default=_plain))
        references = [DICTIONARY]
    elif isinstance(sweep, str | Path):
        references = [str(sweep)]
    else:
        references = [str(each) for each in sweep]
    if isinstance(set, Mapping):
        assignments = [f"{key}={_written(value)}" for key, value in set.items()]
    else:
        assignments = [set] if isinstance(set, str) else list(set)
    runner = runner_for(
        references,
        Overrides(_joined(scale), _joined(seeds), _joined(only), tuple(assignments), _joined(within)),
        str(workspace or os.environ.get(WORKSPACE_VARIABLE) or DEFAULT_WORKSPACE),
        name=name,
        address=address,
        retrain=[retrain] if isinstance(retrain, str) else retrain,
        debug=debug,
        budget=_joined(budget),
        inputs=[str(each) for each in ([inputs] if isinstance(inputs, str | Path) else inputs)],
        trust_stored_plugins=trust_stored_plugins,
        document=document,
    )
    return runner.run()

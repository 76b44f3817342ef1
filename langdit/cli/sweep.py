"""`langdit sweep …` and `langdit data prepare`."""

import json
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from langdit.cli.options import (
    Files,
    Inputs,
    Json,
    Only,
    Scale,
    Seeds,
    SetOption,
    TrustStoredPlugins,
    Within,
    WorkspaceOption,
)
from langdit.console import print_line, print_unbroken, say
from langdit.orchestration.signals import interrupt_on_stop_signals
from langdit.sweep.plan import SweepPlan
from langdit.sweep.planner import Overrides, select_variants
from langdit.sweep.warnings import planned_warnings
from langdit.workspace.stores.locations import DEFAULT_WORKSPACE

if TYPE_CHECKING:
    from langdit.workspace.workspace import Workspace

app = typer.Typer(no_args_is_help=True, help="Plan, run and watch sweeps.")
data_app = typer.Typer(no_args_is_help=True, help="Token files.")
INTERRUPTED = 130


def _without_retrain(words: Sequence[str]) -> list[str]:
    pairs = zip(["", *words], words, strict=False)
    return [word for before, word in pairs if before != "--retrain" and word.partition("=")[0] != "--retrain"]


@contextmanager
def _interruptible(retrain_is_spent: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Says how to continue after Ctrl-C. Once the study has its new runs, a second `--retrain` would discard them."""
    interrupt_on_stop_signals()
    try:
        yield
    except KeyboardInterrupt:
        words = _without_retrain(sys.argv[1:]) if retrain_is_spent() else sys.argv[1:]
        say(f"Interrupted. To continue, run the same command:\n  {shlex.join(['langdit', *words])}", "yellow")
        raise typer.Exit(INTERRUPTED) from None


def _plans_to_run(workspace: "Workspace", files: Sequence[str], overrides: Overrides) -> list[SweepPlan]:
    """The plans that `sweep run` would work on, with the rounds and generations of the study that it would continue."""
    from langdit.api.planning import with_settled_searches
    from langdit.api.study_lookup import named_study
    from langdit.api.study_requests import plans_of, request_of
    from langdit.api.study_update import plan_study

    resumed = named_study(workspace, files)
    request = request_of(resumed, files, overrides)
    plans = plans_of(workspace, request, [resumed] if resumed else workspace.studies.all())
    study = plan_study(workspace, request, plans, None, resumed).study
    rules = {plan.name: plan.until for plan in plans}
    selected = select_variants(study.plans, request.overrides.only)
    return [with_settled_searches(workspace, replace(plan, until=rules[plan.name])) for plan in selected]


@app.command()
def plan(
    files: Files,
    scale: Scale = None,
    seeds: Seeds = None,
    only: Only = None,
    overrides: SetOption = None,
    within: Within = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    weights: Annotated[
        bool, typer.Option("--weights", help="List each variant's weights, with their names and shapes.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show each variant's change, size, cost and status. It starts nothing."""
    from langdit.cli.plan_view import PlanView
    from langdit.cli.weights_view import print_weights, weight_entries
    from langdit.workspace.workspace import Workspace

    opened = Workspace(workspace)
    plans = _plans_to_run(opened, files, Overrides(scale, seeds, only, overrides or (), within))
    if as_json:
        document = PlanView(opened, plans).as_json()
        print(json.dumps(document | {"weights": weight_entries(plans)} if weights else document, indent=1))
    elif weights:
        print_weights(plans)
    else:
        PlanView(opened, plans).print()
    for warning in planned_warnings(plans):
        say(f"Warning: {warning}", "yellow")


@app.command()
def run(
    files: Files,
    scale: Scale = None,
    seeds: Seeds = None,
    only: Only = None,
    overrides: SetOption = None,
    within: Within = None,
    budget: Annotated[
        str | None, typer.Option(metavar="2h", help="Start no round that would end later than this from now.")
    ] = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    address: Annotated[
        str | None, typer.Option(help="A Ray cluster to join: auto or host:port. By default Ray starts embedded.")
    ] = None,
    retrain: Annotated[
        list[str] | None,
        typer.Option(metavar="VARIANT", help="Train these variants anew in this study, with those that continue them."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The study's name. By default a short one is made.")] = None,
    debug: Annotated[
        bool, typer.Option("--debug", help="Run in this process, without Ray, so that prints and pdb work.")
    ] = False,
    inputs: Inputs = None,
    trust_stored_plugins: TrustStoredPlugins = False,
) -> None:
    """Prepare, train, evaluate and record whatever is missing, then print the findings."""
    runner = None
    with _interruptible(lambda: runner is not None and runner.is_recorded):
        from langdit.api.running import runner_for

        given = Overrides(scale, seeds, only, overrides or (), within)
        runner = runner_for(
            files,
            given,
            workspace,
            name=name,
            address=address,
            retrain=retrain or (),
            debug=debug,
            budget=budget,
            inputs=inputs or (),
            trust_stored_plugins=trust_stored_plugins,
        )
        result = runner.run()
        from langdit.report.terminal import print_summary

        for summary in result.summaries:
            print_line()
            print_summary(summary)
    for text in result.left_open:
        print_line(text, "yellow")
    for failure in result.failed_runs:
        say(f"{failure.label} {failure.status}: {failure.cause}\n  Log: {failure.log}", "red")
    raise typer.Exit(1 if result.failures else 0)


@app.command()
def status(
    files: Files,
    scale: Scale = None,
    seeds: Seeds = None,
    only: Only = None,
    overrides: SetOption = None,
    within: Within = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Show progress, and failures with their causes. It is safe beside a running sweep."""
    from langdit.api.durations import DurationEstimator
    from langdit.api.study_lookup import NoStudyError, find_sweeps
    from langdit.cli.status_view import print_status, run_entries
    from langdit.workspace.workspace import Workspace

    opened = Workspace(workspace)
    given = Overrides(scale, seeds, only, overrides or (), within)
    try:
        plans = [plan for _, plan in find_sweeps(opened, files, given)]
    except NoStudyError:
        plans = _plans_to_run(opened, files, given)
    entries = run_entries(opened, plans, DurationEstimator(opened, plans))
    if as_json:
        print(json.dumps({"runs": entries}, indent=1))
    else:
        print_status(plans, entries)


@data_app.command()
def prepare(
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE...]", help="Sweep files. By default the ladder.")
    ] = None,
    scale: Scale = None,
    seeds: Seeds = None,
    only: Only = None,
    overrides: SetOption = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    inputs: Inputs = None,
) -> None:
    """Tokenise a sweep's corpus ahead of time."""
    with _interruptible():
        from langdit.api.progress import ProgressView
        from langdit.api.study_lookup import named_study
        from langdit.api.study_requests import plans_of, request_of
        from langdit.data.overview import describe_counts
        from langdit.orchestration.preflight import check_corpora
        from langdit.orchestration.preparation import prepare_data
        from langdit.workspace.locks import STARTING
        from langdit.workspace.workspace import Workspace

        opened = Workspace(workspace)
        references = files or ["ladder"]
        given = Overrides(scale, seeds, only, overrides or ())
        resumed = named_study(opened, references)
        request = request_of(resumed, references, given)
        plans = plans_of(opened, request, [resumed] if resumed else [], inputs or ())
        runs = [run for plan in select_variants(plans, request.overrides.only) for run in plan.runs]
        check_corpora(opened, runs)
        with ProgressView() as view, opened.writable(view.note), opened.locks.shared(STARTING):
            manifests = prepare_data(opened, runs, view)
    for key, manifest in manifests.items():
        checksum = manifest["files"]["train.bin" if manifest["tokens"]["train"] else "held_out.bin"]
        print_unbroken(f"{describe_counts(manifest)}, checksum {checksum[:16]}")
        say(f"Token files: {opened.store.url(f'data/{key}')}")

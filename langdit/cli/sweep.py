"""`langdit sweep …` and `langdit data prepare`."""

import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from langdit.cli.options import (
    Files,
    Json,
    Only,
    Scale,
    Seeds,
    SetOption,
    Within,
    WorkspaceOption,
)
from langdit.console import print_line, print_unbroken, say
from langdit.orchestration.signals import interrupt_on_stop_signals
from langdit.sweep.planner import Overrides, plan_sweeps
from langdit.workspace.stores.locations import DEFAULT_WORKSPACE

app = typer.Typer(no_args_is_help=True, help="Plan, run and watch sweeps.")
data_app = typer.Typer(no_args_is_help=True, help="Token files.")
INTERRUPTED = 130


def _without_retrain(words: Sequence[str]) -> list[str]:
    pairs = zip(["", *words], words, strict=False)
    return [word for before, word in pairs if before != "--retrain" and word.partition("=")[0] != "--retrain"]


@contextmanager
def _interruptible(retrain_is_spent: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Once the old runs are set aside, continuing with `--retrain` would set the new ones aside as well."""
    interrupt_on_stop_signals()
    try:
        yield
    except KeyboardInterrupt:
        words = _without_retrain(sys.argv[1:]) if retrain_is_spent() else sys.argv[1:]
        say(f"Interrupted. To continue, run the same command:\n  {shlex.join(['langdit', *words])}", "yellow")
        raise typer.Exit(INTERRUPTED) from None


@app.command()
def plan(
    files: Files,
    scale: Scale = None,
    seeds: Seeds = None,
    only: Only = None,
    overrides: SetOption = None,
    within: Within = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Show each variant's change, size, cost and status. It starts nothing."""
    from langdit.api.study_lookup import named_study, request_of, sweeps_for_reading
    from langdit.cli.plan_view import entries, print_json, print_plan
    from langdit.workspace.workspace import Workspace

    opened = Workspace(workspace)
    request = request_of(named_study(opened, files), files, Overrides(scale, seeds, only, overrides or (), within))
    sweeps = sweeps_for_reading(opened, request, "progress")
    runs = entries(opened, sweeps)
    if as_json:
        print_json(runs, sweeps)
    else:
        print_plan(sweeps, runs)


@app.command()
def run(
    files: Files,
    scale: Scale = None,
    seeds: Seeds = None,
    only: Only = None,
    overrides: SetOption = None,
    within: Within = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    address: Annotated[
        str | None, typer.Option(help="A Ray cluster to join: auto or host:port. By default Ray starts embedded.")
    ] = None,
    retrain: Annotated[
        list[str] | None,
        typer.Option(metavar="VARIANT", help="Set these runs and their descendants aside, and redo them."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The study's name. By default a short one is made.")] = None,
    debug: Annotated[
        bool, typer.Option("--debug", help="Run in this process, without Ray, so that prints and pdb work.")
    ] = False,
) -> None:
    """Prepare, train, evaluate and record whatever is missing, then print the findings."""
    campaign = None
    with _interruptible(lambda: campaign is not None and not campaign.has_yet_to_set_aside):
        from langdit.api.running import campaign_for

        choices = Overrides(scale, seeds, only, overrides or (), within)
        campaign = campaign_for(
            files, choices, workspace, name=name, address=address, retrain=retrain or (), debug=debug
        )
        result = campaign.run()
        from langdit.report.terminal import print_summary

        for summary in result.summaries:
            print_line()
            print_summary(summary)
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
    from langdit.api.study_lookup import open_for_reading
    from langdit.cli.plan_view import entries, print_json, print_status
    from langdit.workspace.workspace import Workspace

    opened = Workspace(workspace)
    sweeps = open_for_reading(opened, files, Overrides(scale, seeds, only, overrides or (), within), "progress")
    runs = entries(opened, sweeps)
    if as_json:
        print_json(runs)
    else:
        print_status(sweeps, runs)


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
) -> None:
    """Tokenise a sweep's corpus ahead of time."""
    with _interruptible():
        from langdit.api.progress import ProgressView
        from langdit.api.study_lookup import named_study, request_of
        from langdit.data.overview import counts
        from langdit.orchestration.preparation import STARTING, prepare_data, sole_writer
        from langdit.workspace.workspace import Workspace

        opened, references = Workspace(workspace), files or ["ladder"]
        request = request_of(
            named_study(opened, references), references, Overrides(scale, seeds, only, overrides or ())
        )
        sweeps = plan_sweeps(request.references, request.choices, sources=request.sources)
        opened.create()
        with ProgressView() as view, sole_writer(opened, view), opened.present(STARTING):
            manifests = prepare_data(opened, [variant for sweep in sweeps for variant in sweep.variants], view)
    for key, manifest in manifests.items():
        print_unbroken(f"{counts(manifest)}, checksum {manifest['files']['train.bin'][:16]}")
        say(f"Token files: {opened.store.url(f'data/{key}')}")

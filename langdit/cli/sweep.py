"""`langdit sweep …` and `langdit data prepare`."""

import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from langdit.cli.options import (
    DEFAULT_WORKSPACE,
    Files,
    Json,
    Only,
    Overrides,
    Scale,
    Seeds,
    Within,
    WorkspaceOption,
    open_sweeps,
)
from langdit.cli.output import print_line, say
from langdit.errors import InputError
from langdit.spec.expand import Choices, parse_variant_names
from langdit.spec.sweep import Sweep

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
    """Once the old runs are set aside, continuing with `--retrain` would set the new ones aside as well."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        words = _without_retrain(sys.argv[1:]) if retrain_is_spent() else sys.argv[1:]
        say(f"Interrupted. To continue, run the same command:\n  {shlex.join(['langdit', *words])}", "yellow")
        raise typer.Exit(INTERRUPTED) from None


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
    variants = [variant for sweep in sweeps for variant in sweep.variants]
    names = {name for each in written for name in parse_variant_names(each, variants, "--retrain")}
    return {run.run_id for sweep in sweeps for run in sweep.runs if run.variant in names}


def _runnable(workspace: "Workspace", sweep: Sweep, retrained: set[str]) -> Sweep:
    from langdit.evaluation.upgrade import as_possible
    from langdit.workspace.rounds import with_rounds

    if (possible := as_possible(workspace, sweep, retrained)) is not sweep:
        say(f"{sweep.name}: some checkpoints are gone, so it is evaluated as the earlier version did it.", "yellow")
    return with_rounds(workspace, possible)


@app.command()
def plan(
    files: Files,
    scale: Scale = None,
    seeds: Seeds = None,
    only: Only = None,
    overrides: Overrides = None,
    within: Within = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Show each variant's change, size, cost and status. It starts nothing."""
    from langdit.cli.plan import entries, print_json, print_plan
    from langdit.orchestration.misfits import refuse_new_misfits

    opened, sweeps = open_sweeps(
        files, workspace, Choices(scale, seeds, only, overrides or (), within), reading="progress"
    )
    refuse_new_misfits(sweeps, opened)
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
    overrides: Overrides = None,
    within: Within = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    address: Annotated[
        str | None, typer.Option(help="A Ray cluster to join: auto or host:port. By default Ray starts embedded.")
    ] = None,
    retrain: Annotated[
        list[str] | None,
        typer.Option(metavar="VARIANT", help="Set these runs and their descendants aside, and redo them."),
    ] = None,
) -> None:
    """Prepare, train, evaluate and record whatever is missing, then print the findings."""
    campaign = None
    with _interruptible(lambda: campaign is not None and not campaign.has_yet_to_set_aside):
        from langdit.cli.campaign import Campaign

        choices = Choices(scale, seeds, only, overrides or (), within)
        opened, asked = open_sweeps(files, workspace, choices, reading=None)
        address = address or _cluster_of_this_job(opened.location)
        sweeps = [_runnable(opened, sweep, _retrained_runs(asked, retrain or ())) for sweep in asked]
        campaign = Campaign(opened, sweeps, address, _retrained_runs(sweeps, retrain or ()))
        summaries, failures = campaign.run()
        from langdit.cli.findings import print_summary

        for summary in summaries:
            print_line()
            print_summary(summary)
    for failure in failures:
        say(f"{failure.label} {failure.status}: {failure.cause}\n  Log: {failure.log}", "red")
    raise typer.Exit(1 if failures else 0)


@app.command()
def status(
    files: Files,
    scale: Scale = None,
    seeds: Seeds = None,
    only: Only = None,
    overrides: Overrides = None,
    within: Within = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Show progress, and failures with their causes. It is safe beside a running sweep."""
    from langdit.cli.plan import entries, print_json, print_status

    opened, sweeps = open_sweeps(
        files, workspace, Choices(scale, seeds, only, overrides or (), within), reading="progress"
    )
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
    overrides: Overrides = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """Tokenise a sweep's corpus ahead of time."""
    with _interruptible():
        from langdit.cli.progress import ProgressView
        from langdit.orchestration.preparation import prepare_data, sole_writer

        opened, sweeps = open_sweeps(
            files or ["ladder"], workspace, Choices(scale, seeds, only, overrides or ()), reading=None
        )
        opened.create()
        with ProgressView() as view, sole_writer(opened, view):
            manifests = prepare_data(opened, [variant for sweep in sweeps for variant in sweep.variants], view)
    for key, manifest in manifests.items():
        tokens, checksum = manifest["tokens"], manifest["files"]["train.bin"][:16]
        print_line(
            f"{manifest['documents']:,} documents: {tokens['train']:,} training "
            f"and {tokens['held_out']:,} held-out tokens, checksum {checksum}"
        )
        say(f"Token files: {opened.store.url(f'data/{key}')}")

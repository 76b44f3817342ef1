"""`langdit show`, `report`, `export` and `ui`."""

import errno
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from langdit.cli.options import (
    Files,
    Only,
    Scale,
    Seeds,
    SetOption,
    Step,
    Within,
    WorkspaceOption,
    existing_workspace,
    parse_step,
)
from langdit.console import print_line, print_unbroken, say
from langdit.errors import InputError, first_line
from langdit.sweep.plan import StoredLayout, SweepPlan
from langdit.sweep.planner import Overrides
from langdit.workspace.stores.locations import DEFAULT_WORKSPACE

if TYPE_CHECKING:
    from langdit.api.summary import Summary
    from langdit.workspace.workspace import Workspace


def _opened(files: Sequence[str], choices: Overrides, location: str) -> tuple["Workspace", Sequence[SweepPlan]]:
    from langdit.api.study_lookup import open_for_reading
    from langdit.workspace.workspace import Workspace

    workspace = Workspace(location)
    sweeps = open_for_reading(workspace, files, choices, "results")
    workspace.require()
    return workspace, sweeps


def _summaries(
    files: Sequence[str], choices: Overrides, location: str, step: str | None
) -> tuple["Workspace", list["Summary"]]:
    workspace, sweeps = _opened(files, choices, location)
    from langdit.api.summary import summarise

    summaries = [summarise(workspace, sweep, parse_step(step)) for sweep in sweeps]
    if all(summary.is_empty for summary in summaries):
        raise InputError(
            f"nothing of {' or '.join(files)} has been evaluated under these settings. "
            "`langdit list` shows the studies that there are; give one's name."
        )
    return workspace, summaries


def show(
    files: Files,
    scale: Scale = None,
    seeds: Seeds = None,
    only: Only = None,
    overrides: SetOption = None,
    within: Within = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    step: Step = None,
) -> None:
    """Print the findings and tables. It starts nothing."""
    _, summaries = _summaries(files, Overrides(scale, seeds, only, overrides or (), within), workspace, step)
    from langdit.report.terminal import print_summary

    for summary in summaries:
        print_summary(summary)
        print_line()


def report(
    files: Files,
    scale: Scale = None,
    seeds: Seeds = None,
    only: Only = None,
    overrides: SetOption = None,
    within: Within = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", file_okay=False, help="By default under the workspace's reports/.")
    ] = None,
    step: Step = None,
) -> None:
    """Write report.html, tables as Markdown and LaTeX, figures, and contrasts.csv."""
    choices = Overrides(scale, seeds, only, overrides or (), within)
    opened, summaries = _summaries(files, choices, workspace, step)
    from langdit.api.study_lookup import named_study
    from langdit.report.writer import write_report
    from langdit.workspace.workspace import slug

    for summary in summaries:
        for warning in summary.warnings:
            say(f"Warning: {summary.sweep.name}: {warning}", "yellow")
    reports = Path("reports") if "://" in opened.location else opened.local_folder / "reports"
    of_sweeps = [*(summary.sweep.name for summary in summaries), summaries[0].sweep.scale]
    study = None if choices.change_the_runs else named_study(opened, files)
    name = f"studies/{slug(study.name)}" if study else slug("-".join(of_sweeps))
    try:
        print(write_report(opened, summaries, out or reports / name))
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        raise InputError(f"cannot write to {out or reports}: {error.strerror}. Choose a folder with --out.") from None


def export(
    files: Files,
    out: Annotated[Path, typer.Option(metavar="DIR", file_okay=False, help="The folder to write to.")],
    scale: Scale = None,
    seeds: Seeds = None,
    only: Only = None,
    overrides: SetOption = None,
    within: Within = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    no_samples: Annotated[bool, typer.Option("--no-samples", help="Leave samples.parquet without rows.")] = False,
) -> None:
    """Write runs, metrics, evaluations and samples as Parquet."""
    opened, sweeps = _opened(files, Overrides(scale, seeds, only, overrides or (), within), workspace)
    from langdit.workspace.export import read_exported, write_export
    from langdit.workspace.results import read_results

    # A study is its own evaluations. A sweep's file gives all that its variants ever had.
    runs = (sweep.runs if isinstance(sweep, StoredLayout) else opened.runs_of(sweep) for sweep in sweeps)
    counts = write_export((read_results(opened, run, samples=not no_samples) for run in chain.from_iterable(runs)), out)
    if not counts["evaluations"]:
        say("Warning: nothing has been evaluated under these settings. `langdit list` shows the studies.", "yellow")
    if unfinished := int((read_exported(out, "runs")["status"] != "done").sum()):
        say(f"Warning: {unfinished} of {counts['runs']} runs are not done; runs.parquet says which.", "yellow")
    for name, count in counts.items():
        print_unbroken(f"{out / name}.parquet: {count:,} rows")


def ui(
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
) -> None:
    """Bring MLflow up to date from the run folders, and serve its UI on loopback."""
    opened = existing_workspace(workspace)
    from langdit.tracking import server
    from langdit.tracking.links import study_links
    from langdit.tracking.locations import tracking_uri
    from langdit.tracking.mirror import Mirror

    address = tracking_uri(opened)
    served_elsewhere = address.startswith("http")
    if not served_elsewhere:
        server.check_port(port)
    say("Bringing MLflow up to date.")
    try:
        mirror = Mirror(opened)
        mirror.sync(opened.recorded_runs())
        links = list(study_links(opened, mirror))
    except InputError:
        raise
    except Exception as error:  # MLflow, its HTTP client and its database each raise their own.
        fix = (
            "Is the server up?"
            if served_elsewhere
            else "If the database is damaged, delete it: it is rebuilt from the runs."
        )
        raise InputError(f"cannot update MLflow at {address}: {first_line(error)[:300]}\n{fix}") from None
    home = address if served_elsewhere else f"http://{server.HOST}:{port}"
    for title, link in links:
        say(f"{title}: {home.rstrip('/')}/{link}")
    print(home, flush=True)
    if not served_elsewhere:
        server.serve(opened, port)

"""`langdit report`, `export` and `ui`."""

from pathlib import Path
from typing import Annotated

import typer

from langdit.cli.options import (
    DEFAULT_WORKSPACE,
    Files,
    Only,
    Overrides,
    Scale,
    Seeds,
    Step,
    Within,
    WorkspaceOption,
    open_sweeps,
    parse_step,
)
from langdit.cli.output import print_line, say
from langdit.errors import InputError, first_line
from langdit.spec.expand import Choices


def report(
    files: Files,
    scale: Scale = None,
    seeds: Seeds = None,
    only: Only = None,
    overrides: Overrides = None,
    within: Within = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", file_okay=False, help="By default under the workspace's reports/.")
    ] = None,
    step: Step = None,
) -> None:
    """Write report.html, tables as Markdown and LaTeX, figures, and contrasts.csv."""
    opened, sweeps = open_sweeps(
        files, workspace, Choices(scale, seeds, only, overrides or (), within), reading="results"
    )
    opened.require()
    from langdit.analysis.report import write_report
    from langdit.analysis.summary import summarise
    from langdit.workspace.workspace import slug

    summaries = [summarise(opened, sweep, parse_step(step)) for sweep in sweeps]
    for summary in summaries:
        for warning in summary.warnings:
            say(f"Warning: {summary.sweep.name}: {warning}", "yellow")
    reports = Path("reports") if "://" in opened.location else opened.local_folder / "reports"
    name = slug("-".join([*(sweep.name for sweep in sweeps), sweeps[0].scale]))
    print(write_report(opened, summaries, out or reports / name))


def export(
    files: Files,
    out: Annotated[Path, typer.Option(metavar="DIR", file_okay=False, help="The folder to write to.")],
    scale: Scale = None,
    seeds: Seeds = None,
    only: Only = None,
    overrides: Overrides = None,
    within: Within = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """Write runs, metrics, evaluations and samples as Parquet."""
    opened, sweeps = open_sweeps(
        files, workspace, Choices(scale, seeds, only, overrides or (), within), reading="results"
    )
    opened.require()
    from langdit.analysis.frames import build_tables, write_export
    from langdit.workspace.results import read_results

    tables = build_tables(read_results(opened, run) for sweep in sweeps for run in opened.runs_of(sweep))
    write_export(tables, out)
    if unfinished := int((tables.runs["status"] != "done").sum()):
        say(
            f"Warning: {unfinished} of {len(tables.runs)} runs are not done; runs.parquet says which.",
            "yellow",
        )
    for name in tables.keys():  # noqa: SIM118
        print_line(f"{out / name}.parquet: {len(tables[name]):,} rows")


def ui(
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
) -> None:
    """Bring MLflow up to date from the run folders, and serve its UI on loopback."""
    from langdit.workspace.workspace import Workspace

    opened = Workspace(workspace)
    opened.require()
    from langdit.tracking import server
    from langdit.tracking.client import tracking_uri
    from langdit.tracking.mirror import Mirror

    address = tracking_uri(opened)
    served_elsewhere = address.startswith("http")
    if not served_elsewhere:
        server.check_port(port)
    say("Bringing MLflow up to date.")
    try:
        Mirror(opened).sync(opened.recorded_runs())
    except InputError:
        raise
    except Exception as error:  # MLflow, its HTTP client and its database each raise their own.
        fix = (
            "Is the server up?"
            if served_elsewhere
            else "If the database is damaged, delete it: it is rebuilt from the runs."
        )
        raise InputError(f"cannot update MLflow at {address}: {first_line(error)[:300]}\n{fix}") from None
    print(address if served_elsewhere else f"http://{server.HOST}:{port}", flush=True)
    if not served_elsewhere:
        server.serve(opened, port)

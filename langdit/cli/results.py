"""`langdit show`, `report`, `export` and `ui`."""

import errno
from collections.abc import Sequence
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
from langdit.files import user_path
from langdit.sweep.planner import Overrides
from langdit.values import fingerprint
from langdit.workspace.stores.locations import DEFAULT_WORKSPACE

if TYPE_CHECKING:
    from langdit.api.study_lookup import Found
    from langdit.report.summary import Summary
    from langdit.workspace.workspace import Workspace


def _found(files: Sequence[str], overrides: Overrides, location: str) -> tuple["Workspace", list["Found"]]:
    from langdit.api.study_lookup import Found, open_sweeps, with_finished_rounds

    workspace, sweeps = open_sweeps(location, files, overrides)
    return workspace, [Found(study, with_finished_rounds(workspace, plan)) for study, plan in sweeps]


def _summaries(workspace: "Workspace", sweeps: Sequence["Found"], step: str | None) -> list["Summary"]:
    from langdit.api.summary import summarise

    summaries = [summarise(workspace, plan, parse_step(step)) for _, plan in sweeps]
    if all(summary.is_empty for summary in summaries):
        names = " or ".join(dict.fromkeys(study.name for study, _ in sweeps))
        raise InputError(f"nothing of {names} has been evaluated yet. `langdit status` shows how far it has come.")
    return summaries


def _report_folder(workspace: "Workspace", sweeps: Sequence["Found"]) -> Path:
    """Each study has a folder of its own, and so has each set of several."""
    reports = workspace.local_folder / "reports" if Path(workspace.location).is_dir() else Path("reports")
    first, *others = {study.id: study for study, _ in sweeps}.values()
    if not others:
        return reports / first.folder_name
    return reports / f"{first.folder_name}+{fingerprint({'of': [study.id for study in (first, *others)]})[:8]}"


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
    opened, sweeps = _found(files, Overrides(scale, seeds, only, overrides or (), within), workspace)
    summaries = _summaries(opened, sweeps, step)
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
        Path | None,
        typer.Option(metavar="DIR", file_okay=False, help="By default under reports/, in the workspace or else here."),
    ] = None,
    step: Step = None,
) -> None:
    """Write report.html, tables as Markdown and LaTeX, figures, contrasts.csv and seeds.csv."""
    opened, sweeps = _found(files, Overrides(scale, seeds, only, overrides or (), within), workspace)
    summaries = _summaries(opened, sweeps, step)

    from langdit.report.writer import write_report

    for summary in summaries:
        for warning in summary.warnings:
            say(f"Warning: {summary.plan.name}: {warning}", "yellow")
    folder = user_path(out) if out else _report_folder(opened, sweeps)
    try:
        print(write_report(opened, summaries, folder))
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        raise InputError(f"cannot write to {folder}: {error.strerror}. Choose a folder with --out.") from None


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
    """Write runs, metrics, evaluations, samples and probes as Parquet."""
    opened, sweeps = _found(files, Overrides(scale, seeds, only, overrides or (), within), workspace)
    from langdit.workspace.export import read_exported, write_export
    from langdit.workspace.results import read_run_rows

    out = user_path(out)
    runs = [run for _, plan in sweeps for run in plan.runs]
    counts = write_export((read_run_rows(opened, run, samples=not no_samples) for run in runs), out)
    if not counts["evaluations"]:
        say("Warning: nothing has been evaluated yet.", "yellow")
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
    from langdit.tracking.locations import team_server, tracking_uri
    from langdit.tracking.mirror import Mirror
    from langdit.tracking.sync_state import mirrored_runs

    address = tracking_uri(opened)
    served_elsewhere = address.startswith("http")
    if not served_elsewhere:
        server.check_port(port)
    say("Bringing MLflow up to date.")
    try:
        mirror = Mirror(opened)
        mirror.sync(mirrored_runs(opened, active=()))
        links = list(study_links(opened, mirror))
    except InputError:
        raise
    except Exception as error:  # MLflow, its HTTP client and its database each raise their own.
        fix = (
            "Is MLFLOW_TRACKING_URI right, and its server up?"
            if team_server()
            else "If the database is damaged, delete it: it is rebuilt from the runs."
        )
        raise InputError(f"cannot update MLflow at {address}: {first_line(error)[:300]}\n{fix}") from None
    home = address if served_elsewhere else f"http://{server.HOST}:{port}"
    for title, link in links:
        say(f"{title}: {home.rstrip('/')}/{link}")
    print(home, flush=True)
    if not served_elsewhere:
        server.serve(opened, port)

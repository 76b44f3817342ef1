"""`langdit list`, `rm` and `prune`."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from langdit.cli.options import Json, WorkspaceOption, existing_workspace
from langdit.console import print_line, print_table, print_unbroken, say
from langdit.errors import InputError
from langdit.text import file_size
from langdit.workspace.stores.locations import DEFAULT_WORKSPACE

if TYPE_CHECKING:
    from langdit.api.cleanup import ListRemovals
    from langdit.workspace.cleanup.removals import Removal
    from langdit.workspace.studies.record import Study
    from langdit.workspace.workspace import Workspace

DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show what would go, with every path.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]


def _study_row(workspace: "Workspace", study: "Study", folder_sizes: Counter[str]) -> dict[str, Any]:
    from langdit.workspace.run_folders.status import run_status

    folders = {run.run_id: workspace.find_run(run) for run in study.runs}
    unfinished = {run.run_id for run in study.runs if run_status(run, folders[run.run_id]).status != "done"}
    awaited = {run.run_id for plan in study.plans for run in filter(plan.awaits, plan.runs_with_awaited)}
    return {
        "name": study.name,
        "sweep": ",".join(plan.name for plan in study.plans),
        "scale": ",".join(dict.fromkeys(plan.scale for plan in study.plans)),
        "command": study.command,
        "runs": len(folders) + len(awaited),
        "done": len(folders) - len(unfinished),
        "bytes": sum(folder_sizes[folder.path] for folder in folders.values() if folder),
    }


def list_studies(workspace: WorkspaceOption = DEFAULT_WORKSPACE, as_json: Json = False) -> None:
    """Show the studies that have been run, oldest first, with their progress, disk and command."""
    opened = existing_workspace(workspace)
    sizes: Counter[str] = Counter()
    for file, size in opened.store.sizes("trials").items():
        sizes[f"trials/{file.partition('/')[0]}"] += size
    rows = [_study_row(opened, study, sizes) for study in opened.studies.all()]
    if as_json:
        print(json.dumps({"studies": rows}, indent=1))
        return
    for row in rows:
        progress = f"{row['done']} of {row['runs']} runs done"
        print_line(f"{row['name']}: {progress}, {file_size(row['bytes'])}, at {row['scale']} scale", "bold")
        print_unbroken(f"  {row['command']}")
    say("A run that several studies share counts for each." if rows else "There is no study yet.", "dim")


def _show(removals: Sequence["Removal"], every_path: bool) -> None:
    sizes: dict[str, list[int]] = {}
    for removal in removals:
        sizes.setdefault(removal.kind, []).append(removal.size)
        if every_path:
            print_unbroken(f"{removal.path}  {file_size(removal.size)}", "dim")
    rows = [[kind, f"{len(each):,}", file_size(sum(each))] for kind, each in sizes.items()]
    total = file_size(sum(each.size for each in removals))
    print_table(f"To remove: {total}", ["What", "How many", "Size"], rows, ["What"])


def _free(workspace: "Workspace", list_removals: "ListRemovals", dry_run: bool, yes: bool) -> None:
    from langdit.api.cleanup import free

    if not (removals := list_removals()):
        print_line("There is nothing to remove.")
        return
    _show(removals, every_path=dry_run)
    if dry_run:
        return
    if not yes:
        say("Remove it? This cannot be undone. [y/N]")
        if not (answer := sys.stdin.readline()):
            raise InputError("no answer came, so nothing was removed. Give --yes to go ahead without being asked.")
        if answer.strip().lower() not in ("y", "yes"):
            say("Nothing was removed.")
            raise typer.Exit(1)
    print_line(f"Freed {file_size(sum(each.size for each in free(workspace, list_removals, removals)))}.")


def rm(
    study: Annotated[str, typer.Argument(metavar="STUDY", help="A name from `langdit list`.")],
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Forget a study, and remove the runs and token files that no other study or continued run needs."""
    from langdit.api.cleanup import study_removals

    opened = existing_workspace(workspace)
    _free(opened, partial(study_removals, opened, study), dry_run, yes)


def prune(
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    optimizer_state: Annotated[
        bool, typer.Option("--optimizer-state", help="Also that of finished runs. They can then train no further.")
    ] = False,
    earlier_checkpoints: Annotated[
        bool, typer.Option("--earlier-checkpoints", help="Also those of finished runs that no table reads.")
    ] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Free set-aside runs, damaged checkpoints and unused token files. Every result stays."""
    from langdit.workspace.cleanup.removals import to_prune

    opened = existing_workspace(workspace)
    _free(opened, partial(to_prune, opened, optimizer_state, earlier_checkpoints), dry_run, yes)

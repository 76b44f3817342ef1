"""`langdit list`, `rm` and `prune`."""

import json
import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from langdit.cli.options import Json, WorkspaceOption, existing_workspace
from langdit.console import print_line, print_table, print_unbroken, say
from langdit.errors import InputError
from langdit.text import file_size
from langdit.workspace.stores.locations import DEFAULT_WORKSPACE

if TYPE_CHECKING:
    from langdit.api.cleanup import Choose
    from langdit.workspace.cleanup import Removal
    from langdit.workspace.workspace import Workspace

DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show what would go, with every path.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]


def list_studies(workspace: WorkspaceOption = DEFAULT_WORKSPACE, as_json: Json = False) -> None:
    """Show the studies that have been run, oldest first, with their progress, disk and command."""
    from langdit.workspace.cleanup import Disk

    disk = Disk(existing_workspace(workspace))
    rows = [
        {
            "name": study.name,
            "sweep": ",".join(layout.name for layout in study.layouts),
            "scale": ",".join(dict.fromkeys(layout.scale for layout in study.layouts)),
            "command": study.command,
            "runs": len({run.run_id for run in disk.runs_of(study)}),
            "done": len(disk.done_of(study)),
            "bytes": disk.bytes_of(study),
        }
        for study in disk.studies
    ]
    if as_json:
        print(json.dumps({"studies": rows}, indent=1))
        return
    for study, row in zip(disk.studies, rows, strict=True):
        size = file_size(disk.bytes_of(study))
        print_line(f"{study.name}: {row['done']} of {row['runs']} runs done, {size}, at {row['scale']} scale", "bold")
        print_unbroken(f"  {study.command}")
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


def _free(workspace: "Workspace", choose: "Choose", dry_run: bool, yes: bool) -> None:
    from langdit.api.cleanup import free

    if not (removals := choose()):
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
    print_line(f"Freed {file_size(sum(each.size for each in free(workspace, choose, removals)))}.")


def rm(
    study: Annotated[str, typer.Argument(metavar="STUDY", help="A name from `langdit list`.")],
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Forget a study, and remove the runs and token files that no other study or continued run needs."""
    from langdit.api.cleanup import to_forget

    opened = existing_workspace(workspace)
    _free(opened, partial(to_forget, opened, study), dry_run, yes)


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
    from langdit.api.cleanup import to_prune

    opened = existing_workspace(workspace)
    _free(opened, partial(to_prune, opened, optimizer_state, earlier_checkpoints), dry_run, yes)

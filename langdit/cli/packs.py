"""`langdit pack` and `unpack`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from langdit.cli.options import TrustStoredPlugins, WorkspaceOption, existing_workspace
from langdit.console import print_line, print_unbroken, say
from langdit.files import user_path
from langdit.sweep.planner import Overrides
from langdit.text import file_size, listed
from langdit.workspace.stores.locations import DEFAULT_WORKSPACE


def pack(
    study: Annotated[str, typer.Argument(metavar="STUDY", help="A name from `langdit list`, or a study's sweep.")],
    out: Annotated[Path, typer.Option(metavar="F.zip", dir_okay=False, help="The file to write.")],
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    checkpoints: Annotated[bool, typer.Option("--checkpoints", help="Put the kept checkpoints in too.")] = False,
    no_samples: Annotated[bool, typer.Option("--no-samples", help="Leave the samples out.")] = False,
    no_training_curves: Annotated[
        bool, typer.Option("--no-training-curves", help="Leave out the values that were logged in training.")
    ] = False,
) -> None:
    """Write a study as one file, which `show`, `report` and `export` read as it is."""
    from langdit.api.packs import pack_study
    from langdit.api.study_lookup import find_sweeps
    from langdit.workspace.packs.writing import Contents

    opened = existing_workspace(workspace)
    found = find_sweeps(opened, [study], Overrides())[0].study
    out = user_path(out)
    packed = pack_study(opened, found, out, Contents(not no_samples, checkpoints, not no_training_curves))
    if packed.unfinished:
        say(f"Warning: {packed.unfinished} of {packed.runs} runs are not done.", "yellow")
    for warning in packed.warnings:
        say(f"Warning: {warning}", "yellow")
    held = f"{packed.runs} run(s){' without samples' if no_samples else ''}, {packed.checkpoints} checkpoint(s)"
    print_unbroken(f"{out}: {found.name}, {held}, {file_size(out.stat().st_size)}")


def unpack(
    file: Annotated[Path, typer.Argument(metavar="F.zip", help="A file that `langdit pack` wrote.")],
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    name: Annotated[str | None, typer.Option(help="The study's name here. By default the one in the pack.")] = None,
    trust_stored_plugins: TrustStoredPlugins = False,
) -> None:
    """Merge a pack into the workspace, so that its study can be continued. Nothing is written over."""
    from langdit.api.packs import unpack_study
    from langdit.sweep.inputs import local_inputs
    from langdit.workspace.workspace import Workspace

    study, merged = unpack_study(Workspace(workspace), user_path(file), name, trust_stored_plugins)
    counts = f"{merged.added} run(s) added, {merged.agreed} that were here agree, {len(merged.not_taken)} differ"
    print_line(f"Unpacked the study {shlex.quote(study.name)}: {counts}.", "bold")
    for label, reason in merged.not_taken.items():
        say(f"Warning: {label} differs: {reason}. The workspace's own stays.", "yellow")
    if merged.not_taken:
        say("The study reads the workspace's own runs, so its figures may differ from the pack's.", "yellow")
    for packed, own in merged.other_commits.items():
        say(f"Warning: its runs read a hub data set at commit {packed}, and new runs here would read {own}.", "yellow")
    if needed := list(dict.fromkeys(map(str, local_inputs(study.runs)))):
        say(f"More runs need {listed(needed)}. `sweep run` takes any path with the same contents as --input.")
    if study.request and not study.request.sources.is_trusted:
        say(
            "Its plugins have not run. Read them in the pack's folder files/; `sweep run` takes --trust-stored-plugins."
        )

"""The options that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from langdit.cli.output import say
from langdit.errors import InputError
from langdit.spec.expand import Choices, load_sweeps
from langdit.spec.sweep import Sweep
from langdit.spec.sweepfile import SCALES, shipped
from langdit.spec.values import parse_whole

if TYPE_CHECKING:
    from langdit.workspace.workspace import Workspace

DEFAULT_WORKSPACE = "runs"
_AS_STORED = "this reads an earlier version's evaluations. `langdit sweep run` updates them, and retrains nothing."


def _complete_scale(incomplete: str) -> list[str]:
    return [file.stem for file in SCALES.glob(f"{incomplete}*.yaml")]


def _complete_sweep(incomplete: str) -> list[str]:
    folder, _, start = incomplete.rpartition("/")
    local = [
        f"{path}{'/' * path.is_dir()}"
        for path in Path(folder).glob(f"{start}*")
        if path.is_dir() or path.suffix in (".yaml", ".yml")
    ]
    return [file.stem for file in shipped("sweeps").glob("*.yaml") if file.stem.startswith(incomplete)] + local


Files = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE...", help="Sweep files, or the names of shipped sweeps.", autocompletion=_complete_sweep
    ),
]
Scale = Annotated[
    str | None,
    typer.Option("--scale", help="smoke, laptop, gpu, paper or a scale file.", autocompletion=_complete_scale),
]
Seeds = Annotated[str | None, typer.Option("--seeds", metavar="42,43", help="In place of the file's seeds.")]
Only = Annotated[str | None, typer.Option("--only", metavar="R1,R7", help="Just these variants.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A setting for every variant. Repeat it for more."),
]
WorkspaceOption = Annotated[
    str, typer.Option("--workspace", envvar="LANGDIT_WORKSPACE", metavar="DIR", help="A folder or s3:// address.")
]
Within = Annotated[
    str | None,
    typer.Option("--within", metavar="3%", help="Add samples or seeds until every headline interval is this narrow."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Step = Annotated[str | None, typer.Option("--step", metavar="N", help="The step to read.")]
Device = Annotated[str, typer.Option("--device", help="cpu or cuda.")]


def parse_step(step: str | None) -> int | None:
    try:
        parsed: int | None = parse_whole(step)
    except ValueError as error:
        raise InputError(f"--step {step}: {error}.") from None
    return parsed


def open_sweeps(
    files: Sequence[str], location: str, choices: Choices, *, reading: Literal["results", "progress"] | None
) -> tuple["Workspace", list[Sweep]]:
    """A command that only reads can do without a local corpus that has gone, and shows what an earlier version left."""
    from langdit.evaluation.upgrade import as_begun, as_stored
    from langdit.workspace.rounds import as_far_as_done, with_rounds
    from langdit.workspace.workspace import Workspace

    workspace = Workspace(location)
    if reading is None:
        return workspace, load_sweeps(files, choices)
    sweeps = []
    for asked in load_sweeps(files, choices, workspace.remembered_contents()):
        sweeps.append((as_stored if reading == "results" else as_begun)(workspace, asked))
        if sweeps[-1] is not asked:
            say(f"{asked.name}: {_AS_STORED}", "yellow")
    grown = [with_rounds(workspace, sweep) for sweep in sweeps]
    return workspace, [as_far_as_done(workspace, sweep) if reading == "results" else sweep for sweep in grown]

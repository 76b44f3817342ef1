"""The options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from langdit.config.sweep_file import SCALES
from langdit.errors import InputError
from langdit.files import shipped
from langdit.values import parse_whole
from langdit.workspace.stores.locations import WORKSPACE_VARIABLE

if TYPE_CHECKING:
    from langdit.workspace.workspace import Workspace


def _complete_scale(incomplete: str) -> list[str]:
    return [file.stem for file in SCALES.glob(f"{incomplete}*.yaml")]


def _complete_sweep(incomplete: str) -> list[str]:
    folder, _, start = incomplete.rpartition("/")
    local = [
        f"{path}/" if path.is_dir() else str(path)
        for path in Path(folder).glob(f"{start}*")
        if path.is_dir() or path.suffix in (".yaml", ".yml")
    ]
    return [file.stem for file in shipped("sweeps").glob("*.yaml") if file.stem.startswith(incomplete)] + local


Files = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE...",
        help="Sweep files, shipped sweeps, or a study from `langdit list`. show, report and export take a pack too.",
        autocompletion=_complete_sweep,
    ),
]
Scale = Annotated[
    str | None,
    typer.Option("--scale", help="smoke, markov, laptop, gpu, paper or a scale file.", autocompletion=_complete_scale),
]
Seeds = Annotated[str | None, typer.Option("--seeds", metavar="42,43", help="In place of the file's seeds.")]
Only = Annotated[str | None, typer.Option("--only", metavar="R1,R7", help="Just these variants.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A setting for every variant. Repeat it for more."),
]
WorkspaceOption = Annotated[
    str, typer.Option("--workspace", envvar=WORKSPACE_VARIABLE, metavar="DIR", help="A folder or s3:// address.")
]
Within = Annotated[
    str | None,
    typer.Option("--within", metavar="3%", help="Add samples or seeds until every headline interval is this narrow."),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input", metavar="PATH", help="Where a study's corpus, tokenizer or scorer is now. Repeat it for more."
    ),
]
TrustStoredPlugins = Annotated[
    bool, typer.Option("--trust-stored-plugins", help="Let the plugins of a study that came from a pack run.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Step = Annotated[str | None, typer.Option("--step", metavar="N", help="The step to read.")]
Device = Annotated[str, typer.Option("--device", help="cpu or cuda.")]


def parse_step(step: str | None) -> int | None:
    """The number that `--step` gives, which may be written as 50k."""
    try:
        parsed: int | None = parse_whole(step)
    except ValueError as error:
        raise InputError(f"--step {step}: {error}.") from None
    return parsed


def existing_workspace(location: str) -> "Workspace":
    """Opens a workspace, and refuses a location that holds none."""
    from langdit.workspace.workspace import Workspace

    workspace = Workspace(location)
    workspace.require()
    return workspace

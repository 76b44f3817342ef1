"""`langdit doctor`, `bench`, `init` and `schema`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from langdit.cli.options import Json, Scale, SetOption
from langdit.config.schema import sweep_schema
from langdit.console import print_unbroken, say
from langdit.files import PACKAGE, shipped
from langdit.version import __version__
from langdit.workspace.stores.base import LocalStore

_SCHEMA_FILE = "sweep.schema.json"
_NODE_SOURCE = Path("cluster", "source")
"""A copy of this very version, which the cluster files install on every node."""


def doctor(
    device: Annotated[
        str | None, typer.Option("--device", help="cpu or cuda. By default cuda, if this machine has a GPU.")
    ] = None,
    scale: Scale = None,
    overrides: SetOption = None,
    as_json: Json = False,
) -> None:
    """Check that this machine trains and samples correctly, and how fast. It needs no data."""
    from langdit.doctor import print_report

    if not print_report(device, scale, overrides or (), as_json):
        raise typer.Exit(1)


def bench(scale: Scale = "laptop", overrides: SetOption = None, as_json: Json = False) -> None:
    """Measure a training and a sampling step, tuned and plain. It needs no data."""
    from langdit.bench import print_report

    print_report(scale or "laptop", overrides or (), as_json)


def schema() -> None:
    """Print the JSON Schema of sweep files, for editors."""
    print(json.dumps(sweep_schema(), indent=1))


def _tree(root: Path, name: str) -> dict[Path, bytes]:
    files = (path for path in sorted(root.rglob("*")) if path.is_file())
    relative = (path.relative_to(root) for path in files)
    return {
        name / path: (root / path).read_bytes() for path in relative if not {"__pycache__", "shipped"} & {*path.parts}
    }


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", file_okay=False, help="Made if it does not exist.")] = Path(),
) -> None:
    """Copy the shipped sweeps and cluster files, to edit. No file is overwritten."""
    folder = folder.expanduser()
    sweeps = _tree(shipped("sweeps"), "sweeps")
    cluster = _tree(shipped("cluster"), "cluster")
    header = f"# yaml-language-server: $schema={_SCHEMA_FILE}\n".encode()
    files = {path: header + content if path.suffix == ".yaml" else content for path, content in sweeps.items()}
    files[Path("sweeps", _SCHEMA_FILE)] = json.dumps(sweep_schema(), indent=1).encode()
    files |= {path: content.replace(b": ./", f": ./{_NODE_SOURCE}/".encode()) for path, content in cluster.items()}
    for name, content in files.items():
        if (folder / name).exists():
            say(f"Kept {folder / name}, which exists.")
        else:
            LocalStore(folder).write(str(name), content)
            print_unbroken(str(folder / name))
    if (folder / _NODE_SOURCE).exists():
        say(f"Kept {folder / _NODE_SOURCE}, which exists. Delete it and run this again to give nodes this version.")
        return
    source = _tree(PACKAGE, "langdit") | sweeps | cluster
    source |= {
        Path(name): shipped(name).read_bytes() for name in ("pyproject.toml", "constraints.txt", "README.md", "LICENSE")
    }
    for name, content in source.items():
        LocalStore(folder / _NODE_SOURCE).write(str(name), content)
    print_unbroken(f"{folder / _NODE_SOURCE} (langdit {__version__}, for a cluster's nodes)")

"""`langdit bench`, `init` and `schema`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from langdit.cli.options import Json, Overrides, Scale
from langdit.cli.output import print_line, say
from langdit.spec.schema import sweep_schema
from langdit.spec.sweepfile import shipped

_SCHEMA_FILE = "sweep.schema.json"


def bench(scale: Scale = "laptop", overrides: Overrides = None, as_json: Json = False) -> None:
    """Measure a training and a sampling step, tuned and plain. It needs no data."""
    from langdit.bench import print_report

    print_report(scale or "laptop", overrides or (), as_json)


def schema() -> None:
    """Print the JSON Schema of sweep files, for editors."""
    print(json.dumps(sweep_schema(), indent=1))


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", file_okay=False, help="Made if it does not exist.")] = Path(),
) -> None:
    """Copy the shipped sweeps and cluster files, to edit. No file is overwritten."""
    files = {Path("sweeps", _SCHEMA_FILE): json.dumps(sweep_schema(), indent=1).encode()}
    for group in ("sweeps", "cluster"):
        for source in sorted(path for path in shipped(group).iterdir() if path.is_file()):
            is_sweep = group == "sweeps" and source.suffix == ".yaml"
            header = f"# yaml-language-server: $schema={_SCHEMA_FILE}\n" * is_sweep
            files[Path(group, source.name)] = header.encode() + source.read_bytes()
    for name, content in files.items():
        target = folder / name
        if target.exists():
            say(f"Kept {target}, which exists.")
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
            print_line(str(target))

"""The command line. Heavy libraries are imported inside the commands that need them."""

import gc
import os
import sys
from typing import Annotated

import typer

from langdit.cli import models, packs, project, results, studies, sweep
from langdit.cli.streams import damage_as_messages, guard_streams
from langdit.console import say
from langdit.errors import InputError, StoreError, first_line, is_disk_full
from langdit.files import cache_compiled_code
from langdit.registry.plugin_code import blame, line_in_plugin
from langdit.version import __version__
from langdit.workspace.stores.locations import WORKSPACE_VARIABLE

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
"""By default, collecting garbage while libraries load takes a tenth of a short command."""

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(sweep.app, name="sweep")
app.add_typer(sweep.data_app, name="data")
app.command("list")(studies.list_studies)
for _command in (
    sweep.status,
    results.show,
    results.report,
    results.export,
    results.ui,
    packs.pack,
    packs.unpack,
    studies.rm,
    studies.prune,
    models.sample,
    models.score,
    project.doctor,
    project.bench,
    project.init,
    project.schema,
):
    app.command()(_command)


def _print_version(is_given: bool) -> None:
    if is_given:
        print(f"langdit {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    workspace: Annotated[str | None, typer.Option(metavar="DIR", help="As on each command.")] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Ablations of continuous diffusion language models: run a sweep, and report it with intervals.

    Exit codes: 0 all done; 1 a run failed or diverged; 2 bad input, nothing started; 130 interrupted.
    """
    if workspace is not None:
        os.environ[WORKSPACE_VARIABLE] = workspace


def main() -> None:
    """Runs the command line, and turns the errors that a user can mend into one message and an exit code."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    guard_streams()
    cache_compiled_code()
    try:
        with damage_as_messages():
            app(prog_name="langdit")
    except InputError as error:
        say(f"error: {error}", "red")
        sys.exit(2)
    except OSError as error:
        if is_disk_full(error):
            say(
                "error: the disk is full. Nothing already written is harmed: free some space and run the same command.",
                "red",
            )
            sys.exit(1)
        if isinstance(error, StoreError):
            say(f"error: {error}", "red")
            sys.exit(1)
        if error.filename is None:
            raise
        say(f"error: {error.filename2 or error.filename}: {error.strerror}.", "red")
        sys.exit(2)
    except Exception as error:
        if line_in_plugin(error) is None:
            raise
        say(f"error: {blame(error, [])} raised {type(error).__name__}: {first_line(error)}", "red")
        sys.exit(2)

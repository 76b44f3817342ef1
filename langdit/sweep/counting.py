"""Counting a model in a process that has loaded just its own plugins. Planning has them all, with any patches.

One helper imports torch, and forks for each count. The standard library's fork server would import the caller's script.
"""

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple

import torch
from pydantic_core import from_json, to_json

from langdit.config.cost_formulas import ModelCost
from langdit.config.dotted import flatten
from langdit.config.settings import RunSpec
from langdit.errors import InputError
from langdit.formulations.building import counted_cost
from langdit.processes import python_command
from langdit.registry.plugin_code import Plugin, activate, active_plugins, definitions
from langdit.sweep.run import spec_from

_ANSWERED = 17
"""An exit code that a plugin's own exit is unlikely to have."""


class _Request(NamedTuple):
    plugins: list[Plugin]
    settings: bytes
    environment: dict[str, str]
    path: list[str]
    folder: Path


@cache
def _helper() -> "subprocess.Popen[bytes]":
    # In a session of its own, so that Ctrl-C reaches us alone. It ends when we do, since its input closes.
    pipe = subprocess.PIPE
    helper = subprocess.Popen(python_command(__name__), stdin=pipe, stdout=pipe, start_new_session=True)
    atexit.register(helper.communicate)
    atexit.register(helper.kill)
    return helper


def count_in_subprocess(spec: RunSpec) -> ModelCost:
    helper, settings = _helper(), to_json(flatten(spec), inf_nan_mode="constants")
    assert helper.stdin is not None
    assert helper.stdout is not None
    request = _Request(active_plugins(spec.plugin_ids), settings, dict(os.environ), sys.path, Path.cwd())
    try:
        _send(request, helper.stdin)
        answer: ModelCost | InputError | None = pickle.load(helper.stdout)
    except BaseException:  # Its late answer must not be taken for the next one.
        helper.kill()
        _helper.cache_clear()
        raise
    if isinstance(answer, ModelCost):
        return answer
    raise answer or InputError(f"{definitions(spec.parts.values())} ended the process that built it to count it.")


def _count(request: _Request) -> ModelCost | InputError:
    os.environ.clear()
    os.environ.update(request.environment)
    os.chdir(request.folder)
    sys.path[:] = request.path
    try:
        activate(request.plugins)
        return counted_cost(spec_from(from_json(request.settings), [plugin.digest for plugin in request.plugins]))
    except InputError as error:
        return error


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def main() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    torch.set_num_threads(1)  # A pool of threads would not survive the fork.
    counted_cost(RunSpec.model_validate({"model": {"depth": 1}}))  # What torch imports on first use is then shared.
    while requests.peek(1):
        request = pickle.load(requests)
        if child := os.fork():
            if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != _ANSWERED:
                _send(None, answers)
            continue
        with tempfile.TemporaryDirectory() as tempfile.tempdir:  # For the plugins' copies, as no exit handler runs.
            _send(_count(request), answers)
        os._exit(_ANSWERED)

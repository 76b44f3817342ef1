"""Counts a model's parameters and FLOPs in a process that has loaded only that model's plugins.

Planning loads all of a sweep's plugins, and one plugin's patches must not change another variant's count. One server
process imports torch, and forks for each count.
"""

import atexit
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from pydantic_core import from_json, to_json

from langdit.config.dotted import flatten
from langdit.config.settings import RunSpec
from langdit.errors import InputError
from langdit.formulations.building import counted_cost
from langdit.processes import Parent, Subprocess
from langdit.registry.plugin import Plugin
from langdit.registry.plugin_code import activate, active_plugins, definitions
from langdit.sweep.run import spec_from

T = TypeVar("T")


class _Request(NamedTuple):
    function: Callable[[RunSpec], object]
    plugins: list[Plugin]
    settings_json: bytes
    environment: dict[str, str]
    import_path: list[str]
    working_folder: Path


def count_in_subprocess(count: Callable[[RunSpec], T], spec: RunSpec) -> T:
    """Gives `count(spec)` from a clean process, in which that builds the spec's model."""
    settings_json = to_json(flatten(spec), inf_nan_mode="constants")
    request = _Request(count, active_plugins(spec.plugin_ids), settings_json, dict(os.environ), sys.path, Path.cwd())
    server = _server()
    try:
        server.send(request)
        answer: T | InputError | None = server.receive()
    except BaseException:  # A late answer must not be taken for the next request's.
        server.close()
        _server.cache_clear()
        raise
    if answer is None:
        raise InputError(f"{definitions(spec.parts.values())} ended the process that built it to count it.")
    if isinstance(answer, InputError):
        raise answer
    return answer


@cache
def _server() -> Subprocess[None]:
    server = Subprocess(_serve)
    atexit.register(server.close)
    return server


def _serve(parent: Parent) -> None:
    torch.set_num_threads(1)  # A pool of threads would not survive the fork.
    counted_cost(RunSpec.model_validate({"model": {"depth": 1}}))  # What torch imports on first use is then shared.
    while True:
        parent.send(_count_in_fork(parent.receive()))


def _count_in_fork(request: _Request) -> object:
    """Gives None if a plugin ends the forked process."""
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, fork) as pool:
        try:
            return pool.submit(_count, request).result()
        except InputError as error:
            return error
        except (BrokenProcessPool, SystemExit):
            return None


def _count(request: _Request) -> object:
    os.environ.clear()
    os.environ.update(request.environment)
    os.chdir(request.working_folder)
    sys.path[:] = request.import_path
    activate(request.plugins)
    digests = [plugin.digest for plugin in request.plugins]
    return request.function(spec_from(from_json(request.settings_json), digests))

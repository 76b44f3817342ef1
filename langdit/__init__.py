"""An ablation platform for continuous diffusion language models.

The public interface is `langdit.run`, `langdit.load`, `langdit.InputError`, `langdit.analysis.load`, `langdit.plugins`
and the command line. Every other module is internal and may change.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from langdit.errors import InputError
from langdit.version import __version__

if TYPE_CHECKING:
    from langdit import analysis as analysis
    from langdit.api.pretrained import load
    from langdit.api.running import run

__all__ = ["InputError", "__version__", "load", "run"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `langdit --help` imports neither torch nor pandas.
    if name == "load":
        return import_module("langdit.api.pretrained").load
    if name == "run":
        return import_module("langdit.api.running").run
    if name == "analysis":
        return import_module("langdit.analysis")
    raise AttributeError(f"module 'langdit' has no attribute {name!r}")

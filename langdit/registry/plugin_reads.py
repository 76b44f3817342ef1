"""Tells which files a plugin opens: those that it reads itself, and those that it has a library read.

Python announces each file that it opens as an audit event. Native code does not, so the readers of tensors are made to.
"""

import os
import sys
import traceback
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from langdit.files import PACKAGE, user_path

Check = Callable[[str, Path], None]
"""Is given a plugin's source file and a file that it opens for reading. It raises an error to refuse that."""

watched: dict[str, Check] = {}
"""The check for each source file of a plugin, by its `__file__`."""
_made_here: set[Path] = set()
"""The files and folders that plugins have made in this process, and so may read back."""

_NATIVE_READERS = (
    ("safetensors", "safe_open"),
    ("safetensors.numpy", "safe_open"),
    ("safetensors.torch", "safe_open"),
    ("torch", "from_file"),
    ("torch.jit", "load"),
)
_READ_FOR_THEMSELVES = (
    "langdit.",
    "importlib.metadata.",
    "linecache.",
    "pdb.",
    "torch._dynamo.",
    "torch._inductor.",
    "triton.",
)
"""Modules whose files are never a plugin's input, though a plugin calls them: for logs, tracebacks and compiling."""
_PASS_CALLS_ON = (__name__, "langdit.model.randomness", "langdit.api.pretrained")
_SYSTEM_FOLDERS = ("lib", "lib64", "share", "etc", "ssl", "include", "bin")
_CACHES = {
    **dict.fromkeys(("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "HF_HUB_CACHE", "MPLCONFIGDIR"), (".",)),
    "HF_HOME": ("hub", "datasets", "modules", "xet", "token", "stored_tokens"),
    "TORCH_HOME": ("hub",),
}
"""What libraries keep in the folders that these variables name. The last two often name a user's whole scratch disk."""


@cache
def _system_folders() -> tuple[Path, ...]:
    prefixes = {"/", "/usr", "/usr/local", sys.prefix, sys.base_prefix}
    folders = [Path(prefix, name) for prefix in prefixes for name in _SYSTEM_FOLDERS]
    checkouts = [Path(str(spec.origin)).parent for spec in map(find_spec, ("torch", "numpy")) if spec]
    found = [*folders, *checkouts, PACKAGE, Path("/proc"), Path("/sys")]
    return *found, *(folder.resolve() for folder in found)


def is_installed(path: Path) -> bool:
    """Whether a file belongs to the system or to an installed library. An editable install's files do not."""
    if any(folder in path.parents for folder in _system_folders()):
        return True
    return any(str(folder) in sys.path and any(folder.glob("*.dist-info")) for folder in path.parents)


def is_cached(path: Path) -> bool:
    """Whether a file is where libraries keep their settings and what they download."""
    places = [user_path(name) for name in ("~/.cache", "~/.config", "~/.netrc", "~/.aws")]
    for variable, names in _CACHES.items():
        if folder := os.environ.get(variable):
            places += [user_path(name, user_path(folder)) for name in names]
    return any(place in (path, *path.parents) for place in places)


def _calling_source() -> str | None:
    """The source file of the plugin on whose behalf a file is being opened, if any."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        source = frame.f_globals.get("__file__")
        module = frame.f_globals.get("__name__")
        if source in watched:
            return str(source)
        is_an_import = source is not None and frame.f_code.co_name == "<module>"
        if is_an_import or (module not in _PASS_CALLS_ON and f"{module}.".startswith(_READ_FOR_THEMSELVES)):
            break
    return None


def _opening(file: object, flags: int) -> None:
    source = _calling_source() if watched and isinstance(file, str | bytes | os.PathLike) else None
    if source is None:
        return
    path = user_path(os.fsdecode(file))  # type: ignore[arg-type]
    if path.is_dir():  # `tempfile` opens a new file by the name of its folder.
        return
    if flags & (os.O_TRUNC | os.O_EXCL | os.O_APPEND):
        _made_here.add(path)
    elif not flags & os.O_WRONLY and _made_here.isdisjoint((path, *path.parents)):
        watched[source](source, path)


def announce_folder(folder: Path) -> None:
    """Checks a folder that langdit is about to read on a plugin's behalf, such as that of a trained model."""
    if watched and (source := _calling_source()):
        watched[source](source, folder)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        _opening(arguments[0], arguments[2])
    elif event == "tempfile.mkdtemp":
        _opening(arguments[0], os.O_EXCL)


def _announcing(reader: Any) -> Any:
    def read(*arguments: Any, **options: Any) -> Any:
        _opening(arguments[0] if arguments else options.get("filename", options.get("f")), os.O_RDONLY)
        return reader(*arguments, **options)

    if isinstance(reader, type):  # Libraries use it in annotations, so it must stay a class.
        return type(reader.__name__, (), {"__new__": lambda cls, *arguments, **options: read(*arguments, **options)})
    return wraps(reader)(read)


@cache
def start_watching() -> None:
    """From now on, has each file checked that the code of a `watched` source opens. It cannot be undone."""
    modules = [(import_module(module), name) for module, name in _NATIVE_READERS]
    for module, name in modules:
        setattr(module, name, _announcing(getattr(module, name)))
    sys.addaudithook(_audit)

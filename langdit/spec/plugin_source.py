"""Finding, fingerprinting and running the code of plugins."""

import atexit
import importlib
import shutil
import sys
import tempfile
import traceback
from contextvars import ContextVar
from importlib.machinery import PathFinder
from importlib.util import decode_source, find_spec
from pathlib import Path

from langdit.errors import InputError
from langdit.spec import registry
from langdit.spec.contents import user_path
from langdit.spec.identity import fingerprint
from langdit.spec.values import Settings

loading: ContextVar[str | None] = ContextVar("loading", default=None)
"""The digest of the plugin whose code is running, so that its parts know their owner."""
_ACTIVE: dict[str, "Plugin"] = {}


class Plugin(Settings):
    """A plugin's source. It travels to workers as text, so they need not have it installed."""

    label: str
    module: str
    files: dict[str, str]
    """Source by relative path: one file, or every file of a module's top-level package."""

    @property
    def digest(self) -> str:
        # A single file is its text alone, so that renaming it keeps its runs.
        return fingerprint(self.files if len(self.files) > 1 else {"": next(iter(self.files.values()))})


def _source(path: Path) -> str:
    try:
        return decode_source(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the plugin {path}: {error.strerror}.") from None
    except (SyntaxError, UnicodeError):
        raise InputError(f"the plugin {path} is not valid UTF-8. Save it as UTF-8.") from None


def read_plugin(reference: str, folder: Path) -> Plugin:
    """Reads a file, or a module by name, without running it."""
    if reference.endswith(".py"):
        path = user_path(reference, folder)
        source = _source(path)
        module = f"langdit_plugin_{fingerprint({'': source})}"
        return Plugin(label=str(path), module=module, files={f"{module}.py": source})
    top = reference.partition(".")[0]
    found = (
        top.isidentifier()
        and top != "__main__"
        and (PathFinder.find_spec(top, [str(folder), str(Path.cwd())]) or find_spec(top))
    )
    if not found:
        raise InputError(f"there is no plugin module '{reference}'. Install it, or give the path of a .py file.")
    if found.submodule_search_locations:
        package = Path(next(iter(found.submodule_search_locations)))
        files = {file.relative_to(package.parent).as_posix(): _source(file) for file in sorted(package.rglob("*.py"))}
    else:
        files = {f"{top}.py": _source(Path(str(found.origin)))}
    if not files:
        raise InputError(f"the plugin module '{reference}' holds no Python source.")
    return Plugin(label=reference, module=reference, files=files)


def _deactivate(plugin: Plugin) -> None:
    registry.unregister(plugin.digest)
    top = plugin.module.partition(".")[0]
    for name in [name for name in sys.modules if name.partition(".")[0] == top]:
        del sys.modules[name]


def activate(plugin: Plugin) -> None:
    """Runs the plugin from a copy of the text that was fingerprinted, so that later edits cannot reach a run."""
    earlier = _ACTIVE.pop(plugin.label, None)
    if earlier is not None and earlier.digest != plugin.digest:
        _deactivate(earlier)
    _ACTIVE[plugin.label] = plugin
    if earlier is not None and earlier.digest == plugin.digest:
        return
    copy = Path(tempfile.mkdtemp(prefix="langdit-plugin-"))
    atexit.register(shutil.rmtree, copy, ignore_errors=True)
    for name, source in plugin.files.items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_bytes(source.encode())
    sys.path.insert(0, str(copy))
    token = loading.set(plugin.digest)
    try:
        importlib.import_module(plugin.module)
    except (Exception, SystemExit) as error:
        _deactivate(_ACTIVE.pop(plugin.label))
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if str(copy) in frame.filename]
        line = error.lineno if isinstance(error, SyntaxError) else next(reversed(lines), 1)
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"{plugin.label}:{line}: the plugin failed to load: {cause}") from None
    finally:
        loading.reset(token)
        sys.path.remove(str(copy))


def active_digests() -> set[str]:
    return {plugin.digest for plugin in _ACTIVE.values()}

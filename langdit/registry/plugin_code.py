"""Finding, fingerprinting and running the code of plugins."""

import ast
import atexit
import importlib
import io
import linecache
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from importlib.machinery import FileFinder, PathFinder, SourceFileLoader
from importlib.util import decode_source, find_spec
from pathlib import Path
from types import CodeType

from langdit.errors import InputError
from langdit.files import user_path
from langdit.registry.kinds import KINDS
from langdit.registry.table import Origin, Part, unregister
from langdit.values import Settings, fingerprint

loading: ContextVar["Plugin | None"] = ContextVar("loading", default=None)
"""The plugin whose code is running, so that its parts know their owner."""
_ACTIVE: dict[str, "Plugin"] = {}
"""The loaded plugins, by label."""
_EVER_RUN: set[str] = set()
"""The ids of all plugins that this process has run, since whatever one patched outlives it."""


class Plugin(Settings):
    """A plugin's source. It travels to workers as text, so they need not have it installed."""

    label: str
    """The file or module, as the user knows it."""
    module: str
    files: dict[str, str]
    """Source by relative path: one file, or every file of a module's top-level package."""
    folder: str | None = None
    """Where a module's files were read from."""
    group: tuple["Plugin", ...] = ()
    """If it needs other plugins of its sweep: those and itself, in the order of loading."""

    @property
    def digest(self) -> str:
        """The fingerprint of its source. A single file's name is left out, so that renaming it keeps its runs."""
        if len(self.files) > 1:
            return fingerprint(self.files)
        (source,) = self.files.values()
        return fingerprint({"": source})

    @property
    def id(self) -> str:
        """The digest with the module's name, which tells apart two modules of one package."""
        return f"{self.digest}/{self.module}"

    @property
    def package(self) -> str:
        """The name of its top-level package."""
        return self.module.partition(".")[0]

    def user_path(self, name: str) -> str:
        """The path at which the user keeps one of its files."""
        return self.label if self.folder is None else str(Path(self.folder, name))


def _source(path: Path) -> str:
    try:
        return decode_source(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the plugin {path}: {error.strerror}.") from None
    except (SyntaxError, UnicodeError):
        raise InputError(f"the plugin {path} is not valid UTF-8. Save it as UTF-8.") from None


def read_plugin(reference: str, folder: Path) -> Plugin:
    """Reads a plugin's source without running it. `reference` is a .py file from `folder`, or a module's name."""
    if reference.endswith(".py"):
        path = user_path(reference, folder)
        source = _source(path)
        module = f"langdit_plugin_{fingerprint({'': source})}"
        return Plugin(label=str(path), module=module, files={f"{module}.py": source})
    top = reference.partition(".")[0]
    found = None
    if top.isidentifier() and top != "__main__":
        found = PathFinder.find_spec(top, [str(folder), str(Path.cwd())]) or find_spec(top)
    if found is None:
        raise InputError(f"there is no plugin module '{reference}'. Install it, or give the path of a .py file.")
    if found.submodule_search_locations:
        package = Path(next(iter(found.submodule_search_locations)))
        home = package.parent
        files = {file.relative_to(home).as_posix(): _source(file) for file in sorted(package.rglob("*.py"))}
    else:
        home = Path(str(found.origin)).parent
        files = {f"{top}.py": _source(Path(str(found.origin)))}
    if not files:
        raise InputError(f"the plugin module '{reference}' holds no Python source.")
    return Plugin(label=reference, module=reference, files=files, folder=str(home))


def _imported_packages(plugin: Plugin) -> set[str]:
    names = []
    for source in plugin.files.values():
        with suppress(SyntaxError, ValueError):  # Loading reports it, with its line.
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Import):
                    names += [alias.name for alias in node.names]
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    names.append(node.module)
    return {name.partition(".")[0] for name in names}


def grouped(listed: Sequence[Plugin]) -> tuple[Plugin, ...]:
    """Fills in each plugin's `group`: the listed modules that it imports or shares a package with.

    A worker loads only some of a sweep's plugins, and needs those with each.
    """
    imports = {plugin.package: _imported_packages(plugin) for plugin in listed}

    def with_group(plugin: Plugin) -> Plugin:
        packages = [plugin.package]
        for package in packages:
            packages += [other for other in imports if other in imports[package] and other not in packages]
        group = {each.id: each for each in listed if each.package in packages}
        return plugin.model_copy(update={"group": tuple(group.values())}) if len(group) > 1 else plugin

    return tuple(map(with_group, listed))


def _deactivate(plugin: Plugin) -> None:
    unregister(plugin.digest)
    for name in [name for name in sys.modules if name.partition(".")[0] == plugin.package]:
        del sys.modules[name]


def deactivate_all() -> None:
    """Unloads every plugin, and forgets that any has run."""
    while _ACTIVE:
        _deactivate(_ACTIVE.popitem()[1])
    _EVER_RUN.clear()


def _private_copy(plugin: Plugin) -> Path:
    """Writes a folder to import the plugin from. Tracebacks still name the user's own paths."""
    copy = Path(tempfile.mkdtemp(prefix="langdit-plugin-"))
    atexit.register(shutil.rmtree, copy, ignore_errors=True)

    class Loader(SourceFileLoader):
        def get_code(self, fullname: str) -> CodeType:
            name = Path(self.path).relative_to(copy).as_posix()
            source = plugin.files[name]
            shown = plugin.user_path(name)
            # Without a time the entry stays, though the user's file is edited or is on another machine.
            linecache.cache[shown] = len(source), None, io.StringIO(source).readlines(), shown
            return compile(source, shown, "exec", dont_inherit=True)

    for name, source in plugin.files.items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_bytes(source.encode())
        for folder in (str(copy / parent) for parent in Path(name).parents):
            sys.path_importer_cache[folder] = FileFinder(folder, (Loader, [".py"]))
    return copy


def activate(plugins: Sequence[Plugin]) -> None:
    """Loads plugins, which registers their parts. It runs the fingerprinted text, so later edits reach no run."""
    asked = {plugin.id: plugin for plugin in plugins}
    for plugin in plugins:
        for member in plugin.group or (plugin,):
            _activate_alone(asked.get(member.id, member))


def _activate_alone(plugin: Plugin) -> None:
    for earlier in list(_ACTIVE.values()):
        if earlier.digest != plugin.digest and (earlier.label == plugin.label or earlier.package == plugin.package):
            _deactivate(_ACTIVE.pop(earlier.label))
    was_active = plugin.label in _ACTIVE
    _ACTIVE[plugin.label] = plugin
    if was_active and plugin.module in sys.modules:
        return
    _EVER_RUN.add(plugin.id)
    copy = _private_copy(plugin)
    sys.path.insert(0, str(copy))
    token = loading.set(plugin)
    try:
        importlib.import_module(plugin.module)
    except (Exception, SystemExit) as error:
        file, line = line_in_plugin(error) or (plugin.label, 1)
        _deactivate(_ACTIVE.pop(plugin.label))
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"{file}:{line}: the plugin failed to load: {cause}") from None
    finally:
        loading.reset(token)
        sys.path.remove(str(copy))


def activate_for_planning(plugins: Sequence[Plugin]) -> None:
    """Loads plugins, and undoes their changes to the environment, which every worker would inherit."""
    environment = dict(os.environ)
    try:
        activate(plugins)
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


def has_run_others_than(plugins: Sequence[Plugin]) -> bool:
    """Whether this process has ever run a plugin other than these and their groups."""
    return not _EVER_RUN.issubset(member.id for plugin in plugins for member in plugin.group or (plugin,))


def active_plugins(ids: Iterable[str]) -> list[Plugin]:
    """The loaded plugins with these ids."""
    by_id = {plugin.id: plugin for plugin in _ACTIVE.values()}
    return [by_id[each] for each in ids]


def active_digests() -> set[str]:
    """The digests of all loaded plugins."""
    return {plugin.digest for plugin in _ACTIVE.values()}


def innermost_line(frames: Sequence[traceback.FrameSummary]) -> tuple[str, int] | None:
    """The user's file and line of the last frame that is in a plugin, or None."""
    files = {plugin.user_path(name) for plugin in _ACTIVE.values() for name in plugin.files}
    for frame in reversed(frames):
        if frame.filename in files:
            return frame.filename, frame.lineno or 1
    return None


def line_in_plugin(error: BaseException) -> tuple[str, int] | None:
    """The user's file and line at which a plugin's code raised an error, or None."""
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, SyntaxError) and error.filename:
        frames.append(traceback.FrameSummary(error.filename, error.lineno, ""))
    return innermost_line(frames)


def _origins(parts: Iterable[Part]) -> dict[Origin, str]:
    return {part.origin: f"{KINDS[part.kind].label} '{part.name}'" for part in parts if part.origin}


def definitions(parts: Iterable[Part]) -> str:
    """Names each of these parts that is a plugin's, as in `file:line: the plugin's norm 'mine'`."""
    return ", or ".join(f"{origin.file}:{origin.line}: the plugin's {name}" for origin, name in _origins(parts).items())


def blame(error: BaseException, parts: Iterable[Part]) -> str:
    """Names the plugin's line that caused an error while these parts were in use. Empty if no plugin is involved.

    A wrong signature or shape fails outside the plugin's own code. Then the parts' definitions are named.
    """
    found = line_in_plugin(error)
    if found is None:
        return definitions(parts)
    file, line = found
    origins = _origins(parts)
    above = [origin for origin in origins if origin.file == file and origin.line <= line]
    if not above:
        return f"{file}:{line}: the plugin"
    nearest = max(above, key=lambda origin: origin.line)
    return f"{file}:{line}: the plugin's {origins[nearest]}"

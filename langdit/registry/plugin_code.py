"""Runs the code of plugins, and says which of their lines caused an error."""

import importlib
import io
import linecache
import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from importlib.machinery import FileFinder, ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import source_from_cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Literal, NamedTuple

from langdit.errors import InputError, first_line
from langdit.files import cache_folder, user_path
from langdit.registry import plugin_reads
from langdit.registry.kinds import KINDS
from langdit.registry.plugin import Fetch, Plugin, unpack
from langdit.registry.table import Origin, Part, unregister

Access = Literal["declared", "any", "in place"]
"""Which files a plugin may read. Only `declared` gives results that have an identity. With `in place`, its `__file__`
is the user's own file, and not the copy."""


class _Loaded(NamedTuple):
    plugin: Plugin
    copy: Path
    access: Access


loading: ContextVar[Plugin | None] = ContextVar("loading", default=None)
"""The plugin whose code is running, so that its parts know their owner."""
_ACTIVE: dict[str, _Loaded] = {}
"""The loaded plugins, by label."""
_EVER_RUN: set[str] = set()
"""The ids of all plugins that this process has run, since whatever one patched outlives it."""


def _how_to_declare(plugin: Plugin, file: str, from_source: str) -> str:
    reference = Path(plugin.label).name if plugin.folder is None else plugin.label
    return (
        f"Declare it in the sweep file, as in `plugins: [{{path: {reference}, files: [{file}]}}]`, and open the copy "
        f'that is sent with the plugin: `Path(__file__).parent / "{from_source}"`.'
    )


def _refuse_undeclared(loaded: _Loaded, source: str, path: Path) -> None:
    """Refuses a file that could change a plugin's results and leave its identity as it is."""
    for other, copy, _ in _ACTIVE.values():
        own = [user_path(f"./{name}", copy) for name in (*other.files, *other.data)]
        if any(path == file or path in file.parents for file in own):
            return
    plugin = loaded.plugin
    if cache_folder().resolve() / "plugins" in path.parents:
        meant = user_path(os.path.relpath(path, loaded.copy), plugin.home)
    elif plugin_reads.is_installed(path) or (plugin_reads.is_cached(path) and not plugin_reads.is_cached(plugin.home)):
        return
    else:
        meant = path
    if not meant.exists():  # What is only in the copy, the plugin has written there itself.
        return
    if path.suffix == ".pyc" and path.parent.name == "__pycache__":
        meant = Path(source_from_cache(str(meant)))
    if meant.suffix == ".py":
        raise InputError(
            f"it loads the module {meant}, which is no part of its identity. List that file under `plugins`, and "
            "import it by its name with an import statement."
        )
    name = written = os.path.relpath(meant, plugin.home)
    if meant == path and plugin.home not in path.parents:
        name = path.name
        written = str(path)
    advice = _how_to_declare(plugin, written, os.path.relpath(loaded.copy / name, Path(source).parent))
    raise InputError(f"it reads {meant}, which is no part of its identity. {advice}")


class PluginFinder:
    """Has Python import the packages of the loaded plugins from their copies."""

    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> ModuleSpec | None:
        """Finds a top-level module, as an entry of `sys.meta_path` does."""
        for plugin, copy, _ in _ACTIVE.values():
            if plugin.package == name and (spec := PathFinder.find_spec(name, [str(copy)])):
                if spec.submodule_search_locations is not None:  # A namespace package would search `sys.path` again.
                    spec.submodule_search_locations = [str(copy / name)]
                return spec
        return None


def _make_importable(loaded: _Loaded) -> None:
    """Has the plugin's modules run from their fingerprinted text. Tracebacks still name the user's own paths."""
    plugin, copy, access = loaded

    class Loader(SourceFileLoader):
        def get_code(self, fullname: str) -> CodeType:
            name = Path(self.path).relative_to(copy).as_posix()
            source = plugin.files[name]
            shown = plugin.user_path(name)
            # Without a time the entry stays, though the user's file is edited or is on another machine.
            linecache.cache[shown] = len(source), None, io.StringIO(source).readlines(), shown
            return compile(source, shown, "exec", dont_inherit=True)

        def exec_module(self, module: ModuleType) -> None:
            if access == "in place":
                module.__file__ = plugin.user_path(Path(self.path).relative_to(copy).as_posix())
            token = loading.set(None if plugin.use == "borrowed" else loading.get())
            try:
                super().exec_module(module)
            finally:
                loading.reset(token)

    for name in plugin.files:
        for folder in (str(copy / parent) for parent in Path(name).parents):
            sys.path_importer_cache[folder] = FileFinder(folder, (Loader, [".py"]))
        if access == "declared":
            plugin_reads.start_watching()
            plugin_reads.watched[str(copy / name)] = partial(_refuse_undeclared, loaded)
    if PluginFinder not in sys.meta_path:
        sys.meta_path.insert(0, PluginFinder)


def _forget_modules(package: str) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        del sys.modules[name]


def _deactivate(label: str) -> None:
    plugin, copy, _ = _ACTIVE.pop(label)
    unregister(plugin.digest)
    _forget_modules(plugin.package)
    for name in plugin.files:
        plugin_reads.watched.pop(str(copy / name), None)


def deactivate_all() -> None:
    """Unloads every plugin, and forgets that any has run."""
    for label in list(_ACTIVE):
        _deactivate(label)
    _EVER_RUN.clear()


def activate(plugins: Sequence[Plugin], fetch: Fetch | None = None, access: Access = "declared") -> None:
    """Loads plugins, which registers their parts. It runs the fingerprinted text, so later edits reach no run."""
    asked = {plugin.id: plugin for plugin in plugins}
    for plugin in plugins:
        members = [asked.get(member.id, member) for member in plugin.members]
        for member in members:
            _add(_Loaded(member, unpack(member, fetch), access))
        for member in members:
            if member.use == "listed":
                _run(member)


def _add(loaded: _Loaded) -> None:
    plugin = loaded.plugin
    for label, earlier in list(_ACTIVE.items()):
        is_unchecked = loaded.access == "declared" and earlier.access != "declared"
        is_stale = earlier.plugin.digest != plugin.digest or is_unchecked
        if is_stale and (label == plugin.label or earlier.plugin.package == plugin.package):
            _deactivate(label)
    same = [earlier for earlier in _ACTIVE.values() if earlier.plugin.package == plugin.package]
    if same:
        loaded = same[0]._replace(plugin=plugin)
    else:
        _forget_modules(plugin.package)  # The user's program may have imported it, and perhaps before an edit.
        _make_importable(loaded)
    _ACTIVE[plugin.label] = loaded
    _EVER_RUN.add(plugin.id)


def _run(plugin: Plugin) -> None:
    token = loading.set(plugin)
    try:
        importlib.import_module(plugin.module)
    except (Exception, SystemExit) as error:
        file, line = line_in_plugin(error) or (plugin.label, 1)
        cause = explained(error)
        _deactivate(plugin.label)
        raise InputError(f"{file}:{line}: the plugin failed to load: {cause}") from None
    finally:
        loading.reset(token)


def activate_for_planning(plugins: Sequence[Plugin], fetch: Fetch | None) -> None:
    """Loads plugins, and undoes their changes to the environment, which every worker would inherit."""
    environment = dict(os.environ)
    try:
        activate(plugins, fetch)
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


def has_run_others_than(plugins: Sequence[Plugin]) -> bool:
    """Whether this process has ever run a plugin other than these and their groups."""
    return not _EVER_RUN.issubset(member.id for plugin in plugins for member in plugin.members)


def active_plugins(ids: Iterable[str]) -> list[Plugin]:
    """The loaded plugins with these ids."""
    by_id = {loaded.plugin.id: loaded.plugin for loaded in _ACTIVE.values()}
    return [by_id[each] for each in ids]


def active_digests() -> set[str]:
    """The digests of all loaded plugins."""
    return {loaded.plugin.digest for loaded in _ACTIVE.values()}


def explained(error: BaseException) -> str:
    """An error in one line. If a plugin has missed a file, it says how to declare one."""
    if isinstance(error, InputError):
        return str(error)
    cause = f"{type(error).__name__}: {first_line(error)}"
    # Libraries that are written in Rust have no type for it.
    if (found := line_in_plugin(error)) and (isinstance(error, FileNotFoundError) or "(os error 2)" in cause):
        plugin = next(each for each, _, _ in _ACTIVE.values() if found[0] in map(each.user_path, each.files))
        advice = _how_to_declare(plugin, "FILE", "FILE")
        return f"{cause.rstrip('.')}. A plugin has only the files that it declares. {advice}"
    return cause


def innermost_line(frames: Sequence[traceback.FrameSummary]) -> tuple[str, int] | None:
    """The user's file and line of the last frame that is in a plugin, or None."""
    files = {plugin.user_path(name) for plugin, _, _ in _ACTIVE.values() for name in plugin.files}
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

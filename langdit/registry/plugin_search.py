"""Finds and reads all that a plugin is made of, without running it: its source, its helper modules and its files."""

import ast
import glob
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from importlib.util import decode_source
from pathlib import Path

from langdit.errors import InputError
from langdit.files import file_digest, user_path
from langdit.registry.kinds import KINDS
from langdit.registry.plugin import DeclaredFile, Plugin
from langdit.registry.plugin_code import PluginFinder
from langdit.registry.plugin_reads import is_installed

_NEVER_TRUE = ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING")


class NoModuleError(InputError):
    """No module of a name has any source."""


def _source(path: Path) -> str:
    try:
        return decode_source(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the plugin {path}: {error.strerror}.") from None
    except (SyntaxError, UnicodeError):
        raise InputError(f"the plugin {path} is not valid UTF-8. Save it as UTF-8.") from None


def _importable(name: str) -> ModuleSpec | None:
    """Where Python would import a top-level module from, were it neither imported yet nor a plugin."""
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not PluginFinder)
    return next(filter(None, specs), None)


def _location(spec: ModuleSpec) -> Path:
    return user_path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))


def _read_source(reference: str, folder: Path) -> Plugin:
    if reference.endswith(".py"):
        path = user_path(reference, folder)
        return Plugin(label=str(path), module=path.stem, files={path.name: _source(path)})  # `with_data` renames it.
    top = reference.partition(".")[0]
    found = None
    if top.isidentifier() and top != "__main__":
        found = PathFinder.find_spec(top, [str(folder), str(Path.cwd())]) or _importable(top)
    if found is None:
        raise NoModuleError(f"there is no plugin module '{reference}'. Install it, or give the path of a .py file.")
    location = _location(found)
    if found.submodule_search_locations:
        sources = sorted(location.rglob("*.py"))
        files = {file.relative_to(location.parent).as_posix(): _source(file) for file in sources}
    else:
        files = {f"{top}.py": _source(location)} if location.suffix == ".py" else {}
    if not files:
        raise NoModuleError(f"the plugin module '{reference}' holds no Python source.")
    return Plugin(label=reference, module=reference, files=files, folder=str(location.parent))


def _files_at(path: Path) -> list[Path]:
    """The file, or all that the folder holds, without what tools leave there."""
    if not path.is_dir():
        return [path]
    names = sorted(glob.glob("**", root_dir=path, recursive=True))  # noqa: PTH207  Unlike `rglob`, it follows links.
    return [path / name for name in names if not (path / name).is_dir() and "__pycache__" not in Path(name).parts]


def _declared(written: Sequence[str], folder: Path, home: Path) -> dict[str, DeclaredFile]:
    """Fingerprints files and folders. Each keeps its place from `home`, where the plugin is."""
    declared: dict[str, DeclaredFile] = {}
    for each in written:
        places = user_path(each, folder), user_path(each, home)
        path = next((place for place in places if place.exists()), places[0])
        # Its place from the plugin would differ between machines, and with it the identity.
        is_elsewhere = each.startswith(("/", "~")) and home not in path.parents
        for file in _files_at(path):
            name = os.path.relpath(file, path.parent if is_elsewhere else home)
            try:
                found = DeclaredFile(sha256=file_digest(file), path=str(file))
            except OSError as error:
                raise InputError(f"cannot read the plugin's file {file}: {error.strerror}.") from None
            if declared.setdefault(name, found) != found:
                raise InputError(f"{file} and {declared[name].path} would both be the plugin's {name}. Rename one.")
    return declared


def read_plugin(reference: str, folder: Path, declared: Sequence[str] = ()) -> Plugin:
    """Reads a plugin with its `declared` files. `reference` is a .py file from `folder`, or a module's name."""
    plugin = _read_source(reference, folder)
    return plugin.with_data(_declared(declared, folder, plugin.home))


def _nodes(source: str) -> Iterator[ast.AST]:
    """The nodes of a source, without the blocks that never run when it is imported."""
    with suppress(SyntaxError, ValueError):  # Loading reports it, with its line.
        for statement in ast.parse(source).body:
            never_runs = isinstance(statement, ast.If) and ast.unparse(statement.test) in _NEVER_TRUE
            for part in statement.orelse if isinstance(statement, ast.If) and never_runs else [statement]:
                yield from ast.walk(part)


def _imported_packages(plugin: Plugin) -> list[str]:
    names = []
    for source in plugin.files.values():
        for node in _nodes(source):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    return sorted({name.partition(".")[0] for name in names})


def _registered(source: str) -> set[tuple[str, str]]:
    """The kinds and names of the parts that a source registers, as far as its text shows them."""
    nodes = list(_nodes(source))
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    constants = {ast.unparse(node.targets[0]): ast.unparse(node.value) for node in assignments}
    decorators = [each for node in nodes for each in getattr(node, "decorator_list", ())]
    found = set()
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        owner, _, kind = ast.unparse(call.func).rpartition(".")
        names = [*call.args[:1], *(each.value for each in call.keywords if each.arg == "name")]
        if kind in KINDS and names and (call in decorators or owner.endswith("plugins")):
            found.add((kind, constants.get(ast.unparse(names[0]), ast.unparse(names[0]))))
    return found


def _has_rival_parts(plugin: Plugin) -> bool:
    """Whether two modules of its package register a part of one name, so that it matters which of them is listed."""
    registered = [part for source in plugin.files.values() for part in _registered(source)]
    return len(set(registered)) < len(registered)


def _is_a_library(location: Path) -> bool:
    """A package with compiled modules counts as installed wherever it is, since it cannot be sent as text."""
    return is_installed(location / "__init__.py") or any(location.rglob(f"*{EXTENSION_SUFFIXES[-1]}"))


def _unlisted_helper(
    name: str, importer: Plugin, listed: Sequence[Plugin], read: Callable[[str, Path], Plugin]
) -> Plugin | None:
    """The user's own module that an import means. None for an installed library, or for what cannot be found."""
    found = _importable(name)
    if name in sys.stdlib_module_names or (found and _is_a_library(_location(found))):
        return None
    for other in listed:
        if other.folder is None and Path(other.label).stem == name:
            (source,) = other.files.values()
            files = {f"{name}.py": source}
            return Plugin(label=name, module=name, files=files, folder=str(other.home), data=other.data, use="borrowed")
    try:
        return read(name, importer.home).model_copy(update={"use": "imported"})
    except NoModuleError:
        return None


def grouped(listed: Sequence[Plugin], read: Callable[[str, Path], Plugin] = read_plugin) -> tuple[Plugin, ...]:
    """Completes each plugin with what it needs, since a worker loads only some of a sweep's plugins.

    That is the user's own modules that it imports, listed or not, and the listed modules of its package. `read` is
    `read_plugin`, or gives a study's copy.
    """
    modules = []
    for plugin in listed:
        # A package, or a file that is listed twice, is loaded once, with all that is declared for it.
        same = [other for other in listed if (other.home, other.source_digest) == (plugin.home, plugin.source_digest)]
        modules.append(plugin.with_data({name: file for other in same for name, file in other.data.items()}))
    imports: dict[str, list[str]] = {}
    for module in modules:  # It grows by the helpers that are found.
        imports[module.package] = _imported_packages(module)
        for name in imports[module.package]:
            is_known = any(other.package == name for other in modules)
            if not is_known and (helper := _unlisted_helper(name, module, modules, read)):
                modules.append(helper)

    def needed_by(module: Plugin) -> list[str]:
        packages = [module.package]
        for package in packages:
            packages += [other for other in imports[package] if other in imports and other not in packages]
        return packages

    def with_helpers(module: Plugin) -> Plugin:
        helpers = {other.package: other.digest for other in modules if other.package in needed_by(module)[1:]}
        if len(module.files) > 1 and _has_rival_parts(module):
            helpers |= {other.module: other.digest for other in modules if other.package == module.package}
        return module.model_copy(update={"helpers": helpers})

    members = [with_helpers(module) for module in modules]

    def with_group(plugin: Plugin) -> Plugin:
        group = {each.id: each for each in members if each.package in needed_by(plugin)}
        return plugin.model_copy(update={"group": tuple(group.values())}) if len(group) > 1 else plugin

    return tuple(map(with_group, members[: len(listed)]))

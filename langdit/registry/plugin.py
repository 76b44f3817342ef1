"""A plugin as it is fingerprinted, stored and sent, and its copy in this machine's cache."""

import shutil
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from langdit.errors import InputError
from langdit.files import cache_folder, file_digest, user_path
from langdit.values import Settings, fingerprint

STORED_FILES = "plugins/files"
"""The folder in which a workspace or a checkpoint holds the files that plugins declare, and starting weights."""
Fetch = Callable[[str, Path], None]
"""Copies a file of a workspace or a checkpoint to a local path."""


class DeclaredFile(Settings):
    """A file that a plugin reads or a run starts from. It is stored under its checksum, and never sent in a message."""

    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    path: str
    """Where the user keeps it."""

    @property
    def stored_at(self) -> str:
        """Its path in a workspace or a checkpoint."""
        return f"{STORED_FILES}/{self.sha256}"


class Plugin(Settings):
    """A plugin's source. It travels to workers as text, so they need not have it installed."""

    label: str
    """The file or module, as the user knows it."""
    module: str
    files: dict[str, str]
    """Source by relative path: one file, or every file of a module's top-level package."""
    folder: str | None = None
    """Where a module's files were read from."""
    data: dict[str, DeclaredFile] = {}  # noqa: RUF012
    """The files that it declares, by their path from `home`."""
    helpers: dict[str, str] = {}  # noqa: RUF012
    """The digests of the user's other modules that decide what it does, by name."""
    group: tuple["Plugin", ...] = ()
    """If it needs other modules: those and itself, in the order of loading."""
    use: Literal["listed", "imported", "borrowed"] = "listed"
    """A module that is not listed runs only when it is imported. One that is listed as a file, and imported by its
    name, is `borrowed`: it registers no part a second time."""

    @property
    def source_digest(self) -> str:
        """The fingerprint of its source. A single file's name is left out, so that renaming it keeps its runs."""
        if len(self.files) > 1:
            return fingerprint(self.files)
        (source,) = self.files.values()
        return fingerprint({"": source})

    @property
    def digest(self) -> str:
        """The fingerprint of its source, its declared files and its helpers."""
        if not self.data and not self.helpers:
            return self.source_digest
        checksums = {name: file.sha256 for name, file in self.data.items()}
        return fingerprint({"source": self.source_digest, "data": checksums, "helpers": self.helpers})

    @property
    def id(self) -> str:
        """The digest with the module's name, which tells apart two modules of one package."""
        return f"{self.digest}/{self.module}"

    @property
    def package(self) -> str:
        """The name of its top-level package."""
        return self.module.partition(".")[0]

    @property
    def members(self) -> tuple["Plugin", ...]:
        """The plugin with all the modules that it needs."""
        return self.group or (self,)

    @property
    def home(self) -> Path:
        """The user's folder that holds its file or its top-level package."""
        return Path(self.label).parent if self.folder is None else Path(self.folder)

    def user_path(self, name: str) -> str:
        """The path at which the user keeps one of its files."""
        return self.label if self.folder is None else str(Path(self.folder, name))

    def with_data(self, data: Mapping[str, DeclaredFile]) -> "Plugin":
        """The plugin with these declared files. A file's module is named by them too, as Python loads a name once."""
        plugin = self.model_copy(update={"data": dict(data)})
        if self.folder is not None:
            return plugin
        (source,) = self.files.values()
        module = f"langdit_plugin_{plugin.digest}"
        return plugin.model_copy(update={"module": module, "files": {f"{module}.py": source}})


def _put(target: Path, write: Callable[[Path], object], is_right: Callable[[Path], bool]) -> bool:
    """Makes sure that a file is there and right. Other processes may be reading it, or writing it too."""
    if target.is_file() and is_right(target):
        return True
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        write(draft)
        if not is_right(draft):
            return False
        draft.replace(target)
        return True
    finally:
        draft.unlink(missing_ok=True)


def _put_declared(file: DeclaredFile, target: Path, fetch: Fetch | None) -> None:
    sources = [partial(fetch, file.stored_at)] if fetch else []
    for write in (*sources, partial(shutil.copyfile, file.path)):
        with suppress(FileNotFoundError):
            if _put(target, write, lambda path: file_digest(path) == file.sha256):
                return
    raise InputError(f"the plugin's file {file.path} has changed or is gone, and no copy of it is whole. Restore it.")


def _put_source(source: bytes, target: Path) -> None:
    _put(target, lambda path: path.write_bytes(source), lambda path: path.read_bytes() == source)


def unpack(plugin: Plugin, fetch: Fetch | None = None) -> Path:
    """Gives the folder in this machine's cache that stands for the plugin's `home`, and holds just what it declares.

    A declared file that is not there yet comes from `fetch`, or else from the user's own.
    """
    levels_above = max((Path(name).parts.count("..") for name in plugin.data), default=0)
    contents = fingerprint(plugin.files | {name: file.sha256 for name, file in plugin.data.items()})
    copy = cache_folder().resolve().joinpath("plugins", contents, *["_"] * levels_above)
    try:
        for name, source in plugin.files.items():
            _put_source(source.encode(), copy / name)
    except OSError as error:
        advice = "Set LANGDIT_CACHE to a folder that can be written."
        raise InputError(f"cannot copy the plugin {plugin.label} to {copy}: {error.strerror}. {advice}") from None
    for name, file in plugin.data.items():
        _put_declared(file, user_path(f"./{name}", copy), fetch)
    return copy

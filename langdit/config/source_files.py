"""The files that a command reads its sweeps from. They are kept with its study, which can then do without them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, Field

from langdit.config.yaml_file import parse_document, read_source
from langdit.errors import InputError
from langdit.files import user_path
from langdit.registry.plugin_code import Plugin, read_plugin

DICTIONARY = "<dictionary>"
"""The reference to a sweep that was given in Python."""


class SourceFiles(BaseModel):
    """Gives what it holds, and reads and remembers anything else."""

    folder: Path = Field(default_factory=Path.cwd)
    """Where the command was given."""
    paths: dict[str, Path] = {}
    """The file that each reference meant."""
    texts: dict[Path, str] = {}
    plugins: dict[str, Plugin] = {}
    plugin_places: dict[str, tuple[str, Path]] = {}

    def _key(self, kind: str, reference: str, folder: Path) -> str:
        return f"{kind} {reference} from {user_path(folder, self.folder)}"

    def find(self, kind: str, reference: str, folder: Path, search: Callable[[str, Path], Path]) -> Path:
        key = self._key(kind, reference, folder)
        if key in self.paths:
            return self.paths[key]
        found = search(reference, folder)
        self.paths[key] = user_path(found)
        return found

    def hold_sweep(self, document: Mapping[str, Any]) -> None:
        path = self.paths[self._key("sweep", DICTIONARY, Path())] = self.folder / DICTIONARY
        self.texts[path] = yaml.safe_dump({**document, "name": document.get("name", "sweep")}, sort_keys=False)

    def edited(self) -> list[str]:
        """The files that are still there, and no longer as they are held."""
        found = []
        for path, text in self.texts.items():
            with suppress(InputError, OSError):
                found += [str(path)] if read_source(path) != text else []
        for key, plugin in self.plugins.items():
            with suppress(InputError, OSError):
                found += [plugin.label] if read_plugin(*self.plugin_places[key]).digest != plugin.digest else []
        return found

    def document(self, path: Path) -> dict[str, Any]:
        if (key := user_path(path)) not in self.texts:
            self.texts[key] = read_source(path)
        return parse_document(self.texts[key], path)

    def plugin(self, reference: str, folder: Path) -> Plugin:
        if (key := self._key("plugin", reference, folder)) not in self.plugins:
            self.plugin_places[key] = reference, user_path(folder)
            self.plugins[key] = read_plugin(reference, folder)
        return self.plugins[key]

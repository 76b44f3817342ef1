"""The files that a command reads its sweeps from. They are kept with its study, which can then do without them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, Field, PrivateAttr

from langdit.config.stored_weights import StoredWeights
from langdit.config.yaml_file import parse_document, read_source
from langdit.errors import InputError
from langdit.files import file_digest, user_path
from langdit.registry.plugin import Fetch, Plugin
from langdit.registry.plugin_search import read_plugin

DICTIONARY = "<dictionary>"
"""The reference to a sweep that was given in Python."""


class SourceFiles(BaseModel):
    """Copies of sweep files, scale files and plugins. Whatever it lacks is read from disk, and then kept."""

    folder: Path = Field(default_factory=Path.cwd)
    """Where the command was given."""
    paths: dict[str, Path] = {}
    """The file that each reference meant."""
    texts: dict[Path, str] = {}
    """The text of each sweep and scale file."""
    plugins: dict[str, Plugin] = {}
    plugin_places: dict[str, tuple[str, Path]] = {}
    """The reference and folder from which each plugin was read."""
    declared: dict[str, tuple[str, ...]] = {}
    """The files and folders that were declared for each plugin that has any, as they were written."""
    weights: dict[Path, StoredWeights] = {}
    """What each path of `train.init_from` held."""
    _fetch: Fetch | None = PrivateAttr(None)
    _earlier_weights: dict[Path, StoredWeights] = PrivateAttr(default_factory=dict)

    @property
    def fetch(self) -> Fetch | None:
        """Gets the declared files of a stored study, which are too large for its record."""
        return self._fetch

    def fetch_from(self, download: Fetch) -> None:
        """Says where the declared files are stored."""
        if self.declared:
            self._fetch = lambda path, target: download(path, target)  # A copy of this must not copy the store.

    def _key(self, kind: str, reference: str, folder: Path) -> str:
        return f"{kind} {reference} from {user_path(folder, self.folder)}"

    def find(self, kind: str, reference: str, folder: Path, search: Callable[[str, Path], Path]) -> Path:
        """The path that a reference to a sweep or scale means. `search` finds it the first time."""
        key = self._key(kind, reference, folder)
        if key in self.paths:
            return self.paths[key]
        found = search(reference, folder)
        self.paths[key] = user_path(found)
        return found

    def hold_sweep(self, document: Mapping[str, Any]) -> None:
        """Keeps a sweep that was given as a dictionary, as if it were a file called `DICTIONARY`."""
        path = self.folder / DICTIONARY
        self.paths[self._key("sweep", DICTIONARY, Path())] = path
        self.texts[path] = yaml.safe_dump({**document, "name": document.get("name", "sweep")}, sort_keys=False)

    def edited(self) -> list[str]:
        """The files that still exist, and now differ from their copies."""
        found = []
        for path, text in self.texts.items():
            with suppress(InputError, OSError):
                if read_source(path) != text:
                    found.append(str(path))
        for key, plugin in self.plugins.items():
            with suppress(InputError, OSError):
                if read_plugin(*self.plugin_places[key]).source_digest != plugin.source_digest:
                    found.append(plugin.label)
            with suppress(InputError, OSError):
                now = read_plugin(*self.plugin_places[key], self.declared.get(key, ())).data
                found += [file.path for name, file in now.items() if plugin.data.get(name) != file]
        for stored in self.weights.values():
            with suppress(OSError):
                if file_digest(Path(stored.file.path)) != stored.file.sha256:
                    found.append(stored.file.path)
        return list(dict.fromkeys(found))

    def remember_weights_of(self, earlier: "SourceFiles") -> None:
        """Lets another study's starting weights stand in for files that are gone. The workspace has their copies."""
        self._earlier_weights |= earlier.weights

    @property
    def known_weights(self) -> list[Path]:
        """The paths at which weights are known, whether or not they are still there."""
        return [*self.weights, *self._earlier_weights]

    def stored_weights(self, path: Path, read: Callable[[Path], StoredWeights]) -> StoredWeights:
        """The weights that a path of `train.init_from` means. `read` describes them the first time."""
        if path not in self.weights:
            is_gone = path in self._earlier_weights and not path.exists()
            self.weights[path] = self._earlier_weights[path] if is_gone else read(path)
        return self.weights[path]

    def document(self, path: Path) -> dict[str, Any]:
        """The parsed YAML of a sweep or scale file."""
        key = user_path(path)
        if key not in self.texts:
            self.texts[key] = read_source(path)
        return parse_document(self.texts[key], path)

    def plugin(self, reference: str, folder: Path, declared: Sequence[str] = ()) -> Plugin:
        """The plugin that a file in `folder` lists or imports, with the files that are `declared` for it."""
        key = self._key("plugin", f"{reference} with {list(declared)}" if declared else reference, folder)
        if key not in self.plugins:
            self.plugins[key] = read_plugin(reference, folder, declared)
            self.plugin_places[key] = reference, user_path(folder)
            if declared:
                self.declared[key] = tuple(declared)
        return self.plugins[key]

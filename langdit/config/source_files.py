"""The files that a command reads its sweeps from. They are kept with its study, which can then do without them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel, Field, PrivateAttr

from langdit.config.stored_weights import StoredWeights
from langdit.config.yaml_file import parse_document, read_source
from langdit.errors import InputError
from langdit.files import file_digest, user_path
from langdit.registry.plugin import DeclaredFile, Fetch, Plugin
from langdit.registry.plugin_search import read_plugin
from langdit.values import Settings

DICTIONARY = "<dictionary>"
"""The reference to a sweep that was given in Python."""
INPUT = "input"
"""The kind of a reference to a corpus, scorer or other input. Only a relocated study has those in `paths`."""
STUDY_ROOT = "/study"
"""Starts the paths that stand for a study's files in a pack, or under `ladder: STUDY`. No machine has them."""


def is_placeholder(path: str | Path) -> bool:
    """Whether a path only stands for one of a study's files."""
    return str(path).startswith(f"{STUDY_ROOT}/")


class StudyOptions(Settings):
    """The options of the study that a sweep takes its ladder from."""

    scale: str | None
    seeds: str | None
    assignments: tuple[str, ...]
    folder: Path
    """Where its command was given."""


class BaseStudy(NamedTuple):
    """What `ladder: STUDY` takes from a study."""

    path: Path
    """Its sweep file, among the `sources`."""
    sources: "SourceFiles"
    options: StudyOptions
    file_hashes: Mapping[str, str]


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
    outside: dict[Path, DeclaredFile] = {}
    """What each file of `outside` held."""
    bases: dict[Path, StudyOptions] = {}
    """For the sweep file of each study that `ladder` names, that study's options."""
    moved: dict[str, str] = {}
    """For a corpus, tokenizer or scorer that is not where it was, a path that has the same contents."""
    file_hashes: dict[str, str] = {}
    """The content hashes of the places that have `moved`, and of all that a study under `ladder` reads."""
    is_trusted: bool = True
    """False if it came from a pack with plugins, until the user has said that those may run."""
    _fetch: Fetch | None = PrivateAttr(None)
    _find_study: Callable[[str], BaseStudy | None] | None = PrivateAttr(None)
    _earlier_weights: dict[Path, StoredWeights] = PrivateAttr(default_factory=dict)
    _earlier_outside: dict[Path, DeclaredFile] = PrivateAttr(default_factory=dict)

    @property
    def fetch(self) -> Fetch | None:
        """Gets the declared files of a stored study, which are too large for its record."""
        return self._fetch

    def fetch_from(self, download: Fetch) -> None:
        """Says where the declared files are stored."""
        if self.declared:
            self._fetch = lambda path, target: download(path, target)  # A copy of this must not copy the store.

    def find_studies_with(self, find_study: Callable[[str], BaseStudy | None]) -> None:
        """Says how to get the study that `ladder` may name."""
        self._find_study = find_study

    def key(self, kind: str, reference: str, folder: Path) -> str:
        """What `paths` and `plugins` call a reference that a file in `folder` makes."""
        return f"{kind} {reference} from {user_path(folder, self.folder)}"

    def find(self, kind: str, reference: str, folder: Path, search: Callable[[str, Path], Path]) -> Path:
        """The path that a reference to a sweep or scale means. `search` finds it the first time."""
        key = self.key(kind, reference, folder)
        if key in self.paths:
            return self.paths[key]
        found = search(reference, folder)
        self.paths[key] = user_path(found)
        return found

    def take_study(self, name: str) -> Path | None:
        """Adds the copies of the study of this name, if there is one, and gives the path of its sweep file."""
        base = self._find_study(name) if self._find_study else None
        if base is None:
            return None
        for field in ("paths", "texts", "plugins", "plugin_places", "declared", "weights", "bases", "file_hashes"):
            getattr(self, field).update(getattr(base.sources, field))
        self.bases[base.path] = base.options
        self.is_trusted = self.is_trusted and base.sources.is_trusted
        self._fetch = self._fetch or base.sources.fetch
        self.file_hashes |= base.file_hashes
        return base.path

    @property
    def remembered(self) -> dict[str, str]:
        """The entries of `ContentHasher.found` that let files which it knows of be gone."""
        places = [f"train.init_from.path:{path}" for path in (*self.weights, *self._earlier_weights)]
        places += [f"outside:{path}" for path in (*self.outside, *self._earlier_outside)]
        return self.file_hashes | dict.fromkeys(places, "")

    def hold_sweep(self, document: Mapping[str, Any]) -> None:
        """Keeps a sweep that was given as a dictionary, as if it were a file called `DICTIONARY`."""
        path = self.folder / DICTIONARY
        self.paths[self.key("sweep", DICTIONARY, Path())] = path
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
        for file in (*(stored.file for stored in self.weights.values()), *self.outside.values()):
            with suppress(OSError):
                if file_digest(Path(file.path)) != file.sha256:
                    found.append(file.path)
        return list(dict.fromkeys(found))

    def remember_files_of(self, earlier: "SourceFiles") -> None:
        """Lets another study's weights and outside samples stand in for files that are gone. They are stored."""
        self._earlier_weights |= earlier.weights
        self._earlier_outside |= earlier.outside

    def stored_weights(self, path: Path, read: Callable[[Path], StoredWeights]) -> StoredWeights:
        """The weights that a path of `train.init_from` means. `read` describes them the first time."""
        if path not in self.weights:
            is_gone = path in self._earlier_weights and not path.exists()
            self.weights[path] = self._earlier_weights[path] if is_gone else read(path)
        return self.weights[path]

    def outside_file(self, path: Path) -> DeclaredFile:
        """The file of samples that a path of `outside` means."""
        if path in self._earlier_outside and not path.exists():
            self.outside.setdefault(path, self._earlier_outside[path])
        if path not in self.outside:
            try:
                self.outside[path] = DeclaredFile(sha256=file_digest(path), path=str(path))
            except OSError as error:
                raise InputError(f"cannot read {path}: {error.strerror}.") from None
        return self.outside[path]

    def document(self, path: Path) -> dict[str, Any]:
        """The parsed YAML of a sweep or scale file."""
        key = user_path(path)
        if key not in self.texts:
            self.texts[key] = read_source(path)
        return parse_document(self.texts[key], path)

    def plugin(self, reference: str, folder: Path, declared: Sequence[str] = ()) -> Plugin:
        """The plugin that a file in `folder` lists or imports, with the files that are `declared` for it."""
        if not self.is_trusted:
            raise InputError(
                "the study came from a pack, and its plugins run only once you trust them. Read them in the pack's "
                "folder files/, and then give --trust-stored-plugins to `langdit sweep run`."
            )
        key = self.key("plugin", f"{reference} with {list(declared)}" if declared else reference, folder)
        if key not in self.plugins:
            self.plugins[key] = read_plugin(reference, folder, declared)
            self.plugin_places[key] = reference, user_path(folder)
            if declared:
                self.declared[key] = tuple(declared)
        return self.plugins[key]

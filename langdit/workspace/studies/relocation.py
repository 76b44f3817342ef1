"""A study without the paths of its machine, as a pack holds it and as `ladder: STUDY` reads it.

Each folder gets a number, so `/home/me/idea/corpus.txt` may become `/study/3fa9c1d2/1/corpus.txt`. A study finds its
files by looking their references up, so it plans as before. Nothing that is part of an identity is changed.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from langdit.config.layers import parse_overrides
from langdit.config.source_files import INPUT, STUDY_ROOT, SourceFiles
from langdit.credentials import without_credentials
from langdit.files import user_path
from langdit.workspace.studies.record import Request, Study

_OF_IDENTITY = ("identity", "files", "options", "sampler_options")
"""The fields that fingerprints are taken of. `files` is a plugin's source."""
_PIECE = r"/[\w.@+%*-]*[\w*]"
_START = r"(?<![\w./~*-])"
ANY_PATH = re.compile(rf"{_START}(?:~|{_PIECE})(?:{_PIECE})+")
"""An absolute path in a sentence, as far as one can be told without knowing it."""


def _strings(value: Any, of_identity: bool, is_inside: bool = False) -> Iterator[str]:
    """The keys and texts of plain data: either those that are part of an identity, or the others."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _strings(key, of_identity, is_inside)
            if key in ("options", "sampler_options") and isinstance(item, str):
                with suppress(ValueError):
                    item = json.loads(item)
            yield from _strings(item, of_identity, is_inside or key in _OF_IDENTITY)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item, of_identity, is_inside)
    elif isinstance(value, str) and is_inside == of_identity:
        yield value


def _scalars(text: str) -> list[yaml.ScalarToken]:
    return [token for token in yaml.scan(text, yaml.SafeLoader) if isinstance(token, yaml.ScalarToken)]


def _written_values(request: Request) -> Iterator[tuple[str, Path]]:
    """Every value of a request's files and options, with the folder from which it would start as a path."""
    sources = request.sources
    for path, text in sources.texts.items():
        yield from ((token.value, path.parent) for token in _scalars(text))
    layer = parse_overrides(request.overrides.assignments, sources.folder)
    yield from ((value, sources.folder) for value in _strings([each.value for each in layer.values()], False))


def _hashed_paths(study: Study) -> list[str]:
    """The paths in a study's `file_hashes`. An entry for one way of reading a corpus has more after its path."""
    entries = [entry for plan in study.plans for entry in plan.file_hashes]
    entries += study.request.sources.file_hashes if study.request else ()
    places = dict.fromkeys(entry.partition(":")[2] for entry in entries)
    paths = [place for place in places if place.startswith("/")]
    return [path for path in paths if not any(path.startswith(f"{other}:") for other in paths)]


def _with_inputs_looked_up(request: Request, hashed: Iterable[str]) -> Request:
    """The request with an entry in `paths` for each input, since a relative path no longer leads to it."""
    sources = request.sources
    inputs = {*map(Path, (*hashed, *sources.moved)), *sources.weights, *sources.outside}
    found = {}
    for value, folder in _written_values(request):
        meant = [path for start in (folder, sources.folder) if (path := user_path(value, start)) in inputs]
        if value and meant:
            found[sources.key(INPUT, value, folder)] = meant[0]
    return request.model_copy(update={"sources": sources.model_copy(update={"paths": found | sources.paths})})


def _folders(sources: SourceFiles) -> list[Path]:
    """The folders that references start from."""
    of_commands = [sources.folder, *(options.folder for options in sources.bases.values())]
    return [*of_commands, *(path.parent for path in sources.texts), *(each.home for each in sources.plugins.values())]


def _placeholders(study: Study, root: str) -> dict[str, str]:
    """The placeholder of each absolute path that a study holds. An input that has moved keeps its old place's."""
    request = study.request
    folders = _folders(request.sources) if request else []
    old_places = {new: old for old, new in request.sources.moved.items()} if request else {}
    texts = list(_strings(study.model_dump(mode="json"), of_identity=False))
    texts += [value for value, _ in _written_values(request)] if request else []
    whole_paths = [text for text in texts if re.fullmatch(r"~?/[^/\s].*", text)]
    numbers: dict[Path, int] = {}
    placeholders = {}
    for written in (*map(str, folders), *_hashed_paths(study), *whole_paths):
        path = user_path(old_places.get(written, written))
        folder = path if path in folders else path.parent
        number = numbers.setdefault(folder, len(numbers) + 1)
        placeholders[written] = str(Path(root, str(number), path.relative_to(folder)))
    return placeholders


def _pattern_of(known: Iterable[str]) -> re.Pattern[str]:
    """Finds paths in any text. The known ones may hold spaces, so the longest of those is tried first."""
    choices = "|".join(re.escape(path) for path in sorted(known, key=len, reverse=True) if path != "/") or "(?!)"
    at_or_below_a_known_one = rf"{_START}(?:{choices})(?:{_PIECE})*(?![\w-])"
    root_folder_of_a_reference = r"(?:^|(?<= from ))/$"
    return re.compile("|".join([at_or_below_a_known_one, ANY_PATH.pattern, root_folder_of_a_reference]))


class Relocation:
    """Replaces the paths of one study's machine, and credentials, in any text or document.

    `elsewhere` lists further locations to take out, such as the workspace's. They go to folder 0, as unknown paths do.
    """

    def __init__(self, study: Study, elsewhere: Iterable[str] = ()) -> None:
        self._root = f"{STUDY_ROOT}/{study.id[:8]}"
        request = study.request and _with_inputs_looked_up(study.request, _hashed_paths(study))
        self._study = study.model_copy(update={"request": request})
        self._kept = set(_strings(study.model_dump(mode="json"), of_identity=True))
        unchanged = {text: text for text in self._kept if re.match("~?/.", text)}
        self._new = dict.fromkeys(elsewhere, f"{self._root}/0") | _placeholders(self._study, self._root) | unchanged
        self._paths = _pattern_of(self._new)

    def _replace(self, found: re.Match[str]) -> str:
        return self._new.get(found[0], found[0] if found[0] == "/" else f"{self._root}/0/{Path(found[0]).name}")

    def text(self, text: str) -> str:
        """A sentence or a value without paths and credentials."""
        return text if text in self._kept else self._paths.sub(self._replace, without_credentials(text))

    def _yaml(self, text: str) -> str:
        """A value may be folded or escaped, so it is replaced whole. Comments and lines stay where they are."""
        pieces = []
        end = 0
        for token in _scalars(text):
            start = token.start_mark.index
            pieces.append(self.text(text[end:start]))
            end = token.end_mark.index
            if (value := self.text(token.value)) == token.value:
                pieces.append(text[start:end])
            else:
                pieces.append(json.dumps(value, ensure_ascii=False) + "\n" * text[start:end].endswith("\n"))
        return "".join([*pieces, self.text(text[end:])])

    def _assignment(self, assignment: str) -> str:
        key, _, value = assignment.partition("=")
        is_structured = value.strip().startswith(tuple("[{'\""))
        return f"{key}={self._yaml(value) if is_structured else self.text(value)}"

    def document(self, value: Any, field: str = "") -> Any:
        """Plain data without paths and credentials. `field` is the key that it stands under."""
        if field in _OF_IDENTITY:
            return value
        if field == "texts" and isinstance(value, dict):
            return {self.text(path): self._yaml(text) for path, text in value.items()}
        if field == "assignments" and isinstance(value, list):
            return list(map(self._assignment, value))
        if isinstance(value, dict):
            return {self.text(key): self.document(item, key) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.document(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def study(self) -> Study:
        """The study with placeholders for its paths."""
        study = Study.model_validate(self.document(self._study.model_dump(mode="json")))
        if study.request is None:
            return study
        study.request.sources.moved.clear()
        return study.model_copy(update={"command": study.request.command(study.name, study.is_named)})

    @property
    def kept_paths(self) -> list[str]:
        """The paths that stay, because a plugin's source or a part's option holds them."""
        found = (path for text in sorted(self._kept) for path in ANY_PATH.findall(text))
        return [path for path in dict.fromkeys(found) if user_path(path).parent.exists() and path != "/usr/bin/env"]

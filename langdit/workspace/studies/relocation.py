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
    """The paths in the plans' `file_hashes`. An entry for one way of reading a corpus has more after its path."""
    places = dict.fromkeys(entry.partition(":")[2] for plan in study.plans for entry in plan.file_hashes)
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
    homes = [plugin.home for plugin in sources.plugins.values()]
    return [
        sources.folder,
        *(path.parent for path in sources.texts),
        *homes,
        *(b.folder for b in sources.bases.values()),
    ]


class Relocation:
    """Replaces the paths of one study's machine, and credentials, in any text or document.

    `elsewhere` lists further locations to take out, such as the workspace's.
    """

    def __init__(self, study: Study, elsewhere: Iterable[str] = ()) -> None:
        self._root = f"{STUDY_ROOT}/{study.id[:8]}"
        self._numbers: dict[Path, int] = {}
        hashed = _hashed_paths(study)
        request = study.request and _with_inputs_looked_up(study.request, hashed)
        self._study = study.model_copy(update={"request": request})
        record = self._study.model_dump(mode="json")
        self._kept = set(_strings(record, of_identity=True))
        self._folders = _folders(request.sources) if request else []
        self._moved = {new: old for old, new in request.sources.moved.items()} if request else {}

        written = [value for value, _ in _written_values(request)] if request else []
        plain = [text for text in (*_strings(record, of_identity=False), *written) if "\n" not in text]
        paths = [*map(str, self._folders), *hashed, *(text for text in plain if re.match(r"~?/[^/\s]", text))]
        self._new = dict.fromkeys(elsewhere, f"{self._root}/0") | {path: self._placeholder(path) for path in paths}
        self._new |= {text: text for text in self._kept if re.match("~?/.", text)}
        # The root folder is a path only where a whole reference ends in it.
        known = [re.escape(path) for path in sorted(self._new, key=len, reverse=True) if path != "/"]
        self._paths = re.compile(
            rf"{_START}(?:{'|'.join(known) or '(?!)'})(?:{_PIECE})*(?![\w-])|{ANY_PATH.pattern}|(?:^|(?<= from ))/$"
        )

    def _placeholder(self, written: str) -> str:
        path = user_path(self._moved.get(written, written))
        folder = path if path in self._folders else path.parent
        number = self._numbers.setdefault(folder, len(self._numbers) + 1)
        return str(Path(self._root, str(number), path.relative_to(folder)))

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

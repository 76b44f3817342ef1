"""YAML read for people: every scalar stays text and remembers its line.

The setting's own type decides what `no`, `2024` or `3e-4` means, so YAML's guesses never apply.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import yaml

from langdit.config.corpus.text_file import decoded
from langdit.errors import InputError

MAX_FILE_BYTES = 256 * 1024
MAX_NODES = 50_000
MAX_DEPTH = 32
_STANDARD_TAG = "tag:yaml.org,2002:"
_KNOWN_TAGS = {"str", "int", "float", "bool", "null", "timestamp", "seq", "map", "merge", "value"}


class Text(str):
    """A YAML scalar or key, with the file and line at which it was written."""

    where: str

    def __new__(cls, value: str, where: str = "") -> Self:
        text = super().__new__(cls, value)
        text.where = where
        return text


def where_of(value: object, default: object) -> str:
    """The file and line at which a value was written, or `default` if it does not know them."""
    return value.where if isinstance(value, Text) else str(default)


class _Converter:
    def __init__(self, locate: Callable[[int], str]) -> None:
        self._locate = locate
        self._nodes = 0

    def convert(self, node: yaml.Node, depth: int = 0) -> Any:
        where = self._locate(node.start_mark.line + 1)
        self._nodes += 1
        if self._nodes > MAX_NODES:
            raise InputError(f"{where}: with its aliases expanded, the file is over the limit of {MAX_NODES:,} values.")
        if depth > MAX_DEPTH:
            raise InputError(f"{where}: nesting is over the limit of {MAX_DEPTH} levels. Does an alias contain itself?")
        if node.tag.removeprefix(_STANDARD_TAG) not in _KNOWN_TAGS:
            raise InputError(f"{where}: the YAML tag '{node.tag}' is not supported. Write a plain value.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, depth + 1) for item in node.value]
        if re.search("[\0\ud800-\udfff]", node.value):
            raise InputError(f"{where}: a backslash escape in double quotes is no character. Use single quotes.")
        return None if node.tag == f"{_STANDARD_TAG}null" else Text(node.value, where)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            where = self._locate(key_node.start_mark.line + 1)
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"{where}: a key must be a plain name.")
            value = self.convert(value_node, depth)
            if key_node.tag == f"{_STANDARD_TAG}merge":
                sources = value if isinstance(value, list) else [value]
                for source in reversed(sources):
                    if not isinstance(source, dict):
                        raise InputError(f"{where}: '<<' merges mappings only.")
                    merged.update(source)
                continue
            key = Text(key_node.value, where)
            if key in own:
                first = where_of(next(earlier for earlier in own if earlier == key), "")
                raise InputError(f"{where}: duplicate key '{key}', first at {first}. Remove or rename one.")
            own[key] = value
        return {key: value for key, value in merged.items() if key not in own} | own


def parse_yaml(source: str, locate: Callable[[int], str]) -> Any:
    """Parses YAML into dictionaries, lists, None and `Text`. `locate` names a line for messages."""
    try:
        node = yaml.compose(source, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if "\xa0" in source:
            fix = "The file holds no-break spaces, as pasted text often does. Replace them with plain ones."
        elif "\\t" in str(error.problem):
            fix = "Indent with spaces, not tabs."
        else:
            fix = "Check indentation and brackets."
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        raise InputError(f"{locate(line)}: this is not valid YAML: {problem}. {fix}") from None
    except yaml.reader.ReaderError as error:
        line = source.count("\n", 0, error.position) + 1
        raise InputError(f"{locate(line)}: remove the control character U+{error.character:04X}.") from None
    except (ValueError, OverflowError):
        raise InputError(
            f"{locate(1)}: a backslash escape in double quotes is no character. Use single quotes."
        ) from None
    except RecursionError:
        raise InputError(f"{locate(1)}: nesting is over the limit of {MAX_DEPTH} levels.") from None
    return None if node is None else _Converter(locate).convert(node)


def read_source(path: Path) -> str:
    """Reads a sweep or scale file as text, in any Unicode encoding."""
    try:
        with path.open("rb") as raw, decoded(raw, path) as file:
            source = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if len(source) > MAX_FILE_BYTES:
        raise InputError(f"{path}: the file is over the limit of {MAX_FILE_BYTES // 1024} KiB. Is it the right one?")
    return source


def parse_document(source: str, path: Path) -> dict[str, Any]:
    """Parses the text of a sweep or scale file, which must be a mapping."""
    document = parse_yaml(source, lambda line: f"{path}:{line}")
    if not isinstance(document, dict):
        found = "is empty" if document is None else "does not hold 'key: value' lines"
        raise InputError(f"{path}:1: the file {found}.")
    return document

"""Texts as samplers write them: JSON, JSON Lines or plain text."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from langdit.data.sources import as_text, find_column, json_objects
from langdit.errors import InputError, suggest
from langdit.spec.contents import format_of
from langdit.spec.textfile import open_text

_USUAL_FIELD = "text"
_FORMS = 'Write a JSON list of texts, or one object a line, such as {"text": "…"}.'


class Entry(NamedTuple):
    text: str
    record: dict[str, Any]
    """The whole object, if it was one."""


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, kind) for each in value)


def _field(record: dict[str, Any], asked: str | None, where: str, flag: str) -> str:
    """The one that was asked for, else `text`, else the only one that holds text."""
    if (found := find_column(asked or _USUAL_FIELD, record)) is not None:
        return found
    if asked:
        raise InputError(f"{where}: there is no field '{asked}' ({flag}). {suggest(asked, record)}")
    texts = [name for name, value in record.items() if isinstance(value, str)]
    if len(texts) > 1:
        raise InputError(f"{where}: the text could be in any of {', '.join(texts)}. Choose one with {flag}.")
    if not texts:
        raise InputError(f"{where}: no field holds text. {_FORMS}")
    return texts[0]


def _entries(items: Iterable[tuple[str, Any]], field: str | None, flag: str) -> list[Entry]:
    """From (where, text or object). The first object fixes the field for all."""
    entries = []
    for where, item in items:
        if isinstance(item, dict):
            field = _field(item, field, where, flag)
            entries.append(Entry(as_text(item[field], field, where, flag), item))
        elif isinstance(item, str):
            entries.append(Entry(as_text(item, _USUAL_FIELD, where, flag), {}))
        else:
            raise InputError(f"{where}: this is neither a text nor an object. {_FORMS}")
    return entries


def _from_list(items: list[Any], field: str | None, path: Path, flag: str) -> list[Entry]:
    return _entries(((f"{path}: item {number}", item) for number, item in enumerate(items, 1)), field, flag)


def _from_object(document: dict[str, Any], field: str | None, path: Path, flag: str) -> list[Entry]:
    """One that holds a list of texts or of objects. Any other is JSON Lines of one line."""
    named = find_column(field or _USUAL_FIELD, document)
    kinds = (dict,) if field and not named else (str, dict)  # Then the field is one of those objects'.
    lists = [name for name in ([named] if named else document) if any(_is_list_of(document[name], k) for k in kinds)]
    if len(lists) > 1:
        raise InputError(f"{path}: the texts could be in any of the lists {', '.join(lists)}. Choose one with {flag}.")
    if not lists:
        return _entries([(f"{path}:1", document)], field, flag)
    return _from_list(document[lists[0]], None if named else field, path, flag)


def _json(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _refuse(content: str, path: Path) -> None:
    """A document of many lines is at fault where its parser stops, not on its first line."""
    try:
        json.loads(content)
    except (ValueError, RecursionError) as error:
        where, cause = f"{path}:{getattr(error, 'lineno', 1)}", getattr(error, "msg", "too deep")
        raise InputError(f"{where}: this is not valid JSON ({cause}). {_FORMS}") from None


def read_entries(path: Path, field: str | None, flag: str) -> list[Entry]:
    """A JSON list, an object that holds one, JSON Lines, or else a text on each line that is not blank."""
    kind = format_of(path)
    if kind in ("csv", "parquet"):
        raise InputError(f"{path}: texts to score must be JSON, JSON Lines or plain text. Save them as one of those.")
    with open_text(path) as file:
        content = file.read().removesuffix("\x1a")
    lines = [line.removeprefix("\ufeff") for line in content.split("\n") if line.strip()]
    document, is_json_lines = _json(content), bool(lines) and isinstance(_json(lines[0]), dict)
    if kind == "jsonl" and lines and document is None and not is_json_lines:
        _refuse(content, path)
    if isinstance(document, list):
        entries = _from_list(document, field, path, flag)
    elif isinstance(document, dict):
        entries = _from_object(document, field, path, flag)
    elif kind == "jsonl" or is_json_lines:
        entries = _entries(json_objects(path, _FORMS), field, flag)
    elif field:
        raise InputError(f"{path}: this is plain text, which has no fields. Leave out {flag}.")
    else:
        entries = [Entry(line, {}) for line in lines]
    if not entries:
        raise InputError(f"{path}: the file is empty. {_FORMS}")
    return entries

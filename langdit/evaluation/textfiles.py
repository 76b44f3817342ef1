"""Reads texts as samplers write them: JSON, JSON Lines or plain text."""

import ast
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from warnings import catch_warnings

from langdit.config.corpus.csv_file import find_column
from langdit.config.corpus.files import CorpusFile, format_of
from langdit.data.readers import as_text, json_objects
from langdit.errors import InputError, suggest

USUAL_FIELD = "text"
_FORMS = 'Write a JSON list of texts, or one object a line, such as {"text": "…"}.'
_RULE = re.compile(r"[-=_*#~+─━═]{3,}")
_NUMBERED_LABEL = re.compile(r"(?P<label>\s*[^\d\s]\D{0,30})(?P<number>\d{1,6})\b")
_LEAST_SHARE_DIVIDING = 0.01
_FEW_LINES = 10
"""Among more lines than this, a single one of just dashes is taken for a bad sample."""


class Entry(NamedTuple):
    """One text from a file."""

    text: str
    record: Mapping[str, Any] = {}
    """The JSON object that held it, if any."""
    field: str | None = None
    """The field that it was read from."""


def _may_list_texts(value: object) -> bool:
    """Whether a value looks like a list of texts. It is loose, so that a faulty list is refused, not passed over."""
    if not isinstance(value, list):
        return False
    return not value or any(isinstance(each, str | dict) or (each and _may_list_texts(each)) for each in value)


def _field(record: dict[str, Any], asked: str | None, where: str, flag: str) -> str:
    """The field to read: the one that was asked for, else `text`, else the only one that may hold text."""
    found = find_column(asked or USUAL_FIELD, record)
    if found is not None:
        return found
    if asked:
        raise InputError(f"{where}: there is no field '{asked}' ({flag}). {suggest(asked, record)}")
    texts = [name for name, value in record.items() if isinstance(value, str) or (value and _may_list_texts(value))]
    if len(texts) > 1:
        raise InputError(f"{where}: the text could be in any of {', '.join(texts)}. Choose one with {flag}.")
    if not texts:
        raise InputError(f"{where}: no field holds text. {_FORMS}")
    return texts[0]


def _entries(items: Iterable[tuple[str, Any]], field: str | None, flag: str) -> list[Entry]:
    """Reads pairs of (where, text or object). The first object fixes the field, which may hold a batch of texts."""
    entries = []
    for where, item in items:
        if isinstance(item, str):
            entries.append(Entry(as_text(item, USUAL_FIELD, where, flag)))
            continue
        if not isinstance(item, dict):
            raise InputError(f"{where}: this is neither a text nor an object. {_FORMS}")
        field = _field(item, field, where, flag)
        if _may_list_texts(item[field]):
            entries += [entry._replace(field=field) for entry in _from_list(item[field], None, where, flag)]
        else:
            entries.append(Entry(as_text(item[field], field, where, flag), item, field))
    return entries


def _from_list(items: list[Any], field: str | None, where: object, flag: str) -> list[Entry]:
    return _entries(((f"{where}: item {number}", item) for number, item in enumerate(items, 1)), field, flag)


def _from_object(document: dict[str, Any], field: str | None, path: Path, flag: str) -> list[Entry]:
    """Reads a file that is one object. A list in it wins over a text, which is then a name or a setting."""
    lists = [name for name, value in document.items() if _may_list_texts(value)]
    if find_column(field or USUAL_FIELD, document) is None:
        if field:  # It may be a field of the objects in a list.
            holders = [document[name] for name in lists if document[name] and isinstance(document[name][0], dict)]
            if len(holders) == 1:
                return _from_list(holders[0], field, path, flag)
        elif len(lists) > 1:
            raise InputError(
                f"{path}: the texts could be in any of the lists {', '.join(lists)}. Choose one with {flag}."
            )
        elif lists:
            field = lists[0]
    return _entries([(str(path), document)], field, flag)


def _json(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _literal(text: str) -> Any:
    """The value that Python prints as this text, or None."""
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), catch_warnings(action="ignore"):
        return ast.literal_eval(text)
    return None


def _is_list_of_texts(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, str) for each in value)


def _dividing_line(lines: list[str]) -> str | None:
    """A line that a sampler printed between samples: a rule that recurs, or a label whose number counts up."""
    rules = [line for line in lines if _RULE.fullmatch(line.strip())]
    if len(rules) >= max(2, _LEAST_SHARE_DIVIDING * len(lines)) or (rules and len(lines) <= _FEW_LINES):
        return rules[0]
    labelled = defaultdict(list)
    for found in filter(None, map(_NUMBERED_LABEL.match, lines)):
        labelled[found["label"]].append(found)
    for own in labelled.values():
        numbers = [int(found["number"]) for found in own]
        counts_up = numbers in (list(range(len(own))), list(range(1, len(own) + 1)))
        if counts_up and len(own) >= max(2, _LEAST_SHARE_DIVIDING * len(lines)):
            return own[0].string
    return None


def _plain_texts(lines: list[str], path: Path) -> list[str]:
    """The texts of a plain file. What a sampler prints around its samples would be scored too, so it is refused."""
    printed: list[str] = _literal("\n".join(lines))
    if _is_list_of_texts(printed):
        return printed
    if line := _dividing_line(lines):
        raise InputError(f"{path}: the line {line[:40]!r} seems to divide samples, and would be scored. {_FORMS}")
    are_all_quoted = len(lines) > 1 and all(isinstance(_literal(line), str) for line in lines)
    for line in lines:
        if are_all_quoted or _is_list_of_texts(_literal(re.sub(r"^[\w ]*: ", "", line))):
            raise InputError(
                f"{path}: the line {line[:40]!r} is printed Python, whose quotes would be scored. {_FORMS}"
            )
    return lines


def _refuse_invalid_json(content: str, path: Path) -> None:
    """Raises InputError at the line where the JSON parser stops."""
    try:
        json.loads(content)
    except (ValueError, RecursionError) as error:
        where = f"{path}:{getattr(error, 'lineno', 1)}"
        cause = getattr(error, "msg", "too deep")
        raise InputError(f"{where}: this is not valid JSON ({cause}). {_FORMS}") from None


def read_entries(path: Path, field: str | None, flag: str) -> list[Entry]:
    """Reads a JSON list, an object that holds one, JSON Lines, or else a text on each line that is not blank.

    `flag` is the option that chooses `field`, for error messages.
    """
    kind = format_of(path)
    if kind not in (None, "text", "jsonl"):
        raise InputError(f"{path}: texts to score must be JSON, JSON Lines or plain text. Save them as one of those.")
    with CorpusFile.at(path).open_text() as file:
        content = file.read().removesuffix("\x1a")
    lines = [line.removeprefix("\ufeff") for line in content.split("\n") if line.strip()]
    document = _json(content)
    is_json_lines = bool(lines) and isinstance(_json(lines[0]), dict)
    if kind == "jsonl" and lines and document is None and not is_json_lines:
        _refuse_invalid_json(content, path)
    if isinstance(document, list):
        entries = _from_list(document, field, path, flag)
    elif isinstance(document, dict) and not (is_json_lines and ".jsonl" in path.name.lower()):
        entries = _from_object(document, field, path, flag)
    elif kind == "jsonl" or is_json_lines:
        entries = _entries(json_objects(io.StringIO(content), path, _FORMS), field, flag)
    elif field:
        raise InputError(f"{path}: this is plain text, which has no fields. Leave out {flag}.")
    else:
        entries = [Entry(text) for text in _plain_texts(lines, path)]
    if not entries:
        raise InputError(f"{path}: the file is empty. {_FORMS}")
    return entries

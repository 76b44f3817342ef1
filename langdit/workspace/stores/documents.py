"""Stored JSON documents, which carry a format version, and the error and warning for damaged ones."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

from langdit.errors import InputError

FORMAT = 4
"""The version of everything that is stored. Raising it takes a migration, in `workspace.migrations`."""
MARKER = "workspace.json"
"""The file that makes a folder a workspace. It holds the format version and the workspace's id."""


class DamagedFileError(InputError):
    """A stored file is not as it was written."""


class DamageWarning(UserWarning):
    """A stored file is damaged, and the rest is read without it."""


def warn_of_damage(where: object, consequence: str, fault: str = "damaged") -> None:
    """Warns that a file is damaged, and says what follows from that."""
    warnings.warn(f"{where} is {fault}. {consequence}", DamageWarning, stacklevel=2)


def check_format(version: object, where: object) -> None:
    """Refuses a file without a format version, or with that of a later release."""
    if not isinstance(version, int):
        raise DamagedFileError(f"{where} is damaged: it has no format version.")
    if version > FORMAT:
        raise InputError(
            f"{where} has format {version}, from a newer langdit; this one reads up to {FORMAT}. Upgrade langdit."
        )


def encode_json(document: Mapping[str, Any], indent: int | None = None) -> bytes:
    """The bytes of a document, with the format version added."""
    return json.dumps({"format": FORMAT, **document}, indent=indent).encode()


def decode_json(data: bytes, where: object) -> dict[str, Any]:
    """The document that `encode_json` was given. Errors name it as `where`."""
    try:
        document = json.loads(data)
    except ValueError:
        document = None
    if not isinstance(document, dict):
        raise DamagedFileError(f"{where} is damaged: it is not the JSON that was written.")
    check_format(document.pop("format", None), where)
    return document

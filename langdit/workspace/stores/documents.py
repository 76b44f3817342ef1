"""Stored JSON, stamped with a format version, and what is said when it is damaged."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

from langdit.errors import InputError

FORMAT = 3
"""The version of everything stored. Raise it with a migration, and keep reading the older ones."""


class DamagedFileError(InputError):
    """A stored file is not as it was written."""


class DamageWarning(UserWarning):
    """A stored file is damaged, and the rest is read without it."""


def warn_of_damage(where: object, consequence: str, fault: str = "damaged") -> None:
    if consequence:
        warnings.warn(f"{where} is {fault}. {consequence}", DamageWarning, stacklevel=2)


def check_format(version: object, where: object) -> None:
    if not isinstance(version, int):
        raise DamagedFileError(f"{where} is damaged: it has no format version.")
    if version > FORMAT:
        raise InputError(
            f"{where} has format {version}, from a newer langdit; this one reads up to {FORMAT}. Upgrade langdit."
        )


def encode_json(document: Mapping[str, Any], indent: int | None = None) -> bytes:
    return json.dumps({"format": FORMAT, **document}, indent=indent).encode()


def decode_json(data: bytes, where: object) -> dict[str, Any]:
    try:
        document = json.loads(data)
    except ValueError:
        document = None
    if not isinstance(document, dict):
        raise DamagedFileError(f"{where} is damaged: it is not the JSON that was written.")
    check_format(document.pop("format", None), where)
    return document

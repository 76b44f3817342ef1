"""Text for people, shared by the terminal and the reports."""

import math
import re
import unicodedata
from collections.abc import Sequence

MISSING = "–"
"""What a table shows in place of a missing value."""


def duration(seconds: float) -> str:
    """Formats a time in seconds, minutes or hours, such as `5 min`."""
    if math.isnan(seconds):
        return MISSING
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:,.1f} h"


def file_size(count: float) -> str:
    """Formats a number of bytes in kB, MB or GB."""
    if count < 1e5:
        return f"{count / 1e3:.0f} kB"
    return f"{count / 1e6:,.1f} MB" if count < 1e9 else f"{count / 1e9:,.1f} GB"


def listed(items: Sequence[str], most: int = 0) -> str:
    """Joins items as 'a, b and c', or past `most` items as 'a, b and 7 more'."""
    if 0 < most < len(items):
        items = [*items[: most - 1], f"{len(items) - most + 1} more"]
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def printable(text: str) -> str:
    """Spells out control characters, so that users' text cannot break a line or steer a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def slug(name: str) -> str:
    """A name as part of a file's name. Several names share a slug, so nothing is ever found by it."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^\w.,=-]+", "_", plain).strip("._=-")[:80] or "unnamed"

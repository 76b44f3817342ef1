"""Text for people, shared by the terminal and the reports."""

import math
from collections.abc import Sequence

MISSING = "–"


def duration(seconds: float) -> str:
    if math.isnan(seconds):
        return MISSING
    return (
        f"{seconds:.0f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:,.1f} h"
    )


def file_size(count: float) -> str:
    return f"{count / 1e6:,.1f} MB" if count < 1e9 else f"{count / 1e9:,.1f} GB"


def listed(items: Sequence[str], most: int = 0) -> str:
    """'a, b and c', and past `most` items 'a, b and 7 more'."""
    shown = [*items[: most - 1], f"{len(items) - most + 1} more"] if 0 < most < len(items) else items
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def printable(text: str) -> str:
    """Control characters spelt out, so that users' text cannot break a line or steer a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)

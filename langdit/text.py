"""Text for people, shared by the terminal and the reports."""

import math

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


def printable(text: str) -> str:
    """Control characters spelt out, so that users' text cannot break a line or steer a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)

"""Errors that are shown to the user as one message, without a traceback."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches

from langdit.credentials import without_credentials


class _WithoutCredentials(Exception):
    def __init__(self, *arguments: object) -> None:
        super().__init__(*(without_credentials(each) if isinstance(each, str) else each for each in arguments))


class InputError(_WithoutCredentials):
    """Something that the user gave is wrong. The message says what and where, and a command exits with code 2.

    Example:
        try:
            langdit.run("mine.yaml")
        except langdit.InputError as error:
            print(error)  # mine.yaml:3: unknown setting 'model.nrom'. Did you mean 'model.norm'?
    """


class StoreError(_WithoutCredentials, OSError):
    """A remote workspace did not answer, or refused."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or else lists them."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(word.casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean '{by_folded[nearest[0]]}'?"
    if by_folded:
        return f"Choose from: {', '.join(by_folded.values())}."
    return "There is nothing to choose from."


def first_line(error: BaseException) -> str:
    """The first line of an error's message without credentials, or its type if it has none."""
    lines = without_credentials(str(error)).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def is_disk_full(error: BaseException) -> bool:
    """Whether an error means that a disk or a quota is full."""
    codes = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
    # safetensors reports it in an error of its own.
    return getattr(error, "errno", None) in codes or any(f"(os error {code})" in str(error) for code in codes)

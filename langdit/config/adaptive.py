"""The rule for how narrow a sweep's intervals must be, and the rounds of seeds and samples that it adds."""

from typing import Annotated

from pydantic import Field

from langdit.values import Amount, Count, Settings


class Until(Settings):
    """A sweep file's `until`: the width that intervals must reach, and the most that may be spent on it."""

    within: Amount
    """The half-width that every headline interval must reach: a percentage, or a number in the metric's unit."""
    max_seeds: Annotated[Count, Field(ge=2)] = 10
    """The most seeds that a variant may get."""
    max_samples: Annotated[Count, Field(ge=2)] = 4096
    """The most samples that an evaluation may get."""


class Round(Settings):
    """One addition of seeds or samples. It is stored before it runs, so that a resumed study repeats it."""

    within: str
    """The half-width that it was to reach."""
    widest: str
    """The comparison whose interval was the widest before it."""
    half_width: str
    """The half-width of that interval, as it is shown."""
    seeds: dict[str, int] = {}  # noqa: RUF012
    """The variants that get another seed, with how many each has then."""
    samples: dict[str, int] = {}  # noqa: RUF012
    """The variants that get more samples, with how many each has then."""

"""A rule for how narrow a sweep's intervals must be, and the rounds of seeds and samples that it has added."""

from typing import Annotated

from pydantic import Field

from langdit.values import Amount, Count, Settings


class Until(Settings):
    within: Amount
    """The half-width that every headline interval must reach: such as 3%, or a number in the metric's unit."""
    max_seeds: Annotated[Count, Field(ge=2)] = 10
    """The most seeds of a variant."""
    max_samples: Annotated[Count, Field(ge=2)] = 4096
    """The most samples of an evaluation."""


class Round(Settings):
    """One addition. It is stored before it runs, so that a resumed sweep repeats it and does not decide again."""

    within: str
    """The half-width that it was to reach."""
    widest: str
    """The comparison whose interval was the widest before it."""
    half_width: str
    """That interval's, as it is shown."""
    seeds: dict[str, int] = {}  # noqa: RUF012
    """The variants that get another seed, with how many each has then."""
    samples: dict[str, int] = {}  # noqa: RUF012
    """The variants that get more samples, with how many each has then."""

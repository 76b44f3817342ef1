"""The rules by which a sweep goes on after its first runs, `tune` and `until`, and the rounds that they add."""

from typing import Annotated

from pydantic import Field

from langdit.values import Amount, Count, Settings

Number = int | float


class Until(Settings):
    """A sweep file's `until`: the width that intervals must reach, and the most that may be spent on it."""

    within: Amount
    """The half-width that every headline interval must reach: a percentage, or a number in the metric's unit."""
    max_seeds: Annotated[Count, Field(ge=2)] = 10
    """The most seeds that a variant may get."""
    max_samples: Annotated[Count, Field(ge=2)] = 4096
    """The most samples that an evaluation may get."""


class Search(Settings):
    """The search that a sweep file's `tune` gives one variant."""

    setting: str
    seeds: tuple[int, ...]
    max_values: int
    own: Number
    """The variant's own value, from which the search starts."""
    values: tuple[Number, ...]
    """Every value that the search may reach, from the lowest up."""
    default: Number | None
    """The setting's default, which a run's identity leaves out, if it is one of `values`."""
    step: int
    """The step at which the values are compared."""

    def around(self, value: Number) -> tuple[Number, ...]:
        """One of `values`, with its neighbours among them."""
        place = self.values.index(value)
        return self.values[max(place - 1, 0) : place + 2]


class Round(Settings):
    """One addition to a sweep. It is stored before it runs, so that a resumed study repeats it.

    A round of `until` adds seeds or samples. A round of `tune` tries further values, and chooses best ones.
    """

    within: str = ""
    """The half-width that it was to reach."""
    widest: str = ""
    """The comparison whose interval was the widest before it."""
    half_width: str = ""
    """The half-width of that interval, as it is shown."""
    seeds: dict[str, int] = {}  # noqa: RUF012
    """The variants that get another seed, with how many each has then."""
    samples: dict[str, int] = {}  # noqa: RUF012
    """The variants that get more samples, with how many each has then."""
    tried: dict[str, Number] = {}  # noqa: RUF012
    """The variants whose search goes on, with the value that each tries next."""
    chosen: dict[str, Number] = {}  # noqa: RUF012
    """The variants whose search ends, with the best value of each."""
    retrained: dict[str, str] = {}  # noqa: RUF012
    """The tuned variants that `--retrain` has choose again, each with the earliest generation that it may now use."""

    @property
    def narrows(self) -> bool:
        """Whether it is a round of `until`."""
        return bool(self.seeds or self.samples)

    @property
    def searches(self) -> bool:
        """Whether it is a round of `tune`."""
        return bool(self.tried or self.chosen or self.retrained)

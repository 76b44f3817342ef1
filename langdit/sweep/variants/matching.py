"""Solving one whole-number setting so that a budget equals a target."""

from collections.abc import Callable

_LARGEST = 2**40
_INVALID_RUN = 256
"""How many values in a row may be invalid, as widths are between the multiples of twice the heads."""


def solve(budget: Callable[[int], float | None], start: int, target: float) -> int | None:
    """The valid value whose budget is nearest the target, or None if no two valid values lie on either side of it.

    `budget` gives None for a value that is not valid.
    """

    def valid_from(value: int, direction: int) -> tuple[int, float] | None:
        for candidate in range(value, max(value + direction * _INVALID_RUN, 0), direction):
            amount = budget(candidate)
            if amount is not None:
                return candidate, amount
        return None

    first = valid_from(start, 1)
    later = valid_from(4 * start + 1, 1)
    if first is None or later is None or later[1] <= first[1]:
        return None
    low, high = 1, start
    while high < _LARGEST:
        found = valid_from(high, 1)
        if found is None or found[1] >= target:
            break
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        found = valid_from(middle, -1)
        if found is None or found[1] < target:
            low = middle
        else:
            high = middle
    neighbours = [found for found in (valid_from(low, -1), valid_from(high, 1)) if found is not None]
    if not (any(found[1] <= target for found in neighbours) and any(found[1] >= target for found in neighbours)):
        return None
    return min(neighbours, key=lambda found: abs(found[1] - target))[0]

"""A decay: 1 − √x, which falls fast at first and then slowly."""

import math

from langdit import plugins


@plugins.decay("sqrt")
def one_minus_sqrt(done: float) -> float:
    return 1 - math.sqrt(done)

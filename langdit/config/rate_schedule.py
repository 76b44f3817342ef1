"""The learning rate's schedule: a linear warm-up, times the decay that `train.decay` chooses. It needs no torch."""

import math
from collections.abc import Callable

from langdit.config.settings import RunSpec
from langdit.errors import InputError
from langdit.registry.plugin_code import blame, definitions, explained
from langdit.registry.table import implements

_ROUNDING = 1e-6


@implements("decay", "none")
def _constant(done: float) -> float:
    return 1.0


@implements("decay", "linear")
def _linear(done: float) -> float:
    return 1 - done


@implements("decay", "cosine")
def _cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


def _checked_decay(spec: RunSpec) -> Callable[[float], float]:
    """The chosen decay with its options. It raises InputError in place of a factor that no rate can have."""
    (part,) = spec.chosen("decay")
    options = spec.options_of(part)

    def decay(done: float) -> float:
        try:
            factor = float(part.call(done, options=options))
        except Exception as error:  # The plugin's own code can raise anything.
            raise InputError(f"{blame(error, [part])} gives no number for {done:.6g}: {explained(error)}") from None
        if not 0 <= factor < math.inf:
            raise InputError(
                f"{definitions([part])} gives {factor:.6g} for {done:.6g}, but a factor of the learning rate must be "
                "finite and not negative."
            )
        return factor

    return decay


def rate_factor(spec: RunSpec, step: int) -> float:
    """Returns the share of the peak learning rate for the update that completes `step`, counted from 1."""
    train = spec.train
    warmup = 1.0
    if train.warmup and step > train.warmup_from:
        warmup = min((step - train.warmup_from) / train.warmup, 1)
    if step <= train.decay_start:
        return warmup
    # Measured before the update, so that the last step still has a rate above zero. The benchmark runs past it.
    done = max(min(step, train.steps) - 1 - train.decay_start, 0) / max(train.steps - train.decay_start, 1)
    return warmup * (train.decay_floor + (1 - train.decay_floor) * _checked_decay(spec)(done))


def check_decay(spec: RunSpec) -> None:
    """Raises InputError if a plugin's decay would fail at any step, or would not end at `train.decay_floor`."""
    (part,) = spec.chosen("decay")
    if part.origin is None:
        return
    decay = _checked_decay(spec)
    length = spec.train.steps - spec.train.decay_start
    for taken in range(length):
        decay(taken / length)
    if spec.train.decay_floor and (end := decay(1.0)) > _ROUNDING:
        raise InputError(
            f"{definitions([part])} ends at {end:.6g} and not at 0, so the rate would not end at train.decay_floor. "
            "Make it fall to 0, or remove train.decay_floor."
        )

"""Warm-ups and decays that do not do what their settings suggest.

They are warned of and not refused, since a short trial of a long recipe is an ordinary thing to run.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from langdit import registry
from langdit.sweep.plan import SweepPlan
from langdit.text import listed

_WITHOUT_SHORTCUT = {part.name for part in registry.parts_of(None) if not part.traits.has_shortcut}
_MOST_NAMED = 6


def _unfinished_warm_up(key: str, start: int, settings: Mapping[str, Any], step: int) -> Iterator[str]:
    end = start + settings[key]
    what = "learning rate" if key == "train.warmup" else "shortcut"
    if start < settings["train.steps"] < end:
        yield (
            f"{key} ends at step {end:,}, after train.steps ({settings['train.steps']:,}), so the {what} never "
            "reaches its full value. Lower it, or give a share such as 10%."
        )
    elif start < step < end:
        yield f"{key} ends at step {end:,}, so at step {step:,} the {what} is still warming up."


def _problems(settings: Mapping[str, Any], step: int) -> Iterator[str]:
    start = settings["train.warmup_from"]
    end = start + settings["train.warmup"]
    yield from _unfinished_warm_up("train.warmup", start, settings, step)
    if settings["formulation.name"] not in _WITHOUT_SHORTCUT:
        yield from _unfinished_warm_up("shortcut.warmup", 0, settings, step)
    if settings.get("train.continue_from.step", 0) < start < end:
        yield f"train.warmup_from is {start:,}, so the steps up to it have no warm-up."
    decay_start = end if settings.get("train.decay_from") is None else settings["train.decay_from"]
    if settings["train.decay"] == "none" or end > settings["train.steps"]:
        return
    if decay_start >= settings["train.steps"]:
        yield f"train.decay starts at step {decay_start:,}, where training ends, so the learning rate never decays."
    elif start <= decay_start < end:
        yield (
            f"train.decay starts at step {decay_start:,}, before train.warmup ends at {end:,}, so the learning rate "
            "never reaches train.lr."
        )


def schedule_warnings(readings: Iterable[tuple[str, Mapping[str, Any], int]]) -> list[str]:
    """The warnings for variants, each given as its name, its settings and a step at which it is read."""
    return about_variants((name, problem) for name, settings, step in readings for problem in _problems(settings, step))


def about_variants(problems: Iterable[tuple[str, str]]) -> list[str]:
    """From pairs of a variant and a problem, one warning for each problem that names all who have it."""
    affected: dict[str, dict[str, None]] = {}
    for name, problem in problems:
        affected.setdefault(problem, {})[name] = None
    return [f"In {listed(list(names), _MOST_NAMED)}, {problem}" for problem, names in affected.items()]


def planned_schedule_warnings(plans: Iterable[SweepPlan]) -> list[str]:
    """The warnings for the selected variants, at the steps where they stop and where tables will read them."""
    return schedule_warnings(
        (run.variant, run.settings, step)
        for plan in plans
        for run in plan.variants.values()
        if plan.selects(run.variant)
        for step in sorted({run.last_step, *set(run.compared_steps).intersection(run.evaluated_steps)})
    )

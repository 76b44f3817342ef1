"""What a rung takes back of the rungs before it. A ladder reads as cumulative, so its plan and tables say so.

This follows from the planned runs alone, so it holds for a stored study whose files are gone.
"""

import re
from collections.abc import Iterable

from langdit.config.dotted import show
from langdit.config.evaluations import OWN_SAMPLER, own_sampler_name
from langdit.config.resolve import DERIVED_SETTINGS
from langdit.sweep.run import Run
from langdit.text import listed

_OPENING = " (replaces "


def _written_keys(rung: Run) -> list[str]:
    """The settings that the sweep file gives a rung. Its `change` lists them as `key: value`."""
    return [key for key in re.findall(r"(?:^|, )([\w.]+): ", rung.change) if key in rung.settings]


def _is_used(rung: Run, key: str) -> bool:
    """Whether an inherited setting reaches the rung's training or evaluations. One of a replaced part does not."""
    if not key.startswith("eval."):
        return key in rung.identity or key in DERIVED_SETTINGS
    used = [each.model_dump().get(key.removeprefix("eval.")) for each in rung.evaluations]
    if key == "eval.sampler":
        used = [own_sampler_name(rung.settings["formulation.name"]) if name == OWN_SAMPLER else name for name in used]
    asked = rung.settings.get(key)
    return all(value in used for value in (asked if isinstance(asked, list) else [asked]))


def _takes_back(rung: Run, before: Run, key: str) -> bool:
    old = before.settings.get(key)
    new = rung.settings.get(key)
    if old == new:
        return _is_used(before, key) and not _is_used(rung, key)
    if isinstance(old, list) and isinstance(new, list) and old and new[: len(old)] == old:
        return False  # The list has only grown.
    # A value that changes by itself is a share, which follows train.steps.
    return key in _written_keys(rung) or key not in rung.settings


def changes_with_replacements(variants: Iterable[Run]) -> dict[str, str]:
    """The `change` of each rung that replaces something, such as `model.ff: b (replaces R2's model.ff: a)`."""
    ladders: dict[str, list[Run]] = {}
    for run in sorted(variants, key=lambda run: run.rung or 0):
        if run.rung:
            ladders.setdefault(run.grid, []).append(run)
    changes = {}
    for rungs in ladders.values():
        set_by: dict[str, Run] = {}
        for before, rung in zip([rungs[0], *rungs], rungs, strict=False):
            replaced = [
                f"{earlier.base_variant}'s {key}: {show(earlier.settings[key])}"
                for key, earlier in set_by.items()
                if _takes_back(rung, before, key)
            ]
            if replaced:
                changes[rung.variant] = f"{rung.change}{_OPENING}{listed(replaced)})"
            for key in _written_keys(rung):
                if rung is before or rung.settings[key] != before.settings.get(key):
                    set_by[key] = rung
    return changes


def split_change(change: str) -> tuple[str, str]:
    """What a rung sets, and what that replaces, if anything."""
    own, _, replaced = change.partition(_OPENING)
    return own, replaced.removesuffix(")")

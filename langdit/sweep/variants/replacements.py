"""What a rung takes back of the rungs before it. A ladder reads as cumulative, so its plan and tables say so."""

import re
from collections.abc import Iterable, Sequence

from langdit import registry
from langdit.config.dotted import show
from langdit.config.evaluations import OWN_SAMPLER, own_sampler_name
from langdit.config.layers import DERIVED_SETTINGS, Layer
from langdit.registry.kinds import KINDS, Kind
from langdit.sweep.run import Run
from langdit.text import listed
from langdit.values import as_list, fold_case

_OPENING = " (replaces "


def _is_foreign_option(key: str, kind: Kind, chosen: object) -> bool:
    """Whether the key is an option of this kind of part that none of the chosen parts takes."""
    if not key.startswith(f"{kind.options_at}."):
        return False
    first = key.removeprefix(f"{kind.options_at}.").partition(".")[0]
    names = [name for name in map(fold_case, as_list(chosen)) if name in registry.names(kind.name)]
    if kind.is_list:
        return first not in names
    return not any(first in registry.find(kind.name, name).options.model_fields for name in names)


def without_replaced_options(layers: Sequence[Layer]) -> list[Layer]:
    """The layers without the options that go with their part, when a later layer chooses another."""
    kept: list[Layer] = []
    for layer in layers:
        for kind in KINDS.values():
            if kind.chosen_by in layer:
                chosen = layer[kind.chosen_by].value
                kept = [{key: each[key] for key in each if not _is_foreign_option(key, kind, chosen)} for each in kept]
        kept.append(layer)
    return kept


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
    """The `change` of each rung that replaces something, such as `model.ff: b (replaces R2's model.ff: a)`.

    It follows from the planned runs alone, so it holds for a stored study whose files are gone.
    """
    ladders: dict[str, list[Run]] = {}
    for run in sorted(variants, key=lambda run: run.rung or 0):
        if run.rung:
            ladders.setdefault(run.grid, []).append(run)
    changes = {}
    for rungs in ladders.values():
        # A part that `set` chose for every rung is the first rung's too.
        set_by = {kind.chosen_by: rungs[0] for kind in KINDS.values() if kind.chosen_by in rungs[0].identity}
        set_by.pop("train.decay", None)  # It comes with the scale, as the learning rate does.
        for before, rung in zip([rungs[0], *rungs], rungs, strict=False):
            replaced = [
                f"{earlier.base_variant}'s {key}: {show(earlier.settings[key])}"
                for key, earlier in set_by.items()
                if _takes_back(rung, before, key)
            ]
            if replaced:
                changes[rung.variant] = with_replaced(rung.change, listed(replaced))
            for key in _written_keys(rung):
                if rung is before or rung.settings[key] != before.settings.get(key):
                    set_by[key] = rung
    return changes


def with_replaced(text: str, replaced: str) -> str:
    """A rung's change or title, followed by what it replaces, if anything."""
    return f"{text}{_OPENING}{replaced})" if replaced else text


def split_change(change: str) -> tuple[str, str]:
    """What a rung sets, and what that replaces, if anything."""
    own, _, replaced = change.partition(_OPENING)
    return own, replaced.removesuffix(")")

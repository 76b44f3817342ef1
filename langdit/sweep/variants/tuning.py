"""From a sweep file's `tune` to each variant's search."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from langdit.config.adaptive import Number, Search
from langdit.config.dotted import flatten, show
from langdit.config.identity import is_training_setting
from langdit.config.layers import Layer, Setting, make_layer
from langdit.config.sweep_file import parse_seeds
from langdit.config.yaml_file import where_of
from langdit.errors import InputError, suggest
from langdit.sweep.variants.design import Design
from langdit.sweep.variants.variant import Variant

_DIGITS = 7
"""Values are rounded, so that one which is copied from a report into a sweep file gives the same run."""


@dataclass(frozen=True)
class Tuning:
    """A sweep file's `tune`, which is the same for every variant."""

    setting: str
    where: str
    factor: float
    seeds: tuple[int, ...]
    max_values: int

    def error(self, problem: str) -> InputError:
        """An error that points at the setting's line."""
        return InputError(f"{self.where}: tune: {problem}")


def tuning_of(design: Design, study_seeds: Sequence[int]) -> Tuning | None:
    """Reads a design's `tune`, if it has one."""
    if not design.file.tune:
        return None
    (setting, entry), *others = design.file.tune.items()
    where = where_of(setting, design.path)
    tuning = Tuning(str(setting), where, entry.factor, parse_seeds(entry.seeds, where), entry.max_values)
    if others:
        raise tuning.error(f"a sweep tunes one setting. Put {others[0][0]} under 'grid:', or tune it in another sweep.")
    if setting in make_layer(design.file.grid, design.path.parent):
        raise tuning.error(f"the grid also sets {setting}. Remove one of the two.")
    if shared := sorted(set(tuning.seeds).intersection(study_seeds)):
        raise tuning.error(
            f"seed {shared[0]} is also one of the study's seeds, and a value that is chosen on those flatters their "
            "results. Give the search other seeds, or change the study's."
        )
    return tuning


def _own_value(tuning: Tuning, variant: Variant) -> Number:
    setting = tuning.setting
    settings = flatten(variant.spec)
    if setting not in settings:
        numbers = [key for key, value in settings.items() if type(value) in (int, float) and is_training_setting(key)]
        raise tuning.error(f"{variant.base_name} has no setting '{setting}'. {suggest(setting, numbers)}")
    if not is_training_setting(setting):
        raise tuning.error(f"{setting} is no setting of training. To compare its values, put it under 'grid:'.")
    own: Number = settings[setting]
    if type(own) not in (int, float) or own <= 0:
        raise tuning.error(
            f"the search multiplies a variant's own {setting}, so that must be a number above 0, and in "
            f"{variant.base_name} it is {show(own)}. Give it one under 'set:', or list its values under 'grid:'."
        )
    return own


def _differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> set[str]:
    return {key for key in one.keys() | other.keys() if one.get(key) != other.get(key)}


def _check_candidate(tuning: Tuning, variant: Variant, candidate: Variant) -> None:
    """A plan makes a candidate's runs from the variant's by replacing one value, so nothing else may differ."""
    budgets = {(each.parameters, each.flops_at(each.spec.train.steps)) for each in (variant, candidate)}
    if len(budgets) > 1:
        raise InputError("it changes the parameters or the training FLOPs, so a larger budget would pass for a gain.")
    changed = _differing(variant.identity, candidate.identity)
    if not changed:
        raise InputError("it has no effect there.")
    changed |= _differing(flatten(variant.spec), flatten(candidate.spec))
    if others := sorted(changed - {tuning.setting}):
        raise InputError(f"{others[0]} changes with it.")


def _steps_from(own: Number, factor: float, count: int) -> Iterator[Number]:
    """The next values in one direction. They end where rounding stops them."""
    last = own
    for power in range(1, count + 1):
        exact = own * factor**power
        value = round(exact) if isinstance(own, int) else float(f"{exact:.{_DIGITS}g}")
        if value in (last, 0):
            return
        yield value
        last = value


def _compared_step(tuning: Tuning, variant: Variant) -> int:
    """The step that the tables read."""
    spec = variant.spec
    if not spec.evaluated_steps:
        raise tuning.error(f"{variant.base_name} stops before its first evaluation, so no value could be chosen.")
    return spec.report.step if spec.report.step in spec.evaluated_steps else max(spec.evaluated_steps)


def plan_search(tuning: Tuning, variant: Variant, resolve: Callable[[Layer], Variant]) -> Search:
    """A variant's search, which stops short of values that the setting cannot take.

    `resolve` gives the variant with one more layer of settings on top.
    """
    if variant.parent:
        raise tuning.error(
            f"{variant.base_name} continues from {variant.parent.base_name}, and the two cannot be tuned together. "
            f"List values of {tuning.setting} under 'grid:' instead."
        )
    own = _own_value(tuning, variant)
    candidates = {own: variant}
    problem = "the factor is too small to change it."
    for factor in (1 / tuning.factor, tuning.factor):
        for value in _steps_from(own, factor, tuning.max_values - 1):
            try:
                candidate = resolve({tuning.setting: Setting(value, tuning.where, Path())})
                _check_candidate(tuning, variant, candidate)
            except InputError as error:
                problem = str(error).removeprefix(f"{tuning.where}: ")
                break
            candidates[value] = candidate
    if len(candidates) == 1:
        raise tuning.error(f"{tuning.setting} cannot be tuned in {variant.base_name}: {problem}")
    return Search(
        setting=tuning.setting,
        seeds=tuning.seeds,
        max_values=tuning.max_values,
        own=own,
        values=tuple(sorted(candidates)),
        default=next((value for value, each in candidates.items() if tuning.setting not in each.identity), None),
        step=_compared_step(tuning, variant),
    )

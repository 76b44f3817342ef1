"""The LangDiT paper's figures: one seed, 334M parameters, GenPPL per token under GPT-2 Large."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import pandas as pd

from langdit.spec.dotted import flatten
from langdit.spec.expand import scale_spec
from langdit.spec.identity import is_training_setting
from langdit.spec.kinds import KINDS

_CHANGES = {
    "model.norm": ("layer", "rms"),
    "model.qk_norm": (False, True),
    "model.cond_factor": (1, 2),
    "shortcut.detach": (False, True),
    "shortcut.calibration": ("none", "noise"),
    "self_cond.gate": ("none", "confidence"),
}
LADDER = {50_000: {1: 87.48, 2: 84.41, 4: 80.74, 6: 74.03, 7: 61.73}, 250_000: {1: 64.26, 7: 53.66}}
"""By step and rung, at 128 denoising steps. R3 and R5 are not known."""
TABLE_4_STEP = 50_000
_EXTENDED = {"langflow": (660_000, {128: 44.72, 1024: 21.72}), "plaid": (520_000, {128: 27.51, 1024: 11.33})}
"""By formulation: the step, and GenPPL by denoising steps."""
_PROTOCOL = ("eval.samples", "eval.scorer", "eval.protocol", "eval.self_cond")
_EXTENDED_RECIPE = (
    "train.steps",
    "train.decay",
    "train.warmup_from",
    "train.ema",
    "train.continue_from",
    "formulation.",
)


def paper_rung(variant: Mapping[str, Any]) -> int | None:
    """Which of the paper's rungs a variant is, by its settings and not by its name."""
    others = [kind for kind in KINDS.values() if kind.shapes_the_run and kind.chosen_by not in _CHANGES]
    if any(variant[kind.chosen_by] != kind.default for kind in others):
        return None
    for rung in range(1, len(_CHANGES) + 2):
        if all(variant[key] == values[index < rung - 1] for index, (key, values) in enumerate(_CHANGES.items())):
            return rung
    return None


@cache
def _paper_settings() -> dict[str, Any]:
    settings = flatten(scale_spec("paper"))
    return {key: value for key, value in settings.items() if is_training_setting(key) or key in _PROTOCOL}


def is_paper_scale(variant: Mapping[str, Any], *, extended: bool = False) -> bool:
    """Whether model, data, budget and scoring are the paper's, so that the figures can be compared."""

    def same(ours: Any, theirs: Any) -> bool:
        if theirs is None:
            return bool(pd.isna(ours))
        return bool((list(ours) if isinstance(theirs, list) else ours) == theirs)

    free = (*_CHANGES, "data.revision", *(_EXTENDED_RECIPE if extended else ()))
    return all(same(variant.get(key), value) for key, value in _paper_settings().items() if not key.startswith(free))


def extended_figure(variant: Mapping[str, Any], step: int, nfe: float) -> tuple[float | None, bool]:
    """The paper's figure for a continued run that has all its changes, and whether ours can be compared with it."""
    name = variant["formulation.name"]
    changes = {key: values for key, values in _CHANGES.items() if name != "plaid" or not key.startswith("shortcut.")}
    if (
        name not in _EXTENDED
        or pd.isna(variant["parent_variant"])
        or any(variant[k] != v[1] for k, v in changes.items())
    ):
        return None, False
    paper_step, figures = _EXTENDED[name]
    if is_paper_scale(variant, extended=True):
        return figures.get(int(nfe)), step == paper_step
    # A smaller scale takes other numbers of steps, so the paper's two budgets stand beside its first two.
    return dict(zip(variant["eval.nfe"], figures.values(), strict=False)).get(nfe), False

"""The LangDiT paper's figures: one seed, 334M parameters, GenPPL per token under GPT-2 Large."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import pandas as pd

from langdit.config.dotted import flatten
from langdit.config.evaluations import own_sampler_name
from langdit.config.identity import is_training_setting
from langdit.registry.kinds import KINDS
from langdit.registry.metrics import GEN_PPL
from langdit.report.table import Table
from langdit.stats.results import Reading, Study
from langdit.sweep.planner import scale_spec

_CHANGES = {
    "model.norm": ("layer", "rms"),
    "model.qk_norm": (False, True),
    "model.cond_factor": (1, 2),
    "shortcut.detach": (False, True),
    "shortcut.calibration": ("none", "noise"),
    "self_cond.gate": ("none", "confidence"),
}
_LADDER = {50_000: {1: 87.48, 2: 84.41, 4: 80.74, 6: 74.03, 7: 61.73}, 250_000: {1: 64.26, 7: 53.66}}
"""By step and rung. R3 and R5 are not known."""
_LADDER_NFE = 128
_EXTENDED = {"langflow": (660_000, {128: 44.72, 1024: 21.72}), "plaid": (520_000, {128: 27.51, 1024: 11.33})}
"""By formulation: the step, and GenPPL by denoising steps."""
COLUMN = "Published (GenPPL/token)"
NOTE = "Published: the paper's 334M model, from one seed, scored by GPT-2 Large."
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


def is_paper_data(variant: Mapping[str, Any]) -> bool:
    return bool(variant["data.source"] == _paper_settings()["data.source"])


def is_paper_scale(variant: Mapping[str, Any], *, extended: bool = False) -> bool:
    """Whether model, data, budget and scoring are the paper's, so that the figures can be compared."""

    def same(ours: Any, theirs: Any) -> bool:
        if theirs is None:
            return bool(pd.isna(ours))
        return bool((list(ours) if isinstance(theirs, list) else ours) == theirs)

    free = (*_CHANGES, "data.revision", *(_EXTENDED_RECIPE if extended else ()))
    return all(same(variant.get(key), value) for key, value in _paper_settings().items() if not key.startswith(free))


def _extended_figures(variant: Mapping[str, Any]) -> dict[tuple[int, int], float]:
    """The paper's, by step and denoising steps, for a continued run that has all its changes."""
    name = variant["formulation.name"]
    changes = {key: values for key, values in _CHANGES.items() if name != "plaid" or not key.startswith("shortcut.")}
    if (
        name not in _EXTENDED
        or pd.isna(variant["parent_variant"])
        or any(variant[k] != v[1] for k, v in changes.items())
    ):
        return {}
    step, figures = _EXTENDED[name]
    return {(step, nfe): figure for nfe, figure in figures.items()}


def figures_for(variant: Mapping[str, Any]) -> dict[tuple[int, int], float]:
    """By step and denoising steps. There are none for other data."""
    if not is_paper_data(variant):
        return {}
    if pd.notna(variant["parent_variant"]):
        return _extended_figures(variant)
    rung = paper_rung(variant) if variant["role"] == "rung" else None
    return {(step, _LADDER_NFE): figures[rung] for step, figures in _LADDER.items() if rung in figures}


def beside(study: Study, reading: Reading) -> dict[str, str]:
    """The cells of the published figure, if model, data, budget and protocol are the paper's."""
    variant, ours = study.variants[reading.variant], reading.estimate(GEN_PPL)
    if not ours.n or not is_paper_scale(variant, extended=pd.notna(variant["parent_variant"])):
        return {}
    sampling = tuple(map(reading.setting, ("sampler", "temperature", "prompt_tokens")))
    figure = figures_for(variant).get((reading.step, reading.setting("nfe")))
    if figure is None or sampling != (own_sampler_name(variant["formulation.name"]), 1, 0):
        return {}
    return {COLUMN: f"{figure:.2f}", "Ours vs published": f"{math.exp(ours.mean) / figure - 1:+.1%}"}


def table_apart(study: Study, others: Sequence[Table]) -> Table:
    """For a study on the paper's data that has no figure to compare with them."""
    rows = {
        (variant["base_variant"], step, nfe): figure
        for variant in study.variants.values()
        for (step, nfe), figure in figures_for(variant).items()
    }
    return Table(
        "published",
        "The paper's figures, which cannot be compared with these results",
        [
            {"Variant": name, "Step": f"{step:,}", "NFE": f"{nfe:,}", COLUMN: f"{figure:.2f}"}
            for (name, step, nfe), figure in rows.items()
            if not any(COLUMN in table.columns for table in others)
        ],
        [NOTE],
    )

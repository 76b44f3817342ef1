"""The LangDiT paper's figures: one seed, 334M parameters, GenPPL per token under GPT-2 Large."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import pandas as pd

from langdit.config.dotted import flatten
from langdit.config.evaluations import own_sampler_name
from langdit.config.identity import is_training_setting
from langdit.config.settings import MARKOV, RunSpec
from langdit.registry.kinds import KINDS
from langdit.registry.metrics import GEN_PPL
from langdit.report.tables.table import Table
from langdit.stats.findings import Findings
from langdit.stats.results import Measurement, VariantInfo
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
_EVAL_SETTINGS = ("eval.samples", "eval.scorer", "eval.protocol", "eval.self_cond")
_EXTENDED_RECIPE = (
    "train.steps",
    "train.decay",
    "train.warmup_from",
    "train.ema",
    "train.continue_from",
    "formulation.",
)


def _paper_rung(settings: Mapping[str, Any]) -> int | None:
    """Which of the paper's rungs a variant is, by its settings and not by its name."""
    free = (*_CHANGES, "train.decay")  # A scale has its own schedule.
    others = [kind for kind in KINDS.values() if kind.in_run_identity and kind.chosen_by not in free]
    if any((settings.get(kind.chosen_by) or kind.default) != kind.default for kind in others):
        return None
    for rung in range(1, len(_CHANGES) + 2):
        if all(settings[key] == values[index < rung - 1] for index, (key, values) in enumerate(_CHANGES.items())):
            return rung
    return None


@cache
def _paper_settings() -> dict[str, Any]:
    settings = flatten(scale_spec("paper"))
    return {key: value for key, value in settings.items() if is_training_setting(key) or key in _EVAL_SETTINGS}


def _is_paper_scale(variant: VariantInfo, *, extended: bool) -> bool:
    """Whether model, data, budget and scoring are the paper's, so that the figures can be compared."""

    def same(ours: Any, theirs: Any) -> bool:
        if theirs is None:
            return bool(pd.isna(ours))
        return bool((list(ours) if isinstance(theirs, list) else ours) == theirs)

    free = (*_CHANGES, "data.revision", *(_EXTENDED_RECIPE if extended else ()))
    fixed = {key: value for key, value in _paper_settings().items() if not key.startswith(free)}
    defaults = flatten(RunSpec())  # A stored study lacks the settings that came later.
    return all(same(variant.settings.get(key, defaults.get(key)), value) for key, value in fixed.items())


def _figures_for(variant: VariantInfo) -> dict[tuple[int, int], float]:
    """By step and denoising steps. There are none for other data, or for a plugin, which may replace any part."""
    settings = variant.settings
    if settings["data.source"] != _paper_settings()["data.source"] or settings.get("plugin_ids"):
        return {}
    if not variant.parent:
        rung = _paper_rung(settings) if variant.rung else None
        return {(step, _LADDER_NFE): figures[rung] for step, figures in _LADDER.items() if rung in figures}
    name = settings["formulation.name"]
    changes = {key: on for key, (_, on) in _CHANGES.items() if name != "plaid" or not key.startswith("shortcut.")}
    if name not in _EXTENDED or any(settings[key] != on for key, on in changes.items()):
        return {}
    step, by_nfe = _EXTENDED[name]
    return {(step, nfe): figure for nfe, figure in by_nfe.items()}


def published_cells(measurement: Measurement) -> dict[str, str]:
    """The cells of the published figure, if model, data, budget and evaluation are the paper's."""
    variant = measurement.variant
    ours = measurement.estimates[GEN_PPL.name]
    if not ours.n or not _is_paper_scale(variant, extended=bool(variant.parent)):
        return {}
    sampling = {"sampler": own_sampler_name(variant.settings["formulation.name"]), "temperature": 1, "prompt_tokens": 0}
    figure = _figures_for(variant).get((measurement.step, measurement.settings["nfe"]))
    if figure is None or any(measurement.settings[key] != value for key, value in sampling.items()):
        return {}
    return {COLUMN: f"{figure:.2f}", "Ours vs published": f"{math.exp(ours.mean) / figure - 1:+.1%}"}


def published_table(findings: Findings) -> Table:
    """The paper's figures alone, for a sweep on its data that has nothing to compare with them."""
    figures = {
        (findings.variants[name].settings["base_variant"], step, nfe): figure
        for name in findings.shown
        for (step, nfe), figure in _figures_for(findings.variants[name]).items()
    }
    rows = [
        {"Variant": name, "Step": f"{step:,}", "NFE": f"{nfe:,}", COLUMN: f"{figure:.2f}"}
        for (name, step, nfe), figure in figures.items()
    ]
    return Table("published", "The paper's figures, which cannot be compared with these results", rows, [NOTE])


def scale_note(findings: Findings) -> str:
    """Says that the models are not the paper's. Empty if one is."""
    if any(_is_paper_scale(findings.variants[name], extended=True) for name in findings.shown):
        return ""
    size = f"These models have up to {int(findings.shown_runs['parameters'].max()):,} parameters"
    if (findings.shown_runs["data.source"] == MARKOV).all():
        return f"{size} and learn a Markov chain, not language. They say little about the paper's 334M model."
    return f"{size} and differ from the paper's setting. They say little about its 334M model."

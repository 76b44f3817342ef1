"""The names of an evaluation's stages. Each is a fingerprint of just what that stage depends on.

checkpoint ─ sampler, nfe, temperature, seed, prompt ─▶ samples ─ scorer, protocol ─▶ scores ─▶ metrics
checkpoint ─ held-out corpus, rows, seed, estimator ─▶ likelihood, bounds, curves

On a chain, the perfect denoiser has samples and a likelihood too, from the checkpoint's schedule and codebook.

The number of samples is no part of a name: a stage holds the first so many, and more are added to it.
"""

from collections.abc import Mapping
from typing import Any

from langdit.config.dotted import flatten
from langdit.config.evaluations import Evaluation
from langdit.values import fingerprint

WITHHELD = -1
"""Stands for each token of a prompt in samples that came in a pack."""
_SAMPLING = ("sampler", "sampler_options", "sampler_plugin", "nfe", "temperature", "seed", "self_cond", "prompt_tokens")
DEPENDS_ON = {
    "samples": _SAMPLING,
    "scores": (*_SAMPLING, "scorer", "protocol"),
    "likelihood": ("held_out", "seed", "nelbo_rows", "nelbo_estimator"),
    "bounds": ("held_out", "seed", "ode_rows", "ode_steps"),
    "curves": ("held_out", "seed"),
    "perfect_samples": _SAMPLING,
    # It is made beside the samples, and so with their sampler's plugin loaded.
    "perfect_likelihood": ("seed", "nelbo_rows", "nelbo_estimator", "sampler_plugin"),
}
"""The fields of an evaluation that each stage depends on."""


def stage_name(stage: str, evaluation: Evaluation, scorer_revision: str = "") -> str:
    """The name under which a stage is stored. Defaults are left out, so that a new setting moves no name."""
    changed = flatten(evaluation, skip_defaults=True)
    settings = {key: value for key, value in changed.items() if key in DEPENDS_ON[stage]}
    if "prompt_tokens" in settings and evaluation.held_out:  # The prompts are its rows.
        settings["held_out"] = evaluation.held_out
    if stage == "scores":
        settings["revision"] = scorer_revision
    return f"{stage}-{fingerprint(settings)}"


def held_out_stages(evaluation: Evaluation) -> list[str]:
    """The stages of an evaluation that read held-out rows, and need no samples."""
    return ["likelihood", "bounds", "curves"] if evaluation.ode_rows else ["likelihood", "curves"]


def stages_of(record: Mapping[str, Any]) -> list[str]:
    """The files of all the stages that a stored evaluation and its further metrics may have, relative to its run."""
    evaluation = Evaluation.model_validate(record["settings"])
    kinds = (*held_out_stages(evaluation), "perfect_samples", "perfect_likelihood")
    names = [*record.get("stages", {}).values(), *(stage_name(kind, evaluation) for kind in kinds)]
    return [f"stages/{record['step']:09d}-{name}.json" for name in names]

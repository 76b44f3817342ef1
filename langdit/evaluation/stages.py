"""The stages of an evaluation, each stored under a fingerprint of just what it depends on. It needs no torch.

checkpoint ─ sampler, nfe, temperature, seed, prompt ─▶ samples ─ scorer, protocol ─▶ scores ─▶ metrics
checkpoint ─ rows, seed, estimator ─▶ likelihood, bounds, curves

The number of samples is no part of a name: a stage holds the first so many, and more are added to it.
"""

from typing import Any

from langdit.config.dotted import flatten
from langdit.config.evaluations import Evaluation
from langdit.sweep.run import PendingEval, Run
from langdit.values import fingerprint
from langdit.workspace.runs.folder import RunFolder
from langdit.workspace.runs.status import RunStatus

Stage = dict[str, Any]
_SAMPLING = ("sampler", "sampler_options", "sampler_plugin", "nfe", "temperature", "seed", "self_cond", "prompt_tokens")
DEPENDS_ON = {
    "samples": _SAMPLING,
    "scores": (*_SAMPLING, "scorer", "protocol"),
    "likelihood": ("seed", "nelbo_rows", "nelbo_estimator"),
    "bounds": ("seed", "ode_rows", "ode_steps"),
    "curves": ("seed",),
}


def stage_name(stage: str, evaluation: Evaluation, scorer_revision: str = "") -> str:
    """As in every fingerprint, defaults are left out, so that a setting that is added later moves none."""
    settings = {
        key: value for key, value in flatten(evaluation, skip_defaults=True).items() if key in DEPENDS_ON[stage]
    }
    return f"{stage}-{fingerprint(settings | {'revision': scorer_revision} if stage == 'scores' else settings)}"


def held_out_stages(evaluation: Evaluation) -> list[str]:
    return ["likelihood", *["bounds"] * bool(evaluation.ode_rows), "curves"]


class StoredStages:
    """The stages that are stored for one checkpoint."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        self._folder = folder
        self._step = step

    def _find(self, kind: str, evaluation: Evaluation) -> Stage | None:
        return self._folder.stage(self._step, stage_name(kind, evaluation))

    def lacks_held_out(self, evaluation: Evaluation) -> bool:
        """Whether any stage that is measured on held-out rows is missing."""
        return any(self._find(kind, evaluation) is None for kind in held_out_stages(evaluation))

    def needs_checkpoint(self, pending: PendingEval) -> bool:
        """Whether the evaluation lacks a stage that needs the weights. Scoring and metrics need only the samples."""
        if pending.metric is not None:
            return False
        samples = self._find("samples", pending.evaluation)
        lacks_samples = samples is None or len(samples["rows"]) < pending.evaluation.samples
        return lacks_samples or self.lacks_held_out(pending.evaluation)


def missing_evals(run: Run, status: RunStatus) -> list[PendingEval]:
    """The evaluations and further metrics that a run requires, and that are not stored."""
    return [pending for eval_key, pending in run.required_evals.items() if eval_key not in status.eval_keys]


def next_plugins(run: Run, folder: RunFolder | None, status: RunStatus) -> tuple[str, ...]:
    """The plugins that the next attempt at an unfinished run loads.

    Training and the held-out stages get the run's own and no others. A sampler's or metric's plugin has an attempt of
    its own afterwards, so whatever it does at import cannot reach a result that is not stored under its name.
    """
    missing = missing_evals(run, status)
    if folder is None or status.step < run.final_step or status.state.redo or not missing:
        return run.plugin_ids
    evaluations = [pending for pending in missing if pending.metric is None]
    for pending in evaluations:
        needs_no_other_plugin = run.plugins_for(pending) == run.plugin_ids
        if needs_no_other_plugin or StoredStages(folder, pending.step).lacks_held_out(pending.evaluation):
            return run.plugin_ids
    return run.plugins_for((evaluations or missing)[0])

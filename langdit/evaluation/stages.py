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
    """Those of one checkpoint. An evaluation of format 1 was stored in one piece, and is taken apart when asked."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        self._folder, self._step = folder, step

    def find(self, name: str) -> Stage | None:
        return self._folder.stage(self._step, name)

    def lacks_held_out(self, evaluation: Evaluation) -> bool:
        return any(self.find(stage_name(stage, evaluation)) is None for stage in held_out_stages(evaluation))

    def needs_checkpoint(self, due: PendingEval) -> bool:
        if due.metric is not None:
            return False
        samples = self.find(stage_name("samples", due.evaluation))
        return samples is None or len(samples["rows"]) < due.evaluation.samples or self.lacks_held_out(due.evaluation)


def next_plugins(run: Run, folder: RunFolder | None, now: RunStatus) -> tuple[str, ...]:
    """The plugins that the next attempt at an unfinished run loads.

    Training and the held-out stages get the run's own and no others. A sampler's or metric's plugin has an attempt of
    its own afterwards, so whatever it does at import cannot reach a result that is not stored under its name.
    """
    missing = [due for eval_key, due in run.required_evals.items() if eval_key not in now.eval_keys]
    if folder is None or now.step < run.final_step or now.state.redo or not missing:
        return run.plugin_ids
    evaluations = [due for due in missing if due.metric is None]
    for due in evaluations:
        if run.plugins_for(due) == run.plugin_ids or StoredStages(folder, due.step).lacks_held_out(due.evaluation):
            return run.plugin_ids
    return run.plugins_for((evaluations or missing)[0])

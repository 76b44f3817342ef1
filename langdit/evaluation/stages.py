"""Which stages of its evaluations a run still lacks, and what it takes to make them. It needs no torch."""

from typing import Any

from langdit.config.evaluations import Evaluation
from langdit.registry.metrics import TRANSITION_KL
from langdit.sweep.run import PendingEval, Run
from langdit.workspace.run_folders.folder import RunFolder
from langdit.workspace.run_folders.stages import held_out_stages, stage_name
from langdit.workspace.run_folders.status import RunStatus

StageRecord = dict[str, Any]


class StoredStages:
    """The stages that are stored for one checkpoint."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        self._folder = folder
        self._step = step

    def _find(self, kind: str, evaluation: Evaluation) -> StageRecord | None:
        return self._folder.stage(self._step, stage_name(kind, evaluation))

    def _lacks_rows(self, kind: str, evaluation: Evaluation) -> bool:
        stage = self._find(kind, evaluation)
        return stage is None or 0 < len(stage["rows"]) < evaluation.samples

    def lacks_held_out(self, evaluation: Evaluation) -> bool:
        """Whether any stage that is measured on held-out rows is missing."""
        return any(self._find(kind, evaluation) is None for kind in held_out_stages(evaluation))

    def needs_checkpoint(self, pending: PendingEval) -> bool:
        """Whether the evaluation lacks a stage that needs the weights. Scoring and metrics need only the samples."""
        evaluation = pending.evaluation
        if pending.metric == TRANSITION_KL:  # The perfect denoiser is measured with it.
            lacks_likelihood = self._find("perfect_likelihood", evaluation) is None
            return lacks_likelihood or self._lacks_rows("perfect_samples", evaluation)
        return pending.metric is None and (self._lacks_rows("samples", evaluation) or self.lacks_held_out(evaluation))


def missing_evals(run: Run, status: RunStatus) -> list[PendingEval]:
    """The evaluations and further metrics that a run requires, and that are not stored."""
    return [pending for eval_key, pending in run.required_evals.items() if eval_key not in status.eval_keys]


def next_plugins(run: Run, folder: RunFolder | None, status: RunStatus) -> tuple[str, ...]:
    """The plugins that the next attempt at an unfinished run loads.

    Training and the held-out stages get the run's own and no others. The plugin of a sampler, metric or probe has an
    attempt of its own afterwards, so whatever it does at import reaches no result that is not stored under its name.
    """
    if status.status == "done" and status.missing_probes:
        return min(map(run.plugins_for, status.missing_probes), key=len)
    missing = missing_evals(run, status)
    if folder is None or status.step < run.furthest_step or status.state.redo or not missing:
        return run.plugin_ids
    evaluations = [pending for pending in missing if pending.metric is None]
    for pending in evaluations:
        needs_no_other_plugin = run.plugins_for(pending) == run.plugin_ids
        if needs_no_other_plugin or StoredStages(folder, pending.step).lacks_held_out(pending.evaluation):
            return run.plugin_ids
    return run.plugins_for((evaluations or missing)[0])

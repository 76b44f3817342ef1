"""What is checked before anything trains."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from filelock import Timeout

from langdit.evaluation.scorer_files import fetch_scorer
from langdit.evaluation.stages import StoredStages
from langdit.orchestration.capacity import check_this_device, check_this_machine
from langdit.orchestration.observer import Observer
from langdit.registry import table as registry
from langdit.sweep.plan import SweepPlan
from langdit.sweep.run import Run
from langdit.training.checkpoint import Checkpoint, require_checkpoint
from langdit.training.checkpoint_repair import ask_to_redo
from langdit.workspace.runs.folder import RunFolder
from langdit.workspace.runs.status import RunStatus
from langdit.workspace.stores.documents import DamagedFileError
from langdit.workspace.workspace import Workspace

FindFolder = Callable[[str | None], RunFolder | None]


def repair_parents(workspace: Workspace, runs: Sequence[Run], find: FindFolder, observer: Observer) -> None:
    """A damaged checkpoint that a new run would start from is found now, so that its parent redoes it."""
    for run in runs:
        parent, own = find(run.parent_run_id), find(run.run_id)
        if parent is None or run.first_step not in parent.checkpoint_steps() or (own and own.checkpoint_steps()):
            continue
        try:
            with workspace.lock(str(run.parent_run_id)).acquire(timeout=0):
                try:
                    Checkpoint.of(parent, run.first_step).verify()
                except DamagedFileError as damage:
                    ask_to_redo(parent, run.first_step, damage)
                    observer.warn(parent.state().warnings[-1])
        except Timeout:
            continue  # Another sweep is writing it.


def check_checkpoints(run: Run, now: RunStatus, find: FindFolder) -> None:
    folder, parent = find(run.run_id), find(run.parent_run_id)
    kept = folder.checkpoint_steps() if folder else []
    if folder is not None and kept:
        with suppress(DamagedFileError):  # The worker mends damage. A newer format is refused here.
            Checkpoint.of(folder, kept[-1]).manifest()
        for eval_key, due in run.required_evals.items():
            pruned = due.step <= kept[-1] and due.step not in (*kept, *now.state.redo)
            if pruned and eval_key not in now.eval_keys and StoredStages(folder, due.step).needs_checkpoint(due):
                require_checkpoint(folder, due.step, "eval.steps")
    if parent is None or kept or run.first_step in parent.state().redo:
        return
    if max(parent.checkpoint_steps(), default=0) > run.first_step:
        require_checkpoint(parent, run.first_step, "train.continue_from")
    if run.first_step in parent.checkpoint_steps():
        with suppress(DamagedFileError):
            Checkpoint.of(parent, run.first_step).require_optimizer()


def check_machine(variants: Sequence[Run], one_worker: bool) -> None:
    for demand, variant in {variant.resources: variant for variant in variants}.items():
        with variant.blamed("resources.workers", "resources.device"):
            check_this_machine([demand.model_copy(update={"workers": 1}) if one_worker else demand])
    for demand, bfloat16 in dict.fromkeys((each.resources, uses_bfloat16(each)) for each in variants):
        check_this_device(demand, bfloat16)


def uses_bfloat16(variant: Run) -> bool:
    return variant.spec().train.precision == "bf16"


def fetch_scorers(variants: Sequence[Run]) -> dict[str, str]:
    """The local folder of each scorer, by its pin."""
    folders = {}
    for pin, variant in {each.content_hashes["eval.scorer"]: each for each in variants if each.evaluated_steps}.items():
        with variant.blamed("eval.scorer"):
            folders[pin] = str(fetch_scorer(variant.spec().eval.scorer))
    return folders


def warn_of_idle_plugins(sweeps: Sequence[SweepPlan], observer: Observer) -> None:
    plugins = [plugin for sweep in sweeps for plugin in sweep.plugins]
    loaded = {each.id for plugin in plugins if registry.parts_of(plugin.digest) for each in (plugin, *plugin.group)}
    for label in dict.fromkeys(plugin.label for plugin in plugins if plugin.id not in loaded):
        observer.warn(f"The plugin {label} registers no part, so no run loads it. Register one, and choose it.")

"""What is checked before anything trains: checkpoints, the machine, corpora, scorers and plugins."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from filelock import Timeout

from langdit import registry
from langdit.config.settings import TRUTH
from langdit.data.assets import check_preparable, check_stored_tokens, has_tokens
from langdit.errors import InputError
from langdit.evaluation.scorer_files import fetch_scorer
from langdit.evaluation.stages import StoredStages
from langdit.orchestration.capacity import check_this_device, runs_on_this_machine
from langdit.orchestration.observer import Observer
from langdit.orchestration.preparation import corpora_of
from langdit.registry.plugin import Plugin
from langdit.sweep.inputs import LocalInput, is_here, local_inputs
from langdit.sweep.run import PendingEval, Run
from langdit.text import listed
from langdit.training.checkpoint import Checkpoint, require_checkpoint
from langdit.training.checkpoint_repair import schedule_repair
from langdit.workspace.run_folders.folder import RunFolder
from langdit.workspace.run_folders.status import RunStatus
from langdit.workspace.stores.documents import DamagedFileError
from langdit.workspace.workspace import Workspace


def repair_parents(workspace: Workspace, runs: Sequence[Run], observer: Observer) -> None:
    """Verifies each checkpoint that a new run would start from, and has the parent train a damaged one again."""
    for run in runs:
        parent = workspace.find_parent(run)
        if parent is None or run.first_step not in parent.checkpoint_steps():
            continue
        own = workspace.find_run(run)
        if own and own.checkpoint_steps():
            continue
        # If the lock is taken, another sweep is writing the parent.
        with suppress(Timeout), workspace.lock(parent.label.run_id).acquire(timeout=0):
            try:
                Checkpoint.of(parent, run.first_step).verify()
            except DamagedFileError as damage:
                schedule_repair(parent, run.first_step, damage)
                observer.warn(parent.state().warnings[-1])


def find_restored_checkpoints(workspace: Workspace, runs: Sequence[Run]) -> None:
    """Has a checkpoint probed after all, if a probe found it damaged and it is whole now."""
    for folder in filter(None, map(workspace.find_run, runs)):
        for step in folder.state().unprobed:
            with suppress(DamagedFileError, Timeout), workspace.lock(folder.label.run_id).acquire(timeout=0):
                Checkpoint.of(folder, step).tensors("ema")
                folder.allow_probes(step)


def _suggest_stored_count(folder: RunFolder, pending: PendingEval) -> None:
    """Refuses an evaluation that cannot be made, if the run has it with another number of samples."""
    for record in map(folder.evaluation, sorted(key for key in folder.eval_keys() if key[0] == pending.step)):
        count = record.get("settings", {}).get("samples", pending.evaluation.samples)
        if (
            count != pending.evaluation.samples
            and pending.evaluation.model_copy(update={"samples": count}).id == record["id"]
        ):
            raise InputError(
                f"eval.samples: {folder.path.removeprefix('trials/')} was evaluated on {count:,} samples at step "
                f"{pending.step}, and has no checkpoint there to draw {pending.evaluation.samples:,} from. Give --set "
                f"eval.samples={count}, or train again with --retrain."
            )


def check_checkpoints(workspace: Workspace, run: Run, now: RunStatus) -> None:
    """Refuses a run that needs a checkpoint which was pruned or deleted, its own or its parent's."""
    folder = workspace.find_run(run)
    kept = folder.checkpoint_steps() if folder else []
    if folder and kept:
        with suppress(DamagedFileError):  # The worker repairs damage. A newer format is refused here.
            Checkpoint.of(folder, kept[-1]).manifest()
    for eval_key, pending in run.required_evals.items():
        is_gone = pending.step <= now.step and pending.step not in (*kept, *now.state.redo)
        is_missing = is_gone and eval_key not in now.eval_keys
        if folder and is_missing and StoredStages(folder, pending.step).needs_checkpoint(pending):
            _suggest_stored_count(folder, pending)
            require_checkpoint(folder, pending.step, "eval.steps")

    parent = workspace.find_parent(run)
    if parent is None or kept or run.first_step in parent.state().redo:
        return
    if max(parent.checkpoint_steps(), default=0) > run.first_step or (parent.state().reached or 0) >= run.first_step:
        require_checkpoint(parent, run.first_step, "train.continue_from")
    if run.first_step in parent.checkpoint_steps():
        with suppress(DamagedFileError):
            Checkpoint.of(parent, run.first_step).require_optimizer()


def uses_bfloat16(run: Run) -> bool:
    """Whether the run trains in bfloat16, which an old GPU lacks."""
    return bool(run.settings["train.precision"] == "bf16")


def check_machine(runs: Sequence[Run], one_worker: bool) -> None:
    """Refuses runs that this machine cannot hold or compute. With `one_worker`, a run counts as a single worker."""
    for demand, run in {run.resources: run for run in runs}.items():
        with run.blamed("resources.workers", "resources.device"):
            runs_on_this_machine(demand.model_copy(update={"workers": 1}) if one_worker else demand)
    for demand, bfloat16 in dict.fromkeys((run.resources, uses_bfloat16(run)) for run in runs):
        check_this_device(demand, bfloat16)


def require_inputs(workspace: Workspace, inputs: Iterable[LocalInput]) -> None:
    """Asks for each of these inputs that is not here. Token files stand in for the corpus and tokenizer of theirs."""
    lacking = (each for each in inputs if not (each.data_key and has_tokens(workspace, each.data_key)))
    if missing := list(dict.fromkeys(str(each) for each in lacking if not is_here(each.location))):
        raise InputError(
            f"what is left to do needs {listed(missing)}, which {'is' if len(missing) == 1 else 'are'} not here. "
            "Any path with the same contents will do: give it as --input PATH, or with --set for its setting."
        )


def check_corpora(workspace: Workspace, runs: Sequence[Run]) -> None:
    """Refuses a corpus or tokenizer with a fault that can be found in seconds."""
    require_inputs(workspace, (each for each in local_inputs(runs) if each.data_key))
    for key, (run, source) in corpora_of(runs).items():
        with run.blamed("data.source"), source.blamed():
            check_preparable(workspace, key, source.data)


def check_stored_corpora(workspace: Workspace, runs: Sequence[Run]) -> None:
    """Refuses a corpus whose stored token files were misread, even if its runs have finished."""
    for key, (run, source) in corpora_of(runs).items():
        with run.blamed("data.source"), source.blamed():
            check_stored_tokens(workspace, key, source.data)


def fetch_scorers(runs: Sequence[Run]) -> dict[str, str]:
    """Downloads the runs' scorers where need be, and gives the local folder of each by its content hash."""
    folders = {}
    for key, run in {run.content_hashes["eval.scorer"]: run for run in runs if run.required_steps}.items():
        if key != TRUTH:  # That is stored with the token files.
            with run.blamed("eval.scorer"):
                folders[key] = str(fetch_scorer(run.settings["eval.scorer"]))
    return folders


def warn_of_idle_plugins(plugins: Sequence[Plugin], observer: Observer) -> None:
    """Warns of each plugin that registers no part, and that no other plugin imports."""
    with_parts = [plugin for plugin in plugins if registry.parts_of(plugin.digest)]
    loaded = {member.source_digest for plugin in with_parts for member in plugin.members}
    for label in dict.fromkeys(plugin.label for plugin in plugins if plugin.source_digest not in loaded):
        observer.warn(f"The plugin {label} registers no part, so no run loads it. Register one, and choose it.")

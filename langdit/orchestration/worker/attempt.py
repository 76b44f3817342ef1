"""What each worker does in an attempt: take the run's lock, find its files, and train or evaluate."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import torch
from filelock import Timeout

from langdit.data.assets import cached_on_node, data_path
from langdit.data.tokens import Corpus
from langdit.errors import InputError
from langdit.evaluation.evaluator import Evaluator, LostSamplesError
from langdit.evaluation.scorer_files import scorer_bytes
from langdit.evaluation.stages import StoredStages
from langdit.model.buffers import keep_freed_pages
from langdit.orchestration.capacity import check_this_device
from langdit.orchestration.messages import Job, Outcome, Setup
from langdit.registry.plugin_code import activate
from langdit.sweep.run import Run
from langdit.training.checkpoint_repair import DamagedCheckpointError, ask_to_redo
from langdit.training.distributed import DistributedContext
from langdit.training.heartbeat import Heartbeat
from langdit.training.memory import fitting_micro_batch, shortage
from langdit.training.trainer import Trainer, refuse_other_tokens
from langdit.workspace.runs.folder import RunFolder, State
from langdit.workspace.runs.status import run_status
from langdit.workspace.stores.base import LocalStore
from langdit.workspace.workspace import Workspace

_LOCK_SECONDS = 3.0


def _device(run: Run) -> torch.device:
    if run.resources.device == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())  # Ray Train has selected this worker's.


def _micro_batch(workspace: Workspace, run: Run, distributed: DistributedContext) -> int:
    """Dropout depends on it, so the first run of a sweep fixes it for all."""
    if run.resources.micro_batch is not None:
        return run.resources.micro_batch
    assert run.sizing is not None
    fitting = fitting_micro_batch(
        distributed.device, run.resources.gpu_share, run.sizing.row_bytes, run.sizing.parameters
    )
    return int(workspace.decide_once(f"micro-batch-{run.sizing.name}", {"rows": fitting})["rows"])


def _warn_of_memory(run: Run, folder: RunFolder, distributed: DistributedContext, scorers: Iterable[Path]) -> None:
    assert run.sizing is not None
    row_bytes = run.sizing.row_bytes if run.resources.micro_batch is None else 0
    largest = max(map(scorer_bytes, scorers), default=0)
    warning = shortage(distributed.device, run.resources.gpu_share, row_bytes, run.sizing.parameters, largest)
    if warning and warning not in folder.state().warnings:
        folder.warn(warning)


def attempt(
    setup: Setup, plan: Job, rank: int, size: int, should_stop: Callable[[], bool], heartbeat: Heartbeat
) -> Outcome:
    (run,) = plan.runs
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(run.resources.threads)
    distributed, workspace = DistributedContext(rank, size, _device(run)), Workspace(setup.workspace)
    if not workspace.exists:
        raise InputError(f"a worker's node cannot see the workspace {setup.workspace}. Mount it there, or use S3.")
    if distributed.device.type == "cpu":
        keep_freed_pages()
    activate(plan.plugins)
    check_this_device(run.resources, run.spec().train.precision == "bf16")  # This node may have joined since the start.
    with ExitStack() as held:
        # The process that writes holds the lock, because it may outlive the sweep that started it.
        busy = False
        try:
            if distributed.is_rank_zero:
                held.enter_context(workspace.lock(run.run_id).acquire(timeout=_LOCK_SECONDS))
        except Timeout:
            busy = True
        if distributed.any(busy):
            return Outcome(status="partial", retry=True)
        try:
            return _work(plan, workspace, setup.address is not None, distributed, should_stop, heartbeat)
        except DamagedCheckpointError as damage:
            if distributed.is_rank_zero and (folder := workspace.find_run(run)):
                ask_to_redo(folder, damage.step, damage)
            return Outcome(status="partial", retry=True)
        except LostSamplesError:
            return Outcome(status="partial", retry=True)


def _work(
    plan: Job,
    workspace: Workspace,
    on_cluster: bool,
    distributed: DistributedContext,
    should_stop: Callable[[], bool],
    heartbeat: Heartbeat,
) -> Outcome:
    (run,), store = plan.runs, workspace.store
    folder = workspace.find_run(run)
    if folder is None:
        raise InputError("its folder was moved away while the sweep ran. Run the same command again.")
    spec, tokens = run.spec(), data_path(run.data_key)
    in_place = isinstance(store, LocalStore) and not on_cluster
    corpus = Corpus(workspace.local_folder / tokens if in_place else cached_on_node(store, tokens), spec.data)
    wanted = {due.evaluation.scorer for due in run.required_evals.values()}
    scorers = {
        pin: cached_on_node(store, place) if on_cluster else Path(place)
        for pin, place in plan.scorers.items()
        if pin in wanted
    }
    micro_batch = min(_micro_batch(workspace, run, distributed), -(-spec.train.batch // distributed.size))
    if distributed.is_rank_zero and distributed.device.type == "cuda":
        _warn_of_memory(run, folder, distributed, scorers.values())
    if distributed.any(should_stop()):
        return Outcome(status="partial")

    def after_a_batch() -> bool:
        heartbeat.beat()
        return should_stop()

    evaluator = Evaluator(
        run, workspace, folder, corpus, scorers, micro_batch, plan.plugin_ids, distributed, after_a_batch
    )
    # The loop may go back to an earlier checkpoint and train, so it never runs beside an evaluation's plugins.
    if plan.plugin_ids != run.plugin_ids or distributed.broadcast(
        distributed.is_rank_zero and _only_lacks_evaluations(run, folder)
    ):
        return Outcome(status=_only_evaluate(evaluator))
    parent = workspace.find_parent(run)
    status = Trainer(run, folder, parent, corpus, micro_batch, evaluator, distributed, should_stop, heartbeat).run()
    return Outcome(status=status, cause=folder.state().cause if status == "diverged" else "")


def _only_lacks_evaluations(run: Run, folder: RunFolder) -> bool:
    """Where the last checkpoints were deleted, the loop would train up to them again for no evaluation's sake."""
    now = run_status(run, folder)
    if now.step < run.final_step or now.state.redo:
        return False
    missing = (due for eval_key, due in run.required_evals.items() if eval_key not in now.eval_keys)
    needed = {due.step for due in missing if StoredStages(folder, due.step).needs_checkpoint(due)}
    kept = folder.checkpoint_steps()
    return not needed or (needed.issubset(kept) and kept[-1] < run.final_step)


def _only_evaluate(evaluator: Evaluator) -> State:
    run, folder, distributed = evaluator.run, evaluator.folder, evaluator.distributed
    refuse_other_tokens(folder, evaluator.corpus)
    if distributed.is_rank_zero:
        folder.update_state(fault=None, cause="")
        folder.write_progress(run.final_step, "evaluating")
    for step in run.required_steps:
        evaluator(step)
        if distributed.any(evaluator.should_stop()):
            return "partial"
    return "done"

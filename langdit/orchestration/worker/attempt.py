"""What each worker does in an attempt: take the run's lock, find its files, and train or evaluate."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import torch
from filelock import Timeout

from langdit.errors import InputError
from langdit.evaluation.evaluator import DivergedError, Evaluator, LostSamplesError
from langdit.evaluation.scorer_files import scorer_bytes
from langdit.evaluation.stages import StoredStages, missing_evals
from langdit.model.buffers import keep_freed_pages
from langdit.orchestration.capacity import check_this_device
from langdit.orchestration.messages import Job, Outcome, Setup
from langdit.orchestration.worker.local_files import local_files
from langdit.registry.plugin_code import activate
from langdit.sweep.run import Run
from langdit.training.checkpoint_repair import DamagedCheckpointError, schedule_repair
from langdit.training.distributed import DistributedContext
from langdit.training.heartbeat import Heartbeat
from langdit.training.memory import fitting_micro_batch, memory_warning
from langdit.training.trainer import Trainer, refuse_other_tokens
from langdit.workspace.run_folders.folder import RunFolder, State
from langdit.workspace.run_folders.status import divergence_cause, run_status
from langdit.workspace.workspace import Workspace

_LOCK_SECONDS = 3.0
_TRY_AGAIN = Outcome(status="partial", retry=True)


def attempt(
    setup: Setup, job: Job, rank: int, size: int, should_stop: Callable[[], bool], heartbeat: Heartbeat
) -> Outcome:
    """Does what the job's run still lacks, as worker `rank` of `size`. All of the run's workers call it together."""
    run = job.run
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(run.resources.threads)
    distributed = DistributedContext(rank, size, _device(run))
    workspace = Workspace(setup.workspace)
    if not workspace.exists:
        raise InputError(f"a worker's node cannot see the workspace {setup.workspace}. Mount it there, or use S3.")
    if distributed.device.type == "cpu":
        keep_freed_pages()
    activate(job.plugins, workspace.store.download)
    check_this_device(run.resources, run.spec().train.precision == "bf16")  # This node may have joined since the start.
    with ExitStack() as locks:
        # The process that writes holds the lock, because it may outlive the sweep that started it.
        is_held_by_another = False
        if distributed.is_rank_zero:
            try:
                locks.enter_context(workspace.lock(run.run_id).acquire(timeout=_LOCK_SECONDS))
            except Timeout:
                is_held_by_another = True
        if distributed.any(is_held_by_another):
            return _TRY_AGAIN
        folder = workspace.find_run(run)
        if folder is None:
            raise InputError("its folder was moved away while the sweep ran. Run the same command again.")
        try:
            return _train_or_evaluate(setup, job, workspace, folder, distributed, should_stop, heartbeat)
        except DamagedCheckpointError as damage:
            if distributed.is_rank_zero:
                schedule_repair(folder, damage.step, damage)
            return _TRY_AGAIN
        except LostSamplesError:
            return _TRY_AGAIN
        except DivergedError as divergence:
            if distributed.is_rank_zero:
                folder.record_divergence(divergence.step, "its held-out bound is not finite.")
            return Outcome(status="diverged", cause=divergence_cause(divergence.step))


def _train_or_evaluate(
    setup: Setup,
    job: Job,
    workspace: Workspace,
    folder: RunFolder,
    distributed: DistributedContext,
    should_stop: Callable[[], bool],
    heartbeat: Heartbeat,
) -> Outcome:
    run = job.run

    def show(phase: str) -> None:
        if distributed.is_rank_zero:
            folder.write_progress(folder.progress().get("step", run.first_step), phase)

    files = local_files(workspace, job, setup.address is not None, should_stop, heartbeat, show)
    if distributed.any(files is None or should_stop()):
        return Outcome(status="partial")
    assert files is not None
    corpus, scorers = files
    rows_per_worker = math.ceil(run.spec().train.batch / distributed.size)
    micro_batch = min(*distributed.gather(_micro_batch(workspace, run, distributed.device)), rows_per_worker)
    if distributed.is_rank_zero and distributed.device.type == "cuda":
        _warn_of_memory(run, folder, distributed.device, scorers.values())

    def beat_and_check_stop() -> bool:
        heartbeat.beat()
        return should_stop()

    evaluator = Evaluator(
        run, workspace, folder, corpus, scorers, micro_batch, job.plugin_ids, distributed, beat_and_check_stop
    )
    # The trainer may go back to an earlier checkpoint and train, so it never runs beside an evaluation's plugins.
    has_eval_plugins = job.plugin_ids != run.plugin_ids
    if has_eval_plugins or distributed.broadcast(distributed.is_rank_zero and _can_skip_trainer(run, folder)):
        return Outcome(status=_only_evaluate(evaluator))
    parent = workspace.find_parent(run)
    trainer = Trainer(
        run, folder, parent, corpus, micro_batch, evaluator.evaluate_step, distributed, should_stop, heartbeat
    )
    status = trainer.run()
    return Outcome(status=status, cause=run_status(run, folder).cause if status == "diverged" else "")


def _device(run: Run) -> torch.device:
    if run.resources.device == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())  # Ray Train has selected this worker's.


def _micro_batch(workspace: Workspace, run: Run, device: torch.device) -> int:
    """The rows of a micro-batch. Dropout depends on it, so the first run of a sweep fixes it for all.

    A smaller card than that run's takes as many as it has room for.
    """
    if run.resources.micro_batch is not None:
        return run.resources.micro_batch
    assert run.sizing is not None
    fitting = fitting_micro_batch(device, run.resources.gpu_share, run.sizing.row_bytes, run.sizing.parameters)
    decided = workspace.decide_once(f"micro-batch-{run.sizing.name}", {"rows": fitting})
    return min(int(decided["rows"]), fitting)


def _warn_of_memory(run: Run, folder: RunFolder, device: torch.device, scorers: Iterable[Path]) -> None:
    assert run.sizing is not None
    row_bytes = run.sizing.row_bytes if run.resources.micro_batch is None else 0
    largest_scorer = max(map(scorer_bytes, scorers), default=0)
    warning = memory_warning(device, run.resources.gpu_share, row_bytes, run.sizing.parameters, largest_scorer)
    if warning and warning not in folder.state().warnings:
        folder.warn(warning)


def _can_skip_trainer(run: Run, folder: RunFolder) -> bool:
    """Whether training is finished, so that the trainer would only redo checkpoints that were deleted."""
    status = run_status(run, folder)
    if status.step < run.furthest_step or status.state.redo:
        return False
    needed_steps = {
        pending.step
        for pending in missing_evals(run, status)
        if StoredStages(folder, pending.step).needs_checkpoint(pending)
    }
    kept_steps = folder.checkpoint_steps()
    # With the last checkpoint in place the trainer trains nothing, and it can repair a damaged checkpoint.
    return not needed_steps or (needed_steps.issubset(kept_steps) and kept_steps[-1] < run.furthest_step)


def _only_evaluate(evaluator: Evaluator) -> State:
    refuse_other_tokens(evaluator.folder, evaluator.corpus)
    if evaluator.distributed.is_rank_zero:
        evaluator.folder.update_state(fault=None, cause="")
        evaluator.folder.write_progress(evaluator.run.furthest_step, "evaluating")
    for step in evaluator.run.required_steps:
        evaluator.evaluate_step(step)
        if evaluator.distributed.any(evaluator.should_stop()):
            return "partial"
    return "done"

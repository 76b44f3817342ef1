"""What each worker does with a job: take the run's lock, find its files, and call the loop."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
from filelock import Timeout

from langdit.data.assets import cached_on_node
from langdit.data.tokens import Corpus
from langdit.errors import InputError
from langdit.evaluation.evaluator import Evaluator
from langdit.orchestration.jobs import Assignment, Job, Outcome
from langdit.spec.plugin_source import activate
from langdit.spec.settings import RunSpec
from langdit.training.loop import Task, train
from langdit.training.memory import fitting_micro_batch
from langdit.training.team import Team
from langdit.workspace.store import LocalStore
from langdit.workspace.workspace import Workspace

_LOCK_SECONDS = 3.0


def _device(job: Job) -> torch.device:
    if job.resources.device == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())  # Ray Train has selected this worker's.


def _micro_batch(workspace: Workspace, job: Job, team: Team) -> int:
    """Dropout depends on it, so the first run of a sweep fixes it for all."""
    if job.resources.micro_batch is not None:
        return job.resources.micro_batch
    fitting = fitting_micro_batch(team.device, job.resources.gpu_share, job.fit.row_bytes, job.fit.parameters)
    return int(workspace.decide_once(f"micro-batch-{job.fit.name}", {"rows": fitting})["rows"])


def run_job(assignment: Assignment, rank: int, size: int, should_stop: Callable[[], bool]) -> Outcome:
    setup, job = assignment.setup, assignment.job
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(job.resources.threads)
    team, workspace = Team(rank, size, _device(job)), Workspace(setup.workspace)
    if not workspace.exists:
        raise InputError(f"a worker's node cannot see the workspace {setup.workspace}. Mount it there, or use S3.")
    for plugin in assignment.plugins:
        activate(plugin)
    with ExitStack() as held:
        # The process that writes holds the lock, because it may outlive the sweep that started it.
        busy = False
        try:
            if team.leads:
                held.enter_context(workspace.lock(job.run_id).acquire(timeout=_LOCK_SECONDS))
        except Timeout:
            busy = True
        if team.any(busy):
            return Outcome(status="busy")
        return _train(assignment, workspace, team, should_stop)


def _train(assignment: Assignment, workspace: Workspace, team: Team, should_stop: Callable[[], bool]) -> Outcome:
    job, store, on_cluster = assignment.job, workspace.store, assignment.setup.address is not None
    folder = workspace.find_run(job.run_id)
    if folder is None:
        raise InputError("its folder was moved away while the sweep ran. Run the same command again.")
    spec = RunSpec.model_validate(job.spec)
    in_place = isinstance(store, LocalStore) and not on_cluster
    corpus = Corpus(
        workspace.local_folder / job.data_path if in_place else cached_on_node(store, job.data_path), spec.data
    )
    wanted = {evaluation.scorer for evaluations in job.due.values() for evaluation in evaluations}
    scorers = {
        pin: cached_on_node(store, place) if on_cluster else Path(place)
        for pin, place in assignment.scorers.items()
        if pin in wanted
    }
    micro_batch = min(_micro_batch(workspace, job, team), -(-spec.train.batch // team.size))
    parent = workspace.find_run(job.parent_run_id) if job.parent_run_id else None
    task = Task(spec, job.seed, job.last_step, tuple(job.due), micro_batch, parent)
    if team.any(should_stop()):
        return Outcome(status="stopped")
    evaluator = Evaluator(task, folder, corpus, job.due, scorers, team, should_stop)
    ending = train(task, folder, corpus, evaluator, team, should_stop)
    return Outcome(status=ending, cause=folder.state().cause if ending == "diverged" else "")

"""The training loop: resume, step, log, checkpoint and evaluate. Start at `Trainer.run`."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from langdit.config.rate_schedule import rate_factor
from langdit.data.order import source_offsets
from langdit.data.tokens import Corpus
from langdit.errors import InputError
from langdit.formulations.building import build, check_wiring
from langdit.model.randomness import to_device
from langdit.sweep.run import Run
from langdit.training import checkpoint_repair
from langdit.training.checkpoint import Checkpoint, latest_valid_step
from langdit.training.checkpoint_writer import CheckpointWriter
from langdit.training.distributed import DistributedContext
from langdit.training.heartbeat import Heartbeat
from langdit.training.progress_writer import ProgressWriter
from langdit.training.starting_weights import load_weights
from langdit.training.step import TrainStep
from langdit.workspace.run_folders.folder import RunFolder, State
from langdit.workspace.run_folders.provenance import code_provenance
from langdit.workspace.run_folders.status import divergence_cause

_PREFETCHED_STEPS = 16


class Trainer:
    """Does what is missing of one run. Every worker has one, and only rank 0's writes to the run's folder.

    `parent` is the folder of the run that this one continues from, if any. `evaluate_step` is an `Evaluator`'s. All
    workers call it with a step, once that step's checkpoint is written.
    """

    def __init__(
        self,
        run: Run,
        folder: RunFolder,
        parent: RunFolder | None,
        corpus: Corpus,
        micro_batch: int,
        evaluate_step: Callable[[int], None],
        distributed: DistributedContext,
        should_stop: Callable[[], bool],
        heartbeat: Heartbeat,
    ) -> None:
        self._run = run
        self._spec = run.spec()
        self._folder = folder
        self._parent = parent
        self._corpus = corpus
        self._micro_batch = micro_batch
        self._evaluate_step = evaluate_step
        self._distributed = distributed
        self._should_stop = should_stop
        self._heartbeat = heartbeat
        self._writer = CheckpointWriter(run, folder, corpus.tokenizer, heartbeat)
        self._progress = ProgressWriter(folder)
        self._log_every = self._spec.resources.log_every or min(max(self._spec.train.steps // 100, 1), 100)
        self._attempt = 0
        self._train_seconds = 0.0
        self._counted_from = {"step": 0.0, "flops": 0.0}
        """Where this run's own training began: zero, or its parent's step and FLOPs."""

    def run(self) -> State:
        """Repairs damaged checkpoints, catches up on evaluations, and trains to the run's last step."""
        with closing(self._progress), closing(self._writer):
            state = self._run_attempt()
            self._writer.wait()
        return state

    def _run_attempt(self) -> State:
        resumed, kept_steps, damaged_steps = self._distributed.on_rank_zero(self._begin_attempt)
        start = resumed or self._spec.train.first_step
        for step in damaged_steps:
            if not self._repair_checkpoint(step):
                return "partial"
        for step in self._run.required_steps:
            if step <= start and not self._evaluate(step):
                return "partial"
        if start >= self._run.furthest_step:
            return "done"
        return self._train(self._load(resumed), start, kept_steps)

    def _begin_attempt(self) -> tuple[int | None, set[int], list[int]]:
        """Records this attempt. Returns the step to resume from, the steps to keep, and those to repair."""
        folder = self._folder
        attempts = folder.state().attempts
        if folder.checkpoint_steps():
            refuse_other_tokens(folder, self._corpus)
        resumed = latest_valid_step(folder)
        start = resumed or self._spec.train.first_step
        attempt = device_provenance(self._distributed.device) | {
            "time": time.time(),
            "trains": start < self._run.furthest_step,
            "resumed_from": start,
            "workers": self._distributed.size,
            **self._run.resources.model_dump(include={"threads", "compile", "gpu_share"}),
            "micro_batch": self._micro_batch,
            "data_checksum": self._corpus.checksum,
        }
        damaged_steps = [step for step in folder.state().redo if step < start]
        folder.update_state(fault=None, cause="", attempts=(*attempts, attempt), redo=damaged_steps)
        self._attempt = max(len(attempts), folder.journal.last_attempt()) + 1  # The list may have been lost.
        folder.log(f"Attempt {self._attempt} starts after step {start}, with {self._distributed.size} worker(s).")
        folder.journal.rewind(start)
        folder.protect(self._run.kept_steps)
        folder.write_progress(start, "training")
        return resumed, folder.protected_steps(), damaged_steps

    def _load(self, resumed: int | None) -> TrainStep:
        """Builds the model and optimiser: from this run's checkpoint, or else its parent's, or else its start."""
        model = build(self._spec, self._run.seed, self._corpus.tokenizer.eos).to(self._distributed.device)
        if resumed is None and self._parent is None:
            load_weights(model, self._run.start, self._folder.store)
        check_wiring(model)
        train_step = TrainStep(model, self._run.seed, self._distributed, self._micro_batch)
        if resumed is not None:
            checkpoint = Checkpoint.of(self._folder, resumed)
        elif self._parent is not None:
            checkpoint = Checkpoint.of(self._parent, self._spec.train.first_step)
        else:
            self._train_seconds = 0.0
            return train_step
        train_step.restore(checkpoint.state())
        totals = checkpoint.manifest()
        origin = totals["counted_from"] if resumed else totals
        self._counted_from = {"step": origin["step"], "flops": origin["flops"]}
        self._train_seconds = totals["train_seconds"]
        return train_step

    def _train(self, train_step: TrainStep, start: int, kept_steps: set[int]) -> State:
        """Takes the steps after `start`, until the run is done, diverges or is told to stop."""
        is_rank_zero = self._distributed.is_rank_zero
        eval_steps = set(self._run.required_steps)
        # Kept on the device and read only now and then, so that a step never waits. It is the same on every worker.
        first_bad_step = torch.zeros((), dtype=torch.int64, device=self._distributed.device)
        timed_since = time.perf_counter()
        timed_after_step = start
        for step, tokens in self._batches(start, self._run.furthest_step, train_step.rows):
            metrics = train_step.step(step, tokens)
            is_finite = (metrics["train/loss"] + metrics["train/grad_norm"]).isfinite()
            first_bad_step = torch.where(is_finite | (first_bad_step > 0), first_bad_step, step)
            stops = self._is_told_to_stop()
            self._heartbeat.stepped()

            logs = step == 1 or step % self._log_every == 0 or step == self._spec.train.steps
            saves = stops or step in kept_steps or step % self._spec.resources.checkpoint_every == 0
            if logs or saves:
                if int(first_bad_step):
                    self._record_divergence(int(first_bad_step))
                    return "diverged"
                seconds = time.perf_counter() - timed_since
                self._train_seconds += seconds
                if logs and is_rank_zero:
                    self._log(step, metrics, (step - timed_after_step) / seconds)
                timed_since = time.perf_counter()
                timed_after_step = step
            if saves:
                train_step.buffers.release()  # A checkpoint's copy and an evaluation need that memory.
                if is_rank_zero:
                    self._progress.publish(step, "training")  # A resumed run does not log these steps again.
                    self._writer.start(step, train_step, self._totals(step))
            elif is_rank_zero:
                self._progress.publish_if_due(step)

            if stops:
                return "partial"
            if step in eval_steps:
                if not self._evaluate(step):
                    return "partial"
                timed_since = time.perf_counter()
        return "done"

    def _evaluate(self, step: int) -> bool:
        """Evaluates a step's checkpoint. Returns false if the run was told to stop meanwhile."""
        self._writer.wait()
        with self._heartbeat.between_steps():
            if self._distributed.is_rank_zero:
                self._progress.publish(max([step, *self._folder.checkpoint_steps()]), "evaluating")
            self._distributed.barrier()  # The other workers wait here until the checkpoint is whole.
            self._evaluate_step(step)
            return not self._is_told_to_stop()

    def _repair_checkpoint(self, damaged_step: int) -> bool:
        """Trains a damaged checkpoint again, and leaves the later ones alone. Returns false if told to stop."""
        began = time.perf_counter()
        with self._heartbeat.between_steps():
            resumed = self._distributed.on_rank_zero(
                lambda: checkpoint_repair.valid_step_before(self._folder, damaged_step)
            )
            train_step = self._load(resumed)
            start = resumed or self._spec.train.first_step
            for step, tokens in self._batches(start, damaged_step, train_step.rows):
                train_step.step(step, tokens)
                self._heartbeat.beat()
                if self._is_told_to_stop():
                    return False
            self._train_seconds += time.perf_counter() - began
            if self._distributed.is_rank_zero:
                replacement = checkpoint_repair.replacement(self._folder)
                self._writer.write(replacement, train_step.state(), self._totals(damaged_step))
                checkpoint_repair.put_in_place(self._folder, damaged_step)
            self._distributed.barrier()
        return True

    def _batches(self, start: int, last: int, rows: range) -> Iterator[tuple[int, Tensor]]:
        """Yields each step after `start` with this worker's tokens. The next few are read in the background."""
        steps = range(start + 1, last + 1)
        groups = [steps[index : index + _PREFETCHED_STEPS] for index in range(0, len(steps), _PREFETCHED_STEPS)]
        seed = self._run.seed
        offsets = source_offsets(seed, self._run.readings)
        with ThreadPoolExecutor(1) as reader:

            def read(group: range) -> Future[Any]:
                return reader.submit(self._corpus.training_rows, seed, group, rows, self._spec.train.batch, offsets)

            upcoming = read(groups[0])
            for index, group in enumerate(groups):
                tokens = upcoming.result()
                if index + 1 < len(groups):
                    upcoming = read(groups[index + 1])
                yield from zip(group, to_device(tokens, self._distributed.device), strict=True)

    def _log(self, step: int, metrics: dict[str, Tensor], steps_per_second: float) -> None:
        train = self._spec.train
        values = {name: float(value) for name, value in metrics.items()}
        values["train/lr"] = train.lr * rate_factor(self._spec, step)
        values["train/flops"] = self._flops(step)
        values["train/tokens_per_s"] = steps_per_second * train.batch * self._spec.data.length
        self._folder.journal.append(step, self._attempt, values)

    def _record_divergence(self, step: int) -> None:
        if self._distributed.is_rank_zero:
            self._progress.publish(step, "training")
            self._folder.record_divergence(step, divergence_cause(step))

    def _totals(self, step: int) -> dict[str, Any]:
        return {
            "step": step,
            "flops": self._flops(step),
            "train_seconds": self._train_seconds,
            "counted_from": self._counted_from,
        }

    def _flops(self, step: int) -> float:
        # One product from the run's start, so that resuming cannot change its rounding.
        return self._counted_from["flops"] + (step - self._counted_from["step"]) * self._run.step_flops

    def _is_told_to_stop(self) -> bool:
        return self._distributed.any(self._should_stop())


def device_provenance(device: torch.device) -> dict[str, str]:
    """Returns the versions of langdit and torch, and the device's name, which are stored with each result."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    return code_provenance() | {"torch_version": str(torch.__version__), "device_name": name}


def refuse_other_tokens(folder: RunFolder, corpus: Corpus) -> None:
    """Raises InputError if the run's last attempt trained on other token files than the corpus has now."""
    attempts = folder.state().attempts
    if attempts and attempts[-1]["data_checksum"] not in (None, corpus.checksum):
        raise InputError(
            "the token files differ from those that this run was trained on: the data set or tokenizer changed "
            "under its name. Pin data.revision, or redo the run with --retrain."
        )

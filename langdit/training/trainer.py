"""The training loop: resume, step, log, checkpoint and evaluate."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from langdit.data.tokens import Corpus
from langdit.errors import InputError
from langdit.formulations.building import build, check_wiring
from langdit.model.randomness import to_device
from langdit.registry.plugin_code import active_plugins
from langdit.sweep.run import Run
from langdit.training import checkpoint_repair as mending
from langdit.training.checkpoint import Checkpoint, newest_sound_step
from langdit.training.distributed import DistributedContext
from langdit.training.heartbeat import Heartbeat
from langdit.training.step import Snapshot, TrainStep, rate_factor
from langdit.workspace.runs.folder import RunFolder, State
from langdit.workspace.runs.plugin_copies import plugin_files
from langdit.workspace.runs.provenance import code_provenance

_PUBLISH_SECONDS = 2.0
_PREFETCHED_STEPS = 16


def device_provenance(device: torch.device) -> dict[str, str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    return code_provenance() | {"torch_version": str(torch.__version__), "device_name": name}


def refuse_other_tokens(folder: RunFolder, corpus: Corpus) -> None:
    if any(attempt["data_checksum"] not in (None, corpus.checksum) for attempt in folder.state().attempts[-1:]):
        raise InputError(
            "the token files differ from those that this run was trained on: the data set or tokenizer changed "
            "under its name. Pin data.revision, or redo the run with --retrain."
        )


class Trainer:
    """Does what is missing of a run. `evaluate` is called by all workers, once a step's checkpoint is written."""

    def __init__(
        self,
        run: Run,
        folder: RunFolder,
        parent: RunFolder | None,
        corpus: Corpus,
        micro_batch: int,
        evaluate: Callable[[int], None],
        distributed: DistributedContext,
        should_stop: Callable[[], bool],
        heartbeat: Heartbeat,
    ) -> None:
        self._run, self._spec, self._folder, self._parent = run, run.spec(), folder, parent
        self._corpus, self._micro_batch, self._pulse = corpus, micro_batch, heartbeat
        self._evaluate, self._team, self._should_stop = evaluate, distributed, should_stop
        self._log_every = self._spec.resources.log_every or min(max(self._spec.train.steps // 100, 1), 100)
        self._writer = ThreadPoolExecutor(1)
        self._written: Future[None] | None = None
        self._published = 0.0
        self._attempt = 0
        self._inherited = {"step": 0.0, "flops": 0.0}
        self._seconds = 0.0

    def run(self) -> State:
        resumed, kept = self._team.broadcast(self._begin() if self._team.is_rank_zero else (None, set()))
        start = resumed or self._spec.train.first_step
        for step in self._team.broadcast(self._folder.state().redo if self._team.is_rank_zero else ()):
            if not self._redo(step):
                return "partial"
        for step in self._run.required_steps:
            if step <= start and not self._evaluated(step):
                return "partial"
        if start >= self._run.final_step:
            return "done"
        stepper = self._stepper_from(resumed)
        with self._writer:
            ending = self._advance(stepper, start, kept)
            self._finish_writing()
        return ending

    def _begin(self) -> tuple[int | None, set[int]]:
        folder, run, attempts = self._folder, self._run, self._folder.state().attempts
        if folder.checkpoint_steps():
            refuse_other_tokens(folder, self._corpus)
        resumed = newest_sound_step(folder)
        start = resumed or self._spec.train.first_step
        attempt = device_provenance(self._team.device) | {
            "time": time.time(),
            "trains": start < run.final_step,
            "resumed_from": start,
            "workers": self._team.size,
            "micro_batch": self._micro_batch,
            "data_checksum": self._corpus.checksum,
        }
        redo = [step for step in folder.state().redo if step < start]
        folder.update_state(fault=None, cause="", attempts=(*attempts, attempt), redo=redo)
        self._attempt = max(len(attempts), folder.journal.last_attempt()) + 1  # The list may have been lost.
        folder.log(f"Attempt {self._attempt} starts after step {start}, with {self._team.size} worker(s).")
        folder.journal.rewind(start)
        folder.protect(run.kept_steps)
        folder.write_progress(start, "training")
        return resumed, folder.protected_steps()

    def _stepper_from(self, resumed: int | None) -> TrainStep:
        model = build(self._spec, self._run.seed, self._corpus.tokenizer.eos).to(self._team.device)
        check_wiring(model)
        stepper = TrainStep(model, self._run.seed, self._team, self._micro_batch)
        self._restore(stepper, resumed)
        return stepper

    def _redo(self, last: int) -> bool:
        """Trains a damaged checkpoint again, and leaves the later ones alone. False if the run was told to stop."""
        distributed, began = self._team, time.perf_counter()
        with self._pulse.between_steps():
            resumed = distributed.broadcast(
                mending.sound_step_before(self._folder, last) if distributed.is_rank_zero else None
            )
            stepper = self._stepper_from(resumed)
            steps = range((resumed or self._spec.train.first_step) + 1, last + 1)
            for step, tokens in zip(steps, self._batches(steps, stepper.rows), strict=True):
                stepper.step(step, tokens)
                self._pulse.beat()
                if distributed.any(self._should_stop()):
                    return False
            self._seconds += time.perf_counter() - began
            if distributed.is_rank_zero:
                self._write(mending.replacement(self._folder), stepper.state(), self._totals(last))
                mending.put_in_place(self._folder, last)
            distributed.gather(None)
        return True

    def _restore(self, stepper: TrainStep, resumed: int | None) -> None:
        parent = self._parent
        if parent is not None:
            source = Checkpoint.of(parent, self._spec.train.first_step)
        if resumed is not None:
            source = Checkpoint.of(self._folder, resumed)
        elif parent is None:
            self._seconds = 0.0
            return
        stepper.restore(source.state())
        totals = source.manifest()
        self._inherited, self._seconds = totals["counted_from"] if resumed else totals, totals["train_seconds"]

    def _flops(self, step: int) -> float:
        # One product from the run's start, so that resuming cannot change its rounding.
        return self._inherited["flops"] + (step - self._inherited["step"]) * self._run.step_flops

    def _batches(self, steps: range, rows: range) -> Iterator[Tensor]:
        """Each step's tokens. The next few steps' are read in the background."""
        groups = [steps[index : index + _PREFETCHED_STEPS] for index in range(0, len(steps), _PREFETCHED_STEPS)]
        with ThreadPoolExecutor(1) as reader:

            def read(group: range) -> Future[Any]:
                return reader.submit(self._corpus.training_rows, self._run.seed, group, rows, self._spec.train.batch)

            upcoming = read(groups[0])
            for following in [*groups[1:], None]:
                current = upcoming.result()
                if following is not None:
                    upcoming = read(following)
                yield from to_device(current, self._team.device)

    def _advance(self, stepper: TrainStep, start: int, kept: set[int]) -> State:
        distributed, every, due = self._team, self._spec.resources.checkpoint_every, set(self._run.required_steps)
        steps = range(start + 1, self._run.final_step + 1)
        first_bad = torch.zeros((), dtype=torch.int64, device=distributed.device)
        mark, marked_step = time.perf_counter(), start
        for step, tokens in zip(steps, self._batches(steps, stepper.rows), strict=True):
            metrics = stepper.step(step, tokens)
            # Kept on the device and read only now and then. Both values are the same on every worker.
            healthy = (metrics["train/loss"] + metrics["train/grad_norm"]).isfinite()
            first_bad = torch.where(healthy | (first_bad > 0), first_bad, step)
            stopping = distributed.any(self._should_stop())
            self._pulse.stepped()
            saves = stopping or step in kept or step % every == 0
            logs = step == 1 or step % self._log_every == 0 or step == self._spec.train.steps
            if logs or saves:
                if int(first_bad):
                    return self._diverged(int(first_bad))
                elapsed = time.perf_counter() - mark
                self._seconds += elapsed
                if logs:
                    self._log(step, metrics, (step - marked_step) / elapsed)
                mark, marked_step = time.perf_counter(), step
            if distributed.is_rank_zero and (saves or time.monotonic() - self._published > _PUBLISH_SECONDS):
                self._publish(step, "training")
            if saves:
                stepper.buffers.release()  # A checkpoint's copy and an evaluation need that memory.
            if saves and distributed.is_rank_zero:
                self._save(step, stepper)
            if step in due and not stopping:
                self._finish_writing()
                stopping = not self._evaluated(step)
                mark = time.perf_counter()
            if stopping:
                return "partial"
        return "done"

    def _log(self, step: int, metrics: dict[str, Tensor], steps_per_second: float) -> None:
        if self._team.is_rank_zero:
            train = self._spec.train
            values = {name: float(value) for name, value in metrics.items()}
            values["train/lr"] = train.lr * rate_factor(train, step)
            values["train/flops"] = self._flops(step)
            values["train/tokens_per_s"] = steps_per_second * train.batch * self._spec.data.length
            self._folder.journal.append(step, self._attempt, values)

    def _publish(self, step: int, phase: str) -> None:
        self._folder.journal.flush()
        self._folder.write_progress(step, phase)
        self._published = time.monotonic()

    def _totals(self, step: int) -> dict[str, Any]:
        counted_from = {name: self._inherited[name] for name in ("step", "flops")}
        return {"step": step, "flops": self._flops(step), "train_seconds": self._seconds, "counted_from": counted_from}

    def _save(self, step: int, stepper: TrainStep) -> None:
        self._finish_writing()
        with self._pulse.between_steps():
            state = stepper.state()
        self._written = self._writer.submit(self._write, Checkpoint.of(self._folder, step), state, self._totals(step))

    def _write(self, checkpoint: Checkpoint, state: Snapshot, totals: dict[str, Any]) -> None:
        began = time.monotonic()
        plugins = {part.name: part.plugin for part in self._spec.parts.values() if part.plugin}
        described = {
            "spec": self._spec.model_dump(mode="json"),
            "seed": self._run.seed,
            "plugins": plugins,
            "plugin_ids": self._run.plugin_ids,
        }
        files = self._corpus.tokenizer.files() | plugin_files(active_plugins(self._run.plugin_ids))
        checkpoint.write(state, described | code_provenance(), files, totals)
        self._folder.prune()
        self._pulse.write_seconds = time.monotonic() - began

    def _finish_writing(self) -> None:
        if self._written is not None:
            with self._pulse.between_steps():
                self._written.result()

    def _evaluated(self, step: int) -> bool:
        """False if the run was told to stop."""
        with self._pulse.between_steps():
            if self._team.is_rank_zero:
                self._publish(max(step, *self._folder.checkpoint_steps(), 0), "evaluating")
            self._team.gather(None)  # The others wait here until the leader's checkpoint is whole.
            self._evaluate(step)
            return not self._team.any(self._should_stop())

    def _diverged(self, step: int) -> State:
        if self._team.is_rank_zero:
            cause = f"the loss or its gradient became NaN or infinite at step {step}. Try a lower train.lr."
            self._folder.journal.flush()
            self._folder.log(f"Diverged: {cause}")
            self._folder.update_state(fault="diverged", cause=cause)
        return "diverged"

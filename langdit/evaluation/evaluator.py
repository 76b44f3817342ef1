"""Evaluates a checkpoint's averaged weights, so it cannot disturb training. Stored stages are reused."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import mean
from typing import Any

from langdit.config.evaluations import Evaluation
from langdit.data.tokens import Corpus
from langdit.errors import InputError
from langdit.evaluation.metrics import measure
from langdit.evaluation.model_evaluator import ModelEvaluator, Sharder, StoppedError
from langdit.evaluation.references import References
from langdit.evaluation.sample_scorer import SampleScorer
from langdit.evaluation.stages import Stage, held_out_stages, stage_name
from langdit.formulations.building import build, check_wiring
from langdit.registry.metrics import METRICS, Metric
from langdit.sweep.run import EvalKey, Run
from langdit.training.checkpoint import Checkpoint
from langdit.training.checkpoint_repair import DamagedCheckpointError
from langdit.training.distributed import DistributedContext
from langdit.training.trainer import device_provenance
from langdit.workspace.runs.folder import RunFolder
from langdit.workspace.stores.documents import DamagedFileError
from langdit.workspace.workspace import Workspace


class LostSamplesError(Exception):
    """A further metric found them missing. Their evaluation was set aside, so that the next attempt makes it again."""


@dataclass(frozen=True)
class Evaluator:
    """All of a run's workers call it together, with a step."""

    run: Run
    workspace: Workspace
    folder: RunFolder
    corpus: Corpus
    scorers: Mapping[str, Path]
    micro_batch: int
    plugin_ids: tuple[str, ...]
    """Those that this process has loaded. It computes just the results that have exactly these in their identity."""
    distributed: DistributedContext
    should_stop: Callable[[], bool]

    def __call__(self, step: int) -> None:
        if self.distributed.is_rank_zero:
            self.folder.set_aside_evaluations_without_samples()
        finished, work = self.distributed.broadcast(self.folder.eval_keys()), _Step(self, step)
        with suppress(StoppedError):
            for eval_key, due in self.run.required_evals.items():
                if due.step != step or eval_key in finished:
                    continue
                if self.run.plugins_for(due) != self.plugin_ids:
                    if due.metric is None and self.plugin_ids == self.run.plugin_ids:
                        work.held_out(due.evaluation)  # No sampler has a part in these.
                elif due.metric is None:
                    work.evaluate(eval_key, due.evaluation)
                    finished.add(eval_key)
                elif (step, due.evaluation.id) in finished:
                    work.add_metric(eval_key, due.evaluation, due.metric)


def _joined(made: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Stages that were made by different code or devices rest on all of them."""
    return {key: ",".join(dict.fromkeys(each[key] for each in made if each.get(key))) for key in made[0]}


class _Step:
    def __init__(self, evaluator: Evaluator, step: int) -> None:
        self._run, self._folder, self._team, self._step = evaluator.run, evaluator.folder, evaluator.distributed, step
        self._evaluator = evaluator
        self._sharder = Sharder(evaluator.distributed, evaluator.should_stop)
        corpus, share = evaluator.corpus, evaluator.run.resources.gpu_share
        self._judge = SampleScorer(corpus.tokenizer, evaluator.scorers, self._sharder, self._team.device, share)
        self._references = References(evaluator.workspace, corpus, self._judge, self._team, evaluator.plugin_ids)
        self._checkpoint = Checkpoint.of(evaluator.folder, step)

    @cached_property
    def _measurer(self) -> ModelEvaluator:
        corpus = self._evaluator.corpus
        model = build(self._run.spec(), self._run.seed, corpus.tokenizer.eos)
        try:
            model.load_state_dict(self._checkpoint.tensors("ema"))
        except DamagedFileError as damage:
            raise DamagedCheckpointError(self._step, damage) from None
        for warning in check_wiring(model.to(self._team.device)):
            if self._team.is_rank_zero and warning not in self._folder.state().warnings:
                self._folder.warn(warning)
        return ModelEvaluator(model, corpus, self._sharder, self._evaluator.micro_batch)

    def _find(self, name: str) -> Stage | None:
        stage = None
        if self._team.is_rank_zero:
            stage = self._folder.stage(self._step, name)
        return self._team.broadcast(stage)

    def _keep(self, name: str, before: Stage | None, **contents: Any) -> Stage:
        provenance = [*(before["provenance"] if before else ()), device_provenance(self._team.device)]
        stage = (before or {}) | contents | {"provenance": provenance}
        if self._team.is_rank_zero:
            self._folder.write_stage(self._step, name, stage)
        return stage

    def held_out(self, evaluation: Evaluation) -> dict[str, Stage]:
        stages = {}
        for kind in held_out_stages(evaluation):
            name = stage_name(kind, evaluation)
            stages[kind] = self._find(name) or self._keep(name, None, values=getattr(self._measurer, kind)(evaluation))
        return stages

    def _samples(self, name: str, evaluation: Evaluation) -> Stage:
        stage = self._find(name)
        rows = stage["rows"] if stage else []
        if stage and len(rows) >= evaluation.samples:
            return stage
        rows = rows + self._measurer.samples(evaluation, range(len(rows), evaluation.samples))
        totals = self._checkpoint.manifest()
        cost = {key: totals[key] for key in ("flops", "train_seconds")}
        # A formula knows the model's own sampler, and any other only where all calls cost the same.
        if stage is None and (self._run.call_flops is None or (evaluation.sampler_plugin and self._run.choice_flops)):
            cost["sampling_flops"] = self._measurer.counted_sampling_flops(evaluation)
        return self._keep(name, stage, rows=rows, **cost)

    def _scores(self, name: str, evaluation: Evaluation, tokens: list[list[int]]) -> Stage:
        stage = self._find(name)
        if stage and not self._judge.are_scores_of(stage["rows"], tokens, evaluation):
            stage = None  # The samples were lost, and came out otherwise when they were drawn again.
        rows = stage["rows"] if stage else []
        if stage and len(rows) >= len(tokens):
            return stage
        return self._keep(name, stage, rows=rows + self._judge.scores(tokens[len(rows) :], evaluation))

    def evaluate(self, eval_key: EvalKey, evaluation: Evaluation) -> None:
        started, revision = time.perf_counter(), self._judge.revision(evaluation)
        names = {kind: stage_name(kind, evaluation, revision) for kind in ("samples", "scores")}
        held_out, samples = self.held_out(evaluation), self._samples(names["samples"], evaluation)
        drawn = samples["rows"][: evaluation.samples]
        tokens, calls = [row["token_ids"] for row in drawn], mean(row["calls"] for row in drawn)
        scores = self._scores(names["scores"], evaluation, tokens)
        metrics = measure(self._judge.samples(tokens, scores["rows"][: len(tokens)], evaluation))
        made = [each for stage in (samples, scores, *held_out.values()) for each in stage["provenance"]]
        curves = held_out.pop("curves")["values"]
        for stage in held_out.values():
            metrics |= stage["values"]
        record = {
            "settings": evaluation.model_dump(),
            "stages": names,
            "metrics": metrics | self._references.values(evaluation, list(METRICS.values())),
            "cost": {
                "denoiser_calls": calls,
                "sampling_flops": samples.get("sampling_flops", self._run.sampling_flops(calls)),
                "flops": samples["flops"],
                "train_seconds": samples["train_seconds"],
                "eval_seconds": time.perf_counter() - started,
            },
            "curves": curves,
            "provenance": _joined(made) | {"scorer_revision": revision},
        }
        self._record(eval_key, evaluation, record, f"Evaluated step {self._step}")

    def _stored_samples(self, eval_key: EvalKey, metric: Metric) -> list[dict[str, Any]]:
        if stored := self._team.broadcast(self._folder.samples(eval_key) if self._team.is_rank_zero else []):
            return stored
        if self._step not in self._folder.checkpoint_steps():
            raise InputError(
                f"eval.metrics: {metric.name} needs the samples of step {self._step}, which are lost, as is that "
                "checkpoint. Leave the metric out, or train again with --retrain."
            )
        if self._team.is_rank_zero:
            self._folder.set_aside_evaluation(eval_key)
        raise LostSamplesError

    def add_metric(self, eval_key: EvalKey, evaluation: Evaluation, metric: Metric) -> None:
        stored = self._stored_samples((self._step, evaluation.id), metric)
        rows = [sample["token_ids"] for sample in stored]
        if metric.stage == "features":
            values = {metric.name: self._references.distance(rows, evaluation, metric)}
        else:
            values = measure(self._judge.samples(rows, stored, evaluation), [metric])
        record = {"metrics": values | self._references.values(evaluation, [metric])}
        self._record(eval_key, evaluation, record, f"Measured {metric.name} at step {self._step}")

    def _record(self, eval_key: EvalKey, evaluation: Evaluation, record: Mapping[str, Any], what: str) -> None:
        if self._team.is_rank_zero:
            named = {"step": eval_key[0], "id": eval_key[1], "label": evaluation.label}
            self._folder.write_evaluation(eval_key, {**named, **record, "time": time.time()})
            self._folder.log(f"{what} under {evaluation.label}.")

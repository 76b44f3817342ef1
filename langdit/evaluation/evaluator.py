"""Evaluates a run's checkpoints, stage by stage, and reuses the stages that are stored.

It loads a checkpoint's averaged weights into a model of its own, so it cannot disturb training.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import mean
from typing import Any

from langdit.config.evaluations import Evaluation
from langdit.data.tokenizer import chain_of
from langdit.data.tokens import Corpus
from langdit.errors import InputError
from langdit.evaluation.metrics import measure
from langdit.evaluation.model_evaluator import ModelEvaluator, Sharder, StoppedError
from langdit.evaluation.probes.prober import Prober
from langdit.evaluation.references import References
from langdit.evaluation.sample_scorer import SampleScorer
from langdit.evaluation.stages import StageRecord
from langdit.formulations.building import build, check_wiring
from langdit.registry.metrics import (
    EXCESS_NELBO,
    LIKELIHOOD,
    METRICS,
    PERFECT,
    TRANSITION_KL,
    TRUE_NLL,
    Metric,
    is_possible_bound,
)
from langdit.registry.plugin_code import definitions
from langdit.sweep.run import EvalKey, Run
from langdit.training.checkpoint import Checkpoint
from langdit.training.checkpoint_repair import DamagedCheckpointError
from langdit.training.distributed import DistributedContext
from langdit.training.trainer import device_provenance
from langdit.workspace.run_folders.folder import RunFolder
from langdit.workspace.run_folders.stages import WITHHELD, held_out_stages, stage_name
from langdit.workspace.stores.documents import DamagedFileError
from langdit.workspace.token_files import token_columns
from langdit.workspace.workspace import Workspace


class LostSamplesError(Exception):
    """A further metric needs samples that are lost. Their evaluation was set aside, for the next attempt to redo."""


class DivergedError(Exception):
    """A tuning run's weights give no finite bound. That is a result of its search, where elsewhere it is a fault."""

    def __init__(self, step: int) -> None:
        self.step = step


@dataclass(frozen=True)
class Evaluator:
    """Makes the evaluations that a run lacks at a step. All of the run's workers call it together."""

    run: Run
    workspace: Workspace
    folder: RunFolder
    corpus: Corpus
    scorers: Mapping[str, Path]
    """The local folder of each scorer, by content hash."""
    micro_batch: int
    plugin_ids: tuple[str, ...]
    """The plugins that this process has loaded. It computes only results that have exactly these in their identity."""
    distributed: DistributedContext
    should_stop: Callable[[], bool]

    def evaluate_step(self, step: int) -> None:
        """Makes each missing evaluation and probe of the step that this process has the right plugins for."""
        prober = Prober(self.run, self.folder, self.corpus, self.micro_batch, self.distributed, self.should_stop)
        with suppress(StoppedError):
            self._make_evaluations(step)
            prober.probe_step(step, self.plugin_ids)

    def _make_evaluations(self, step: int) -> None:
        if self.distributed.is_rank_zero:
            self.folder.set_aside_evaluations_without_samples()
        finished = self.distributed.broadcast(self.folder.eval_keys())
        checkpoint = _CheckpointEvaluator(self, step, self.run.evaluations[0].held_out)
        for eval_key, pending in self.run.required_evals.items():
            if pending.step != step or eval_key in finished:
                continue
            if pending.evaluation.held_out != checkpoint.held_out_key:
                checkpoint = _CheckpointEvaluator(self, step, pending.evaluation.held_out)
            if self.run.plugins_for(pending) != self.plugin_ids:
                if pending.metric is None and self.plugin_ids == self.run.plugin_ids:
                    checkpoint.held_out(pending.evaluation)  # These stages need no sampler's plugin.
            elif pending.metric is None:
                checkpoint.evaluate(eval_key, pending.evaluation)
                finished.add(eval_key)
            elif (step, pending.evaluation.id) in finished:
                checkpoint.add_metric(eval_key, pending.evaluation, pending.metric)


def _merge_provenance(stages: Sequence[StageRecord]) -> dict[str, str]:
    """Lists every version and device that had a part in the stages."""
    entries = [entry for stage in stages for entry in stage["provenance"]]
    merged = {}
    for key in entries[0]:
        distinct = dict.fromkeys(entry[key] for entry in entries if entry.get(key))
        merged[key] = ",".join(distinct)
    return merged


class _CheckpointEvaluator:
    """Finds or computes the stages of one checkpoint on one held-out corpus. Rank zero alone reads and writes them."""

    def __init__(self, evaluator: Evaluator, step: int, held_out_key: str) -> None:
        self.held_out_key = held_out_key
        self._step = step
        self._run = evaluator.run
        self._folder = evaluator.folder
        self._corpus = evaluator.corpus.evaluated_on(held_out_key)
        self._micro_batch = evaluator.micro_batch
        self._distributed = evaluator.distributed
        self._checkpoint = Checkpoint.of(self._folder, step)
        self._sharder = Sharder(self._distributed, evaluator.should_stop)
        gpu_share = self._run.resources.gpu_share
        self._sample_scorer = SampleScorer(
            self._corpus.tokenizer, evaluator.scorers, self._sharder, self._distributed.device, gpu_share
        )
        self._references = References(
            evaluator.workspace, self._corpus, self._sample_scorer, self._distributed, evaluator.plugin_ids
        )

    def evaluate(self, eval_key: EvalKey, evaluation: Evaluation) -> None:
        """Makes and stores one evaluation: the held-out stages, the samples, their scores, and the metrics."""
        started = time.perf_counter()
        revision = self._sample_scorer.revision(evaluation)
        names = {kind: stage_name(kind, evaluation, revision) for kind in ("samples", "scores")}
        held_out = self.held_out(evaluation)
        samples = self._samples(names["samples"], evaluation)
        drawn = samples["rows"][: evaluation.samples]
        tokens = self._tokens_of(drawn, evaluation)
        scores = self._scores(names["scores"], evaluation, tokens)

        metrics = measure(self._sample_scorer.samples(tokens, scores["rows"][: len(tokens)], evaluation))
        for kind, stage in held_out.items():
            if kind != "curves":
                metrics |= stage["values"]
        metrics |= self._references.values(evaluation, list(METRICS.values()))
        calls = mean(row["calls"] for row in drawn)
        tokenizer = self._corpus.tokenizer
        record = {
            "settings": evaluation.model_dump(),
            "stages": names,
            "metrics": metrics,
            "cost": {
                "denoiser_calls": calls,
                "sampling_flops": samples.get("sampling_flops", self._run.sampling_flops(calls)),
                "flops": samples["flops"],
                "train_seconds": samples["train_seconds"],
                "eval_seconds": time.perf_counter() - started,
            },
            "token_files": token_columns(self._corpus.held_out_checksum, tokenizer.size, tokenizer.pad),
            "curves": held_out["curves"]["values"],
            "provenance": _merge_provenance([samples, scores, *held_out.values()]) | {"scorer_revision": revision},
        }
        self._write_evaluation(eval_key, evaluation, record, f"Evaluated step {self._step}")

    def add_metric(self, eval_key: EvalKey, evaluation: Evaluation, metric: Metric) -> None:
        """Computes and stores a further metric of an evaluation's stored stages."""
        started = time.perf_counter()
        if metric == EXCESS_NELBO:
            truth = self._true_nll(evaluation)
            nelbo = self.held_out(evaluation)["likelihood"]["values"][LIKELIHOOD.name]
            values = {TRUE_NLL: truth, metric.name: nelbo - truth}
        else:
            stored = self._stored_samples((self._step, evaluation.id), metric)
            values = self._references.measure(self._tokens_of(stored, evaluation), evaluation, [metric], stored)
            values |= self._references.values(evaluation, [metric]) | self._perfect_values(evaluation, metric)
        record = {"metrics": values, "seconds": time.perf_counter() - started}
        self._write_evaluation(eval_key, evaluation, record, f"Measured {metric.name} at step {self._step}")

    def _tokens_of(self, samples: Sequence[Mapping[str, Any]], evaluation: Evaluation) -> list[list[int]]:
        """The samples' ids, with the prompts that a pack has withheld."""
        rows = [sample["token_ids"] for sample in samples]
        if rows[0][0] != WITHHELD:
            return rows
        prompts = self._corpus.held_out_at(evaluation.seed, range(len(rows)))[:, : evaluation.prompt_tokens].tolist()
        return [prompt + row[len(prompt) :] for prompt, row in zip(prompts, rows, strict=True)]

    def _true_nll(self, evaluation: Evaluation) -> float:
        rows = self._corpus.held_out_rows(evaluation.seed, evaluation.nelbo_rows)
        return float(chain_of(self._corpus.tokenizer).nll(rows).sum() / rows.size)

    def _perfect_values(self, evaluation: Evaluation, metric: Metric) -> dict[str, float]:
        """The perfect denoiser's figures. The KL comes first and never at early steps, so it brings the usual ones."""
        metrics = [metric]
        values = {}
        if metric == TRANSITION_KL:
            metrics += METRICS.values()
            if likelihood := self._make_perfect_stages(evaluation):
                likelihood[EXCESS_NELBO.name] = likelihood[LIKELIHOOD.name] - self._true_nll(evaluation)
                shown = [each.name for each in (*metrics, EXCESS_NELBO) if each.stage == "likelihood"]
                values = {f"{PERFECT}_{name}": likelihood[name] for name in shown}
        stage = self._read_stage(stage_name("perfect_samples", evaluation))
        if stage and len(stage["rows"]) >= evaluation.samples:
            tokens = [row["token_ids"] for row in stage["rows"][: evaluation.samples]]
            values |= self._references.measure_as(PERFECT, tokens, evaluation, metrics)
        return values

    def _make_perfect_stages(self, evaluation: Evaluation) -> dict[str, float]:
        """Completes the perfect denoiser's stages, and gives its likelihood. They are empty for a model without one."""
        name = stage_name("perfect_samples", evaluation)
        stage = self._read_stage(name)
        rows = stage["rows"] if stage else []
        if stage is None or 0 < len(rows) < evaluation.samples:
            perfect = self._model_evaluator.perfect(evaluation)
            added = perfect.samples(evaluation, range(len(rows), evaluation.samples)) if perfect else []
            self._write_stage(name, stage, rows=rows + added)
        name = stage_name("perfect_likelihood", evaluation)
        stage = self._read_stage(name)
        if stage is None:
            perfect = self._model_evaluator.perfect(evaluation)
            stage = self._write_stage(name, None, values=perfect.likelihood(evaluation) if perfect else {})
        return dict(stage["values"])

    def held_out(self, evaluation: Evaluation) -> dict[str, StageRecord]:
        """Finds or computes the stages that are measured on held-out rows, by kind."""
        stages = {}
        for kind in held_out_stages(evaluation):
            name = stage_name(kind, evaluation)
            stage = self._read_stage(name)
            if stage is None:
                model = self._model_evaluator
                methods: dict[str, Callable[[Evaluation], dict[str, Any]]]
                methods = {"likelihood": model.likelihood, "bounds": model.bounds, "curves": model.curves}
                values = methods[kind](evaluation)
            else:
                values = stage["values"]
            if kind == "likelihood":
                self._check_bounds(values, [LIKELIHOOD.name], "eval.nelbo_rows")
            elif kind == "bounds":
                bounds = [key for key in values if not key.endswith("_se")]
                self._check_bounds(values, bounds, "eval.ode_rows and eval.ode_steps")
            stages[kind] = stage or self._write_stage(name, None, values=values)
        return stages

    def _check_bounds(self, values: Mapping[str, float], names: Sequence[str], settings: str) -> None:
        """Fails the evaluation if an estimate of −ln p is negative beyond its noise, or is not finite."""
        for name in names:
            if is_possible_bound(values[name], values.get(f"{name}_se", math.nan)):
                continue
            if self._run.tuning_for and not math.isfinite(values[name]):
                raise DivergedError(self._step)
            parts = self._run.spec().parts
            culprit = definitions([parts["formulation"]]) or definitions(parts.values())
            advice = f"See {culprit}. If that is sound, " if culprit else "To mend it, "
            advice += f"raise {settings}." if math.isfinite(values[name]) else "try a lower train.lr."
            raise InputError(
                f"its {METRICS[name].label if name in METRICS else name} at step {self._step:,} is "
                f"{values[name]:.3g} nats a token, but a bound on −ln p is finite and never negative. {advice} "
                "The checkpoint is kept."
            )

    @cached_property
    def _model_evaluator(self) -> ModelEvaluator:
        """Loaded only when a stage needs it, since the checkpoint may have been deleted."""
        model = build(self._run.spec(), self._run.seed, self._corpus.tokenizer.eos)
        try:
            model.load_state_dict(self._checkpoint.tensors("ema"))
        except DamagedFileError as damage:
            raise DamagedCheckpointError(self._step, damage) from None
        for warning in check_wiring(model.to(self._distributed.device)):
            if self._distributed.is_rank_zero and warning not in self._folder.state().warnings:
                self._folder.warn(warning)
        return ModelEvaluator(model, self._corpus, self._sharder, self._micro_batch)

    def _samples(self, name: str, evaluation: Evaluation) -> StageRecord:
        stage = self._read_stage(name)
        rows = stage["rows"] if stage else []
        if stage and len(rows) >= evaluation.samples:
            return stage
        rows = rows + self._model_evaluator.samples(evaluation, range(len(rows), evaluation.samples))
        totals = self._checkpoint.manifest()
        cost = {key: totals[key] for key in ("flops", "train_seconds")}
        # A formula knows the model's own sampler, and any other only where all calls cost the same.
        lacks_formula = self._run.call_flops is None or (evaluation.sampler_plugin and self._run.choice_flops)
        if stage is None and lacks_formula:
            cost["sampling_flops"] = self._model_evaluator.counted_sampling_flops(evaluation)
        return self._write_stage(name, stage, rows=rows, **cost)

    def _scores(self, name: str, evaluation: Evaluation, tokens: list[list[int]]) -> StageRecord:
        stage = self._read_stage(name)
        if stage and not self._sample_scorer.scores_match(stage["rows"], tokens, evaluation):
            stage = None  # The samples were lost, and came out otherwise when they were drawn again.
        rows = stage["rows"] if stage else []
        if stage and len(rows) >= len(tokens):
            return stage
        return self._write_stage(name, stage, rows=rows + self._sample_scorer.scores(tokens[len(rows) :], evaluation))

    def _stored_samples(self, eval_key: EvalKey, metric: Metric) -> list[dict[str, Any]]:
        stored = self._distributed.broadcast(self._folder.samples(eval_key) if self._distributed.is_rank_zero else [])
        if stored:
            return stored
        if self._step not in self._folder.checkpoint_steps():
            raise InputError(
                f"eval.metrics: {metric.name} needs the samples of step {self._step}, which are lost, as is that "
                "checkpoint. Leave the metric out, or train again with --retrain."
            )
        if self._distributed.is_rank_zero:
            self._folder.set_aside_evaluation(eval_key)
        raise LostSamplesError

    def _read_stage(self, name: str) -> StageRecord | None:
        stage = self._folder.stage(self._step, name) if self._distributed.is_rank_zero else None
        return self._distributed.broadcast(stage)

    def _write_stage(self, name: str, before: StageRecord | None, **contents: Any) -> StageRecord:
        """Stores a stage: what it held before, updated with `contents`."""
        stage = (before or {}) | contents
        stage["provenance"] = [*stage.get("provenance", ()), device_provenance(self._distributed.device)]
        if self._distributed.is_rank_zero:
            self._folder.write_stage(self._step, name, stage)
        return stage

    def _write_evaluation(
        self, eval_key: EvalKey, evaluation: Evaluation, record: Mapping[str, Any], log_line: str
    ) -> None:
        if self._distributed.is_rank_zero:
            step, evaluation_id = eval_key
            heading = {"step": step, "id": evaluation_id, "label": evaluation.label}
            self._folder.write_evaluation(eval_key, {**heading, **record, "time": time.time()})
            self._folder.log(f"{log_line} under {evaluation.label}.")

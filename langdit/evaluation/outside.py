"""Measures another system's samples with the scorer, protocol, tokenizer and reference rows of a sweep's own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from langdit.config.settings import TRUTH
from langdit.data.assets import has_tokens, open_corpus, readable_folder
from langdit.data.tokenizer import Tokenizer, chain_of, fetch_tokenizer
from langdit.data.tokens import stored_tokenizer
from langdit.errors import InputError
from langdit.evaluation.distances import distance, stack_features
from langdit.evaluation.metrics import Passage, Sample, ScorerOutput, measure
from langdit.evaluation.model_evaluator import Sharder
from langdit.evaluation.references import References
from langdit.evaluation.sample_scorer import SampleScorer
from langdit.evaluation.textfiles import Entry
from langdit.evaluation.texts import as_generated
from langdit.evaluation.truth import transition_features, transition_kl_of_any_lengths, true_scores
from langdit.registry.metrics import METRICS, TRANSITION_KL, why_no_distance
from langdit.sweep.outside import Scoring
from langdit.training.distributed import DistributedContext
from langdit.training.trainer import device_provenance
from langdit.workspace.run_folders.folder import MANIFEST
from langdit.workspace.stores.base import LocalStore
from langdit.workspace.workspace import Workspace

_NEARLY_ALL = 0.9


def _tokenizer(workspace: Workspace, scoring: Scoring) -> Tokenizer:
    run = scoring.runs[0]
    data_key = min(run.data_shares)
    if not has_tokens(workspace, data_key):
        return fetch_tokenizer(run.data.tokenizer)
    folder = readable_folder(workspace, data_key)
    return stored_tokenizer(folder, LocalStore(folder).read_json(MANIFEST))


def _by_the_chain(tokenizer: Tokenizer, ids: Sequence[int]) -> ScorerOutput:
    if len(ids) < 2:
        return ScorerOutput()
    row = np.array([ids])
    return ScorerOutput(true_scores(tokenizer, row)[0], transition_features(chain_of(tokenizer), row)[0])


def measure_outside(
    workspace: Workspace, scoring: Scoring, entries: Sequence[Entry], scorers: Mapping[str, Path]
) -> tuple[dict[str, Any], list[Sample]]:
    """Gives the record of the built-in metrics, and the samples from which a plugin's are computed.

    Their tokens are those of the sweep's tokenizer, so that entropies can be compared.
    """
    run = scoring.runs[0]
    evaluation = scoring.evaluation
    has_gpu = run.resources.device == "cuda" and torch.cuda.is_available()
    distributed = DistributedContext(0, 1, torch.device("cuda", 0) if has_gpu else torch.device("cpu"))
    tokenizer = _tokenizer(workspace, scoring)
    scorer = SampleScorer(tokenizer, scorers, Sharder(distributed, lambda: False), distributed.device, 1.0)
    rows, texts = zip(*as_generated(tokenizer, entries, evaluation.keeps_special_tokens), strict=True)
    if evaluation.scorer == TRUTH:
        outputs = [_by_the_chain(tokenizer, ids) for ids in rows]
    else:
        outputs = scorer.outputs([Passage(text) for text in texts], evaluation)
    samples = [Sample(ids, text, *each.score) for ids, text, each in zip(rows, texts, outputs, strict=True)]
    if not any(sample.scored_tokens for sample in samples):
        raise InputError("no text has two tokens or more, so there is nothing to score.")

    built_in = [metric for metric in scoring.metrics if metric.plugin_id is None]
    values = measure(samples, [*METRICS.values(), *built_in])
    if TRANSITION_KL in built_in:
        values |= transition_kl_of_any_lengths(chain_of(tokenizer), rows)
    if distances := [metric for metric in built_in if metric.stage == "features"]:
        corpus = open_corpus(workspace, run).evaluated_on(evaluation.held_out)
        references = References(workspace, corpus, scorer, distributed, ())
        features = stack_features(output.features for output in outputs)
        for metric in distances:
            if not why_no_distance(metric, evaluation.samples, corpus.held_out_count):
                values[metric.name] = distance(metric, features, references.real_features(evaluation))
    lengths = list(map(len, rows))
    record = {
        "metrics": values,
        "samples": len(samples),
        "lengths": [fmean(lengths), min(lengths), max(lengths)],
        "fills_the_context": max(each.scored_tokens for each in samples) >= _NEARLY_ALL * scorer.context(evaluation),
        "scorer_revision": scorer.revision(evaluation),
        "provenance": device_provenance(distributed.device),
    }
    return record, samples

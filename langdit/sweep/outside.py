"""Other systems' samples, as a sweep's `outside` asks for them."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from langdit.config.evaluations import Evaluation
from langdit.config.sources import held_out_sources
from langdit.registry.metrics import Metric
from langdit.registry.plugin import DeclaredFile
from langdit.sweep.run import Run
from langdit.values import Settings, fingerprint

STORED_SCORES = "outside"
"""The folder in which a workspace holds the figures of outside samples."""


class OutsideSamples(Settings):
    """One entry of `outside`."""

    name: str
    file: DeclaredFile


def _compares_with_real_text(run: Run) -> bool:
    return any(metric.stage == "features" for metric in run.metrics)


def _conditions(run: Run) -> dict[str, Any]:
    """All that the figures of a text depend on, if they are to stand beside this run's."""
    evaluation = run.evaluations[0]
    conditions = evaluation.model_dump(include={"scorer", "protocol"})
    conditions["tokenizer"] = run.content_hashes["data.tokenizer"]
    if _compares_with_real_text(run):
        conditions |= evaluation.model_dump(include={"samples", "seed", "prompt_tokens"})
        conditions["rows"] = run.data.length, run.data.framing
        conditions["held_out"] = {each.key(run.content_hashes): each.share for each in held_out_sources(run.data)}
    return conditions


class Scoring(NamedTuple):
    """A file of outside samples, to be scored as the samples of some variants are."""

    samples: OutsideSamples
    runs: Sequence[Run]
    """One run of each of those variants."""

    @property
    def evaluation(self) -> Evaluation:
        """The evaluation that gives the scorer, the protocol and the reference rows."""
        return self.runs[0].evaluations[0]

    @property
    def metrics(self) -> list[Metric]:
        """The variants' further metrics that can be computed from text."""
        return list(dict.fromkeys(metric for run in self.runs for metric in run.metrics if metric.of_text))

    @property
    def needs_corpus(self) -> bool:
        """Whether it takes held-out rows or a chain, and not just the tokenizer."""
        return _compares_with_real_text(self.runs[0]) or self.runs[0].data.is_markov

    @property
    def stored_at(self) -> str:
        """The path of its figures in a workspace: a fingerprint of what they depend on."""
        file = self.samples.file
        of_file = {"file": file.sha256, "format": Path(file.path.lower()).suffixes[-2:]}
        metrics = {"metrics": sorted(metric.id for metric in self.metrics)}
        return f"{STORED_SCORES}/{fingerprint(of_file | metrics | _conditions(self.runs[0]))}.json"


def scorings_of(outside: Sequence[OutsideSamples], runs: Sequence[Run]) -> list[Scoring]:
    """Each file, for each group of the runs whose samples are scored alike."""
    groups = defaultdict(list)
    for run in runs if outside else ():
        groups[fingerprint(_conditions(run))].append(run)
    return [Scoring(samples, group) for samples in outside for group in groups.values()]

"""Other systems' samples, beside the variants that are scored alike. They have no seeds, and so enter no contrast."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from langdit.stats.results import Results
from langdit.sweep.outside import Scoring

_ALIKE = 0.05
"""The share by which two lengths may differ and still be alike."""


@dataclass(frozen=True)
class OutsideRow:
    """One file of outside samples, under one way of scoring."""

    name: str
    variants: list[str]
    """Those whose scorer, protocol, tokenizer and reference it shares."""
    values: Mapping[str, float]
    """Its metrics and their sampling errors."""
    samples: int = 0
    """0 while it has not been scored."""
    lengths: tuple[float, int, int] = (math.nan, 0, 0)
    """The mean, least and most tokens of a sample, under the variants' tokenizer."""
    our_samples: tuple[int, ...] = ()
    """The variants' numbers of samples, if any differs from its own."""
    our_lengths: tuple[int, ...] = ()
    """The tokens that the variants generate for a sample, if any has another length."""
    has_no_prompts: bool = False
    """Whether the variants' samples continue a prompt, which its own do not."""
    has_other_scorer_files: bool = False


def _is_alike(one: float, other: float) -> bool:
    return abs(one - other) <= _ALIKE * other


def outside_row(scoring: Scoring, stored: Mapping[str, Any] | None, results: Results) -> OutsideRow:
    """Sets a file's stored figures against the variants' evaluations."""
    names = [run.variant for run in scoring.runs]
    if stored is None:
        return OutsideRow(scoring.samples.name, names, {})
    values = stored["metrics"]
    count = stored["samples"]
    ours = [results.measurement(name) for name in names]
    counts = {
        int(each.settings.get("samples", run.evaluations[0].samples))
        for run, each in zip(scoring.runs, ours, strict=True)
    }
    lengths: dict[int, bool] = {}
    for run, each in zip(scoring.runs, ours, strict=True):
        length = run.data.length - run.evaluations[0].prompt_tokens
        in_tokens = any(_is_alike(stored["lengths"][0], own) for own in (length, length - 2 * run.data.framing))
        # A model's text may be cut into other tokens than it was generated in, so equal bytes count too. Only
        # the scored bytes are known, which say nothing once the scorer cuts a text.
        in_bytes = _is_alike(values["scored_bytes"] / count, each.mean["scored_bytes"] / each.mean["samples"])
        lengths[length] = lengths.get(length, False) or in_tokens or (in_bytes and not stored["fills_the_context"])
    revisions = {
        revision for each in ours for revision in each.rows.get("scorer_revision", ()) if isinstance(revision, str)
    }
    return OutsideRow(
        scoring.samples.name,
        names,
        values,
        samples=count,
        lengths=tuple(stored["lengths"]),
        our_samples=() if counts == {count} else tuple(sorted(counts)),
        our_lengths=() if all(lengths.values()) else tuple(sorted(lengths)),
        has_no_prompts=any(run.evaluations[0].prompt_tokens for run in scoring.runs),
        has_other_scorer_files=bool(revisions - {stored["scorer_revision"]}),
    )

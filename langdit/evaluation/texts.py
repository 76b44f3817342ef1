"""The metrics of texts from anywhere."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from langdit.data.tokenizer import ByteTokenizer, Tokenizer, fetch_tokenizer
from langdit.errors import InputError
from langdit.evaluation.distances import MOST_COMPARED, distance, stacked
from langdit.evaluation.metrics import Passage, Reading, Sample, measure
from langdit.evaluation.scorer_files import fetch_scorer
from langdit.evaluation.textfiles import Entry, read_entries
from langdit.spec.metrics import DISTANCES, FEW_FOR_MAUVE, FEWEST_COMPARED, MMD, REFERENCES
from langdit.spec.settings import Protocol

if TYPE_CHECKING:
    from langdit.evaluation.scorer import Scorer

PADDING_FIELD = "padding_ids"
"""In a sample's record: those of its ids that stand for no text."""


@dataclass(frozen=True)
class Scoring:
    scorer: str
    protocol: Protocol = "paper"
    batch: int | None = None
    device: str = "cpu"
    field: str | None = None
    reference_field: str | None = None
    tokenizer: str | None = None


def _is_id_list(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _wrote(tokenizer: Tokenizer, entries: Sequence[Entry]) -> bool:
    """Whether the texts are its decoding of their ids."""
    with suppress(ValueError, OverflowError):  # A negative id.
        return all(
            any(tokenizer.decode(record["token_ids"], keep_special) == text for keep_special in (False, True))
            for text, record in entries
        )
    return False


def _own_ids(entries: Sequence[Entry], scorer_folder: Path, named: Tokenizer | None) -> list[list[int]]:
    """Without padding. Where a file does not list that, its ids may be those of a tokenizer that is at hand."""
    at_hand: list[Tokenizer] = [ByteTokenizer()]
    with suppress(InputError):  # A scorer's need not have an end-of-text token.
        at_hand.append(fetch_tokenizer(str(scorer_folder)))
    tokenizer = named or next((each for each in at_hand if _wrote(each, entries)), None)
    rows = []
    for _, record in entries:
        listed = set(record[PADDING_FIELD]) if _is_id_list(record.get(PADDING_FIELD)) else set()
        ids = [token for token in record["token_ids"] if token not in listed]
        rows.append(tokenizer.without_padding(ids) if tokenizer else ids)
    return rows


def _distances(
    scorer: "Scorer", ours: Sequence[Reading], texts: list[str], asked: Scoring, warn: Callable[[str], None]
) -> dict[str, float]:
    """From the whole reference. For the floor and the shuffled row, half of it stands against the other half."""

    def read(texts: Sequence[str]) -> list[Reading]:
        return scorer.read([Passage(text) for text in texts], asked.protocol, asked.batch)

    source, texts = np.random.default_rng(0), [text for text in texts if text][:MOST_COMPARED]
    one, other = np.array_split(source.permutation(len(texts)), 2)
    readings, shuffled = read(texts), read([scorer.shuffled(texts[index], source) for index in one])
    samples, real, real_half, shuffled_half, other_half = (
        stacked(each.features for each in group)
        for group in (
            ours,
            readings,
            [readings[index] for index in one],
            shuffled,
            [readings[index] for index in other],
        )
    )
    values: dict[str, float] = {}
    for metric in DISTANCES:
        values[metric.name] = distance(metric, samples, real)
        for kind, half in zip(REFERENCES, (real_half, shuffled_half), strict=True):
            values[f"{kind}_{metric.name}"] = distance(metric, half, other_half)
    fewest = min(len(samples), len(real))
    if fewest < FEWEST_COMPARED:
        warn(
            f"MMD and MAUVE have no value, since they need {FEWEST_COMPARED} texts a side or more. "
            f"There are {len(samples)} to score, and {len(real)} in --reference."
        )
        values = dict.fromkeys(values, math.nan)
    elif math.isnan(values[MMD.name]):
        warn("MMD has no value, since most texts in --reference are the same.")
    if len(other_half) < FEWEST_COMPARED <= fewest:
        warn(f"The floors have no value, since they need {2 * FEWEST_COMPARED} texts in --reference or more.")
    if FEWEST_COMPARED <= fewest < FEW_FOR_MAUVE:
        warn(f"MAUVE wants thousands of texts a side, and has {fewest:,}. Compare it only at equal numbers.")
    return values | {"compared_samples": len(samples), "compared_reference": len(real)}


def score_file(path: Path, reference: Path | None, asked: Scoring, warn: Callable[[str], None]) -> dict[str, Any]:
    """The texts are scored as they stand: dropping special tokens is part of decoding, which is already done."""
    entries = read_entries(path, asked.field, "--field")
    real = (
        [entry.text for entry in read_entries(reference, asked.reference_field, "--reference-field")]
        if reference
        else []
    )
    folder, named = (
        fetch_scorer(asked.scorer, "--scorer"),
        fetch_tokenizer(asked.tokenizer) if asked.tokenizer else None,
    )
    from langdit.evaluation.scorer import load_scorer
    from langdit.training.team import usable_device

    scorer, texts = load_scorer(folder).to(usable_device(asked.device)), [entry.text for entry in entries]
    own_ids = all(_is_id_list(entry.record.get("token_ids")) for entry in entries)
    rows = _own_ids(entries, folder, named) if own_ids else list(map(scorer.encode, texts))
    readings = scorer.read([Passage(text) for text in texts], asked.protocol, asked.batch)
    values = measure([Sample(row, text, *each.score) for row, text, each in zip(rows, texts, readings, strict=True)])
    described = {
        "entropy_over": "token_ids" if own_ids else "scorer tokens",
        "samples": len(texts),
        "protocol": asked.protocol,
        "scorer": asked.scorer,
    }
    return values | (_distances(scorer, readings, real, asked, warn) if reference else {}) | described

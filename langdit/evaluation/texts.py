"""The metrics of texts from anywhere."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from langdit.config.settings import Protocol
from langdit.data.tokenizer import ByteTokenizer, Tokenizer, fetch_tokenizer
from langdit.errors import InputError
from langdit.evaluation.distances import MOST_COMPARED, TextFeatures, distance, stacked
from langdit.evaluation.metrics import Passage, Reading, Sample, measure
from langdit.evaluation.scorer_files import fetch_scorer
from langdit.evaluation.textfiles import USUAL_FIELD, Entry, read_entries
from langdit.registry.metrics import FEW_FOR_MAUVE, FEWEST_COMPARED, MAUVE, MMD, REFERENCES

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
            for text, record, _ in entries
        )
    return False


def _own_ids(entries: Sequence[Entry], scorer_folder: Path, named: Tokenizer | None) -> list[list[int]]:
    """Without padding. Where a file does not list that, its ids may be those of a tokenizer that is at hand."""
    at_hand: list[Tokenizer] = [ByteTokenizer()]
    with suppress(InputError):  # A scorer's need not have an end-of-text token.
        at_hand.append(fetch_tokenizer(str(scorer_folder)))
    tokenizer = named or next((each for each in at_hand if _wrote(each, entries)), None)
    rows = []
    for _, record, _ in entries:
        listed = set(record[PADDING_FIELD]) if _is_id_list(record.get(PADDING_FIELD)) else set()
        ids = [token for token in record["token_ids"] if token not in listed]
        rows.append(tokenizer.without_padding(ids) if tokenizer else ids)
    return rows


def _cautions(samples: int, real: int, has_mmd: bool) -> Iterator[str]:
    if min(samples, real) < FEWEST_COMPARED:
        yield (
            f"MMD and MAUVE have no value, since they need {FEWEST_COMPARED} texts a side or more. "
            f"There are {samples} to score, and {real} in --reference."
        )
        return
    if not has_mmd:
        yield "MMD has no value, since most texts in --reference are the same."
    if real < 2 * FEWEST_COMPARED:
        yield f"The floors have no value, since they need {2 * FEWEST_COMPARED} texts in --reference or more."
    elif real < 2 * samples:
        yield f"MAUVE's floor has no value, since it needs {2 * samples:,} texts in --reference, not {real:,}."
    if min(samples, real) < FEW_FOR_MAUVE:
        yield f"MAUVE wants thousands of texts a side, and has {min(samples, real):,}. Compare it at equal numbers."


def _distances(
    scorer: "Scorer", ours: Sequence[Reading], texts: list[str], asked: Scoring, tell: Callable[[str], None]
) -> dict[str, float]:
    """MMD is from the whole reference. MAUVE depends on the number of texts, so each of its sides has the same."""

    def features(texts: Sequence[str]) -> TextFeatures:
        return stacked(each.features for each in scorer.read(list(map(Passage, texts)), asked.protocol, asked.batch))

    source, texts = np.random.default_rng(0), [text for text in texts if text]
    texts = [texts[index] for index in source.permutation(len(texts))[:MOST_COMPARED]]
    samples, real = stacked(each.features for each in ours), features(texts)
    count, half = min(len(samples), len(real)), min(len(samples), len(real) // 2)
    values = {MMD.name: distance(MMD, samples, real), MAUVE.name: distance(MAUVE, samples[:count], real[:count])}
    others = real[half : 2 * half], features([scorer.shuffled(text, source) for text in texts[half : 2 * half]])
    for kind, other in zip(REFERENCES, others, strict=True):
        values[f"{kind}_{MMD.name}"] = distance(MMD, other, real[:half])
        values[f"{kind}_{MAUVE.name}"] = distance(MAUVE, other, real[:half]) if half == count else math.nan
    for caution in _cautions(len(samples), len(real), not math.isnan(values[MMD.name])):
        tell(caution)
    return values | {"compared_samples": len(samples), "compared_reference": len(real)}


def _read(path: Path, field: str | None, flag: str, tell: Callable[[str], None]) -> list[Entry]:
    entries = read_entries(path, field, flag)
    if field is None and entries[0].field not in (None, USUAL_FIELD):
        tell(f"{path}: read {len(entries):,} text(s) from the field '{entries[0].field}'.")
    return entries


def score_file(path: Path, reference: Path | None, asked: Scoring, tell: Callable[[str], None]) -> dict[str, Any]:
    """The texts are scored as they stand: dropping special tokens is part of decoding, which is already done."""
    entries = _read(path, asked.field, "--field", tell)
    real = (
        [entry.text for entry in _read(reference, asked.reference_field, "--reference-field", tell)]
        if reference
        else []
    )
    folder, named = (
        fetch_scorer(asked.scorer, "--scorer"),
        fetch_tokenizer(asked.tokenizer) if asked.tokenizer else None,
    )
    from langdit.evaluation.scorer import load_scorer
    from langdit.training.distributed import usable_device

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
    return values | (_distances(scorer, readings, real, asked, tell) if reference else {}) | described

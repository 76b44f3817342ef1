"""Computes the metrics of texts from any file, for `langdit score`."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from langdit.config.settings import TRUTH, Protocol
from langdit.data.tokenizer import ByteTokenizer, Tokenizer, fetch_tokenizer
from langdit.errors import InputError
from langdit.evaluation.distances import MOST_COMPARED, TextFeatures, distance, stack_features
from langdit.evaluation.lengths import like_lengths
from langdit.evaluation.metrics import Passage, Sample, ScorerOutput, measure
from langdit.evaluation.scorer_files import scorer_folder
from langdit.evaluation.textfiles import USUAL_FIELD, Entry, read_entries
from langdit.registry.metrics import ERROR_UNITS, FEW_FOR_MAUVE, FEWEST_COMPARED, MAUVE, MMD, REFERENCES

if TYPE_CHECKING:
    from langdit.evaluation.scorer import Scorer

PADDING_FIELD = "padding_ids"
"""The field of a sample's record that lists the ids which stand for no text."""


@dataclass(frozen=True)
class ScoreOptions:
    """The options of `langdit score`."""

    scorer: str
    protocol: Protocol = "paper"
    batch: int | None = None
    device: str = "cpu"
    field: str | None = None
    reference_field: str | None = None
    tokenizer: str | None = None


def _is_id_list(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _decodes_to_texts(tokenizer: Tokenizer, entries: Sequence[Entry]) -> bool:
    """Whether the tokenizer decodes the entries' ids to their texts."""
    with suppress(ValueError, OverflowError):  # A negative id.
        return all(
            any(tokenizer.decode(record["token_ids"], keep_special) == text for keep_special in (False, True))
            for text, record, _ in entries
        )
    return False


def as_generated(tokenizer: Tokenizer, entries: Sequence[Entry], keep_special: bool) -> list[tuple[list[int], str]]:
    """Each entry's ids without padding, and its text to score, as if a model with this tokenizer had generated it.

    The ids are the entries' own if those are this tokenizer's. A special token that a text spells out is that token.
    """
    if all(_is_id_list(entry.record.get("token_ids")) for entry in entries) and _decodes_to_texts(tokenizer, entries):
        rows = [entry.record["token_ids"] for entry in entries]
        return [(tokenizer.without_padding(ids), tokenizer.decode(ids, keep_special)) for ids in rows]
    special = {tokenizer.decode([token], True): token for token in tokenizer.special}
    divider = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True))) or '(?!)'})")
    found = []
    for entry in entries:
        pieces = divider.split(entry.text)
        by_piece = ([special[piece]] if piece in special else tokenizer.encode([piece])[0].tolist() for piece in pieces)
        ids = tokenizer.without_padding([token for tokens in by_piece for token in tokens])
        found.append((ids, entry.text if keep_special else "".join(pieces[::2]) or entry.text))
    return found


def _own_ids(entries: Sequence[Entry], scorer_folder: Path, named: Tokenizer | None) -> list[list[int]]:
    """The entries' ids without padding. Where a file does not list that, a tokenizer at hand may know it."""
    at_hand: list[Tokenizer] = [ByteTokenizer()]
    with suppress(InputError):  # A scorer's need not have an end-of-text token.
        at_hand.append(fetch_tokenizer(str(scorer_folder)))
    tokenizer = named or next((each for each in at_hand if _decodes_to_texts(each, entries)), None)
    rows = []
    for _, record, _ in entries:
        listed = set(record[PADDING_FIELD]) if _is_id_list(record.get(PADDING_FIELD)) else set()
        ids = [token for token in record["token_ids"] if token not in listed]
        rows.append(tokenizer.without_padding(ids) if tokenizer else ids)
    return rows


def _distance_warnings(samples: int, real: int, has_mmd: bool) -> Iterator[str]:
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


def _at_like_lengths(
    scorer: "Scorer", ours: list[str], theirs: list[str], tell: Callable[[str], None]
) -> tuple[list[str], list[str]]:
    """The samples and the reference, without empty texts, and cut where one side's are longer."""
    sides = [[(text, size) for text in texts if (size := len(scorer.encode(text)))] for texts in (ours, theirs)]
    before = [[size for _, size in side] for side in sides]
    after = like_lengths(*before)
    cut = []
    for name, side, whole, kept in zip(("samples", "texts in --reference"), sides, before, after, strict=True):
        pairs = zip(side, kept, strict=True)
        cut.append([scorer.cut(text, most) if most < size else text for (text, size), most in pairs])
        if kept != whole:
            tell(
                f"The lengths differ, so for MMD and MAUVE the {name} are cut from {fmean(whole):,.0f} "
                f"to {fmean(kept):,.0f} tokens on average."
            )
    return cut[0], cut[1]


def _distances(
    scorer: "Scorer",
    scored: Sequence[tuple[str, ScorerOutput]],
    texts: list[str],
    options: ScoreOptions,
    tell: Callable[[str], None],
) -> dict[str, float]:
    """Computes MMD against the whole reference, and MAUVE, which depends on the number of texts, at equal numbers."""
    known = dict(scored)

    def features(texts: Sequence[str]) -> TextFeatures:
        new = [text for text in texts if text not in known]
        outputs = scorer.read([Passage(text) for text in new], options.protocol, options.batch)
        known.update(zip(new, outputs, strict=True))
        return stack_features(known[text].features for text in texts)

    source = np.random.default_rng(0)
    texts = [text for text in texts if text]
    texts = [texts[index] for index in source.permutation(len(texts))[:MOST_COMPARED]]
    ours, texts = _at_like_lengths(scorer, [text for text, _ in scored], texts, tell)
    samples = features(ours)
    real = features(texts)
    count = min(len(samples), len(real))
    half = min(len(samples), len(real) // 2)
    values = {MMD.name: distance(MMD, samples, real), MAUVE.name: distance(MAUVE, samples[:count], real[:count])}
    shuffled = features([scorer.shuffled(text, source) for text in texts[half : 2 * half]])
    for kind, other in zip(REFERENCES, [real[half : 2 * half], shuffled], strict=True):
        values[f"{kind}_{MMD.name}"] = distance(MMD, other, real[:half])
        values[f"{kind}_{MAUVE.name}"] = distance(MAUVE, other, real[:half]) if half == count else math.nan
    for warning in _distance_warnings(len(samples), len(real), not math.isnan(values[MMD.name])):
        tell(warning)
    return values | {"compared_samples": len(samples), "compared_reference": len(real)}


def _read(path: Path, field: str | None, flag: str, tell: Callable[[str], None]) -> list[Entry]:
    entries = read_entries(path, field, flag)
    if field is None and entries[0].field not in (None, USUAL_FIELD):
        tell(f"{path}: read {len(entries):,} text(s) from the field '{entries[0].field}'.")
    return entries


def score_file(
    path: Path, reference: Path | None, options: ScoreOptions, tell: Callable[[str], None]
) -> dict[str, Any]:
    """Gives the metrics of a file's texts, and their distances from the reference's, if there is one.

    The texts are scored as they stand: dropping special tokens is part of decoding, which is already done.
    """
    if options.scorer == TRUTH:
        raise InputError(f"--scorer {TRUTH}: a file of texts has no chain. Name a language model.")
    entries = _read(path, options.field, "--field", tell)
    real = _read(reference, options.reference_field, "--reference-field", tell) if reference else []
    folder = scorer_folder(options.scorer, "--scorer")
    try:
        named = fetch_tokenizer(options.tokenizer) if options.tokenizer else None
    except InputError as error:
        raise InputError(str(error).replace("data.tokenizer", "--tokenizer", 1)) from None
    from langdit.evaluation.scorer import load_scorer  # Bad input is refused before these slow imports.
    from langdit.training.distributed import usable_device

    scorer = load_scorer(folder).to(usable_device(options.device))
    texts = [entry.text for entry in entries]
    own_ids = all(_is_id_list(entry.record.get("token_ids")) for entry in entries)
    rows = _own_ids(entries, folder, named) if own_ids else list(map(scorer.encode, texts))
    outputs = scorer.read([Passage(text) for text in texts], options.protocol, options.batch)
    values = measure([Sample(row, text, *each.score) for row, text, each in zip(rows, texts, outputs, strict=True)])
    if reference:
        values |= _distances(
            scorer, list(zip(texts, outputs, strict=True)), [entry.text for entry in real], options, tell
        )
    return values | {
        **ERROR_UNITS,
        "entropy_over": "token_ids" if own_ids else "scorer tokens",
        "samples": len(texts),
        "protocol": options.protocol,
        "scorer": options.scorer,
    }

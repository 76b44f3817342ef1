"""Summarises what was read from the token files themselves, so that the user sees any misreading of a corpus.

The summary is the entry "read" of a manifest.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from langdit.config.settings import DataSettings
from langdit.data.checks import MOST_OF_ONE_ID
from langdit.data.cutting import Ids, split_by_end_token
from langdit.data.tokenizer import Tokenizer
from langdit.data.tokens import SPLITS
from langdit.text import listed

COMPARED = 10_000
"""The held-out documents that are looked for in training, and the training documents that are counted."""
_BLOCK_BYTES = 2**22
_SHOWN_TOKENS = 400
_SHOWN_CHARACTERS = 100
MANY_SHARED = 0.1
_ONE_TOO_COMMON = 0.05
_SHORT_TOKENS = 40
_MANY_UNKNOWN = 0.01
_SEPARATES = 1.5
"""A special token that is so many times as common as EOS probably stands between documents."""
_USUAL_SEPARATOR = "<|endoftext|>"


def _blocks(file: Path, dtype: str) -> Iterator[Ids]:
    with file.open("rb") as raw:
        yield from (np.frombuffer(block, dtype) for block in iter(lambda: raw.read(_BLOCK_BYTES), b""))


def stored_documents(file: Path, dtype: str, end: int) -> Iterator[Ids]:
    """Yields the ids of each document in a token file."""
    return (ids.astype(dtype, copy=False) for ids in split_by_end_token(_blocks(file, dtype), end) if len(ids))


def content_key(ids: Ids) -> tuple[int, int]:
    """A document's length and hash, by which it is recognised within one process."""
    return len(ids), hash(ids.tobytes())


def _id_shares(folder: Path, dtype: str, tokenizer: Tokenizer) -> dict[str, Any]:
    """How common the commonest id is, and the unknown and special ones."""
    counts = np.zeros(tokenizer.size, np.int64)
    for split in SPLITS:
        for block in _blocks(folder / f"{split}.bin", dtype):
            counts += np.bincount(block, minlength=tokenizer.size)
    total = max(int(counts.sum()), 1)
    unknown = 0 if tokenizer.unknown is None else int(counts[tokenizer.unknown])
    commonest = int(counts.argmax())
    text = tokenizer.decode([commonest], keep_special=True)
    others = tokenizer.special - {tokenizer.eos, tokenizer.unknown}
    recurring = [each for each in others if counts[each] > _SEPARATES * counts[tokenizer.eos]]
    return {
        "commonest_token": {
            "id": commonest,
            "text": text,
            "share": int(counts[commonest]) / total,
            "is_text": commonest not in tokenizer.special and "".join(text.split()).isprintable(),
        },
        "unknown_share": unknown / max(total - int(counts[tokenizer.eos]), 1),
        "recurring_special": tokenizer.decode(sorted(recurring, key=counts.__getitem__)[-1:], keep_special=True),
    }


def summarise(folder: Path, dtype: str, tokenizer: Tokenizer) -> dict[str, Any]:
    """Summarises the token files in a folder."""

    def start(ids: Ids) -> str:
        return tokenizer.decode(ids[:_SHOWN_TOKENS].tolist(), keep_special=True)

    def read(split: str) -> Iterator[Ids]:
        return stored_documents(folder / f"{split}.bin", dtype, tokenizer.eos)

    held_out = Counter(map(content_key, islice(read("held_out"), COMPARED)))
    held_out_lengths = {length for length, _ in held_out}
    first = next(chain(read("train"), read("held_out")), np.empty(0, dtype))
    longest = first
    shared = set()
    short_documents: Counter[bytes] = Counter()
    counted = 0
    for ids in read("train"):
        if len(ids) in held_out_lengths and content_key(ids) in held_out:  # The length spares most of the hashing.
            shared.add(content_key(ids))
        if counted < COMPARED:
            counted += 1
            if len(ids) <= _SHORT_TOKENS:
                short_documents[ids.tobytes()] += 1
        longest = max(longest, ids, key=len)
    longest = max(chain([longest], read("held_out")), key=len)
    commonest, times = max(short_documents.items(), key=lambda entry: entry[1], default=(b"", 0))
    return {
        "first": start(first),
        "longest": start(longest),
        "longest_tokens": len(longest),
        "held_out_compared": held_out.total(),
        "held_out_in_training": sum(held_out[key] for key in shared),
        "commonest": start(np.frombuffer(commonest, dtype)),
        "commonest_share": times / counted if times > 2 else 0,
    } | _id_shares(folder, dtype, tokenizer)


def _quoted(text: str) -> str:
    shown = repr(text[:_SHOWN_CHARACTERS])
    return f"{shown}..." if len(text) > _SHOWN_CHARACTERS else shown


def describe_counts(manifest: Mapping[str, Any]) -> str:
    """Says how many documents and tokens the token files hold."""
    tokens = manifest["tokens"]
    pieces = "draws" if "entropy_rate" in manifest.get("read", ()) else "documents"
    return (
        f"{manifest['documents']:,} {pieces}: {tokens['train']:,} training and {tokens['held_out']:,} held-out tokens"
    )


def describe_corpus(manifest: Mapping[str, Any], data: DataSettings) -> str:
    """Describes a prepared corpus in a few lines: its files, its size, and its first and longest documents."""
    summary = manifest["read"]
    if data.is_markov:
        return (
            f"Drew from the chain of {data.transitions or 'the commonest words of sotu'}: "
            f"{manifest['tokenizer_size']:,} states, {summary['entropy_rate']:.3f} nats a transition\n"
            f"  {describe_counts(manifest)}\n  The first starts {_quoted(summary['first'])}"
        )
    heading = f"Read {data.source}"
    if manifest.get("commit"):
        heading += f" at commit {manifest['commit'][:12]}"
    if names := list(summary.get("first_files", ())):
        if summary["files"] > len(names):
            names.append(f"{summary['files'] - len(names):,} more")
        heading += f" ({summary['files']:,} file(s): {listed(names)})"
    return (
        f"{heading}\n  {describe_counts(manifest)}\n"
        f"  The first starts {_quoted(summary['first'])}\n"
        f"  The longest has {summary['longest_tokens']:,} tokens, and starts {_quoted(summary['longest'])}"
    )


def _missed_separator(summary: Mapping[str, Any], data: DataSettings) -> str | None:
    if summary["recurring_special"]:
        return (
            f"The token {summary['recurring_special']} recurs within documents. "
            "If it stands between them, name it in data.separator."
        )
    if summary["commonest_share"] >= _ONE_TOO_COMMON:
        return (
            f"{summary['commonest_share']:.0%} of the documents are just {_quoted(summary['commonest'])}. "
            "If that stands between documents, name it in data.separator."
        )
    if data.separator is None and _USUAL_SEPARATOR in summary["first"] + summary["longest"]:
        return f"Documents hold {_USUAL_SEPARATOR} as text. If it stands between them, name it in data.separator."
    return None


def corpus_warnings(manifest: Mapping[str, Any], data: DataSettings, is_evaluated: bool) -> list[str]:
    """Gives warnings about signs that the corpus was misread. `is_evaluated` says if its held-out part is used."""
    if data.is_markov:
        return []
    summary = manifest["read"]
    warnings = list(summary.get("warnings", ()))
    if summary["unknown_share"] > _MANY_UNKNOWN:
        warnings.append(
            f"{summary['unknown_share']:.1%} of the tokens are unknown to '{data.tokenizer}', which flatters every "
            "figure. Choose a tokenizer that covers the corpus."
        )
    token = summary["commonest_token"]
    if token["share"] > MOST_OF_ONE_ID and token["text"] != "\ufffd":  # That is a byte of a longer character.
        warnings.append(f"{token['share']:.0%} of the tokens are {token['text']!r}. Check that the corpus is text.")
    separator_warning = _missed_separator(summary, data)
    shared = summary["held_out_in_training"]
    compared = summary["held_out_compared"]
    if is_evaluated and shared and shared >= MANY_SHARED * compared:
        cause = separator_warning or (
            "The corpus may hold a file twice or repeat its lines, or data.text_column may name a label. "
            "If a document spans lines, set data.document or data.separator."
        )
        warnings.append(
            f"{shared:,} of {compared:,} held-out documents also occur in training, so the NELBO and the reference "
            f"rows are not of unseen text. {cause}"
        )
    elif separator_warning:
        warnings.append(separator_warning)
    return warnings

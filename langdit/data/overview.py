"""What was read, worked out from the token files themselves, so that a misreading which no rule foresees is seen."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from langdit.config.settings import DataSettings
from langdit.data.cutting import Ids, by_end_token
from langdit.data.tokenizer import Tokenizer
from langdit.text import listed

_COMPARED = 10_000
"""The held-out documents that are looked for in training, and the training documents that are counted."""
_BLOCK_BYTES = 2**22
_SHOWN_TOKENS, _SHOWN_CHARACTERS, _SHOWN_FILES = 400, 100, 3
_MANY_SHARED, _ONE_TOO_COMMON, _SHORT = 0.1, 0.05, 40
_USUAL_SEPARATOR = "<|endoftext|>"


def _documents(file: Path, dtype: str, end: int) -> Iterator[Ids]:
    with file.open("rb") as raw:
        blocks = (np.frombuffer(block, dtype) for block in iter(lambda: raw.read(_BLOCK_BYTES), b""))
        yield from (ids.astype(dtype, copy=False) for ids in by_end_token(blocks, end) if len(ids))


def survey(folder: Path, dtype: str, tokenizer: Tokenizer, files: Sequence[Path]) -> dict[str, Any]:
    """One pass over the token files."""

    def start(ids: Ids) -> str:
        return tokenizer.decode(ids[:_SHOWN_TOKENS].tolist(), keep_special=True)

    def read(split: str) -> Iterator[Ids]:
        return _documents(folder / f"{split}.bin", dtype, tokenizer.eos)

    held_out = Counter((len(ids), hash(ids.tobytes())) for ids in islice(read("held_out"), _COMPARED))
    lengths, shared, short = {length for length, _ in held_out}, set(), Counter[bytes]()
    first = longest = next(chain(read("train"), read("held_out")), np.empty(0, dtype))
    counted = 0
    for ids in read("train"):
        if len(ids) in lengths and (key := (len(ids), hash(ids.tobytes()))) in held_out:
            shared.add(key)
        if counted < _COMPARED:
            counted += 1
            short.update([ids.tobytes()] if len(ids) <= _SHORT else [])
        longest = max(longest, ids, key=len)
    longest = max(chain([longest], read("held_out")), key=len)
    commonest, times = max(short.items(), key=lambda entry: entry[1], default=(b"", 0))
    return {
        "files": len(files),
        "first_files": [file.name for file in files[:_SHOWN_FILES]],
        "first": start(first),
        "longest": start(longest),
        "longest_tokens": len(longest),
        "held_out_compared": held_out.total(),
        "held_out_in_training": sum(held_out[key] for key in shared),
        "commonest": start(np.frombuffer(commonest, dtype)),
        "commonest_share": times / counted if times > 2 else 0,
    }


def _quoted(text: str) -> str:
    return repr(text[:_SHOWN_CHARACTERS]) + "..." * (len(text) > _SHOWN_CHARACTERS)


def counts(manifest: Mapping[str, Any]) -> str:
    tokens = manifest["tokens"]
    return (
        f"{manifest['documents']:,} documents: {tokens['train']:,} training and {tokens['held_out']:,} held-out tokens"
    )


def what_was_read(manifest: Mapping[str, Any], data: DataSettings) -> str:
    if (read := manifest.get("read")) is None:  # An earlier version prepared it, on S3.
        return f"Read {data.source}: {counts(manifest)}."
    names, more = read["first_files"], read["files"] - len(read["first_files"])
    files = f" ({read['files']:,} file(s): {listed([*names, *[f'{more:,} more'] * bool(more)])})" if names else ""
    commit = f" at commit {manifest['commit'][:12]}" if manifest.get("commit") else ""
    return (
        f"Read {data.source}{commit}{files}\n  {counts(manifest)}\n"
        f"  The first starts {_quoted(read['first'])}\n"
        f"  The longest has {read['longest_tokens']:,} tokens, and starts {_quoted(read['longest'])}"
    )


def doubts(manifest: Mapping[str, Any], data: DataSettings) -> list[str]:
    if (read := manifest.get("read")) is None:
        return []
    found, shared, compared = list(read.get("warnings", ())), read["held_out_in_training"], read["held_out_compared"]
    cause = ""
    if read["commonest_share"] >= _ONE_TOO_COMMON:
        cause = (
            f"{read['commonest_share']:.0%} of the documents are just {_quoted(read['commonest'])}. "
            "If that stands between documents, name it in data.separator."
        )
    elif data.separator is None and _USUAL_SEPARATOR in read["first"] + read["longest"]:
        cause = f"Documents hold {_USUAL_SEPARATOR} as text. If it stands between them, name it in data.separator."
    if shared and shared >= _MANY_SHARED * compared:
        cause = cause or (
            "The corpus may hold a file twice or repeat its lines, or data.text_column may name a label. "
            "If a document spans lines, set data.document or data.separator."
        )
        cause = (
            f"{shared:,} of {compared:,} held-out documents also occur in training, so the NELBO and the reference "
            f"rows are not of unseen text. {cause}"
        )
    return [*found, cause] if cause else found

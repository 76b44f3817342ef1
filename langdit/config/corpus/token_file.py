"""Reads a file of token ids: a numpy array, a shard of llm.c or modded-nanogpt, or bare ids."""

import math
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from langdit.config.corpus.files import CorpusFile
from langdit.config.corpus.text_file import head_of
from langdit.errors import InputError

TOKEN_TYPES = {"uint16": "<u2", "uint32": "<u4"}
_SHARD_TYPES = {(20240520).to_bytes(4, "little"): "<u2", (20240801).to_bytes(4, "little"): "<u4"}
"""The type of a shard's ids, by the first of the 256 integers in its header. The third is their number."""
_SHARD_HEADER_BYTES = 1024
_BLOCK_BYTES = 2**22


def has_token_header(head: bytes) -> bool:
    """Whether a file's first bytes say that it holds token ids."""
    return head.startswith((npy.MAGIC_PREFIX, *_SHARD_TYPES))


def _read_header(raw: IO[bytes], name: object) -> tuple[np.dtype[Any], int]:
    """The type and number of the ids that follow."""
    if shard_type := _SHARD_TYPES.get(head_of(raw)[:4]):
        return np.dtype(shard_type), int(np.frombuffer(raw.read(_SHARD_HEADER_BYTES), "<i4")[2])
    read = npy.read_array_header_1_0 if npy.read_magic(raw) == (1, 0) else npy.read_array_header_2_0
    shape, by_columns, dtype = read(raw)
    if dtype.kind not in "iu" or by_columns:
        found = "is stored by columns" if by_columns else f"holds {dtype}"
        raise InputError(f"{name}: the array {found}. Save token ids as integers, row by row.")
    return dtype, math.prod(shape)


def token_blocks(file: CorpusFile, bare_format: str) -> Iterator[NDArray[Any]]:
    """Yields a file's ids in blocks, so that compressed files need no more memory. A header outranks `bare_format`."""
    with file.open() as raw:
        if has_token_header(head_of(raw)):
            dtype, announced = _read_header(raw, file.path)
        else:
            dtype, announced = np.dtype(TOKEN_TYPES[bare_format]), None
        count = 0
        while block := raw.read(_BLOCK_BYTES):
            if len(block) % dtype.itemsize:
                raise InputError(f"{file.path}: it ends inside an id. It is cut short, or data.format is wrong.")
            count += len(block) // dtype.itemsize
            yield np.frombuffer(block, dtype)
        if announced not in (None, count):
            raise InputError(f"{file.path}: it holds {count:,} ids, but its header says {announced:,}. Copy it again.")

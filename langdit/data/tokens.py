"""Reads prepared token files as rows."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from langdit.config.settings import DataSettings
from langdit.data.order import shuffled_rows
from langdit.data.tokenizer import Tokenizer, restore_tokenizer
from langdit.values import fingerprint
from langdit.workspace.run_folders.folder import MANIFEST
from langdit.workspace.stores.base import LocalStore

SPLITS = ("train", "held_out")
_COUNTED_TOKENS = 2**24


def row_count(manifest: Mapping[str, Any], split: str, data: DataSettings) -> int:
    """The number of whole rows in a split of the token files."""
    return int(manifest["tokens"][split]) // _content_length(data)


def _content_length(data: DataSettings) -> int:
    return data.length - 2 if data.framing else data.length


def stored_tokenizer(folder: Path, manifest: Mapping[str, Any]) -> Tokenizer:
    """Loads the tokenizer that is stored beside token files."""
    names = [name for name in manifest["files"] if name.startswith("tokenizer")]
    return restore_tokenizer({name: (folder / name).read_bytes() for name in names})


class Corpus:
    """A prepared corpus: documents joined by EOS, memory-mapped, and cut into rows when they are read."""

    def __init__(self, folder: Path, data: DataSettings) -> None:
        manifest = LocalStore(folder).read_json(MANIFEST)
        self.settings = data
        self.checksum = fingerprint({split: manifest["files"][f"{split}.bin"] for split in SPLITS})
        self.tokenizer = stored_tokenizer(folder, manifest)
        self._rows = {
            split: np.memmap(
                folder / f"{split}.bin",
                manifest["dtype"],
                "r",
                shape=(row_count(manifest, split, data), _content_length(data)),
            )
            for split in SPLITS
        }

    def _read(self, split: str, seed: int, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        rows = np.asarray(self._rows[split][shuffled_rows(seed, split, len(self._rows[split]), positions)], np.int64)
        if not self.settings.framing:
            return rows
        edge = np.ones((*rows.shape[:-1], 1), np.int64)
        return np.concatenate([edge * self.tokenizer.bos, rows, edge * self.tokenizer.eos], axis=-1)

    def training_rows(self, seed: int, steps: range, rows: range, batch: int) -> NDArray[np.int64]:
        """Gives these rows of these steps' global batches, as [steps, rows, L]. Steps count from 1."""
        return self._read("train", seed, (np.array(steps)[:, None] - 1) * batch + np.array(rows))

    def token_counts(self, size: int) -> NDArray[np.int64]:
        """Counts each of `size` ids in the training rows. Of a large corpus it takes 16M tokens, evenly spaced."""
        stride = math.ceil(self._rows["train"].size / _COUNTED_TOKENS)
        rows = self._rows["train"][::stride]
        counts = np.bincount(rows.ravel(), minlength=size)
        if self.settings.framing:
            np.add.at(counts, [self.tokenizer.bos, self.tokenizer.eos], len(rows))
        return counts

    @property
    def held_out_count(self) -> int:
        """The number of held-out rows."""
        return len(self._rows["held_out"])

    def held_out_rows(self, seed: int, count: int) -> NDArray[np.int64]:
        """Gives `count` rows from all over the held-out text as [count, L], or every row if there are fewer."""
        return self._read("held_out", seed, np.arange(min(count, self.held_out_count)))

    def held_out_at(self, seed: int, positions: range) -> NDArray[np.int64]:
        """Gives the rows at these positions of the order of `held_out_rows`, which goes on past the last row."""
        return self._read("held_out", seed, np.array(positions))

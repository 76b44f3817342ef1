"""Reads prepared token files as rows."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from langdit.config.settings import DataSettings
from langdit.data.order import drawn_sources, shuffled_rows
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


def held_out_quotas(counts: Sequence[int], shares: Sequence[float]) -> list[int]:
    """How many of each source's held-out rows a mixture takes: the most that keep its shares without a repeat."""
    total = min(count / share for count, share in zip(counts, shares, strict=True))
    return [round(total * share) for share in shares]


class _Split:
    """One split of one source's token files: documents joined by EOS, memory-mapped as rows."""

    def __init__(self, folder: Path, split: str, share: float, data: DataSettings) -> None:
        manifest = LocalStore(folder).read_json(MANIFEST)
        self.share = share
        self.digest: str = manifest["files"][f"{split}.bin"]
        self.checksum = fingerprint({each: manifest["files"][f"{each}.bin"] for each in SPLITS})
        """Of both splits."""
        shape = row_count(manifest, split, data), _content_length(data)
        file = folder / f"{split}.bin"
        self.rows = np.memmap(file, manifest["dtype"], "r", shape=shape) if shape[0] else np.empty(shape, np.int64)


def _combined(checksums: Sequence[str], splits: Sequence[_Split]) -> str:
    """One checksum for a mixture. That of a lone source is its own."""
    shares = [split.share for split in splits]
    return checksums[0] if len(splits) == 1 else fingerprint({"checksums": checksums, "shares": shares})


class Corpus:
    """The rows that a run trains and is evaluated on.

    `sources` is a folder of token files, or several with their shares. `held_out` has the folder of each
    `data.held_out` that `evaluated_on` may be asked for, by its key.
    """

    def __init__(
        self,
        sources: Path | Sequence[tuple[Path, float]],
        data: DataSettings,
        held_out: Mapping[str, Path] | None = None,
    ) -> None:
        mixture = [(sources, 1.0)] if isinstance(sources, Path) else sources
        self.settings = data
        self.tokenizer = stored_tokenizer(mixture[0][0], LocalStore(mixture[0][0]).read_json(MANIFEST))
        self._train = [_Split(folder, "train", share, data) for folder, share in mixture]
        self._held_out = [_Split(folder, "held_out", share, data) for folder, share in mixture]
        self._held_out_by_key = {"": self._held_out}
        for key, folder in (held_out or {}).items():
            self._held_out_by_key[key] = [_Split(folder, "held_out", 1.0, data)]
        self.checksum = _combined([split.checksum for split in self._train], self._train)
        """Of the token files that it trains on."""

    def evaluated_on(self, key: str) -> "Corpus":
        """The corpus with the held-out rows of a `data.held_out`. The empty key gives those of its own sources."""
        corpus = copy(self)
        corpus._held_out = self._held_out_by_key[key]
        return corpus

    def _read(self, splits: list[_Split], sources: NDArray[np.int64], indices: NDArray[np.int64]) -> NDArray[np.int64]:
        rows = np.empty((*indices.shape, _content_length(self.settings)), np.int64)
        for source, split in enumerate(splits):
            rows[sources == source] = split.rows[indices[sources == source]]
        if not self.settings.framing:
            return rows
        edge = np.ones((*rows.shape[:-1], 1), np.int64)
        return np.concatenate([edge * self.tokenizer.bos, rows, edge * self.tokenizer.eos], axis=-1)

    def training_rows(
        self, seed: int, steps: range, rows: range, batch: int, offsets: Sequence[int] = ()
    ) -> NDArray[np.int64]:
        """Gives these rows of these steps' global batches, as [steps, rows, L]. Steps count from 1.

        Each source gives its rows in the order of a run that reads it alone, shifted by its `source_offsets`.
        """
        positions = (np.array(steps)[:, None] - 1) * batch + np.array(rows)
        sources, indices = drawn_sources(seed, [split.share for split in self._train], positions)
        if offsets:
            indices += np.array(offsets)[sources]
        for source, split in enumerate(self._train):
            indices[sources == source] = shuffled_rows(seed, "train", len(split.rows), indices[sources == source])
        return self._read(self._train, sources, indices)

    def token_counts(self, size: int) -> NDArray[np.float64]:
        """Counts each of `size` ids in the training rows, with each source at its share.

        Of a large source it takes 16M tokens, evenly spaced.
        """
        samples = [split.rows[:: math.ceil(split.rows.size / _COUNTED_TOKENS)] for split in self._train]
        total = sum(map(len, samples))
        counts = np.zeros(size)
        for split, rows in zip(self._train, samples, strict=True):
            counts += np.bincount(rows.ravel(), minlength=size) * (split.share * total / len(rows))
        if self.settings.framing:
            np.add.at(counts, [self.tokenizer.bos, self.tokenizer.eos], total)
        return counts

    @property
    def held_out_checksum(self) -> str:
        """What identifies its held-out tokens, whatever it trains on."""
        return _combined([split.digest[:16] for split in self._held_out], self._held_out)

    @property
    def reference_checksum(self) -> str:
        """What identifies the token files that its held-out rows come from."""
        return _combined([split.checksum for split in self._held_out], self._held_out)

    @property
    def _quotas(self) -> list[int]:
        return held_out_quotas([len(split.rows) for split in self._held_out], [split.share for split in self._held_out])

    @property
    def held_out_count(self) -> int:
        """The number of held-out rows."""
        return sum(self._quotas)

    def held_out_rows(self, seed: int, count: int) -> NDArray[np.int64]:
        """Gives `count` rows from all over the held-out text as [count, L], or every row if there are fewer."""
        return self.held_out_at(seed, range(min(count, self.held_out_count)))

    def held_out_at(self, seed: int, positions: range) -> NDArray[np.int64]:
        """Gives the rows at these positions of the order of `held_out_rows`, which goes on past the last row."""
        quotas = np.array(self._quotas)
        counts = np.array([len(split.rows) for split in self._held_out])
        drawn = shuffled_rows(seed, "held_out", self.held_out_count, np.array(positions, np.int64))
        sources = np.searchsorted(quotas.cumsum(), drawn, side="right")
        within = drawn - (quotas.cumsum() - quotas)[sources]
        # A source that has more rows than its quota gives them evenly spaced.
        return self._read(self._held_out, sources, within * counts[sources] // quotas[sources])

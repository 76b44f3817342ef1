"""The corpora that a run reads, and the identities of their token files. A plain corpus is a mixture of one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from langdit.config.content_hashes import HAS_SPLITS, is_local, is_on_the_hub
from langdit.config.dotted import flatten
from langdit.config.settings import DataSettings, ReadingSettings
from langdit.errors import InputError
from langdit.values import Settings, fingerprint

_SHARE_DIGITS = 12
"""Shares are rounded, so that weights which were computed in floating point give the run of the exact ones."""


@dataclass(frozen=True)
class Source:
    """One corpus of a run, with the settings of a run that reads it alone."""

    setting: str
    """Where it is named: `data.source`, `data.mix.2` for a second entry, or `data.held_out.source`."""
    data: DataSettings
    share: float = 1.0
    """Its share of the rows."""

    @property
    def group(self) -> str:
        """The setting that it is part of: `data.source`, `data.mix` or `data.held_out`."""
        return ".".join(self.setting.split(".")[:2])

    @property
    def name(self) -> str:
        """What summaries call it. One folder or data set may give several corpora."""
        changed = flatten(self.data, skip_defaults=True)
        choices = [f"{key} {changed[key]}" for key in ("config", "split", "text_column") if key in changed]
        return f"{self.data.source} ({', '.join(choices)})" if choices else self.data.source

    def text_identity(self, content_hashes: Mapping[str, str]) -> dict[str, Any]:
        """All that decides its documents, and which are held out. Settings that the others leave unused are not."""
        data = self.data
        content_hash = content_hashes[self.setting]
        hub = is_on_the_hub(data.source)
        local = is_local(data.source)
        is_used = {
            "config": hub,
            "split": hub or HAS_SPLITS in content_hash,
            "revision": hub,
            "text_column": data.source != "sotu",
            "document": local and data.separator is None,
            "encoding": local,
            "format": local,
            "held_out_every": data.held_out_last is None,
        }
        changed = flatten(data, skip_defaults=True)
        used = [name for name in ReadingSettings.model_fields if name in changed and is_used.get(name, True)]
        return {f"data.{name}": changed[name] for name in used} | {"data.source": content_hash}

    def key(self, content_hashes: Mapping[str, str]) -> str:
        """The name of its token files. Rows are cut when they are read, so every length shares them."""
        return fingerprint(self.text_identity(content_hashes) | {"data.tokenizer": content_hashes["data.tokenizer"]})

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Says in an input error which of a run's corpora it is about."""
        try:
            yield
        except InputError as error:
            if self.group == "data.source":
                raise
            place = self.setting.replace("data.mix.", "data.mix, entry ") if self.group == "data.mix" else self.group
            raise InputError(f"{place}: {str(error).removeprefix('data.source: ')}") from None


class Reading(Settings):
    """The rows from `start` to before `stop` of a mixture's stream."""

    shares: dict[str, float]
    """By the names of the sources' token files, in order."""
    start: int
    stop: int


def training_sources(data: DataSettings) -> list[Source]:
    """The corpora that a run trains on, as they are listed. One of weight 0 is not among them."""
    if data.mix is None:
        return [Source("data.source", data.model_copy(update={"held_out": None}))]
    weights = [Fraction(str(entry.weight)) for entry in data.mix]
    return [
        Source(f"data.mix.{number}", data.of_entry(entry), float(f"{float(weight / sum(weights)):.{_SHARE_DIGITS}g}"))
        for number, (entry, weight) in enumerate(zip(data.mix, weights, strict=True), 1)
        if weight
    ]


def held_out_sources(data: DataSettings) -> list[Source]:
    """The corpora whose held-out documents a run is evaluated on: `data.held_out`, or else those that it trains on."""
    held_out = data.of_held_out()
    return [Source("data.held_out.source", held_out)] if held_out else training_sources(data)


def all_sources(data: DataSettings) -> list[Source]:
    """Every corpus that a run needs token files of."""
    return list({source.setting: source for source in training_sources(data) + held_out_sources(data)}.values())


def commit_decision(data: DataSettings) -> str:
    """The name under which a workspace keeps the commit at which it reads a hub data set."""
    return "commit-" + fingerprint({"source": data.source, "revision": data.revision})


def held_out_key(data: DataSettings, content_hashes: Mapping[str, str]) -> str:
    """The name of the token files of `data.held_out`. It is empty for a run without one."""
    return held_out_sources(data)[0].key(content_hashes) if data.held_out else ""


def held_out_pin(data: DataSettings, content_hashes: Mapping[str, str]) -> str | None:
    """What identifies the held-out text of a mixture or of `data.held_out` under any tokenizer. Else it is None."""
    if not data.mix and not data.held_out:
        return None
    return fingerprint({fingerprint(each.text_identity(content_hashes)): each.share for each in held_out_sources(data)})

"""A run's local corpora, tokenizer and scorer. A study knows them by their contents, and keeps no copy."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from langdit.config.content_hashes import ContentHasher, is_local
from langdit.config.corpus.files import matches
from langdit.config.settings import DataSettings
from langdit.config.source_files import is_placeholder
from langdit.errors import InputError
from langdit.sweep.run import Run, variant_requests

SCORER = "eval.scorer"


def is_here(location: str) -> bool:
    """Whether a local path or pattern finds anything."""
    return Path(location).exists() or bool(matches(Path(location)))


class LocalInput(NamedTuple):
    """One local corpus, table of transitions, tokenizer or scorer."""

    setting: str
    """Where it is named, such as `data.mix.2`."""
    location: str
    content_hash: str
    data: DataSettings
    """The settings under which it is read."""
    data_key: str | None
    """The name of the token files that are made with it. None for a scorer."""

    def __str__(self) -> str:
        name = Path(self.location).name if is_placeholder(self.location) else self.location
        return f"{name} ({self.setting}, checksum {self.content_hash.partition(':')[2][:12]})"

    def is_at(self, location: str, remembered: Mapping[str, str]) -> bool:
        """Whether another path has the same contents. `remembered` is as for `ContentHasher`."""
        key = self.setting if self.setting in (SCORER, "data.tokenizer", "data.transitions") else "data.source"
        data = self.data if key == SCORER else self.data.model_copy(update={key.removeprefix("data."): location})
        try:
            return (
                is_here(location) and ContentHasher(remembered).content_hash(key, location, data) == self.content_hash
            )
        except InputError:  # It is another kind of thing.
            return False


def _inputs_of(run: Run) -> Iterator[LocalInput]:
    hashes = run.content_hashes
    for data_key, source in run.sources.items():
        data = source.data
        if data.is_markov:
            yield LocalInput("data.transitions", data.transitions or "", hashes[source.setting], data, data_key)
        else:
            yield LocalInput(source.setting, data.source, hashes[source.setting], data, data_key)
            yield LocalInput("data.tokenizer", data.tokenizer, hashes["data.tokenizer"], data, data_key)
    if run.required_steps:
        yield LocalInput(SCORER, run.settings[SCORER], hashes[SCORER], run.data, None)


def local_inputs(runs: Iterable[Run]) -> list[LocalInput]:
    """The distinct local inputs of the runs, and of the other requests for them."""
    inputs = (each for run in variant_requests(runs) for each in _inputs_of(run))
    return list(dict.fromkeys(each for each in inputs if is_local(each.location)))

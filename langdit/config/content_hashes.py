"""Content hashes, which identify a corpus, tokenizer or scorer by what it holds and not by where it lies."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from langdit.config.corpus import misreadings
from langdit.config.corpus.chain import DEFAULT_STATES, default_chain
from langdit.config.corpus.files import ARCHIVES, CorpusFile, format_of, matches
from langdit.config.corpus.selection import Selection, select_source
from langdit.config.corpus.token_file import TOKEN_TYPES
from langdit.config.corpus.transitions_file import read_chain
from langdit.config.hash_cache import open_hash_cache
from langdit.config.settings import BYTE_VOCABULARY, MARKOV, TRUTH, DataSettings
from langdit.config.source_files import INPUT, SourceFiles
from langdit.config.stored_weights import BYTES_VOCABULARY_ID, GPT2_VOCABULARY_ID, states_id, vocabulary_id
from langdit.errors import InputError, first_line
from langdit.files import file_digest, user_path

HASHED_SETTINGS = ("data.source", "data.tokenizer", "eval.scorer")
"""The settings that have a content hash. A chain's table is both its corpus and its tokenizer."""
LOCATED_SETTINGS = (*HASHED_SETTINGS, "data.transitions", "train.init_from.path")
"""The settings that name a local path or a hub id."""
_BUILT_IN = {"data.source": ("sotu", MARKOV), "data.tokenizer": ("bytes",), "eval.scorer": (TRUTH,)}
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
HAS_SPLITS = "+splits"
"""Ends the content hash of a local corpus in which data.split may choose."""
_MODEL_SUFFIXES = (".json", ".txt", ".model", ".safetensors")
# Known sizes let the shipped scales be planned without a network.
_TOKENIZER_SIZES = {"bytes": BYTE_VOCABULARY} | dict.fromkeys(
    ["gpt2", "openai-community/gpt2", "openai-community/gpt2-large", "distilbert/distilgpt2"], 50257
)


def is_local(location: str) -> bool:
    """Whether a located setting is a local path. `ContentHasher.locate` makes those absolute, and nothing else."""
    return Path(location).is_absolute()


def is_on_the_hub(source: str) -> bool:
    """Whether a located `data.source` is a hub data set."""
    return source not in _BUILT_IN["data.source"] and not is_local(source)


def is_hub_id(name: str) -> bool:
    """Whether a name has the form of a hub id, such as `owner/name`."""
    return _HUB_ID.fullmatch(name) is not None


def model_files(folder: Path) -> list[Path]:
    """The files of a tokenizer's or scorer's folder that identify it. A tokenizer may be a lone file."""
    found = [folder] if folder.is_file() else folder.glob("*")
    return sorted(file for file in found if file.is_file() and file.suffix in _MODEL_SUFFIXES)


def _hash_files(location: str, selection: Selection | None) -> str | None:
    """The hash of a corpus's selected files or of a model's folder, or None if it has no files."""
    lines = []
    ending = ""
    with open_hash_cache(location) as cache:
        if selection is not None:
            for file in selection.listed:
                file_format = format_of(file.path) or "text"
                lines.append(f"{file.split or ''}{file_format} {cache.value(file.path, 'sha256', file_digest)}")
                if file.split or file_format in ARCHIVES or selection.is_narrowed:
                    ending = HAS_SPLITS
        else:
            for path in model_files(Path(location)):
                lines.append(f"{path.name} {cache.value(path, 'sha256', file_digest)}")
    if not lines:
        return None
    return "sha256:" + hashlib.sha256("\n".join(lines).encode()).hexdigest() + ending


def _choice(data: DataSettings) -> str:
    """The settings that choose among the files of a folder or archive."""
    return f"{data.config}:{data.split}:{data.format}"


def _choice_within(file: CorpusFile, data: DataSettings) -> str:
    """The settings that choose among the texts inside one file."""
    if format_of(file.path) in ARCHIVES:
        return f"{data.config}:{data.split}:{data.text_column}"
    is_table = (data.format or format_of(file.path)) in ("jsonl", "csv", "parquet", "arrow")
    return data.text_column if is_table else ""


def _default_corpus() -> str:
    return f"sotu=={metadata.version('sotu')}"


def _mark_if(is_marked: bool) -> str:
    return misreadings.MARK if is_marked else ""


def _end_token(tokenizer: str) -> str:
    """How a located tokenizer spells its EOS."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    name = "tokenizer_config.json"
    named = None
    if is_local(tokenizer):
        named = Path(tokenizer, name)
    elif tokenizer not in _TOKENIZER_SIZES:
        with suppress(RemoteEntryNotFoundError):
            named = Path(hf_hub_download(tokenizer, name))
    token = json.loads(named.read_bytes()).get("eos_token") if named and named.is_file() else None
    return str(token["content"] if isinstance(token, dict) else token or "<|endoftext|>")


class Piece(NamedTuple):
    """A file of a corpus, or the whole of one that is not local."""

    name: str
    content: str
    """Equal for two pieces that give the same text."""
    size: int


class ContentHasher:
    """Locates and hashes the corpora, tokenizers and scorers of one command.

    `remembered` is the `found` of earlier commands, which stands in for files that are gone. `sources` are the
    command's, and say where it was given and which files have moved.
    """

    def __init__(self, remembered: Mapping[str, str] | None = None, sources: SourceFiles | None = None) -> None:
        self._sources = sources or SourceFiles(folder=Path())
        self._remembered = remembered or {}
        self._selections: dict[str, Selection] = {}
        self._pieces: dict[DataSettings, list[Piece]] = {}
        self._sizes: dict[str, int] = dict(_TOKENIZER_SIZES)
        self.found: dict[str, str] = {}
        """All that it has worked out about local files. A study stores this, to give it back as `remembered`."""

    def locate(self, key: str, value: str, folder: Path) -> str:
        """Resolves a setting to a built-in name, a hub id or an absolute path.

        A relative path starts from `folder`, that of the file which names it, or else from the command's folder.
        """
        if value.lower() in _BUILT_IN.get(key, ()):
            return value.lower()
        location = str(
            self._sources.paths.get(self._sources.key(INPUT, value, folder)) or self._search(key, value, folder)
        )
        return self._sources.moved.get(location, location)

    def _search(self, key: str, value: str, folder: Path) -> str:
        candidates = [user_path(value, folder)]
        with suppress(FileNotFoundError):  # A sweep may outlive the folder that it was started from.
            candidates.append(user_path(value, self._sources.folder))
        for path in candidates:
            if path.exists() or f"{key}:{path}" in self._remembered:
                return str(path)
            if key == "data.source" and matches(path):
                return str(path)
        looks_like_a_file = key == "data.source" and ("/" not in value or format_of(Path(value)))
        may_be_on_the_hub = key in HASHED_SETTINGS and not looks_like_a_file
        return value if may_be_on_the_hub and is_hub_id(value) else str(candidates[0])

    def locate_value(self, key: str, value: Any, folder: Path) -> Any:
        """A setting's written value, with every path in it located. A value of the wrong type stays as it is."""
        if key == "data.mix" and isinstance(value, list):
            return [
                entry | {"source": self.locate_value("data.source", entry["source"], folder)}
                if isinstance(entry, dict) and "source" in entry
                else entry
                for entry in value
            ]
        key = "data.source" if key == "data.held_out.source" else key
        is_path = key in LOCATED_SETTINGS and isinstance(value, str) and value
        return self.locate(key, value, folder) if is_path else value

    def pieces(self, data: DataSettings) -> list[Piece]:
        """What a corpus reads. Files that are gone or empty are left out."""
        if not is_local(data.source):
            chosen = f"{data.config} {data.split} {data.text_column}" if is_on_the_hub(data.source) else ""
            return [Piece("the same documents", f"{data.source} {chosen}", 1)]
        if data not in self._pieces:
            with open_hash_cache(data.source) as cache:
                self._pieces[data] = [
                    Piece(
                        str(file.path.resolve()),
                        cache.value(file.path, "sha256", file_digest) + _choice_within(file, data),
                        file.size,
                    )
                    for file in self._selection(data).files(data.split)
                    if file.size
                ]
        return self._pieces[data]

    def content_hash(self, key: str, location: str, data: DataSettings) -> str:
        """What identifies a located setting: a hash for local files, and a name for anything else."""
        if data.is_markov and key.startswith("data."):
            return self.chain(data)[0]
        if location == "sotu" and key == "data.source":
            return _default_corpus()
        if not is_local(location):
            return location
        try:
            digest = self._digest(key, location, data)
            return digest + "".join(self._marks(key, location, digest, data))
        except OSError as error:
            raise InputError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None

    def chain(self, data: DataSettings) -> tuple[str, int]:
        """What identifies the chain of `markov`, however its table was saved, and its number of states."""
        if data.transitions is None:
            return f"{MARKOV}:{_default_corpus()}", DEFAULT_STATES
        entry = f"data.transitions:{data.transitions}"
        if entry not in self.found:
            if entry in self._remembered and not Path(data.transitions).exists():
                self.found[entry] = self._remembered[entry]
            else:
                chain = read_chain(Path(data.transitions), data.encoding)
                self.found[entry] = f"{MARKOV}:{chain.digest} {len(chain.states)}"
        digest, states = self.found[entry].split()
        return digest, int(states)

    def _digest(self, key: str, location: str, data: DataSettings) -> str:
        place = f"{key}:{location}"
        entry = f"{place}:{_choice(data)}" if key == "data.source" else place
        if entry not in self.found:
            remembered = self._remembered.get(entry)
            # data.config is in no local run's identity, so one configuration's hash must not stand for another's.
            if not (data.config and any(each.startswith(f"{place}:") for each in self._remembered)):
                remembered = remembered or self._remembered.get(place)
            digest = _hash_files(location, self._selection(data) if key == "data.source" else None) or remembered
            if digest is None:
                wanted = "corpus" if key == "data.source" else ", ".join(_MODEL_SUFFIXES)
                problem = f"holds no {wanted} file" if Path(location).exists() else "matches no file or folder"
                fix = "Give a path that exists, or a hub id such as owner/name."
                raise InputError(f"{key}: '{location}' {problem}. {fix}")
            self.found[entry] = self.found[place] = digest
        return self.found[entry]

    def _selection(self, data: DataSettings) -> Selection:
        entry = f"{data.source}:{_choice(data)}"
        if entry not in self._selections:
            self._selections[entry] = select_source(data)
        return self._selections[entry]

    def _file_marks(self, data: DataSettings, name: str, mark_of: Callable[[CorpusFile], str]) -> str:
        """The distinct marks of a corpus's files. `name` says which mark it is, with all that it depends on."""
        with open_hash_cache(data.source) as cache:
            paths = [file.path for file in self._selection(data).listed]
            marks = {cache.value(path, name, lambda path: mark_of(CorpusFile.at(path))) for path in paths}
        return "".join(sorted(marks))

    def _once(self, entry: str, compute: Callable[[], str]) -> str:
        if entry not in self.found:
            self.found[entry] = self._remembered[entry] if entry in self._remembered else compute()
        return self.found[entry]

    def _marks(self, key: str, location: str, digest: str, data: DataSettings) -> Iterator[str]:
        """The endings that `misreadings` gives a hash. Most are empty."""
        column = data.text_column
        if key == "data.tokenizer":
            folder = Path(location)
            yield self._once(f"mark:{key}:{digest}:{column}", lambda: _mark_if(misreadings.tokenizer_has_gaps(folder)))
            yield self._once(f"dropout:{digest}", lambda: _mark_if(misreadings.tokenizer_has_dropout(folder)))
        if key == "data.source":

            def text_mark(file: CorpusFile) -> str:
                return _mark_if(misreadings.corpus_file_is_marked(file, column))

            yield self._once(
                f"mark:{key}:{digest}:{column}", partial(self._file_marks, data, f"mark:{column}", text_mark)
            )
            name = f"container:{_choice(data)}"
            container_mark = partial(misreadings.container_mark, data=data)
            yield self._once(f"{name}:{digest}", partial(self._file_marks, data, name, container_mark))
            if data.separator and data.format in TOKEN_TYPES:  # It divides token files at another id than EOS.
                end = self._once(f"eos:{data.tokenizer}", partial(_end_token, data.tokenizer))
                yield _mark_if(data.separator != end)

    def vocabulary(self, data: DataSettings) -> str:
        """What identifies the token that each id stands for, as in `StoredWeights.vocabulary`."""
        identity = self.content_hash("data.tokenizer", data.tokenizer, data)
        return self._once(f"vocabulary:{identity}", partial(_read_vocabulary, data))

    def tokenizer_size(self, location: str) -> int:
        """The number of rows that a located tokenizer's ids need."""
        if location not in self._sizes:
            entry = f"size:{location}"
            gone = entry in self._remembered and not Path(location).exists()
            self._sizes[location] = int(self._remembered[entry]) if gone else _read_tokenizer_size(location)
            self.found[entry] = str(self._sizes[location])
        return self._sizes[location]


def _tokenizer_file(location: str) -> Path:
    from huggingface_hub import hf_hub_download

    file = Path(location if is_local(location) else hf_hub_download(location, "tokenizer.json"))
    return file if file.is_file() else file / "tokenizer.json"


def _read_vocabulary(data: DataSettings) -> str:
    if data.is_markov:
        chain = read_chain(Path(data.transitions), data.encoding) if data.transitions else default_chain()
        return states_id(chain.states)
    if data.tokenizer in _TOKENIZER_SIZES:
        return BYTES_VOCABULARY_ID if data.tokenizer == "bytes" else GPT2_VOCABULARY_ID
    try:
        return vocabulary_id(_tokenizer_file(data.tokenizer).read_bytes())
    except Exception as error:  # The hub's client raises many kinds.
        raise InputError(
            f"data.tokenizer: cannot get tokenizer.json of '{data.tokenizer}' ({first_line(error)}), to compare its "
            "tokens with those of train.init_from. To do without that check, give the safetensors file itself there."
        ) from None


def _read_tokenizer_size(location: str) -> int:
    from tokenizers import Tokenizer

    try:
        file = _tokenizer_file(location)
        return int(max(Tokenizer.from_file(str(file)).get_vocab().values())) + 1  # Its ids may have gaps.
    except Exception as error:  # Both libraries raise many kinds, down to a bare Exception.
        raise InputError(
            f"data.tokenizer: cannot get tokenizer.json of '{location}' ({first_line(error)}). "
            "Give bytes, a hub id or a folder; for one without that file, also set model.vocab_rows."
        ) from None

"""Tokenizers, in a form that is stored with token files and checkpoints and needs no network to load."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from langdit.config.content_hashes import is_local
from langdit.config.corpus.chain import Chain
from langdit.config.settings import BYTE_VOCABULARY
from langdit.data.hub import TOKENIZER_FILES, fetch_folder
from langdit.errors import InputError, first_line, suggest
from langdit.text import listed
from langdit.workspace.stores.documents import decode_json, encode_json

_ROLES_FILE = "tokenizer_roles.json"
_MODEL_FILE = "tokenizer.json"
_MOST_NAMED = 8


class Tokenizer(ABC):
    """Turns text into token ids and back."""

    size: int
    bos: int
    eos: int
    pad: int | None = None
    """The id of padding, if it has a token of its own."""
    unknown: int | None = None
    """The id that stands for text outside the vocabulary, if there is one."""
    special: frozenset[int]
    """The ids that stand for no text."""
    joins_pieces = True
    """Whether decoding puts the pieces of a word together again."""

    @abstractmethod
    def encode(self, documents: Sequence[str]) -> list[NDArray[Any]]:
        """Gives each document's ids, without special tokens."""

    @abstractmethod
    def _decode(self, ids: list[int], keep_special: bool) -> str: ...

    @abstractmethod
    def text_bytes(self, ids: Sequence[int]) -> int:
        """Counts the UTF-8 bytes of the text in a row, which may be cut inside a word or a character."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The files from which `restore_tokenizer` makes this tokenizer again, by name."""

    def id_of(self, token: str) -> int | None:
        """The id of a special token, or of a text that is one token."""
        spelled = {self._decode([each], True): each for each in self.special}
        (ids,) = self.encode([token])
        return spelled.get(token, int(ids[0]) if len(ids) == 1 and ids[0] != self.unknown else None)

    def normalised(self, text: str) -> str:
        """A text after the changes that the tokenizer makes on purpose, such as lower-casing."""
        return text

    def without_padding(self, ids: Sequence[int]) -> list[int]:
        """Drops padding, and ids past the vocabulary, which a model with spare embedding rows may give."""
        return [token for token in ids if token < self.size and token != self.pad]

    def decode(self, ids: Sequence[int], keep_special: bool) -> str:
        """Gives the text of the ids. Special tokens stay if `keep_special`, or if the text would be empty without."""
        known = [token for token in ids if token < self.size]
        return self._decode(known, keep_special) or self._decode(known, True)


class ByteTokenizer(Tokenizer):
    """A tokenizer of UTF-8 bytes, with one more id for the end of a document."""

    size = BYTE_VOCABULARY
    bos = eos = BYTE_VOCABULARY - 1
    special = frozenset([eos])

    def encode(self, documents: Sequence[str]) -> list[NDArray[Any]]:
        return [np.frombuffer(document.encode(), np.uint8) for document in documents]

    def _decode(self, ids: list[int], keep_special: bool) -> str:
        end = b"<|endoftext|>" if keep_special else b""  # GPT-2's spelling, so that a scorer reads its own EOS.
        return b"".join(end if token == self.eos else bytes([token]) for token in ids).decode(errors="replace")

    def text_bytes(self, ids: Sequence[int]) -> int:
        return sum(token != self.eos for token in ids)

    def files(self) -> dict[str, bytes]:
        return {_ROLES_FILE: encode_json({"kind": "bytes"})}


class ChainTokenizer(Tokenizer):
    """The states of a chain, as words with spaces between them. It carries the chain to wherever tokens go."""

    special = frozenset()

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.size = len(chain.states)
        self.bos = self.eos = self.size - 1  # Its rows have neither.
        self._ids = {state: index for index, state in enumerate(chain.states)}
        longest_first = "|".join(map(re.escape, sorted(chain.states, key=len, reverse=True)))
        # A state may not end inside a word. Whatever else there is runs to the next space.
        self._word = re.compile(rf"(?:{longest_first})(?:(?<!\w)|(?!\w))|\S+")

    def _id(self, word: str) -> int:
        if word not in self._ids:
            raise InputError(f"{word!r} is no state of this model's chain. {suggest(word, self._ids)}")
        return self._ids[word]

    def encode(self, documents: Sequence[str]) -> list[NDArray[Any]]:
        return [np.array([self._id(word) for word in self._word.findall(text)], np.int64) for text in documents]

    def _decode(self, ids: list[int], keep_special: bool) -> str:
        return " ".join(self.chain.states[token] for token in ids)

    def text_bytes(self, ids: Sequence[int]) -> int:
        return sum(len(f" {self.chain.states[token]}".encode()) for token in ids)

    def files(self) -> dict[str, bytes]:
        roles = {"kind": "chain", "states": self.chain.states, "transitions": self.chain.transitions.tolist()}
        return {_ROLES_FILE: encode_json(roles)}


def _special_ids(model: Any) -> frozenset[int]:
    return frozenset(index for index, token in model.get_added_tokens_decoder().items() if token.special)


def _unknown_id(model: Any) -> int | None:
    token = getattr(model.model, "unk_token", None)
    if token is not None:
        return cast(int | None, model.token_to_id(token))
    return cast(int | None, json.loads(model.to_str())["model"].get("unk_id"))  # A Unigram model gives it only there.


class TrainedTokenizer(Tokenizer):
    """A Hugging Face tokenizer, from the contents of its tokenizer.json."""

    def __init__(self, model_json: bytes, bos: int, eos: int, pad: int | None) -> None:
        import tokenizers

        self.bos = bos
        self.eos = eos
        self.pad = pad
        self._json = model_json
        self._model = tokenizers.Tokenizer.from_buffer(model_json)
        self._model.no_truncation()
        self._model.no_padding()
        if isinstance(self._model.model, tokenizers.models.BPE):
            self._model.model.dropout = None
        self._model.encode_special_tokens = True  # A document that spells out EOS has not ended.
        self.size = max(self._model.get_vocab().values()) + 1  # Its ids may have gaps.
        self.joins_pieces = self._model.decoder is not None or isinstance(
            self._model.model, tokenizers.models.WordLevel
        )
        self.special = _special_ids(self._model)
        unknown = _unknown_id(self._model)
        self.unknown = None if unknown in (bos, eos) else unknown  # GPT-2 has one token for all three.

    def normalised(self, text: str) -> str:
        return str(self._model.normalizer.normalize_str(text)) if self._model.normalizer else text

    def encode(self, documents: Sequence[str]) -> list[NDArray[Any]]:
        encodings = self._model.encode_batch_fast(list(documents), add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def _decode(self, ids: list[int], keep_special: bool) -> str:
        return str(self._model.decode(ids, skip_special_tokens=not keep_special))

    def text_bytes(self, ids: Sequence[int]) -> int:
        from tokenizers.decoders import ByteLevel

        if isinstance(self._model.decoder, ByteLevel):  # A character of a piece is one byte.
            return sum(len(self._model.id_to_token(token) or "") for token in ids if token not in self.special)
        # After another token, since a decoder drops the space before the first.
        lead = self._model.encode("a", add_special_tokens=False).ids
        return len(self._decode([*lead, *ids], False).encode()) - len(self._decode(lead, False).encode())

    def files(self) -> dict[str, bytes]:
        roles = {"kind": "trained", "bos": self.bos, "eos": self.eos, "pad": self.pad}
        return {_ROLES_FILE: encode_json(roles), _MODEL_FILE: self._json}


def chain_of(tokenizer: Tokenizer) -> Chain:
    """The chain of a corpus that is known to be `markov`."""
    assert isinstance(tokenizer, ChainTokenizer)
    return tokenizer.chain


def restore_tokenizer(files: Mapping[str, bytes]) -> Tokenizer:
    """Makes a tokenizer from what `Tokenizer.files` gave."""
    roles = decode_json(files[_ROLES_FILE], _ROLES_FILE)
    if roles["kind"] == "bytes":
        return ByteTokenizer()
    if roles["kind"] == "chain":
        return ChainTokenizer(Chain(tuple(roles["states"]), np.array(roles["transitions"])))
    return TrainedTokenizer(files[_MODEL_FILE], roles["bos"], roles["eos"], roles["pad"])


def _only_special_token(model: Any, location: str) -> int:
    """The token that ends a document, where no configuration names one."""
    candidates = sorted(_special_ids(model) - {_unknown_id(model)})
    if len(candidates) == 1:
        return candidates[0]
    names = listed([model.id_to_token(each) for each in candidates], _MOST_NAMED) if candidates else ""
    problem = f"does not say which of {names} ends a document" if names else "has no token to end a document with"
    raise InputError(
        f"data.tokenizer: '{location}' {problem}. Give a folder with its tokenizer.json and a file "
        'tokenizer_config.json that names one, as in {"eos_token": "</s>"}.'
    )


def fetch_tokenizer(location: str) -> Tokenizer:
    """Loads the tokenizer that `bytes`, a folder, a lone file or a hub id names. Only this may use the network."""
    if location == "bytes":
        return ByteTokenizer()
    is_lone_file = is_local(location) and Path(location).is_file()
    folder = None if is_lone_file else fetch_folder(location, "data.tokenizer", TOKENIZER_FILES)
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        loaded: Any
        if folder is None:
            loaded = PreTrainedTokenizerFast(tokenizer_file=location)
        else:
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        model_json = loaded.backend_tokenizer.to_str().encode()
    except Exception as error:  # transformers raises many kinds for a folder that it cannot read.
        raise InputError(f"data.tokenizer: cannot load '{location}': {first_line(error)}") from None
    eos = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
    if eos is None:
        eos = _only_special_token(loaded.backend_tokenizer, location)
    bos = eos if loaded.bos_token_id is None else loaded.bos_token_id
    pad = None if loaded.pad_token_id in (bos, eos) else loaded.pad_token_id
    return TrainedTokenizer(model_json, bos, eos, pad)

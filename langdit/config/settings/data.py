"""The `data` settings: one corpus, a mixture of several, and the held-out corpus."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from langdit.values import Count, Encoding, Maybe, SettingError, Settings, Word, parse_share

MARKOV = "markov"
"""The `data.source` whose rows come from a known chain."""
MIX = "mix"
"""What `data.source` says while `data.mix` takes its place."""
_CHAIN_SETTINGS = ("source", "transitions", "encoding", "length")
_EVERY_DOCUMENT = 2**62
"""As `held_out_last`, it holds out a whole corpus."""
_MIX_EXAMPLE = "[{source: a.txt, weight: 3}, {source: b/}]"


def _unescaped(separator: str) -> str:
    """Reads the escapes of a line break and a tab, as they are typed in a shell. A LaTeX command stays as it is."""
    return re.sub(r"\\t(?![a-z])", "\t", re.sub(r"(\\r)?\\n(?![a-z])", "\n", separator))


class ReadingSettings(Settings):
    """Which documents are read from where, and which of them are held out."""

    source: str = "sotu"
    """The corpus: `sotu` (State of the Union addresses), `markov` (rows of a known chain), a hub data set, or a local
    file, folder or glob."""
    config: str | None = None
    """The configuration of a hub data set, or of a folder that was downloaded from the hub."""
    split: str = "train"
    """The split of a hub data set, or of a folder or archive that holds several."""
    revision: str | None = None
    """The branch, tag or commit of a hub data set."""
    format: Word[Maybe[Literal["text", "jsonl", "csv", "parquet", "arrow", "uint16", "uint32"]]] = None
    """The format of local files: `text`, `jsonl`, `csv`, `parquet`, `arrow`, or `uint16` or `uint32` for token ids
    without a header. By default each file's suffix or header decides."""
    encoding: Maybe[Encoding] = None
    """The encoding of local text, such as `cp1252` or `utf-16-le`. By default UTF-8, or what a byte-order mark says."""
    text_column: str = "text"
    """The column or field that holds the text."""
    document: Word[Literal["line", "paragraph", "file"]] = "line"
    """What counts as one document in a plain text file: `line`, `paragraph` or `file`."""
    separator: Maybe[Annotated[str, Field(min_length=1), AfterValidator(_unescaped)]] = None
    """Text or a token that stands between documents, such as `<|endoftext|>` or `\\n\\n`.
    It takes the place of `data.document`."""
    max_documents: Maybe[Count] = None
    """Read only the first so many documents."""
    held_out_every: Annotated[Count, Field(ge=2)] = 20
    """Hold out every n-th document from training, for evaluation."""
    held_out_last: Maybe[Count] = None
    """Hold out the last n documents, in place of `data.held_out_every`."""


class CorpusEntry(ReadingSettings):
    """A corpus that is named inside `data`. It is stored as it was written, since `data` gives it the rest."""

    @model_serializer(mode="wrap")
    def _as_written(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in serialise(self).items() if name in self.model_fields_set}

    @model_validator(mode="after")
    def _is_text(self) -> Self:
        if self.source == MARKOV:
            message = f"{MARKOV} has a vocabulary of its own, so it cannot be in data.mix or be data.held_out."
            raise SettingError(message, "data.mix", "data.held_out")
        return self


def _plain_number(weight: Any) -> Any:
    """A percentage would not be the share that it says, beside a weight of 1 or others that do not add up."""
    if isinstance(weight, bool) or parse_share(weight) is not None:
        raise ValueError("expected a number, such as 3 or 0.75. A source's share is its weight over the sum of all")
    return weight


class MixEntry(CorpusEntry):
    """An entry of `data.mix`."""

    source: Annotated[str, Field(min_length=1)]
    weight: Annotated[float, Field(ge=0), BeforeValidator(_plain_number)] = 1.0


def _entries(mix: Any) -> Any:
    is_list = isinstance(mix, list | tuple) and mix and all(isinstance(each, dict | MixEntry) for each in mix)
    if not is_list:
        raise SettingError(f"data.mix takes a whole list of entries, such as {_MIX_EXAMPLE}.", "data.mix")
    return mix


class DataSettings(ReadingSettings):
    """The `data` settings: which corpus is read, and how it becomes rows of tokens."""

    mix: Maybe[Annotated[tuple[MixEntry, ...], BeforeValidator(_entries)]] = None
    """Several corpora in place of `data.source`, as in `[{source: a.txt, weight: 3}, {source: b/}]`. Each row comes
    from one, drawn by weight. An entry may set anything above for itself."""
    held_out: Maybe[CorpusEntry] = None
    """The corpus to evaluate on, whatever is trained on, as in `{source: wiki/, split: validation}`. It takes the keys
    of an entry of `data.mix`, but no weight. Changing it retrains nothing."""
    transitions: Annotated[str, Field(min_length=1)] | None = None
    """For `markov`, a square CSV table of counts or probabilities, with the states' names as its header.
    By default the chain is fitted to the 64 commonest words of `sotu`."""
    tokenizer: str = "bytes"
    """The tokenizer: `bytes`, a hub id, a folder or a lone `tokenizer.json`."""
    length: Annotated[Count, Field(ge=4)] = 1024
    """The number of tokens in a row, which is the sequence length."""
    framing: bool = True
    """Start each row with BOS and end it with EOS. The rows of `markov` have neither."""

    @property
    def is_markov(self) -> bool:
        """Whether the rows come from a known chain."""
        return self.source == MARKOV

    def of_entry(self, entry: CorpusEntry) -> "DataSettings":
        """The settings of a run that has the entry as its only corpus."""
        own = entry.model_dump(exclude={"weight"})
        # An inherited setting must not outrank the one that the entry gives in its place.
        outranking = {"held_out_every": "held_out_last", "document": "separator"}
        cleared = {outranking[name]: None for name in own if name in outranking}
        return self.model_copy(update={"mix": None, "held_out": None} | cleared | own)

    def of_held_out(self) -> "DataSettings | None":
        """The settings of token files whose held-out part is `data.held_out`, if there is one."""
        if self.held_out is None:
            return None
        if self.held_out.model_fields_set & {"held_out_every", "held_out_last"}:
            return self.of_entry(self.held_out)
        whole = {"split": ReadingSettings().split, "max_documents": None, "held_out_last": _EVERY_DOCUMENT}
        return self.model_copy(update=whole).of_entry(self.held_out)

    @model_validator(mode="before")
    @classmethod
    def _mix_replaces_the_source(cls, given: Any) -> Any:
        return given | {"source": MIX} if isinstance(given, dict) and given.get("mix") else given

    @model_validator(mode="after")
    def _mix_is_whole(self) -> Self:
        if self.mix and not any(entry.weight for entry in self.mix):
            raise SettingError("data.mix: every weight is 0. Give a source a weight above 0.", "data.mix")
        if self.mix and self.held_out and "source" not in self.held_out.model_fields_set:
            raise SettingError("data.held_out needs a source, since data.mix has several.", "data.held_out", "data.mix")
        return self

    @model_validator(mode="after")
    def _fits_the_source(self) -> Self:
        if not self.is_markov:
            if self.transitions:
                message = f"data.transitions is the table of a chain. Set data.source to {MARKOV}, or remove it."
                raise SettingError(message, "data.transitions", "data.source")
            return self
        unset = DataSettings(framing=False)
        for name in type(self).model_fields:
            if name not in _CHAIN_SETTINGS and getattr(self, name) != getattr(unset, name):
                message = f"data.{name} does not apply to data.source: {MARKOV}, which draws bare states. Remove it."
                raise SettingError(message, f"data.{name}")
        return self


TEXT_SETTINGS = tuple(f"data.{name}" for name in DataSettings.model_fields if name not in _CHAIN_SETTINGS)
"""The settings that say how text becomes tokens, and mean nothing for a chain."""

"""General checks that a corpus and its tokenizer were read right. They hold for every format."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np

from langdit.config.corpus.token_file import TOKEN_TYPES
from langdit.config.settings import DataSettings
from langdit.data.cutting import Document
from langdit.data.tokenizer import Tokenizer
from langdit.errors import InputError

_SAMPLE_DOCUMENTS = 200
_SAMPLE_LENGTH = 1000
_MOST_CHANGED = 0.05
MOST_OF_ONE_ID = 1 / 3


def _words(text: str, tokenizer: Tokenizer) -> Counter[str]:
    """A text's words and signs, whatever its case, accents and spacing."""
    decomposed = unicodedata.normalize("NFKD", tokenizer.normalised(text)).casefold()
    return Counter(re.findall(r"[^\W_]+|\S", "".join(each for each in decomposed if not unicodedata.combining(each))))


def _known_words(text: str, tokenizer: Tokenizer) -> str:
    """The text without the words that have unknown tokens, which are counted over the whole corpus."""
    words = text.split(" ")
    rows = tokenizer.encode(words)
    return " ".join(word for word, ids in zip(words, rows, strict=True) if tokenizer.unknown not in ids)


def check_tokenizer(tokenizer: Tokenizer, documents: Iterable[Document], name: str) -> None:
    """Refuses a tokenizer that gives other ids on a second try, or whose ids do not decode to the text.

    It is tried on the starts of the first documents.
    """
    starts = [document[:_SAMPLE_LENGTH] for document in islice(documents, _SAMPLE_DOCUMENTS)]
    texts = [each if isinstance(each, str) else tokenizer.decode(each.tolist(), keep_special=False) for each in starts]
    if tokenizer.unknown is not None:
        texts = [_known_words(text, tokenizer) for text in texts]
    rows = tokenizer.encode(texts)
    if not all(map(np.array_equal, rows, tokenizer.encode(texts))):
        raise InputError(f"data.tokenizer: '{name}' gives other ids each time. Turn off its sampling, and save it.")
    changed = words = 0
    worst = (0, "", "")
    for text, ids in zip(texts, rows, strict=True):
        decoded = tokenizer.decode(ids.tolist(), keep_special=True)
        before = _words(text, tokenizer)
        after = _words(decoded, tokenizer)
        difference = max((before - after).total(), (after - before).total())
        changed += difference
        words += max(before.total(), after.total())
        worst = max(worst, (difference, text, decoded))
    problem = f"data.tokenizer: text does not survive a round trip through '{name}', so its samples cannot be scored"
    if changed > _MOST_CHANGED * words:
        _, text, decoded = worst
        raise InputError(
            f"{problem}: {text[:60]!r} comes back as {decoded[:60]!r}. Give it a decoder that undoes its "
            "pre-tokenizer, and a vocabulary that covers the text."
        )
    if not tokenizer.joins_pieces:  # Token files have no text of their own that could show this.
        raise InputError(f"{problem}: it has no decoder to join the pieces of a word. Give it one.")


def check_summary(summary: Mapping[str, Any], data: DataSettings) -> None:
    """Refuses token files in which over a third of the tokens are unknown, or are one id that stands for no text.

    Real text may have such an id: a space in source code, or the first byte of every Hebrew letter.
    """
    if summary["unknown_share"] > MOST_OF_ONE_ID:
        raise InputError(
            f"data.tokenizer: {summary['unknown_share']:.0%} of the corpus's tokens are unknown to '{data.tokenizer}', "
            "which would flatter every figure. Choose a tokenizer for the corpus's language."
        )
    token = summary["commonest_token"]
    is_from_ids = summary.get("from_token_files") or data.format in TOKEN_TYPES
    is_filler = not token["is_text"] or (is_from_ids and token["id"] == 0)
    if is_filler and token["share"] > MOST_OF_ONE_ID:
        if is_from_ids and token["id"] == 0 and data.format == "uint16":
            fix = "Ids of 32 bits look like that as uint16: set data.format to uint32."
        elif is_from_ids:
            fix = "If that is padding, save the ids without it. Save ids of 64 bits with numpy.save."
        else:
            usual = (
                "Check data.encoding, that data.text_column names the text, and that documents are not single words."
            )
            fix = " ".join([usual, *summary.get("warnings", ())])
        raise InputError(
            f"data.source: {token['share']:.0%} of the tokens of '{data.source}' are the id {token['id']} "
            f"({token['text']!r}). {fix}"
        )

"""Refuses corpora that overlap so that held-out text would be trained on. It needs no token files."""

from collections.abc import Mapping
from itertools import combinations, product
from typing import Any

from langdit.config.content_hashes import ContentHasher
from langdit.config.settings import DataSettings
from langdit.config.sources import Source, held_out_sources, training_sources
from langdit.errors import InputError

_MANY_COPIED = 0.1
"""In a corpus of one document a file, a few files may be equal by chance. Those are counted with the documents."""


def _shared_text(held_out: Source, trained: Source, hasher: ContentHasher) -> str | None:
    """The name of a file or data set that both read, under its own name or as a copy."""
    ours = hasher.pieces(held_out.data)
    theirs = hasher.pieces(trained.data)
    contents = {piece.content for piece in theirs}
    names = {piece.name for piece in theirs}
    shared = [piece for piece in ours if piece.content in contents]
    is_much = sum(piece.size for piece in shared) >= _MANY_COPIED * sum(piece.size for piece in ours)
    return next((piece.name for piece in shared if is_much or piece.name in names), None)


def _hold_out_alike(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """Whether two text identities cut one corpus by one rule, so that neither trains on what the other holds out."""
    differing = {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)}
    return not differing or (differing == {"data.max_documents"} and "data.held_out_last" not in ours)


def refuse_repeated_sources(data: DataSettings, content_hashes: Mapping[str, str]) -> None:
    """Refuses a mixture that lists one corpus twice."""
    for one, other in combinations(training_sources(data), 2):
        if one.key(content_hashes) == other.key(content_hashes):
            with other.blamed():
                raise InputError(
                    f"'{other.data.source}' gives the same documents as the earlier '{one.data.source}'. List it "
                    "once, with the sum of their weights."
                )


def refuse_leaks(
    data: DataSettings,
    content_hashes: Mapping[str, str],
    training: DataSettings,
    training_hashes: Mapping[str, str],
    hasher: ContentHasher,
) -> None:
    """Refuses a run whose held-out text is in a file or data set that it trains on.

    `training` is the run's own `data`, or that of a run which it continues.
    """
    for held_out, trained in product(held_out_sources(data), training_sources(training)):
        if _hold_out_alike(held_out.text_identity(content_hashes), trained.text_identity(training_hashes)):
            continue
        shared = _shared_text(held_out, trained, hasher)
        if shared is None:
            continue
        if data.held_out is None:
            fix = "Let the entries read different files, or evaluate on another corpus with data.held_out."
        elif held_out.data.source == trained.data.source:
            rule = "held_out_last" if trained.data.held_out_last else "held_out_every"
            fix = (
                "Name a split that is not trained on. Or, for just the documents that training leaves out, give "
                f"data.held_out the same reading settings and {rule}: {getattr(trained.data, rule)}."
            )
        else:
            fix = "Move it out of the training data, or train on a glob that leaves it out."
        with held_out.blamed():
            raise InputError(f"held-out text would be trained on, as '{trained.data.source}' holds {shared}. {fix}")

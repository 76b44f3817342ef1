"""From layers of written settings to a validated spec, and the content hashes of what it reads."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from langdit.config.content_hashes import ContentHasher
from langdit.config.dotted import is_within, nest
from langdit.config.faults import explain_fault
from langdit.config.layers import Layer, last_written, merge, values_of
from langdit.config.overlaps import refuse_leaks, refuse_repeated_sources
from langdit.config.settings import MARKOV, RunSpec
from langdit.config.sources import all_sources, held_out_pin, training_sources
from langdit.errors import InputError
from langdit.values import SettingError


@contextmanager
def _blaming(key: str, merged: Layer) -> Iterator[None]:
    """Puts the file and line of a setting before an input error."""
    try:
        yield
    except InputError as error:
        if not any(is_within(written, [key]) for written in merged):
            raise
        raise InputError(f"{last_written([key], merged)}: {error}") from None


def _validated(values: Mapping[str, Any], merged: Layer, context: str) -> RunSpec:
    try:
        spec = RunSpec.model_validate(nest(values))
        spec.check_formulation()
    except ValidationError as error:
        faults = [fault for fault in error.errors() if fault["type"] != "default_factory_not_called"]
        # A misspelt key or a bad train.steps is the likely cause of any other fault.
        first = min(faults, key=lambda fault: (fault["type"] != "extra_forbidden", fault["loc"] != ("train", "steps")))
        raise InputError(explain_fault(first, merged, context)) from None
    except ValueError as error:
        keys = error.keys if isinstance(error, SettingError) else ("formulation.name",)
        raise InputError(f"{last_written(keys, merged)}: {context}{error}") from None
    return spec


def _content_hashes(spec: RunSpec, hasher: ContentHasher, merged: Layer) -> dict[str, str]:
    """What identifies each corpus, the tokenizer and the scorer. Corpora that must not meet are refused."""
    data = spec.data
    hashes = {}
    for source in all_sources(data):
        with _blaming(source.group, merged), source.blamed():
            hashes[source.setting] = hasher.content_hash("data.source", source.data.source, source.data)
    hashes["data.source"] = ",".join(sorted(hashes[source.setting] for source in training_sources(data)))
    for key, location in {"data.tokenizer": data.tokenizer, "eval.scorer": spec.eval.scorer}.items():
        with _blaming(key, merged):
            hashes[key] = hasher.content_hash(key, location, data)
    if pin := held_out_pin(data, hashes):
        hashes["held_out_text"] = pin
    with _blaming("data.mix", merged):
        refuse_repeated_sources(data, hashes)
    with _blaming("data.held_out" if data.held_out else "data.mix", merged):
        refuse_leaks(data, hashes, data, hashes, hasher)
    return hashes


def resolve(layers: Iterable[Layer], hasher: ContentHasher, context: str = "") -> tuple[RunSpec, dict[str, str]]:
    """Merges layers into a validated spec, and gives it with the content hashes of its corpus, tokenizer and scorer.

    `context`, such as "in R2, ", goes into the messages of errors.
    """
    merged = merge(layers)
    values = values_of(merged)
    values = {key: hasher.locate_value(key, value, merged[key].folder) for key, value in values.items()}
    if values.get("data.source") == MARKOV and not values.get("data.mix"):
        values.setdefault("data.framing", False)
    # Validated before anything is hashed or fetched, so that a misspelling is reported at once.
    spec = _validated(values, merged, context)
    if spec.data.is_markov:
        with _blaming("data.transitions", merged):
            states = hasher.chain(spec.data)[1]
        if spec.model.vocab_rows != states and "model.vocab_rows" in values:
            problem = f"model.vocab_rows is {spec.model.vocab_rows:,}, and the chain has {states:,} states. Remove it."
            raise InputError(f"{merged['model.vocab_rows'].where}: {context}{problem}")
        values["model.vocab_rows"] = states
        spec = _validated(values, merged, context)
    content_hashes = _content_hashes(spec, hasher, merged)
    if "model.vocab_rows" not in values:
        with _blaming("data.tokenizer", merged):
            values["model.vocab_rows"] = hasher.tokenizer_size(spec.data.tokenizer)
        spec = _validated(values, merged, context)
    return spec, content_hashes

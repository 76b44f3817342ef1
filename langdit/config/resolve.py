"""From layers of written settings to a validated spec, with errors that point at the line."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from langdit.config.content_hashes import LOCATED_SETTINGS, ContentHasher
from langdit.config.dotted import field_names, flatten, nest, show
from langdit.config.settings import ContinueFrom, RunSpec
from langdit.config.yaml_file import parse_yaml, where_of
from langdit.errors import InputError, suggest
from langdit.registry import table as registry
from langdit.registry.kinds import KINDS
from langdit.values import SettingError, as_list, fold_case, parse_share, parse_whole

STEP_SETTINGS = (
    "train.stop_at",
    "train.warmup",
    "train.warmup_from",
    "train.decay_from",
    "train.continue_from.step",
    "shortcut.warmup",
    "eval.steps",
    "eval.every",
    "resources.checkpoint_every",
    "resources.log_every",
    "resources.keep",
    "report.step",
)
RELATIVE_SETTINGS = ("train.steps", "eval.nfe", "model.width", "model.depth", "model.heads", "model.cond_width")
"""A share here is of the value that it replaces, so `train.steps: 400%` works at every scale."""
_DEFAULTS = flatten(RunSpec())
_DERIVED = ("model.ff_width", "model.vocab_rows")


@dataclass(frozen=True)
class Setting:
    value: Any
    where: str
    folder: Path
    """What a relative path starts from."""


Layer = dict[str, Setting]


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, str) else value


def _may_be_a_group(key: str) -> bool:
    """An empty group sets nothing, but a misspelt one shows that the user believes something else."""
    own_names = tuple(f"{kind.options_at}." for kind in KINDS.values())
    return key in (*RunSpec.model_fields, "train.continue_from") or f"{key}.".startswith(own_names)


def leaves(written: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """(dotted key, value, where) of settings that are dotted, nested or both."""
    for key, value in written.items():
        if isinstance(value, dict) and (value or _may_be_a_group(f"{prefix}{key}")):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value, where_of(key, "--set")


def make_layer(written: Mapping[str, Any] | None, folder: Path) -> Layer:
    layer: Layer = {}
    for key, value, where in leaves(written or {}):
        if key in layer:
            raise InputError(f"{where}: duplicate setting '{key}', first at {layer[key].where}. Remove one.")
        layer[key] = Setting(_plain(value), where, folder)
    return layer


def parse_overrides(assignments: Iterable[str], folder: Path | None = None) -> Layer:
    """The layer that `--set key=value` gives. The last of two for one key wins."""
    layer: Layer = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise InputError(f"--set {assignment}: write it as key=value, such as --set train.lr=1e-3.")
        # Only lists, mappings and quotes go through YAML, so that a glob or a '#' in a path stays text.
        structured = text in ("", "null", "~") or text[0] in "[{'\""
        layer |= make_layer({key: parse_yaml(text, lambda _: "--set") if structured else text}, folder or Path.cwd())
    return layer


def _scaled(value: Any, whole: Any) -> Any:
    """`value` with each percentage in it taken of `whole`. A positive share is at least 1."""
    items = as_list(value)
    if not any(parse_share(item) is not None for item in items):
        return value
    try:
        base = Decimal(parse_whole(as_list(whole)[0]))
    except (ValueError, TypeError, IndexError):
        return value  # The whole has its own error.
    resolved = [
        item if share is None else max(int((share * base).to_integral_value(ROUND_HALF_UP)), int(share > 0))
        for item, share in zip(items, map(parse_share, items), strict=True)
    ]
    return resolved if isinstance(value, list) or len(resolved) > 1 else resolved[0]


def _refuse_grouped_digits(key: str, setting: Setting, last_step: Any) -> None:
    """`1,500` is one number to some and a list of two to others. It stands as a list where the number cannot be."""
    written = setting.value if isinstance(setting.value, str) else ""
    for before, after in re.findall(r"(?<![^,\s])(?=(\d{1,3}),(\d{3})(?![^,\s]))", written):
        with suppress(ValueError, TypeError):  # The last step has its own error.
            if after[0] == "0" or (len(before) < 3 and int(before + after) <= parse_whole(last_step)):
                raise InputError(
                    f"{setting.where}: {key}: '{before},{after}' could be one number or two. "
                    f"Write {before}{after} for one, or [{before}, {int(after)}] for two."
                )


def _merge(layers: Iterable[Layer]) -> Layer:
    """Later layers win, and the result is ordered from the earliest word to the latest."""
    merged: Layer = {}
    for layer in layers:
        for key, setting in layer.items():
            earlier = merged.pop(key, None)
            if key in RELATIVE_SETTINGS:
                value = _scaled(setting.value, earlier.value if earlier else _DEFAULTS[key])
                setting = Setting(value, setting.where, setting.folder)
            merged[key] = setting
    return merged


def resolve(layers: Iterable[Layer], contents: ContentHasher, context: str = "") -> tuple[RunSpec, dict[str, str]]:
    """The spec, and the pins that identify its corpus, tokenizer and scorer."""
    merged = _merge(layers)
    values = {key: setting.value for key, setting in merged.items()}
    last_step = values.get("train.steps", _DEFAULTS["train.steps"])
    for key, largest in {"eval.steps": last_step, "resources.keep": last_step, "eval.nfe": 0}.items():
        if key in merged:
            _refuse_grouped_digits(key, merged[key], largest)
    for key in STEP_SETTINGS:
        if key in values:
            values[key] = _scaled(values[key], last_step)
    for key in _DERIVED:
        if values.get(key) is None:
            values.pop(key, None)
    key = ""
    try:
        for key in LOCATED_SETTINGS:
            if isinstance(values.get(key), str) and values[key]:
                values[key] = contents.locate(key, values[key], merged[key].folder)
        # Validated before anything is hashed or fetched, so that a misspelling is reported at once.
        spec = RunSpec.model_validate(nest(values))
        content_hashes = {}
        for key in LOCATED_SETTINGS:
            content_hashes[key] = contents.pin(key, values.get(key, _DEFAULTS[key]), spec.data)
        if "model.vocab_rows" not in values:
            key = "data.tokenizer"
            values["model.vocab_rows"] = contents.tokenizer_size(spec.data.tokenizer)
            spec = RunSpec.model_validate(nest(values))
    except ValidationError as error:
        faults = [fault for fault in error.errors() if fault["type"] != "default_factory_not_called"]
        faults.sort(key=lambda fault: (fault["type"] != "extra_forbidden", fault["loc"] != ("train", "steps")))
        raise InputError(_explain(faults[0], merged, context)) from None
    except InputError as error:
        raise InputError(f"{merged[key].where}: {error}" if key in merged else str(error)) from None
    return spec, content_hashes


def _known_settings(merged: Layer) -> list[str]:
    known = [key for key in _DEFAULTS if not key.startswith("formulation.")]
    known += field_names(ContinueFrom, "train.continue_from")
    for kind in KINDS.values():
        written = merged[kind.chosen_by].value if kind.chosen_by in merged else _DEFAULTS[kind.chosen_by]
        names = [name for name in map(fold_case, as_list(written)) if name in registry.names(kind.name)]
        for name in names:
            prefix = kind.options_at if kind.shapes_the_run else f"{kind.options_at}.{name}"
            known += field_names(registry.find(kind.name, name).options, prefix)
    return known


def _nearest_setting(key: str, known: list[str]) -> str:
    same_ending = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    if len(same_ending) == 1:
        return f"Did you mean '{same_ending[0]}'?"
    if "." not in key and (groups := get_close_matches(key, RunSpec.model_fields, n=1)):
        return f"Did you mean '{groups[0]}'?"
    group = [name for name in known if name.partition(".")[0] == key.partition(".")[0]]
    return suggest(key, group or known)


def describe_fault(fault: ErrorDetails) -> str:
    """What is wrong with a value, as a sentence."""
    details = fault.get("ctx", {})
    if fault["type"] == "literal_error":
        choices = details["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"not a known value. {suggest(str(fault['input']), choices)}"
    if fault["type"] in ("model_type", "dict_type"):
        return "expected 'key: value' entries here."
    message = str(details["error"]) if "error" in details else fault["msg"].replace("Input should", "it should")
    return message if message.endswith((".", "?")) else f"{message}."


def _explain(fault: ErrorDetails, merged: Layer, context: str) -> str:
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, SettingError):
        where = next((merged[key].where for key in reversed(merged) if key in cause.keys), "the scale")
        return f"{where}: {context}{cause}"
    path = ".".join(part for part in fault["loc"] if isinstance(part, str))
    key = next((key for key in reversed(merged) if key == path or key.startswith(f"{path}.")), None)
    if key is None:
        sibling = next((merged[key].where for key in merged if key.startswith(path.rpartition(".")[0])), "the scale")
        return f"{sibling}: {context}{path}: {describe_fault(fault)}"
    if fault["type"] == "extra_forbidden" or key != path:
        return f"{merged[key].where}: unknown setting '{key}'. {_nearest_setting(key, _known_settings(merged))}"
    if fault["type"] == "model_type":
        inner = [name for name in _known_settings(merged) if name.startswith(f"{key}.")]
        return f"{merged[key].where}: '{key}' is a group of settings. Set one of: {', '.join(inner)}."
    return f"{merged[key].where}: {key}: '{show(merged[key].value)}': {describe_fault(fault)}"

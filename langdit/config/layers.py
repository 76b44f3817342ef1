"""Layers of written settings, which know their file and line, and the values that they merge to."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from typing import Any

from langdit.config.dotted import flatten, is_within
from langdit.config.settings import MARKOV, TEXT_SETTINGS, RunSpec
from langdit.config.yaml_file import parse_yaml, where_of
from langdit.credentials import has_credentials
from langdit.errors import InputError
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
"""A share here is of `train.steps`."""
RELATIVE_SETTINGS = ("train.steps", "eval.nfe", "model.width", "model.depth", "model.heads", "model.cond_width")
"""A share here is of the value that it replaces, so `train.steps: 400%` works at every scale."""
DERIVED_SETTINGS = ("model.ff_width", "model.vocab_rows")
"""Their defaults follow from other settings, and `null` brings those back."""
SWITCHED_SETTINGS = (
    "data.separator",
    "data.max_documents",
    "data.held_out_last",
    "data.mix",
    "data.held_out",
    "train.stop_at",
    "train.clip",
    "train.continue_from",
    "train.init_from.path",
    "train.freeze",
    "eval.every",
)
"""Without a value these are off, and nothing chooses one for them."""
AUTOMATIC_SETTINGS = (
    *DERIVED_SETTINGS,
    "train.schedule_lr",
    "train.decay_from",
    "eval.steps",
    "eval.early_samples",
    "resources.parallel",
    "resources.micro_batch",
    "resources.log_every",
    "resources.stall_after",
    "resources.stop_grace",
)
"""Without a value these follow from the others, and they are never off."""
_SHORT_FOR = {"train.init_from": "train.init_from.path"}
"""Groups that may be given a bare value, and the setting which that is."""
_OFF = ("none", "null", "off", "false")
DEFAULTS = flatten(RunSpec())


@dataclass(frozen=True)
class Setting:
    """A setting's value as it was written, with its file and line."""

    value: Any
    where: str
    folder: Path
    """What a relative path starts from."""


Layer = dict[str, Setting]
"""The settings of one source, such as a scale or a rung, by dotted name."""


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return str(value) if isinstance(value, str) else value


def _may_be_a_group(key: str) -> bool:
    """An empty group sets nothing, but a misspelt one shows that the user believes something else."""
    own_names = tuple(f"{kind.options_at}." for kind in KINDS.values())
    return key in (*RunSpec.model_fields, "train.continue_from") or f"{key}.".startswith(own_names)


def _leaves(written: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """Yields (dotted key, value, where) for settings that are dotted, nested or both."""
    for key, value in written.items():
        if isinstance(value, dict) and (value or _may_be_a_group(f"{prefix}{key}")):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value, where_of(key, "--set")


def make_layer(written: Mapping[str, Any] | None, folder: Path) -> Layer:
    """Makes a layer of dotted or nested settings, from a file in `folder`."""
    layer: Layer = {}
    for written_key, value, where in _leaves(written or {}):
        key = _SHORT_FOR.get(written_key, written_key)
        if key in layer:
            raise InputError(f"{where}: duplicate setting '{key}', first at {layer[key].where}. Remove one.")
        if has_credentials(str(value)):
            raise InputError(
                f"{where}: {key} holds a URI's credentials, and settings are stored and shown. Take them out. "
                "A plugin can read them from an environment variable."
            )
        layer[key] = Setting(_plain(value), where, folder)
    return layer


def parse_overrides(assignments: Iterable[str], folder: Path | None = None) -> Layer:
    """Makes a layer of `--set key=value` arguments. The last of two for one key wins."""
    layer: Layer = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise InputError(f"--set {assignment}: write it as key=value, such as --set train.lr=1e-3.")
        # Only lists, mappings and quotes go through YAML, so that a glob or a '#' in a path stays text.
        structured = text in ("", "null", "~") or text[0] in "[{'\""
        # Nothing after the sign is often a shell's unset variable, and must not turn anything off.
        is_blank = not text and _SHORT_FOR.get(key, key) in SWITCHED_SETTINGS
        value = parse_yaml(text, lambda _: "--set") if structured and not is_blank else text
        layer |= make_layer({key: value}, folder or Path.cwd())
    return layer


def _share_of(item: Any, whole: Decimal) -> Any:
    share = parse_share(item)
    if share is None:
        return item
    rounded = int((share * whole).to_integral_value(ROUND_HALF_UP))
    return max(rounded, 1) if share > 0 else 0


def _scaled(value: Any, whole: Any) -> Any:
    """`value` with each percentage in it taken of `whole`. A positive share is at least 1."""
    items = as_list(value)
    if not any(parse_share(item) is not None for item in items):
        return value
    try:
        base = Decimal(parse_whole(as_list(whole)[0]))
    except (ValueError, TypeError, IndexError):
        return value  # The whole has its own error.
    resolved = [_share_of(item, base) for item in items]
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


def _refuse_source_beside_mix(layer: Layer) -> None:
    """Between layers, the later of the two counts."""
    if "data.mix" in layer and _read_word("data.mix", layer["data.mix"]) is not None:
        raise InputError(
            f"{layer['data.mix'].where}: data.mix takes the place of data.source, which is set beside it at "
            f"{layer['data.source'].where}. Remove one, or make that source an entry."
        )


def merge(layers: Iterable[Layer]) -> Layer:
    """Merges layers, of which later ones win. The result is in the order of writing."""
    merged: Layer = {}
    for layer in layers:
        if "data.source" in layer and fold_case(layer["data.source"].value) == MARKOV:
            # What earlier layers say of their text and its vocabulary goes with it, so a chain runs at any scale.
            dropped = (*TEXT_SETTINGS, "model.vocab_rows")
            merged = {key: each for key, each in merged.items() if not is_within(key, dropped)}
        if "data.source" in layer:
            _refuse_source_beside_mix(layer)
            merged.pop("data.mix", None)
        if "train.init_from.path" in layer and fold_case(layer["train.init_from.path"].value) in (None, *_OFF):
            merged.pop("train.init_from.only", None)
        for key, setting in layer.items():
            earlier = merged.pop(key, None)
            if key in RELATIVE_SETTINGS:
                value = _scaled(setting.value, earlier.value if earlier else DEFAULTS[key])
                setting = Setting(value, setting.where, setting.folder)
            merged[key] = setting
    return merged


def _read_word(key: str, setting: Setting) -> Any:
    """The setting's value, or None for a word such as `off` or `auto`. It refuses a word that would mislead."""
    word = fold_case(setting.value)
    problem = f"{setting.where}: {key}: '{setting.value}':"
    if key in SWITCHED_SETTINGS:
        if word in ("auto", "default") or setting.value == "":
            example = f" such as {DEFAULTS[key]}" if DEFAULTS[key] else ""
            raise InputError(f"{problem} nothing chooses a value for it. Give one{example}, or 'none' to turn it off.")
        return None if word in _OFF else setting.value
    if key in AUTOMATIC_SETTINGS:
        if word in _OFF:
            instead = " For no decay, set train.decay to none." if key == "train.decay_from" else ""
            raise InputError(f"{problem} it cannot be turned off. Give a value, or 'auto' to have one chosen.{instead}")
        return None if word == "auto" else setting.value
    return setting.value


def values_of(merged: Layer) -> dict[str, Any]:
    """The values to validate, with shares of `train.steps` as steps."""
    values = {key: _read_word(key, setting) for key, setting in merged.items()}
    last_step = values.get("train.steps", DEFAULTS["train.steps"])
    for key, largest in {"eval.steps": last_step, "resources.keep": last_step, "eval.nfe": 0}.items():
        if key in merged:
            _refuse_grouped_digits(key, merged[key], largest)
    for key in STEP_SETTINGS:
        if key in values:
            values[key] = _scaled(values[key], last_step)
    for key in DERIVED_SETTINGS:
        if values.get(key) is None:
            values.pop(key, None)
    return values


def last_written(keys: Collection[str], merged: Layer) -> str:
    """The file and line of whichever of these settings was written last."""
    return next((merged[key].where for key in reversed(merged) if is_within(key, keys)), "the scale")


@contextmanager
def pointing_at(layers: Iterable[Layer], context: str = "") -> Iterator[None]:
    """Turns a SettingError into an input error, with the file and line of its setting among the layers."""
    try:
        yield
    except SettingError as error:
        raise InputError(f"{last_written(error.keys, merge(layers))}: {context}{error}") from None

"""The identities of runs and token files. Their fingerprints must never change, or stored runs would be lost."""

from collections.abc import Mapping
from typing import Any

from langdit.config.dotted import flatten, is_within
from langdit.config.settings import DataSettings, RunSpec
from langdit.config.sources import training_sources
from langdit.values import fingerprint

_NOT_TRAINING = ("eval.", "resources.", "report.", "train.stop_at", "train.continue_from.variant")
_WITH_SHORTCUT_ONLY = ("shortcut.warmup", "shortcut.float32", "self_cond.fraction", "train.schedule_lr")
_ROW_LAYOUT = ("data.length", "data.framing")


def is_held_out_setting(key: str) -> bool:
    """Whether a dotted setting is `data.held_out` or one of its keys."""
    return is_within(key, ["data.held_out"])


def is_training_setting(key: str) -> bool:
    """Whether a dotted setting can change a run's weights."""
    return not key.startswith(_NOT_TRAINING) and not is_held_out_setting(key)


def _without_effect(spec: RunSpec) -> set[str]:
    """Settings that the others leave unused. Changing one is not a new run."""
    train = spec.train
    unused = {
        "shortcut.value": not spec.parts["calibration"].uses_value,
        "shortcut.float32": train.precision == "fp32",
        "self_cond.value": not spec.parts["gate"].uses_value,
        "train.decay_from": not spec.has_decay or train.decay_from == train.warmup_from + train.warmup,
    }
    if not spec.plugin_ids:  # A plugin may read any setting.
        unused["model.cond_width"] = not spec.traits.conditioned
        if not spec.traits.has_shortcut:
            unused |= dict.fromkeys(_WITH_SHORTCUT_ONLY, True)
    return {key for key, is_unused in unused.items() if is_unused}


def _data_identity(data: DataSettings, content_hashes: Mapping[str, str]) -> dict[str, Any]:
    """What decides the training tokens. A mixture is its sources' keys and shares, so their order does not count."""
    sources = training_sources(data)
    if len(sources) == 1:
        texts = sources[0].text_identity(content_hashes)
    else:
        texts = {"data.mix": dict(sorted((source.key(content_hashes), source.share) for source in sources))}
    return texts | {"data.tokenizer": content_hashes["data.tokenizer"]}


def training_identity(spec: RunSpec, content_hashes: Mapping[str, str]) -> dict[str, Any]:
    """All that decides a run's weights, apart from its seed and a parent run."""
    changed = flatten(spec, skip_defaults=True)
    unused = _without_effect(spec) | {key for key in changed if key.startswith("data.") and key not in _ROW_LAYOUT}
    identity = {key: value for key, value in changed.items() if is_training_setting(key) and key not in unused}
    identity |= _data_identity(spec.data, content_hashes)
    if "loss.terms" in identity:
        identity["loss.terms"] = sorted(identity["loss.terms"])  # A sum has no order.
    plugins = sorted({part.plugin for part in spec.parts.values() if part.plugin})
    if plugins:
        identity["plugins"] = plugins
    return identity


def data_shares(identity: Mapping[str, Any]) -> dict[str, float]:
    """The names of the token files that a run trains on, in order, each with its share of the rows."""
    if "data.mix" in identity:
        return dict(sorted(identity["data.mix"].items()))
    keys = [key for key in identity if key.startswith("data.") and key not in _ROW_LAYOUT]
    return {fingerprint({key: identity[key] for key in keys}): 1.0}

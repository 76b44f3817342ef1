"""The identities of runs and token files. Their fingerprints must never change, or stored runs would be lost."""

from collections.abc import Mapping
from typing import Any

from langdit.config.content_hashes import HAS_SPLITS, is_local, is_on_the_hub
from langdit.config.dotted import flatten
from langdit.config.settings import RunSpec
from langdit.values import fingerprint

_NOT_TRAINING = ("eval.", "resources.", "report.", "train.stop_at", "train.continue_from.variant")
_GAUSSIAN_ONLY = ("model.cond_width", "shortcut.warmup", "shortcut.float32", "self_cond.fraction", "train.schedule_lr")
_ROW_LAYOUT = ("data.length", "data.framing")


def is_training_setting(key: str) -> bool:
    """Whether a dotted setting can change a run's weights."""
    return not key.startswith(_NOT_TRAINING)


def _without_effect(spec: RunSpec, content_hashes: Mapping[str, str]) -> set[str]:
    """Settings that the others leave unused. Changing one is not a new run."""
    train = spec.train
    hub = is_on_the_hub(spec.data.source)
    unused = {
        "shortcut.value": not spec.parts["calibration"].uses_value,
        "shortcut.float32": train.precision == "fp32",
        "self_cond.value": not spec.parts["gate"].uses_value,
        "train.decay_from": not spec.has_decay or train.decay_from == train.warmup_from + train.warmup,
        "data.transitions": True,  # Its table is in the source's content hash.
        "data.config": not hub,
        "data.split": not hub and HAS_SPLITS not in content_hashes["data.source"],
        "data.revision": not hub,
        "data.text_column": spec.data.source == "sotu",
        "data.document": not is_local(spec.data.source) or spec.data.separator is not None,
        "data.encoding": not is_local(spec.data.source),
        "data.format": not is_local(spec.data.source),
        "data.held_out_every": spec.data.held_out_last is not None,
    }
    if not spec.traits.gaussian and not spec.plugin_ids:  # A plugin may read any setting.
        unused |= dict.fromkeys(_GAUSSIAN_ONLY, True)
    return {key for key, is_unused in unused.items() if is_unused}


def training_identity(spec: RunSpec, content_hashes: Mapping[str, str]) -> dict[str, Any]:
    """All that decides a run's weights, apart from its seed and a parent run."""
    unused = _without_effect(spec, content_hashes)
    changed = flatten(spec, skip_defaults=True)
    identity = {key: value for key, value in changed.items() if is_training_setting(key) and key not in unused}
    identity |= {key: content_hashes[key] for key in ("data.source", "data.tokenizer")}
    plugins = sorted({part.plugin for part in spec.parts.values() if part.plugin})
    if plugins:
        identity["plugins"] = plugins
    return identity


def data_key(identity: Mapping[str, Any]) -> str:
    """The name of a run's token files. Rows are cut when they are read, so every length shares them."""
    keys = [key for key in identity if key.startswith("data.") and key not in _ROW_LAYOUT]
    return fingerprint({key: identity[key] for key in keys})

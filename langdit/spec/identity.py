"""Fingerprints of runs, token files and evaluations. Released ones never move."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from langdit.spec.contents import is_local
from langdit.spec.dotted import flatten
from langdit.spec.settings import Protocol, RunSpec
from langdit.spec.values import Settings

_NOT_TRAINING = ("eval.", "resources.", "report.", "train.stop_at", "train.continue_from.variant")
_ROW_LAYOUT = ("data.length", "data.framing")


def fingerprint(identity: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:16]


def is_training_setting(key: str) -> bool:
    return not key.startswith(_NOT_TRAINING)


def _without_effect(spec: RunSpec) -> set[str]:
    """Settings that the others leave unused. Changing one is not a new run."""
    train, hub = spec.train, spec.data.source != "sotu" and not is_local(spec.data.source)
    unused = {
        "shortcut.value": not spec.parts["calibration"].uses_value,
        "shortcut.float32": train.precision == "fp32",
        "self_cond.value": not spec.parts["gate"].uses_value,
        "train.decay_from": train.decay == "none" or train.decay_from == train.warmup_from + train.warmup,
        "data.config": not hub,
        "data.split": not hub,
        "data.revision": not hub,
        "data.text_column": spec.data.source == "sotu",
        "data.document": not is_local(spec.data.source),
        "data.held_out_every": spec.data.held_out_last is not None,
    }
    return {key for key, is_unused in unused.items() if is_unused}


def training_identity(spec: RunSpec, pins: Mapping[str, str]) -> dict[str, Any]:
    """What decides the weights, apart from the seed and a parent run."""
    unused = _without_effect(spec)
    changed = flatten(spec, skip_defaults=True)
    identity = {key: value for key, value in changed.items() if is_training_setting(key) and key not in unused}
    identity |= {key: pins[key] for key in ("data.source", "data.tokenizer")}
    plugins = sorted({part.plugin for part in spec.parts.values() if part.plugin})
    return identity | {"plugins": plugins} if plugins else identity


def data_key(identity: Mapping[str, Any]) -> str:
    """Names the token files. Rows are cut when they are read, so every length shares them."""
    return fingerprint({k: v for k, v in identity.items() if k.startswith("data.") and k not in _ROW_LAYOUT})


class Evaluation(Settings):
    """One way of evaluating a checkpoint. As with a run, the defaults are frozen."""

    nfe: int = 128
    temperature: float = 1.0
    samples: int = 1024
    seed: int = 0
    scorer: str
    """A hub id, or the digest of a folder."""
    protocol: Protocol = "paper"
    self_cond: str = "plain"
    nelbo_rows: int = 1024
    ode_rows: int = 0
    ode_steps: int = 128

    @property
    def id(self) -> str:
        return fingerprint(flatten(self, skip_defaults=True))

    @property
    def label(self) -> str:
        """A readable name that is valid in MLflow's metric keys. The last part keeps near twins apart."""
        scorer = "local" if self.scorer.startswith("sha256:") else self.scorer.rpartition("/")[2]
        weighted = "_weighted" if self.self_cond == "weighted" else ""
        label = f"{self.protocol}_{scorer}_nfe{self.nfe}_t{self.temperature:g}{weighted}_{self.id[:6]}"
        return re.sub(r"[^\w.-]", "-", label)


def evaluations_of(spec: RunSpec, pins: Mapping[str, str]) -> tuple[Evaluation, ...]:
    """Every pair of steps and temperature, with the headline first."""
    shared = spec.eval.model_dump(exclude={"steps", "every", "nfe", "temperature", "scorer"})
    if not spec.eval.ode_rows:
        del shared["ode_steps"]
    return tuple(
        Evaluation(nfe=nfe, temperature=temperature, scorer=pins["eval.scorer"], **shared)
        for nfe in spec.eval.nfe
        for temperature in spec.eval.temperature
    )

"""The evaluations that a spec asks for, and their fingerprints. Released ones never move."""

import re
from collections.abc import Mapping
from typing import Any

from langdit.config.dotted import flatten
from langdit.config.settings import Protocol, RunSpec
from langdit.registry import table as registry
from langdit.registry.metrics import METRICS, Metric
from langdit.registry.table import Part
from langdit.values import Settings, fingerprint

OWN_SAMPLER = "own"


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
    sampler: str = OWN_SAMPLER
    sampler_options: str = "{}"
    """As JSON."""
    sampler_plugin: str | None = None
    nelbo_estimator: int = 1
    prompt_tokens: int = 0

    @property
    def id(self) -> str:
        return fingerprint(flatten(self, skip_defaults=True))

    @property
    def gives_bos(self) -> bool:
        """Formats 1 and 2 gave no scorer its BOS. What joins their evaluations, under their ids, must not either."""
        return self.nelbo_estimator > 1

    @property
    def label(self) -> str:
        """A readable name that is valid in MLflow's metric keys. The last part keeps near twins apart."""
        scorer = "local" if self.scorer.startswith("sha256:") else self.scorer.rpartition("/")[2]
        weighted = "_weighted" if self.self_cond == "weighted" else ""
        sampler = "" if self.sampler == OWN_SAMPLER else f"_{self.sampler}"
        prompt = f"_prompt{self.prompt_tokens}" if self.prompt_tokens else ""
        sampling = f"{sampler}_nfe{self.nfe}_t{self.temperature:g}{weighted}{prompt}"
        return re.sub(r"[^\w.-]", "-", f"{self.protocol}_{scorer}{sampling}_{self.id[:6]}")


def own_sampler_name(formulation: str) -> str:
    """What tables call the sampler that a formulation brings with it."""
    built_in = {part.name: part.own_sampler for part in registry.parts_of(None) if part.kind == "formulation"}
    return built_in.get(formulation) or OWN_SAMPLER


def _takes_ode_rows(spec: RunSpec) -> bool:
    """A subclass of Plaid has no such bound, but the setting is in the fingerprints of its released evaluations."""
    return spec.traits.further_bounds or spec.subclasses_plaid


def no_ode_bound(spec: RunSpec) -> str:
    return f"the ODE bound is LangFlow's. Set eval.ode_rows to 0 for {spec.formulation.name}."


def inapplicable(spec: RunSpec) -> dict[tuple[str, str], str]:
    """What the spec asks that its formulation has no use for, by (setting, value), each with its reason."""
    name, found = spec.formulation.name, {}
    if spec.eval.ode_rows and not _takes_ode_rows(spec):
        found["eval.ode_rows", ""] = no_ode_bound(spec)
    for part in spec.chosen("sampler"):
        if part.traits.family != spec.traits.family:
            reason = f"the sampler '{part.name}' is for {part.traits.family} models, and {name} is not one."
            found["eval.sampler", part.name] = f"eval.sampler: {reason} Remove it."
    return found


def _sampler_settings(spec: RunSpec, part: Part) -> dict[str, Any]:
    if part.origin is None and part.name == spec.parts["formulation"].own_sampler:
        return {}
    plugin = part.origin.plugin_id if part.origin else None
    return {"sampler": part.name, "sampler_options": spec.options_of(part).model_dump_json(), "sampler_plugin": plugin}


def evaluations_of(spec: RunSpec, content_hashes: Mapping[str, str]) -> tuple[Evaluation, ...]:
    """Every sampler, number of steps and temperature, with the headline first. What does not apply is left out."""
    asked, traits = spec.eval, spec.traits
    shared = asked.model_dump(include={"samples", "seed", "protocol", "nelbo_rows", "nelbo_estimator", "prompt_tokens"})
    shared["scorer"] = content_hashes["eval.scorer"]
    if asked.ode_rows and _takes_ode_rows(spec):
        shared |= {"ode_rows": asked.ode_rows, "ode_steps": asked.ode_steps}
    if traits.gaussian:
        shared["self_cond"] = asked.self_cond
    samplers = [_sampler_settings(spec, part) for part in spec.chosen("sampler") if part.traits.family == traits.family]
    return tuple(
        Evaluation(nfe=nfe, temperature=temperature, **sampler, **shared)
        for sampler in samplers or [{}]
        for nfe in (asked.nfe if traits.uses_nfe else [spec.data.length])
        for temperature in asked.temperature
    )


def further_metrics(spec: RunSpec) -> tuple[Metric, ...]:
    """Those of `eval.metrics` that an evaluation does not have anyway."""
    return tuple(
        part.metric.model_copy(update={"options": spec.options_of(part).model_dump_json()})
        for part in spec.chosen("metric")
        if part.metric and part.name not in METRICS
    )

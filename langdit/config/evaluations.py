"""The evaluations that a spec asks for, and their fingerprints, which must never change."""

import re
from collections.abc import Mapping
from typing import Any

from langdit import registry
from langdit.config.dotted import flatten
from langdit.config.settings import Protocol, RunSpec
from langdit.config.sources import held_out_key
from langdit.registry.metrics import METRICS, Metric
from langdit.registry.probes import DEFAULT_PROBE, Probe
from langdit.registry.table import Part
from langdit.registry.traits import AUTOREGRESSIVE
from langdit.values import Settings, fingerprint

OWN_SAMPLER = "own"
"""Stands for the sampler that a formulation brings with it."""
NELBO_ESTIMATOR = 2
"""The version of the NELBO's estimator that evaluations are made with."""


class Evaluation(Settings):
    """One way of evaluating a checkpoint. As with a run, the defaults are frozen."""

    nfe: int = 128
    temperature: float = 1.0
    samples: int = 1024
    seed: int = 0
    scorer: str
    """A hub id, or the content hash of a folder."""
    protocol: Protocol = "paper"
    self_cond: str = "plain"
    nelbo_rows: int = 1024
    ode_rows: int = 0
    ode_steps: int = 128
    sampler: str = OWN_SAMPLER
    sampler_options: str = "{}"
    """The sampler's options, as JSON."""
    sampler_plugin: str | None = None
    nelbo_estimator: int = 1
    """A label, which keeps the results of different estimators from being contrasted. No setting chooses it."""
    prompt_tokens: int = 0
    held_out: str = ""
    """The key of the token files of `data.held_out`, if there is one."""

    @property
    def id(self) -> str:
        """The fingerprint under which its results are stored."""
        return fingerprint(flatten(self, skip_defaults=True))

    @property
    def keeps_special_tokens(self) -> bool:
        """Whether the scorer reads a sample's special tokens, such as EOS."""
        return self.protocol != "paper"

    @property
    def label(self) -> str:
        """A readable name that is valid in MLflow's metric keys. It ends in part of the id, to be unique."""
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


def inapplicable(spec: RunSpec) -> dict[tuple[str, str], str]:
    """The evaluation settings that the spec's formulation has no use for, by (setting, value), with the reasons."""
    name = spec.formulation.name
    found = {}
    if spec.eval.ode_rows and not spec.traits.further_bounds:
        found["eval.ode_rows", ""] = f"the ODE bound is LangFlow's. Set eval.ode_rows to 0 for {name}."
    for part in spec.chosen("sampler"):
        if part.traits.family != spec.traits.family:
            reason = f"the sampler '{part.name}' is for {part.traits.family} models, and {name} is not one."
            found["eval.sampler", part.name] = f"eval.sampler: {reason} Remove it."
    for part in spec.chosen("probe"):
        if not _probe_applies(part, spec) and part.name != DEFAULT_PROBE:
            models = f"{' or '.join(part.families)} models{' with a codebook' if part.needs_shortcut else ''}"
            reason = f"the probe '{part.name}' is for {models}, and {name} is not one."
            found["eval.probes", part.name] = f"eval.probes: {reason} Remove it."
    return found


def _probe_applies(part: Part, spec: RunSpec) -> bool:
    if part.needs_shortcut and not spec.traits.has_shortcut:
        return False
    return not part.families or spec.traits.family.lower() in map(str.lower, part.families)


def probes_of(spec: RunSpec, content_hashes: Mapping[str, str]) -> tuple[Probe, ...]:
    """The probes of `eval.probes` that apply to the spec's formulation, with their options."""
    is_by_position = spec.traits.family == AUTOREGRESSIVE.family
    return tuple(
        Probe(
            name=part.name,
            axis="position" if is_by_position and part.name == DEFAULT_PROBE and not part.origin else part.axis,
            options=spec.options_of(part).model_dump_json(),
            seed=spec.eval.seed,
            held_out=held_out_key(spec.data, content_hashes),
            plugin_id=part.origin.plugin_id if part.origin else None,
        )
        for part in spec.chosen("probe")
        if _probe_applies(part, spec)
    )


def _sampler_settings(spec: RunSpec, part: Part) -> dict[str, Any]:
    if part.origin is None and part.name == spec.parts["formulation"].own_sampler:
        return {}
    plugin = part.origin.plugin_id if part.origin else None
    return {"sampler": part.name, "sampler_options": spec.options_of(part).model_dump_json(), "sampler_plugin": plugin}


def evaluations_of(spec: RunSpec, content_hashes: Mapping[str, str]) -> tuple[Evaluation, ...]:
    """A spec's evaluations: every sampler, number of steps and temperature that applies, with the headline first."""
    asked = spec.eval
    traits = spec.traits
    shared = asked.model_dump(include={"samples", "seed", "protocol", "nelbo_rows", "prompt_tokens"})
    shared["scorer"] = content_hashes["eval.scorer"]
    shared["held_out"] = held_out_key(spec.data, content_hashes)
    shared["nelbo_estimator"] = NELBO_ESTIMATOR
    if asked.ode_rows and traits.further_bounds:
        shared |= {"ode_rows": asked.ode_rows, "ode_steps": asked.ode_steps}
    if traits.has_shortcut:
        shared["self_cond"] = asked.self_cond
    samplers = [_sampler_settings(spec, part) for part in spec.chosen("sampler") if part.traits.family == traits.family]
    budgets = asked.nfe if traits.uses_nfe else [spec.data.length]
    return tuple(
        Evaluation(nfe=nfe, temperature=temperature, **sampler, **shared)
        for sampler in samplers or [{}]
        for nfe in budgets
        for temperature in asked.temperature
    )


def further_metrics(spec: RunSpec) -> tuple[Metric, ...]:
    """A chain's metrics, and those of `eval.metrics` that an evaluation does not have anyway, with their options."""
    return spec.chain_metrics + tuple(
        part.metric.model_copy(update={"options": spec.options_of(part).model_dump_json()})
        for part in spec.chosen("metric")
        if part.metric and part.name not in METRICS and part.metric not in spec.chain_metrics
    )

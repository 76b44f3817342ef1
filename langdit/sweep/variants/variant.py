"""A resolved variant, and the runs that it stands for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from langdit.config.adaptive import Search
from langdit.config.dotted import flatten, show
from langdit.config.evaluations import Evaluation, evaluations_of, further_metrics, probes_of
from langdit.config.identity import data_shares, training_identity
from langdit.config.settings import RunSpec
from langdit.config.sources import Reading
from langdit.registry.metrics import Metric
from langdit.sweep import costs
from langdit.sweep.run import MicroBatchSizing, Run
from langdit.sweep.start import Start
from langdit.values import fingerprint

Role = Literal["rung", "removal", "cell", "variant"]
Quantity = Literal["parameters", "flops"]
SIZE = "size"
"""A size stands among a variant's grid values, under this key."""


@dataclass(frozen=True)
class Match:
    """How a budget was matched, and how closely."""

    quantity: Quantity
    target: str
    by: str
    value: int
    mismatch: float
    """The variant's budget over the target's, minus one."""

    def __str__(self) -> str:
        quantity = "FLOPs" if self.quantity == "flops" else self.quantity
        return f"{quantity} of {self.target} {self.mismatch:+.3%}"


@dataclass(frozen=True)
class Variant:
    """A variant with its settings resolved. It exists while a sweep is planned, and the plan keeps its runs."""

    name: str
    spec: RunSpec
    content_hashes: Mapping[str, str]
    base_name: str = ""
    """The name without its grid values."""
    label: str = ""
    """What tables call it, if not by its name."""
    role: Role = "variant"
    rung: int | None = None
    """Its place on the ladder, from 1."""
    change: str = ""
    """What it changes, in words."""
    grid: Mapping[str, Any] = field(default_factory=dict)
    match: Match | None = None
    parent: Variant | None = None
    """The variant that it continues from."""
    start: Start = field(default_factory=Start)
    """Which weights are loaded and frozen."""
    search: Search | None = None
    written_at: Mapping[str, str] = field(default_factory=dict)
    """The file and line of each setting that was given."""

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides its weights, apart from the seed."""
        identity = training_identity(self.spec, self.content_hashes) | costs.corrections(self.spec)
        identity |= self.start.identity
        return identity | {"parent": self.parent.key} if self.parent else identity

    @cached_property
    def key(self) -> str:
        """The fingerprint of its identity."""
        return fingerprint(self.identity)

    @cached_property
    def earlier_readings(self) -> tuple[Reading, ...]:
        """What the variants that it continues have read. Until one has a mixture, the step alone gives the place."""
        parent = self.parent
        if parent is None or not (parent.earlier_readings or "data.mix" in parent.identity | self.identity):
            return ()
        train = parent.spec.train
        start = train.first_step * train.batch if parent.earlier_readings else 0
        stop = self.spec.train.first_step * train.batch
        return *parent.earlier_readings, Reading(shares=data_shares(parent.identity), start=start, stop=stop)

    @cached_property
    def evaluations(self) -> tuple[Evaluation, ...]:
        """Its evaluations, with the headline first."""
        return tuple(costs.corrected(each, self.spec) for each in evaluations_of(self.spec, self.content_hashes))

    @cached_property
    def metrics(self) -> tuple[Metric, ...]:
        """Its metrics beyond those that every evaluation has."""
        return further_metrics(self.spec)

    @cached_property
    def parameters(self) -> int:
        """The number of its model's parameters."""
        return costs.parameters(self.spec)

    @property
    def experiment(self) -> tuple[Any, ...]:
        """A value that is equal for two variants that are trained and evaluated alike."""
        spec = self.spec
        return self.key, self.evaluations, self.metrics, spec.eval.steps, spec.eval.every, spec.train.last_step

    @property
    def grid_label(self) -> str:
        """Its size and grid values, such as `lr=0.001`."""
        return grid_label(self.grid)

    def run_id(self, seed: int) -> str:
        """The id of its run at a seed."""
        return fingerprint(self.identity | {"seed": seed})

    def flops_at(self, step: int) -> float:
        """The training FLOPs up to a step, a parent's included."""
        start = self.spec.train.first_step
        inherited = self.parent.flops_at(start) if self.parent else 0
        return inherited + (step - start) * costs.training_flops_per_step(self.spec)


def grid_label(grid: Mapping[str, Any]) -> str:
    """Formats grid values as `lr=0.001`, with whole keys only where two would be confused."""
    endings = [key.rpartition(".")[2] for key in grid]
    names = [ending if endings.count(ending) == 1 else key for key, ending in zip(grid, endings, strict=True)]
    return ",".join(f"{name}={show(value)}" for name, value in zip(names, grid.values(), strict=True))


def mix_label(entries: Sequence[Mapping[str, Any]]) -> str:
    """A mixture as it was written, short enough for a variant's name: `a.txt:3+b/(split=test)`."""
    labels = []
    for entry in entries:
        own = "".join(f"({key}={show(value)})" for key, value in entry.items() if key not in ("source", "weight"))
        weight = f":{entry['weight']}" if "weight" in entry else ""
        labels.append(f"{entry['source']}{own}{weight}")
    return "+".join(labels)


def planned_runs(
    name: str,
    scale: str,
    variants: Sequence[Variant],
    seeds: Sequence[int],
    compared_steps: tuple[int, ...],
    rungs: int,
) -> tuple[Run, ...]:
    """Makes the runs of every variant at every seed, seed by seed."""
    # Of every variant, so that `--only` cannot change the micro-batch and with it the dropout masks.
    row_bytes = max(costs.activation_bytes_per_row(variant.spec) for variant in variants)
    resources = variants[0].spec.resources
    sizing = MicroBatchSizing(
        name=fingerprint({"for": [name, scale, row_bytes, resources.device, resources.gpu_share]}),
        row_bytes=row_bytes,
        parameters=max(variant.parameters for variant in variants),
    )
    continued_at = [(each.parent.key, each.spec.train.first_step) for each in variants if each.parent]
    described = [(variant, _described(variant)) for variant in variants]
    return tuple(
        Run(
            sweep=name,
            scale=scale,
            seed=seed,
            run_id=variant.run_id(seed),
            parent_run_id=variant.parent.run_id(seed) if variant.parent else None,
            continued_at=tuple(step for key, step in continued_at if key == variant.key),
            compared_steps=compared_steps,
            ladder_length=rungs,
            sizing=sizing,
            **fields,
        )
        for seed in seeds
        for variant, fields in described
    )


def _described(variant: Variant) -> dict[str, Any]:
    """What a variant's runs have in common."""
    spec = variant.spec
    return {
        "variant": variant.name,
        "variant_key": variant.key,
        "base_variant": variant.base_name,
        "grid": variant.grid_label,
        "size": variant.grid.get(SIZE, ""),
        "variant_label": variant.label,
        "role": variant.role,
        "rung": variant.rung,
        "change": variant.change,
        "parameters": variant.parameters,
        "parent_variant": variant.parent.name if variant.parent else None,
        "earlier_readings": variant.earlier_readings,
        "start": variant.start,
        "search": variant.search,
        "settings": flatten(spec),
        "content_hashes": dict(variant.content_hashes),
        "last_step": spec.train.last_step,
        "evaluated_steps": spec.evaluated_steps,
        "evaluations": variant.evaluations,
        "written_at": dict(variant.written_at),
        "metrics": variant.metrics,
        "probes": probes_of(spec, variant.content_hashes),
        "identity": variant.identity,
        "plugin_ids": spec.plugin_ids,
        "uses_nfe": spec.traits.uses_nfe,
        "step_flops": costs.training_flops_per_step(spec),
        "call_flops": costs.model_cost(spec).call_flops,
        "choice_flops": costs.model_cost(spec).choice_flops,
    }

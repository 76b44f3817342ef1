"""A run as a plan asks for it: what it must evaluate and keep, and with which plugins."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from pydantic import Field

from langdit import registry
from langdit.config.adaptive import Number, Search
from langdit.config.dotted import nest, show
from langdit.config.evaluations import Evaluation
from langdit.config.identity import data_shares
from langdit.config.settings import DataSettings, ResourceSettings, RunSpec
from langdit.config.sources import Reading, Source, all_sources
from langdit.errors import InputError
from langdit.registry.kinds import KINDS
from langdit.registry.metrics import METRICS, Metric
from langdit.registry.probes import Probe
from langdit.sweep.start import Start
from langdit.values import Settings, fingerprint

FIRST_GENERATION = ""
TUNING = "tuning"
"""The role of a run that tries a value for another variant."""

RunKey = tuple[str, str | None]
"""A run's id and generation."""
EvalKey = tuple[int, str]
"""Names one stored evaluation of a run, one further metric of it, or one probe: the step and a fingerprint."""


def metric_key(eval_key: EvalKey, metric: Metric) -> EvalKey:
    """The key of a further metric of the evaluation."""
    step, evaluation_id = eval_key
    return step, f"{evaluation_id}.{metric.id}"


def spec_from(settings: Mapping[str, Any], digests: Iterable[str]) -> RunSpec:
    """The spec of flat settings, without the parts of evaluations. So it needs only the plugins that training does."""
    kinds = [kind for kind in KINDS.values() if not kind.in_run_identity]
    left_out = [setting for kind in kinds for setting in (kind.chosen_by, kind.options_at)]
    if settings["report.metric"] not in METRICS:
        left_out += ["report.metric", "report.margin"]
    kept = {key: value for key, value in settings.items() if not key.startswith(tuple(left_out))}
    with registry.preferring(digests):
        return RunSpec.model_validate(nest(kept))


class PendingEval(NamedTuple):
    """An evaluation to make at a step, or a further metric of one."""

    step: int
    evaluation: Evaluation
    metric: Metric | None = None


class PendingProbe(NamedTuple):
    """A probe of a step's checkpoint."""

    step: int
    probe: Probe


class MicroBatchSizing(Settings):
    """The largest model of a sweep, from which its one micro-batch is chosen."""

    name: str
    row_bytes: int
    parameters: int


class Run(Settings):
    """One variant at one seed. Its settings are plain values, so storing, sending and reading it needs no plugin."""

    sweep: str
    scale: str
    variant: str
    seed: int
    run_id: str
    generation: str | None = FIRST_GENERATION
    """Which training of this id is meant: `--retrain` starts a new one. None if the run is no part of its study."""
    variant_key: str
    """The fingerprint of the identity without the seed."""
    identity: dict[str, Any]
    settings: dict[str, Any]
    content_hashes: dict[str, str]
    """What identifies its corpus, tokenizer and scorer, by setting."""
    plugin_ids: tuple[str, ...]
    """The plugins of its identity."""
    written_at: dict[str, str] = Field(default={}, exclude=True)
    """The file and line of each setting that was given, for error messages."""

    base_variant: str
    """The variant's name without its size and grid values."""
    variant_label: str
    """What tables call it, if not by its name."""
    grid: str
    size: str
    role: str
    rung: int | None
    ladder_length: int | None
    """The rungs of its ladder, whether or not the sweep runs them all."""
    change: str
    search: Search | None = None
    """How its variant is tuned, if it is."""
    tuning_for: str = ""
    """For a run of a search, the variant that it tries a value for."""

    parent_variant: str | None
    parent_run_id: str | None
    parent_generation: str | None = FIRST_GENERATION
    continued_at: tuple[int, ...]
    """The steps that other variants continue from."""
    earlier_readings: tuple[Reading, ...] = ()
    """What the runs that it continues have read, if it or one of them has a mixture."""
    start: Start = Start()
    """Which weights are loaded and frozen. A run with a parent has what that loaded, and reads no file itself."""

    last_step: int
    """Where it stops: at `train.stop_at`, or else at `train.steps`."""
    evaluated_steps: tuple[int, ...]
    compared_steps: tuple[int, ...]
    """The steps that the sweep's tables read. The others only draw curves."""
    evaluations: tuple[Evaluation, ...]
    metrics: tuple[Metric, ...]
    """The metrics beyond those that every evaluation has."""
    probes: tuple[Probe, ...] = ()
    earlier_probes: tuple[Probe, ...] = ()
    """Those that earlier commands added to its study. They are shown where they are stored, and are not made."""
    uses_nfe: bool

    parameters: int
    step_flops: float
    call_flops: float | None
    """The FLOPs per token of one call of the network in sampling, if they are known."""
    choice_flops: float
    """The FLOPs per token of choosing the final token."""
    sizing: MicroBatchSizing | None

    others: tuple[Run, ...] = ()
    """Other requests for this same run, such as a variant that is its alias. One attempt serves them all."""

    @property
    def label(self) -> str:
        """What messages call the run."""
        return f"{self.variant} seed {self.seed}"

    @property
    def key(self) -> RunKey:
        """What tells its folder from every other."""
        return self.run_id, self.generation

    @property
    def address(self) -> tuple[str, str, str, int, str]:
        """What tells one row of the `runs` table from another."""
        return self.sweep, self.scale, self.variant, self.seed, self.run_id

    @property
    def first_step(self) -> int:
        """The parent's step at which it starts, or 0."""
        return int(self.settings.get("train.continue_from.step", 0))

    @property
    def furthest_step(self) -> int:
        """The furthest step that this request or one of `others` asks for."""
        return max(run.last_step for run in (self, *self.others))

    @property
    def checkpoint_bytes(self) -> int:
        """The size of a checkpoint: weights, their average and AdamW's two moments, in float32. Muon keeps less."""
        return 4 * (4 * self.parameters - 2 * self.start.frozen.parameters)

    @property
    def disk_bytes(self) -> int:
        """The size of the checkpoints that it keeps, with the one to resume from."""
        return (len(self.kept_steps) + 1) * self.checkpoint_bytes

    @property
    def training_flops(self) -> float:
        """The FLOPs of its own training, without a parent's."""
        return (self.last_step - self.first_step) * self.step_flops

    @property
    def data_shares(self) -> dict[str, float]:
        """The names of the token files that it trains on, each with its share of the rows."""
        return data_shares(self.identity)

    @property
    def readings(self) -> tuple[Reading, ...]:
        """All that it has read by its last step, with its own part last."""
        batch = self.settings["train.batch"]
        start = self.first_step * batch if self.earlier_readings else 0
        return *self.earlier_readings, Reading(shares=self.data_shares, start=start, stop=self.last_step * batch)

    @property
    def held_out_keys(self) -> set[str]:
        """The names of the token files of `data.held_out`, for this request and for `others`."""
        return {each.held_out for run in (self, *self.others) for each in run.evaluations if each.held_out}

    @property
    def data_keys(self) -> set[str]:
        """The names of all the token files that it needs."""
        return self.data_shares.keys() | self.held_out_keys

    @property
    def data(self) -> DataSettings:
        """Its `data` settings, which can be read without its plugins."""
        return DataSettings.model_validate(nest(self.settings)["data"])

    @property
    def sources(self) -> dict[str, Source]:
        """The corpora that this request trains or is evaluated on, by the names of their token files."""
        return {source.key(self.content_hashes): source for source in all_sources(self.data)}

    @property
    def resources(self) -> ResourceSettings:
        """Its `resources` settings, which can be read without its plugins."""
        return ResourceSettings.model_validate(nest(self.settings)["resources"])

    @property
    def early_evaluations(self) -> tuple[Evaluation, ...]:
        """The evaluations as they are made at steps that only draw curves."""
        most = self.settings.get("eval.early_samples")
        return tuple(
            each.model_copy(update={"samples": most}) if most and most < each.samples else each
            for each in self.evaluations
        )

    @property
    def required_evals(self) -> dict[EvalKey, PendingEval]:
        """All that must be stored for the run to be done, by step. An evaluation comes before its further metrics."""
        found: dict[EvalKey, PendingEval] = {}
        for run in (self, *self.others):
            for full, early in zip(run.evaluations, run.early_evaluations, strict=True):
                full_id = full.id
                early_id = early.id
                for step in run.evaluated_steps:
                    is_full = early is full or step in run.compared_steps
                    evaluation = full if is_full else early
                    eval_key = step, full_id if is_full else early_id
                    found[eval_key] = PendingEval(step, evaluation)
                    for metric in run.metrics:
                        if is_full or not metric.depends_on_count:
                            found[metric_key(eval_key, metric)] = PendingEval(step, evaluation, metric)
        return dict(sorted(found.items(), key=lambda entry: entry[1].step))

    @property
    def wanted_probes(self) -> dict[EvalKey, PendingProbe]:
        """The probes to make wherever the checkpoint is still there. A run is done without them."""
        runs = (self, *self.others)
        wanted = [PendingProbe(step, probe) for run in runs for probe in run.probes for step in run.evaluated_steps]
        return {(pending.step, pending.probe.id): pending for pending in wanted}

    @property
    def shown_probes(self) -> list[Probe]:
        """The probes that its results have. Of several with one name, that is the last to be asked for."""
        runs = (*self.others, self)
        probes = [probe for run in runs for probe in (*run.earlier_probes, *run.probes)]
        return list({probe.name: probe for probe in probes if probe.held_out == self.evaluations[0].held_out}.values())

    @property
    def required_steps(self) -> list[int]:
        """The steps at which anything is evaluated."""
        return sorted({step for run in (self, *self.others) for step in run.evaluated_steps})

    @property
    def kept_steps(self) -> set[int]:
        """The steps that are evaluated, stopped at, continued from or named in `resources.keep`."""
        steps = set(self.required_steps)
        for run in (self, *self.others):
            steps.update((run.last_step, *run.continued_at, *run.resources.keep))
        return steps

    def with_samples(self, count: int) -> Run:
        """The same run with more samples in its evaluations. Steps that only draw curves keep what they had."""
        asked = self.settings["eval.samples"]
        early = min(self.settings.get("eval.early_samples") or asked, asked)
        settings = self.settings | {"eval.samples": count, "eval.early_samples": early}
        evaluations = tuple(each.model_copy(update={"samples": count}) for each in self.evaluations)
        return self.model_copy(update={"settings": settings, "evaluations": evaluations})

    def at_seed(self, seed: int) -> Run:
        """The run of the same identity at another seed. Its `parent_run_id` stays as it is."""
        return self.model_copy(update={"seed": seed, "run_id": fingerprint(self.identity | {"seed": seed})})

    def at_value(self, value: Number) -> Run:
        """The same run with one of its search's values."""
        assert self.search is not None
        setting = self.search.setting
        identity = self.identity | {setting: value}
        if value == self.search.default:
            del identity[setting]
        settings = self.settings | {setting: value}
        update = {"settings": settings, "identity": identity, "variant_key": fingerprint(identity)}
        return self.model_copy(update=update).at_seed(self.seed)

    def tuning_run(self, value: Number, seed: int) -> Run:
        """The run that tries a value for this one's variant. It stops at the search's step, with one evaluation."""
        assert self.search is not None
        step = self.search.step
        suffix = f",{self.search.setting.rpartition('.')[2]}={show(value)}"
        update = {
            "variant": self.variant + suffix,
            "variant_label": self.variant_label and self.variant_label + suffix,
            "role": TUNING,
            "rung": None,
            "change": f"{self.variant} + {self.search.setting}: {show(value)}",
            "tuning_for": self.variant,
            "last_step": step,
            "evaluated_steps": (step,),
            "compared_steps": (step,),
            "evaluations": self.evaluations[:1],
            **dict.fromkeys(("metrics", "probes", "earlier_probes"), ()),
        }
        return self.at_value(value).at_seed(seed).model_copy(update=update)

    def sampling_flops(self, calls: float) -> float | None:
        """The FLOPs of one sample that takes so many calls. None for a model that has no formula."""
        if self.call_flops is None:
            return None
        return int(self.settings["data.length"]) * (calls * self.call_flops + self.choice_flops)

    def plugins_for(self, pending: PendingEval | PendingProbe) -> tuple[str, ...]:
        """The plugins that a process may have loaded when it computes a result, in the order of loading."""
        if isinstance(pending, PendingProbe):
            further = [pending.probe.plugin_id]
        else:
            further = [pending.evaluation.sampler_plugin, pending.metric.plugin_id if pending.metric else None]
        return tuple(dict.fromkeys([*self.plugin_ids, *filter(None, further)]))

    def spec(self) -> RunSpec:
        """Its validated settings. The plugins of its identity must be loaded."""
        return spec_from(self.settings, self.identity.get("plugins", ()))

    @contextmanager
    def blamed(self, *keys: str) -> Iterator[None]:
        """Puts a file and line before an input error: of the setting that the error starts with, or else of `keys`."""
        try:
            yield
        except InputError as error:
            named = re.match(r"[a-z_]+\.[a-z_]+\b", str(error))
            if named is None:
                raise
            blamed = [named[0], *(key for key in self.written_at if key.startswith(f"{named[0]}.")), *keys]
            places = [self.written_at[key] for key in blamed if key in self.written_at]
            raise InputError(f"{places[0]}: {error}" if places else str(error)) from None


def variant_requests(runs: Iterable[Run]) -> list[Run]:
    """One run of each variant. Those that share their training may still differ in `data.held_out`."""
    return list({(each.sweep, each.variant): each for run in runs for each in (run, *run.others)}.values())

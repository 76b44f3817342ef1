"""Runs the probes that a checkpoint lacks, each on a model of its own, and stores their curves."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean
from typing import Any

import torch

from langdit import registry
from langdit.data.tokens import Corpus
from langdit.errors import InputError
from langdit.evaluation.model_evaluator import Sharder
from langdit.evaluation.probes import attention, codebook_gradient, confidence, loss_by_noise
from langdit.evaluation.probes.held_out import HeldOut, starting_levels
from langdit.formulations.building import build, check_wiring
from langdit.formulations.language_model import LanguageModel
from langdit.model.randomness import seeded
from langdit.registry.plugin_code import definitions
from langdit.registry.probes import DEFAULT_PROBE, VALIDATION_KEY, VALIDATION_SERIES, Probe
from langdit.registry.table import Part
from langdit.sweep.run import PendingProbe, Run
from langdit.training.checkpoint import Checkpoint
from langdit.training.distributed import DistributedContext
from langdit.training.trainer import device_provenance
from langdit.workspace.run_folders.folder import RunFolder
from langdit.workspace.run_folders.status import run_status
from langdit.workspace.stores.documents import DamagedFileError

BUILT_IN_MODULES = (attention, codebook_gradient, confidence, loss_by_noise)
"""Where the built-in probes are. Importing a module runs its `@implements`, which binds their code."""
Series = dict[str, list[tuple[float, float]]]
"""A probe's curves as they are stored: the points (x, value) of each series, by rising x."""


@dataclass(frozen=True)
class Prober:
    """Probes a run's checkpoints. All of the run's workers call it together, and rank zero alone writes."""

    run: Run
    folder: RunFolder
    corpus: Corpus
    micro_batch: int
    distributed: DistributedContext
    should_stop: Callable[[], bool]

    def probe_step(self, step: int, plugin_ids: tuple[str, ...]) -> None:
        """Makes each missing probe of the step that a process with these plugins may make."""
        for pending in self.distributed.on_rank_zero(lambda: self._due(step)):
            if self.run.plugins_for(pending) == plugin_ids:
                started = time.perf_counter()
                model = self._load(step)
                if model is None:
                    return
                series = self._measure(model, step, pending.probe)
                if self.distributed.is_rank_zero:
                    self._store(step, pending.probe, series, time.perf_counter() - started)

    def _due(self, step: int) -> list[PendingProbe]:
        """A plugin's probes and those of its formulation wait until the run is done, so a failure holds nothing up."""
        status = run_status(self.run, self.folder)
        missing = [pending for pending in status.missing_probes if pending.step == step]
        built_in = [pending for pending in missing if not pending.probe.plugin_id]
        if status.status == "done":
            return built_in + [pending for pending in missing if pending.probe.plugin_id]
        return [] if self.run.spec().parts["formulation"].plugin else built_in

    @cached_property
    def _levels(self) -> tuple[float, ...]:
        return starting_levels(build(self.run.spec(), 0))  # At one seed, in case a plugin's schedule starts at random.

    def _load(self, step: int) -> LanguageModel | None:
        """A damaged checkpoint gives None. An evaluation would train it again, but a probe never trains."""
        model = build(self.run.spec(), self.run.seed, self.corpus.tokenizer.eos)
        damage = ""
        try:
            model.load_state_dict(Checkpoint.of(self.folder, step).tensors("ema"))
        except DamagedFileError as error:
            damage = f"{error} Its probes are left out until it is whole."
        if damage := max(self.distributed.gather(damage)):
            if self.distributed.is_rank_zero:
                self.folder.update_state(unprobed=sorted({*self.folder.state().unprobed, step}))
                self.folder.warn(damage)
            return None
        check_wiring(model.to(self.distributed.device))
        return model.eval().requires_grad_(False)

    def _measure(self, model: LanguageModel, step: int, probe: Probe) -> Series:
        part = registry.recorded("probe", probe.name, probe.plugin_id)
        if not part.plugin and not model.has_built_in_noise():
            return {}
        sharder = Sharder(self.distributed, self.should_stop)
        corpus = self.corpus.evaluated_on(probe.held_out)
        held_out = HeldOut(model, corpus, probe.seed, self._levels, self.micro_batch, sharder, self.should_stop)
        # Hooks do not fire in compiled code.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), seeded(model.device, "probe", probe.seed):
            curves = part.call(model, held_out, options=part.options.model_validate_json(probe.options))
        return _checked(curves, part, step)

    def _store(self, step: int, probe: Probe, series: Series, seconds: float) -> None:
        validation = series.get(VALIDATION_SERIES) if probe.name == DEFAULT_PROBE else None
        record = {
            "step": step,
            "id": probe.id,
            "label": probe.name,
            "probe": probe.name,
            "axis": probe.axis,
            "family": self.run.spec().traits.family,
            "series": series,
            "metrics": {VALIDATION_KEY: fmean(value for _, value in validation)} if validation else {},
            "seconds": seconds,
            "provenance": device_provenance(self.distributed.device),
            "time": time.time(),
        }
        self.folder.write_evaluation((step, probe.id), record)
        self.folder.log(f"Probed step {step} with {probe.name}.")


def _checked(curves: Any, part: Part, step: int) -> Series:
    """Refuses a plugin's curves unless they are finite numbers. In a built-in probe NaN means undefined."""
    shape = f"{definitions([part])} must give {{series: {{x: value}}}}, with a name for each series and plain numbers"
    if not isinstance(curves, Mapping):
        raise InputError(f"{shape}, not a {type(curves).__name__}.")
    series = {}
    for name, points in curves.items():
        try:
            series[name] = sorted((float(x), float(value)) for x, value in points.items())
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise InputError(f"{shape}. Its series {name!r} is not so.") from None
        if not isinstance(name, str):
            raise InputError(f"{shape}. {name!r} is no name.")
        for (x, _), (following, _) in pairwise(series[name]):
            if x == following:
                raise InputError(f"{definitions([part])} gave {name!r} twice at x = {x:g}. Use plain numbers as x.")
        for x, value in series[name]:
            if part.origin and not (math.isfinite(x) and math.isfinite(value)):
                raise InputError(
                    f"{definitions([part])} gave {value:g} for {name!r} at x = {x:g}, at step {step:,}. Leave out a "
                    "point that has no value. The run's other results are kept."
                )
    return series

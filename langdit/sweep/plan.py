"""A sweep as plain data: its runs and comparisons. Reading its results needs no file, corpus or plugin."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from operator import itemgetter
from typing import Self, TypeVar

from langdit.config.adaptive import Round, Until
from langdit.sweep.comparison import Comparison
from langdit.sweep.run import Run
from langdit.values import fingerprint


def _with_samples(run: Run, count: int) -> Run:
    """Steps that only draw curves keep the samples that they had."""
    asked = run.settings["eval.samples"]
    settings = {
        "eval.samples": count,
        "eval.early_samples": min(run.settings.get("eval.early_samples") or asked, asked),
    }
    evaluations = tuple(each.model_copy(update={"samples": count}) for each in run.evaluations)
    return run.model_copy(update={"settings": run.settings | settings, "evaluations": evaluations})


@dataclass(frozen=True, kw_only=True)
class SweepPlan(ABC):
    name: str
    scale: str
    description: str
    seeds: tuple[int, ...]
    """Those that were asked for. Rounds add others."""
    all_comparisons: tuple[Comparison, ...]
    only: frozenset[str] | None = None
    until: Until | None = None
    within_is_a_flag: bool = False
    rounds: tuple[Round, ...] = ()
    seeds_left_out: tuple[int, ...] = ()

    @property
    @abstractmethod
    def planned(self) -> Sequence[Run]:
        """Seed by seed, as the file gives them: whatever `--only` selects and the rounds add."""

    @cached_property
    def described(self) -> dict[str, Run]:
        """One planned run of every variant."""
        return {run.variant: run for run in self.planned}

    @cached_property
    def whole(self) -> Self:
        return self if self.only is None else replace(self, only=None)

    def selects(self, variant: str) -> bool:
        return self.only is None or variant in self.only

    @property
    def comparisons(self) -> tuple[Comparison, ...]:
        return tuple(each for each in self.all_comparisons if all(map(self.selects, each.weights)))

    @cached_property
    def seed_counts(self) -> dict[str, int]:
        """Each variant has the first so many of `all_seeds`."""
        asked = dict.fromkeys(self.described, len(self.seeds))
        return asked | {name: count for each in self.rounds for name, count in each.seeds.items()}

    @cached_property
    def sample_counts(self) -> dict[str, int]:
        asked = {name: run.settings["eval.samples"] for name, run in self.described.items()}
        return asked | {name: count for each in self.rounds for name, count in each.samples.items()}

    @cached_property
    def all_seeds(self) -> tuple[int, ...]:
        """Added seeds count on from the highest, so that no result can have a part in choosing them."""
        added, highest = max(self.seed_counts.values()) - len(self.seeds), max(self.seeds)
        return (*self.seeds, *range(highest + 1, highest + 1 + added))

    @property
    def heading(self) -> str:
        return f"{self.name}, at {self.scale} scale, seeds {', '.join(map(str, self.all_seeds))}"

    def with_parents(self, names: Collection[str]) -> set[str]:
        """Those of these names that are variants, and the variants that they continue from."""
        found = [name for name in names if name in self.described]
        for name in found:
            found += filter(None, [self.described[name].parent_variant])
        return set(found)

    def _at_seed(self, variant: str, seed: int) -> Run:
        run = self.described[variant]
        parent = self._at_seed(run.parent_variant, seed).run_id if run.parent_variant else None
        run_id = fingerprint(run.identity | {"seed": seed})
        return run.model_copy(update={"seed": seed, "run_id": run_id, "parent_run_id": parent})

    @cached_property
    def runs(self) -> list[Run]:
        """Seed by seed, so that a whole ladder exists early."""
        added = [
            self._at_seed(name, seed)
            for place, seed in enumerate(self.all_seeds)
            for name, count in self.seed_counts.items()
            if len(self.seeds) <= place < count
        ]
        grown = {name for each in self.rounds for name in each.samples}
        return [
            _with_samples(run, self.sample_counts[run.variant]) if run.variant in grown else run
            for run in (*self.planned, *added)
            if self.selects(run.variant)
        ]

    def stored(self) -> "StoredLayout":
        shared = {field.name: getattr(self, field.name) for field in fields(SweepPlan)}
        return StoredLayout(**shared, trials=tuple(self.planned))


@dataclass(frozen=True, kw_only=True)
class StoredLayout(SweepPlan):
    trials: tuple[Run, ...]

    @property
    def planned(self) -> Sequence[Run]:
        return self.trials


L = TypeVar("L", bound=SweepPlan)


def distinct_runs(sweeps: Sequence[SweepPlan]) -> list[Run]:
    """One for each identity, with all that is wanted of it. Seed by seed, so that a whole table exists early."""
    placed = ((sweep.all_seeds.index(run.seed), run) for sweep in sweeps for run in sweep.runs)
    alike = defaultdict(list)
    for _, run in sorted(placed, key=itemgetter(0)):
        alike[run.run_id].append(run)
    return [first.model_copy(update={"others": tuple(others)}) for first, *others in alike.values()]

"""The plan of a sweep: its runs and comparisons, as plain data."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, islice
from operator import itemgetter
from typing import Annotated, Self

from pydantic import Field, PlainSerializer

from langdit.config.adaptive import Number, Round, Until
from langdit.registry.plugin import Plugin
from langdit.sweep.comparison import Comparison
from langdit.sweep.outside import OutsideSamples, Scoring, scorings_of
from langdit.sweep.run import FIRST_GENERATION, Run
from langdit.sweep.variants.replacements import changes_with_replacements


@dataclass(frozen=True, kw_only=True)
class SweepPlan:
    """What a sweep file asks for at one scale. A study stores it, and can then be read without the file."""

    name: str
    scale: str
    description: str
    seeds: tuple[int, ...]
    """The seeds that were asked for. Rounds add others."""
    planned: tuple[Run, ...]
    """Every variant at each of `seeds`, whatever `--only` selects and the rounds add or choose."""
    all_comparisons: tuple[Comparison, ...]
    only: Annotated[frozenset[str], PlainSerializer(lambda names: sorted(names))] | None = None
    """The variants that `--only` selects, or None for all."""
    until: Until | None = None
    outside: tuple[OutsideSamples, ...] = ()
    builds_on: tuple[str, ...] = ()
    """The sweeps of the studies that it takes its ladder from."""
    not_taken_over: Annotated[tuple[str, ...], Field(exclude=True)] = ()
    """The keys, such as `tune`, that decide those studies' runs and that its own file lacks."""
    file_hashes: Mapping[str, str] = field(default_factory=dict)
    """The content hashes of the local corpus, tokenizer and scorer, which stand in for files that are gone."""
    plugins: Annotated[tuple[Plugin, ...], Field(exclude=True)] = ()
    """The plugins that workers are sent. A study stores their source with its other files."""

    # A study fills in the rest.
    rounds: tuple[Round, ...] = ()
    generations: Mapping[str, str | None] = field(default_factory=dict)
    """The generation of each run, by its id."""
    seeds_left_out: tuple[int, ...] = ()
    """Other seeds at which the same sweep had results already when the study was made."""

    @cached_property
    def variants(self) -> dict[str, Run]:
        """Every variant by its name, as one of its planned runs. It includes those that `--only` leaves out."""
        return {run.variant: run for run in self.planned}

    @cached_property
    def whole(self) -> Self:
        """The same plan without its `--only`."""
        return self if self.only is None else replace(self, only=None)

    def selects(self, variant: str) -> bool:
        """Whether `--only` includes the variant."""
        return self.only is None or variant in self.only

    @property
    def selected(self) -> dict[str, Run]:
        """Those of `variants` that `--only` includes."""
        return {name: run for name, run in self.variants.items() if self.selects(name)}

    @property
    def comparisons(self) -> tuple[Comparison, ...]:
        """The comparisons among the selected variants."""
        return tuple(each for each in self.all_comparisons if all(map(self.selects, each.weights)))

    @cached_property
    def seed_counts(self) -> dict[str, int]:
        """How many seeds each variant has. They are the first so many of `all_seeds`."""
        counts = dict.fromkeys(self.variants, len(self.seeds))
        for added in self.rounds:
            counts |= added.seeds
        return counts

    @cached_property
    def sample_counts(self) -> dict[str, int]:
        """How many samples each variant's evaluations have, after the rounds."""
        counts = {name: run.settings["eval.samples"] for name, run in self.variants.items()}
        for added in self.rounds:
            counts |= added.samples
        return counts

    @cached_property
    def all_seeds(self) -> tuple[int, ...]:
        """The seeds with those of the rounds, which count on from the highest so that no result can choose them."""
        added = max(self.seed_counts.values()) - len(self.seeds)
        of_searches = {seed for run in self.variants.values() if run.search for seed in run.search.seeds}
        further = (seed for seed in count(max(self.seeds) + 1) if seed not in of_searches)
        return (*self.seeds, *islice(further, added))

    @cached_property
    def tried_values(self) -> dict[str, set[Number]]:
        """The values that each tuned variant has tried or is trying."""
        tried = {name: set(run.search.around(run.search.own)) for name, run in self.variants.items() if run.search}
        for added in self.rounds:
            for name, value in added.tried.items():
                tried[name].add(value)
        return tried

    @cached_property
    def chosen_values(self) -> dict[str, Number]:
        """The best value of each variant whose search has ended."""
        chosen: dict[str, Number] = {}
        for added in self.rounds:
            chosen = {name: value for name, value in chosen.items() if name not in added.retrained} | added.chosen
        return chosen

    def earliest_generation(self, run: Run) -> str:
        """The earliest training of a run that may serve. After `--retrain`, a search takes up no older run."""
        variant = run.tuning_for or run.variant
        return max((added.retrained.get(variant, FIRST_GENERATION) for added in self.rounds), default=FIRST_GENERATION)

    def is_searching(self, variant: str) -> bool:
        """Whether the variant is tuned, and has no best value yet."""
        return variant in self.tried_values and variant not in self.chosen_values

    def with_round(self, added: Round) -> Self:
        """The plan after one more round."""
        return replace(self, rounds=(*self.rounds, added))

    @property
    def versions(self) -> list[Self]:
        """The plan before each round of samples, and as it is now. The evaluations of each are results."""
        return [
            *(replace(self, rounds=self.rounds[:at]) for at, added in enumerate(self.rounds) if added.samples),
            self,
        ]

    @property
    def scorings(self) -> list[Scoring]:
        """Each file of outside samples, under each way in which the variants' samples are scored."""
        runs = [run for run in self.whole.runs_with_awaited if not run.tuning_for and run.seed == self.seeds[0]]
        return scorings_of(self.outside, runs)

    @property
    def heading(self) -> str:
        """The plan's name, scale and seeds, as the title of its output."""
        return f"{self.name}, at {self.scale} scale, seeds {', '.join(map(str, self.all_seeds))}"

    def with_parents(self, names: Collection[str]) -> set[str]:
        """Those of the names that are variants of this plan, and the variants that they continue from."""
        found = set()
        for name in self.variants.keys() & names:
            ancestor: str | None = name
            while ancestor:
                found.add(ancestor)
                ancestor = self.variants[ancestor].parent_variant
        return found

    def awaits(self, run: Run) -> bool:
        """Whether a run of `runs_with_awaited` only stands in for one whose value a search has yet to choose."""
        return not run.tuning_for and self.is_searching(run.variant)

    @cached_property
    def runs(self) -> list[Run]:
        """The selected runs with all that the rounds add, as far as their settings are known."""
        return [run for run in self.runs_with_awaited if not self.awaits(run)]

    @property
    def compared_runs(self) -> list[Run]:
        """Those of `runs` that results rest on, which are all but the searches'."""
        return [run for run in self.runs if not run.tuning_for]

    @cached_property
    def runs_with_awaited(self) -> list[Run]:
        """The searches' runs, and then the others seed by seed, so that a whole ladder exists early.

        A run that waits for its search stands here at the variant's own value, and has no folder.
        """
        runs = list(self.planned)
        for place in range(len(self.seeds), len(self.all_seeds)):
            lacking = [name for name, seeds in self.seed_counts.items() if place < seeds]
            runs += [self._at_seed(name, self.all_seeds[place]) for name in lacking]
        changes = changes_with_replacements(self.variants.values())
        compared = [self._as_in_study(run, changes) for run in runs if self.selects(run.variant)]
        tuning = [
            self._with_generation(run.tuning_run(value, seed))
            for name, run in self.selected.items()
            if run.search
            for value in sorted(self.tried_values[name])
            for seed in run.search.seeds
        ]
        return [*tuning, *compared]

    def _at_seed(self, variant: str, seed: int) -> Run:
        run = self.variants[variant]
        parent = self._at_seed(run.parent_variant, seed).run_id if run.parent_variant else None
        return run.at_seed(seed).model_copy(update={"parent_run_id": parent})

    def _as_in_study(self, run: Run, changes: Mapping[str, str]) -> Run:
        if any(run.variant in added.samples for added in self.rounds):
            run = run.with_samples(self.sample_counts[run.variant])
        if run.variant in self.chosen_values:
            run = run.at_value(self.chosen_values[run.variant])
        return self._with_generation(run.model_copy(update={"change": changes.get(run.variant, run.change)}))

    def _with_generation(self, run: Run) -> Run:
        update = {
            "generation": None if self.awaits(run) else self.generations.get(run.run_id, FIRST_GENERATION),
            "parent_generation": self.generations.get(run.parent_run_id or "", FIRST_GENERATION),
        }
        return run.model_copy(update=update)


def distinct_runs(plans: Sequence[SweepPlan]) -> list[Run]:
    """One run for each identity, with all that the plans ask of it. Searches go first, and the rest seed by seed."""
    placed = [(-1 if run.tuning_for else plan.all_seeds.index(run.seed), run) for plan in plans for run in plan.runs]
    by_id = defaultdict(list)
    for _, run in sorted(placed, key=itemgetter(0)):
        by_id[run.run_id].append(run)
    return [first.model_copy(update={"others": tuple(others)}) for first, *others in by_id.values()]

"""The study that a `sweep run` continues or starts, and how its record changes.

A study fixes the generation of each of its runs. `--retrain` gives its own study new ones, so no other study changes.
"""

import shlex
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from langdit.config.layers import parse_overrides
from langdit.errors import InputError
from langdit.sweep.plan import SweepPlan
from langdit.sweep.planner import select_variants
from langdit.sweep.run import FIRST_GENERATION, Run
from langdit.values import fingerprint
from langdit.workspace.run_folders.folder import timestamp
from langdit.workspace.run_folders.status import run_status
from langdit.workspace.studies.equivalence import (
    NOT_OF_A_STUDY,
    experiment_id,
    selected_work,
    with_probes_of,
    with_rounds_of,
)
from langdit.workspace.studies.record import Request, Study, default_name, unused_id
from langdit.workspace.workspace import Workspace


@dataclass(frozen=True)
class StudyUpdate:
    """What a command will record. Nothing is stored until `save_study`."""

    study: Study
    displaced: Study | None
    """The study that gives up its name to this one, under its new name."""
    former_name: str
    """What the study was called before this command."""


def _selection(plan: SweepPlan) -> set[str]:
    return {key for *_, key in selected_work(plan)}


def _covers(study: Study, whole: Sequence[SweepPlan], asked: Sequence[SweepPlan]) -> bool:
    """Whether the study is the command's experiment, and selects at least the variants that the command does."""
    stored = {plan.name: plan for plan in study.plans}
    experiments = {plan.name: experiment_id(plan) for plan in whole if plan.name in stored}
    if any(experiments.get(name) != experiment_id(plan) for name, plan in stored.items()):
        return False
    return all(plan.name in stored and _selection(plan) <= _selection(stored[plan.name]) for plan in asked)


def _work(plans: Sequence[SweepPlan]) -> set[tuple[str, str, int, str]]:
    return {key for plan in plans for key in selected_work(plan)}


def _options_of(request: Request) -> tuple[object, ...]:
    """The options that choose a study's runs, whatever the order of its `--set`."""
    overrides = request.overrides
    given = parse_overrides(overrides.assignments)
    settings = {key: setting.value for key, setting in given.items() if not key.startswith(NOT_OF_A_STUDY)}
    return overrides.scale, overrides.seeds, overrides.only, settings


def _has_same_command(study: Study, request: Request, asked: Sequence[SweepPlan]) -> bool:
    """Whether the study came from these sweeps and options, whatever the files held then."""
    if study.request is None or [plan.name for plan in study.plans] != [plan.name for plan in asked]:
        return False
    return _options_of(study.request) == _options_of(request)


def _grows_into(study: Study, asked: Sequence[SweepPlan]) -> bool:
    """Whether the asked plans hold all that the study does, with its rounds."""
    if not _work(study.plans) <= _work(asked):
        return False
    by_name = {plan.name: plan for plan in asked}
    return all(len(with_rounds_of(stored, by_name[stored.name]).rounds) == len(stored.rounds) for stored in study.plans)


def _may_be_renamed(study: Study, asked: Sequence[SweepPlan]) -> bool:
    """A new `--name` renames a study only if no user chose its name, and the command adds no other rounds to it."""
    rules = [plan.until for plan in study.plans]
    return not study.is_named and all(plan.until is None or plan.until in rules for plan in asked)


def _study_to_continue(
    studies: Sequence[Study], request: Request, whole: Sequence[SweepPlan], name: str | None, named: Study | None
) -> Study | None:
    """The study that the command continues. `named` is the one that it names, with `--name` or as its sweep."""
    asked = select_variants(whole, request.overrides.only)
    work = _work(asked)
    if named and (_covers(named, whole, asked) or (name and _grows_into(named, asked))):
        return named
    candidates = [study for study in studies if not name or _may_be_renamed(study, asked)]
    same = [study for study in candidates if _covers(study, whole, asked)]
    exactly = [study for study in same if _work(study.plans) == work]
    if exactly or (same and not name):
        rules = [plan.until for plan in asked]
        return max(exactly or same, key=lambda study: [plan.until for plan in study.plans] == rules)
    # The same command on a file that has only gained runs. A named study grows only by its name.
    unnamed = [study for study in candidates if not study.is_named and _has_same_command(study, request, asked)]
    return next((study for study in unnamed if _work(study.plans) != work and _grows_into(study, asked)), None)


def _displaced(named: Study, request: Request, asked: Sequence[SweepPlan]) -> Study:
    """The same command on edited files keeps the name. What they gave before stays, under a name of its own."""
    if named.request is None or not _has_same_command(named, request, asked):
        raise InputError(
            f"--name {named.name}: that is the study of `{named.command}`. Choose another name, or free this one "
            f"with `langdit rm {shlex.quote(named.name)}`."
        )
    name = default_name(named.plans[0].name, named.id)
    return named.model_copy(update={"name": name, "is_named": False, "command": named.request.command(name, False)})


def _new_id(asked: Sequence[SweepPlan], name: str | None, studies: Sequence[Study]) -> str:
    """The id follows from the experiment, so that one command which is given twice at once is one study."""
    study_id = fingerprint({"of": sorted(_work(asked)), "plans": sorted(map(experiment_id, asked)), "name": name})
    return unused_id(study_id, studies)


def _with_selection_of(stored: SweepPlan, plan: SweepPlan) -> SweepPlan:
    """The plan, selecting what the stored one does under the names that those variants have now."""
    if stored.only is None:
        return plan
    kept = _selection(stored)
    names = [name for name in plan.variants if _selection(replace(plan, only=frozenset([name]))) <= kept]
    return replace(plan, only=frozenset(names))


def _seeds_left_out(workspace: Workspace, plan: SweepPlan, studies: Sequence[Study]) -> tuple[int, ...]:
    """The seeds at which other studies have results of the same variants. Picking among those can make any finding."""

    def variant_of(owner: SweepPlan, run: Run) -> tuple[object, ...]:
        sweep = plan.name if owner.name in plan.builds_on else owner.name
        return sweep, owner.scale, owner.variants[run.variant].variant_key, run.search

    own: dict[tuple[object, ...], set[int]] = {}
    for name, run in plan.variants.items():
        own.setdefault(variant_of(plan, run), set()).update(plan.all_seeds[: plan.seed_counts[name]])
    compared = [(other, run) for study in studies for other in study.plans for run in other.compared_runs]
    left_out = [run for other, run in compared if run.seed not in own.get(variant_of(other, run), {run.seed})]
    return tuple(sorted({run.seed for run in left_out if run_status(run, workspace.find_run(run)).eval_keys}))


def _latest_generation(workspace: Workspace, run: Run, parent_generation: str) -> str:
    """Of the run's folders that continue this generation of its parent, the latest. Else that of a new folder."""
    labels = workspace.index.generations(run.run_id)
    fitting = [label.generation for label in labels if label.parent_generation == parent_generation]
    return max(fitting, default=parent_generation)


def with_generations(
    workspace: Workspace, plans: Sequence[SweepPlan], retrained: Collection[str] = ()
) -> list[SweepPlan]:
    """The plans with a generation for every run that has none yet, and a new one for the run ids `retrained`.

    A run that `--only` leaves out becomes part of the study only if it is done now, so that it cannot change later.
    """
    workspace.index.refresh()
    generations = {run_id: each for plan in plans for run_id, each in plan.generations.items()}
    selected_ids = {run.run_id for plan in plans for run in plan.runs}
    earliest = {run.run_id: plan.earliest_generation(run) for plan in plans for run in plan.whole.runs}
    renewed = set(retrained)
    new_generation = timestamp()
    for run in sorted((run for plan in plans for run in plan.whole.runs), key=lambda run: run.first_step):
        is_selected = run.run_id in selected_ids
        parent_generation = generations[run.parent_run_id] if run.parent_run_id else FIRST_GENERATION
        if parent_generation is None:
            generations[run.run_id] = None
        elif run.run_id in renewed or run.parent_run_id in renewed:
            renewed.add(run.run_id)
            generations[run.run_id] = new_generation if is_selected else None
        elif run.run_id not in generations or (is_selected and generations[run.run_id] is None):
            generation = max(_latest_generation(workspace, run, parent_generation), earliest[run.run_id])
            latest = run.model_copy(update={"generation": generation})
            is_part = is_selected or run_status(latest, workspace.find_run(latest)).status == "done"
            generations[run.run_id] = latest.generation if is_part else None
    return [
        replace(plan, generations={run.run_id: generations[run.run_id] for run in plan.whole.runs}) for plan in plans
    ]


def _carried_over(workspace: Workspace, plan: SweepPlan, earlier: Study | None, studies: Sequence[Study]) -> SweepPlan:
    """The plan with the rounds, generations and probes of its own study, or of its command's earlier one."""
    stored = next((each for each in earlier.plans if each.name == plan.name), None) if earlier else None
    if stored is not None:
        plan = replace(with_rounds_of(stored, plan), until=plan.until or stored.until, generations=stored.generations)
    if stored is not None and experiment_id(stored) == experiment_id(plan):
        return replace(with_probes_of(stored, plan), seeds_left_out=stored.seeds_left_out)
    return replace(plan, seeds_left_out=_seeds_left_out(workspace, plan, studies))


def plan_study(
    workspace: Workspace,
    request: Request,
    whole: Sequence[SweepPlan],
    name: str | None,
    resumed: Study | None,
    retrains: bool = False,
) -> StudyUpdate:
    """The study that a command would record.

    `whole` holds its plans without `--only`, `name` is its `--name`, and `resumed` a study that it gave as a sweep.
    If it `retrains`, it may change no other study than the one that it names.
    """
    studies = workspace.studies.all() if workspace.exists else []
    named = resumed
    if name:
        named = workspace.studies.named(name) if workspace.exists else None
    asked = select_variants(whole, request.overrides.only)
    continued = _study_to_continue([] if retrains and name else studies, request, whole, name, named)
    if retrains and resumed and continued and not name and continued.id != resumed.id:
        raise InputError(
            f"--retrain: with these options the command is the study {continued.name}, not {resumed.name}. "
            "Give the name of the study to retrain in, or --name for a new one."
        )
    displaced = None
    if name and named and (continued is None or continued.id != named.id):
        displaced = _displaced(named, request, asked)

    # Here `--only` chooses what to run now, and the study keeps the rest.
    if continued and _work(asked) < _work(continued.plans):
        by_name = {plan.name: plan for plan in whole}
        asked = [_with_selection_of(stored, by_name[stored.name]) for stored in continued.plans]
        only = continued.request.overrides.only if continued.request else None
        request = request.model_copy(update={"overrides": replace(request.overrides, only=only)})

    # After an edit, the same command starts a new study from the rounds of its last one.
    same_command = [study for study in studies if not name and _has_same_command(study, request, asked)]
    earlier = continued or displaced or max(same_command, key=lambda study: study.last_run, default=None)
    plans = [_carried_over(workspace, plan, earlier, studies) for plan in asked]
    if continued is None:
        # A new study reads the latest training of each run, so its searches are judged again on those.
        plans = [
            replace(plan, generations={}, rounds=tuple(added for added in plan.rounds if added.narrows))
            for plan in plans
        ]

    study_id = continued.id if continued else _new_id(asked, name, studies)
    is_named = bool(name or (continued and continued.is_named))
    name = name or (continued.name if continued else default_name(asked[0].name, study_id))
    study = Study(
        id=study_id,
        name=name,
        is_named=is_named,
        created=continued.created if continued else time.time(),
        last_run=time.time(),
        command=request.command(name, is_named),
        plans=tuple(with_generations(workspace, plans)),
        request=request,
    )
    return StudyUpdate(study, displaced, continued.name if continued else name)


def _merged_with_stored(plan: SweepPlan, stored: SweepPlan) -> SweepPlan:
    """The same command may be running twice. Then the one that is ahead decides the rounds."""
    for run_id, generation in plan.generations.items():
        if generation is not None and (stored.generations.get(run_id) or FIRST_GENERATION) > generation:
            raise InputError("another command has just retrained runs of this study. Give this one again.")
    theirs = with_rounds_of(stored, plan).rounds
    if len(theirs) > len(plan.rounds):
        plan = replace(plan, rounds=theirs, generations={**stored.generations, **plan.generations})
    full_seeds = plan.all_seeds[: min(plan.seed_counts.values())]
    return replace(plan, seeds_left_out=tuple(seed for seed in plan.seeds_left_out if seed not in full_seeds))


def save_study(workspace: Workspace, study: Study) -> Study:
    """Stores a study, and gives it as it was stored."""
    with workspace.lock("studies"):
        stored = {plan.name: plan for plan in (workspace.studies.with_id(study.id) or study).plans}
        plans = [_merged_with_stored(plan, stored.get(plan.name, plan)) for plan in study.plans]
        study = study.model_copy(update={"plans": tuple(with_generations(workspace, plans))})
        workspace.studies.write(study)
    return study

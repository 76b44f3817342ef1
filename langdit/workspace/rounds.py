"""The rule of `until` and its rounds, as stored. Every command that opens the same sweep finds them."""

from dataclasses import replace
from itertools import count, takewhile
from typing import Any

from langdit.config.adaptive import Round, Until
from langdit.sweep.plan import L, StoredLayout, SweepPlan
from langdit.values import fingerprint
from langdit.workspace.runs.status import run_status
from langdit.workspace.workspace import Workspace, slug

Start = dict[str, list[Any]]
"""What rounds add to: each variant's key and samples, by its name."""


def _start(sweep: SweepPlan) -> Start:
    return {name: [run.variant_key, run.settings["eval.samples"]] for name, run in sweep.described.items()}


def _prefix(sweep: SweepPlan) -> str:
    asked = fingerprint({"name": sweep.name, "scale": sweep.scale, "seeds": sweep.seeds})
    return f"{slug(sweep.name)}-{slug(sweep.scale)}-{asked}-"


def _folder(sweep: SweepPlan) -> str:
    """The width is no part of its name, so a narrower one goes on from the last."""
    return f"rounds/{_prefix(sweep)}{fingerprint(_start(sweep))}"


def _related(workspace: Workspace, sweep: SweepPlan) -> dict[str, Start]:
    """By folder, the sweep's own record first, and then those from when it had other variants beside these."""
    store, ours, found = workspace.store, _start(sweep), {}
    for name in store.children("rounds") if workspace.exists else ():
        record = store.read_json_if_valid(f"rounds/{name}/start.json") if name.startswith(_prefix(sweep)) else None
        theirs = record["variants"] if record else ours if f"rounds/{name}" == _folder(sweep) else {}
        if (shared := ours.keys() & theirs.keys()) and all(ours[each] == theirs[each] for each in shared):
            found[f"rounds/{name}"] = theirs
    return dict(sorted(found.items(), key=lambda item: item[0] != _folder(sweep)))


def round_folders(workspace: Workspace, sweep: SweepPlan) -> list[str]:
    return list(_related(workspace, sweep))


def _round_file(number: int) -> str:
    return f"round-{number:04d}.json"


def _adapted(added: Round, theirs: Start, ours: Start) -> Round:
    """Without the variants that have gone. A new one gets its peers' samples, as a contrast's sides must be alike."""
    grown = {theirs[name][1]: number for name, number in added.samples.items()}
    samples = {name: grown[number] for name, (_, number) in ours.items() if number in grown}
    seeds = {name: number for name, number in added.seeds.items() if name in ours}
    return added.model_copy(update={"seeds": seeds, "samples": samples})


def with_rounds(workspace: Workspace, sweep: L) -> L:
    store, ours, histories = workspace.store, _start(sweep), []
    for folder, theirs in _related(workspace, sweep).items():
        lost = "That round and the later ones are left out, until `langdit sweep run` has decided it again."
        stored = store.records(folder, r"round-\d+\.json", Round.model_validate, lost)
        names = takewhile(stored.__contains__, map(_round_file, count(1)))
        rounds = (_adapted(stored[name], theirs, ours) for name in names)
        histories.append(tuple(each for each in rounds if each.seeds or each.samples))
    return replace(sweep, rounds=max(histories, key=len, default=()))


def as_far_as_done(workspace: Workspace, sweep: L) -> L:
    """For reading results. Until every run has a round's samples, the sides of a contrast are alike only without it."""
    if not sweep.rounds or not sweep.rounds[-1].samples:
        return sweep
    before = replace(sweep, rounds=sweep.rounds[:-1])

    def done(version: SweepPlan) -> int:
        return sum(run_status(run, workspace.find_run(run)).status == "done" for run in version.whole.runs)

    return before if done(before) > done(sweep) else sweep


def _make_folder(workspace: Workspace, sweep: SweepPlan) -> str:
    workspace.store.create_json(f"{_folder(sweep)}/start.json", {"variants": _start(sweep)})
    return _folder(sweep)


def record_rule(workspace: Workspace, sweep: SweepPlan, rule: Until) -> None:
    workspace.store.write_json(f"{_make_folder(workspace, sweep)}/rule.json", rule.model_dump())


def rule_of(workspace: Workspace, sweep: SweepPlan) -> Until | None:
    """The width is that of --within, or else the one that the sweep last ran under. The caps are its file's."""
    if isinstance(sweep, StoredLayout):
        return sweep.until  # A study has its own.
    stored = (workspace.store.read_json_if_valid(f"{folder}/rule.json") for folder in _related(workspace, sweep))
    last = next(filter(None, stored), None)
    if last is None:
        return sweep.until
    return sweep.until.model_copy(update={"within": last["within"]}) if sweep.until else Until.model_validate(last)


def add_round(workspace: Workspace, sweep: L, added: Round) -> L:
    """Of two commands at once, the first decides the round for both. Rounds that were taken over are copied."""
    folder = _make_folder(workspace, sweep)
    for number, each in enumerate((*sweep.rounds, added), 1):
        workspace.store.create_json(f"{folder}/{_round_file(number)}", each.model_dump(), indent=1)
    return with_rounds(workspace, sweep)

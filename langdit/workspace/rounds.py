"""The rule of `until` and its rounds, as stored. Every command that opens the same sweep finds them."""

from dataclasses import replace

from langdit.spec.growth import Round, Until
from langdit.spec.sweep import Sweep
from langdit.spec.values import fingerprint
from langdit.workspace.standing import standing
from langdit.workspace.store import encode_json
from langdit.workspace.workspace import Workspace, slug


def _folder(sweep: Sweep) -> str:
    """Named by what the rounds add to. The width is no part of it, so a narrower one goes on from the last."""
    start = {variant.name: [variant.key, variant.spec.eval.samples] for variant in sweep.all_variants}
    key = fingerprint({"name": sweep.name, "scale": sweep.scale, "seeds": sweep.seeds, "start": start})
    return f"rounds/{slug(sweep.name)}-{slug(sweep.scale)}-{key}"


def with_rounds(workspace: Workspace, sweep: Sweep) -> Sweep:
    folder, store = _folder(sweep), workspace.store
    names = [name for name in store.files(folder) if name.startswith("round-")] if workspace.exists else []
    rounds = tuple(Round.model_validate(store.read_json(f"{folder}/{name}")) for name in names)
    return replace(sweep, rounds=rounds)


def as_far_as_done(workspace: Workspace, sweep: Sweep) -> Sweep:
    """For reading results. Until every run has a round's samples, the sides of a contrast are alike only without it."""
    if not sweep.rounds or not sweep.rounds[-1].samples:
        return sweep
    before = replace(sweep, rounds=sweep.rounds[:-1])

    def done(version: Sweep) -> int:
        return sum(standing(run, workspace.find_run(run.run_id)).status == "done" for run in version.whole.runs)

    return before if done(before) > done(sweep) else sweep


def record_rule(workspace: Workspace, sweep: Sweep, rule: Until) -> None:
    workspace.store.write_json(f"{_folder(sweep)}/rule.json", rule.model_dump())


def recorded_rule(workspace: Workspace, sweep: Sweep) -> Until | None:
    """The one that the sweep last ran under."""
    stored = workspace.store.find_json(f"{_folder(sweep)}/rule.json")
    return Until.model_validate(stored) if stored else None


def add_round(workspace: Workspace, sweep: Sweep, added: Round) -> Sweep:
    """Of two commands at once, the first decides the round for both."""
    path = f"{_folder(sweep)}/round-{len(sweep.rounds) + 1:04d}.json"
    workspace.store.create(path, encode_json(added.model_dump(), indent=1))
    return with_rounds(workspace, sweep)

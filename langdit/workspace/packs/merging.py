"""Merges the runs of a pack into a workspace, by their identities. It only ever adds files.

Two trainings of one identity may differ by rounding, and a folder must not hold a mixture of both. So a run that the
workspace has gains the pack's results only if all that both have is equal to the last digit.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from langdit.registry.plugin import STORED_FILES
from langdit.sweep.run import FIRST_GENERATION, Run
from langdit.workspace.packs.reading import Pack
from langdit.workspace.run_folders.folder import MANIFEST, OWN_FILE, RunFolder
from langdit.workspace.stores.base import Store
from langdit.workspace.studies.record import Study
from langdit.workspace.workspace import Workspace

_LOSS = "train/loss"


@dataclass
class Merged:
    """What became of a pack's runs."""

    added: int = 0
    agreed: int = 0
    not_taken: dict[str, str] = field(default_factory=dict)
    """By the run's label, why the pack's results for it were left out."""
    other_commits: dict[str, str] = field(default_factory=dict)
    """For each commit at which the pack's runs read a hub data set, the other one that the workspace keeps to."""


def with_own_generations(workspace: Workspace, study: Study) -> Study:
    """The study, reading the workspace's training of each run that it has. Else a later one in a pack would win."""
    workspace.index.refresh()
    chosen: dict[str, str] = {}
    for run, *_ in study.requests:
        assert run.generation is not None
        parent = chosen.get(run.parent_run_id or "", FIRST_GENERATION)
        own = [each.generation for each in workspace.index.generations(run.run_id) if each.parent_generation == parent]
        chosen[run.run_id] = run.generation if run.generation in own else max(own, default=max(run.generation, parent))
    plans = [
        replace(plan, generations={run.run_id: chosen.get(run.run_id) for run in plan.whole.runs})
        for plan in study.plans
    ]
    return study.model_copy(update={"plans": tuple(plans)})


def _figures(folder: RunFolder) -> Iterator[tuple[tuple[object, ...], str, Any]]:
    """A run's results, each with a key and with words for a message. The most telling come first."""
    for step, name in sorted(folder.eval_keys(), key=lambda key: (-key[0], key[1])):
        record = folder.evaluation((step, name))
        for figure, value in (record["metrics"] | record.get("series", {})).items():
            yield (step, name, figure), f"{figure} at step {step:,}", value
    for entry in folder.journal.read():
        yield (entry["step"], _LOSS), f"the loss at step {entry['step']:,}", entry["values"].get(_LOSS)
    for step in folder.checkpoint_steps():
        if manifest := folder.store.read_json_if_valid(f"{folder.checkpoint_path(step)}/{MANIFEST}"):
            yield (step, "weights"), f"the weights at step {step:,}", manifest["files"].get("ema.safetensors")
    if diverged_at := folder.state().diverged_at:
        yield ("diverged",), "the step at which it diverged", diverged_at


def _shown(value: float, other: float) -> str:
    """A number with enough digits to tell it from the other."""
    return f"{value:.5g}" if not math.isclose(value, other, rel_tol=1e-3) else repr(value)


def _difference(ours: RunFolder, theirs: RunFolder) -> str | None:
    """Why two folders cannot be taken for one training, or None if they can."""
    own = {key: value for key, _, value in _figures(ours)}
    packed = list(_figures(theirs))
    shared = [(words, own[key], value) for key, words, value in packed if key in own]
    for words, here, there in shared:
        if repr(here) != repr(there):  # So that NaN equals NaN.
            if isinstance(here, int | float) and isinstance(there, int | float):
                return f"{words} is {_shown(here, there)} here, and {_shown(there, here)} in the pack"
            return f"there is a difference in {words}"
    if own and packed and not shared:
        return "the two have no result in common that would show them to be one training"
    if own and packed and (ours.state().diverged_at is None) != (theirs.state().diverged_at is None):
        return "just one of the two has diverged"
    return None


def _copy(source: Store, path: str, target: Store, target_path: str) -> None:
    with target.writing(target_path) as file:
        source.download(path, file)


def _add_files(theirs: RunFolder, ours: RunFolder, kind: str) -> None:
    """Copies the files of one kind that our folder lacks. A manifest comes after its files."""
    own = ours.store.files(f"{ours.path}/{kind}")
    whole = tuple(name.removesuffix(MANIFEST) for name in own if name.endswith(MANIFEST))
    names = [name for name in theirs.store.files(f"{theirs.path}/{kind}") if OWN_FILE.fullmatch(f"{kind}/{name}")]
    # What a killed command left of a checkpoint counts for nothing.
    new = [name for name in names if not name.startswith(whole) and (name not in own or kind == "checkpoints")]
    for name in sorted(new, key=lambda name: name.endswith(MANIFEST)):
        _copy(theirs.store, f"{theirs.path}/{kind}/{name}", ours.store, f"{ours.path}/{kind}/{name}")


def _furthest_step(folder: RunFolder) -> int:
    state = folder.state()
    steps = [*folder.checkpoint_steps(), *(step for step, _ in folder.eval_keys())]
    return max([state.reached or 0, state.diverged_at or 0, *steps])


def _take(theirs: RunFolder, ours: RunFolder) -> None:
    """Adds what our folder lacks. Evaluations come last, so a run that counts as done is whole even after a kill."""
    state = theirs.state()
    own = ours.state()
    goes_further = _furthest_step(theirs) > _furthest_step(ours)
    if goes_further or not own.attempts:
        attempts = [*own.attempts, *(each for each in state.attempts if each not in own.attempts)]
        outcome = state.model_dump(include={"fault", "cause", "diverged_at"})
        ours.update_state(attempts=attempts, reached=own.reached or 0, **outcome)
    ours.journal.extend(theirs.journal.read())
    for kind in ("packed", "stages", "checkpoints", "evaluations"):
        _add_files(theirs, ours, kind)
    if ours.state().reached is not None and (state.reached or 0) > (own.reached or 0):
        ours.update_state(reached=state.reached)


def _merge_run(workspace: Workspace, requests: Sequence[Run], theirs: RunFolder) -> str | None:
    """Gives why the pack's run is not taken, or None once it is."""
    run = requests[0]
    with workspace.lock(run.run_id):
        ours = workspace.make_run(run)
        if difference := _difference(ours, theirs):
            return difference
        ours.protect(step for each in requests for step in each.kept_steps)
        _take(theirs, ours)
    return None


def _add_shared_files(workspace: Workspace, pack: Pack, merged: Merged) -> None:
    study = pack.study
    for path in study.shared_documents:
        if (packed := pack.store.find_json(path)) is not None:
            own = workspace.store.create_json(path, packed)
            if own.get("commit") != packed.get("commit"):
                merged.other_commits[packed["commit"]] = own["commit"]
    lacking = set(pack.store.files(STORED_FILES)).difference(workspace.store.files(STORED_FILES))
    for file in {file.sha256: file for file in (*study.input_files, *study.outside_files)}.values():
        if file.sha256 in lacking:
            _copy(pack.store, file.stored_at, workspace.store, file.stored_at)


def merge_runs(workspace: Workspace, pack: Pack, study: Study) -> Merged:
    """Adds the pack's runs and files to the workspace. `study` is the pack's, from `with_own_generations`."""
    merged = Merged()
    _add_shared_files(workspace, pack, merged)
    packed = {run.run_id: pack.workspace.find_run(run) for run, *_ in pack.study.requests}
    left_out = set()
    for requests in study.requests:
        run = requests[0]
        theirs = packed[run.run_id]
        if theirs is None:
            continue
        was_here = workspace.find_run(run) is not None
        if run.parent_run_id in left_out:
            reason: str | None = f"it continues {run.parent_variant}, which differs"
        else:
            reason = _merge_run(workspace, requests, theirs)
        if reason:
            left_out.add(run.run_id)
            merged.not_taken[run.label] = reason
        elif was_here:
            merged.agreed += 1
        else:
            merged.added += 1
    return merged

"""Finds a study's local corpus, tokenizer or scorer again, at any path that has the same contents."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from langdit.config.source_files import SourceFiles, is_placeholder
from langdit.errors import InputError
from langdit.files import file_digest, user_path
from langdit.sweep.inputs import LocalInput, is_here, local_inputs
from langdit.sweep.plan import SweepPlan
from langdit.text import listed
from langdit.workspace.studies.record import Study


def _inputs_of(plans: Sequence[SweepPlan]) -> list[LocalInput]:
    return local_inputs(run for plan in plans for run in plan.variants.values())


def _candidates(wanted: LocalInput, offered: Sequence[str], studies: Sequence[Study]) -> Iterator[str]:
    """The paths that the user gave, its name in this folder, and where other studies have it."""
    yield from offered
    if is_placeholder(wanted.location):
        yield str(user_path(f"./{Path(wanted.location).name}"))
        for study in studies:
            yield from (each.location for each in _inputs_of(study.plans) if each.content_hash == wanted.content_hash)


def find_moved_inputs(
    plans: Sequence[SweepPlan], sources: SourceFiles, offered: Sequence[str], studies: Sequence[Study]
) -> bool:
    """Notes in `sources` where the plans' missing inputs are, and gives whether it found any.

    `offered` are the paths of `--input`. One that has the contents of no input is refused.
    """
    paths = [str(user_path(path)) for path in offered]
    remembered = {key: value for plan in plans for key, value in plan.file_hashes.items()}
    inputs = _inputs_of(plans)
    found = {}
    for wanted in (each for each in inputs if not is_here(each.location)):
        fitting = (path for path in _candidates(wanted, paths, studies) if wanted.is_at(path, remembered))
        if path := next(fitting, None):
            found[wanted.location] = path
    outside = {samples.file.sha256: samples.file.path for plan in plans for samples in plan.outside}
    for path in paths:
        if path in found.values() or any(each.is_at(path, remembered) for each in inputs):
            continue
        if not is_here(path):
            raise InputError(f"--input: there is no {path}.")
        if outside and Path(path).is_file() and (digest := file_digest(Path(path))) in outside:
            found[outside[digest]] = path
            continue
        known = listed(list(dict.fromkeys(map(str, inputs)))) if inputs else "no local corpus, tokenizer or scorer"
        raise InputError(f"--input: {path} has other contents than anything that the study reads. It reads {known}.")
    found = {old: new for old, new in found.items() if old != new}
    sources.moved = {old: found.get(new, new) for old, new in sources.moved.items()} | found
    return bool(found)


def refuse_other_inputs(study: Study, plans: Sequence[SweepPlan]) -> None:
    """Refuses a `--set` that gives other contents for what a pack did not bring. All would be trained anew on those."""
    stored = _inputs_of(study.plans)
    lacking = {each.setting: each for each in stored if is_placeholder(each.location)}
    known = {each.content_hash.partition("+")[0] for each in stored}
    for given in _inputs_of(plans):
        if given.setting in lacking and given.content_hash.partition("+")[0] not in known:
            raise InputError(
                f"{given.location} has other contents than {study.name}'s {lacking[given.setting]}. Give a path with "
                "the same contents, or add --name to make a new study with this one."
            )

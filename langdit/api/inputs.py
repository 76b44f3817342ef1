"""Finds a study's local corpus, tokenizer or scorer again, at any path that has the same contents."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from langdit.config.source_files import is_placeholder
from langdit.errors import InputError
from langdit.files import file_digest, user_path
from langdit.sweep.inputs import LocalInput, is_here, local_inputs
from langdit.sweep.plan import SweepPlan
from langdit.text import listed
from langdit.workspace.studies.record import Study


def _inputs_of(plans: Sequence[SweepPlan]) -> list[LocalInput]:
    return local_inputs(run for plan in plans for run in plan.variants.values())


def _likely_places(wanted: LocalInput, studies: Sequence[Study]) -> Iterator[str]:
    """For an input that a pack did not bring: its name in this folder, and where other studies have it."""
    if is_placeholder(wanted.location):
        yield str(user_path(f"./{Path(wanted.location).name}"))
        for study in studies:
            yield from (each.location for each in _inputs_of(study.plans) if each.content_hash == wanted.content_hash)


def find_moved_inputs(
    plans: Sequence[SweepPlan], hints: Mapping[str, str], offered: Sequence[str], studies: Sequence[Study]
) -> dict[str, str]:
    """For each of the plans' inputs that is not here, a path with the same contents, if there is one.

    `hints` is what this gave last time, and `offered` are the paths of `--input`. One that fits no input is refused.
    """
    paths = [str(user_path(path)) for path in offered]
    remembered = {key: value for plan in plans for key, value in plan.file_hashes.items()}
    inputs = _inputs_of(plans)
    found = {}
    for wanted in (each for each in inputs if not is_here(each.location)):
        candidates = chain(paths, filter(None, [hints.get(wanted.location)]), _likely_places(wanted, studies))
        if path := next((each for each in candidates if wanted.is_at(each, remembered)), None):
            found[wanted.location] = path
    outside = {samples.file.sha256: samples.file.path for plan in plans for samples in plan.outside}
    for path in paths:
        if not is_here(path):
            raise InputError(f"--input: there is no {path}.")
        if any(each.is_at(path, remembered) for each in inputs):
            continue
        if not (outside and Path(path).is_file() and (digest := file_digest(Path(path))) in outside):
            known = listed(list(dict.fromkeys(map(str, inputs)))) if inputs else "no local corpus, tokenizer or scorer"
            raise InputError(
                f"--input: {path} has other contents than anything that the study reads. It reads {known}."
            )
        found[outside[digest]] = path
    return found


def refuse_other_inputs(study: Study, plans: Sequence[SweepPlan]) -> None:
    """Refuses a `--set` that gives other contents for what a pack did not bring. All would be trained anew on those."""
    stored = _inputs_of(study.plans)
    moved = study.request.sources.moved if study.request else {}
    places = {new: old for old, new in moved.items()}
    lacking = {each.setting: each for each in stored if is_placeholder(places.get(each.location, each.location))}
    known = {each.content_hash.partition("+")[0] for each in stored}
    for given in _inputs_of(plans):
        if given.setting in lacking and given.content_hash.partition("+")[0] not in known:
            raise InputError(
                f"{given.location} has other contents than {study.name}'s {lacking[given.setting]}. Give a path with "
                "the same contents, or add --name to make a new study with this one."
            )

"""Which files of a folder or archive are read."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from langdit.config.corpus.files import ARCHIVES, CorpusFile, files_under, format_of, matches, plain_suffix
from langdit.config.corpus.splits import TRAIN, card_splits, named_splits, one_split
from langdit.config.corpus.token_file import TOKEN_TYPES
from langdit.config.settings import DataSettings
from langdit.errors import InputError

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.|$)|~\$", re.IGNORECASE)
Warn = Callable[[str], None]


@dataclass(frozen=True)
class Selection:
    """The files that a source gives, in the order of reading."""

    listed: list[CorpusFile]
    """Of a saved dictionary of data sets, these are the shards of every split."""
    is_narrowed: bool = False
    """Whether other splits or caches of the same format lie beside them."""
    warnings: list[str] = field(default_factory=list)

    def files(self, split: str) -> list[CorpusFile]:
        """The files to read."""
        saved: dict[str, list[CorpusFile]] = {}
        for file in self.listed:
            if file.split:
                saved.setdefault(file.split, []).append(file)
        chosen = {file.path for file in one_split(saved, split)} if saved else set()
        return [file for file in self.listed if file.split is None or file.path in chosen]


def _saved_shards(files: Sequence[CorpusFile]) -> list[CorpusFile]:
    """The shards that `save_to_disk` lists in state.json, since caches and older shards may lie beside them."""
    by_path = {file.path: file for file in files}
    shards = []
    for folder in dict.fromkeys(path.parent for path in by_path if path.suffix == ".arrow"):
        if state := by_path.get(folder / "state.json"):
            with state.open_text() as text:
                paths = [folder / entry["filename"] for entry in json.load(text)["_data_files"]]
            split = folder.name if folder.parent / "dataset_dict.json" in by_path else None
            shards += [replace(by_path.get(path) or CorpusFile.at(path), split=split) for path in paths]
    return shards


def _group(file: CorpusFile) -> int:
    """A folder gives the first group that it has, so that a download beside its unpacked files is not read twice."""
    suffix = plain_suffix(file.path)
    is_table_or_text = format_of(file.path) not in (None, *ARCHIVES)
    groups = [
        is_table_or_text and suffix != ".arrow" and file.path.suffix.lower() in (suffix, ".gz"),
        is_table_or_text,
        not re.fullmatch(r"\.[a-z][a-z0-9]*", suffix),  # No suffix, or a numbered one.
        format_of(file.path) in ARCHIVES,
        suffix == ".bin",
        suffix == ".npy",
        True,
    ]
    return groups.index(True)


def _by_name(files: Sequence[CorpusFile], root: Path | None = None) -> dict[str, CorpusFile]:
    root = root or Path(os.path.commonpath([file.path.parent for file in files]))
    return {file.path.relative_to(root).as_posix(): file for file in files}


def _count(files: Sequence[CorpusFile]) -> str:
    return f"{len(files):,} file(s), such as {files[0].path},"


def _of_named_split(files: list[CorpusFile], asked: str, warn: Warn) -> list[CorpusFile]:
    """The files of a split, as their names show it."""
    splits = named_splits(_by_name(files), asked)
    named = {file.path: file for split in splits.values() for file in split}
    unnamed = [file for file in files if file.path not in named]
    if not splits and asked != TRAIN:
        warn(f"data.split: no file's name shows a split, so all are read, and not just '{asked}'.")
        return files
    if asked == TRAIN:
        others = [file for split, own in splits.items() if split != TRAIN for file in own]
        # In a folder of books, "test" may be just a word in a title.
        are_few = len(named) < len(unnamed) and _size(named.values()) < _size(unnamed)
        if not others or are_few or (len(splits) == 1 and not unnamed):
            return files
        if TRAIN not in splits and unnamed:
            warn(f"{_count(others)} are named like a test or validation split, and are not read.")
            return unnamed
    if unnamed:
        warn(f"{_count(unnamed)} belong to no split, and are not read.")
    return one_split(splits, asked)


def _size(files: Iterable[CorpusFile]) -> int:
    return sum(file.size for file in files)


def _of_config_and_split(
    files: list[CorpusFile], found: Mapping[Path, CorpusFile], data: DataSettings, warn: Warn
) -> list[CorpusFile]:
    """The files of `data.config` and `data.split`: as a data set card lists them, or else by their names."""
    shared = Path(os.path.commonpath([file.path.parent for file in files]))
    for folder in (shared, *shared.parents):
        card = found.get(folder / "README.md")
        if card and (splits := card_splits(card, _by_name(files, folder), data.config, data.split)):
            return one_split(splits, data.split)
    if data.config:
        in_its_folder = [file for file in files if data.config in file.path.parent.parts]
        if not in_its_folder:
            warn(f"data.config: no folder is called '{data.config}', so it has no effect.")
        files = in_its_folder or files
    # The caches of `datasets` and of the hub keep each build or commit in a folder of its own.
    builds = {file.path.parent for file in files if file.path.with_name("dataset_info.json") in found}
    builds |= {each for file in files for each in file.path.parents if each.match(f"snapshots/{'?' * 40}")}
    if len(builds) > 1:
        raise InputError(
            f"data.source: {shared} holds several data sets or versions, such as {min(builds)} and {max(builds)}. "
            "Give one of those folders, or data.config."
        )
    return _of_named_split(files, data.split, warn)


def _candidates(files: list[CorpusFile], data: DataSettings) -> list[CorpusFile]:
    """The files of the first group that could hold the split."""
    # nanoGPT leaves the text beside its tokens.
    may_be_tokens = [file for file in files if format_of(file.path) in (None, *ARCHIVES)]
    files = may_be_tokens if may_be_tokens and data.format in TOKEN_TYPES else files
    first = min((_group(file) for file in files if file.size), default=0)
    group = [file for file in files if _group(file) == first]
    if 0 < len(group) < len(files):  # The training split may be packed where the small test split is not.
        splits = named_splits(_by_name(files), data.split)
        others = {file.path for split, own in splits.items() if split != data.split for file in own}
        if data.split in splits and all(file.path in others for file in group):
            return _candidates([file for file in files if _group(file) != first], data)
    return group


def select_files(found: Sequence[CorpusFile], data: DataSettings, may_have_splits: bool = True) -> Selection:
    """Chooses among the files of a folder or archive: by their format, and then by `data.config` and `data.split`."""
    files = sorted((file for file in found if not _ABOUT_THE_DATA.match(file.path.name)), key=lambda file: file.path)
    if shards := _saved_shards(files):
        return Selection(shards)
    chosen = group = _candidates(files, data)
    warnings: list[str] = []
    if may_have_splits and (len(group) > 1 or (group and (data.split != TRAIN or data.config))):
        uncached = [file for file in group if not file.path.match("cache-*.arrow")] or group
        chosen = _of_config_and_split(uncached, {file.path: file for file in found}, data, warnings.append)
    grouped = {file.path for file in group}
    if skipped := [file for file in files if file.size and file.path not in grouped]:
        warnings.append(f"{_count(skipped)} are of another kind than the corpus, and are not read.")
    advised = [f"{warning} A glob as data.source reads just what it matches." for warning in warnings]
    return Selection(sorted(chosen, key=lambda file: file.path), len(chosen) < len(group), advised)


def mixed_split_warnings(files: Sequence[CorpusFile], asked: str) -> list[str]:
    """Warns if some of several files are named as another split, as when a glob matches them all."""
    splits = named_splits(_by_name(files), asked) if len(files) > 1 else {}
    others = [file for split, own in splits.items() if split != asked for file in own]
    if not others or (asked != TRAIN and len(splits) == 1):
        return []
    return [f"{_count(others)} are named like another split than '{asked}', but are read."]


def select_source(data: DataSettings) -> Selection:
    """The files of a local `data.source`. An archive is one of them."""
    path = Path(data.source)
    if path.is_dir():
        return select_files(files_under(path), data)
    return Selection([CorpusFile.at(each) for each in ([path] if path.is_file() else matches(path))])

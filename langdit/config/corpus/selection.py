"""Which files of a folder or archive are read."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from langdit.config.corpus.files import ARCHIVES, CorpusFile, files_under, format_of, matches, plain_suffix
from langdit.config.corpus.splits import TRAIN, card_splits, named_splits, one_split
from langdit.config.corpus.token_file import TOKEN_TYPES
from langdit.config.settings import DataSettings

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.|$)|~\$", re.IGNORECASE)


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


def _of_named_split(files: list[CorpusFile], asked: str) -> tuple[list[CorpusFile], list[str]]:
    """The files of a split, as their names show it, and warnings."""
    splits = named_splits(_by_name(files), asked)
    named = {file.path: file for split in splits.values() for file in split}
    unnamed = [file for file in files if file.path not in named]
    if not splits and asked != TRAIN:
        return files, [f"data.split: no file's name shows a split, so all are read, and not just '{asked}'."]
    if asked == TRAIN:
        others = [file for split, own in splits.items() if split != TRAIN for file in own]
        if not others or (len(splits) == 1 and not unnamed):
            return files, []
        # In a folder of books, "test" may be just a word in a title.
        if len(named) < len(unnamed) and sum(file.size for file in named.values()) < sum(file.size for file in unnamed):
            return files, []
        if TRAIN not in splits and unnamed:
            return unnamed, [f"{_count(others)} are named like a test or validation split, and are not read."]
    warnings = [f"{_count(unnamed)} belong to no split, and are not read."] if unnamed else []
    return one_split(splits, asked), warnings


def select_files(found: Sequence[CorpusFile], data: DataSettings) -> Selection:
    """Chooses among the files of a folder or archive: by their format, and then by `data.config` and `data.split`."""
    files = sorted((file for file in found if not _ABOUT_THE_DATA.match(file.path.name)), key=lambda file: file.path)
    if shards := _saved_shards(files):
        return Selection(shards)
    # nanoGPT leaves the text beside its tokens.
    may_be_tokens = [file for file in files if format_of(file.path) in (None, *ARCHIVES)]
    candidates = may_be_tokens if may_be_tokens and data.format in TOKEN_TYPES else files
    first = min(map(_group, candidates), default=0)
    group = [file for file in candidates if _group(file) == first]
    grouped = {file.path for file in group}
    skipped = [file for file in files if file.path not in grouped]
    chosen = [file for file in group if not file.path.match("cache-*.arrow")] or group
    warnings: list[str] = []
    if len(chosen) > 1 or (chosen and (data.split != TRAIN or data.config)):
        everything = _by_name(found)
        card = everything.get("README.md")
        splits = card_splits(card, _by_name(chosen, card.path.parent), data.config, data.split) if card else {}
        chosen, warnings = (one_split(splits, data.split), []) if splits else _of_named_split(chosen, data.split)
    if skipped:
        warnings.append(f"{_count(skipped)} are of another kind than the corpus, and are not read.")
    advised = [f"{warning} A glob as data.source reads just what it matches." for warning in warnings]
    return Selection(sorted(chosen, key=lambda file: file.path), len(chosen) < len(group), advised)


def mixed_split_warnings(files: Sequence[CorpusFile], asked: str) -> list[str]:
    """Warns if the files that are read are named as several splits, as when a glob matches them all."""
    splits = named_splits(_by_name(files), asked) if len(files) > 1 else {}
    others = [file for split, own in splits.items() if split != asked for file in own]
    if not others or (len(splits) == 1 and len(others) == len(files)):
        return []
    return [f"{_count(others)} are named like another split than '{asked}', but are read with the rest."]


def select_source(data: DataSettings) -> Selection:
    """The files of a local `data.source`. An archive is one of them."""
    path = Path(data.source)
    if path.is_dir():
        return select_files(files_under(path), data)
    return Selection([CorpusFile.at(each) for each in ([path] if path.is_file() else matches(path))])

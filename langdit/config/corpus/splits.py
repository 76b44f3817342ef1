"""Which files of a folder are which split, by the conventions and data set cards that `datasets` defines.

Its own resolver is not used, because that cannot look into nested archives, linked folders or names with brackets.
"""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import Any

from langdit.config.corpus.files import CorpusFile
from langdit.errors import InputError, first_line, suggest

TRAIN = "train"
_MORE_WORDS = {"validation": ["heldout", "holdout", "held_out", "held-out", "devset", "valset", "validset"]}
Files = Mapping[str, CorpusFile]
"""Files by their paths within a folder."""
Splits = dict[str, list[CorpusFile]]


def _matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    from fsspec.utils import glob_translate

    expression = re.compile("|".join(map(glob_translate, patterns)), re.IGNORECASE)
    return [name for name in names if expression.match(name)]


def _keywords() -> dict[str, list[str]]:
    """The words that name each of the three usual splits."""
    from datasets.data_files import SPLIT_KEYWORDS

    return {str(split): [*words, f"{split}set", *_MORE_WORDS.get(split, ())] for split, words in SPLIT_KEYWORDS.items()}


def _assign(files: Files, keywords: Mapping[str, list[str]], levels: Iterable[list[str]]) -> Splits:
    """Gives each file to the first split that one of the levels' patterns finds in its path."""
    from datasets.data_files import NON_WORDS_CHARS

    unassigned = dict(files)
    splits: Splits = {}
    for templates in levels:
        for split, words in keywords.items():
            patterns = [template.format(keyword=word, sep=NON_WORDS_CHARS) for template in templates for word in words]
            for name in _matching(unassigned, patterns):
                splits.setdefault(split, []).append(unassigned.pop(name))
    return splits


def named_splits(files: Files, asked: str) -> Splits:
    """The splits that the names of folders and files show. Any word in them can be the `asked` split."""
    from datasets.data_files import KEYWORDS_IN_DIR_NAME_BASE_PATTERNS as IN_FOLDERS
    from datasets.data_files import KEYWORDS_IN_FILENAME_BASE_PATTERNS

    in_files = [*KEYWORDS_IN_FILENAME_BASE_PATTERNS, "**/{keyword}"]
    keywords = _keywords() if asked in _keywords() else {asked: [asked]} | _keywords()
    # The words that all names start with, as in `llm-training-data-test.arrow`, name the corpus and no split.
    shared = re.sub(r"[^-._ /]*$", "", os.path.commonprefix(list(files)))  # noqa: RUF071
    for named in ({name.removeprefix(shared): file for name, file in files.items()}, files):
        by_folders = len(_assign(named, keywords, [IN_FOLDERS])) > 1
        if splits := _assign(named, keywords, [IN_FOLDERS, in_files] if by_folders else [in_files, IN_FOLDERS]):
            break
    return splits


def _splits_of_config(files: Files, config: Mapping[str, Any], asked: str) -> Splits:
    from datasets.data_files import sanitize_patterns

    splits: Splits = {}
    for split, patterns in sanitize_patterns(config.get("data_files", "**")).items():
        names = _matching(files, [posixpath.normpath(f"./{config.get('data_dir', '')}/{each}") for each in patterns])
        if names:
            own = {name: files[name] for name in names}
            by_name = {} if "data_files" in config else named_splits(own, asked)
            splits |= by_name or {split: list(own.values())}
    return splits


def card_splits(card: CorpusFile, files: Files, config: str | None, asked: str) -> Splits:
    """The splits that a data set card lists for a configuration. Only what has been downloaded counts."""
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    with card.open() as raw:
        content = raw.read().decode("utf-8-sig", errors="replace")
    if not re.search(r"^configs:", content, re.MULTILINE):
        return {}
    try:
        listed = MetadataConfigs.from_dataset_card_data(DatasetCard(content).data)
        default = listed.get_default_config_name()
    except Exception as error:  # Those of YAML, and of both libraries.
        raise InputError(f"{card.path}: cannot read its `configs` ({first_line(error)}).") from None
    present = {str(name): found for name, each in listed.items() if (found := _splits_of_config(files, each, asked))}
    if not present:
        return {}
    chosen = config or (next(iter(present)) if len(present) == 1 else default)
    if chosen not in present:
        problem = f"has no files of the configuration '{config}'" if config else "has several configurations"
        raise InputError(f"data.config: {card.path.parent} {problem}. {suggest(config or '', present)}")
    return present[chosen]


def one_split(splits: Splits, asked: str) -> list[CorpusFile]:
    """The files of the split that `data.split` names. `val` also means `validation`, and the like."""
    synonyms = next((words for words in _keywords().values() if asked in words), [])
    for name in (asked, *synonyms):
        if name in splits:
            return splits[name]
    raise InputError(f"data.split: the corpus has no split '{asked}'. {suggest(asked, splits)}")

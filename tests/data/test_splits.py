"""Which files of a folder or archive are read. Each file holds its own name, so the documents show the choice."""

import shutil

import pandas as pd
import pytest

from langdit.config.settings import DataSettings
from langdit.data.readers import DocumentReader
from langdit.data.sources import documents
from langdit.data.tokenizer import ByteTokenizer
from langdit.errors import InputError

CARD = """---
configs:
- config_name: small
  data_files:
  - {split: train, path: small/a-*}
  - {split: unlabelled, path: small/b-*}
- config_name: large
  data_dir: large
---
"""
HUB = ["small/a-0.txt", "small/b-0.txt", "large/train.txt", "large/test.txt"]


def write(folder, names, card=None):
    for name in names:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".parquet":
            pd.DataFrame({"text": [name]}).to_parquet(path)
        else:
            path.write_text(name)
    if card:
        (folder / "README.md").write_text(card)
    return folder


def read(source, **settings):
    warnings = []
    data = DataSettings(source=str(source), **settings)
    return list(documents(DocumentReader(data, ByteTokenizer(), warnings.append))), " ".join(warnings)


@pytest.mark.parametrize("archive", [None, "zip", "gztar"])
@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        ("data/train-00000-of-00001.parquet", "data/validation-00000-of-00001.parquet", "data/test-0.parquet"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("Train.txt", "VAL.txt", "Test.txt"),
        ("train", "dev", "test"),
        ("trainset.txt", "devset.txt", "testset.txt"),
        ("training-monolingual/news.en-1-of-2", "heldout-monolingual/news.en-0-of-2", "test/news.en-2-of-2"),
        ("llm-training-data-train.txt", "llm-training-data-validation.txt", "llm-training-data-test.txt"),
        ("train/test drive.txt", "valid/a.txt", "test/night train.txt"),
        ("train_test_split/train.txt", "train_test_split/val.txt", "train_test_split/test.txt"),
    ],
)
def test_only_the_named_split_is_read(train, validation, test, archive, tmp_path):
    source = write(tmp_path / "my [test] data", [train, validation, test])
    if archive:
        source = shutil.make_archive(tmp_path / "packed", archive, tmp_path, source.name)
    assert read(source) == ([train], "")
    assert read(source, split="validation") == ([validation], "")
    assert read(source, split="val") == ([validation], "")
    assert read(source, split="test") == ([test], "")
    with pytest.raises(InputError, match=r"no split 'tset'\. Did you mean 'test'"):
        read(source, split="tset")


def test_a_downloaded_folder_gives_what_datasets_loads_from_it(tmp_path):
    import datasets

    folder = write(tmp_path / "hub", HUB, CARD)
    for config, split in (("small", "train"), ("small", "unlabelled"), ("large", "train"), ("large", "test")):
        loaded = datasets.load_dataset(str(folder), config, split=split, streaming=True, cache_dir=tmp_path / "cache")
        assert read(folder, config=config, split=split) == ([row["text"] for row in loaded], "")


def test_a_configuration_must_be_chosen_unless_only_one_was_downloaded(tmp_path):
    folder = write(tmp_path, HUB, CARD)
    with pytest.raises(InputError, match=r"data\.config: .*several configurations.*small, large"):
        read(folder)
    shutil.rmtree(folder / "small")
    assert read(folder) == (["large/train.txt"], "")
    with pytest.raises(InputError, match="no files of the configuration 'small'"):
        read(folder, config="small")


def test_the_hubs_cache_gives_its_one_commit_by_its_card(tmp_path):
    write(tmp_path / "snapshots" / ("a" * 40), HUB, CARD)
    write(tmp_path, ["refs/main", "blobs/0f"])
    assert read(tmp_path, config="small")[0] == ["small/a-0.txt"]
    write(tmp_path / "snapshots" / ("b" * 40), HUB, CARD)
    with pytest.raises(InputError, match="several data sets or versions"):
        read(tmp_path, config="small")


def test_the_cache_of_a_filtered_data_set_gives_its_split_alone(tmp_path):
    import datasets

    files = {split: str(write(tmp_path, [f"{split}.txt"]) / f"{split}.txt") for split in ("train", "test")}
    loaded = datasets.load_dataset("text", data_files=files, cache_dir=tmp_path / "cache")
    loaded.map(lambda row: {"text": "no"}).filter(lambda row: True)
    assert list(tmp_path.glob("cache/**/cache-*.arrow"))
    assert read(tmp_path / "cache" / "text") == (["train.txt"], "")
    datasets.load_dataset("text", data_files=files["test"], cache_dir=tmp_path / "cache")
    with pytest.raises(InputError, match="several data sets or versions"):
        read(tmp_path / "cache" / "text")


@pytest.mark.parametrize(
    ("names", "settings", "expected", "warning"),
    [
        (["a.txt", "train.txt"], {}, ["a.txt", "train.txt"], ""),
        (["test-0.txt", "test-1.txt"], {}, ["test-0.txt", "test-1.txt"], "another split than 'train'"),
        (["corpus.txt", "test.txt"], {}, ["corpus.txt"], "test.txt, are named like a test"),
        (["extra.txt", "test.txt", "train.txt"], {}, ["train.txt"], "extra.txt, belong to no split"),
        (["extra.txt", "test.txt", "train.txt"], {"split": "extra"}, ["extra.txt"], ""),
        (["my_train/test.txt", "my_train/train.txt", "notes.txt"], {}, ["my_train/train.txt"], "belong to no split"),
        (["test.txt", "train"], {}, ["train"], "test.txt, are of another kind"),
        (["large/train.txt", "small/train.txt"], {"config": "small"}, ["small/train.txt"], ""),
        (["large/train.txt"], {"config": "small"}, ["large/train.txt"], "no folder is called 'small'"),
        (["a.txt", "b.txt"], {"split": "test"}, ["a.txt", "b.txt"], "no file's name shows a split"),
        (["a test.txt", "rivers.txt", "stones.txt"], {}, ["a test.txt", "rivers.txt", "stones.txt"], "but are read"),
    ],
)
def test_a_folder_whose_names_only_partly_show_splits(names, settings, expected, warning, tmp_path):
    texts, warnings = read(write(tmp_path, names), **settings)
    assert texts == expected
    assert warning in warnings
    assert bool(warnings) == bool(warning)


def test_a_glob_reads_what_it_matches_and_says_if_that_mixes_splits(tmp_path):
    texts, warnings = read(write(tmp_path, ["test.txt", "train.txt"]) / "*.txt")
    assert texts == ["test.txt", "train.txt"]
    assert "test.txt, are named like another split than 'train'" in warnings

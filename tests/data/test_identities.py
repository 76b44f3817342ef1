"""An input that a release misread has a new identity, and no other has. The released hash is worked out here."""

import hashlib
import io
import json
import zipfile

import numpy as np
import pytest
from tokenizers import Tokenizer, models

from langdit.config.content_hashes import ContentHasher
from langdit.config.identity import training_identity
from langdit.config.layers import parse_overrides
from langdit.config.resolve import resolve
from langdit.config.settings import DataSettings

IDS = np.array([104, 105, 256], "<u2")
POINTER = b"version https://git-lfs.example/spec/v1\noid sha256:" + b"5e" * 32 + b"\nsize 7340\n"
TOKENS = {"format": "uint16"}


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return content.getvalue()


def saved_array():
    content = io.BytesIO()
    np.save(content, IDS)
    return content.getvalue()


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return str(folder)


def released_hash(labels_and_contents, ending=""):
    lines = [f"{label} {hashlib.sha256(content).hexdigest()}" for label, content in labels_and_contents]
    return "sha256:" + hashlib.sha256("\n".join(lines).encode()).hexdigest() + ending


@pytest.mark.parametrize(
    ("files", "kind", "settings", "is_new"),
    [
        ({"a.csv": b"text\na\nb\n"}, "csv", {}, False),
        ({"a.csv": b"id,text\n1,a\nid,text\n2,b\n"}, "csv", {}, False),
        ({"a.csv": b"text\na\ntext\n"}, "csv", {}, True),
        ({"a.csv": b"id,text\n1,a\ntext,id\nb,2\n"}, "csv", {}, True),
        ({"a.txt": "one\ntwo".encode("utf-16-le")}, "text", {}, False),
        ({"a.txt": ("แม่น้ำไหล" * 50).encode("utf-16-le")}, "text", {}, True),
        ({"a.txt": POINTER}, "text", {}, True),
        ({"train-0.txt": b"a", "train-1.txt": b"b"}, "text", {}, False),
        ({"a.txt": b"a", "train.txt": b"b"}, "text", {}, False),
        ({"test.txt": b"a", "train.txt": b"b"}, "text", {}, True),
        ({"a.arrow": b"a", "cache-0f.arrow": b"b"}, "arrow", {}, True),
        ({"a.zip": zipped({"a.txt": b"a", "b.txt": b"b"})}, "zip", {}, False),
        ({"a.zip": zipped({"test.txt": b"a", "train.txt": b"b"})}, "zip", {}, True),
        ({"a.zip": zipped({"b.zip": zipped({"test.txt": b"a", "train.txt": b"b"})})}, "zip", {}, True),
        ({"a.npy": IDS.tobytes()}, "text", TOKENS, False),
        ({"a.npy": saved_array()}, "text", TOKENS, True),
        ({"a.zip": zipped({"a.npy": saved_array()})}, "zip", TOKENS, True),
        ({"a.bin": IDS.tobytes()}, "text", TOKENS | {"separator": "<|endoftext|>"}, False),
        ({"a.bin": IDS.tobytes()}, "text", TOKENS | {"separator": "h"}, True),
    ],
)
def test_a_corpus(files, kind, settings, is_new, tmp_path):
    data = DataSettings(source=write(tmp_path, files), **settings)
    released = released_hash([(kind, content) for content in files.values()], "+splits" if kind == "zip" else "")
    assert (ContentHasher().content_hash("data.source", data.source, data) != released) == is_new


@pytest.mark.parametrize(("last", "dropout", "is_new"), [(1, None, False), (27, None, True), (1, 0.1, True)])
def test_a_tokenizer(last, dropout, is_new, tmp_path):
    content = Tokenizer(models.BPE({"a": 0, "b": last}, [], dropout=dropout)).to_str().encode()
    folder = write(tmp_path, {"tokenizer.json": content})
    released = released_hash([("tokenizer.json", content)])
    assert (ContentHasher().content_hash("data.tokenizer", folder, DataSettings()) != released) == is_new


def identity(*assignments, hasher=None):
    spec, hashes = resolve([parse_overrides(assignments)], hasher or ContentHasher())
    return json.dumps(training_identity(spec, hashes), sort_keys=True)


def test_each_split_is_a_run_of_its_own_also_once_its_files_are_gone(tmp_path):
    folder = tmp_path / "corpus"
    source = f"data.source={write(folder, {'test.txt': b'a', 'train.txt': b'b'})}"
    hasher = ContentHasher()
    identities = [identity(source, f"data.split={split}", hasher=hasher) for split in ("train", "test")]
    assert identities[0] != identities[1]
    for file in folder.iterdir():
        file.unlink()
    folder.rmdir()
    later = ContentHasher(hasher.found)
    assert [identity(source, f"data.split={split}", hasher=later) for split in ("train", "test")] == identities


def test_a_released_study_with_a_configuration_plans_without_its_files():
    data = DataSettings(source="/gone", config="plain_text")
    assert ContentHasher({"data.source:/gone": "sha256:aa"}).content_hash("data.source", "/gone", data) == "sha256:aa"


def test_a_lone_tokenizer_is_not_identified_by_what_lies_beside_it(tmp_path):
    write(tmp_path, {"bpe.json": Tokenizer(models.BPE({"a": 0, "b": 1}, [])).to_str().encode()})
    before = identity(f"data.tokenizer={tmp_path}/bpe.json")
    write(tmp_path, {"samples.json": b"[]"})
    assert identity(f"data.tokenizer={tmp_path}/bpe.json") == before


def test_a_typed_line_break_is_the_run_of_a_real_one():
    assert identity(r"data.separator=\n\n") == identity(r'data.separator="\n\n"')

"""The documents that are read from each kind of source."""

import csv
import gzip
import io
import json

import numpy as np
import pandas as pd
import pytest

from langdit.config.settings import DataSettings
from langdit.data.readers import DocumentReader
from langdit.data.sources import documents
from langdit.data.tokenizer import ByteTokenizer
from langdit.errors import InputError
from langdit.sweep.planner import scale_spec

TEXTS = ["plain", 'commas, "quotes"; semicolons', "café 和平 \u2028 stays", "=1+1", "NA", "007"]


def read(path, warn=pytest.fail, **settings):
    return list(documents(DocumentReader(DataSettings(source=str(path), **settings), ByteTokenizer(), warn)))


def as_csv(delimiter, rows):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return content.getvalue()


ROWS = [["id", "text"], *enumerate(TEXTS)]
FORMS = {
    "lines.txt": "\n\n".join(TEXTS),
    "records.jsonl": "\n\n".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in [*TEXTS, None]),
    "list.json": json.dumps([{"id": 1.5, "text": text} for text in [*TEXTS, None]], indent=2, ensure_ascii=False),
    "texts.json": json.dumps(TEXTS),
    "comma.csv": as_csv(",", ROWS),
    "semicolon.CSV": as_csv(";", ROWS) + ";\n",
    "hinted.csv": "sep=;\n" + as_csv(";", ROWS),
    "titled.csv": "My corpus,\n\n" + as_csv(",", [["ID", " Text"], *ROWS[1:]]),
    "tabs.tsv": as_csv("\t", ROWS),
    "single.csv": as_csv(";", [["text"], *([text] for text in TEXTS)]),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-le", "\n")]
)
@pytest.mark.parametrize("zipped", [False, True])
def test_every_form_gives_the_same_documents(name, encoding, newline, zipped, tmp_path):
    content = FORMS[name].replace("\n", newline).encode(encoding)
    path = tmp_path / (f"{name}.gz" if zipped else name)
    path.write_bytes(gzip.compress(content) if zipped else content)
    assert read(path) == TEXTS


def test_folders_and_globs_are_read_in_order_of_name(tmp_path):
    folder = tmp_path / "my [data] é"
    (folder / "sub").mkdir(parents=True)
    pd.DataFrame({"text": ["second", None]}).to_parquet(folder / "b.parquet")
    for name, text in {
        "a.txt": "first",
        "sub/c.txt": "third",
        ".hidden.txt": "no",
        "picture.png": "no",
        "README.md": "no",
    }.items():
        (folder / name).write_text(text)
    warnings = []
    assert read(folder, warnings.append) == ["first", "second", "third"]
    assert "picture.png" in warnings[0]
    assert read(folder / "**" / "*.txt") == ["first", "third"]
    assert read(folder, warnings.append, max_documents=1) == ["first"]


def test_a_link_has_the_format_of_its_own_name(tmp_path):
    (tmp_path / "blob").write_text('{"text": "a"}')
    (tmp_path / "train.jsonl").symlink_to(tmp_path / "blob")
    assert read(scale_spec("smoke", [f"data.source={tmp_path}/train.jsonl"]).data.source) == ["a"]


def test_a_stray_zero_byte_is_not_taken_for_utf_16(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"one\0\ntwo\nsix")
    assert read(tmp_path) == ["one\0", "two", "six"]


def test_a_separator_may_come_after_the_documents_that_are_read(tmp_path):
    (tmp_path / "a.json").write_text('["a", "b", "c", "d ## e"]')
    assert read(tmp_path, separator="##", max_documents=2) == ["a", "b"]


def test_a_token_file_without_an_end_token_is_named(tmp_path):
    np.save(tmp_path / "a.npy", [1, 2, 3])
    np.save(tmp_path / "b.npy", [1, 2, 256])
    warnings = []
    read(tmp_path, warnings.append)
    (warning,) = warnings
    assert "a.npy never holds the EOS" in warning


def test_what_a_document_is(tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\n\n \nthree\n")
    assert read(tmp_path, document="paragraph") == ["one\ntwo", "three"]
    assert read(tmp_path, document="file") == ["one\ntwo\n\n \nthree"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "a.jsonl:2: this is not valid JSON"),
        ("a.jsonl", b'{"text": 3}', "a.jsonl:1: 'text' holds a int"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogate"),
        ("a.json", b'[{"text": "a"}, {"text": "cut sh', "a.json: this is not valid JSON"),
        ("a.jsonl", b'["q", "a"]\n["q", "a"]', "not valid JSON"),
        ("a.bak", '{"text": "a"}\n'.encode("utf-16"), "looks like JSON Lines"),
        ("a.json", b'[{"text": "a"}, {"body": "b"}]', "a.json: item 2: there is no text column"),
        ("a.json", b'{"text": "a"}\n["b"]', "one object a line"),
        ("a.csv", b"id,text\n1,unquoted, comma\n", "a.csv:2: cannot read this row"),
        ("a.csv", b'id,text\n1,"never closed\n2,b\n', "cannot read this row"),
        ("a.txt.gz", gzip.compress(b"some text " * 99, mtime=0)[:-9], "a.txt.gz: the file is damaged"),
        ("a.txt", b"\x00\x00\x01\x00\x00\x00", "a.txt:1: the file is not valid"),
        ("a.csv", b"id,body\n1,hello\n2,text\n3,more\n", "no text column"),
        ("a.csv", b"text,\nhello, world\n", "cannot read this row"),
        ("a.tsv", b'id\ttext\n1\t"Hello\n2\tend"\n', "swallow"),
        ("a.jsonl.bak", b'{"text": "a"}', "looks like JSON Lines"),
        ("a.txt", ("привет" * 500).encode("utf-16-le"), "not a text file"),
        ("a.parquet", b"not parquet", "Parquet"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(name, content, expected, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=expected):
        read(tmp_path / name)


def test_a_hub_data_set_is_streamed_by_configuration_split_and_revision(tmp_path, monkeypatch):
    """`datasets` reads a local repository of the hub's layout; only the name is redirected."""
    import datasets

    card = "---\nconfigs:\n" + "".join(
        f"- config_name: {name}\n  data_files:\n  - {{split: train, path: {name}-train.parquet}}\n"
        f"  - {{split: test, path: {name}-test.parquet}}\n"
        for name in ("en", "de")
    )
    (tmp_path / "README.md").write_text(card + "---\n")
    for stem in ("en-train", "en-test", "de-train", "de-test"):
        pd.DataFrame({"body": [stem]}).to_parquet(tmp_path / f"{stem}.parquet")
    asked = []
    load = datasets.load_dataset

    def redirected(name, *arguments, revision, **options):
        asked.append((name, revision))
        return load(str(tmp_path), *arguments, cache_dir=str(tmp_path / ".cache"), **options)

    monkeypatch.setattr(datasets, "load_dataset", redirected)
    assert read("lab/corpus", config="de", split="test", revision="abc", text_column="body") == ["de-test"]
    assert asked == [("lab/corpus", "abc")]
    with pytest.raises(InputError, match=r"data\.split"):
        read("lab/corpus", config="de", split="absent")

"""Corpora as people have them. The right tokens are worked out here from the documents, byte by byte."""

import bz2
import gzip
import io
import json
import lzma
import re
import tarfile
import zipfile
from types import SimpleNamespace

import lz4.frame
import numpy as np
import pyarrow
import pyarrow.ipc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from langdit.config.settings import DataSettings
from langdit.data import cutting
from langdit.data.assets import ensure_tokens
from langdit.workspace.workspace import Workspace
from tests.support import documents, langdit_here, run_here, write_sweep

TEXTS = documents(60)
LINES = "".join(f"{text}\n" for text in TEXTS).encode()
RECORDS = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
PAGES = {f"pages/{number:03d}.txt": text.encode() for number, text in reversed(list(enumerate(TEXTS)))}
POINTER = b"version https://git-lfs.example/spec/v1\noid sha256:" + b"5e" * 32 + b"\nsize 7340\n"
THAI = [f"แม่น้ำไหล{'ช้า' * number} ผ่านหมู่บ้าน" for number in range(60)]
HINDI = [f"नदी गाँव के पास {'धीरे ' * number}बहती है" for number in range(60)]


def stream(texts):
    return [token for text in texts for token in (*text.encode(), 256)]


def tarred(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return content.getvalue()


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


def saved_array(ids, dtype=None):
    content = io.BytesIO()
    np.save(content, np.asarray(ids, dtype))
    return content.getvalue()


def shard(texts, magic=20240520, dtype="<u2"):
    """As llm.c writes it, with the end token before each document."""
    ids = [256, *stream(texts)[:-1]]
    header = np.zeros(256, "<i4")
    header[:3] = magic, 1, len(ids)
    return header.tobytes() + np.array(ids, dtype).tobytes()


def arrow(texts, writer):
    content = io.BytesIO()
    table = pyarrow.table({"text": texts})
    with writer(content, table.schema) as file:
        file.write_table(table, max_chunksize=7)
    return content.getvalue()


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


@pytest.fixture
def prepare(tmp_path, workspace):
    def run(files, *assignments, source=None):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content)
        source = source or tmp_path / next(iter(files)).partition("/")[0]
        flags = [f"--set={each}" for each in ("data.length=8", "train.batch=4", f"data.source={source}", *assignments)]
        code, _, errors = langdit_here("data", "prepare", "ladder", "--scale", "smoke", *flags)
        if code != 0:
            return SimpleNamespace(code=code, errors=errors, tokens=None)
        folder = workspace / "data" / re.search(r"Token files: .*/(\w+)", errors)[1]
        tokens = [np.fromfile(folder / f"{split}.bin", "<u2").tolist() for split in ("train", "held_out")]
        return SimpleNamespace(code=code, errors=errors, tokens=tokens, folder=folder)

    return run


def split(texts):
    return [stream(text for number, text in enumerate(texts, 1) if number % 20), stream(texts[19::20])]


FORMS = {
    "zstd": ({"a.jsonl.zst": zstd(RECORDS[:1000]) + zstd(RECORDS[1000:])},),
    "bzip2": ({"a.txt.bz2": bz2.compress(LINES)},),
    "xz": ({"a.TXT.XZ": lzma.compress(LINES)},),
    "lz4": ({"in/a.jsonl.lz4": lz4.frame.compress(RECORDS)},),
    "gzip under another name": ({"a.txt": gzip.compress(LINES)},),
    "unpacked by a browser": ({"a.txt.gz": LINES},),
    "shards": (
        {
            "in/news.en-1-of-2": LINES[: LINES.index(b"\n9 ") + 1],
            "in/news.en-2-of-2": LINES[LINES.index(b"\n9 ") + 1 :],
            "in/README": b"no",
            "in/sums.md5": b"no",
        },
    ),
    "tar": ({"a.tar": tarred(PAGES | {"pages/._000.txt": b"no", "README.md": b"no"})},),
    "tar of a dot": ({"a.tgz": gzip.compress(tarred({f"./{name}": data for name, data in PAGES.items()}))},),
    "tar.zst": ({"a.tar.zst": zstd(tarred(PAGES))},),
    "zip": ({"a.zip": zipped(PAGES | {"__MACOSX/pages/._000.txt": b"no"})},),
    "archives in an archive": (
        {"a.tar.xz": lzma.compress(tarred({"web/part_data.xz": lzma.compress(tarred(PAGES))}))},
    ),
    "a download beside its files": ({"in/a.txt": LINES, "in/a.txt.zst": zstd(LINES), "in/a.tar": tarred(PAGES)},),
    "separator lines": ({"a.txt": "\r\n<|endoftext|>\r\n".join(TEXTS).encode()}, "data.separator=<|endoftext|>"),
    "separators in a line": ({"a.txt": " ## ".join(TEXTS).encode()}, "data.separator=##"),
    "uint16": ({"a.bin": np.array(stream(TEXTS), "<u2").tobytes()}, "data.format=uint16"),
    "uint32": ({"in/a.bin": np.array(stream(TEXTS)[:-1], "<u4").tobytes(), "in/meta.pkl": b"no"}, "data.format=UINT32"),
    "a numpy array": ({"in/a.npy": saved_array(stream(TEXTS)), "in/meta.pkl": b"no"},),
    "a numpy array with a format": ({"a.npy": saved_array(stream(TEXTS), ">u4")}, "data.format=uint16"),
    "a compressed numpy array": ({"a.npy.gz": gzip.compress(saved_array(stream(TEXTS), "<u2"))},),
    "bare ids that are called an array": ({"a.npy": np.array(stream(TEXTS), "<u2").tobytes()}, "data.format=uint16"),
    "a shard with a header": ({"a.bin": shard(TEXTS)}, "data.format=uint16"),
    "a wide shard with a header": ({"a.bin": shard(TEXTS, 20240801, "<u4")},),
    "ids with another separator": (
        {"a.npy": saved_array([token for text in TEXTS for token in (*text.encode(), ord("Z"))])},
        "data.separator=Z",
    ),
    "ids beside their text": ({"in/train.bin": shard(TEXTS), "in/input.txt": b"no"}, "data.format=uint16"),
    "an Arrow file": ({"a.arrow": arrow(TEXTS, pyarrow.ipc.new_file)},),
    "an Arrow stream": ({"a.arrow": arrow(TEXTS, pyarrow.ipc.new_stream)},),
    "a typed line break": ({"a.txt": "\r\n\r\n".join(TEXTS).encode()}, r"data.separator=\n\n"),
    "a LaTeX command": ({"a.txt": r" \newpage ".join(TEXTS).encode()}, r"data.separator=\newpage"),
    "a named format": ({"a.data": RECORDS}, "data.format=jsonl"),
    "a named encoding": ({"a.txt": LINES.decode().encode("gb18030")}, "data.encoding=GB18030"),
    "UTF-32": ({"a.txt": LINES.decode().encode("utf-32-be")},),
    "CSV files joined in another order": (
        {
            "a.csv": "\n".join(
                ["id,text", *(f"1,{t}" for t in TEXTS[:9]), "text,id", *(f"{t},1" for t in TEXTS[9:])]
            ).encode()
        },
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_tokens_of_the_plain_one(form, prepare):
    result = prepare(*FORMS[form])
    assert result.tokens == split(TEXTS), result.errors
    assert "60 documents" in result.errors
    assert f"The first starts {TEXTS[0]!r}" in result.errors
    assert not re.search("also occur|data.separator", result.errors)


@pytest.mark.parametrize(
    ("files", "assignments", "expected"),
    [
        ({"in/a.txt": LINES, "in/b.txt": POINTER}, [], "b.txt: this is a Git LFS pointer.*git lfs pull"),
        ({"a.parquet": POINTER}, [], "git lfs pull"),
        ({"a.jsonl.zst": POINTER}, [], "git lfs pull"),
        ({"a.txt": "\n".join(THAI).encode("utf-16-le")}, [], "data.encoding"),
        ({"a.txt": "\n".join(HINDI).encode("utf-16-be")}, [], "data.encoding"),
        ({"a.txt": "\n".join(THAI).encode("utf-16-le")}, ["data.encoding=utf-16"], "utf-16-le or utf-16-be"),
        ({"a.txt": "one\ncafé\n".encode("cp1252")}, [], "a.txt:2: .*data.encoding"),
        ({"a.txt": LINES}, ["data.encoding=hex"], "not a known encoding"),
        ({"a.bin": np.array(stream(TEXTS), "<u2").tobytes()}, [], "data.format"),
        ({"a.bin": np.arange(50_000, dtype="<u2")[::-7].tobytes()}, [], "data.format"),
        ({"a.bin": np.array([1, 257], "<u2").tobytes()}, ["data.format=uint16"], "id 257, past the vocabulary"),
        ({"a.bin": b"\1\0\1"}, ["data.format=uint16"], "ends inside an id"),
        ({"in/input.txt": b"ab"}, ["data.format=uint16"], "input.txt: this is no token file"),
        ({"a.bin": np.array(stream(TEXTS), "<u4").tobytes()}, ["data.format=uint16"], "50% .* the id 0 .* uint32"),
        ({"a.npy": saved_array([[104, 105, 256, 0, 0, 0]] * 99)}, [], "50% .* the id 0 .*padding"),
        ({"a.npy": saved_array(stream(TEXTS))[:-8]}, [], "a.npy: it holds .* but its header says"),
        ({"a.npy": saved_array([1.0, 2.0])}, [], "a.npy: the array holds float64"),
        ({"a.npy": saved_array([1, -100])}, [], "the id -100"),
        ({"a.npy": saved_array(np.ones((2, 3), int).T)}, [], "stored by columns"),
        ({"a.bin": shard(TEXTS)[:-2]}, [], "a.bin: it holds .* but its header says"),
        ({"a.bin": shard(TEXTS)}, ["data.separator=##"], "'##' is no single token"),
        ({"a.bin": shard(TEXTS)}, ["data.separator=Z"], "'Z' never occurs"),
        ({"a.txt": LINES}, ["data.separator=##"], "'##' never occurs"),
        ({"a.jsonl": RECORDS}, ["data.separator=##"], "'##' never occurs"),
        ({"a.txt": LINES + bytes(3000)}, [], "the id 0 .*data.encoding"),
        ({"a.csv": b"id,text\n1,one\nText,label\n" + b"some words,7\n" * 60}, [], "text_column.*a.csv:3: .*header"),
        ({"a.jsonl.zst": zstd(RECORDS)[:-9]}, [], "a.jsonl.zst: the file is damaged"),
        ({"a.tar": tarred({"a.txt": LINES})[:2000]}, [], "a.tar: the file is damaged"),
        ({"a.tar": tarred(PAGES)[: 30 * 1024]}, [], "a.tar: .*cut short"),
        ({"a.tar": tarred(PAGES)[: 30 * 1024 + 200]}, [], "a.tar: .*cut short"),
        ({"a.txt": ("\u3000和平" * 60).encode("utf-16-le")}, [], "data.encoding"),
        ({"a.zip": zipped({"b.jsonl": b"{"})}, [], "a.zip/b.jsonl:1: this is not valid JSON"),
        ({"a.tar": tarred({"README": b"no"})}, [], "holds no file"),
    ],
)
def test_a_refusal_names_its_cause(files, assignments, expected, prepare):
    result = prepare(files, *assignments)
    assert result.code == 2
    assert re.search(expected, result.errors), result.errors


def test_text_that_only_looks_odd_is_read(prepare):
    zeros = [TEXTS[0] + "\0" * 1000, *TEXTS[1:]]
    assert prepare({"zeros.txt": "\n".join(zeros).encode()}).tokens == split(zeros)
    for start, encoding in (("\0", "utf-8"), ("“", "utf-16-le"), ("和", "utf-16-be")):
        texts = [start + TEXTS[0], *TEXTS[1:]]
        assert prepare({f"{encoding}.txt": "\n".join(texts).encode(encoding)}).tokens == split(texts)
    assert prepare({"thai.txt": "\n".join(THAI).encode("utf-16-le")}, "data.encoding=utf_16_le").tokens == split(THAI)
    hebrew = ["שלום עולם ומלואו " * number + "סוף" for number in range(1, 61)]  # Nearly half of its bytes are 0xD7.
    assert prepare({"hebrew.txt": "\n".join(hebrew).encode()}).tokens == split(hebrew)
    assert prepare({"one.csv": "\n".join(["text", *TEXTS, "text"]).encode()}).tokens == split([*TEXTS, "text"])


def test_a_saved_dictionary_gives_its_split_and_not_its_caches(prepare, tmp_path):
    import datasets

    parts = {"train": TEXTS, "test": TEXTS[::-1]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": texts}) for name, texts in parts.items()})
    saved.save_to_disk(tmp_path / "saved", num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "no"})
    assert list(tmp_path.glob("saved/train/cache-*.arrow"))
    for name, texts in parts.items():
        assert prepare({}, f"data.split={name}", source=tmp_path / "saved").tokens == split(texts)
    assert prepare({}, source=tmp_path / "saved" / "test").tokens == split(parts["test"])
    assert "Did you mean 'test'" in prepare({}, "data.split=tset", source=tmp_path / "saved").errors


@pytest.mark.parametrize("limit", [1000, cutting.MAX_DOCUMENT_CHARACTERS])
def test_one_long_line_is_cut_between_words_and_loses_nothing(limit, prepare, monkeypatch):
    monkeypatch.setattr(cutting, "MAX_DOCUMENT_CHARACTERS", limit)
    monkeypatch.setattr(cutting, "BLOCK_CHARACTERS", 333)
    monkeypatch.setattr(cutting, "PIECE_SIZE", 100)
    line = " ".join(TEXTS)
    train, held_out = prepare({"text8": line.encode()}, "data.held_out_last=3").tokens
    pieces = bytes(token % 256 for token in train + held_out).decode().split("\0")[:-1]
    assert "".join(pieces) == line
    assert all(piece[0] == " " and len(piece) <= 100 for piece in pieces[1:])
    assert held_out.count(256) == 3


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.text("ab<> ", max_size=6)), st.text("ab<>", min_size=1, max_size=3))
def test_a_separator_is_found_across_parts(parts, separator):
    assert list(cutting.split_by_separator(parts, separator, lambda: None)) == [
        each.strip() for each in "".join(parts).split(separator)
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "".join(f"{text}\n<|endoftext|>\n" for text in TEXTS), "6 of 6 held-out .*data.separator"),
        ("a.txt", "".join(f"-----\n{text}\n" for text in TEXTS), "just '-----'.*data.separator"),
        ("a.txt", "".join(f"{text}<|endoftext|>\n" for text in TEXTS), "data.separator"),
        ("a.txt", "\n".join([*TEXTS, "once", *TEXTS]), "6 of 6 held-out .*a file twice"),
        ("a.txt", "".join(f"{text:>150}\n" for text in TEXTS), "% of the tokens are ' '"),
        ("a.txt", " ".join(TEXTS), "one document, so it is cut"),
        ("a.csv", 'id,text\n1,"so\n2,on"\n' + "".join(f"3,{text}\n" for text in TEXTS), "a.csv:3: .*stray quote"),
        ("a.csv", "id,text\n1,one\nText,label\n" + "".join(f"{text},a label\n" for text in TEXTS), "a.csv:3: .*header"),
    ],
)
def test_a_likely_misreading_gets_a_warning_each_time(name, content, expected, prepare):
    for _ in range(2):
        assert re.search(f"Warning: .*{expected}", prepare({name: content.encode()}).errors)


def test_the_first_sweep_shows_what_was_read(tmp_path, scorer, workspace):
    sweep = write_sweep(tmp_path, scorer)
    assert re.search(
        r"corpus.txt\)\n  200 documents.*\n  The first starts '0 ", run_here(sweep, "--set", "train.stop_at=2")[1]
    )
    assert "The first starts" not in run_here(sweep)[1]


def edit_manifest(folder, **changes):
    """A change to None removes the entry."""
    manifest = json.loads((folder / "manifest.json").read_text()) | changes
    kept = {key: value for key, value in manifest.items() if value is not None}
    (folder / "manifest.json").write_text(json.dumps(kept))


def test_token_files_without_a_summary_are_summarised_and_kept(prepare):
    files = {"a.txt": "".join(f"{text}\n<|endoftext|>\n" for text in TEXTS).encode()}
    folder = prepare(files).folder
    edit_manifest(folder, read=None, commit=None)
    written = (folder / "train.bin").stat().st_mtime_ns
    assert "also occur in training" in prepare(files).errors
    assert (folder / "train.bin").stat().st_mtime_ns == written


def test_stored_token_files_that_were_misread_are_refused(tmp_path, scorer, workspace, monkeypatch):
    """The sweep has finished, so nothing else would look at its corpus again."""
    (tmp_path / "wide.bin").write_bytes(np.array(stream(documents(200)), "<u4").tobytes())
    sweep = write_sweep(tmp_path, scorer, {"data.source": "wide.bin", "data.format": "uint16", "train.steps": 2})
    with monkeypatch.context() as unchecked:
        unchecked.setattr("langdit.data.checks.MOST_OF_ONE_ID", 1)
        run_here(sweep)
    (folder,) = workspace.glob("data/*")
    edit_manifest(folder, read=None)
    code, _, errors = langdit_here("sweep", "run", sweep, "--debug")
    assert code == 2
    assert "set data.format to uint32" in errors
    assert (folder / "train.bin").exists()


def test_stored_token_files_need_no_corpus(prepare, tmp_path, workspace):
    folder = prepare({"a.txt": LINES}).folder
    edit_manifest(folder, read=None, commit=None)
    (tmp_path / "a.txt").unlink()
    data = DataSettings(source=str(tmp_path / "a.txt"))
    manifest = ensure_tokens(Workspace(workspace), folder.name, data, pytest.fail, pytest.fail)
    assert manifest["read"]["first"] == TEXTS[0]


@pytest.mark.parametrize("fault", [{"tokenizer_size": 200}, {"documents": 1}])
def test_token_files_that_no_run_could_use_are_prepared_again(fault, prepare):
    folder = prepare({"a.txt": LINES}).folder
    sound = (folder / "manifest.json").read_text()
    edit_manifest(folder, **fault)
    assert prepare({"a.txt": LINES}).tokens == split(TEXTS)
    assert (folder / "manifest.json").read_text() == sound


def test_hub_data_stays_at_the_commit_that_was_read(prepare, monkeypatch):
    import datasets
    from huggingface_hub import HfApi

    old = "a" * 40
    new = "b" * 40
    commits = {old: TEXTS, new: TEXTS[::-1]}
    head = SimpleNamespace(sha=old)
    monkeypatch.setattr(HfApi, "dataset_info", lambda *_, **__: head)
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *_, revision, **__: [{"text": each} for each in commits[revision]]
    )
    first = prepare({}, source="lab/corpus")
    assert first.tokens == split(TEXTS)
    assert "at commit aaaa" in first.errors
    assert "moved" not in first.errors
    head.sha = new
    (first.folder / "train.bin").write_bytes(b"")
    again = prepare({}, source="lab/corpus")
    assert again.tokens == split(TEXTS)
    assert re.search(f"has moved .*{old}.*data.revision={new}", again.errors)
    fewer = prepare({}, "data.max_documents=50", source="lab/corpus")
    assert fewer.tokens == split(TEXTS[:50])
    assert "has moved" in fewer.errors
    pinned = prepare({}, f"data.revision={new}", source="lab/corpus")
    assert pinned.tokens == split(TEXTS[::-1])
    assert "moved" not in pinned.errors

"""A corpus is read again only when the file system says that it has changed."""

import json
import os
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from langdit.config import content_hashes, hash_cache
from langdit.config.content_hashes import ContentHasher
from langdit.config.corpus import misreadings
from langdit.config.hash_cache import HashCache
from langdit.config.settings import DataSettings
from langdit.files import file_digest

SECOND = 10**9
MILLISECOND = 10**6


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LANGDIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def clock(monkeypatch):
    """The cache's clock. It is a minute ahead, so files that a test has just written count as old."""
    clock = SimpleNamespace(time_ns=lambda: time.time_ns() + 60 * SECOND)
    monkeypatch.setattr(hash_cache, "time", clock)
    return clock


@pytest.fixture
def reads(monkeypatch, clock):
    """The names of the files that are hashed, in order."""
    names = []

    def counted(path):
        names.append(path.name)
        return file_digest(path)

    monkeypatch.setattr(content_hashes, "file_digest", counted)
    return names


@pytest.fixture
def corpus(tmp_path):
    folder = tmp_path / "corpus"
    folder.mkdir()
    (folder / "a.txt").write_text("one")
    (folder / "b.txt").write_text("two")
    return folder


def hash_of(location, key="data.source", **data):
    return ContentHasher().content_hash(key, str(location), DataSettings(source=str(location), **data))


def edit_in_place(path, text):
    """Keeps the file's inode and mtime, so that with text of the same length only its ctime changes."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_text(text)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_an_unchanged_corpus_is_hashed_once(corpus, reads):
    assert hash_of(corpus) == hash_of(corpus)
    assert reads == ["a.txt", "b.txt"]


def test_an_unchanged_scorer_is_hashed_once(corpus, reads):
    assert hash_of(corpus, "eval.scorer") == hash_of(corpus, "eval.scorer")
    assert reads == ["a.txt", "b.txt"]


def test_an_edit_that_keeps_size_and_mtime_is_seen_and_only_that_file_is_read(corpus, reads):
    before = hash_of(corpus)
    edit_in_place(corpus / "b.txt", "owt")
    assert hash_of(corpus) != before
    assert reads == ["a.txt", "b.txt", "b.txt"]


def test_added_and_removed_files_are_seen(corpus, reads):
    before = hash_of(corpus)
    (corpus / "c.txt").write_text("three")
    assert hash_of(corpus) != before
    (corpus / "c.txt").unlink()
    assert hash_of(corpus) == before


def test_a_link_that_points_elsewhere_is_seen(corpus, reads, tmp_path):
    link = tmp_path / "link.txt"
    link.symlink_to(corpus / "a.txt")
    assert hash_of(link) == hash_of(corpus / "a.txt")
    link.unlink()
    link.symlink_to(corpus / "b.txt")
    assert hash_of(link) == hash_of(corpus / "b.txt")


def test_a_csv_is_searched_for_its_mark_once_for_each_column(tmp_path, clock, monkeypatch):
    searched = []
    is_marked = misreadings.corpus_file_is_marked

    def counted(file, column):
        searched.append(column)
        return is_marked(file, column)

    monkeypatch.setattr(misreadings, "corpus_file_is_marked", counted)
    path = tmp_path / "corpus.csv"
    path.write_text("text\none\ntext\n")
    for _ in range(2):
        assert hash_of(path).endswith(misreadings.MARK)
        assert not hash_of(path, text_column="body").endswith(misreadings.MARK)
    assert searched == ["text", "body"]


@pytest.mark.parametrize(
    ("changed", "age", "cached"),
    [
        (1000 * SECOND + 7, 40 * MILLISECOND, False),
        (1000 * SECOND + 7, 60 * MILLISECOND, True),
        (1000 * SECOND, 1900 * MILLISECOND, False),
        (1000 * SECOND, 2100 * MILLISECOND, True),
        (1000 * SECOND + 7, -SECOND, False),
    ],
    ids=[
        "within a tick",
        "after a tick",
        "within two whole seconds",
        "after two whole seconds",
        "server's clock ahead",
    ],
)
def test_a_file_is_cached_only_a_clock_tick_after_it_changed(changed, age, cached, clock):
    class StampedPath(type(Path())):
        def stat(self):
            return SimpleNamespace(st_size=3, st_mtime_ns=changed, st_ctime_ns=changed, st_ino=1)

    clock.time_ns = lambda: changed + age
    cache = HashCache({})
    cache.value(StampedPath("a.txt"), "hash", lambda _: "first")
    assert cache.value(StampedPath("a.txt"), "hash", lambda _: "second") == ("first" if cached else "second")


def test_a_file_that_is_dated_in_the_future_is_cached(corpus, reads):
    tomorrow = time.time() + 86_400
    os.utime(corpus / "a.txt", (tomorrow, tomorrow))
    assert hash_of(corpus) == hash_of(corpus)
    assert reads == ["a.txt", "b.txt"]


def test_a_file_that_changes_while_it_is_hashed_is_not_cached(corpus, clock):
    def hash_then_edit(path):
        digest = file_digest(path)
        edit_in_place(path, "eno")
        return digest

    cache = HashCache({})
    cache.value(corpus / "a.txt", "hash", hash_then_edit)
    assert cache.entries == {}


DAMAGE = {
    "empty": lambda stored: b"",
    "cut short": lambda stored: stored[:-9],
    "binary": lambda stored: b"\xff\x00\xfe",
    "a list": lambda stored: b"[1]",
    "other keys": lambda stored: json.dumps({"entries": 1}).encode(),
    "another hash": lambda stored: re.sub(rb"[0-9a-f]{64}", b"0" * 64, stored),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_cache_only_costs_time(name, corpus, cache, reads):
    expected = hash_of(corpus)
    (stored,) = cache.glob("*/*")
    stored.write_bytes(DAMAGE[name](stored.read_bytes()))
    assert hash_of(corpus) == expected
    assert hash_of(corpus) == expected
    assert reads == ["a.txt", "b.txt"] * 2


def test_an_unwritable_cache_only_costs_time(corpus, cache, reads):
    cache.write_text("A file stands where the folder should be.")
    assert hash_of(corpus) == hash_of(corpus)
    assert reads == ["a.txt", "b.txt"] * 2


def test_the_checksum_of_a_stored_file_is_never_cached(corpus, cache, clock):
    file_digest(corpus / "a.txt")
    assert not cache.exists()

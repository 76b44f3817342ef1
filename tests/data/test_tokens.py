"""Token files: how they are prepared, read as rows, and checked."""

import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from langdit.config.settings import DataSettings
from langdit.data import prepare
from langdit.data.order import shuffled_rows
from langdit.data.tokenizer import ByteTokenizer, fetch_tokenizer, restore_tokenizer
from langdit.data.tokens import Corpus
from tests.support import documents, langdit_here, write_corpus, write_sweep

RULES = [{"held_out_every": 7}, {"held_out_last": 30}]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(prepare, "CHUNK_DOCUMENTS", 16)


def prepared(folder, tokenizer, on_progress=lambda *counts: None, **settings):
    data = DataSettings(source=str(write_corpus(folder.parent / "corpus.txt")), length=8, **settings)
    prepare.prepare_tokens(folder, data, tokenizer, on_progress)
    return Corpus(folder, data)


@pytest.mark.parametrize("rule", RULES)
def test_token_files_hold_each_document_once_with_eos_after_it(rule, tmp_path, scorer):
    prepared(tmp_path / "tokens", fetch_tokenizer(str(scorer)), **rule)
    reference = AutoTokenizer.from_pretrained(scorer)
    expected = {"train": [], "held_out": []}
    for number, text in enumerate(documents(), 1):
        held_out = number % 7 == 0 if "held_out_every" in rule else number > 170
        expected["held_out" if held_out else "train"] += [*reference.encode(text), reference.eos_token_id]
    for split, tokens in expected.items():
        assert np.fromfile(tmp_path / "tokens" / f"{split}.bin", "<u2").tolist() == tokens


@pytest.mark.parametrize("rule", RULES)
def test_an_interrupted_preparation_goes_on_where_it_was(rule, tmp_path):
    def interrupt(documents, tokens):
        if documents > 100:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepared(tmp_path / "cut", ByteTokenizer(), interrupt, **rule)
    with (tmp_path / "cut" / "train.bin").open("ab") as file:
        file.write(b"half a chunk")
    counts = []
    resumed = prepared(tmp_path / "cut", ByteTokenizer(), lambda documents, _: counts.append(documents), **rule)
    assert counts[0] == 128
    assert resumed.checksum == prepared(tmp_path / "whole", ByteTokenizer(), **rule).checksum


def test_rows_are_framed_and_an_epoch_visits_each_once(tmp_path):
    corpus = prepared(tmp_path / "tokens", ByteTokenizer())
    stream = np.fromfile(tmp_path / "tokens" / "train.bin", "<u2")
    count = len(stream) // 6
    rows = corpus.training_rows(1, range(1, count + 1), range(1), 1)[:, 0]
    assert (rows[:, [0, -1]] == 256).all()
    assert sorted(rows[:, 1:-1].tolist()) == sorted(stream[: count * 6].reshape(-1, 6).tolist())
    assert np.array_equal(corpus.training_rows(1, range(3, 4), range(2, 4), 4)[0], rows[10:12])


@pytest.mark.parametrize("count", [1, 2, 17, 1000])
def test_each_epoch_is_a_permutation(count):
    epochs = shuffled_rows(1, "train", count, np.arange(2 * count)).reshape(2, count)
    assert (np.sort(epochs) == np.arange(count)).all()
    if count == 1000:
        other_seed = shuffled_rows(2, "train", count, np.arange(count))
        correlations = np.corrcoef([*epochs, other_seed, np.arange(count)])
        assert np.abs(correlations - np.eye(4)).max() < 0.12


def test_order_needs_no_table_of_rows():
    rows = shuffled_rows(1, "train", 10**15, np.arange(1000))
    assert len(set(rows)) == 1000
    assert 0.45 < rows.mean() / 10**15 < 0.55


def test_decoding(scorer):
    for tokenizer in (ByteTokenizer(), restore_tokenizer(fetch_tokenizer(str(scorer)).files())):
        ids = [tokenizer.eos, *tokenizer.encode(["café"])[0].tolist(), tokenizer.size + 5]
        assert tokenizer.decode(ids, keep_special=False) == "café"
        assert tokenizer.decode(ids, keep_special=True) == "<|endoftext|>café"
        assert tokenizer.decode([tokenizer.eos], keep_special=False) == "<|endoftext|>"
        assert tokenizer.without_padding(ids) == ids[:-1]
        assert tokenizer.eos not in tokenizer.encode(["<|endoftext|>"])[0].tolist()


def test_damaged_token_files_are_prepared_again(tmp_path, scorer, workspace):
    sweep = write_sweep(tmp_path, scorer)
    _, first, _ = langdit_here("data", "prepare", sweep)
    (tokens,) = workspace.glob("data/*/train.bin")
    sound = tokens.read_bytes()
    assert json.loads(tokens.with_name("manifest.json").read_text())["documents"] == 200
    tokens.write_bytes(b"xx" + sound[2:])
    code, second, errors = langdit_here("data", "prepare", sweep)
    assert code == 0
    assert second == first
    assert tokens.read_bytes() == sound
    assert "checksum" in errors

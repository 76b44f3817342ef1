"""Tokenizers as people save them, and the checks on them."""

import json
import re

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from langdit.data.checks import check_tokenizer
from langdit.data.tokenizer import ByteTokenizer, fetch_tokenizer
from langdit.errors import InputError
from langdit.sweep.planner import scale_spec
from tests.support import documents, langdit_here

TEXTS = [f"{text.title()}, isn't it_so?" for text in documents(100)]


def trained(model, pre_tokenizer, decoder, normalizer=None, special=("</s>",), texts=TEXTS):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.normalizer = normalizer
    tokenizer.decoder = decoder
    options = {"vocab_size": 90, "special_tokens": list(special), "show_progress": False}
    trainer = {
        models.BPE: lambda: trainers.BpeTrainer(**options),
        models.WordPiece: lambda: trainers.WordPieceTrainer(**options),
        models.Unigram: lambda: trainers.UnigramTrainer(**options, unk_token="<unk>"),
    }[type(model)]()
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def saved(tokenizer, folder, **config):
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def words(vocabulary, special=("<unk>", "</s>")):
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def byte_level(**options):
    return trained(models.BPE(**options), pre_tokenizers.ByteLevel(), decoders.ByteLevel())


@pytest.fixture
def prepare(tmp_path, workspace):
    def run(tokenizer, texts=TEXTS, *assignments):
        (tmp_path / "corpus.txt").write_text("\n".join(texts), encoding="utf-8")
        given = [f"data.source={tmp_path}/corpus.txt", f"data.tokenizer={tokenizer}", "data.length=8", "train.batch=4"]
        flags = [f"--set={each}" for each in (*given, *assignments)]
        return langdit_here("data", "prepare", "ladder", "--scale", "smoke", *flags)

    return run


SOUND = {
    "byte level": byte_level,
    "lower-cased word pieces": lambda: trained(
        models.WordPiece(unk_token="<unk>"),
        pre_tokenizers.BertPreTokenizer(),
        decoders.WordPiece(),
        normalizers.BertNormalizer(),
        ("<unk>", "</s>"),
    ),
    "unigram": lambda: trained(
        models.Unigram(), pre_tokenizers.Metaspace(), decoders.Metaspace(), normalizers.NFKC(), ("<unk>", "</s>")
    ),
    "spaces replaced by the normalizer": lambda: trained(
        models.BPE(), None, decoders.Metaspace(), normalizers.Replace(" ", "▁")
    ),
}
UNSOUND = {
    "byte level": lambda: trained(models.BPE(), pre_tokenizers.ByteLevel(), None),
    "metaspace": lambda: trained(models.BPE(), pre_tokenizers.Metaspace(), None),
    "white space": lambda: trained(models.BPE(), pre_tokenizers.Whitespace(), None),
    "drops what it lacks": lambda: trained(
        models.BPE(), pre_tokenizers.Metaspace(), decoders.Metaspace(), texts=["a few letters"]
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_lone_tokenizer_file_that_keeps_the_text_is_used(name, prepare, tmp_path):
    tokenizer = SOUND[name]()
    code, output, errors = prepare(saved(tokenizer, tmp_path / "lone") / "tokenizer.json")
    assert code == 0, errors
    counts = [int(count.replace(",", "")) for count in re.findall(r"([\d,]+) (?:training|held-out)", output)]
    assert sum(counts) == sum(len(tokenizer.encode(text).ids) + 1 for text in TEXTS)
    assert "are unknown" not in errors


@pytest.mark.parametrize("name", UNSOUND)
def test_a_tokenizer_that_changes_the_text_is_refused(name, prepare, tmp_path):
    code, _, errors = prepare(saved(UNSOUND[name](), tmp_path / "unsound"))
    assert code == 2
    assert "does not survive a round trip" in errors


@pytest.mark.parametrize("name", ["byte level", "metaspace", "white space"])
def test_a_tokenizer_without_a_decoder_is_refused_on_token_files_too(name, tmp_path):
    tokenizer = fetch_tokenizer(str(saved(UNSOUND[name](), tmp_path / "unsound")))
    with pytest.raises(InputError, match="does not survive a round trip"):
        check_tokenizer(tokenizer, tokenizer.encode(TEXTS), "mine")


def test_dropout_is_turned_off(tmp_path):
    loaded = fetch_tokenizer(str(saved(byte_level(dropout=0.5), tmp_path / "dropout")))
    plain = byte_level()
    assert [ids.tolist() for ids in loaded.encode(TEXTS)] == [plain.encode(text).ids for text in TEXTS]


def test_a_tokenizer_that_samples_is_refused():
    class Sampling(ByteTokenizer):
        source = np.random.default_rng(0)

        def encode(self, documents):
            return [self.source.permutation(ids) for ids in super().encode(documents)]

    with pytest.raises(InputError, match="other ids each time"):
        check_tokenizer(Sampling(), TEXTS, "mine")


def test_one_of_several_special_tokens_is_chosen_as_the_message_says(tmp_path):
    folder = saved(words({"<unk>": 0, "<s>": 1, "</s>": 2}, ("<unk>", "<s>", "</s>")), tmp_path / "several")
    with pytest.raises(InputError, match="which of <s> and </s> ends a document") as refusal:
        fetch_tokenizer(str(folder))
    name, content = re.search(r"a file (\S+) that names one, as in (.*)\.", str(refusal.value)).groups()
    (folder / name).write_text(content)
    assert fetch_tokenizer(str(folder)).eos == 2


@pytest.mark.parametrize(
    ("unknown", "code", "message"),
    [(1, 0, "Warning: 10.0% of the tokens are unknown"), (4, 2, "40% of the corpus's tokens are unknown")],
)
def test_unknown_tokens_are_counted(unknown, code, message, prepare, tmp_path):
    letters = "abcdefghij"
    folder = saved(words({"<unk>": 0, "</s>": 1} | {each: at for at, each in enumerate(letters, 2)}), tmp_path / "t")
    result = prepare(folder, [" ".join("?" * unknown + letters[unknown:])] * 100)
    assert result[0] == code
    assert message in result[2]


def test_token_files_that_another_special_token_divides(prepare, tmp_path):
    vocabulary = {"<|endoftext|>": 0, "<|im_end|>": 1, "<unk>": 2, "a": 3, "b": 4, "c": 5}
    folder = saved(words(vocabulary, list(vocabulary)[:3]), tmp_path / "chat", eos_token="<|im_end|>")
    (tmp_path / "shards").mkdir()
    for number in range(20):
        np.save(tmp_path / "shards" / f"{number}.npy", [3, 4, 5, 0] * 10)
    source = f"data.source={tmp_path}/shards"
    _, output, errors = prepare(folder, [], source)
    assert output.startswith("20 documents")
    assert re.search(r"The token <\|endoftext\|> recurs .*data.separator", errors), errors
    _, output, errors = prepare(folder, [], source, "data.separator=<|endoftext|>")
    assert output.startswith("200 documents")
    assert "recurs" not in errors


def test_a_tokenizer_with_gaps_reaches_its_highest_id(tmp_path):
    folder = saved(words({"<unk>": 0, "</s>": 1, "the": 2, "union": 27}), tmp_path / "gaps")
    tokenizer = fetch_tokenizer(str(folder))
    assert tokenizer.size == scale_spec("smoke", [f"data.tokenizer={folder}"]).model.vocab_rows == 28
    assert tokenizer.decode(tokenizer.encode(["the union"])[0].tolist(), keep_special=False) == "the union"

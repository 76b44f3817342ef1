"""What `langdit score` reads."""

import gzip
import json
import math
import pprint

import numpy as np
import pytest
import tokenizers
import torch
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import langdit
from langdit.evaluation.metrics import Passage
from langdit.evaluation.scorer import load_scorer
from langdit.evaluation.textfiles import read_entries
from tests.support import documents, langdit_here, make_scorer, run_here, write_sweep

TEXTS = ['["a" is no list', *documents(4), "a line\u2028with a separator"]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def score(path, scorer, *options):
    code, output, errors = langdit_here("score", path, "--scorer", scorer, "--json", *options)
    return json.loads(output) if code == 0 else (code, errors)


FORMS = {
    "list.json": (json.dumps(TEXTS, indent=1),),
    "object.json": (json.dumps({"entropy": 2.5, "model": "m", "lengths": [1, 2], "generated_seqs": TEXTS}),),
    "objects.json": (json.dumps([{"id": 1, "output": text} for text in TEXTS]),),
    "nested.json": (
        json.dumps({"tags": ["x"], "rows": [{"in": "p", "out": text} for text in TEXTS]}),
        "--field",
        "out",
    ),
    "two lists.json": (json.dumps({"prompts": ["p"], "samples": TEXTS}), "--field", "samples"),
    "only field.jsonl": (lines({"id": 1, "generated": text} for text in TEXTS),),
    "two fields.jsonl": (lines({"prompt": "p", "Output": text} for text in TEXTS), "--field", "output"),
    "lines.json": (lines({"prompt": "p", "text": text} for text in TEXTS),),
    "lines.txt": (lines({"text": text} for text in TEXTS),),
    "batches.jsonl": (lines({"from": "a/b", "seqs": part} for part in (TEXTS[:2], TEXTS[2:])), "--field", "seqs"),
    "one batch.jsonl": (lines([{"seqs": TEXTS}]),),
    "printed.txt": (f"{TEXTS}\n",),
    "pretty.txt": (pprint.pformat(TEXTS, width=30),),
    "plain.txt": ("\n\n".join(TEXTS),),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("saved", ["utf-8", "windows", "gzip"])
def test_every_form_gives_the_same_scores(name, saved, tmp_path, scorer):
    content, *options = FORMS[name]
    path = tmp_path / (f"{name}.gz" if saved == "gzip" else name)
    encoded = content.replace("\n", "\r\n").encode("utf-16") if saved == "windows" else content.encode()
    path.write_bytes(gzip.compress(encoded) if saved == "gzip" else encoded)
    (tmp_path / "clean.jsonl").write_text(lines({"text": text} for text in TEXTS), encoding="utf-8")
    result = score(path, scorer, *options)
    assert result == score(tmp_path / "clean.jsonl", scorer)
    assert result["samples"] == len(TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        (
            "a.jsonl",
            '{"in": "a", "out": "b"}\n' * 2,
            [],
            "a.jsonl:1: the text could be in any of in, out. Choose one with --field",
        ),
        ("a.jsonl", '{"out": "a"}\n{"other": "b"}', [], "a.jsonl:2: there is no field 'out'"),
        ("a.jsonl", '{"out": "a"}\n' * 2, ["--field", "ouz"], "no field 'ouz' (--field)"),
        ("a.jsonl", '{"text": 1}\n' * 2, [], "holds a int, not text. Check --field"),
        ("a.json", '{"a": ["x"], "b": ["y"]}', [], "any of the lists a, b"),
        ("a.json", '{"a": ["x"]}', ["--field", "b"], "no field 'b'"),
        ("a.json", '{"ids": [[1, 2]]}', [], "no field holds text"),
        ("a.json", '["x", 3]', [], "item 2: this is neither"),
        ("a.json", '[\n "x",\n "cut sho', [], "a.json:3: this is not valid JSON"),
        ("a.json", '{"model": "m", "seqs": ["x", null]}', [], "item 2: this is neither"),
        ("a.json", '{"model": "m", "seqs": [["x"]]}', [], "item 1: this is neither"),
        ("a.json", '{"model": "m", "seqs": []}', [], "empty"),
        ("a.jsonl", '{"model": "m", "seqs": ["x"]}\n' * 2, [], "any of model, seqs"),
        ("a.jsonl", '{"out": "a b", "words": ["a", "b"]}', [], "any of out, words"),
        ("a.json", "[]", [], "empty"),
        ("a.txt", "\n \n", [], "empty"),
        ("a.txt", "one\nsample\n=====\nanother", [], "the line '=====' seems to divide samples"),
        ("a.txt", "a\n--- end 1 ---\nb\n--- end 2 ---", [], "the line '--- end 1 ---' seems to divide samples"),
        ("a.txt", "Sample 1:\na\nSample 2:\nb", [], "the line 'Sample 1:' seems to divide samples"),
        ("a.txt", "Text samples: ['a', 'b']", [], "is printed Python"),
        ("a.txt", "'a'\n'b'", [], "is printed Python"),
        ("a.txt", "loaded\nSample 0: a\nSample 1: b", [], "the line 'Sample 0: a' seems to divide samples"),
        ("a.txt", "['a', 'b']\n['c']", [], "is printed Python"),
        ("a.txt", "some text", ["--field", "out"], "plain text, which has no fields"),
        ("a.csv", "id,text\n1,a", [], "must be JSON, JSON Lines or plain text"),
    ],
)
def test_what_cannot_be_read_is_named(name, content, options, message, tmp_path, scorer):
    (tmp_path / name).write_text(content)
    code, errors = score(tmp_path / name, scorer, *options)
    assert code == 2, errors
    assert message in errors, errors


def test_samples_that_only_look_like_printed_output_are_read(tmp_path):
    texts = ["I have 2 cats.", 'name = row["name"]', "I have 3 cats.", "-" * 40, '"Yes."', *documents(20)]
    (tmp_path / "a.txt").write_text("\n".join(texts), encoding="utf-8")
    assert [entry.text for entry in read_entries(tmp_path / "a.txt", None, "--field")] == texts


@pytest.mark.parametrize("tokenizer", ["bytes", "the scorer's", "another"])
def test_padding_rows_are_no_part_of_entropy(tokenizer, tmp_path, scorer, workspace):
    named = {"bytes": "bytes", "the scorer's": scorer, "another": make_scorer(tmp_path / "other", rows=280)}[tokenizer]
    run_here(write_sweep(tmp_path, scorer, {"data.tokenizer": str(named), "model.vocab_rows": 600, "train.steps": 2}))
    (recorded,) = langdit.analysis.load(workspace).evaluations["entropy"]
    path = tmp_path / "samples.jsonl"
    assert langdit_here("sample", "R1-seed1", "-n", 6, "--out", path)[0] == 0
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert recorded < np.mean([stats.entropy(np.bincount(record["token_ids"])) for record in records])
    assert score(path, scorer)["entropy"] == pytest.approx(recorded)
    path.write_text(lines({key: record[key] for key in ("text", "token_ids")} for record in records), encoding="utf-8")
    options = ["--tokenizer", named] if tokenizer == "another" else []
    assert score(path, scorer, *options)["entropy"] == pytest.approx(recorded)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    words = tokenizers.SentencePieceBPETokenizer()
    words.train_from_iterator(documents(), vocab_size=100, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(words.to_str())
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=100, initializer_range=0.5, **shape)).save_pretrained(folder)
    return folder


def test_a_scorer_that_wants_a_bos_gets_one(tmp_path, llama):
    texts = [*documents(3), "a"]
    tokenizer = AutoTokenizer.from_pretrained(llama)
    model = AutoModelForCausalLM.from_pretrained(llama).eval()
    rows = [torch.tensor([tokenizer.encode(text)]) for text in texts]
    assert all(row[0, 0] == tokenizer.bos_token_id for row in rows)
    total = sum(model(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows)
    (tmp_path / "texts.json").write_text(json.dumps([*texts, ""]))
    result = score(tmp_path / "texts.json", llama)
    assert result["gen_ppl"] == pytest.approx(math.exp(total / sum(row.shape[1] - 1 for row in rows)), rel=1e-5)
    assert result["gen_ppl_byte"] == pytest.approx(math.exp(total / len("".join(texts).encode())), rel=1e-5)


def test_a_long_prompt_gives_way_to_the_text(scorer):
    """The scorer's context is 48, and each of these words is one token."""
    loaded = load_scorer(scorer)
    assert len(loaded.encode(" act" * 9)) == 9
    passages = [Passage(" act" * text, " act" * prompt) for text, prompt in ((5, 100), (5, 43), (100, 100), (100, 3))]
    scores = [output.score for output in loaded.read(passages, "paper")]
    assert [score.scored_tokens for score in scores] == [5, 5, 24, 45]
    assert scores[0] == pytest.approx(scores[1])

"""Scorers whose figures would mean nothing, texts of unlike lengths, and the paths and units of `langdit score`."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from langdit.evaluation.lengths import like_lengths
from langdit.evaluation.scorer import Scorer
from langdit.evaluation.scorer_files import fetch_scorer
from tests.support import FIXTURES, documents, langdit_here, run_here, write_corpus, write_sweep

BERT = {"vocab_size": 300, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def saved(model, scorer, folder, **config):
    """The model with the scorer's tokenizer."""
    shutil.copytree(scorer, folder)
    model.save_pretrained(folder)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder


def bert(is_decoder):
    torch.manual_seed(0)
    return transformers.BertLMHeadModel(transformers.BertConfig(**BERT, is_decoder=is_decoder))


def with_token(scorer, folder, **added):
    tokenizer = transformers.AutoTokenizer.from_pretrained(shutil.copytree(scorer, folder))
    tokenizer.add_special_tokens(added)
    tokenizer.save_pretrained(folder)
    return folder


def score(tmp_path, scorer, *options, texts=("the union is strong", "our people must act")):
    (tmp_path / "texts.json").write_text(json.dumps(texts))
    return langdit_here("score", tmp_path / "texts.json", "--scorer", scorer, *options)


@pytest.mark.parametrize("names", [["BertLMHeadModel"], None])
@pytest.mark.parametrize("is_decoder", [False, True])
def test_a_scorer_is_judged_by_what_it_sees_and_not_by_its_name(is_decoder, names, tmp_path, scorer):
    code, _, errors = score(tmp_path, saved(bert(is_decoder), scorer, tmp_path / "bert", architectures=names))
    assert code == (0 if is_decoder else 2)
    assert ("sees ahead" in errors) != is_decoder


def test_a_causal_model_scores_whatever_it_was_saved_as(tmp_path, scorer):
    base = saved(transformers.AutoModel.from_pretrained(scorer), scorer, tmp_path / "base")
    figures = [json.loads(score(tmp_path, each, "--json")[1])["gen_ppl"] for each in (base, scorer)]
    assert figures[0] == figures[1]


def test_a_classifier_is_no_scorer(tmp_path, scorer):
    model = transformers.GPT2ForSequenceClassification.from_pretrained(scorer)
    assert "score.weight" in score(tmp_path, saved(model, scorer, tmp_path / "classifier"))[2]


def test_weights_that_are_not_finite_are_refused(tmp_path, scorer):
    model = transformers.AutoModelForCausalLM.from_pretrained(scorer).requires_grad_(False)
    model.transformer.ln_f.bias[0] = torch.nan
    assert "not finite" in score(tmp_path, saved(model, scorer, tmp_path / "broken"))[2]


def test_a_token_without_a_row_is_named_where_it_occurs(tmp_path, scorer):
    unresized = with_token(scorer, tmp_path / "unresized", pad_token="[PAD]")
    code, _, errors = score(tmp_path, unresized, texts=["the union[PAD]"])
    assert code == 2
    assert "no row for the token '[PAD]'" in errors
    assert score(tmp_path, unresized)[0] == 0


@pytest.mark.parametrize("fault", ["sees ahead", "no row for the token"])
def test_a_sweep_refuses_a_bad_scorer_before_it_trains(fault, tmp_path, scorer, workspace):
    folder = tmp_path / "bad"
    bad = saved(bert(False), scorer, folder) if fault == "sees ahead" else with_token(scorer, folder, pad_token="[PAD]")
    _, errors = run_here(write_sweep(tmp_path, bad), expect=2)
    assert fault in errors
    assert "eval.scorer" in errors
    assert not (workspace / "trials").exists()


def test_a_scorer_is_tried_once_until_its_files_change(tmp_path, scorer, monkeypatch):
    folder = with_token(scorer, tmp_path / "own", additional_special_tokens=["<image>"])
    fetch_scorer(str(folder))
    monkeypatch.setattr(Scorer, "check_vocabulary", lambda _: 1 / 0)
    assert fetch_scorer(str(folder)) == folder
    (folder / "config.json").write_text((folder / "config.json").read_text() + "\n")
    with pytest.raises(ZeroDivisionError):
        fetch_scorer(str(folder))


@pytest.mark.parametrize("longer", ["samples", "texts in --reference"])
def test_the_longer_side_is_cut_for_the_distances_alone(longer, tmp_path, scorer):
    tokenizer = transformers.AutoTokenizer.from_pretrained(scorer)

    def texts(count, seed, tokens):
        in_ascii = (text.encode("ascii", "ignore").decode() for text in documents(count, seed))
        return [tokenizer.decode(tokenizer.encode(text)[:tokens]) for text in in_ascii]

    def figures(ours, theirs):
        (tmp_path / "real.json").write_text(json.dumps(texts(32, 2, theirs)))
        options = "--json", "--reference", tmp_path / "real.json"
        _, output, errors = score(tmp_path, scorer, *options, texts=texts(16, 1, ours))
        return json.loads(output), errors

    expected, nothing_cut = figures(6, 6)
    found, errors = figures(40, 6) if longer == "samples" else figures(6, 40)
    for name in ("mmd", "mauve", "real_mmd", "real_mauve", "shuffled_mmd"):
        assert found[name] == pytest.approx(expected[name], abs=1e-5)
    assert (found["scored_tokens"] > expected["scored_tokens"]) == (longer == "samples")
    assert f"the {longer} are cut" in errors
    assert "are cut" not in nothing_cut


def test_cut_lengths_are_alike_and_do_not_follow_the_order_of_the_texts():
    samples = np.random.default_rng(0).integers(5, 100, 300).tolist()
    ours, theirs = like_lengths(samples, [60] * 600)
    assert ours == [min(length, 60) for length in samples]
    assert sorted(theirs) == sorted(ours * 2)
    assert np.mean(theirs[:300]) == pytest.approx(np.mean(theirs[300:]), rel=0.1)


@pytest.mark.parametrize("count", [20, 2000])
def test_lengths_from_one_distribution_stay_whole(count):
    one, other = (np.random.default_rng(0).lognormal(4, 1, (2, count)).astype(int) + 1).tolist()
    assert like_lengths(one, other) == (one, other)


@pytest.mark.parametrize("start", ["", "./", "~/"])
def test_every_path_may_be_relative_or_start_at_home(start, tmp_path, scorer, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(shutil.copytree(scorer, tmp_path / "gpt") if start == "~/" else tmp_path)
    shutil.copytree(scorer, tmp_path / "own")
    shutil.copytree(FIXTURES / "langflow-tiny", tmp_path / "model")
    write_corpus(tmp_path / "real.txt", 4)
    tokenizer = f"--tokenizer={start}own"
    code, _, errors = langdit_here("sample", f"{start}model", "--nfe", 2, tokenizer, f"--out={start}out.jsonl")
    assert code == 0, errors
    assert (tmp_path / "out.jsonl").exists()
    options = f"--scorer={start}own", f"--reference={start}real.txt", tokenizer
    code, _, errors = langdit_here("score", f"{start}out.jsonl", *options)
    assert code == 0, errors


def test_a_missing_tokenizer_is_named_by_its_option(tmp_path, scorer):
    assert "--tokenizer: " in score(tmp_path, scorer, "--tokenizer", tmp_path / "gone")[2]


def test_an_error_in_ln_units_says_so(tmp_path, scorer):
    lines = [line for line in score(tmp_path, scorer)[1].splitlines() if line.endswith("(in ln units)")]
    assert [line.split()[0] for line in lines] == ["gen_ppl_se", "gen_ppl_byte_se"]
    assert json.loads(score(tmp_path, scorer, "--json")[1])["gen_ppl_byte_se_unit"] == "ln"

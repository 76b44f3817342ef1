"""MMD and MAUVE, against direct computations."""

import json
import math
import statistics
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import langdit
from langdit.data.tokens import Corpus
from langdit.evaluation.distances import mauve, mmd
from langdit.evaluation.model_evaluator import ModelEvaluator
from langdit.evaluation.scorer import Scorer
from tests.support import documents, langdit_here, make_scorer, run_folder, run_here, write_sweep


def double_sum(ours, real):
    width = statistics.median(math.dist(a, b) for a, b in combinations(real, 2))

    def mean_kernel(one, other):
        pairs = [(a, b) for i, a in enumerate(one) for j, b in enumerate(other) if one is not other or i != j]
        return statistics.fmean(math.exp(-(math.dist(a, b) ** 2) / (2 * width**2)) for a, b in pairs)

    squared = mean_kernel(ours, ours) + mean_kernel(real, real) - 2 * mean_kernel(ours, real)
    return math.copysign(abs(squared) ** 0.5, squared)


def direct_features(folder, texts, prompts=None):
    """One text at a time, from the base model's own last layer. The prompts must end between tokens."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModel.from_pretrained(folder).eval()
    found = []
    for text, prompt in zip(texts, prompts or [""] * len(texts), strict=True):
        ids = torch.tensor([tokenizer.encode(prompt + text)[: model.config.n_positions]])
        states = model(ids).last_hidden_state[0, len(tokenizer.encode(prompt)) :].detach().double().numpy()
        found.append([each / np.linalg.norm(each) for each in (states.mean(0), states[-1])])
    return np.array(found)


@pytest.mark.parametrize("shift", [0, 0.5])
def test_mmd_is_the_double_sum(shift):
    source = np.random.default_rng(3)
    ours = source.normal(shift, size=(17, 2, 5))
    real = source.normal(size=(12, 2, 5))
    expected = double_sum(ours[:, 0], real[:, 0])
    assert (expected < 0) == (shift == 0)
    assert mmd(ours, real) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("overlap", [0, 0.25, 0.5, 0.9, 1])
def test_mauve_of_mixtures_whose_overlap_is_known(overlap):
    """Each side has `overlap` of its texts in 20 shared modes, and the rest in 10 of its own."""

    def side(own):
        shared = round(400 * overlap)
        modes = [*(np.arange(shared) % 20), *(own + np.arange(400 - shared) % 10)]
        angles = 2 * np.pi * 7 * np.array(modes) / 40  # Spread round a circle, so that PCA drops no direction.
        return np.stack([np.zeros((400, 2)), np.stack([np.cos(angles), np.sin(angles)], axis=1)], axis=1)

    p = np.array([overlap, 1 - overlap, 0])
    q = np.array([overlap, 0, 1 - overlap])
    mixed = np.linspace(1e-6, 1 - 1e-6, 25)
    x, y = ([math.exp(-5 * stats.entropy(one, each * p + (1 - each) * q)) for each in mixed[::-1]] for one in (q, p))
    assert mauve(side(20), side(30)) == pytest.approx(integrate.trapezoid([1, *y, 0], [0, *x, 1]), abs=0.01)


def score(tmp_path, scorer, texts, reference):
    (tmp_path / "texts.json").write_text(json.dumps(texts))
    (tmp_path / "real.txt").write_text("\n".join(reference), encoding="utf-8")
    code, output, errors = langdit_here(
        "score", tmp_path / "texts.json", "--reference", tmp_path / "real.txt", "--scorer", scorer, "--json"
    )
    assert code == 0, errors
    return json.loads(output), errors


def test_score_gives_both_for_any_texts(tmp_path, scorer):
    texts = ["a", *(text[::-1][:9].ljust(60, "x") for text in documents(29, 1))]
    real = [text * 4 for text in documents(70)]  # Both sides fill the scorer's context, so neither is cut.
    result, errors = score(tmp_path, scorer, ["", *texts], real)
    ours = direct_features(scorer, texts)
    theirs = direct_features(scorer, real)
    assert result["mmd"] == pytest.approx(double_sum(ours[:, 0], theirs[:, 0]), rel=1e-4)
    assert result["mauve"] < result["real_mauve"]
    assert score(tmp_path, scorer, real, real)[0]["mauve"] == pytest.approx(1)
    assert result["real_mmd"] < min(result["mmd"], result["shuffled_mmd"])
    assert result["compared_samples"] == 30
    assert "thousands" in errors


@pytest.mark.parametrize(
    ("texts", "real", "missing", "message"),
    [
        (documents(3), documents(40), ["mmd", "mauve"], "There are 3 to score, and 40"),
        (documents(40), documents(1), ["mmd", "mauve"], "and 1 in --reference"),
        (documents(40), documents(10), ["real_mmd", "real_mauve"], "floors have no value"),
        (documents(40), documents(79), ["real_mauve", "shuffled_mauve"], "needs 80 texts in --reference"),
        (documents(40), documents(1) * 20, ["mmd"], "are the same"),
    ],
)
def test_too_few_texts_give_a_message_and_no_number(texts, real, missing, message, tmp_path, scorer):
    result, errors = score(tmp_path, scorer, texts, real)
    assert [result[name] for name in missing] == [None] * len(missing)
    assert message in errors
    assert result["gen_ppl"] > 1


def held_out(workspace, first, count):
    spec = langdit.load(workspace / run_folder(workspace, "R1-seed1").path).spec
    corpus = Corpus(next(workspace.glob("data/*/manifest.json")).parent, spec.data)
    return corpus.tokenizer, corpus.held_out_rows(0, first + count)[first:].tolist()


def test_they_are_filled_in_for_stored_samples_or_come_from_the_one_pass(tmp_path, scorer, workspace, monkeypatch):
    sweep = write_sweep(tmp_path, scorer, {"eval.samples": 20}, seeds=[1, 2])
    read = Scorer.read
    passed = []
    run_here(sweep, "--seeds", 1)
    with monkeypatch.context() as patched:
        patched.delattr(ModelEvaluator, "samples")
        run_here(sweep, "--seeds", 1, "--set", "eval.metrics=mmd,mauve")

    def recording_read(self, passages, *rest):
        passed.extend(passages)
        return read(self, passages, *rest)

    monkeypatch.setattr(Scorer, "read", recording_read)
    output, _ = run_here(sweep, "--set", "eval.metrics=mmd,mauve", mirror=True)
    assert len(passed) == 20
    for words in ("MMD", "MAUVE wants thousands", "floor"):
        assert words in output

    tables = langdit.analysis.load(workspace)
    mirrored = langdit.analysis.load(workspace / "mlflow.db").evaluations
    assert (
        mirrored.set_index("seed")[["mmd", "mauve"]].to_dict()
        == tables.evaluations.set_index("seed")[["mmd", "mauve"]].to_dict()
    )
    first, second = (
        direct_features(scorer, [tokenizer.decode(row, False) for row in rows])
        for tokenizer, rows in (held_out(workspace, start, 20) for start in (0, 20))
    )
    for row in tables.evaluations.itertuples():
        ours = direct_features(scorer, tables.samples[tables.samples["seed"] == row.seed]["text"].tolist())
        expected = [double_sum(each[:, 0], second[:, 0]) for each in (ours, first)] + [mauve(ours, second)]
        assert [row.mmd, row.real_mmd, row.mauve] == pytest.approx(expected, abs=1e-4)
        assert row.shuffled_mmd != row.real_mmd


@pytest.mark.parametrize(("samples", "message"), [(6, "8 samples or more"), (60, "two sets of 60 held-out rows")])
def test_a_sweep_with_too_few_says_so_and_has_no_number(samples, message, tmp_path, scorer, workspace):
    sweep = write_sweep(tmp_path, scorer, {"eval.samples": samples, "eval.metrics": "mmd,mauve"})
    assert message in run_here(sweep)[1]
    (row,) = langdit.analysis.load(workspace).evaluations.itertuples()
    assert np.isnan([row.mmd, row.mauve, row.real_mmd]).all()
    assert "MAUVE has no value for R1" in langdit_here("report", sweep)[2]


def test_a_plugin_keeps_a_name_that_is_now_built_in(tmp_path, scorer, workspace):
    source = "from langdit import plugins\nplugins.metric('mmd', better='lower', label='MMD')(len)\n"
    (tmp_path / "mine.py").write_text(source)
    run_here(write_sweep(tmp_path, scorer, {"eval.metrics": "mmd"}, plugins=["mine.py"]))
    assert langdit.analysis.load(workspace).evaluations["mmd"].tolist() == [6]


def test_a_prompt_is_context_and_nothing_else(tmp_path, workspace):
    """The scorer here has one token a byte, so every prompt ends between tokens."""
    (tmp_path / "corpus.txt").write_text("\n".join(text.encode("ascii", "ignore").decode() for text in documents(400)))
    scorer = make_scorer(tmp_path / "scorer", rows=257)
    run_here(write_sweep(tmp_path, scorer, {"eval.samples": 12, "eval.prompt_tokens": 3, "eval.metrics": "mmd"}))
    tables = langdit.analysis.load(workspace)
    tokenizer, rows = held_out(workspace, 0, 24)
    (row,) = tables.evaluations.itertuples()
    samples = tables.samples
    assert [ids[:3].tolist() for ids in samples["token_ids"]] == [each[:3] for each in rows[:12]]
    generated = [ids[3:] for ids in samples["token_ids"]]
    assert row.entropy == pytest.approx(np.mean([stats.entropy(np.bincount(ids)) for ids in generated]))
    assert samples["text"].tolist() == [tokenizer.decode(ids, False) for ids in generated]

    real = [[tokenizer.decode(part, False) for part in (each[:3], each[3:])] for each in rows]
    words = AutoTokenizer.from_pretrained(scorer)
    model = AutoModelForCausalLM.from_pretrained(scorer).eval()
    for pairs, stored in (
        (zip(samples["prompt"], samples["text"], strict=True), row.gen_ppl),
        (real[:12], row.real_gen_ppl),
    ):
        losses = []
        for prompt, text in pairs:
            ids = torch.tensor(words.encode(prompt + text))
            losses += torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")[
                len(prompt) - 1 :
            ].tolist()
        assert stored == pytest.approx(math.exp(np.mean(losses)), rel=1e-5)
    ours = direct_features(scorer, samples["text"], samples["prompt"].tolist())
    others = direct_features(scorer, [text for _, text in real[12:]], [prompt for prompt, _ in real[12:]])
    assert row.mmd == pytest.approx(double_sum(ours[:, 0], others[:, 0]), abs=1e-4)
    assert langdit_here("report", tmp_path / "tiny.yaml")[0] == 0
    assert "continue 3 held-out tokens" in next(workspace.glob("reports/*/tables.md")).read_text()

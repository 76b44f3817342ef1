"""GenPPL and the diversity metrics, against direct computations."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer

import langdit
from langdit.evaluation.metrics import Sample, measure
from langdit.evaluation.scorer_files import fetch_scorer
from tests.support import (
    AUTOREGRESSIVE,
    FIXTURES,
    MASKED,
    PLAID,
    RUNGS,
    evaluation_keys,
    langdit_here,
    run_folder,
    run_here,
    write_sweep,
)

END = "<|endoftext|>"
TEXTS = [
    "the union is strong",
    "",
    "a",
    f"peace{END}our people{END}must{END}",
    f"{END}the congress{END} act",
    "和平 café",
    "long text " * 30,
]


def direct(folder, texts, protocol):
    """One text at a time, with transformers' own loss. Gives the summed NLL and the scored tokens."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder).eval()
    total = count = 0
    for text in texts:
        ids = torch.tensor([tokenizer.encode(text)[: model.config.n_positions]], dtype=torch.long)
        is_end = ids == tokenizer.eos_token_id
        labels = ids.masked_fill(is_end & (is_end.cumsum(1) > 1), -100) if protocol == "mdlm" else ids
        scored = int((labels[:, 1:] != -100).sum())
        if scored:
            with torch.no_grad():
                total += float(model(ids, labels=labels).loss) * scored
            count += scored
    return total, count


def score(tmp_path, texts, *options):
    (tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    code, output, errors = langdit_here("score", tmp_path / "texts.jsonl", "--json", *options)
    assert code == 0, errors
    return json.loads(output)


@pytest.mark.parametrize("protocol", ["paper", "langflow", "mdlm"])
@pytest.mark.parametrize("batch", [1, 2, 3, 64])
def test_genppl_equals_a_direct_computation(protocol, batch, tmp_path, scorer):
    total, count = direct(scorer, TEXTS, protocol)
    result = score(tmp_path, TEXTS, "--scorer", scorer, "--protocol", protocol, "--batch", batch)
    assert result["gen_ppl"] == pytest.approx(math.exp(total / count), rel=1e-5)
    assert result["scored_tokens"] == count


def test_the_default_scorer_per_token_and_per_byte(tmp_path):
    folder = fetch_scorer("distilbert/distilgpt2")
    texts = [*TEXTS[:5], "The 和平 café"]
    total, count = direct(folder, texts, "paper")
    first_tokens = ["the", "", "a", "peace", END, "The"]
    size = sum(len(text.encode()) - len(first) for text, first in zip(texts, first_tokens, strict=True))
    result = score(tmp_path, texts, "--batch", 3)
    assert result["scored_bytes"] == size
    assert [result["gen_ppl"], result["gen_ppl_byte"]] == pytest.approx(
        [math.exp(total / count), math.exp(total / size)], rel=1e-4
    )


def test_nothing_to_score_gives_no_number(tmp_path, scorer):
    result = score(tmp_path, ["", "a"], "--scorer", scorer)
    assert result["gen_ppl"] is None
    assert result["scored_tokens"] == 0


def test_sampling_error_is_the_standard_error_when_lengths_are_equal():
    losses = [10.0, 14.0, 9.0, 20.0]
    assert measure([Sample([1], "", loss, 5, 9) for loss in losses])["gen_ppl_se"] == pytest.approx(
        stats.sem(np.array(losses) / 5)
    )


def test_diversity_is_per_sample_and_never_pooled():
    samples = [[1] * 6, [1] * 6, [2, 3, 2, 3, 2, 3], [4, 5, 6, 7, 8, 9]]
    expected = {
        "entropy": (math.log(2) + math.log(6)) / 4,
        "repetition": (2 / 3 + 2 / 3 + 1 / 3) / 4,
        "duplicates": 1 / 4,
    }
    measured = measure([Sample(ids, "", 0.0, 0, 0) for ids in samples])
    assert {name: measured[name] for name in expected} == pytest.approx(expected)


def test_a_new_protocol_evaluates_again_and_never_retrains(tmp_path, scorer, workspace):
    sweep = write_sweep(
        tmp_path, scorer, RUNGS["R7"] | {"data.framing": True, "data.tokenizer": str(scorer), "model.vocab_rows": 320}
    )
    run_here(sweep)
    run_here(sweep, "--set", "eval.nfe=2,3", "--set", "eval.temperature=[0.5, 1]")
    run_here(
        sweep,
        "--set",
        "eval.protocol=mdlm",
        "--set",
        "eval.self_cond=weighted",
        "--set",
        "eval.ode_rows=2",
        "--set",
        "eval.ode_steps=4",
    )
    attempts = run_folder(workspace, "R1-seed1").state().attempts
    assert [attempt["trains"] for attempt in attempts] == [True, False, False]
    _, _, evaluations, samples = langdit.analysis.load(workspace)
    assert len(evaluations) == evaluations["label"].nunique() == 5
    assert evaluations["nelbo"].nunique() == evaluations["ode_bound"].count() == 1
    assert (evaluations["real_entropy"] == evaluations["shuffled_entropy"]).all()
    assert (evaluations["real_gen_ppl"] != evaluations["shuffled_gen_ppl"]).all()
    for row in evaluations.itertuples():
        total, count = direct(scorer, samples[samples["evaluation_id"] == row.evaluation_id]["text"], row.protocol)
        assert row.gen_ppl == pytest.approx(math.exp(total / count), rel=1e-5)


@pytest.mark.parametrize(
    "change", [RUNGS["R7"], PLAID, MASKED, AUTOREGRESSIVE], ids=["langflow", "plaid", "masked", "autoregressive"]
)
def test_a_copied_checkpoint_gives_the_recorded_samples_at_any_batch_size(change, tmp_path, scorer, workspace):
    tokenizer = shutil.copytree(scorer, tmp_path / "tokenizer")
    run_here(write_sweep(tmp_path, scorer, change | {"data.tokenizer": str(tokenizer)}))
    folder = run_folder(workspace, "R1-seed1")
    recorded = folder.samples(*evaluation_keys(folder))
    assert langdit_here("sample", "R1-seed1", "--count", 6, "--batch", 4, "--out", tmp_path / "samples.jsonl")[0] == 0
    written = [json.loads(line) for line in (tmp_path / "samples.jsonl").read_text().splitlines()]
    assert written == [{key: sample[key] for key in ("sample_id", "text", "token_ids")} for sample in recorded]

    copy = shutil.copytree(workspace / folder.checkpoint_path(12), tmp_path / "elsewhere")
    shutil.rmtree(workspace)
    shutil.rmtree(tokenizer)
    model = langdit.load(copy)
    assert model.sample(3, batch=1).tolist() == [sample["token_ids"] for sample in recorded[:3]]
    assert model.decode(recorded[0]["token_ids"]) == recorded[0]["text"]
    assert model.sample(3, seed=1).tolist() != model.sample(3).tolist()
    (copy / "ema.safetensors").write_bytes((copy / "model.safetensors").read_bytes())
    with pytest.raises(langdit.InputError, match=r"ema\.safetensors is truncated or corrupt"):
        langdit.load(copy)


def test_sampling_a_released_folder():
    code, output, errors = langdit_here("sample", FIXTURES / "langflow-tiny", "-n", 2, "--nfe", 4)
    assert code == 0
    assert [len(line.split()) for line in output.splitlines()] == [8, 8]
    assert "without a tokenizer" in errors

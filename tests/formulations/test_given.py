"""Continuation and infilling."""

import json
from unittest.mock import patch

import pytest
import torch

import langdit
from langdit.api.model_files import OpenedModel
from langdit.api.pretrained import Model
from langdit.data.tokenizer import ByteTokenizer
from langdit.formulations.gaussian.noise import alpha_sigma
from langdit.formulations.language_model import Given, Sampling
from langdit.formulations.sampling import draw
from langdit.model.randomness import Draws
from tests.support import (
    AUTOREGRESSIVE,
    CPU,
    FLM,
    MASKED,
    PLAID,
    ROOT,
    UNIFORM,
    busy_model,
    langdit_here,
    run_here,
    write_sweep,
)

EVERY = pytest.mark.parametrize(
    "change",
    [{}, PLAID, FLM, UNIFORM, MASKED, AUTOREGRESSIVE],
    ids=["langflow", "plaid", "flm", "uniform", "masked", "autoregressive"],
)
END = ByteTokenizer.eos


def byte_model(*changes):
    return Model(
        OpenedModel(
            busy_model({"model.vocab_rows": 257, "data.length": 12}, *changes).float(), ByteTokenizer(), frozenset(), {}
        )
    )


@EVERY
def test_given_tokens_come_back_and_steer_the_rest(change):
    model = byte_model(change)
    suffix = None if change is AUTOREGRESSIVE else "z"
    samples = model.sample(40, prompt="é a", suffix=suffix)
    assert model.encode("é a") == [0xC3, 0xA9, 32, 97]
    assert samples[:, :4].tolist() == [model.encode("é a")] * 40
    if suffix is not None:
        assert samples[:, -1].tolist() == [122] * 40
    assert samples[:3].tolist() == model.sample(3, prompt=model.encode("é a"), suffix=suffix, batch=2).tolist()
    assert samples[:, 4:].tolist() != model.sample(40, prompt="0123", suffix=suffix)[:, 4:].tolist()
    assert model.sample(2, prompt="").tolist() == model.sample(2).tolist()


def test_the_autoregressive_model_continues_its_own_start_as_it_did():
    model = byte_model(AUTOREGRESSIVE)
    (free,) = model.sample(1)
    assert model.sample(1, prompt=free[:5]).tolist() == [free.tolist()]


@pytest.mark.parametrize("sampler", ["heun", "ddpm"])
def test_a_chosen_sampler_is_steered_too(sampler):
    model = byte_model()
    one, other = (model.sample(40, 6, sampler=sampler, prompt=prompt) for prompt in ("abcd", "0123"))
    assert one[:, :4].tolist() == [list(b"abcd")] * 40
    assert one[:, 4:].tolist() != other[:, 4:].tolist()


def test_the_denoiser_sees_the_given_tokens_under_one_fixed_noise():
    model = busy_model().eval()
    given = Given(torch.arange(16).view(2, 8), torch.tensor([1, 1, 0, 0, 0, 0, 0, 1]).bool())
    with patch.object(model, "embed", wraps=model.embed) as embed:
        draw(model, None, Draws(0, 0, range(2), CPU), model.vocabulary(), Sampling(4, given=given))
    x = model.codebook()[given.tokens][:, given.where]
    noises = []
    for call in embed.call_args_list:
        z, gamma, self_cond = call.args
        alpha, sigma = alpha_sigma(gamma)
        noises.append((z[:, given.where] - alpha * x) / sigma)
        torch.testing.assert_close(self_cond[:, given.where], x)
    assert len(noises) == 4
    assert float(noises[0].detach().std()) == pytest.approx(1, abs=0.25)
    for noise in noises:
        torch.testing.assert_close(noise, noises[0])


def test_a_frame_stays_around_the_given_text():
    (row,) = byte_model({"data.framing": True}).sample(1, prompt="ab", suffix="c").tolist()
    assert row[:3] == [END, 97, 98]
    assert row[-2:] == [99, END]


@pytest.mark.parametrize(
    ("change", "given", "message"),
    [
        ({}, {"prompt": "x" * 20}, "12 tokens, and 20 go to the prompt. Shorten the text by 9"),
        (MASKED, {"prompt": "x" * 6, "suffix": "x" * 6}, "12 go to the prompt and the suffix"),
        ({"data.framing": True}, {"prompt": "x" * 11}, "Shorten the text by 1"),
        (AUTOREGRESSIVE, {"suffix": "x"}, "cannot take a suffix"),
        ({}, {"prompt": [257]}, "from 0 to 256"),
        ({}, {"prompt": [[1, 2], [3, 4]]}, "one row of token ids"),
        ({}, {"prompt": [1.5]}, "one row of token ids"),
        ({}, {"prompt": "\udce9"}, "not valid Unicode"),
    ],
)
def test_what_cannot_be_given(change, given, message):
    with pytest.raises(langdit.InputError, match=message):
        byte_model(change).sample(1, **given)


def test_the_command_with_plugins_that_can_and_cannot_continue(tmp_path, scorer, workspace):
    plugins = [str(ROOT / "sweeps" / "examples" / name) for name in ("sampler.py", "language_model.py")]
    run_here(
        write_sweep(
            tmp_path,
            scorer,
            plugins=plugins,
            variants={"bigram": {"set": {"formulation.name": "bigram"}}},
            rungs={"R2": {"model.norm": "rms"}},
        )
    )
    given = "--prompt", "ab", "--suffix", "yz", "--plugin", plugins[0], "--plugin", plugins[1]
    assert langdit_here("sample", "R1-seed1", *given, "--sampler", "renoise", "--out", tmp_path / "out.jsonl")[0] == 0
    texts = [json.loads(line)["text"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert {text[:2] for text in texts} == {"ab"}
    assert {text[-2:] for text in texts} == {"yz"}
    code, _, errors = langdit_here("sample", "bigram-seed1", *given)
    assert code == 2
    assert "language_model.py" in errors
    assert "cannot continue a prompt" in errors

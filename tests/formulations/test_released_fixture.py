"""R1 against what LangFlow's authors' implementation computes from the same weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import langdit
from langdit.formulations.building import build
from langdit.formulations.gaussian.noise import add_noise
from langdit.formulations.gaussian.released import read_release
from tests.support import FIXTURES

FOLDER = FIXTURES / "langflow-tiny"
EXPECTED = load_file(FOLDER / "expected.safetensors")


def close(actual, name, tolerance=1e-4):
    assert_close(actual.to(EXPECTED[name].dtype), EXPECTED[name], atol=tolerance, rtol=1e-4)


@pytest.fixture
def model():
    spec, weights = read_release(FOLDER)
    built = build(spec, 0)
    built.load_state_dict(weights)
    return built.eval()


@pytest.mark.parametrize("plain", [True, False])
def test_training_tensors(model, plain):
    vocabulary = model.vocabulary(plain=plain)
    close(model.schedule.gamma(EXPECTED["quantile"]), "gamma")
    z = add_noise(vocabulary.rows(EXPECTED["tokens"]), EXPECTED["gamma"], EXPECTED["noise"])
    close(z, "z")
    first, _ = model.features(z, EXPECTED["gamma"], None, vocabulary)
    close(vocabulary.logits(first), "logits")
    mean, _ = vocabulary.posterior(first)
    close(mean, "posterior_mean")
    second, _ = model.features(z, EXPECTED["gamma"], mean, vocabulary)
    close(vocabulary.logits(second), "logits_self_conditioned")
    loss = vocabulary.loss(second, EXPECTED["tokens"], torch.full((4,), 1 / 32)).total
    close(loss, "cross_entropy")
    loss.backward()
    close(model.embedding.grad, "codebook_grad")


@torch.no_grad()
def test_sampler_states(model):
    close(model.sampling_levels(8), "sampler_gammas", 2e-2)
    levels = EXPECTED["sampler_gammas"].double()
    z = EXPECTED["sampler_start"].double()
    self_cond = None
    states = []
    for call in range(7):
        mean, self_cond = model.denoise(z, levels[call], self_cond, model.vocabulary(), 1.0, None)
        z = model.transition(z, mean.double(), levels[call], levels[call + 1], None)
        states.append(z)
    close(torch.stack(states), "sampler_states")


def test_public_model_reproduces_logits_and_tokens():
    model = langdit.load(str(FOLDER))
    close(model.logits(EXPECTED["z"], EXPECTED["gamma"]), "logits")
    close(model.logits(EXPECTED["z"], EXPECTED["gamma"], EXPECTED["posterior_mean"]), "logits_self_conditioned")
    assert torch.equal(model.sample(4, nfe=8, start=EXPECTED["sampler_start"]), EXPECTED["sampler_tokens"])


def test_a_release_is_read_as_data_and_strictly(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "release")
    config = json.loads((folder / "config.json").read_text())
    (folder / "model.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModel": "model.LangFlow"}}))
    langdit.load(folder)
    assert not (tmp_path / "ran").exists()

    weights = load_file(FOLDER / "model.safetensors")
    del weights["backbone.blocks.1.attn_out.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(langdit.InputError, match=r"blocks\.1\.attention\.out"):
        langdit.load(folder)
    (folder / "config.json").write_text(json.dumps(config | {"use_bias": False}))
    with pytest.raises(langdit.InputError, match="use_bias"):
        langdit.load(folder)


def test_a_release_loads_by_hub_id(tmp_path, monkeypatch):
    repository = tmp_path / "models--lab--langflow"
    shutil.copytree(FOLDER, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    close(langdit.load("lab/langflow").logits(EXPECTED["z"], EXPECTED["gamma"]), "logits")

"""The built-in probes against plain formulas, finite differences and plain attention maps."""

import math
from collections import Counter
from decimal import Decimal, localcontext

import numpy as np
import pytest
import torch
from torch.nn import functional

from langdit import registry
from langdit.data.tokens import Corpus
from langdit.evaluation.model_evaluator import Sharder
from langdit.evaluation.probes import attention, confidence
from langdit.evaluation.probes.codebook_gradient import codebook_gradient
from langdit.evaluation.probes.held_out import HeldOut, starting_levels
from langdit.evaluation.probes.loss_by_noise import loss_by_noise
from langdit.formulations.building import build
from langdit.model.layers import Attention
from langdit.model.randomness import Draws
from langdit.registry.plugin_code import activate
from langdit.registry.plugin_search import grouped, read_plugin
from langdit.training.distributed import DistributedContext
from tests.support import (
    AUTOREGRESSIVE,
    CPU,
    FLM,
    MASKED,
    PLAID,
    ROOT,
    RUNGS,
    UNIFORM,
    busy_model,
    langdit_here,
    tiny_spec,
    write_sweep,
)

BYTES = {"model.vocab_rows": 257, "model.depth": 2}
LEVELS = (-3.0, 0.5)
T = (np.arange(16) + 0.5) / 16


@pytest.fixture(scope="module")
def tokens_folder(tmp_path_factory, scorer):
    folder = tmp_path_factory.mktemp("probed")
    assert langdit_here("data", "prepare", write_sweep(folder, scorer), "--workspace", folder / "runs")[0] == 0
    return next((folder / "runs").glob("data/*/manifest.json")).parent


@pytest.fixture
def probed(tokens_folder):
    """Makes a model in float64 and its held-out rows, which come in chunks of uneven size."""

    def make(*changes):
        model = busy_model(BYTES, *changes).eval().requires_grad_(False)
        sharder = Sharder(DistributedContext(), lambda: False)
        return model, HeldOut(model, Corpus(tokens_folder, model.spec.data), 0, LEVELS, 7, sharder, lambda: None)

    with torch.no_grad():
        yield make


def draws_of(held_out):
    return Draws(0, 0, range(len(held_out.tokens)), CPU)


def log_frequencies(tokens_folder, length=8):
    ids = np.fromfile(tokens_folder / "train.bin", np.uint16)
    ids = ids[: len(ids) // length * length].tolist()
    counts = Counter(ids)
    return torch.tensor([math.log((counts[token] or 0.5) / len(ids)) for token in range(257)], dtype=torch.float64)


def noisy(held_out, codebook, gamma):
    """z, α and σ."""
    alpha = (1 + math.exp(gamma)) ** -0.5
    sigma = (1 + math.exp(-gamma)) ** -0.5
    x = codebook[held_out.tokens]
    return alpha * x + sigma * draws_of(held_out).normal("probe", *x.shape[1:]).double(), alpha, sigma


def logits_of(model, z, gamma, self_cond=None, codebook=None):
    vocabulary = model.vocabulary(codebook, plain=True)
    return vocabulary.logits(model.features(z, torch.tensor([gamma]).double(), self_cond, vocabulary)[0])


def losses_of(logits, tokens):
    return functional.cross_entropy(logits.transpose(1, 2), tokens, reduction="none")


def test_the_levels_are_those_of_the_starting_schedule():
    mu = 4.723 + math.log(0.01 * 16 / 768)
    assert starting_levels(build(tiny_spec(), 1)) == pytest.approx(mu - 0.852 * np.log(-np.log(T)), abs=1e-3)
    assert starting_levels(build(tiny_spec(RUNGS["R7"]), 2)) == starting_levels(build(tiny_spec(), 1))
    assert starting_levels(build(tiny_spec(PLAID), 1)) == pytest.approx(-3 + 9 * T, abs=1e-3)
    kept = 1 - 0.999 * T
    assert starting_levels(build(tiny_spec(MASKED), 1)) == pytest.approx(np.log((1 - kept) / kept), abs=1e-3)
    assert starting_levels(build(tiny_spec(AUTOREGRESSIVE), 1)) == ()


@pytest.mark.parametrize("change", [RUNGS["R7"], PLAID], ids=["langflow", "plaid"])
@pytest.mark.parametrize("equal_norms", [True, False])
def test_a_gaussian_loss_by_noise_is_the_plain_formula(change, equal_norms, probed, tokens_folder):
    model, held_out = probed(change)
    if not equal_norms:
        model.codebook = lambda: model.embedding
    codebook = model.codebook()
    curves = loss_by_noise(model, held_out)
    for gamma in LEVELS:
        z, alpha, sigma = noisy(held_out, codebook, gamma)
        first = logits_of(model, z, gamma)
        second = logits_of(model, z, gamma, first.softmax(-1) @ codebook)
        bayes = log_frequencies(tokens_folder) - torch.cdist(z, alpha * codebook[None]) ** 2 / (2 * sigma**2)
        first, second, alone = (float(losses_of(each, held_out.tokens).mean()) for each in (first, second, bayes))
        assert {name: points[gamma] for name, points in curves.items()} == pytest.approx(
            {
                "cross_entropy": second,
                "alone": alone,
                "context_gain": alone - second,
                "self_conditioning_gain": first - second,
            }
        )


def test_a_masked_loss_by_noise_is_of_the_masked_positions(probed, tokens_folder):
    model, held_out = probed(MASKED)
    curves = loss_by_noise(model, held_out)
    tokens = held_out.tokens
    for gamma in LEVELS:
        kept = 1 / (1 + math.exp(gamma))
        masked = torch.from_numpy(draws_of(held_out).precise_uniform("probe", 8) < 1 - kept)
        logits = model.network.head(model.hidden(torch.where(masked, 257, tokens), model.vocabulary()))
        assert curves["cross_entropy"][gamma] == pytest.approx(float(losses_of(logits, tokens)[masked].mean()))
        assert curves["alone"][gamma] == pytest.approx(-float(log_frequencies(tokens_folder)[tokens[masked]].mean()))
    assert list(curves) == ["cross_entropy", "alone", "context_gain"]


def test_a_uniform_loss_by_noise_is_of_the_changed_positions(probed, tokens_folder):
    model, held_out = probed(UNIFORM)
    curves = loss_by_noise(model, held_out)
    tokens = held_out.tokens
    for gamma in LEVELS:
        kept = 1 / (1 + math.exp(gamma))
        state = torch.cat([rows.state(gamma) for rows in held_out])
        changed = state != tokens
        assert float(changed.double().mean()) == pytest.approx(1 - kept, abs=0.05)
        level = torch.full((len(tokens),), -math.log(kept), dtype=torch.float64)
        logits = model.network.head(model.network(model.embedding[state], level)[0])
        assert curves["cross_entropy"][gamma] == pytest.approx(float(losses_of(logits, tokens)[changed].mean()))
        assert curves["alone"][gamma] == pytest.approx(-float(log_frequencies(tokens_folder)[tokens[changed]].mean()))


def test_a_one_hot_loss_by_noise_is_that_of_the_identity_codebook(probed, tokens_folder):
    model, held_out = probed(FLM)
    curves = loss_by_noise(model, held_out)
    identity = torch.eye(257, dtype=torch.float64)
    for gamma in LEVELS:
        alpha, sigma = (1 + math.exp(gamma)) ** -0.5, (1 + math.exp(-gamma)) ** -0.5
        z = alpha * identity[held_out.tokens] + sigma * draws_of(held_out).normal("noise", 8, 257).double()
        bayes = log_frequencies(tokens_folder) - torch.cdist(z, alpha * identity[None]) ** 2 / (2 * sigma**2)
        loss, alone = (float(losses_of(each, held_out.tokens).mean()) for each in (logits_of(model, z, gamma), bayes))
        found = {name: points[gamma] for name, points in curves.items()}
        assert found == pytest.approx({"cross_entropy": loss, "alone": alone, "context_gain": alone - loss})


def test_an_autoregressive_loss_is_by_position(probed, tokens_folder):
    model, held_out = probed(AUTOREGRESSIVE)
    curves = loss_by_noise(model, held_out)
    tokens = held_out.tokens
    for position in range(8):
        before = torch.cat([torch.full((len(tokens), 1), 256), tokens[:, :position]], 1)
        logits = model.network.head(model.hidden(before, model.vocabulary()))[:, -1]
        expected = float(functional.cross_entropy(logits, tokens[:, position]))
        alone = -float(log_frequencies(tokens_folder)[tokens[:, position]].mean())
        assert curves["cross_entropy"][position] == pytest.approx(expected)
        assert curves["context_gain"][position] == pytest.approx(alone - expected)


def test_framing_is_counted_with_the_training_tokens(tokens_folder):
    corpus = Corpus(tokens_folder, tiny_spec({"data.framing": True}).data)
    rows = len(np.fromfile(tokens_folder / "train.bin", np.uint16)) // 6
    epoch = corpus.training_rows(0, range(1, 2), range(rows), rows)
    assert corpus.token_counts(260).tolist() == np.bincount(epoch.ravel(), minlength=260).tolist()


DISTANCE = (torch.arange(8)[:, None] - torch.arange(8)).abs().double()


@pytest.mark.parametrize(
    ("change", "options", "scale", "bias"),
    [
        (RUNGS["R7"], None, 8**-0.5, 0 * DISTANCE),
        (MASKED, None, 8**-0.5, 0 * DISTANCE),
        (AUTOREGRESSIVE, None, 8**-0.5, torch.ones(8, 8).tril().log()),
        ({}, {"scale": 1, "attn_mask": -DISTANCE}, 1, -DISTANCE),
        ({}, {"attn_mask": DISTANCE < 2}, 8**-0.5, (DISTANCE < 2).log()),
    ],
    ids=["langflow", "masked", "causal", "biased", "windowed"],
)
def test_attention_is_that_of_plain_maps(change, options, scale, bias, probed, monkeypatch):
    def forward(self, h, cos, sin):
        mixed = functional.scaled_dot_product_attention(*self.project(h, cos, sin), **options)
        return self.out(mixed.transpose(1, 2).flatten(2))

    if options:
        monkeypatch.setattr(Attention, "forward", forward)
    monkeypatch.setattr(attention, "_LOGITS_AT_ONCE", 400)
    model, held_out = probed(change)
    inputs = {block.attention: [] for block in model.network.blocks}
    for module, seen in inputs.items():
        module.register_forward_pre_hook(lambda module, arguments, seen=seen: seen.append(arguments))
    curves = attention.attention(model, held_out)
    for layer, (module, seen) in enumerate(inputs.items()):
        projected = [module.project(*arguments) for arguments in seen]
        logits = torch.cat([scale * torch.einsum("bhqe,bhke->bhqk", query, key) for query, key, _ in projected])
        entropy = torch.distributions.Categorical(logits=logits + bias).entropy()
        assert curves["max_logit"][layer] == pytest.approx(float(logits[..., bias.isfinite()].abs().max()))
        assert curves["entropy"][layer] == pytest.approx(float(entropy.mean()))


@pytest.mark.parametrize("probe", ["attention", "residual"])
def test_a_shared_block_has_a_point_at_each_of_its_layers(probe, probed):
    examples = ROOT / "sweeps" / "examples"
    activate(grouped([read_plugin(name, examples) for name in ("shared_blocks.py", "probe.py")]))
    shared, shared_rows = probed({"model.network": "shared"})
    plain, plain_rows = probed()
    plain.network.blocks[1].load_state_dict(plain.network.blocks[0].state_dict())
    part = registry.find("probe", probe)
    assert part.call(shared, shared_rows, options=None) == part.call(plain, plain_rows, options=None)


@pytest.mark.parametrize("rung", ["R1", "R7"])
def test_the_codebook_gradients_are_finite_differences(rung, probed):
    model, held_out = probed(RUNGS[rung], {"model.width": 4, "model.depth": 1, "model.vocab_rows": 5})
    vars(held_out)["tokens"] = held_out.tokens[:10] % 5
    codebook = model.codebook().clone()
    gamma = LEVELS[0]

    def loss(in_state, in_shortcut):
        z = noisy(held_out, in_state, gamma)[0]
        return losses_of(logits_of(model, z, gamma, codebook=in_shortcut), held_out.tokens).mean()

    steps = 1e-6 * torch.eye(codebook.numel()).double().view(-1, *codebook.shape)
    state = torch.stack([loss(codebook + step, codebook) - loss(codebook - step, codebook) for step in steps]) / 2e-6
    shortcut = torch.stack([loss(codebook, codebook + step) - loss(codebook, codebook - step) for step in steps]) / 2e-6
    curves = codebook_gradient(model, held_out)
    assert curves["through_state"][gamma] == pytest.approx(float(state.norm()), rel=1e-5)
    assert curves["through_shortcut"][gamma] == pytest.approx(float(shortcut.norm()), rel=1e-5)
    assert curves["cosine"][gamma] == pytest.approx(float(torch.cosine_similarity(state, shortcut, 0)), abs=1e-5)


@pytest.mark.parametrize("rung", ["R6", "R7"])
def test_confidence_is_the_plain_formula(rung, probed, monkeypatch):
    monkeypatch.setattr(confidence, "_LOGITS_AT_ONCE", 257 * 20)
    model, held_out = probed(RUNGS[rung])
    codebook = model.codebook()
    curves = confidence.confidence(model, held_out)
    for gamma in LEVELS:
        p = logits_of(model, noisy(held_out, codebook, gamma)[0], gamma).softmax(-1).flatten(0, 1)
        entropy = -(p * p.log()).sum(-1)
        variance = p @ codebook.square().sum(-1) - (p @ codebook).square().sum(-1)
        ranks = torch.stack([entropy, variance]).argsort().argsort().double()
        sureness = float((1 - entropy / math.log(257)).mean())
        assert {name: points[gamma] for name, points in curves.items()} == pytest.approx(
            {
                "weight": sureness if rung == "R7" else 1,
                "confidence": sureness,
                "accuracy": float((p.argmax(-1) == held_out.tokens.flatten()).double().mean()),
                "rank_correlation": float(ranks.corrcoef()[0, 1]),
            }
        )


def test_a_nearly_certain_posterior_keeps_its_digits_in_float32():
    logits = [3, -37, -40]
    codebook = [2, -1, 5]
    with localcontext(prec=60):
        weights = [Decimal(logit).exp() for logit in logits]
        p = [weight / sum(weights) for weight in weights]
        entropy = -sum(each * each.ln() for each in p)
        moments = [sum(each * row**power for each, row in zip(p, codebook, strict=True)) for power in (1, 2)]
        variance = moments[1] - moments[0] ** 2
    rows = torch.tensor(codebook).float()
    _, *found = confidence._posterior(torch.tensor([logits]).float(), rows[:, None], rows**2)
    assert list(map(float, found)) == pytest.approx([float(entropy), float(variance)], rel=1e-5, abs=0)

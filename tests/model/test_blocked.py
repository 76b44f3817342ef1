"""Every blocked operation against the plain one, in value and gradient."""

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from langdit.model.head.blocked import BlockedVocabulary
from langdit.model.head.vocabulary import Features, Precision, Regression, Vocabulary

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


class Case:
    def __init__(self, rows=3, size=37, sharpness=1.0, dtype=torch.float64, device="cpu"):
        torch.manual_seed(0)

        def leaf(*shape, scale=1.0):
            return (scale * torch.randn(*shape)).to(device, dtype).requires_grad_()

        self.head = nn.Linear(6, size).to(device, dtype)
        self.codebook = leaf(size, 4)
        self.target = leaf(rows, 5, 4)
        self.error_weight = leaf(rows)
        self.features = Features(leaf(rows, 5, 6), leaf(rows, 5, 4, scale=sharpness))
        self.tokens = torch.randint(size, (rows, 5)).to(device)
        self.weight = torch.rand(rows).to(device, dtype)
        self.regression = Regression(self.target, self.error_weight, torch.arange(rows, device=device) == 1)
        self.inputs = [*self.features, *self.head.parameters(), self.codebook, self.target, self.error_weight]

    def pair(self, detach=False, block=4, precision=Precision()):  # noqa: B008
        tile = 10 if block < 64 else None
        blocked = BlockedVocabulary(self.head, self.codebook, detach, precision, block, tile)
        return blocked, Vocabulary(self.head, self.codebook, detach, Precision())

    def gradients(self, value):
        return torch.autograd.grad(3 * value, self.inputs, materialize_grads=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sharpness", [1, 300])
@pytest.mark.parametrize("block", [1, 4, 64])
@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.parametrize("regresses", [False, True])
def test_loss(device, sharpness, block, detach, regresses):
    case = Case(sharpness=sharpness, device=device)
    regression = case.regression if regresses else None
    blocked, plain = (
        each.loss(case.features, case.tokens, case.weight, regression) for each in case.pair(detach, block)
    )
    assert_close(blocked, plain)
    assert_close(case.gradients(blocked.total), case.gradients(plain.total))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("sharpness", [1, 300])
def test_posterior_and_argmax(device, temperature, sharpness):
    case = Case(sharpness=sharpness, device=device)
    blocked, plain = case.pair()
    assert_close(blocked.posterior(case.features, temperature), plain.posterior(case.features, temperature))
    assert torch.equal(blocked.argmax(case.features), plain.argmax(case.features))
    assert_close(blocked.cross_entropy(case.features, case.tokens), plain.cross_entropy(case.features, case.tokens))
    means = [each.posterior_mean(case.features, temperature) for each in (blocked, plain)]
    assert_close(*(case.gradients((mean * case.target).sum()) for mean in means))
    with torch.no_grad():
        assert_close(blocked.posterior_mean(case.features, temperature), means[1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("regresses", [False, True])
def test_bfloat16_stays_near_float32(device, regresses):
    case = Case(dtype=torch.float32, device=device)
    regression = case.regression if regresses else None
    pair = case.pair(precision=Precision(True, not regresses, compile=device == "cuda"))
    blocked, plain = (each.loss(case.features, case.tokens, case.weight, regression) for each in pair)
    assert 0 < float((blocked.cross_entropy - plain.cross_entropy).abs().max()) < 0.05
    for ours, exact in zip(case.gradients(blocked.total), case.gradients(plain.total), strict=True):
        assert float((ours - exact).norm()) <= 0.02 * float(exact.norm())


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_the_compiled_bfloat16_posterior_stays_near_float32(device):
    case = Case(dtype=torch.float32, device=device)
    blocked, plain = case.pair(precision=Precision(True, True, compile=True), block=64)
    assert_close(*(each.posterior(case.features, 0.7) for each in (blocked, plain)), atol=0.05, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sharpness", [0, 1, 300])
def test_draws_are_the_plain_ones_up_to_both_ends(device, sharpness):
    case = Case(rows=40, size=300, sharpness=sharpness, device=device)
    uniform = torch.rand(40, 5, dtype=torch.float64).to(device)
    blocked, plain = case.pair()
    assert torch.equal(blocked.draw(case.features, uniform, 0.8), plain.draw(case.features, uniform, 0.8))
    assert int(blocked.draw(case.features, torch.ones_like(uniform)).max()) == 299


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_float32_draws_give_each_token_its_own_share_however_small(device, temperature, monkeypatch):
    """Finds by bisection the uniforms that give each token. float32 uniforms could not even reach most of them."""
    monkeypatch.setattr("langdit.model.head.logit_table._CACHED_LOGITS", 2**15)  # Several tiles.
    size = 515
    head = nn.Linear(1, size).to(device).requires_grad_(False)
    head.weight.copy_(
        torch.linspace(0, -11, size)[torch.randperm(size, generator=torch.Generator().manual_seed(0)), None]
    )
    head.bias.fill_(3)
    vocabulary = BlockedVocabulary(head, head.weight[:, :0], True, Precision(), 256)
    features = Features.of(torch.ones(1, size, 1, device=device))
    low, high = (torch.full((1, size), each, dtype=torch.float64, device=device) for each in (0, 1))
    for _ in range(53):
        middle = (low + high) / 2
        is_past = vocabulary.draw(features, middle, temperature) > torch.arange(size, device=device)
        low, high = torch.where(is_past, low, middle), torch.where(is_past, middle, high)
    exact = (head.weight[:, 0].double() / temperature).softmax(0)
    assert_close(high[0].diff(prepend=high.new_zeros(1)), exact, rtol=2e-5, atol=1e-15)


def test_a_banned_range_of_tokens_is_never_drawn():
    case = Case(rows=40, size=300)
    case.head.bias.detach()[:100] = -torch.inf
    uniform = torch.rand(40, 5, dtype=torch.float64)
    blocked, plain = (each.draw(case.features, uniform) for each in case.pair())
    assert torch.equal(blocked, plain)
    assert blocked.min() >= 100


@pytest.mark.parametrize("temperature", [1e-20, 1e20])
def test_draws_at_extreme_temperatures(temperature):
    case = Case(rows=40, size=300, dtype=torch.float32)
    uniform = torch.rand(40, 5, dtype=torch.float64)
    expected = case.pair()[1].argmax(case.features) if temperature < 1 else (300 * uniform).long()
    assert torch.equal(case.pair()[0].draw(case.features, uniform, temperature), expected)


@pytest.mark.parametrize("regresses", [False, True])
def test_a_large_head_is_used_where_it_lies(regresses, monkeypatch):
    monkeypatch.setattr("langdit.model.head.logit_table.is_large", lambda *_: True)
    case = Case()
    blocked, plain = case.pair()
    assert blocked._table.weight.data_ptr() == case.head.weight.data_ptr()
    uniform = torch.rand(3, 5, dtype=torch.float64)
    assert torch.equal(blocked.draw(case.features, uniform), plain.draw(case.features, uniform))
    assert torch.equal(blocked.argmax(case.features), plain.argmax(case.features))
    assert_close(blocked.posterior(case.features), plain.posterior(case.features))
    regression = case.regression if regresses else None
    losses = (each.loss(case.features, case.tokens, case.weight, regression).total for each in (blocked, plain))
    assert_close(*map(case.gradients, losses))


def test_a_function_may_change_its_logits_in_place():
    case = Case()

    def function(logits, tokens):
        logits[:, 0] = -1e9
        return logits.logsumexp(1) * tokens

    blocked, plain = (each.map_logits(function, case.features, case.tokens) for each in case.pair(block=8))
    assert_close(blocked, plain)
    assert_close(case.gradients(blocked.sum()), case.gradients(plain.sum()))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("rows", [8, 32])
def test_no_tensor_grows_with_tokens_times_vocabulary(rows):
    case = Case(rows=rows, size=1024)
    largest = []
    for vocabulary in case.pair(block=16):
        with LargestTensor() as watched:
            for regression in (None, case.regression):
                case.gradients(vocabulary.loss(case.features, case.tokens, case.weight, regression).total)
            case.gradients(vocabulary.posterior_mean(case.features).sum())
            vocabulary.posterior(case.features)
            vocabulary.argmax(case.features)
        largest.append(watched.elements)
    blocked, plain = largest
    assert blocked == 16 * 1024
    assert plain == rows * 5 * 1024


@pytest.mark.parametrize("path", [0, 1], ids=["blocked", "plain"])
@pytest.mark.parametrize("regresses", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_every_argument_of_the_loss_gets_the_formulas_gradient(path, regresses, has_bias):
    case = Case()
    weight = torch.tensor([0.5, 0, -2], dtype=torch.float64, requires_grad=True)
    case.inputs.append(weight)
    logits = case.features.hidden @ case.head.weight.T + case.features.query @ case.codebook.T
    if has_bias:
        logits = logits + case.head.bias
    else:
        case.head.bias = None
    expected = -(weight[:, None] * logits.log_softmax(-1).gather(-1, case.tokens[..., None])[..., 0]).sum()
    regression = None
    if regresses:
        regression = Regression(case.target, case.error_weight, torch.zeros(3, dtype=torch.bool))
        error = (logits.softmax(-1) @ case.codebook - case.target).square()
        expected = expected + (case.error_weight[:, None, None] * error).sum()
    total = case.pair()[path].loss(case.features, case.tokens, weight, regression).total
    assert_close(total, expected)
    assert_close(case.gradients(total), case.gradients(expected))


@pytest.mark.parametrize("path", [0, 1], ids=["blocked", "plain"])
@pytest.mark.parametrize("start", [0.7, 1.0])
def test_a_learned_temperature_gets_the_formulas_gradient(path, start):
    case = Case()
    temperature = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    case.inputs.append(temperature)
    logits = case.head(case.features.hidden) + case.features.query @ case.codebook.T
    expected = (logits / temperature).softmax(-1) @ case.codebook
    mean = case.pair()[path].posterior_mean(case.features, temperature)
    assert_close(case.gradients(mean.square().sum()), case.gradients(expected.square().sum()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("block", [1, 4, 64])
@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_function_of_the_logits_has_the_gradients_of_whole_logits(device, block, detach, has_bias):
    case = Case(device=device)
    if not has_bias:
        case.head.bias = None
    scale = case.error_weight.square().sum()  # Not a leaf, and reached only through the closure.

    def function(logits, tokens, target, of_row):
        picked = logits.gather(-1, tokens[..., None])[..., 0]
        return torch.stack([(scale * logits).logsumexp(-1) * of_row, picked * target.sum(-1)], -1)

    hidden, query = case.features
    codebook = case.codebook.detach() if detach else case.codebook
    arguments = (case.tokens, case.target, case.weight[:, None])
    expected = function(case.head(hidden) + query @ codebook.T, *arguments)

    def gradients(values):
        return torch.autograd.grad(values.sin().sum(), case.inputs, retain_graph=True, materialize_grads=True)

    for vocabulary in case.pair(detach, block):
        values = vocabulary.map_logits(function, case.features, *arguments)
        assert_close(values, expected)
        for _ in range(2):
            assert_close(gradients(values), gradients(expected))
        with torch.no_grad():
            assert_close(vocabulary.map_logits(function, case.features, *arguments), expected)


@pytest.mark.parametrize("precision", [Precision(True, True), Precision(True, False)], ids=["both", "head"])
def test_a_function_gets_float32_logits_from_bfloat16_products(precision):
    case = Case(dtype=torch.float32)
    blocked, plain = (
        each.map_logits(lambda logits: logits.logsumexp(-1), case.features) for each in case.pair(precision=precision)
    )
    assert_close(blocked, plain, rtol=0.02, atol=0.02)
    assert_close(case.gradients(blocked.sum()), case.gradients(plain.sum()), rtol=0.05, atol=0.1)


def test_a_function_of_the_logits_keeps_none_of_them():
    case = Case(rows=32, size=1024)
    most_alive = []
    for vocabulary in case.pair(block=16):
        seen = []
        alive = []

        def function(logits, seen=seen, alive=alive):
            seen.append((StorageWeakRef(logits.untyped_storage()), len(logits)))
            alive.append(sum(rows for storage, rows in seen if not storage.expired()))
            return torch.stack([logits.logsumexp(-1), logits[:, 0]], 1)

        case.gradients(vocabulary.map_logits(function, case.features).sum())
        most_alive.append(max(alive))
    assert most_alive == [16, 32 * 5]

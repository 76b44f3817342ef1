"""Training times, loss weights and loss terms, against losses that are written out with whole logits."""

import math
import re
from collections import defaultdict
from statistics import NormalDist

import pytest
import torch
import yaml
from torch.nn import functional
from torch.testing import assert_close

import langdit
from langdit import registry
from langdit.config.identity import training_identity
from langdit.errors import InputError
from langdit.formulations.building import build, counted_cost
from langdit.formulations.gaussian.noise import add_noise
from langdit.model.counting import count_flops
from langdit.model.head import blocked
from langdit.model.randomness import Draws
from langdit.registry.plugin_code import activate
from langdit.registry.plugin_search import read_plugin
from langdit.training.distributed import DistributedContext
from langdit.training.step import TrainStep
from tests.plugins.support import HEADER, planned
from tests.support import (
    AUTOREGRESSIVE,
    MASKED,
    PLAID,
    ROOT,
    batch_for,
    busy_model,
    final_state,
    forget_plugins,
    run_folder,
    run_here,
    tiny_spec,
    write_sweep,
)

EXAMPLES = ROOT / "sweeps" / "examples"
PARTS = """
def part(kind, name, forward):
    class Part(nn.Module):
        def __init__(self, spec):
            super().__init__()

        def forward(self, *inputs):
            return forward(*inputs)

    getattr(plugins, kind)(name)(Part)

part("times", "same", lambda u: u)
part("times", "clean", lambda u: 0.1 * u)
part("times", "noisy", lambda u: 0.9 + 0.1 * u)
part("loss_weight", "one", lambda t, gamma: torch.ones_like(t))
part("loss_weight", "late", lambda t, gamma: 3.0 * (t > 0.5))
part("loss_term", "zero", lambda logits, tokens: 0 * logits[:, 0])
part("loss_term", "again", lambda logits, tokens: nn.functional.cross_entropy(logits, tokens, reduction="none"))

@plugins.times("learned")
class Times(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.shift = nn.Parameter(torch.tensor(0.3))

    def forward(self, u):
        return (u.logit() + self.shift).sigmoid()

@plugins.loss_weight("learned")
class Weight(nn.Linear):
    def __init__(self, spec):
        super().__init__(2, 3)

    def forward(self, t, gamma):
        return super().forward(torch.stack([t, gamma.tanh()], 1)).mean(1).exp()

@plugins.loss_term("learned")
class Term(nn.Linear):
    def __init__(self, spec):
        super().__init__(spec.model.vocab_rows, 5)

    def forward(self, logits, tokens):
        return 0.1 * super().forward(logits).tanh().square().mean(1)
"""
IDLE = {"loss.times": "same", "loss.weight": "one", "loss.terms": ["zero"]}
LEARNED = {"loss.times": "learned", "loss.weight": "learned", "loss.terms": ["learned"]}
SHIPPED = {"loss.times": "logit-normal", "loss.weight": "min-snr", "loss.terms": ["z-loss", "label-smoothing"]}
FORMULATIONS = [part.name for part in registry.parts_of(None) if part.kind == "formulation"]
DIFFUSIONS = [name for name in FORMULATIONS if name != "autoregressive"]


@pytest.fixture
def load(tmp_path):
    def load_plugins(source=""):
        (tmp_path / "loaded.py").write_text(HEADER + PARTS + source)
        examples = ("min_snr", "logit_normal", "z_loss", "label_smoothing", "formulation", "language_model")
        activate([read_plugin("loaded.py", tmp_path), *(read_plugin(f"{name}.py", EXAMPLES) for name in examples)])

    return load_plugins


@pytest.fixture
def parts(load, monkeypatch):
    """Loads the parts, and makes blocks of logits small enough that a batch has several."""
    monkeypatch.setattr(blocked, "_MAPPED_CPU_LOGITS", 23 * 24)
    load()


def on(name, settings):
    """The settings that apply to a formulation, with its name."""
    refused = registry.find("formulation", name).traits.refused
    return {"formulation.name": name} | {key: value for key, value in settings.items() if key not in refused}


def gradients(model, value):
    named = dict(model.named_parameters())
    return dict(zip(named, torch.autograd.grad(value, list(named.values()), materialize_grads=True), strict=True))


def loss_and_gradients(model):
    torch.manual_seed(0)
    loss = model.loss(batch_for(model), model.vocabulary())
    return loss, gradients(model, loss.value)


def trained(model, micro_batch=8, steps=2):
    train_step = TrainStep(model, 0, DistributedContext(), micro_batch)
    metrics = [train_step.step(step, batch_for(model, step).tokens) for step in range(1, steps + 1)]
    return train_step.state(), metrics


@pytest.mark.parametrize("name", FORMULATIONS)
@pytest.mark.parametrize("chosen", [*({key: value} for key, value in IDLE.items()), IDLE], ids="+".join)
def test_parts_that_do_nothing_give_the_built_in_weights(parts, name, chosen):
    ours, theirs = (trained(busy_model(on(name, each), {"model.dropout": 0.1}))[0] for each in (chosen, {}))
    assert_close(ours, theirs, rtol=1e-6, atol=1e-9)


def example_losses(logits, tokens):
    """Each position's loss with both example terms, from PyTorch's own label smoothing."""
    smoothed = functional.cross_entropy(logits.mT, tokens, label_smoothing=0.1, reduction="none")
    return smoothed / 0.9 + 1e-4 * logits.exp().sum(-1).log() ** 2


def example_times(batch):
    u = batch.draws.stratified("levels", batch.size)
    return torch.tensor([1 / (1 + math.exp(-NormalDist().inv_cdf(each))) for each in u], dtype=torch.float64)


def min_snr(snr):
    return snr.clamp(max=5) / snr


def test_the_examples_on_langflow(parts):
    model = busy_model(SHIPPED)
    batch = batch_for(model)
    vocabulary = model.vocabulary(plain=True)
    gamma = (model.schedule.mu - model.schedule.beta * (-example_times(batch).log()).log()).detach()
    z = add_noise(vocabulary.rows(batch.tokens), gamma, batch.draws.normal("noise", 8, 16))
    hidden, query = model.training_features(z, gamma, batch, vocabulary)[0]
    logits = model.network.head(hidden) + query @ vocabulary.codebook.T
    weight = min_snr(torch.exp(-gamma))[:, None]
    plain = functional.cross_entropy(logits.mT, batch.tokens, reduction="none").detach()
    fit = (model.schedule.expected_loss(gamma) - plain.mean(-1)).square().mean()
    expected = (weight * example_losses(logits, batch.tokens)).mean() + fit
    loss, found = loss_and_gradients(model)
    assert weight.min() < 0.5
    assert_close(loss.value, expected)
    assert_close(found, gradients(model, expected))
    assert_close(loss.metrics["train/cross_entropy"], plain.mean())
    assert_close(loss.metrics["train/term/z-loss"], (weight * 1e-4 * logits.logsumexp(-1) ** 2).mean())


def test_the_examples_on_masked(parts):
    model = busy_model(MASKED, SHIPPED, {"loss.times_options.mean": -1.0})
    batch = batch_for(model)
    t = 0.001 + 0.999 * (example_times(batch).logit() - 1).sigmoid()[:, None]
    kept = 1 - 0.999 * t
    masked = torch.from_numpy(batch.draws.precise_uniform("mask", 8)) < 1 - kept
    logits = model.network.head(model.hidden(torch.where(masked, model.mask, batch.tokens), model.vocabulary()))
    weight = min_snr(kept / (1 - kept))
    expected = (masked * weight / t * example_losses(logits, batch.tokens)).mean()
    loss, found = loss_and_gradients(model)
    assert weight.min() < 1
    assert_close(loss.value, expected)
    assert_close(found, gradients(model, expected))


def test_the_examples_on_autoregressive(parts):
    model = busy_model(on("autoregressive", SHIPPED))
    tokens = batch_for(model).tokens
    expected = example_losses(model.network.head(model.predictions(tokens, model.vocabulary()).hidden), tokens).mean()
    loss, found = loss_and_gradients(model)
    assert_close(loss.value, expected)
    assert_close(found, gradients(model, expected))


@pytest.mark.parametrize("name", ["uniform", "flm"])
def test_the_example_terms_count_at_every_position(parts, name):
    def of(settings):
        model = busy_model(on(name, SHIPPED | settings))
        seen = []
        model.loss_parts.get_submodule("weight_min-snr").register_forward_hook(
            lambda _, inputs, output: seen.extend(inputs)
        )
        return model, *loss_and_gradients(model), seen[1]

    model, loss, found, gamma = of({})
    _, plain_loss, plain, _ = of({"loss.terms": []})
    batch = batch_for(model)
    vocabulary = model.vocabulary(plain=True)
    state = model.noisy_state(batch.tokens, gamma, batch.draws, vocabulary)
    logits = model.network.head(model.noisy_features(state, gamma, vocabulary).hidden)
    terms = example_losses(logits, batch.tokens) - functional.cross_entropy(logits.mT, batch.tokens, reduction="none")
    expected = (min_snr(torch.exp(-gamma))[:, None] * terms).mean()
    assert_close(loss.value - plain_loss.value, expected)
    assert_close({key: found[key] - plain[key] for key in found}, gradients(model, expected))


def test_a_micro_batch_without_masks_has_terms_of_zero(load):
    load("part('times', 'earliest', lambda u: 0 * u)")
    loss, found = loss_and_gradients(busy_model(MASKED, {"loss.times": "earliest", "loss.terms": "z-loss"}))
    assert loss.metrics["train/term/z-loss"] == 0
    assert not found["network.head.weight"].any()


def is_schedule(name):
    return name.startswith(("shape.", "gamma_"))


def test_the_examples_on_plaid(parts):
    model = busy_model(PLAID, SHIPPED, {"self_cond.fraction": 0})
    batch = batch_for(model)
    vocabulary = model.vocabulary(plain=True)
    u = (torch.arange(7, dtype=torch.float64) + batch.draws.shared("levels").random()) / 7
    t = torch.tensor([0, *(1 / (1 + math.exp(-NormalDist().inv_cdf(each))) for each in u.tolist())], dtype=u.dtype)
    gamma, slope = model.noise_level(t)
    x = vocabulary.rows(batch.tokens)
    z = add_noise(x, gamma, batch.draws.normal("noise", 8, 16))
    logits = vocabulary.logits(model.features(z, gamma, None, vocabulary)[0])
    weight = min_snr(torch.exp(-gamma)).detach()
    error = (logits.softmax(-1) @ vocabulary.codebook - x).square().sum(-1).mean(-1)
    diffusion = (weight * torch.exp(-gamma) * slope / 2 * error)[1:].mean()
    expected = weight[0] * example_losses(logits, batch.tokens)[0].mean() + diffusion
    loss, found = loss_and_gradients(model)
    assert_close(loss.value - loss.metrics["train/prior"], expected)
    for name, gradient in gradients(model, expected).items():
        if not is_schedule(name):
            assert_close(found[name], gradient)


@pytest.mark.parametrize("name", ["langflow", "plaid", "masked", "autoregressive"])
@pytest.mark.parametrize("detach", [False, True])
def test_a_terms_gradient_reaches_what_the_cross_entropys_does(parts, name, detach):
    """The cross-entropy as a term is the cross-entropy at twice the weight."""
    settings = {"shortcut.detach": detach, "self_cond.fraction": 0.5}
    model = busy_model(on(name, settings))
    vocabulary = model.vocabulary(plain=True)
    once = vocabulary.loss
    vocabulary.loss = lambda features, tokens, weight, regression: once(features, tokens, 2 * weight, regression)
    if name == "plaid":
        model.moments = torch.tensor([0, 0, 1, 1, 1.0], dtype=torch.float64)  # Half of the rows reconstruct.
    expected = gradients(model, model.loss(batch_for(model), vocabulary).value)
    with_term = busy_model(on(name, settings | {"loss.terms": "again"}))
    with_term.load_state_dict(model.state_dict())
    assert_close(loss_and_gradients(with_term)[1], expected)


@pytest.mark.parametrize(
    "chosen",
    [{"loss.weight": "min-snr"}, {"loss.weight": "late"}, {"loss.times": "noisy"}, LEARNED | {"loss.terms": []}],
    ids=str,
)
def test_plaids_schedule_learns_as_it_does_without_times_and_weight(parts, chosen):
    loss, found = loss_and_gradients(busy_model(PLAID, chosen, {"model.dropout": 0.1}))
    built_in, expected = loss_and_gradients(busy_model(PLAID, {"model.dropout": 0.1}))
    for name in filter(is_schedule, expected):
        assert expected[name].abs().max() > 0
        assert_close(found[name], expected[name], rtol=1e-6, atol=1e-12)
    assert not torch.allclose(found["network.head.weight"], expected["network.head.weight"], rtol=0.05)
    for name in ("train/reconstruction", "train/diffusion", "train/diffusion_squared"):
        assert_close(loss.metrics[name], built_in.metrics[name])


def test_a_weight_of_zero_leaves_plaids_schedule_its_gradient_in_float32(parts):
    found, expected = (
        loss_and_gradients(busy_model(PLAID, each, dtype=torch.float32))[1] for each in ({"loss.weight": "late"}, {})
    )
    assert_close(found["gamma_0"], expected["gamma_0"], rtol=1e-3, atol=0)


@pytest.mark.parametrize("chosen", [{"loss.weight": "late"}, {"loss.terms": "label-smoothing"}], ids=str)
def test_langflows_schedule_is_fitted_to_the_plain_cross_entropy(parts, chosen):
    found, expected = (loss_and_gradients(busy_model(each))[1] for each in (chosen, {}))
    for name in ("schedule.mu", "schedule.beta", "schedule.entropy"):
        assert expected[name] != 0
        assert_close(found[name], expected[name])


@pytest.mark.parametrize("name", DIFFUSIONS)
def test_later_times_are_noisier(parts, name):
    levels = {}
    for times in ("clean", "noisy"):
        model = busy_model(on(name, {"loss.times": times, "loss.weight": "one"}))
        seen = []
        model.loss_parts.weight_one.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.extend(inputs))
        model.loss(batch_for(model), model.vocabulary())
        t, gamma = seen
        levels[times] = gamma[t > 0]
    assert levels["clean"].max() < levels["noisy"].min()


@pytest.mark.parametrize("name", ["langflow", "plaid"])
def test_learned_times_get_the_losss_derivative(parts, name):
    model = busy_model(on(name, {"loss.times": "learned", "self_cond.fraction": 0}))
    found = loss_and_gradients(model)[1]["loss_parts.times_learned.shift"]
    values = []
    for change in (1e-6, -2e-6):
        model.loss_parts.times_learned.shift.detach().add_(change)
        loss = model.loss(batch_for(model), model.vocabulary())
        values.append(loss.value - loss.metrics.get("train/schedule_loss", 0))
    assert_close(found, (values[0] - values[1]) / 2e-6, rtol=1e-5, atol=0)


def test_learned_times_get_an_unbiased_gradient_through_the_masks(parts):
    """A network that predicts nothing loses ln V at every time, so the gradient is 0. That of 1/t alone is about −1."""
    model = busy_model(MASKED, {"loss.times": "learned", "train.batch": 2048, "data.length": 4})
    for parameter in model.network.head.parameters():
        parameter.detach().zero_()
    assert abs(loss_and_gradients(model)[1]["loss_parts.times_learned.shift"]) < 0.4


@pytest.mark.parametrize("name", FORMULATIONS)
def test_learned_parts_train_alike_in_any_micro_batch(parts, name):
    model = busy_model(on(name, LEARNED))
    start = {key: value.clone() for key, value in model.state_dict().items() if key.startswith("loss_parts.")}
    state, metrics = trained(model)
    assert_close(trained(busy_model(on(name, LEARNED)), micro_batch=3), (state, metrics), rtol=1e-6, atol=1e-9)
    assert len(start) == (2 if name == "autoregressive" else 5)
    for key, value in start.items():
        assert not torch.equal(state["ema"][key], value)
        assert not torch.equal(state["ema"][key], state["model"][key])


@pytest.mark.parametrize("name", FORMULATIONS)
def test_the_held_out_nelbo_ignores_the_parts(parts, name):
    def nelbo(model):
        batch = batch_for(model)
        return model.nelbo_terms(batch.tokens, batch.uniform(), batch.draws, model.vocabulary())

    assert_close(nelbo(busy_model(on(name, SHIPPED))), nelbo(busy_model(on(name, {}))), rtol=0, atol=0)


@pytest.mark.parametrize("name", FORMULATIONS)
def test_the_parts_are_counted(parts, name):
    with_parts, without = (counted_cost(tiny_spec(on(name, each))) for each in (LEARNED | {"loss.times": "same"}, {}))
    has_weight = name != "autoregressive"
    assert with_parts.parameters - without.parameters == 258 * 5 + 9 * has_weight
    if name != "plaid":
        share = 0.5 if name == "masked" else 1
        own = share * 3 * 2 * 257 * 5 + has_weight * 2 * 2 * 6 / 8
        assert with_parts.training_flops - without.training_flops == pytest.approx(own, rel=1e-5)


@pytest.mark.parametrize("times", ["clean", "noisy"])
def test_the_head_of_a_masked_model_is_counted_at_the_share_that_its_times_mask(parts, times):
    spec = tiny_spec(MASKED, {"loss.times": times, "train.batch": 256, "data.length": 32})
    model = build(spec, 0)
    counted = count_flops(lambda: model.loss(batch_for(model), model.vocabulary(plain=True)).value.backward())
    assert counted_cost(spec).training_flops * 256 * 32 == pytest.approx(counted, rel=0.01)


def test_the_pass_for_plaids_schedule_is_counted(parts):
    spec = tiny_spec(PLAID, {"loss.times": "same", "model.width": 64, "data.length": 32})
    model = build(spec, 0)
    counted = count_flops(lambda: model.loss(batch_for(model), model.vocabulary(plain=True)).value.backward())
    assert counted_cost(spec).training_flops * 8 * 32 == pytest.approx(counted, rel=0.03)


@pytest.mark.parametrize("name", FORMULATIONS)
def test_the_step_never_reads_the_device(parts, name):
    """The meta device has no values to read. Only masked's times, if they have weights, need them."""
    settings = on(name, LEARNED | ({"loss.times": "logit-normal"} if name == "masked" else {}))
    device = torch.device("meta")
    model = build(tiny_spec(settings), 0).to(device)
    batch = model.training_batch(torch.zeros(8, 8, dtype=torch.int64, device=device), Draws(0, 1, range(8), device))
    model.loss(batch, model.vocabulary()).value.backward()
    assert model.loss_parts.term_learned.weight.grad.device == device


OWN_LEVELS = """
@plugins.formulation("own-levels")
class OwnLevels(plugins.LangFlow):
    def training_levels(self, batch):
        return batch.draws.normal("levels", 1)[:, 0]
"""


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *((name, key) for name in ("linear", "bigram") for key in IDLE),
        ("own-levels", "loss.times"),
        ("own-levels", "loss.weight"),
    ],
)
def test_a_part_that_the_loss_never_calls_is_refused(load, name, key):
    load(OWN_LEVELS)
    with pytest.raises(InputError, match=rf"formulation '{name}' never calls .* so {key}: \w+ would have no effect"):
        counted_cost(tiny_spec({"formulation.name": name, key: IDLE[key]}))


@pytest.mark.parametrize("key", ["loss.times", "loss.weight"])
def test_the_autoregressive_model_has_no_times_or_weight(sweep_with, key):
    with pytest.raises(
        InputError, match=rf"yaml:\d+: .*{key} does not apply to autoregressive, which has no noise level"
    ):
        planned(sweep_with(PARTS, AUTOREGRESSIVE | {key: IDLE[key]}))


COUNTING = """
@plugins.loss_weight("bad")
class Counting(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.register_buffer("calls", torch.ones(()))

    def forward(self, t, gamma):
        return self.calls.add_(1).expand_as(t)
"""


@pytest.mark.parametrize(
    ("key", "source", "problem"),
    [
        ("loss.times", "lambda u: 1000 * u", "must return times from 0 to 1"),
        ("loss.times", "lambda u: u[:, None]", r"one value for each row .* the shape \[2, 1\]"),
        ("loss.times", "lambda u: torch.rand_like(u)", "on other rows or on chance"),
        ("loss.weight", "lambda t, gamma: -gamma", "must return finite weights of 0 or more"),
        ("loss.weight", "lambda t, gamma: 1 / t", "and returned inf"),
        ("loss.weight", "lambda t, gamma: 1.0", "returned a float"),
        ("loss.weight", "lambda t, gamma: t / t.mean()", "on other rows or on chance"),
        ("loss.weight", "lambda t: t", "cannot be built and run: TypeError"),
        ("loss.weight", COUNTING, "changes its own state"),
        ("loss.terms", "lambda logits, tokens: logits.mean()", r"the shape \[\]"),
        ("loss.terms", "lambda logits, tokens: logits.log().sum(1)", "must return finite values"),
        ("loss.terms", "lambda logits, tokens: logits.mul_(2).sum(1)", "changes the logits in place"),
    ],
)
def test_an_unsound_part_is_refused_in_planning(load, key, source, problem):
    kind = {"loss.times": "times", "loss.weight": "loss_weight", "loss.terms": "loss_term"}[key]
    load(f"part('{kind}', 'bad', {source})" if source.startswith("lambda") else source)
    with pytest.raises(InputError, match=rf"loaded.py:\d+: the plugin.*{problem}"):
        counted_cost(tiny_spec(PLAID, {key: "bad"}))


def test_the_terms_and_their_options_identify_a_run_and_their_order_does_not(parts):
    def identity(terms, **options):
        spec = tiny_spec({"loss.terms": terms, "loss.term_options": options})
        return training_identity(spec, defaultdict(str))

    both = identity(["z-loss", "zero"])
    assert identity(["zero", "z-loss"]) == both
    assert identity(["z-loss", "zero"], **{"z-loss": {"scale": 1e-4}}) == both
    assert identity(["z-loss", "zero"], **{"z-loss": {"scale": 1e-3}}) != both
    assert len(both["plugins"]) == 2
    assert [key for key in identity([]) if key.startswith("loss.")] == []


@pytest.mark.slow
def test_a_run_with_learned_parts_resumes_and_logs_its_terms(sweep_with, tmp_path, workspace):
    sweep = sweep_with(PARTS, PLAID | LEARNED)
    run_here(sweep, "--set", "train.stop_at=5")
    run_here(sweep)
    run_here(sweep, "--workspace", tmp_path / "straight")
    folder = run_folder(workspace, "R1")
    assert_close(final_state(folder), final_state(run_folder(tmp_path / "straight", "R1")), rtol=0, atol=0)
    assert "loss_parts.weight_learned.weight/exp_avg" in final_state(folder)["optimizer"]
    assert "train/term/learned" in folder.journal.read()[-1]["values"]


@pytest.mark.slow
@pytest.mark.parametrize(("terms", "problem"), [("zero", None), ("learned", "the shape of loss_parts.term_learned")])
def test_a_branch_of_a_run_may_add_a_term_without_weights(sweep_with, terms, problem):
    branch = {"loss.terms": terms, "train.continue_from": {"variant": "R1", "step": 4}}
    sweep = sweep_with(PARTS, variants={"branch": {"from": "R1", "set": branch}})
    if problem:
        with pytest.raises(InputError, match=problem):
            planned(sweep)
    else:
        assert planned(sweep)["branch"].identity["loss.terms"] == ["zero"]


@pytest.mark.slow
def test_a_checkpoint_loads_the_parts_of_one_name_from_two_plugins(tmp_path, scorer, workspace):
    files = {"gate": "confidence, draws", "loss_weight": "t, gamma"}
    for kind, inputs in files.items():
        (tmp_path / f"{kind}.py").write_text(
            f"{HEADER}@plugins.{kind}('none')\nclass Mine(nn.Module):\n"
            "    def __init__(self, spec):\n        super().__init__()\n"
            f"    def forward(self, {inputs}):\n        return {inputs.partition(',')[0]} / 2\n"
        )
    run_here(write_sweep(tmp_path, scorer, plugins=[f"{kind}.py" for kind in files]))
    (folder,) = workspace.glob("trials/*/checkpoints/*12")
    spec = langdit.load(folder, trust_stored_plugins=True).spec
    assert [spec.parts[kind].origin is not None for kind in files] == [True, True]


@pytest.fixture
def guide(tmp_path):
    """Saves the guide's files."""
    page = (ROOT / "docs" / "guides" / "write-a-plugin.md").read_text()
    for name, text in re.findall(r"Save this as `([\w.]+)`.*?```\w+\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text.replace("sweeps/examples", str(EXAMPLES)))


@pytest.mark.slow
def test_the_guides_ladder_stacks_its_parts(guide, tmp_path, scorer):
    sweep = write_sweep(tmp_path, scorer, **yaml.safe_load((tmp_path / "losses.yaml").read_text()))
    assert {key: value for key, value in planned(sweep)["penalty"].identity.items() if key.startswith("loss.")} == {
        "loss.times": "logit-normal",
        "loss.weight": "min-snr",
        "loss.weight_options.cap": 3,
        "loss.terms": ["confidence-penalty", "z-loss"],
        "loss.term_options.z-loss.scale": 1e-3,
    }


def test_the_guides_learned_weight_settles_at_the_inverse_of_the_loss(guide, tmp_path):
    """With a head of zero and no shortcut, every row loses ln V."""
    activate([read_plugin("uncertainty.py", tmp_path)])
    model = build(tiny_spec({"formulation.name": "flm", "loss.weight": "uncertainty", "model.vocab_rows": 23}), 0)
    optimizer = torch.optim.Adam(model.loss_parts.parameters(), 0.03)
    for step in range(100):
        optimizer.zero_grad()
        model.loss(batch_for(model, step), model.vocabulary()).value.backward()
        optimizer.step()
    gamma = model.noise_level(torch.tensor([0.25, 0.5, 0.75]))[0]
    assert model.loss_parts.weight(gamma, gamma).tolist() == pytest.approx([1 / math.log(23)] * 3, rel=0.05)


@pytest.mark.parametrize("name", ["langflow", "plaid", "flm", "uniform", "masked"])
def test_the_guides_learned_weight_gets_the_penaltys_gradient_however_the_batch_is_split(guide, tmp_path, name):
    """The reference has no hook, and subtracts the mean of ln w from the loss of the whole batch."""
    hooked = (tmp_path / "uncertainty.py").read_text()
    (tmp_path / "plain.py").write_text(re.sub(r"log_weight.register_hook.*", "self.log_weight = log_weight", hooked))
    settings = {"formulation.name": name, "loss.weight": "uncertainty"}
    activate([read_plugin("plain.py", tmp_path)])
    whole = busy_model(settings)
    batch = batch_for(whole)
    loss = whole.loss(
        whole.training_batch(batch.tokens, Draws(0, 3, range(8), whole.device)), whole.vocabulary(plain=True)
    )
    (loss.value - whole.loss_parts.weight_uncertainty.log_weight.mean()).backward()

    forget_plugins()
    activate([read_plugin("uncertainty.py", tmp_path)])
    summed = defaultdict(float)
    for rows in (range(5), range(5, 8)):  # Workers' gradients are added up.
        model = busy_model(settings)
        train_step = TrainStep(model, 0, DistributedContext(), 2)
        train_step.rows = rows
        train_step.accumulate(3, batch.tokens[rows.start : rows.stop])
        for key, value in model.loss_parts.named_parameters():
            summed[key] += value.grad
    assert_close(dict(summed), {key: value.grad for key, value in whole.loss_parts.named_parameters()})


@pytest.mark.parametrize("kind", ["times", "loss_weight", "loss_term", "network"])
def test_a_function_in_place_of_a_layer_is_told_what_to_be(kind, tmp_path):
    (tmp_path / "mine.py").write_text(f"{HEADER}@plugins.{kind}('mine')\ndef mine(u):\n    return u\n")
    with pytest.raises(InputError, match=r"mine.py:4.*'mine' must be a subclass of torch.nn.Module"):
        activate([read_plugin("mine.py", tmp_path)])

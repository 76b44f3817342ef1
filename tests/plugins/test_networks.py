"""Arrangements of the blocks, against plain stacks with copied weights and against versions unrolled by hand."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

import langdit
from langdit import registry
from langdit.config.cost_formulas import layer_cost
from langdit.errors import InputError
from langdit.formulations.building import build, check_wiring, counted_cost
from langdit.model.counting import count_flops
from langdit.model.layers import rotary_tables
from langdit.plugins import Draws, Sampling
from langdit.registry.plugin_code import activate
from langdit.registry.plugin_search import grouped, read_plugin
from langdit.sweep import costs
from langdit.training.distributed import DistributedContext
from langdit.training.step import TrainStep
from tests.plugins.support import HEADER, planned, stored_token_ids
from tests.support import (
    AUTOREGRESSIVE,
    CPU,
    MASKED,
    ROOT,
    RUNGS,
    assert_identical,
    batch_for,
    busy_model,
    final_state,
    run_folder,
    run_here,
    tiny_spec,
    write_sweep,
)

EXAMPLES = ROOT / "sweeps" / "examples"
EVERY_FORMULATION = pytest.mark.parametrize(
    "formulation",
    [{"formulation.name": part.name} for part in registry.parts_of(None) if part.kind == "formulation"],
    ids=lambda formulation: formulation["formulation.name"],
)
ORDERED = """
class Options(plugins.Settings):
    order: tuple[int, ...] = (0,)

@plugins.network("ordered", Options)
class Ordered(nn.Module):
    def __init__(self, spec, options):
        super().__init__()
        self.order = options.order

    def forward(self, h, conditioning, blocks):
        for index in self.order:
            h = blocks[index](h, conditioning)
        return h
"""
MINE = """
@plugins.network("mine")
class Mine(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.mix = nn.Linear(spec.model.width, spec.model.width)
        self.positions = nn.Parameter(torch.randn(spec.data.length, spec.model.width))

    def forward(self, h, conditioning, blocks):
        return RESULT
"""
ORDER = (2, 0, 2, 2, 0)
"""Of three blocks, one is unused, and the others are shared out of order."""
LOOPED = {"model.depth": 3, "model.network": "ordered", "model.network_options.order": ORDER}
UNROLLED = {"model.depth": len(ORDER)}
BACKBONE = RUNGS["R3"]


@pytest.fixture
def load(tmp_path):
    """Loads the examples and the network `ordered`. The network `mine` returns the given expression."""

    def load(result="h", *examples):
        (tmp_path / "parts.py").write_text(HEADER + ORDERED + MINE.replace("RESULT", result))
        paths = [tmp_path / "parts.py", *(EXAMPLES / f"{name}.py" for name in ("unet", "shared_blocks", *examples))]
        activate(grouped([read_plugin(str(path), tmp_path) for path in paths]))

    return load


def unrolled(model, order, *changes):
    """The built-in stack, in which each layer has a copy of its block's weights."""
    plain = busy_model(*changes, {"model.depth": len(order)})
    weights = model.state_dict()

    def source(name):
        layer, _, rest = name.removeprefix("network.blocks.").partition(".")
        return f"network.blocks.{order[int(layer)]}.{rest}" if name.startswith("network.blocks.") else name

    plain.load_state_dict({name: weights[source(name)] for name in plain.state_dict()})
    return plain


def loss_of(model):
    torch.manual_seed(0)
    loss = model.loss(batch_for(model), model.vocabulary(plain=True)).value
    loss.backward()
    return loss


def samples_of(model):
    return model.eval().draw_samples(Draws(0, 0, range(4), CPU), model.vocabulary(plain=True), Sampling(3))


def trained(spec):
    step = TrainStep(build(spec, 1), 1, DistributedContext(), 8)
    for number in (1, 2, 3):
        step.step(number, batch_for(step.model, number).tokens)
    return step.state()


@EVERY_FORMULATION
def test_a_part_that_does_nothing_gives_the_built_in_ones_weights(formulation, load):
    load()
    settings = formulation | {"model.depth": 2, "model.dropout": 0.2}
    same = {"model.network": "ordered", "model.network_options.order": (0, 1)}
    assert_close(trained(tiny_spec(settings, same)), trained(tiny_spec(settings)), rtol=0, atol=0)


@EVERY_FORMULATION
def test_a_loop_is_a_deeper_stack_whose_gradients_add_up(formulation, load):
    load()
    settings = formulation | BACKBONE | {"model.dropout": 0.2}
    model = busy_model(settings, LOOPED)
    plain = unrolled(model, ORDER, settings)
    assert_close(loss_of(model), loss_of(plain))
    for name, weight in model.network.blocks[0].named_parameters():
        copies = [plain.network.blocks[layer].get_parameter(name) for layer in (0, 2, 3)]
        assert_close(weight.grad, sum(copy.grad for copy in copies))
    assert torch.equal(samples_of(model), samples_of(plain))


def test_a_block_keeps_its_name_and_starting_weights_and_is_stored_once(load):
    load()
    stack = build(tiny_spec({"model.depth": 3}), 5).state_dict()
    expected = {name: value for name, value in stack.items() if not name.startswith("network.blocks.1.")}
    assert_close(dict(build(tiny_spec(LOOPED), 5).state_dict()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("parts", [RUNGS["R4"], {"model.block": "parallel", "model.attention": "alibi"}], ids=str)
def test_the_shared_example_runs_one_block_at_every_layer(parts, load):
    load("h", "block", "attention")
    model = busy_model(parts, {"model.depth": 3, "model.network": "shared"})
    assert_close(loss_of(model), loss_of(unrolled(model, (0, 0, 0), parts)))


@pytest.mark.parametrize("depth", [4, 5])
def test_the_unet_example_is_its_unrolled_version(depth, load):
    load()
    network = busy_model(MASKED, {"model.depth": depth, "model.network": "unet"}).network
    tables = rotary_tables(8, 8, CPU, torch.float64)
    outer, inner = network.arrangement.weights
    h0 = torch.randn(2, 8, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    h1 = network.blocks[0](h0, None, *tables)
    h = network.blocks[1](h1, None, *tables)
    if depth == 5:
        h = network.blocks[2](h, None, *tables)
    h = network.blocks[-2](h + inner * h1, None, *tables)
    h = network.blocks[-1](h + outer * h0, None, *tables)
    assert_close(network(h0)[0], network.head_norm(h))


@EVERY_FORMULATION
def test_costs_are_the_formulas_for_as_many_layers_and_blocks(formulation, load):
    load()
    cost = counted_cost(tiny_spec(formulation, LOOPED))
    deep = costs.model_cost(tiny_spec(formulation, UNROLLED))
    assert cost.parameters == costs.parameters(tiny_spec(formulation, {"model.depth": 2}))
    assert cost.training_flops == pytest.approx(deep.training_flops)
    if formulation != AUTOREGRESSIVE:  # Its sampling is counted as it runs.
        assert cost.call_flops == pytest.approx(deep.call_flops)


@pytest.mark.parametrize("formulation", [{}, AUTOREGRESSIVE], ids=str)
def test_layers_without_a_gradient_cost_only_their_forward_pass(formulation, load):
    load("blocks[0](torch.no_grad()(blocks[0])(h, conditioning) + h, conditioning)")
    spec = tiny_spec(formulation, {"model.network": "mine"})
    block = layer_cost(spec, "block")
    expected = costs.training_flops_per_token(tiny_spec(formulation, {"model.depth": 2}))
    assert counted_cost(spec).training_flops == pytest.approx(expected - 2 * (block.flops + block.row_flops / 8))


@pytest.mark.slow
def test_the_micro_batch_and_matching_follow_the_layers(sweep_with):
    deep = {"from": "R1", "set": {"model.network": "stack"}, "match": {"flops": "R1", "by": "model.depth"}}
    small = {"from": "R1", "set": {"model.network": "stack"}, "match": {"parameters": "R1", "by": "model.depth"}}
    runs = planned(sweep_with(ORDERED, ladder={"R1": LOOPED}, variants={"deep": deep, "small": small}))
    assert runs["deep"].settings["model.depth"] == 5
    assert runs["small"].settings["model.depth"] == 2
    assert costs.activation_bytes_per_row(runs["R1"].spec()) == costs.activation_bytes_per_row(tiny_spec(UNROLLED))


@pytest.mark.parametrize("attention", ["rotary", "alibi"])
def test_the_cache_keeps_each_layers_keys_apart(attention, load):
    load("h", "attention")
    settings = AUTOREGRESSIVE | {"model.attention": attention}
    model = busy_model(settings, LOOPED)
    plain = unrolled(model, ORDER, settings)
    assert check_wiring(model) == []
    assert model.uses_cache
    assert count_flops(lambda: samples_of(model)) == count_flops(lambda: samples_of(plain))
    plain.uses_cache = False
    assert torch.equal(samples_of(model), samples_of(plain))


@pytest.mark.parametrize("fed", ["h.cumsum(1)", "h + self.positions"])
def test_an_arrangement_that_needs_whole_rows_gets_them(fed, load):
    load(f"blocks[0]({fed}, conditioning)")
    model = busy_model(AUTOREGRESSIVE, {"model.network": "mine"})
    (warning,) = check_wiring(model)
    assert "key-value cache" in warning
    assert not model.uses_cache


def test_an_arrangement_that_sees_ahead_is_refused(load):
    load("blocks[0](h, conditioning) + h.mean(1, keepdim=True)")
    with pytest.raises(InputError, match="network 'mine' lets a token see later ones"):
        check_wiring(busy_model(AUTOREGRESSIVE, {"model.network": "mine"}))


@pytest.mark.parametrize(
    ("result", "problem"),
    [
        ("h", "runs no block"),
        ("blocks[self.training](h, conditioning)", "must run the same blocks in every pass"),
        ("blocks[len(h) == 1](h, conditioning)", "must run the same blocks in every pass"),
        ("h if len(h) == 1 else blocks[0](h, conditioning)", "must run the same blocks in every pass"),
        ("blocks[2](h, conditioning)", "IndexError"),
    ],
)
def test_an_arrangement_without_one_order_of_blocks_is_refused(result, problem, load):
    load(result)
    with pytest.raises(InputError, match=f"parts.py.*network 'mine' cannot be built and run: .*{problem}"):
        counted_cost(tiny_spec({"model.depth": 2, "model.network": "mine"}))


def test_a_formulation_without_the_network_is_refused(load):
    load("h", "language_model")
    with pytest.raises(InputError, match=r"'bigram' runs no plugins.Network, so model.network would have no effect"):
        counted_cost(tiny_spec({"formulation.name": "bigram", "model.network": "unet"}))


def test_an_arrangements_own_layers_have_roles_and_stay_in_float32(load):
    load("self.mix(blocks[0](h, conditioning))")
    model = busy_model(MASKED, {"model.network": "mine"}, dtype=torch.float32)
    roles = model.parameter_roles()
    own = {name: roles[weight] for name, weight in model.network.arrangement.named_parameters()}
    assert own == {"mix.weight": "matrix", "mix.bias": "gain", "positions": "embedding"}
    dtypes = []
    for layer in (model.network.blocks[0].ff, model.network.arrangement):
        layer.register_forward_hook(lambda layer, inputs, h: dtypes.append(h.dtype))
    model.network(torch.ones(1, 8, 16), bfloat16=True)
    assert dtypes == [torch.bfloat16, torch.float32]


@pytest.mark.parametrize("network", ["unet", "shared"])
def test_the_examples_stay_on_the_device(network, load):
    load()
    device = torch.device("meta")
    rotary_tables.cache_clear()
    with FakeTensorMode(allow_non_fake_inputs=True):
        with device:
            model = build(tiny_spec({"model.depth": 2, "model.network": network}), 0)
        hidden, _ = model.network(torch.ones(2, 8, 16, device=device), torch.ones(2, device=device))
    rotary_tables.cache_clear()
    assert hidden.device == device


@pytest.mark.slow
def test_shared_blocks_survive_resuming_averaging_and_loading(tmp_path, scorer, workspace):
    settings = AUTOREGRESSIVE | {"model.depth": 3, "model.network": "shared", "train.optimizer": "muon"}
    plugin = EXAMPLES / "shared_blocks.py"
    sweep = write_sweep(tmp_path, scorer, settings | {"model.dropout": 0.1}, plugins=[str(plugin)])
    run_here(sweep, "--set", "train.stop_at=5")
    for location in (workspace, tmp_path / "undisturbed"):
        run_here(sweep, "--workspace", location)
    folder = run_folder(workspace, "R1")
    assert_identical(folder, run_folder(tmp_path / "undisturbed", "R1"))
    state = final_state(folder)
    assert state["ema"].keys() == state["model"].keys()
    assert sum(value.numel() for value in state["ema"].values()) == costs.parameters(tiny_spec(AUTOREGRESSIVE))
    name = "network.blocks.0.ff.up.weight"
    assert not torch.equal(state["ema"][name], state["model"][name])
    loaded = langdit.load(workspace / folder.path, plugins=[plugin])
    first, _, last = loaded._model.network.blocks
    assert last.ff.up.weight is first.ff.up.weight
    assert torch.equal(last.ff.up.weight, state["ema"][name])
    assert loaded.sample(6).tolist() == stored_token_ids(folder)


@pytest.mark.slow
def test_compiled_layers_share_their_gradients(load):
    load()
    compiled, eager = (busy_model(MASKED, LOOPED, dtype=torch.float32) for _ in range(2))
    compiled.compile_networks()
    assert_close(loss_of(compiled), loss_of(eager))
    for ours, theirs in zip(compiled.parameters(), eager.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


def test_a_pattern_freezes_a_shared_block_only_by_the_name_that_the_plan_lists(load):
    load()
    shape = {"model.depth": 2, "model.network": "ordered", "model.network_options.order": (0, 0, 1)}
    model = busy_model(shape, {"train.freeze": ["network.blocks.*1"]})  # The second layer of block 0 is 0_1.
    TrainStep(model, 0, DistributedContext(), 8)
    assert {name.split(".")[2] for name, each in model.named_parameters() if not each.requires_grad} == {"1"}


def test_a_block_that_is_called_without_the_conditioning_says_so(tmp_path, scorer):
    (tmp_path / "mine.py").write_text(
        f"{HEADER}@plugins.network('mine')\nclass Mine(nn.Module):\n"
        "    def __init__(self, spec):\n        super().__init__()\n"
        "    def forward(self, h, conditioning, blocks):\n        return blocks[0](h)\n"
    )
    with pytest.raises(InputError, match=r"mine.py:9: .* block\(\) missing 1 required .* 'conditioning'"):
        planned(write_sweep(tmp_path, scorer, {"model.network": "mine"}, plugins=["mine.py"]))

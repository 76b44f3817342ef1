"""A plugin must not be able to spoil its own run's results."""

import pytest
import torch

import langdit
from langdit.formulations.building import build
from langdit.model.counting import count_flops
from langdit.registry.plugin_code import deactivate_all
from langdit.sweep import costs
from tests.plugins.support import FEED_FORWARD, HEADER, planned, stored_token_ids, trained_model
from tests.support import (
    AUTOREGRESSIVE,
    batch_for,
    evaluation_keys,
    final_state,
    langdit_here,
    run_folder,
    run_here,
    write_sweep,
)

SWAPPED = """
@plugins.formulation("swapped")
class Swapped(plugins.LangFlow):
    def __init__(self, spec):
        super().__init__(spec)
        block = self.network.blocks[0]
        block.ff = nn.Sequential(block.ff, nn.Linear(spec.model.width, spec.model.width), LAST)

class Branching(nn.Module):
    def forward(self, h):
        return h if h.isfinite().all() else -h
"""


@pytest.mark.parametrize("last", ["nn.Identity()", "Branching()"])
def test_swapped_layers_are_counted(last, sweep_with):
    ladder = {"R1": {}, "R2": {"formulation.name": "swapped"}}
    sweep = sweep_with(SWAPPED.replace("LAST", last), {"model.width": 64, "data.length": 32}, ladder=ladder)
    plain, swapped = planned(sweep).values()
    assert swapped.parameters - plain.parameters == 64 * 64 + 64
    more = costs.training_flops_per_token(swapped.spec()) - costs.training_flops_per_token(plain.spec())
    assert more == pytest.approx((3 + 0.25) * 2 * 64 * 64)
    model = build(swapped.spec(), 0)
    counted = count_flops(lambda: model.loss(batch_for(model), model.vocabulary(plain=True)).value.backward())
    assert costs.training_flops_per_step(swapped.spec()) == pytest.approx(counted, rel=0.003)


@pytest.mark.parametrize("reference", ["parts.py", "lab.parts"])
def test_the_source_is_stored_and_runs_only_when_trusted(reference, tmp_path, scorer, workspace):
    ran = tmp_path / "ran"
    source = tmp_path / reference.replace("lab.parts", "lab/parts.py")
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab" / "__init__.py").touch()
    original = f"{HEADER}{FEED_FORWARD}\nopen({str(ran)!r}, 'w').close()  # é\n"
    source.write_text(original)
    run_here(write_sweep(tmp_path, scorer, {"model.ff": "mine"}, plugins=[reference]))
    folder = run_folder(workspace, "R1")
    assert original in [path.read_text() for path in (workspace / folder.path / "plugins").rglob("*.py")]
    alone = (workspace / folder.checkpoint_path(12)).rename(tmp_path / "alone")
    source.write_text(f"# A comment.\n{original}")
    deactivate_all()
    ran.unlink()

    code, _, errors = langdit_here("sample", alone)
    assert code == 2
    assert "--trust-stored-plugins" in errors
    assert not ran.exists()
    with pytest.raises(langdit.InputError, match="exactly as it was"):
        langdit.load(alone, plugins=[source])
    recorded = stored_token_ids(folder)
    assert langdit.load(alone, trust_stored_plugins=True).sample(6).tolist() == recorded
    assert langdit_here("sample", alone, "--trust-stored-plugins")[0] == 0

    deactivate_all()
    ran.unlink()
    copy = next(path for path in alone.rglob("*.py") if path.stat().st_size)
    copy.write_text(f"{original}# Changed.\n")
    with pytest.raises(langdit.InputError, match="corrupt"):
        langdit.load(alone, trust_stored_plugins=True)
    assert not ran.exists()


BROKEN = {
    "forward": (FEED_FORWARD + "    def forward(self, h):\n        return h.tahn()", {"model.ff": "mine"}, 10, 2),
    "shape": (FEED_FORWARD.replace("width)", "width + 1)"), {"model.ff": "mine"}, 5, 2),
    "signature": ("\n@plugins.sampler('mine')\ndef mine(model):\n    pass", {"eval.sampler": "mine"}, 5, 1),
    "sampler's result": (
        "\n@plugins.sampler('mine')\ndef mine(*_):\n    return torch.zeros(6, 8)",
        {"eval.sampler": "mine"},
        5,
        1,
    ),
    "metric": (
        "\n@plugins.metric('mine', better='lower')\ndef mine(_):\n    return 1 / 0",
        {"eval.metrics": "mine"},
        7,
        1,
    ),
    "metric's result": (
        "\n@plugins.metric('mine', better='lower')\ndef mine(_):\n    return [1]",
        {"eval.metrics": "mine"},
        5,
        1,
    ),
    "metric's name": ("\n@plugins.metric('flops', better='lower')\ndef mine(_):\n    return 1", {}, 5, 2),
    "optimiser": (
        "\n@plugins.optimizer('mine')\ndef mine(spec, groups):\n    return torch.optim.SGD(groups[1:])",
        {"train.optimizer": "mine"},
        5,
        1,
    ),
    "loss": (
        "\n@plugins.formulation('mine')\nclass Mine(plugins.Masked):\n"
        "    def loss(self, *_):\n        raise KeyError(1)",
        {"formulation.name": "mine"},
        8,
        1,
    ),
    "options": (
        "\nclass Options(plugins.Settings):\n    def model_post_init(self, _):\n        missing\n"
        "plugins.norm('mine', Options)(nn.Identity)",
        {"model.norm": "mine"},
        7,
        2,
    ),
}


@pytest.mark.parametrize("name", BROKEN)
def test_an_error_names_the_users_file_and_line(name, sweep_with, tmp_path, workspace):
    source, settings, line, code = BROKEN[name]
    errors = run_here(sweep_with(source, settings | {"resources.retries": 0}), expect=code)[1]
    assert f"{tmp_path / 'parts.py'}:{line}: the plugin" in errors
    assert "langdit-plugin-" not in errors + "".join(log.read_text() for log in workspace.glob("trials/*/log.txt"))


def test_an_error_in_a_package_names_the_file_that_it_is_in(tmp_path, scorer, workspace):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab" / "__init__.py").write_text("from lab import helper")
    (tmp_path / "lab" / "helper.py").write_text("\n\nmissing")
    errors = run_here(write_sweep(tmp_path, scorer, plugins=["lab"]), expect=2)[1]
    assert f"{tmp_path / 'lab' / 'helper.py'}:3: the plugin failed to load: NameError" in errors


@pytest.mark.parametrize("options", ["", ", plugins.PlaidSettings"])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"shortcut.detach": True}, "shortcut.detach does not apply"),
        ({"shortcut.calibration": "noise"}, "shortcut.calibration does not apply"),
        ({"train.batch": 1}, "train.batch must be 2 or more"),
        ({"formulation.gamma_0": 9}, "must be below"),
        ({"eval.ode_rows": 2}, "the ODE bound is LangFlow's"),
    ],
)
def test_a_subclass_keeps_its_parents_validation(options, change, expected, sweep_with, workspace):
    source = f"@plugins.formulation('mine'{options})\nclass Mine(plugins.Plaid):\n    pass"
    sweep = sweep_with(source, change | {"formulation.name": "mine"})
    assert expected in run_here(sweep, expect=2)[1]
    assert expected in langdit_here("sweep", "plan", sweep)[2]
    assert not workspace.exists()


SHAPED = """
class Options(plugins.LangFlowSettings):
    rows: int = 2
    note: str = ""

@plugins.formulation("shaped", Options)
class Shaped(plugins.LangFlow):
    def __init__(self, spec):
        super().__init__(spec)
        self.extra = nn.Parameter(torch.zeros(spec.formulation.rows, 6 // spec.formulation.rows))
"""
OF_PLUGIN = {"formulation.name": "shaped"}


def continuing(parent, child):
    link = {"train.continue_from": {"variant": "parent", "step": 4}}
    return {"parent": {"set": parent}, "child": {"set": child | link}}


@pytest.mark.parametrize(
    ("parent", "child", "expected"),
    [
        ({"shortcut.calibration": "learned"}, {"self_cond.gate": "learned"}, "self_cond.gate differs"),
        (OF_PLUGIN | {"shortcut.calibration": "learned"}, OF_PLUGIN | {"self_cond.gate": "learned"}, "gate differs"),
        (OF_PLUGIN, OF_PLUGIN | {"formulation.rows": 3}, "the shape of extra differs"),
        ({}, {"train.optimizer": "muon"}, "optimiser's state does not fit"),
    ],
)
def test_a_continued_run_needs_the_same_weights_and_not_just_as_many(parent, child, expected, sweep_with, workspace):
    code, _, errors = langdit_here("sweep", "plan", sweep_with(SHAPED, ladder={}, variants=continuing(parent, child)))
    assert code == 2
    assert expected in errors


def test_a_continued_run_may_change_what_has_no_weights(sweep_with):
    child = OF_PLUGIN | {"formulation.note": "other", "self_cond.gate": "confidence"}
    runs = planned(sweep_with(SHAPED, ladder={}, variants=continuing(OF_PLUGIN, child)))
    assert runs["child"].parent_run_id == runs["parent"].run_id


ATTENTION = """
@plugins.attention("mine")
class Mine(plugins.Attention):
    def __init__(self, spec):
        super().__init__(spec)
        self.causal = CAUSAL
        nn.init.constant_(self.out.weight, START)

    def forward(self, h, cos, sin, cache=None):
        return super().forward(h, cos, sin, CACHE)
"""


@pytest.mark.parametrize("start", ["0", "torch.pi"], ids=["starts at zero", "from the start"])
def test_an_attention_that_sees_the_future_gives_no_likelihood(start, sweep_with, workspace):
    source = ATTENTION.replace("CAUSAL", "False").replace("START", start).replace("CACHE", "cache")
    settings = AUTOREGRESSIVE | {"model.attention": "mine", "model.norm": "rms"}
    _, errors = run_here(sweep_with(source, settings), expect=1)
    assert "parts.py:5: the plugin's attention 'mine' lets a token see later" in errors
    folder = run_folder(workspace, "R1")
    assert folder.eval_keys() == set()
    assert bool(folder.checkpoint_steps()) == (start == "0")


SUBCLASS = """
@plugins.formulation("mine")
class Mine(plugins.Autoregressive):
    def __init__(self, spec):
        super().__init__(spec)
        self.mix = nn.Conv1d(spec.model.width, spec.model.width, 3, padding=1)
        self.positions = nn.Parameter(torch.randn(spec.data.length, spec.model.width))

    def hidden(self, tokens, vocabulary, cache=None):
        h = self.embedding[tokens]
        return self.network(INPUT, None, False, cache)[0]
"""
UNSHIFTED = """
@plugins.formulation("mine")
class Mine(plugins.Autoregressive):
    def predictions(self, tokens, vocabulary):
        return plugins.Features.of(self.hidden(tokens, vocabulary))
"""


@pytest.mark.parametrize("source", [SUBCLASS.replace("INPUT", "self.mix(h.mT).mT"), UNSHIFTED], ids=["next", "own"])
def test_a_subclass_that_sees_its_target_gives_no_likelihood(source, sweep_with, workspace):
    assert "lets a token see later" in run_here(sweep_with(source, {"formulation.name": "mine"}), expect=1)[1]
    assert run_folder(workspace, "R1").eval_keys() == set()


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        (
            ATTENTION.replace("CAUSAL", "True").replace("START", "0").replace("CACHE", "None"),
            AUTOREGRESSIVE | {"model.attention": "mine"},
        ),
        (SUBCLASS.replace("INPUT", "h + self.positions[: h.shape[1]]"), {"formulation.name": "mine"}),
    ],
    ids=["attention", "positions"],
)
def test_a_wrong_cache_is_not_used_and_the_flops_show_it(source, settings, sweep_with, workspace):
    sweep = sweep_with(source, settings | {"train.lr": 0.03})
    assert "other values with the key-value cache" in run_here(sweep)[1]
    folder = run_folder(workspace, "R1")
    loaded = langdit.load(workspace / folder.path)
    assert loaded.sample(6).tolist() == stored_token_ids(folder)
    model = trained_model(planned(sweep)["R1"], folder)
    assert not model.uses_cache
    whole_row = count_flops(lambda: model.hidden(torch.zeros(1, 8).long(), model.vocabulary()))
    assert folder.evaluation(*evaluation_keys(folder))["cost"]["sampling_flops"] == 8 * (whole_row + 2 * 16 * 257)


RUNNING_MEAN = """
@plugins.attention("mean")
class Mean(nn.Identity):
    def forward(self, h, cos, sin, cache=None):
        if cache is None:
            return h.cumsum(1) / torch.arange(1, h.shape[1] + 1, device=h.device)[:, None]
        return cache.extend(self, h[:, None], h[:, None])[1].mean(2)
"""


def test_the_sampling_flops_of_an_attention_without_keys(sweep_with, workspace):
    run_here(sweep_with(RUNNING_MEAN, AUTOREGRESSIVE | {"model.attention": "mean"}))
    feed_forward = 2 * 2 * 16 * 64
    head = 2 * 16 * 257
    assert langdit.analysis.load(workspace).evaluations["sampling_flops"].tolist() == [8 * (feed_forward + head)]


def test_tied_weights_are_averaged(sweep_with, workspace):
    source = (
        "@plugins.formulation('tied')\nclass Tied(plugins.Autoregressive):\n    def __init__(self, spec):\n"
        "        super().__init__(spec)\n        self.network.head.weight = self.embedding"
    )
    sweep = sweep_with(source, {"formulation.name": "tied"})
    run_here(sweep)
    folder = run_folder(workspace, "R1")
    state = final_state(folder)
    loaded = trained_model(planned(sweep)["R1"], folder).embedding
    assert torch.equal(loaded, state["ema"]["embedding"])
    assert not torch.equal(loaded, state["model"]["embedding"])
    assert langdit.load(workspace / folder.path).sample(6).tolist() == stored_token_ids(folder)


def test_a_part_that_is_never_built_is_refused(sweep_with, workspace):
    source = "@plugins.block('idle')\nclass Idle(nn.Identity):\n    def forward(self, h, *_):\n        return h\n"
    settings = {"model.block": "idle", "model.ff": "mine"}
    assert "model.ff would have no effect" in run_here(sweep_with(source + FEED_FORWARD, settings), expect=2)[1]

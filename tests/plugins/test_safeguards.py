"""A plugin must not be able to spoil a comparison. That it stays in its own processes is tested with Ray."""

import os

import pytest

import langdit
from langdit.formulations.building import build
from langdit.model.counting import count_flops
from langdit.spec import costs
from langdit.spec.expand import load_sweeps
from tests.support import (
    AUTOREGRESSIVE,
    InProcessScheduler,
    batch_for,
    forget_plugins,
    langdit_here,
    run_folder,
    run_here,
    write_sweep,
)

HEADER = "import torch\nfrom torch import nn\nfrom langdit import plugins\n"


@pytest.fixture
def sweep_with(tmp_path, scorer):
    """The source starts at line 5 of parts.py."""

    def write(source, settings=None, **keys):
        (tmp_path / "parts.py").write_text(HEADER + source)
        return write_sweep(tmp_path, scorer, settings, plugins=["parts.py"], **keys)

    return write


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
    plain, swapped = load_sweeps([str(sweep)])[0].variants
    assert swapped.parameters - plain.parameters == 64 * 64 + 64
    more = costs.training_flops_per_token(swapped.spec) - costs.training_flops_per_token(plain.spec)
    assert more == pytest.approx((3 + 0.25) * 2 * 64 * 64)
    model = build(swapped.spec, 0)
    counted = count_flops(lambda: model.loss(batch_for(model), model.vocabulary(plain=True)).value.backward())
    assert costs.training_flops_per_step(swapped.spec) == pytest.approx(counted, rel=0.003)


FEED_FORWARD = """
@plugins.feed_forward("mine")
class Mine(nn.Linear):
    def __init__(self, spec):
        super().__init__(spec.model.width, spec.model.width)
"""


@pytest.mark.parametrize("reference", ["parts.py", "lab.parts"])
def test_the_source_is_stored_and_runs_only_when_trusted(reference, tmp_path, scorer, workspace):
    ran, source = tmp_path / "ran", tmp_path / reference.replace("lab.parts", "lab/parts.py")
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab" / "__init__.py").touch()
    source.write_text(original := f"{HEADER}{FEED_FORWARD}\nopen({str(ran)!r}, 'w').close()  # é\n")
    run_here(write_sweep(tmp_path, scorer, {"model.ff": "mine"}, plugins=[reference]))
    folder = run_folder(workspace, "R1")
    assert original in [path.read_text() for path in (workspace / folder.path / "plugins").rglob("*.py")]
    alone = (workspace / folder.checkpoint_path(12)).rename(tmp_path / "alone")
    source.write_text(f"# A comment.\n{original}")
    forget_plugins()
    ran.unlink()

    code, _, errors = langdit_here("sample", alone)
    assert (code, "--trust-stored-plugins" in errors, ran.exists()) == (2, True, False)
    with pytest.raises(langdit.InputError, match="exactly as it was"):
        langdit.load(alone, plugins=[tmp_path / "lab" / "parts.py" if reference == "lab.parts" else source])
    recorded = [sample["token_ids"] for sample in folder.samples(*folder.slots())]
    assert langdit.load(alone, trust_stored_plugins=True).sample(6).tolist() == recorded
    assert langdit_here("sample", alone, "--trust-stored-plugins")[0] == 0

    forget_plugins()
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
    assert expected in run_here(sweep_with(source, change | {"formulation.name": "mine"}), expect=2)[1]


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


@pytest.mark.parametrize(
    ("parent", "child", "expected"),
    [
        ({"shortcut.calibration": "learned"}, {"self_cond.gate": "learned"}, "self_cond.gate differs"),
        (OF_PLUGIN | {"shortcut.calibration": "learned"}, OF_PLUGIN | {"self_cond.gate": "learned"}, "gate differs"),
        (OF_PLUGIN, OF_PLUGIN | {"formulation.rows": 3}, "the shape of extra differs"),
        ({}, {"train.optimizer": "muon"}, "optimiser's state does not fit"),
        (OF_PLUGIN, OF_PLUGIN | {"formulation.note": "other", "self_cond.gate": "confidence"}, None),
    ],
)
def test_a_continued_run_needs_the_same_weights_and_not_just_as_many(parent, child, expected, sweep_with, workspace):
    link = {"train.continue_from": {"variant": "parent", "step": 4}}
    sweep = sweep_with(SHAPED, ladder={}, variants={"parent": {"set": parent}, "child": {"set": child | link}})
    code, _, errors = langdit_here("sweep", "plan", sweep)
    assert (code, expected in errors) == (2, True) if expected else code == 0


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
    assert (
        "parts.py:5: the plugin's attention 'mine' lets a token see later"
        in run_here(sweep_with(source, settings), expect=1)[1]
    )
    folder = run_folder(workspace, "R1")
    assert (folder.slots(), bool(folder.checkpoint_steps())) == (set(), start == "0")


def test_a_wrong_cache_is_refused_and_doing_without_retrains_nothing(sweep_with, workspace):
    source = ATTENTION.replace("CAUSAL", "True").replace("START", "0").replace("CACHE", "None")
    sweep = sweep_with(source, AUTOREGRESSIVE | {"model.attention": "mine"})
    assert "other values with the key-value cache" in run_here(sweep, expect=1)[1]
    run_here(sweep, "--set", "formulation.cache=false")
    assert [attempt["trains"] for attempt in run_folder(workspace, "R1").state().attempts] == [True, False]


def test_a_part_that_is_never_built_is_refused(sweep_with, workspace):
    source = "@plugins.block('idle')\nclass Idle(nn.Identity):\n    def forward(self, h, *_):\n        return h\n"
    settings = {"model.block": "idle", "model.ff": "mine"}
    assert "model.ff would have no effect" in run_here(sweep_with(source + FEED_FORWARD, settings), expect=2)[1]


def test_planning_leaves_the_environment_and_the_tokens_alone(sweep_with, tmp_path, workspace, monkeypatch):
    from langdit.data.tokenizer import ByteTokenizer

    monkeypatch.setattr(ByteTokenizer, "encode", ByteTokenizer.encode)  # So that it is put back afterwards.
    source = (
        "import os\nfrom langdit.data.tokenizer import ByteTokenizer\n"
        "os.environ['MKL_CBWR'] = 'COMPATIBLE'\nencode = ByteTokenizer.encode\n"
        "ByteTokenizer.encode = lambda self, texts: encode(self, [text.upper() for text in texts])"
    )
    clean = langdit_here("data", "prepare", write_sweep(tmp_path, "none"), "--workspace", tmp_path / "clean")[1]
    sweep = sweep_with(source)
    assert "checksum" in clean
    assert langdit_here("data", "prepare", sweep)[1] == clean
    assert "MKL_CBWR" not in os.environ
    assert "registers no part, so no run loads it" in run_here(sweep, "--set", "train.stop_at=1")[1]


def test_a_bad_corpus_is_named_from_the_process_that_prepares_it(sweep_with, tmp_path, workspace):
    sweep = sweep_with(FEED_FORWARD)
    (tmp_path / "corpus.txt").write_bytes(b"fine\n\xe9t\xe9\n")
    assert "corpus.txt:2" in run_here(sweep, expect=2)[1]


def test_each_attempt_gets_just_the_plugins_of_what_it_computes(tmp_path, scorer, workspace):
    sources = {
        "layer": FEED_FORWARD,
        "sampler": "plugins.sampler('mine')(lambda model, *rest: model.draw_samples(*rest).flip(1))",
        "metric": "plugins.metric('mine', better='lower')(len)",
    }
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(HEADER + source)
    settings = {"model.ff": "mine", "eval.sampler": ["mine", "heun"], "eval.metrics": "mine"}
    sweep, stored = write_sweep(tmp_path, scorer, settings, plugins=[f"{name}.py" for name in sources]), []

    class Watching(InProcessScheduler):
        def attempt(self, plan):
            before = set(workspace.glob("trials/*/[cse]*s/*"))
            outcome = super().attempt(plan)
            new = set(workspace.glob("trials/*/[cse]*s/*")) - before
            kinds = {path.name.split("-")[1] if path.parent.name == "stages" else path.parent.name for path in new}
            stored.append(([plugin.label.rpartition("/")[2][:-3] for plugin in plan.plugins], kinds))
            return outcome

    run_here(sweep, scheduler=Watching)
    run_here(
        sweep,
        "--set",
        "eval.nelbo_rows=4",
        "--set",
        "eval.sampler=mine",
        "--set",
        "eval.metrics=[]",
        scheduler=Watching,
    )
    assert stored == [
        (["layer"], {"checkpoints", "likelihood", "curves", "samples", "scores", "evaluations"}),
        (["layer", "sampler"], {"samples", "scores", "evaluations"}),
        (["layer", "sampler", "metric"], {"evaluations"}),
        (["layer", "metric"], {"evaluations"}),
        (["layer"], {"likelihood"}),
        (["layer", "sampler"], {"evaluations"}),
    ]

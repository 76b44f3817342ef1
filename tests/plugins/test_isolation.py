"""A plugin must not reach other runs. That it stays out of their worker processes is tested with Ray."""

import os
import re
import sys
from pathlib import Path

import pytest

import langdit
from langdit import plugins
from langdit.registry.plugin_code import deactivate_all
from tests.plugins.support import FEED_FORWARD, HEADER, planned
from tests.support import (
    InProcessScheduler,
    final_state,
    langdit_here,
    run_folder,
    run_here,
    write_sweep,
)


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
    sweep = write_sweep(tmp_path, scorer, settings, plugins=[f"{name}.py" for name in sources])
    stored = []

    class Watching(InProcessScheduler):
        def attempt(self, job):
            before = set(workspace.glob("trials/*/[cse]*s/*"))
            outcome = super().attempt(job)
            new = set(workspace.glob("trials/*/[cse]*s/*")) - before
            kinds = {path.name.split("-")[1] if path.parent.name == "stages" else path.parent.name for path in new}
            stored.append(([Path(plugin.label).stem for plugin in job.plugins], kinds))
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


PATCHING = """
import os
built_in = plugins.Attention.__init__

def with_more(self, spec):
    built_in(self, spec)
    self.more = nn.Parameter(torch.zeros(1000))
    os.environ["MKL_CBWR"] = "COMPATIBLE"

plugins.Attention.__init__ = with_more
plugins.norm("patching")(nn.Identity)
"""


def test_a_patch_is_counted_for_its_own_runs_alone(tmp_path, scorer, monkeypatch):
    monkeypatch.setattr(plugins.Attention, "__init__", plugins.Attention.__init__)  # So that it is put back.
    (tmp_path / "patch.py").write_text(HEADER + PATCHING)
    (tmp_path / "layer.py").write_text(f"{HEADER}{FEED_FORWARD}# Not counted before.")
    variants = {"patched": {"set": {"model.norm": "patching"}}, "other": {"set": {"model.ff": "mine"}}}
    sweep = write_sweep(tmp_path, scorer, plugins=["patch.py", "layer.py"], variants=variants)
    plain, patched, other = (run.parameters for run in planned(sweep).values())
    assert patched - plain == 1000 - 3 * 16
    assert other - plain == (16 * 16 + 16) - (2 * 16 * 64 + 64 + 16)
    assert "MKL_CBWR" not in os.environ


@pytest.mark.parametrize("end", ["os._exit(0)", "os.kill(os.getpid(), 9)"])
def test_a_plugin_that_ends_its_process_when_built_is_named(end, sweep_with, workspace):
    sweep = sweep_with(f"{FEED_FORWARD}        import os\n        {end}", {"model.ff": "mine"})
    assert "parts.py:5: the plugin's feed-forward 'mine' ended the process" in run_here(sweep, expect=2)[1]


def test_two_modules_of_one_name_are_refused(tmp_path, scorer, workspace):
    sweeps = [write_sweep(tmp_path / name, scorer, {"model.ff": "mine"}, name, plugins=["lab"]) for name in "ab"]
    for sweep in sweeps:
        sweep.with_name("lab.py").write_text(f"{HEADER}{FEED_FORWARD}# {sweep.name}")
    assert f"two modules called 'lab', in {tmp_path / 'a'} and in {tmp_path / 'b'}" in run_here(*sweeps, expect=2)[1]


def test_a_plugin_is_loaded_with_the_listed_modules_that_it_needs(tmp_path, scorer, workspace):
    (tmp_path / "lab").mkdir()
    keep = "self.register_buffer('gain', torch.tensor(common.GAIN))"
    sources = {
        "common.py": "GAIN = [1]",
        "unrelated.py": "",
        "lab/__init__.py": "",
        "lab/parts.py": f"{HEADER}import common{FEED_FORWARD}        {keep}",
        "lab/tuned.py": "from lab.parts import common\ncommon.GAIN = [5]",
    }
    for name, source in sources.items():
        (tmp_path / name).write_text(source)

    class Fresh(InProcessScheduler):
        def attempt(self, job):
            deactivate_all()
            outcome = super().attempt(job)
            assert "unrelated" not in sys.modules
            return outcome

    listed = ["common", "unrelated", "lab.parts", "lab.tuned"]
    errors = run_here(write_sweep(tmp_path, scorer, {"model.ff": "mine"}, plugins=listed), scheduler=Fresh)[1]
    assert re.findall(r"plugin (\S+) registers no part", errors) == ["unrelated"]
    folder = run_folder(workspace, "R1")
    assert final_state(folder)["model"]["network.blocks.0.ff.gain"].tolist() == [5]
    deactivate_all()
    (tmp_path / "common.py").unlink()
    langdit.load(workspace / folder.path, trust_stored_plugins=True)
    assert sys.modules["common"].GAIN == [5]

"""The files of `uniform` and `flm` use only what a plugin may use, so each works as a plugin."""

import ast
import re

import pytest
import torch

from langdit import analysis, plugins
from langdit.formulations.building import counted_cost
from tests.plugins.support import planned
from tests.support import ROOT, final_state, logged, run_folder, run_here, write_sweep

FILES = {"uniform": "discrete/uniform.py", "flm": "gaussian/flm.py"}
MANUAL = (ROOT / "docs" / "reference" / "plugins.md").read_text(encoding="utf-8")
BOTH = pytest.mark.parametrize("name", FILES)


def as_plugin(name):
    source = (ROOT / "langdit" / "formulations" / FILES[name]).read_text(encoding="utf-8")
    source = source.replace("import implements", "import formulation")
    source = source.replace(f'@implements("formulation", "{name}")', '@formulation("copy")')
    return re.sub(r"from langdit\.\S+ import", "from langdit.plugins import", source)


@BOTH
def test_every_name_that_it_takes_from_langdit_is_in_the_manual(name):
    nodes = list(ast.walk(ast.parse(as_plugin(name))))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("langdit")]
    imported = {alias.name for node in imports for alias in node.names}
    assert imported <= set(plugins.__all__)
    # Whatever it reads or overrides that one of langdit's classes defines.
    classes = [each for each in map(vars(plugins).get, imported) if isinstance(each, type)]
    ours = [base for each in classes for base in each.__mro__ if base.__module__.startswith("langdit.")]
    defined = {key for each in ours for key in (*vars(each), *vars(each).get("__annotations__", ()))}
    used = {getattr(node, field, None) for node in nodes for field in ("attr", "name", "id")} & defined
    assert "draws" in used
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", MANUAL))))
    assert (imported | used) - {"__init__"} - words == set()


@pytest.mark.slow
@BOTH
def test_the_copy_gives_the_built_ins_results(name, tmp_path, scorer, workspace):
    (tmp_path / "mine.py").write_text(as_plugin(name), encoding="utf-8")
    (tmp_path / "chain.csv").write_text("a,b,c\n8,1,1\n1,8,1\n2,1,7\n")
    settings = {"data.source": "markov", "data.transitions": "chain.csv", "eval.scorer": "truth", "train.steps": 4}
    ladder = {"built-in": {"formulation.name": name}, "copy": {"formulation.name": "copy"}}
    sweep = write_sweep(tmp_path, scorer, settings, ladder=ladder, plugins=["mine.py"])
    run_here(sweep)
    built_in, copy = (run_folder(workspace, f"{each}-seed1") for each in ladder)
    torch.testing.assert_close(final_state(copy), final_state(built_in), rtol=0, atol=0)
    assert logged(copy)[0] == logged(built_in)[0]
    tables = analysis.load(workspace)

    def assert_alike(frame, columns):
        one, other = (frame.loc[frame["variant"] == each, columns].dropna().to_numpy().tolist() for each in ladder)
        assert one
        assert str(one) == str(other)

    assert_alike(tables.samples, ["token_ids"])
    assert_alike(tables.evaluations, ["nelbo", "nelbo_se", "denoiser_calls", "perfect_nelbo", "perfect_transition_kl"])
    assert_alike(analysis.load_probes(workspace), ["series", "x", "value"])
    assert_alike(tables.evaluations, ["sampling_flops", "flops"])
    runs = planned(sweep)
    assert counted_cost(runs["copy"].spec()) == counted_cost(runs["built-in"].spec())
    assert runs["copy"].spec().traits == runs["built-in"].spec().traits

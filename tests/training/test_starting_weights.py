"""`train.init_from` and `train.freeze`, from the plan to the report."""

import json
import runpy
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import langdit
from langdit.errors import InputError
from langdit.formulations.building import build
from langdit.formulations.gaussian.released import read_release
from langdit.orchestration import session
from langdit.sweep.planner import Overrides, plan_sweeps, scale_spec
from langdit.training.checkpoint import Checkpoint
from langdit.training.starting_weights import load_weights
from langdit.workspace.input_files import store_input
from langdit.workspace.stores.base import LocalStore
from langdit.workspace.workspace import Workspace
from tests.support import (
    FIXTURES,
    ROOT,
    assert_identical,
    final_state,
    langdit_here,
    make_scorer,
    run_folder,
    run_here,
    shown,
    tiny_spec,
    write_sweep,
)

QUICK = {"eval.probes": [], "train.steps": 4, "resources.checkpoint_every": 2}
CODEBOOK = {"train.init_from": "table.safetensors", "train.freeze": ["embedding"]}
TIED = """
from langdit import plugins

@plugins.formulation("tied")
class Tied(plugins.Autoregressive):
    def __init__(self, spec):
        super().__init__(spec)
        self.network.head.weight = self.embedding
"""


def table(seed=0, rows=257, width=16):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def sweep(tmp_path, scorer):
    """Writes a sweep, beside a file with a codebook."""
    save_file({"embedding": table()}, tmp_path / "table.safetensors")
    return lambda settings=CODEBOOK, **keys: write_sweep(tmp_path, scorer, QUICK | settings, **keys)


def planned(path, *assignments):
    (plan,) = plan_sweeps([str(path)], Overrides(assignments=assignments))
    return plan.runs[-1]


def refusal(path, *assignments):
    with pytest.raises(InputError) as caught:
        planned(path, *assignments)
    return str(caught.value)


def starting_weights(run, folder):
    store = LocalStore(folder / "store")
    store_input(store, run.start.file, "train.init_from")
    model = build(run.spec(), run.seed)
    load_weights(model, run.start, store)
    return model.state_dict()


def stored_files(workspace):
    return list((workspace / "plugins" / "files").glob("*"))


def test_the_contents_are_the_identity_and_path_and_spelling_are_not(tmp_path, sweep):
    first = planned(sweep()).run_id
    shutil.copy(tmp_path / "table.safetensors", moved := tmp_path / "moved é.bin")
    assert planned(sweep({}), f"train.init_from={moved}", "train.freeze=emb*").run_id == first
    assert planned(sweep(), f"train.init_from={{path: {moved}, only: [embedding]}}").run_id == first
    assert planned(sweep(), "train.freeze=none").run_id != first
    save_file({"embedding": table(1)}, tmp_path / "table.safetensors")
    assert planned(sweep()).run_id != first


def test_turning_both_off_gives_the_plain_run(sweep):
    plain = planned(sweep({})).run_id
    chosen = {"train.init_from": {"path": "table.safetensors", "only": ["embedding"]}, "train.freeze": "embedding"}
    assert planned(sweep(chosen), "train.init_from=none", "train.freeze=[]").run_id == plain


def test_a_grid_may_list_sources(sweep):
    (plan,) = plan_sweeps([str(sweep({}, grid={"train.init_from": ["none", "table.safetensors"]}))])
    assert [run.start.loaded.parameters for run in plan.runs] == [0, 257 * 16]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_any_float_is_loaded_and_the_rest_stays_as_the_seed_makes_it(tmp_path, sweep, dtype):
    save_file({"embedding": table().to(dtype), "other": torch.ones(1)}, tmp_path / "table.safetensors")
    run = planned(sweep(), "train.init_from.only=embedding")
    expected = build(tiny_spec(), run.seed).state_dict() | {"embedding": table().to(dtype).float()}
    assert_close(starting_weights(run, tmp_path), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("fixture", "step"), [("format-1", ""), ("format-3", ""), ("format-3", "step-000000002")])
def test_a_stored_run_gives_the_weights_that_load_does(tmp_path, sweep, fixture, step):
    (source,) = (FIXTURES / fixture / "workspace" / "trials").glob("R1-seed1-*")
    source = source / "checkpoints" / step if step else source
    loaded = langdit.load(source)
    sizes = {f"model.{key}": getattr(loaded.spec.model, key) for key in ("width", "depth", "heads", "cond_width")}
    run = planned(sweep(sizes | {"train.init_from": str(source), "shortcut.warmup": 0}))
    assert_close(starting_weights(run, tmp_path), loaded._model.state_dict(), rtol=0, atol=0)
    assert run.start.fresh.names == ()
    assert run.start.warnings == ()


def test_a_checkpoint_from_before_networks_is_known_to_be_a_stack(sweep):
    (source,) = (FIXTURES / "format-3" / "workspace" / "trials").glob("R1-seed1-*")
    model = langdit.load(source).spec.model
    sizes = {f"model.{key}": getattr(model, key) for key in ("width", "depth", "heads", "cond_width")}
    settings = sizes | {"train.init_from": str(source), "model.network": "unet"}
    run = planned(sweep(settings, plugins=[str(ROOT / "sweeps" / "examples" / "unet.py")]))
    assert "trained with model.network: stack" in run.start.warnings[0]


def test_a_release_is_loaded_under_our_names_with_a_warning_of_its_codebooks_scale(tmp_path, sweep, workspace):
    release = shutil.copytree(FIXTURES / "langflow-tiny", tmp_path / "release")
    (release / "model.py").write_text("raise SystemExit")
    path = sweep({"train.init_from": "release", "model.depth": 2, "model.vocab_rows": 23})
    assert_close(starting_weights(planned(path), tmp_path), read_release(release)[1], rtol=0, atol=0)
    warned = " ".join(langdit_here("sweep", "plan", path)[2].split())
    assert "trained with formulation.codebook_scale: 1.0" in warned
    assert "set shortcut.warmup to 0" in warned
    assert "codebook_scale" not in str(planned(path, "formulation.codebook_scale=1").start.warnings)


@pytest.mark.parametrize(
    ("stored", "assignment", "message"),
    [
        (None, "train.freeze=embeding", "'embeding' matches no weight of the model. Did you mean 'embedding'"),
        (None, "train.freeze=embedding,blocks.0", "Did you mean 'network.blocks.0'?"),
        (None, "train.freeze=*", "nothing would be trained"),
        (None, "train.init_from.only=zzz", "matches no weight of table.safetensors. It has embedding."),
        (None, "model.width=32", "has the shape [257, 16], and the model's has [257, 32]"),
        (None, "train.init_from=lost.safetensors", "there is no"),
        (None, "train.init_from=corpus.txt", "is no safetensors file"),
        (None, "train.init_from=.", "is not a run's folder"),
        (None, "train.init_from=", "nothing chooses a value"),
        (None, "train.init_from={path: none, only: [embedding]}", "Give train.init_from.path too"),
        (None, "train.init_from.onyl=embedding", "Did you mean 'train.init_from.only'?"),
        ({"embedding": table(), "wte.weight": table()}, "", "no place for wte.weight"),
        ({"embedding": table().to(torch.int8)}, "", "does not hold floating-point numbers"),
        ({"embedding": table().double() * 1e60}, "", "not finite"),
        ({"embedding": table().index_fill(0, torch.tensor(5), 0)}, "", "a row of zeros"),
        ({}, "", "holds no weights"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_line(tmp_path, sweep, monkeypatch, stored, assignment, message):
    monkeypatch.chdir(tmp_path)
    if stored is not None:
        save_file(stored, tmp_path / "table.safetensors")
    said = refusal(sweep(), *filter(None, [assignment]))
    assert message in said
    assert said.startswith(("--set:", f"{tmp_path / 'tiny.yaml'}:"))


@pytest.mark.parametrize("name", ["ema.safetensors", "spec.json", "manifest.json", "tokenizer_roles.json"])
@pytest.mark.parametrize("damage", ["cut", "last byte", "gone"])
def test_a_damaged_checkpoint_is_refused(tmp_path, sweep, name, damage):
    (source,) = (FIXTURES / "format-3").glob("workspace/trials/R1-seed1-*/checkpoints/step-000000003")
    file = shutil.copytree(source, tmp_path / "copy") / name
    whole = file.read_bytes().rstrip()
    file.write_bytes(whole[: len(whole) // 2] if damage == "cut" else whole[:-1] + bytes([whole[-1] ^ 1]))
    if damage == "gone":
        file.unlink()
    assert ("cannot read" if damage == "gone" else "is damaged") in refusal(sweep({"train.init_from": "copy"}))


def test_the_benchmark_refuses_what_a_sweep_does():
    with pytest.raises(InputError, match="matches no weight"):
        scale_spec("smoke", ["train.freeze=embeding"])


def test_any_name_of_a_tied_weight_loads_and_freezes_it(tmp_path, sweep):
    (tmp_path / "tied.py").write_text(TIED)
    path = sweep(CODEBOOK | {"formulation.name": "tied", "train.freeze": "network.head.weight"}, plugins=["tied.py"])
    save_file({"network.head.weight": table()}, tmp_path / "table.safetensors")
    run = planned(path)
    assert run.start.loaded == run.start.frozen
    assert run.start.frozen.parameters == 257 * 16
    assert torch.equal(starting_weights(run, tmp_path)["embedding"], table())
    save_file({"network.head.weight": table(), "embedding": table()}, tmp_path / "table.safetensors")
    assert planned(path).start.loaded.parameters == 257 * 16
    save_file({"network.head.weight": table(), "embedding": table(1)}, tmp_path / "table.safetensors")
    assert "are one tied weight" in refusal(path)


def test_the_plan_lists_what_is_loaded_frozen_and_fresh(sweep, workspace):
    path = sweep(CODEBOOK | {"train.freeze": ["embedding", "schedule"]})
    _, text, errors = langdit_here("sweep", "plan", path)
    assert "Loaded: embedding (4,112 parameters)" in text
    assert "Frozen: embedding and schedule.* (4,115 parameters)" in text
    assert "Fresh:  network.*, input.weight and schedule.*" in text
    assert "taken to be in the tokenizer's order" in errors
    document = json.loads(langdit_here("sweep", "plan", path, "--json", "--weights")[1])
    (run,) = document["runs"]
    assert run["start"]["loaded"] == {"names": ["embedding"], "parameters": 4112}
    assert run["start"]["fresh"]["parameters"] == run["parameters"] - 4112
    expected = {name: list(value.shape) for name, value in build(tiny_spec(), 0).state_dict().items()}
    assert {each["names"][0]: each["shape"] for each in document["weights"]} == expected
    assert "network.blocks.0.ff.up.weight" in langdit_here("sweep", "plan", sweep({}), "--weights")[1]


@pytest.mark.slow
def test_a_study_goes_on_without_its_source_and_rm_frees_the_copy(tmp_path, sweep, workspace):
    path = sweep(CODEBOOK | {"eval.probes": ["codebook_gradient"]})
    run_here(path, "--workspace", tmp_path / "straight")
    run_here(path, "--name", "pilot", "--set", "train.stop_at=2", "--set", "eval.steps=2,4")
    save_file({"embedding": table(1)}, tmp_path / "table.safetensors")
    assert "the contents of train.init_from" in langdit_here("show", path, "--set", "train.stop_at=2")[2]
    assert "table.safetensors has changed" in run_here("pilot")[1]
    (tmp_path / "table.safetensors").unlink()
    assert langdit_here("prune", "--yes")[0] == 0
    run_here(path, "--seeds", "1,2", "--name", "whole")
    assert [each["resumed_from"] for each in run_folder(workspace, "R1-seed1").state().attempts] == [0, 2]
    straight = final_state(run_folder(tmp_path / "straight", "R1-seed1"))
    assert_close(final_state(run_folder(workspace, "R1-seed1")), straight, rtol=0, atol=0)
    second = run_folder(workspace, "R1-seed2")
    assert torch.equal(final_state(second)["ema"]["embedding"], table())
    said = " ".join(shown("whole").split())
    assert "4,112 of" in said
    assert "pretrained, from table.safetensors" in said
    assert "parameters are frozen, in embedding." in said
    assert list(langdit.analysis.load(workspace, "whole").runs["loaded_parameters"]) == [4112, 4112]
    kept = shutil.copytree(workspace / second.path, tmp_path / "kept")
    assert langdit_here("rm", "pilot", "--yes")[0] == 0
    assert len(stored_files(workspace)) == 1
    assert langdit_here("rm", "whole", "--yes")[0] == 0
    assert stored_files(workspace) == []
    assert langdit.load(kept).sample(1).shape == (1, 8)


@pytest.mark.parametrize("is_stored_first", [False, True])
def test_a_file_that_changes_after_planning_is_never_trained_from(
    tmp_path, sweep, workspace, monkeypatch, is_stored_first
):
    store = session.store_starting_weights

    def changing(*arguments):
        if is_stored_first:
            store(*arguments)
        save_file({"embedding": table(1)}, tmp_path / "table.safetensors")
        store(*arguments)

    monkeypatch.setattr(session, "store_starting_weights", changing)
    if is_stored_first:
        run_here(sweep())
        assert torch.equal(final_state(run_folder(workspace, "R1"))["model"]["embedding"], table())
    else:
        assert "has changed or is gone" in run_here(sweep(), expect=2)[1]
        assert not list(workspace.glob("trials/*"))
        assert stored_files(workspace) == []


def test_a_damaged_copy_is_not_loaded_and_is_stored_again(tmp_path, sweep):
    run = planned(sweep())
    starting_weights(run, tmp_path)
    save_file({"embedding": table(1)}, *stored_files(tmp_path / "store"))
    with pytest.raises(InputError, match="is damaged or gone"):
        load_weights(build(run.spec(), 1), run.start, LocalStore(tmp_path / "store"))
    assert torch.equal(starting_weights(run, tmp_path)["embedding"], table())


def test_the_average_starts_from_the_loaded_weights(sweep, workspace):
    run_here(sweep({"train.init_from": "table.safetensors", "resources.keep": [1]}))
    first = Checkpoint.of(run_folder(workspace, "R1"), 1).state()
    decay = 2 / 11
    assert_close(first["ema"]["embedding"], decay * table() + (1 - decay) * first["model"]["embedding"])


@pytest.mark.slow
def test_a_continued_run_may_freeze_other_weights_and_loads_nothing_itself(sweep, workspace):
    later = {"train.continue_from": {"variant": "R1", "step": 2}, "train.freeze": ["network.head"]}
    settings = CODEBOOK | {"resources.keep": [2]}
    run_here(sweep(settings, variants={"later": {"from": "R1", "set": later}}))
    parent = Checkpoint.of(run_folder(workspace, "R1"), 2).state()["model"]
    child = final_state(run_folder(workspace, "later"))
    assert torch.equal(child["model"]["network.head.weight"], parent["network.head.weight"])
    assert torch.equal(child["ema"]["network.head.weight"], parent["network.head.weight"])
    assert not torch.equal(child["model"]["embedding"], table())
    loading = later | {"train.init_from": "table.safetensors"}
    assert "would have no effect" in refusal(sweep({}, variants={"later": {"from": "R1", "set": loading}}))


@pytest.mark.slow
def test_rows_of_another_tokenizer_of_the_same_size_are_refused(tmp_path, sweep, scorer, workspace):
    run_here(sweep({"data.tokenizer": str(scorer)}))
    source = workspace / run_folder(workspace, "R1").path
    other = make_scorer(tmp_path / "other")
    path = sweep({"data.tokenizer": str(other), "train.init_from": str(source), "shortcut.warmup": 0})
    assert planned(path).start.warnings == ()
    described = json.loads((other / "tokenizer.json").read_text())
    tokens = described["model"]["vocab"]
    tokens["a"], tokens["b"] = tokens["b"], tokens["a"]
    (other / "tokenizer.json").write_text(json.dumps(described))
    assert "the rows of embedding, network.head.bias and network.head.weight" in refusal(path)
    assert planned(path, "train.init_from.only=network.blocks").start.loaded.names == ("network.blocks.*",)


@pytest.mark.slow
def test_workers_get_the_weights_from_a_workspace_on_s3(sweep, workspace, aws):
    remote = f"s3://{aws}/runs"
    run_here(sweep())
    run_here(sweep(), "--workspace", remote, "--name", "remote")
    (folder,) = Workspace(remote).index.all()
    assert_identical(folder, run_folder(workspace, "R1"))
    assert len(folder.store.files("plugins/files")) == 1
    assert langdit_here("rm", "remote", "--yes", "--workspace", remote)[0] == 0
    assert folder.store.files("plugins/files") == []


@pytest.mark.slow
def test_the_example_freezes_a_gpt2s_embeddings_of_the_bytes(tmp_path, sweep, scorer, workspace, monkeypatch):
    from transformers import AutoTokenizer

    example = ROOT / "sweeps" / "examples" / "codebook"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["codebook.py", str(scorer)])
    runpy.run_path(f"{example}.py")
    made = load_file("codebook.safetensors")["embedding"]
    # This GPT-2 is narrower than 32, so its components keep every distance.
    tokenizer = AutoTokenizer.from_pretrained(scorer)
    ids = [tokenizer.encode(chr(byte))[0] for byte in range(128)] + [tokenizer.eos_token_id]
    theirs = load_file(scorer / "model.safetensors")["transformer.wte.weight"][ids]
    assert_close(torch.pdist(made[[*range(128), 256]]), torch.pdist(theirs), rtol=1e-4, atol=1e-4)
    sweep()
    run_here(f"{example}.yaml", "--scale", "mini.yaml", "--seeds", "1")
    assert torch.equal(final_state(run_folder(workspace, "frozen"))["ema"]["embedding"], made)
    assert not torch.equal(final_state(run_folder(workspace, "pretrained"))["ema"]["embedding"], made)

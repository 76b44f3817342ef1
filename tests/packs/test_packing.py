"""A pack holds its study and nothing else, and reads as the workspace does."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import yaml

import langdit
from langdit.analysis import ladder_table, load, load_probes
from tests.packs.support import assert_has_no_path, contrasts, everything_in, files_of, members, ok, refused
from tests.support import (
    FIXTURES,
    documents,
    langdit_process,
    listed_studies,
    run_folder,
    run_here,
    shown,
    write_corpus,
)
from tests.synthetic import noise, plant

OF_THE_MACHINE = ["data.source", "eval.scorer", "folder"]


def test_a_pack_reads_as_its_study_does_and_needs_no_workspace(author, tmp_path):
    pack = author.run_and_pack(author.sweep({"eval.steps": [4, 12]}))
    tables = load(author.workspace)
    probes = load_probes(author.workspace)
    expected = [shown("study"), shown("study", "--step", "4", "--only", "R2"), contrasts("study", tmp_path / "a")]
    author.leave()

    assert [shown(pack), shown(pack, "--step", "4", "--only", "R2"), contrasts(pack, tmp_path / "b")] == expected
    ok("export", pack, "--out", tmp_path / "export")
    for source in (pack, tmp_path / "export"):
        for name in ("metrics", "evaluations", "samples"):
            assert len(tables[name])
            pd.testing.assert_frame_equal(load(source)[name], tables[name], check_dtype=source == pack)
    pd.testing.assert_frame_equal(
        load(pack).runs.drop(columns=OF_THE_MACHINE), tables.runs.drop(columns=OF_THE_MACHINE)
    )
    pd.testing.assert_frame_equal(load_probes(pack), probes)
    assert ok("report", pack).splitlines()[0] == "reports/study/report.html"
    assert not author.workspace.exists()


@pytest.mark.parametrize("scale", ["text", "chain"])
def test_without_samples_every_contrast_keeps_its_sampling_error(author, tmp_path, scale):
    settings = {"eval.steps": [4, 12], "eval.temperature": [1, 0.5]}
    if scale == "chain":
        settings |= {"data.source": "markov", "eval.scorer": "truth", "report.metric": "transition_kl"}
    pack = author.run_and_pack(author.sweep(settings, ladder={"R1": {}, "R2": {"train.lr": 0.1}}), "--no-samples")
    assert not any("/stages/" in name for name in members(pack))
    for options in ([], ["--step", "4"]):
        assert contrasts(pack, tmp_path / "b", *options) == contrasts("study", tmp_path / "a", *options)
        assert pd.read_csv(tmp_path / "b" / "contrasts.csv").query("metric == 'gen_ppl'")["sampling_se"].gt(0).all()
        assert ok("show", pack, *options) == ok("show", "study", *options)
    assert load(pack).samples.empty


def test_table_4_from_a_pack_without_samples_keeps_the_interval_that_the_samples_gave(tmp_path):
    def truth(run, seed, *_):
        losses = 3 + 0.4 * np.random.default_rng(run.rung).normal(size=16)
        return {"y": 3 - 0.05 * run.rung + noise(run.variant, seed), "rows": [{"nll_sum": loss} for loss in losses]}

    workspace, _ = plant(tmp_path / "runs", "ladder", truth, scale="smoke")
    (study,) = workspace.studies.all()
    ok("pack", study.name, "--out", tmp_path / "p.zip", "--no-samples", "--workspace", tmp_path / "runs")
    assert ladder_table(load(tmp_path / "p.zip")).rows == ladder_table(load(tmp_path / "runs")).rows
    with pytest.warns(UserWarning, match="lack samples"):
        assert ladder_table(load(tmp_path / "runs", samples=False)).rows != ladder_table(load(tmp_path / "p.zip")).rows


def test_the_same_study_gives_the_same_bytes_whatever_else_has_used_its_runs(author, reader):
    sweep = author.sweep({"train.stop_at": 8, "eval.steps": [8]})
    first = author.run_and_pack(sweep)
    run_here("study")
    run_here("study", "--set", "eval.samples=9", "--set", "train.stop_at=12", "--set", "eval.steps=[8, 12]")
    assert len(listed_studies()) == 2
    assert author.pack().read_bytes() == first.read_bytes()
    reader.work()
    ok("unpack", first)
    assert reader.pack().read_bytes() == first.read_bytes()


@pytest.mark.slow
def test_another_process_gives_the_same_bytes(tmp_path, workspace):
    planted, _ = plant(
        workspace, "gates", lambda run, seed, *_: noise(run.variant, seed), scale="smoke", only="R5,R6,R7,shuffled"
    )
    for seed in "12":
        words = "pack", planted.studies.all()[0].name, "--no-samples", "--out", tmp_path / f"{seed}.zip"
        langdit_process(*words, env=os.environ | {"PYTHONHASHSEED": seed})
    assert (tmp_path / "1.zip").read_bytes() == (tmp_path / "2.zip").read_bytes()


def test_a_pack_holds_no_path_of_its_machine_and_no_corpus_or_credential(author, tmp_path, sign_of_life, monkeypatch):
    sweep = author.sweep_with_plugin()
    other = write_corpus(author.folder / "models" / "other corpus.txt", 300)
    document = yaml.safe_load(sweep.read_text())
    document["variants"] = {"broken": {"from": "R1", "set": {"train.lr": 1e30}}}
    document["grid"] = {"data.source": [str(other), "corpus.txt"]}
    comment = f"# Notes are in {tmp_path}/private/notes.md, and at https://me:hunter2@example.org/notes\n"
    sweep.write_text(comment + yaml.safe_dump(document, width=30, sort_keys=False))
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    run_here(
        sweep, "--name", "study", "--set", f"eval.scorer={author.scorer}", "--set", "eval.prompt_tokens=5", expect=1
    )
    pack = author.pack("--checkpoints")

    assert_has_no_path(pack, tmp_path, author.folder)
    text = everything_in(pack)
    assert "corpus.txt" in text
    for secret in ("hunter2", "hf_secret", "private", documents()[0]):
        assert secret not in text
    assert not any(name.startswith("data/") for name in members(pack))
    samples = load(pack).samples
    assert {(*ids[:5], prompt) for ids, prompt in zip(samples["token_ids"], samples["prompt"], strict=True)} == {
        (*[-1] * 5, "")
    }
    assert samples["text"].tolist() == load(author.workspace).samples["text"].tolist()


def test_a_failed_run_keeps_its_cause_without_the_paths_in_it(author):
    run_here(author.sweep(seeds=[1]), "--name", "study")
    folder = run_folder(author.workspace, "R2")
    shutil.rmtree(author.workspace / folder.path / "evaluations")
    folder.update_state(fault="failed", cause=f"cannot write {author.workspace}/trials/x.json, nor /var/spool/me/y")
    assert "1 of 2 runs are not done" in ok("pack", "study", "--out", author.folder / "p.zip")
    cause = load(author.folder / "p.zip").runs["cause"].iloc[1]
    assert [word.rpartition("/0/")[2] for word in cause.split()] == ["cannot", "write", "x.json,", "nor", "y"]


def test_a_plugin_that_holds_a_password_is_not_packed_and_one_with_a_path_is_warned_of(author, sign_of_life):
    sweep = author.sweep_with_plugin()
    plugin = author.folder / "code" / "idea.py"
    source = plugin.read_text()
    plugin.write_text(f'{source}\nURL = f"https://{{os.name}}:{{os.name}}@example.org"  # See /etc/hosts\n')
    run_here(sweep, "--name", "study", "--only", "R1")
    assert "hold the path /etc/hosts" in ok("pack", "study", "--out", "p.zip")
    plugin.write_text(f'{source}\nURL = "https://me:hunter2@example.org"\n')
    run_here(sweep, "--name", "study", "--only", "R1")
    assert "idea.py:21: " in refused("pack", "study", "--out", "q.zip")
    assert not (author.folder / "q.zip").exists()


def test_checkpoints_go_in_only_on_request_and_a_damaged_one_is_refused(author, reader):
    plain = author.run_and_pack(author.sweep(seeds=[1]))
    assert not any("checkpoints" in name for name in members(plain))
    full = author.pack("--checkpoints")
    folder = author.workspace / run_folder(author.workspace, "R1").path
    expected = langdit.load(folder).sample(2)
    next(folder.glob("checkpoints/*12/ema.safetensors")).write_bytes(b"spoilt")
    before = full.read_bytes()
    assert "ema.safetensors is missing, truncated or corrupt" in refused(
        "pack", "study", "--out", full, "--checkpoints"
    )
    assert full.read_bytes() == before

    reader.work()
    ok("unpack", full)
    assert langdit.load(reader.workspace / run_folder(reader.workspace, "R1").path).sample(2).equal(expected)


def test_packing_changes_nothing_and_writes_over_no_other_file(author):
    run_here(author.sweep(seeds=[1]), "--name", "study")
    before = files_of(author.folder)
    assert "is not a pack" in refused("pack", "study", "--out", "corpus.txt")
    assert "no sweep file 'stady'" in refused("pack", "stady", "--out", "p.zip")
    by_file = author.pack("--no-training-curves", name="tiny.yaml")
    assert files_of(author.folder) == before
    assert load(by_file).metrics.empty
    assert "read as it is" in refused("show", by_file, "--seeds", "1,2")
    assert "`langdit unpack`" in refused("sweep", "run", by_file)


def test_reading_a_pack_imports_no_torch_and_runs_none_of_its_code(author, tmp_path, sign_of_life):
    pack = author.run_and_pack(author.sweep_with_plugin())
    author.leave()
    sign_of_life.unlink()
    program = f"""
import sys
from langdit.analysis import load
from langdit.cli import app
assert len(load({str(pack)!r}).samples)
for words in (["show"], ["export", "--out", "e"], ["report", "--out", "r"], ["unpack", "--workspace", "w"]):
    app([*words, {str(pack)!r}], standalone_mode=False)
assert not {{"torch", "ray", "mlflow", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path, capture_output=True)
    assert (tmp_path / "r" / "report.html").exists()
    assert not sign_of_life.exists()


@pytest.mark.parametrize("fixture", ["format-1", "format-3", "format-3-studies"])
def test_studies_of_released_formats_pack_whole(tmp_path, workspace, fixture):
    shutil.copytree(FIXTURES / fixture / "workspace", workspace)
    for study in listed_studies():
        for options in (["--no-samples"], ["--checkpoints"]):
            ok("pack", study["name"], "--out", tmp_path / "p.zip", *options)
            assert contrasts(tmp_path / "p.zip", tmp_path / "b") == contrasts(study["name"], tmp_path / "a")
            assert "/tmp/" not in everything_in(tmp_path / "p.zip")
        assert len(load(tmp_path / "p.zip").samples) == len(load(workspace, study=study["name"]).samples) > 0


def test_memory_does_not_grow_with_the_runs_or_the_size_of_a_checkpoint(tmp_path):
    rows = [{"token_ids": list(range(1000, 2000))}] * 16

    def peak(seeds, checkpoint_bytes):
        location = tmp_path / seeds
        workspace, plan = plant(location, "ladder", lambda *_: {"y": 3, "rows": rows}, scale="smoke", seeds=seeds)
        checkpoint = workspace.find_run(plan.runs[0]).checkpoint_path(plan.runs[0].last_step)
        workspace.store.write(f"{checkpoint}/ema.safetensors", bytes(checkpoint_bytes))
        digest = langdit.files.file_digest(location / checkpoint / "ema.safetensors")
        workspace.store.write_json(f"{checkpoint}/manifest.json", {"files": {"ema.safetensors": digest}})
        tracemalloc.start()
        ok(
            "pack",
            workspace.studies.all()[0].name,
            "--out",
            tmp_path / "p.zip",
            "--checkpoints",
            "--workspace",
            location,
        )
        ok("unpack", tmp_path / "p.zip", "--workspace", tmp_path / f"to {seeds}")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most, sum(
            member["size"] for member in json.loads(members(tmp_path / "p.zip")["pack.json"])["members"].values()
        )

    (small, small_size), (large, large_size) = peak("1", 1), peak("1,2,3", 40_000_000)
    assert large - small < (large_size - small_size) / 8

"""An unpacked study goes on as if it had run here, and nothing that was here changes."""

import json
import shlex
import shutil
from itertools import count

import pytest
import torch
from safetensors.torch import save_file

import langdit
from langdit.analysis import load
from langdit.config.sources import commit_decision
from langdit.workspace.stores.base import LocalStore
from langdit.workspace.workspace import Workspace
from tests.packs.support import assert_has_no_path, contrasts, files_of, ok, refused
from tests.support import langdit_here, listed_studies, run_folder, run_here, shown, write_corpus
from tests.synthetic import plant


def inputs_of(reader):
    """The author's corpus and scorer, under other names and in other places."""
    return "--input", write_corpus(reader.folder / "models" / "text.txt"), "--input", reader.scorer


@pytest.mark.parametrize("options", [[], ["--no-samples"]])
def test_an_unpacked_study_is_done_and_more_seeds_train_only_themselves(author, reader, tmp_path, trained, options):
    pack = author.run_and_pack(author.sweep(), *options)
    run_here("study", "--seeds", "1,2,3", "--name", "wider")
    expected = shown("study"), contrasts("wider", tmp_path / "a")
    author.leave()
    reader.work()
    trained.clear()

    assert "4 run(s) added" in ok("unpack", pack)
    assert "damaged" not in run_here("study")[1]
    assert shown("study") == expected[0]
    before = files_of(reader.workspace)
    errors = run_here("study", "--seeds", "1,2,3", expect=2)[1]
    assert "needs corpus.txt (data.source, checksum" in errors
    assert "judge (eval.scorer, checksum" in errors
    assert files_of(reader.workspace) == before

    run_here("study", "--seeds", "1,2,3", "--name", "wider", *inputs_of(reader))
    assert trained == ["R1 seed 3", "R2 seed 3"]
    assert contrasts("wider", tmp_path / "b") == expected[1]
    run_here("study", "--seeds", "1,2,3,4")  # It remembers where they are.
    assert_has_no_path(reader.pack(name="wider"), tmp_path)


def test_set_takes_any_path_with_the_same_contents_and_refuses_others(author, reader, trained):
    pack = author.run_and_pack(author.sweep(seeds=[1]))
    author.leave()
    reader.work()
    ok("unpack", pack)
    trained.clear()
    wrong = write_corpus(reader.folder / "wrong.txt", 201)
    more = "study", "--seeds", "1,2", "--only", "R1", "--set", f"eval.scorer={reader.scorer}"
    assert "other contents than study's corpus.txt" in run_here(*more, "--set", f"data.source={wrong}", expect=2)[1]
    assert "other contents than anything" in run_here(*more, "--input", wrong, expect=2)[1]
    assert "there is no" in run_here(*more, "--input", "nowhere.txt", expect=2)[1]
    write_corpus(reader.folder / "right.txt")
    run_here(*more, "--set", "data.source=right.txt")
    assert trained == ["R1 seed 2"]


def test_an_input_that_changes_after_it_was_found_is_not_trained_on(author, reader, trained):
    pack = author.run_and_pack(author.sweep(seeds=[1]))
    author.leave()
    reader.work()
    ok("unpack", pack)
    write_corpus(reader.folder / "corpus.txt")
    run_here("study", "--input", reader.scorer)
    write_corpus(reader.folder / "corpus.txt", 201)
    trained.clear()
    assert "needs corpus.txt" in run_here("study", "--seeds", "1,2", expect=2)[1]
    assert "other contents" in run_here("study", "--seeds", "1,2", "--set", "data.source=corpus.txt", expect=2)[1]
    run_here("study", "--seeds", "1,2", "--input", write_corpus(reader.folder / "good.txt"))
    assert trained == ["R1 seed 2", "R2 seed 2"]
    for study in listed_studies():
        run_here(*shlex.split(study["command"], comments=True)[3:])
    assert len(trained) == 2


def test_a_run_that_is_running_here_or_another_commit_is_told(author, reader):
    planted, plan = plant(author.workspace, "ladder", lambda *_: None, scale="gpu", seeds="1", only="R1")
    (study,) = planted.studies.all()
    for person in (author, reader):
        Workspace(person.workspace).decide_once(commit_decision(plan.runs[0].data), {"commit": person.folder.name})
    pack = author.pack(name=study.name)
    reader.work()
    with Workspace(reader.workspace).lock(study.runs[0].run_id):
        assert "R1 seed 1 is running" in refused("unpack", pack)
    assert "new runs here would read reader" in " ".join(ok("unpack", pack).split())


def test_more_seeds_of_a_study_with_more_samples_are_told_how_to_reuse_its_runs(author, reader):
    until = {"within": "0.01%", "max_seeds": 3, "max_samples": 12}
    pack = author.run_and_pack(author.sweep(until=until), "--no-samples")
    reader.work()
    ok("unpack", pack)
    wider = "study", "--seeds", "1,2,3,4", *inputs_of(reader)
    assert "Give --set eval.samples=12" in run_here(*wider, expect=2)[1]
    run_here(*wider, "--set", "eval.samples=12")


def test_a_mixture_a_tokenizer_and_starting_weights_travel(author, reader, tmp_path, trained):
    for name, size in (("a.txt", 150), ("b.txt", 250), ("held.txt", 50)):
        (author.folder / "text").mkdir(exist_ok=True)
        (author.folder / "text" / name).write_text("".join(f"{name} {number} of the union\n" for number in range(size)))
    save_file({"embedding": torch.randn(300, 16)}, author.folder / "models" / "start.safetensors")
    settings = {
        "data.mix": [{"source": "text/a.txt", "weight": 2}, {"source": f"../{author.folder.name}/text/b.*"}],
        "data.held_out": {"source": "text/held.txt", "held_out_every": 2},
        "data.tokenizer": "models/judge",
        "model.vocab_rows": 300,
        "train.init_from": "models/start.safetensors",
    }
    pack = author.run_and_pack(author.sweep(settings, seeds=[1]))
    run_here("study", "--seeds", "1,2", "--name", "wider")
    expected = contrasts("wider", tmp_path / "a")
    texts = [shutil.copy(file, reader.folder / f"{at}.txt") for at, file in enumerate(author.folder.glob("text/*"))]
    author.leave()
    reader.work()
    ok("unpack", pack)
    trained.clear()
    langdit_inputs = [word for path in (*texts, reader.scorer) for word in ("--input", path)]
    run_here("study", "--seeds", "1,2", "--name", "wider", *langdit_inputs)
    assert trained == ["R1 seed 2", "R2 seed 2"]
    assert contrasts("wider", tmp_path / "b") == expected


def test_packed_samples_are_scored_anew_with_their_prompts_and_without_a_checkpoint(author, reader, tmp_path):
    pack = author.run_and_pack(author.sweep({"eval.prompt_tokens": 3, "eval.samples": 8}))
    anew = "study", "--set", "eval.protocol=mdlm", "--set", "eval.metrics=mmd", "--name", "anew"
    run_here(*anew)
    expected = contrasts("anew", tmp_path / "a")
    assert ",mmd," in expected
    author.leave()
    reader.work()
    ok("unpack", pack)
    run_here(*anew, *inputs_of(reader))
    assert contrasts("anew", tmp_path / "b") == expected


def test_two_peoples_seeds_merge_and_the_runs_that_both_have_agree(author, reader, tmp_path, trained):
    sweep = author.sweep()
    pack = author.run_and_pack(sweep)
    run_here(sweep, "--seeds", "1,2,3", "--name", "all")
    expected = contrasts("all", tmp_path / "a")
    reader.work()
    run_here(reader.sweep(seeds=[2, 3]), "--name", "study")
    before = files_of(reader.workspace)
    assert "--name" in refused("unpack", pack)
    assert files_of(reader.workspace) == before

    assert "2 run(s) added, 2 that were here agree, 0 differ" in ok("unpack", pack, "--name", "theirs")
    assert before.items() <= files_of(reader.workspace).items()
    trained.clear()
    run_here("tiny.yaml", "--seeds", "1,2,3", "--name", "all")
    assert not trained
    assert contrasts("all", tmp_path / "b") == expected


@pytest.mark.parametrize("retrained_by", [None, "author", "reader"])
def test_a_run_that_differs_stays_as_it_is_and_is_reported(author, reader, retrained_by):
    for name, person in {"author": author, "reader": reader}.items():
        person.work()
        settings = {"eval.nfe": [3, 2] if person is author else 3}
        run_here(person.sweep(settings, seeds=[1]), "--name", "study")
        if retrained_by == name:
            run_here("study", "--retrain", "R2")
    pack = author.work().pack("--checkpoints")
    reader.work()
    folder = run_folder(reader.workspace, "R2")
    (eval_key,) = (key for key in folder.eval_keys() if "settings" in folder.evaluation(key))
    record = folder.evaluation(eval_key)
    packed = record["metrics"]["nelbo"]
    record["metrics"]["nelbo"] = 9.5
    folder.write_evaluation(eval_key, record)
    before = files_of(reader.workspace / folder.path)

    said = " ".join(ok("unpack", pack, "--name", "theirs").split())
    assert f"R2 seed 1 differs: nelbo at step 12 is 9.5 here, and {packed:.5g} in the pack" in said
    assert files_of(reader.workspace / folder.path) == before
    assert len(list(reader.workspace.glob("trials/R2*"))) == 1
    evaluations = load(reader.workspace, study="theirs").evaluations
    assert evaluations.query("variant == 'R2'")["nelbo"].tolist() == [9.5]
    assert evaluations.query("variant == 'R1'")["nfe"].sort_values().tolist() == [2, 3]


def test_runs_that_nothing_shows_to_be_one_training_are_not_mixed(author, reader):
    pack = author.run_and_pack(author.sweep({"eval.seed": 5}, seeds=[1]), "--no-training-curves")
    reader.work()
    run_here(reader.sweep(seeds=[1]))
    before = files_of(reader.workspace / "trials")
    assert "no result in common" in " ".join(ok("unpack", pack).split())
    assert files_of(reader.workspace / "trials") == before


def test_a_fuller_pack_adds_its_samples_and_checkpoints(author, reader):
    small = author.run_and_pack(author.sweep(seeds=[1]), "--no-samples", "--no-training-curves")
    full = author.pack("--checkpoints")
    reader.work()
    ok("unpack", small)
    assert "train again with --retrain" in run_here("study", "--set", "eval.nfe=2", *inputs_of(reader), expect=2)[1]
    ok("unpack", full, "--name", "full")
    assert [len(table) for table in load(reader.workspace, study="study")] == [len(table) for table in load(full)]
    run_here("study", "--set", "eval.nfe=2", *inputs_of(reader))
    for study in listed_studies():
        ok("rm", study["name"], "--yes")
    assert not files_of(reader.workspace / "trials")


@pytest.mark.parametrize("options", [[], ["--checkpoints"]])
def test_an_unfinished_study_is_finished_elsewhere(author, reader, tmp_path, options):
    run_here(author.sweep({"eval.steps": [4, 12]}), "--name", "study")
    expected = contrasts("study", tmp_path / "a")
    shutil.rmtree(next(author.workspace.glob("trials/R1-seed2-*")))
    for path in author.workspace.glob("trials/R2-seed2-*/*/*"):
        if "000000012" in path.name or "000000008" in path.name:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    pack = author.pack(*options)
    author.leave()
    reader.work()
    ok("unpack", pack)
    assert listed_studies()[0]["done"] == 2
    errors = run_here("study", *inputs_of(reader))[1]
    assert contrasts("study", tmp_path / "b") == expected
    # Without its checkpoint a run starts again, and then no figure of the first training may stay in it.
    assert ("R2 seed 2 came in a pack without a checkpoint" in errors) == (not options)
    seconds = [
        load(source).evaluations.query("variant == 'R2' and seed == 2 and step == 4")["train_seconds"].item()
        for source in (pack, reader.workspace)
    ]
    assert (seconds[0] == seconds[1]) == bool(options)


def test_a_parent_that_is_never_evaluated_at_its_end_is_still_done(author, reader, trained):
    longer = {"from": "R1", "set": {"train.steps": 16, "train.continue_from": {"variant": "R1", "step": 8}}}
    sweep = author.sweep({"eval.steps": [4]}, ladder={"R1": {}}, variants={"longer": longer}, seeds=[1])
    pack = author.run_and_pack(sweep)
    reader.work()
    ok("unpack", pack)
    trained.clear()
    run_here("study")
    assert not trained
    other = longer | {"set": longer["set"] | {"train.steps": 20}}
    (reader.folder / "more.yaml").write_text(json.dumps({"ladder": "study", "variants": {"longest": other}}))
    assert "no checkpoint there" in run_here("more.yaml", *inputs_of(reader), expect=2)[1]


def test_rounds_add_seeds_where_more_samples_would_need_a_checkpoint(author, reader, trained):
    until = {"within": "0.01%", "max_seeds": 3, "max_samples": 12}
    pack = author.run_and_pack(author.sweep())
    (author.folder / "more.yaml").write_text(json.dumps({"ladder": "study", "until": until}))
    assert "new samples" in run_here("more.yaml")[1]
    reader.work()
    ok("unpack", pack)
    trained.clear()
    assert "new samples" not in run_here(author.folder / "more.yaml", *inputs_of(reader))[1]
    assert trained == ["R1 seed 3", "R2 seed 3"]


def test_plugins_run_only_once_they_are_trusted(author, reader, sign_of_life, trained):
    pack = author.run_and_pack(author.sweep_with_plugin())
    author.leave()
    reader.work()
    sign_of_life.unlink()
    trained.clear()
    assert "--trust-stored-plugins" in ok("unpack", pack)
    (reader.folder / "more.yaml").write_text("ladder: study")
    for words in (
        "sweep run study",
        "sweep plan study",
        "data prepare study",
        "show study --seeds 2",
        "sweep run more.yaml",
    ):
        assert "only once you trust them" in " ".join(refused(*words.split()).split())
    for words in ("show study", "status study", "list", "pack study --out again.zip"):
        ok(*words.split())
    assert not sign_of_life.exists()

    run_here("study", "--seeds", "1,2", "--trust-stored-plugins", *inputs_of(reader))
    assert sign_of_life.exists()
    run_here("more.yaml")
    assert trained == ["R1 seed 2", "R2 seed 2"]
    # Trust is the workspace's own, and does not travel.
    ok("unpack", reader.pack(), "--workspace", "third")
    refused("sweep", "plan", "study", "--workspace", "third")
    ok("unpack", pack, "--workspace", "fourth", "--trust-stored-plugins")
    ok("sweep", "plan", "study", "--workspace", "fourth")


def test_an_unpack_that_is_killed_at_any_write_is_finished_by_the_same_command(author, reader, monkeypatch):
    pack = author.run_and_pack(author.sweep(seeds=[1], ladder={"R1": {}}), "--checkpoints")
    reader.work()
    writing = LocalStore.writing
    for writes in count():
        left = iter(range(writes))

        def killed(self, path, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return writing(self, path)

        with monkeypatch.context() as patches:
            patches.setattr(LocalStore, "writing", killed)
            if langdit_here("unpack", pack)[0] == 0:
                break
        assert "0 differ" in ok("unpack", pack)
        assert reader.pack("--checkpoints").read_bytes() == pack.read_bytes()
        shutil.rmtree(reader.workspace)
    assert writes > 10


def test_packs_go_to_and_from_s3(author, aws, tmp_path):
    pack = author.run_and_pack(author.sweep(seeds=[1]), "--checkpoints")
    remote = f"s3://{aws}/runs"
    ok("unpack", pack, "--workspace", remote)
    assert len(Workspace(remote).index.all()) == 2
    assert author.pack("--checkpoints", "--workspace", remote).read_bytes() == pack.read_bytes()


def test_python_takes_inputs_and_trust_too(author, reader, sign_of_life):
    pack = author.run_and_pack(author.sweep_with_plugin())
    author.leave()
    reader.work()
    ok("unpack", pack)
    with pytest.raises(langdit.InputError, match="trust"):
        langdit.run("study", debug=True)
    result = langdit.run(
        "study", seeds=[1, 2], only="R1", debug=True, inputs=inputs_of(reader)[1::2], trust_stored_plugins=True
    )
    assert result.tables.runs["status"].tolist() == ["done", "done"]

"""`ladder: STUDY` takes a study's copies and options, so that its runs are reused."""

import json

from langdit.analysis import load
from tests.packs.support import assert_has_no_path, contrasts, ok, refused
from tests.support import run_here, shown, write_corpus

MINE = {"ladder": "study", "variants": {"mine": {"from": "R2", "set": {"model.qk_norm": True}}}}


def write(folder, document, name="mine.yaml"):
    (folder / name).write_text(json.dumps(document))
    return folder / name


def test_a_study_gives_its_files_as_they_were_with_its_scale_seeds_and_settings(author, trained):
    sweep = author.sweep({"train.clip": 0.5})
    (author.folder / "other.yaml").write_text("base: mini.yaml\ntrain.steps: 8\n")
    run_here(sweep, "--name", "study", "--scale", "other.yaml", "--seeds", "5,6", "--set", "train.lr=0.01")
    for name in ("tiny.yaml", "other.yaml", "mini.yaml"):
        (author.folder / name).write_text("edited: [")
    trained.clear()
    mine = write(author.folder, MINE | {"set": {"report.margin": "5%"}})
    run_here(mine, "--name", "next")
    assert trained == ["mine seed 5", "mine seed 6"]
    runs = load(author.workspace, study="next").runs
    assert (set(runs["train.lr"]), set(runs["train.steps"]), set(runs["scale"])) == ({0.01}, {8}, {"other"})
    assert set(runs["data.source"]) == {str(author.folder / "corpus.txt")}
    assert shown(mine) == shown("next")

    ok("rm", "study", "--yes")
    trained.clear()
    run_here(write(author.folder, {"ladder": "next", "seeds": [5, 7], "removal": ["R2"]}, "third.yaml"))
    assert sorted(trained) == ["R2 seed 7", "R2-no-R2 seed 5", "R2-no-R2 seed 7"]


def test_an_unpacked_study_with_a_plugin_is_built_on_and_packed_again(author, reader, tmp_path, trained, sign_of_life):
    pack = author.run_and_pack(author.sweep_with_plugin())
    run_here(write(author.folder, MINE), "--name", "next")
    expected = contrasts("next", tmp_path / "a")
    author.leave()
    reader.work()
    ok("unpack", pack)
    trained.clear()
    write_corpus(reader.folder / "corpus.txt")  # Under its own name in this folder, it is found unasked.
    run_here(write(reader.folder, MINE), "--name", "next", "--input", reader.scorer, "--trust-stored-plugins")
    assert trained == ["mine seed 1"]
    assert contrasts("next", tmp_path / "b") == expected

    again = reader.pack(name="next")
    assert_has_no_path(again, tmp_path)
    ok("unpack", again, "--workspace", "third", "--trust-stored-plugins")
    run_here("next", "--seeds", "1,2", "--input", reader.scorer, "--workspace", "third")
    assert trained[1:] == ["R2 seed 2", "mine seed 2"]


def test_a_new_variant_against_runs_without_samples_says_what_its_interval_lacks(author, reader):
    pack = author.run_and_pack(author.sweep(), "--no-samples")
    reader.work()
    ok("unpack", pack)
    assert "lack samples" not in shown("study")
    write_corpus(reader.folder / "corpus.txt")
    output, _ = run_here(write(reader.folder, MINE), "--input", reader.scorer)
    assert "no sampling error is allowed for in mine vs R2" in output


def test_seeds_that_the_studys_rounds_added_are_not_left_out_in_silence(author):
    run_here(author.sweep(until={"within": "0.01%", "max_seeds": 3, "max_samples": 6}), "--name", "study")
    assert "--seeds 1,2,3 takes them in" in run_here(write(author.folder, {"ladder": "study"}))[0]


def test_a_grid_that_is_not_taken_over_is_warned_of(author):
    run_here(author.sweep(grid={"train.lr": [0.1, 0.01]}, seeds=[1], ladder={"R1": {}}), "--name", "study")
    assert "a study with 'grid:'" in ok("sweep", "plan", write(author.folder, {"ladder": "study"}))
    said = ok("sweep", "plan", write(author.folder, {"ladder": "study", "grid": {"train.lr": [0.1, 0.01]}}))
    assert "2 distinct run(s), 2 done" in said
    assert "taken over" not in said


def test_a_name_that_is_neither_a_study_nor_a_file_is_refused(author):
    assert "there is no sweep file" in refused("show", "~nobody-at-all/x.yaml")
    assert "mine.yaml:1: there is no sweep file 'study'" in refused("sweep", "plan", write(author.folder, MINE))

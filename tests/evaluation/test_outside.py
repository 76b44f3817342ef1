"""Another system's samples get the figures that the same texts would get as a variant's, and no finding."""

import gzip
import json
import math
import shutil
from collections import Counter
from itertools import pairwise

import pandas as pd
import pytest
from scipy import stats

from langdit.analysis import load
from langdit.api.study_lookup import open_sweeps
from langdit.api.summary import summarise
from langdit.config.corpus.chain import default_chain
from langdit.evaluation.texts import ScoreOptions, score_file
from langdit.report.figures import draw_figures
from langdit.sweep.planner import Overrides
from tests.packs.support import LADDER, contrasts, files_of, members, ok
from tests.support import ROOT, documents, listed_studies, run_here, shown, write_sweep
from tests.synthetic import table_of


@pytest.fixture
def sweep(tmp_path, scorer, workspace):
    def write(settings=None, **keys):
        return write_sweep(tmp_path, scorer, settings, **{"ladder": LADDER, "seeds": [1, 2]} | keys)

    return write


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def summary_of(reference, workspace):
    opened, ((_, plan),) = open_sweeps(str(workspace), [str(reference)], Overrides())
    return summarise(opened, plan)


def test_a_variants_own_samples_get_its_figures_under_every_metric(sweep, tmp_path, workspace):
    settings = {"eval.samples": 8, "eval.metrics": ["mmd", "distinct"], "eval.protocol": "mdlm"}
    plugins = [str(ROOT / "sweeps" / "examples" / "metric.py")]
    run_here(sweep(settings, plugins=plugins))
    tables = load(workspace)
    own = tables.samples.query("variant == 'R2' and seed == 2")
    write_lines(
        tmp_path / "theirs.jsonl", [{"text": row.text, "token_ids": row.token_ids.tolist()} for row in own.itertuples()]
    )
    before = summary_of(tmp_path / "tiny.yaml", workspace)

    path = sweep(settings, plugins=plugins, outside={"MDLM_$1": "theirs.jsonl"})
    assert "MDLM_$1 (outside) has not been scored" in shown(path)
    output, _ = run_here(path)
    assert "MDLM_$1 (outside)" in output
    assert len(listed_studies()) == 1
    summary = summary_of(path, workspace)
    (row,) = summary.findings.outside
    expected = tables.evaluations.query("variant == 'R2' and seed == 2").iloc[0]
    for name in ("gen_ppl", "gen_ppl_se", "gen_ppl_byte", "entropy", "repetition", "duplicates", "mmd", "distinct"):
        assert row.values[name] == pytest.approx(expected[name], rel=1e-5, abs=1e-7)
    assert (summary.sentences, summary.warnings) == (before.sentences, before.warnings)
    pd.testing.assert_frame_equal(summary.contrasts, before.contrasts)
    cells = next(each for each in table_of(summary, "quality").rows if "outside" in each["Variant"])
    assert cells["Sampling error"] == f"±{expected['gen_ppl_se']:.1%}"
    assert "Finding" not in cells
    figures = draw_figures(summary.findings)
    for name in ("frontier", "steps"):
        assert "MDLM_$1 (outside)" in [text.get_text() for text in figures[name][0].legends[0].texts]


@pytest.mark.parametrize("protocol", ["paper", "mdlm"])
def test_a_special_token_in_a_text_is_scored_as_the_protocol_says(sweep, tmp_path, workspace, scorer, protocol):
    texts = ["the union<|endoftext|>is strong", "<|endoftext|>our people"]
    write_lines(tmp_path / "theirs.jsonl", [{"text": text} for text in texts])
    run_here(sweep({"eval.protocol": protocol}, outside={"theirs": "theirs.jsonl"}, seeds=[1]), "--only", "R1")
    (row,) = summary_of(tmp_path / "tiny.yaml", workspace).findings.outside
    if protocol == "paper":
        write_lines(tmp_path / "read.jsonl", [{"text": text.replace("<|endoftext|>", "")} for text in texts])
    else:
        shutil.copy(tmp_path / "theirs.jsonl", tmp_path / "read.jsonl")
    expected = score_file(tmp_path / "read.jsonl", None, ScoreOptions(str(scorer), protocol), print)
    assert row.values["gen_ppl"] == pytest.approx(expected["gen_ppl"])
    assert row.lengths == (15, 11, 19)


def test_texts_that_the_scorer_cuts_to_our_length_are_still_said_to_be_longer(sweep, tmp_path, workspace):
    path = sweep({"data.length": 64}, seeds=[1], ladder={"R1": {}})
    run_here(path)
    write_lines(tmp_path / "theirs.jsonl", [{"text": text * 3} for text in load(workspace).samples["text"]])
    output, _ = run_here(sweep({"data.length": 64}, seeds=[1], ladder={"R1": {}}, outside={"theirs": "theirs.jsonl"}))
    assert "its length differs" in output


def test_texts_are_scored_as_score_does_and_say_how_they_differ_and_travel(sweep, tmp_path, workspace, scorer):
    texts = [text[:40] for text in documents(5)]
    with gzip.open(tmp_path / "theirs.jsonl.gz", "wt") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    run_here(sweep(outside={"theirs": "theirs.jsonl.gz"}), "--name", "study")
    alone = json.loads(
        ok("score", tmp_path / "theirs.jsonl.gz", "--scorer", scorer, "--json").partition("\n}")[0] + "}"
    )
    (tmp_path / "theirs.jsonl.gz").unlink()
    assert shown(tmp_path / "tiny.yaml") == shown("study")

    contrasts("study", tmp_path / "report")
    figures = pd.read_csv(tmp_path / "report" / "tables" / "outside.csv").set_index("metric")
    assert figures.loc["gen_ppl", ["value", "sampling_se"]].tolist() == pytest.approx(
        [alone["gen_ppl"], alone["gen_ppl_se"]]
    )
    in_bytes = [stats.entropy(list(Counter(text.encode()).values())) for text in texts]
    assert figures.loc["entropy", "value"] == pytest.approx(sum(in_bytes) / 5)
    length = sum(len(text.encode()) for text in texts) / 5
    said = f"its length differs: {length:.0f} tokens, against 8; its count differs: 5 samples, against 6"
    assert said in shown("study")
    assert said in (tmp_path / "report" / "report.html").read_text()

    for options in ([], ["--no-samples"]):
        ok("pack", "study", "--out", tmp_path / "p.zip", *options)
        assert shown(tmp_path / "p.zip") == shown("study")
        assert any(name.startswith("plugins/files/") for name in members(tmp_path / "p.zip")) == (not options)
    ok("unpack", tmp_path / "p.zip", "--workspace", tmp_path / "other")
    assert "Scoring" not in run_here("study", "--workspace", tmp_path / "other")[1]

    assert "Scoring the outside" in run_here("study", "--set", "eval.protocol=mdlm")[1]  # From the workspace's copy.
    ok("prune", "--yes")
    assert said in shown("study")
    for study in listed_studies():
        ok("rm", study["name"], "--yes")
    assert not files_of(workspace / "outside") | files_of(workspace / "plugins")


def test_an_edited_file_is_never_shown_with_its_old_figures(sweep, tmp_path, workspace):
    (tmp_path / "theirs.txt").write_text("the union is strong\nour people must act\n")
    path = sweep(outside={"theirs": "theirs.txt"}, seeds=[1])
    run_here(path, "--name", "study")
    old = summary_of("study", workspace).findings.outside
    (tmp_path / "theirs.txt").write_text("peace for our union\nthis congress\nand more\n")
    assert "has not been scored" in shown(path)
    assert "theirs.txt has changed" in run_here("study")[1]
    assert summary_of("study", workspace).findings.outside == old
    run_here(path)
    assert summary_of("study", workspace).findings.outside[0].samples == 3


def test_variants_under_two_scorers_get_a_row_each(sweep, tmp_path, workspace):
    (tmp_path / "theirs.txt").write_text("the union is strong\nour people must act\n")
    path = sweep(outside={"theirs": "theirs.txt"}, seeds=[1], ladder={"R1": {}, "R2": {"eval.protocol": "mdlm"}})
    run_here(path)
    rows = table_of(summary_of(path, workspace), "outside").rows
    assert [row["Variant"] for row in rows] == ["theirs (outside, as for R1)", "theirs (outside, as for R2)"]


def test_a_chain_scores_rows_of_any_lengths_and_refuses_other_words(sweep, tmp_path, workspace):
    chain = default_chain()
    rows = [[0, 1, 0, 2, 0, 1], [3, 0, 1], [5], [2, 0, 2, 2]]
    write_lines(tmp_path / "theirs.jsonl", [{"text": " ".join(chain.states[state] for state in row)} for row in rows])
    path = sweep({"data.source": "markov", "eval.scorer": "truth"}, outside={"theirs": "theirs.jsonl"}, seeds=[1])
    run_here(path, "--only", "R1")
    pairs = Counter(pair for row in rows for pair in pairwise(row))
    starts = Counter(before for before, _ in pairs.elements())
    total = pairs.total()
    (row,) = summary_of(path, workspace).findings.outside
    kl = sum(n * math.log(n / starts[i] / chain.transitions[i, j]) for (i, j), n in pairs.items()) / total
    assert row.values["transition_kl"] == pytest.approx(kl)
    assert math.log(row.values["gen_ppl"]) == pytest.approx(
        -sum(n * math.log(chain.transitions[pair]) for pair, n in pairs.items()) / total
    )
    write_lines(tmp_path / "theirs.jsonl", [{"text": "zebra crossing"}])
    assert "outside: theirs: 'zebra' is no state" in run_here(path, expect=2)[1]


@pytest.mark.parametrize(
    ("outside", "content", "message"),
    [
        ({"theirs": "missing.jsonl"}, "", "outside: cannot read"),
        ({"R2": "theirs.jsonl"}, '{"text": "a b"}', "'R2' is a variant"),
        ({"theirs": "theirs.jsonl"}, "", "the file is empty"),
        ({"theirs": "theirs.jsonl"}, '{"text": "a"}\n{"text": ', "theirs.jsonl:2"),
        ({"theirs": "theirs.jsonl"}, '{"prompt": "a", "output": "b"}', "Choose one with the name 'text'"),
        ({"theirs": None}, "", "outside.theirs: expected a name"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(sweep, tmp_path, workspace, outside, content, message):
    (tmp_path / "theirs.jsonl").write_text(content)
    assert message in " ".join(run_here(sweep(outside=outside), expect=2)[1].split())
    assert not workspace.exists()

"""Tables that could look right and be wrong."""

import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest

from langdit.analysis import ladder_table, load
from langdit.api.result import Result
from langdit.api.summary import summarise
from langdit.sweep.planner import Overrides, plan_sweeps
from langdit.version import __version__
from langdit.workspace.workspace import Workspace
from tests.support import ROOT, langdit_here, write_corpus
from tests.synthetic import noise, plant, run_of, table_of

LONGER = """
scale: smoke
seeds: [42, 43]
set: {eval.steps: [50%, 100%]}
ladder: {R1: {}}
variants: {longer: {from: R1, set: {train.steps: 200%}}}
"""


def planted(tmp_path, text, truth):
    (tmp_path / "sweep.yaml").write_text(text)
    return plant(tmp_path / "runs", tmp_path / "sweep.yaml", truth)


def a_modest_r4(run, seed, *_):
    return 3 - 0.01 * run.rung - 0.02 * (run.rung > 3) + noise(run.variant, seed, scale=0.012)


def shown_only(workspace, only, **options):
    return summarise(workspace, *plan_sweeps(["ladder"], Overrides(scale="smoke", only=only, **options)))


@pytest.mark.parametrize("interval", ["pooled", "paired"])
def test_only_changes_no_finding(interval, tmp_path):
    settings = {"assignments": [f"report.interval={interval}"]}
    workspace, plan = plant(tmp_path / "all", "ladder", a_modest_r4, scale="smoke", **settings)
    whole = summarise(workspace, plan)
    part = shown_only(workspace, "R3,R4", **settings)
    expected = whole.contrasts.query("variant == 'R4'").reset_index(drop=True)
    pd.testing.assert_frame_equal(part.contrasts, expected)
    assert table_of(part, "table4").rows[1] == table_of(whole, "table4").rows[3]
    alone = summarise(*plant(tmp_path / "two", "ladder", a_modest_r4, scale="smoke", only="R3,R4", **settings))
    assert alone.contrasts["p_holm"][0] < part.contrasts["p_holm"][0]


def test_total_says_what_it_is_against(tmp_path):
    workspace, plan = plant(tmp_path / "all", "ladder", a_modest_r4, scale="smoke")
    whole = table_of(summarise(workspace, plan), "table4")
    part = table_of(shown_only(workspace, "R3,R7"), "table4")
    assert [row["Total"] for row in part.rows] == [whole.rows[2]["Total"], whole.rows[6]["Total"]]
    assert part.notes[0].startswith("Total is against R1.")
    alone = table_of(summarise(*plant(tmp_path / "two", "ladder", a_modest_r4, scale="smoke", only="R3,R7")), "table4")
    assert alone.notes[0].startswith("Total is against R3.")


def test_picked_seeds_and_a_part_of_an_export_get_a_warning(tmp_path, workspace):
    opened, _ = plant(workspace, "ladder", a_modest_r4, scale="smoke")
    assert not any("leaves out" in each for each in shown_only(opened, "R3,R4").warnings)
    (picked,) = plan_sweeps(["ladder"], Overrides(scale="smoke", seeds="42,43"))
    warning = summarise(opened, replace(picked, seeds_left_out=(44,))).warnings[-1]
    assert "leaves out results of the same sweep at seed 44" in warning
    assert "--seeds 42,43,44" in warning
    assert langdit_here("export", "ladder", "--scale", "smoke", "--only", "R1,R2", "--out", tmp_path / "out")[0] == 0
    with pytest.warns(UserWarning, match="2 of the ladder's 7 rungs"):
        ladder_table(load(tmp_path / "out"))


def better_only_at_its_end(run, seed, step, _):
    return 3 + {("longer", 40): 0.046, ("longer", 80): -0.082}.get((run.variant, step), 0) + seed / 100


@pytest.mark.parametrize(
    ("step", "expected", "warned"),
    [
        (None, [("40 of 80 vs 40", "+4.7%"), ("80 vs 40", "-7.9%")], "longer has not finished"),
        (80, [("80 vs 40", "-7.9%")], None),
        (20, [("40 of 80 vs 40", "+4.7%"), ("80 vs 40", "-7.9%")], "Step 20 cannot be read for longer vs R1"),
    ],
)
def test_a_longer_variant_shows_its_step_and_its_end(step, expected, warned, tmp_path):
    summary = summarise(*planted(tmp_path, LONGER, better_only_at_its_end), step)
    assert [(row["Step"], row["GenPPL/byte"][:5]) for row in summary.overview.rows] == expected
    assert all(f"step {text})" in finding for (text, _), finding in zip(expected, summary.sentences, strict=True))
    if warned:
        assert summary.warnings[0].count(warned) == 1
    else:
        assert summary.warnings == []
    assert "80" in [row["Step"] for row in table_of(summary, "quality").rows if row["Variant"] == "longer"]


def test_a_longer_rung_shows_its_step_and_its_end(tmp_path):
    text = LONGER.partition("ladder")[0] + "ladder: {R1: {}, longer: {train.steps: 200%}}"
    workspace, plan = planted(tmp_path, text, better_only_at_its_end)
    with pytest.warns(UserWarning, match="longer has not finished"):
        from_frames = ladder_table(load(workspace.location))
    for table in (table_of(summarise(workspace, plan), "table4"), from_frames):
        assert [row["Step"] for row in table.rows] == ["40", "40 of 80 vs 40"]
        assert any("steps 80 and 40): -7.9%" in note for note in table.notes)


def test_best_values_of_different_lengths_are_read_where_they_were_chosen(tmp_path):
    def truth(run, seed, step, _):
        return {"y": 3 - step / 400, "nelbo": 100 + step * (1 if run.base_variant == "A" else -1)}

    text = LONGER.partition("ladder")[0] + "ladder: {A: {}, B: {model.norm: rms}}\ngrid: {train.steps: [40, 80]}"
    (row,) = table_of(summarise(*planted(tmp_path, text, truth)), "tuned").rows
    assert row["Step"] == "80 vs 40"
    assert row["GenPPL/byte"].startswith("-9.5%")


def test_the_best_tokenizer_goes_by_the_byte(tmp_path, scorer):
    def truth(run, *_):
        in_bytes = run.settings["data.tokenizer"] == "bytes"
        return {"y": 3, "nelbo": 3 if in_bytes else 6, "nelbo_byte": 3 if in_bytes else 2}

    text = f"scale: smoke\nladder: {{R1: {{}}}}\ngrid: {{data.tokenizer: [bytes, {scorer}]}}"
    summary = summarise(*planted(tmp_path, text, truth))
    (row,) = table_of(summary, "best").rows
    assert row["Best value"] == f"tokenizer={scorer}"
    assert row["NELBO/byte"] == "2.000"
    assert "NELBO cannot be compared between rows where the tokenizers differ" in table_of(summary, "quality").notes[-1]


def test_a_tighter_bound_does_not_make_a_formulation_the_best(tmp_path):
    def truth(run, *_):
        is_loose, is_fast = run.settings["formulation.name"] == "flm", run.settings["train.lr"] == 0.01
        return {"y": 3, "nelbo": 3 + 4 * is_loose + (0.1 if is_loose == is_fast else 0)}

    text = "scale: smoke\nladder: {R1: {}, R2: {model.norm: rms}}\ngrid:\n  formulation.name: [langflow, flm]\n"
    assert summarise(*planted(tmp_path, text, truth)).findings.grid_choices == []

    summary = summarise(*planted(tmp_path, text + "  train.lr: [0.001, 0.01]", truth))
    best = [row["Best value"] for row in table_of(summary, "best").rows]
    assert best == ["name=langflow,lr=0.01", "name=flm,lr=0.001"] * 2
    assert len(table_of(summary, "tuned").rows) == 2


def test_likelihoods_of_different_texts_are_neither_contrasted_nor_ranked(tmp_path):
    write_corpus(tmp_path / "other.txt")
    start = "scale: smoke\nset: {report.metric: nelbo}\nladder: {R1: {}}\n"
    control = start + "variants: {other: {from: R1, set: {data.source: other.txt}}}"
    summary = summarise(*planted(tmp_path, control, lambda *_: 3))
    assert "nelbo" not in set(summary.contrasts["metric"])
    assert summary.overview.rows[0]["Finding"] == "the held-out rows differ"
    summary = summarise(*planted(tmp_path, start + "grid: {data.source: [sotu, other.txt]}", lambda *_: 3))
    assert table_of(summary, "best").rows == [{"Variant": "R1", "Best value": "none: the held-out rows differ"}]


def test_one_run_evaluated_twice_has_no_best(tmp_path):
    start = "scale: smoke\nladder: {A: {}}\n"
    summary = summarise(*planted(tmp_path, start + "grid: {eval.nfe: [4, 8]}", lambda *_: 3))
    assert "best" not in [table.name for table in summary.tables]
    text = start + "grid: {eval.nfe: [4, 8], train.lr: [0.1, 0.2]}"
    summary = summarise(*planted(tmp_path, text, lambda run, *_: {"y": 3, "nelbo": 1 - run.settings["train.lr"]}))
    assert [row["Best value"] for row in table_of(summary, "best").rows] == ["nfe=4,lr=0.2", "nfe=8,lr=0.2"]


@pytest.mark.parametrize(
    ("grid", "key"),
    [
        ("{resources.micro_batch: [8, 32]}", "resources.micro_batch"),
        ("{train.lr: [0.1, 0.2], report.step: [500, 1000]}", "report.step"),
        ("{shortcut.value: [0.5, 1]}", "shortcut.value"),
    ],
)
def test_a_grid_that_would_show_one_run_twice_is_refused(grid, key, tmp_path, workspace):
    (tmp_path / "sweep.yaml").write_text(f"ladder: ladder\ngrid: {grid}")
    code, _, errors = langdit_here("sweep", "run", tmp_path / "sweep.yaml")
    assert code == 2
    assert f"sweep.yaml:2: grid: {key} changes no run" in errors
    assert not workspace.exists()


@pytest.fixture
def troubled(workspace):
    """R3 diverged at seed 43, the scorer's files changed before R5, and an earlier release made it all."""

    def truth(run, seed, *_):
        if (run.variant, seed) != ("R3", 43):
            return {"y": a_modest_r4(run, seed), "scorer_revision": str(run.rung > 4), "code_version": "0.0.9"}

    opened, plan = plant(workspace, "ladder", truth, scale="smoke")
    opened.find_run(run_of(plan, "R3", 43)).update_state(diverged_at=1)
    return summarise(opened, plan)


def test_seeds_are_those_of_the_contrast_beside_them(troubled):
    rows = table_of(troubled, "table4").rows
    assert [row["Seeds"] for row in rows] == ["3", "3", "2 of 3", "2 of 3", "3", "3", "3"]
    assert rows[3]["GenPPL/byte"].endswith("(3 seeds)")
    assert rows[3]["Total"].endswith("(3 seeds)")
    assert [row["Seeds"] for row in troubled.overview.rows[2:5]] == ["2 of 3", "2 of 3", "3"]


def test_every_output_carries_the_warnings(troubled, workspace, tmp_path):
    causes = ["R3 seed 43 diverged", "files differ between evaluations", "made by langdit 0.0.9"]
    with pytest.warns(UserWarning) as raised:
        table = ladder_table(load(workspace))
    assert [str(each.message) for each in raised] == table.to_frame().attrs["warnings"] == troubled.warnings
    script = [sys.executable, ROOT / "analysis" / "table4.py", workspace, "--latex"]
    printed = subprocess.run(script, capture_output=True, text=True, check=True)
    errors = langdit_here("report", "ladder", "--scale", "smoke", "--only", "R1,R2", "--out", tmp_path / "out")[2]
    terminal = langdit_here("show", "ladder", "--scale", "smoke")[1]
    notebook = repr(Result(Workspace(workspace), "study", [troubled], []))
    files = ["report.html", "tables.md", "tables.tex", "tables/ladder-table4.md", "tables/ladder-compact.tex"]
    written = [(tmp_path / "out" / name).read_text() for name in files]
    for text in (table.to_markdown(), printed.stdout, printed.stderr, errors, terminal, notebook, *written):
        for cause in causes:
            assert cause in text
    typeset = [line for line in written[-1].splitlines() if not line.startswith("%")]
    assert "R3 seed 43 diverged" in "".join(typeset)


@pytest.mark.parametrize(
    ("of_evaluations", "of_runs", "named"),
    [(__version__, __version__, None), ("0.0.9", "0.0.9", "0.0.9"), (__version__, "0.0.9", f"0.0.9 and {__version__}")],
)
def test_results_from_another_version_say_so(of_evaluations, of_runs, named, tmp_path):
    workspace, plan = planted(
        tmp_path, "scale: smoke\nladder: {R1: {}}", lambda *_: {"y": 3, "code_version": of_evaluations}
    )
    attempt = {"trains": True, "time": 0, "code_version": of_runs, "code_digest": "a", "code_revision": ""}
    workspace.find_run(plan.runs[0]).update_state(attempts=[attempt])
    note = f"These results were made by langdit {named}, and are read by langdit {__version__}."
    assert summarise(workspace, plan).warnings == ([note] if named else [])

"""Findings come first, and fit where they are shown."""

import re
import shutil
import subprocess

import pytest

from langdit.api.summary import summarise
from langdit.report.terminal import print_summary
from langdit.report.writer import write_report
from tests.synthetic import noise, plant

LONG_NAMES = """
ladder: ladder
scale: smoke
labels: {R1: "A <b>plain</b> 100% baseline", R7: All_six}
variants:
  a-very-long-name-for-a-variant-that-trains-longer: {from: R1, set: {train.steps: 200%}, versus: [R7]}
  wwwwwwwwwwwwwwwwwwwwwwwwwwwwwwwwwwwwwwwwwwwwwwwwww: {from: R1, set: {model.depth: 3}}
set: {eval.steps: [50%, 100%]}
"""


def truth(run, seed, step, _):
    return 3 - 0.4 * (run.settings["model.norm"] == "rms") + noise(run.variant, seed, step, scale=0.02)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long-names")
    (folder / "sweep.yaml").write_text(LONG_NAMES)
    return plant(folder / "runs", folder / "sweep.yaml", truth)


@pytest.fixture(scope="module")
def long_names(planted):
    return summarise(*planted)


@pytest.fixture(scope="module")
def report(planted, long_names, tmp_path_factory):
    workspace, _ = planted
    return write_report(workspace, [long_names], tmp_path_factory.mktemp("report")).parent


def test_the_sentences_say_what_the_contrasts_do(tmp_path):
    def one_gain(run, seed, *_):
        spread = 0.1 * (seed - 43) * (run.rung == 7)
        return 3 - 0.4 * (run.rung > 1) + spread + noise(run.variant, seed, scale=0.0005)

    summary = summarise(*plant(tmp_path, "ladder", one_gain, scale="smoke", assignments=["report.interval=paired"]))
    total, resolved, negligible, still_open, unusual = summary.sentences
    assert unusual.startswith("The unusual runs R7 seed 42 (")
    assert total.startswith("R7 against R1: GenPPL/byte is 33.0% lower")
    assert resolved.startswith("R2 against R1 (model.norm: rms): GenPPL/byte is 33.0% lower")
    assert negligible.startswith("4 of the 6 rungs are negligible, within ±2%: R3 against R2, ")
    assert re.search(r"is open: .* could be from -2\d\.\d% to \+2\d\.\d%. More seeds would narrow it", still_open)


@pytest.mark.parametrize("columns", [None, "80"])
def test_the_terminal_leads_with_findings_and_its_main_table_fits(columns, long_names, capsys, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    if columns:
        monkeypatch.setenv("COLUMNS", columns)
    print_summary(long_names)
    output = capsys.readouterr().out
    main = output[output.index("Differences in") : output.index("Brackets are")].splitlines()
    assert output.splitlines()[1].startswith("- ")
    assert output.index("| no difference") < output.index("Differences in")
    assert max(map(len, output.splitlines() if columns else main)) <= 80
    for row in long_names.overview.rows:
        assert any(row["GenPPL/byte"] in line and row["Finding"] in line for line in main)


def test_labels_name_variants_in_tables_and_figures_but_not_in_data(long_names, report):
    page = (report / "report.html").read_text()
    assert page.index("<li>") < page.index("<img") < page.index("<table")
    assert "<td>R1</td>" not in page
    assert "<td>A &lt;b&gt;plain&lt;/b&gt; 100% baseline</td>" in page
    assert set(long_names.contrasts["baseline"]) == {"R1", "R7"}


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_the_compact_table_fits_one_column(report, tmp_path):
    shutil.copytree(report, tmp_path, dirs_exist_ok=True)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs}\setlength{\textwidth}{6.5in}"
        r"\begin{document}\input{tables/sweep-compact.tex}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"], cwd=tmp_path, check=True)
    assert "Overfull" not in (tmp_path / "paper.log").read_text()
    for name in ("paper.pdf", "figures/sweep-steps.pdf"):
        text = subprocess.run(["pdftotext", tmp_path / name, "-"], capture_output=True, text=True, check=True).stdout
        assert "<b>plain</b>" in text

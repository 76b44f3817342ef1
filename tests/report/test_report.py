"""The files of a report."""

import csv
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import yaml
from markdown_it import MarkdownIt

from tests.support import ROOT, langdit_here, run_here, write_sweep
from tests.synthetic import plant

NAMES = ["=cmd|x", "<script>alert(1)</script>", "_50%_$a^$ & {b} #~\\", "[red]*é和*[x](y)--"]
SAMPLE = "<script>x</script> | $5_%\n\x1b[2J"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.texts = []
        self.sources = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A half-finished sweep with every kind of table and figure, and names that would be markup."""
    folder = tmp_path_factory.mktemp("awkward")
    changes = [{}, {"model.norm": "rms"}, {"model.depth": 3}, {"model.qk_norm": True}]
    sweep = {
        "name": "=a_$b",
        "description": NAMES[1],
        "ladder": dict(zip(NAMES, changes, strict=True)),
        "seeds": [1, 2],
    }
    sweep |= {
        "removal": [NAMES[1]],
        "crossing": {"_$x": [NAMES[1]], "$y^": [NAMES[2]]},
        "set": {"eval.temperature": [1, 0.8]},
    }
    (folder / "sweep.yaml").write_text(yaml.safe_dump(sweep, sort_keys=False))

    def truth(run, seed, step, evaluation):
        return None if (run.rung, seed) == (2, 2) else 3 + int(run.run_id[:2], 16) / 999 - step / 1e4

    plant(folder / "runs", folder / "sweep.yaml", truth, SAMPLE)
    code, _, errors = langdit_here(
        "report", folder / "sweep.yaml", "--workspace", folder / "runs", "--out", folder / "report"
    )
    assert code == 0, errors
    return folder / "report"


def test_names_and_samples_stay_text_in_html_and_markdown(awkward):
    html = Page((awkward / "report.html").read_text())
    markdown = Page(MarkdownIt().enable("table").render((awkward / "tables.md").read_text()))
    for page in (html, markdown):
        assert {*NAMES, "<script>x</script> | $5_%\\n\\x1b[2J"} <= set(page.texts)
        assert not page.tags & {"script", "a", "em"}
    assert len(html.sources) == 7
    assert all(source.startswith("data:image/png") for source in html.sources)


def test_csv_starts_no_formula_and_keeps_numbers(awkward):
    with (awkward / "contrasts.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert ",".join(rows[0]).startswith(
        "sweep,family,variant,baseline,metric,step,baseline_step,nfe,temperature,protocol,scorer,n,estimate,ci_low,ci_high,p,p_holm"
    )
    assert rows[0]["sweep"] == "'=a_$b"
    assert rows[0]["variant"] == NAMES[1]
    assert rows[0]["baseline"] == "'=cmd|x"
    assert min(float(row["estimate"]) for row in rows) < 0


def pdf_text(path):
    return subprocess.run(["pdftotext", path, "-"], capture_output=True, text=True, check=True).stdout


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_latex_compiles_and_figures_show_names_as_typed(awkward):
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "tables.tex"], cwd=awkward, check=True)
    assert NAMES[1] in pdf_text(awkward / "tables.pdf")
    figures = sorted(awkward.glob("figures/*.pdf"))
    assert len(figures) == 7
    assert sorted(awkward.glob("figures/*.png")) == [path.with_suffix(".png") for path in figures]
    assert NAMES[2] in pdf_text(next(path for path in figures if path.stem.endswith("steps")))


def test_names_stay_text_in_the_terminal(awkward):
    for command in ("plan", "status"):
        folder = awkward.parent
        _, output, _ = langdit_here("sweep", command, folder / "sweep.yaml", "--workspace", folder / "runs")
        assert all(name in output for name in NAMES)


def test_a_report_of_nothing_is_an_error_and_leaves_the_last_one(tmp_path, workspace):
    plant(workspace, "ladder", lambda *_: 3, scale="smoke", only="R1,R2")
    assert langdit_here("report", "ladder", "--scale", "smoke", "--out", tmp_path / "out")[0] == 0
    page = (tmp_path / "out" / "report.html").read_bytes()
    plant(workspace, "plaid", lambda *_: None, scale="smoke")
    plant(workspace, "extended", lambda *_: None, scale="smoke")
    code, _, errors = langdit_here("report", "plaid", "extended", "--scale", "smoke", "--out", tmp_path / "out")
    assert code == 2
    assert re.search(r"nothing of plaid-\w+ or extended-\w+ has been evaluated", errors)
    assert (tmp_path / "out" / "report.html").read_bytes() == page


def test_a_report_names_an_empty_sweep_and_clears_only_its_own_old_files(tmp_path, workspace):
    plant(workspace, "ladder", lambda *_: 3, scale="smoke", only="R1,R2")
    options = ("--scale", "smoke", "--out", tmp_path / "out")
    assert langdit_here("report", "ladder", *options)[0] == 0
    (tmp_path / "out" / "figures" / "mine.png").touch()
    plant(workspace, "plaid", lambda *_: 3, scale="smoke", only="P1,P2")
    plant(workspace, "extended", lambda *_: None, scale="smoke")
    code, _, errors = langdit_here("report", "plaid", "extended", *options)
    assert code == 0
    assert "Nothing has been evaluated" in errors
    left = [path.name for path in (tmp_path / "out").glob("*/*")]
    assert {name for name in left if not name.startswith(("plaid", "extended"))} == {"mine.png", "seeds.csv"}
    assert "ladder" not in (tmp_path / "out" / "tables" / "seeds.csv").read_text()


def test_table_3_gives_steps_plan_and_calls(tmp_path, scorer, workspace):
    child = {
        "from": "base",
        "set": {"train.continue_from": {"variant": "base", "step": 4}, "train.stop_at": 8, "eval.steps": 8},
    }
    variants = {"base": {"set": {"train.stop_at": 4, "eval.steps": 4}}, "longer": child}
    output, _ = run_here(
        write_sweep(tmp_path, scorer, {"formulation.name": "plaid", "eval.nfe": [2, 128]}, ladder={}, variants=variants)
    )
    rows = [line.split()[:8] for line in output.partition("Extended runs")[2].splitlines() if line.startswith("longer")]
    assert rows[:2] == [
        ["longer", "base", "at", "4", "8", "12", nfe, calls] for nfe, calls in (("2", "3"), ("128", "129"))
    ]
    assert "no common step" in output


@pytest.mark.slow
def test_the_script_runs_over_an_export(tmp_path, workspace):
    plant(workspace, "ladder", lambda run, seed, *_: 3 - 0.1 * run.rung * (1 + seed % 2 / 100), scale="smoke")
    assert langdit_here("export", "ladder", "--scale", "smoke", "--out", tmp_path / "export")[0] == 0
    script = subprocess.run(
        [sys.executable, ROOT / "analysis" / "table4.py", tmp_path / "export"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert langdit_here("report", "ladder", "--scale", "smoke")[0] == 0
    (table,) = workspace.glob("reports/*/tables/ladder-table4.md")
    assert script.stdout.strip() == table.read_text().strip()

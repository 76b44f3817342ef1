"""Follows the manual and the notebook as they are written, at a tiny scale where they train."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import langdit
from tests.support import FIXTURES, ROOT, langdit_here, run_here, write_sweep

needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")


def save_files_of(page, folder):
    """Writes each file that the page asks its reader to save."""
    for name, text in re.findall(r"Save this as\s`([\w.]+)`.*?```\w+\n(.*?)```", page, re.DOTALL):
        (folder / name).write_text(text)


@pytest.mark.parametrize("guide", ["write-a-sweep.md", "run-on-a-cluster.md"])
def test_a_guide_shows_the_plan_that_its_command_prints(guide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "guides" / guide).read_text(encoding="utf-8")
    save_files_of(page, tmp_path)
    command, shown = re.search(r"```console\n\$ langdit (.*?)\n(.*?)```", page, re.DOTALL).groups()

    code, output, errors = langdit_here(*shlex.split(command))

    assert code == 0, errors
    for line in shown.splitlines():
        if line != "…":
            assert " ".join(line.split()) in " ".join(output.split())


@needs_latex
@pytest.mark.slow
def test_the_tutorial_ends_in_a_table_in_a_paper(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mini.yaml").write_text("base: markov\ntrain.steps: 12\neval: {steps: 100%, nfe: 2, nelbo_rows: 64}\n")
    (tmp_path / "brief.yaml").write_text("base: mini.yaml\ntrain.steps: 4\n")
    page = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    smaller = {
        "scale: markov": "scale: mini.yaml",
        "--scale smoke": "--scale brief.yaml",
        "--within 5%": "--within 50%",
    }
    for written, instead in smaller.items():
        page = page.replace(written, instead)
    save_files_of(page, tmp_path)
    output_of = {}
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        words = shlex.split(line, comments=True)
        if words[:3] == ["langdit", "sweep", "run"]:
            output, _ = run_here(*words[3:])
        elif words[0] == "langdit":
            code, output, errors = langdit_here(*words[1:])
            assert code == 0, errors
        else:
            output = subprocess.run(words, capture_output=True, text=True, check=True).stdout
        output_of[shlex.join(words)] = output

    assert re.findall(r"^(\S+): (\d+) of 9 runs", output_of["langdit list"], re.MULTILINE) == [("relu", "9")]
    assert "Squared ReLU vs GELU" in output_of["langdit show relu"]
    runs = langdit.analysis.load("runs", "relu").runs
    assert runs["variant"].nunique() == 3
    assert runs["parameters"].nunique() == 1
    assert set(langdit.analysis.load_probes("runs", "relu")["probe"]) == {"loss_by_noise", "attention"}
    assert "Overfull" not in output_of["pdflatex -interaction=nonstopmode paper.tex"]
    paper = subprocess.run(["pdftotext", "-raw", "paper.pdf", "-"], capture_output=True, text=True, check=True)
    assert re.search(r"Squared ReLU vs GELU 3 \S?\d\.\d{3} \[", " ".join(paper.stdout.split()))


@pytest.mark.slow
def test_the_notebook_runs_its_study_and_reads_an_export(tmp_path, scorer, workspace):
    notebook = nbformat.read(ROOT / "analysis" / "explore.ipynb", 4)
    (parameters,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    scale = write_sweep(tmp_path, scorer).with_name("mini.yaml")
    parameters.source = f"scale, workspace = {str(scale)!r}, {str(workspace)!r}"

    def shown(**variables):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        NotebookClient(notebook, timeout=600).execute(env=os.environ | variables | {"PATH": path})
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        assert any("image/png" in output.get("data", ()) for output in outputs)
        texts = []
        for output in outputs:
            texts.append(output.get("text", ""))
            texts.extend(output.get("data", {}).values())
        return "".join(map(str, texts))

    first = shown()
    assert "9 run(s) to do" in first
    assert "<td>constant vs R6</td>" in first
    assert "R7 against R6: " in first
    study = re.search(r"langdit report (\S+)", first)[1]
    assert "constant vs R7" in langdit_here("show", study)[1]
    assert "R2 against R1: " in shown(LANGDIT_EXPORT=str(FIXTURES / "format-1" / "export"))

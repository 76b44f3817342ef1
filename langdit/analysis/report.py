"""Writes a report: one self-contained page, tables as Markdown and LaTeX, figures, and the contrasts as CSV."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

import langdit
from langdit.analysis import appendix
from langdit.analysis.figures import STYLE, pictures
from langdit.analysis.samples import samples_table
from langdit.analysis.summary import Summary
from langdit.analysis.table import Table, csv_text, latex_text, markdown_text
from langdit.workspace.store import DamagedFileError, LocalStore
from langdit.workspace.workspace import Workspace, slug

_WRITTEN = ".written.json"
_LATEX_PREAMBLE = r"""\documentclass{article}
\usepackage[landscape,margin=15mm]{geometry}
\usepackage{booktabs,graphicx}
\setlength{\parindent}{0pt}
\newsavebox{\tablebox}
% Shrinks a table that is wider than the page.
\newcommand{\fitted}[1]{\sbox{\tablebox}{#1}%
  \ifdim\wd\tablebox>\linewidth\resizebox{\linewidth}{!}{\usebox{\tablebox}}\else\usebox{\tablebox}\fi\par\medskip}
\begin{document}
"""
_LATEX_ROWS_A_PAGE = 30


def _latex_pages(table: Table) -> Iterator[str]:
    """A tabular cannot break across pages, so a long one is cut."""
    for start in range(0, len(table.rows), _LATEX_ROWS_A_PAGE):
        part = Table(table.name, table.title, table.rows[start : start + _LATEX_ROWS_A_PAGE])
        yield f"\\fitted{{{part.latex_tabular()}}}\n"


class _Writer:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.files: dict[str, bytes] = {}
        self.sections: list[dict[str, Any]] = []
        self.markdown: list[str] = []
        self.latex: list[str] = [_LATEX_PREAMBLE]

    def _samples(self, run_id: str, step: int, evaluation_id: str) -> list[dict[str, Any]]:
        folder = self._workspace.find_run(run_id)
        return folder.samples((step, evaluation_id)) if folder else []

    def _stem(self, folder: str, *names: str) -> str:
        """Names that differ only in their signs have the same slug, so a number keeps them apart."""
        stem = base = f"{folder}/{'-'.join(map(slug, names))}"
        for number in range(2, len(self.files) + 3):
            if not any(name.rpartition(".")[0] == stem for name in self.files):
                break
            stem = f"{base}-{number}"
        return stem

    def _add_table(self, sweep: str, table: Table) -> None:
        stem = self._stem("tables", sweep, table.name)
        self.files |= {f"{stem}.md": table.to_markdown().encode(), f"{stem}.tex": table.latex_tabular().encode()}
        self.markdown.append(table.to_markdown())
        self.latex += [f"\\subsection*{{{latex_text(table.title)}}}\n", *_latex_pages(table)]
        self.latex += [f"{{\\footnotesize {latex_text(note)}\\par}}\n" for note in table.notes]

    def _figures(self, summary: Summary) -> list[dict[str, str]]:
        figures = []
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            for picture in pictures(summary.study, summary.contrasts):
                stem = self._stem("figures", summary.sweep.name, picture.name)
                for kind in ("png", "pdf"):
                    content = io.BytesIO()
                    picture.figure.savefig(content, format=kind, dpi=130)
                    self.files[f"{stem}.{kind}"] = content.getvalue()
                figures.append(
                    {"caption": picture.caption, "png": base64.b64encode(self.files[f"{stem}.png"]).decode()}
                )
        return figures

    def add(self, summary: Summary) -> None:
        sweep, study = summary.sweep, summary.study
        heading, remarks = (
            f"{sweep.name}, at {sweep.scale} scale",
            [sweep.description, summary.scale_note, *summary.warnings],
        )
        self.markdown += [f"## {markdown_text(heading)}\n", *(f"{markdown_text(text)}\n" for text in remarks if text)]
        self.latex += [
            f"\\section*{{{latex_text(heading)}}}\n",
            *(f"{latex_text(text)}\\par\n" for text in remarks if text),
        ]
        candidates = (
            samples_table(study, self._samples),
            appendix.matrix_table(study),
            appendix.cost_table(study),
            appendix.provenance_table(study),
        )
        background = [table for table in candidates if table.rows]
        for table in (*summary.tables, *background):
            self._add_table(sweep.name, table)
        done = int((study.runs["status"] == "done").sum())
        self.sections.append(
            {
                "heading": heading,
                "summary": summary,
                "done": done,
                "figures": self._figures(summary),
                "background": background,
            }
        )


def write_report(workspace: Workspace, summaries: Sequence[Summary], folder: Path) -> Path:
    """Gives the page's path."""
    writer, store = _Writer(workspace), LocalStore(folder)
    for summary in summaries:
        writer.add(summary)
    environment = Environment(loader=PackageLoader("langdit.analysis", "."), autoescape=True, undefined=StrictUndefined)
    page = environment.get_template("report.html.jinja").render(sections=writer.sections, version=langdit.__version__)
    contrasts = [summary.contrasts for summary in summaries if len(summary.contrasts)] or [summaries[0].contrasts]
    files = writer.files | {
        "contrasts.csv": csv_text(pd.concat(contrasts)).encode(),
        "tables.md": "\n".join(writer.markdown).encode(),
        "tables.tex": "".join([*writer.latex, "\\end{document}\n"]).encode(),
        "report.html": page.encode(),
    }
    # A table that an earlier report left here would pass for a current one. Nothing else in the folder is touched.
    with suppress(DamagedFileError):
        earlier = set((store.find_json(_WRITTEN) or {"files": []})["files"]) - files.keys()
        for name in earlier.intersection(
            f"{kind}/{name}" for kind in ("tables", "figures") for name in store.children(kind)
        ):
            store.delete(name)
    for name, content in files.items():
        store.write(name, content)
    store.write_json(_WRITTEN, {"files": list(files)})
    return folder / "report.html"

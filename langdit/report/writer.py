"""Writes a report: one self-contained page, tables as Markdown and LaTeX, figures, and the contrasts as CSV."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from langdit.api.summary import Summary
from langdit.report import appendix
from langdit.report.compact import compact_latex
from langdit.report.figures import pictures
from langdit.report.figures.canvas import STYLE
from langdit.report.samples import samples_table
from langdit.report.table import Table, csv_text, latex_text, markdown_text
from langdit.version import __version__
from langdit.workspace.stores.base import LocalStore
from langdit.workspace.stores.documents import DamagedFileError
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
_LEADING_FIGURES = {"findings": 220, "sizes": 130}
"""Those that come before the tables, with their dots an inch."""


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

    def _losses(self, summary: Summary) -> "dict[str, pd.Series[float]]":
        folders = {run.run_id: self._workspace.find_run(run) for run in summary.sweep.runs}
        return {
            run_id: pd.Series({row["step"]: row["values"]["train/loss"] for row in folder.journal.read()}, dtype=float)
            for run_id, folder in folders.items()
            if folder
        }

    def _stem(self, folder: str, *names: str) -> str:
        """Names that differ only in their signs have the same slug, so a number keeps them apart."""
        stem = base = f"{folder}/{'-'.join(map(slug, names))}"
        for number in range(2, len(self.files) + 3):
            if not any(name.rpartition(".")[0] == stem for name in self.files):
                break
            stem = f"{base}-{number}"
        return stem

    def _add_table(self, summary: Summary, table: Table) -> None:
        stem, alone = self._stem("tables", summary.sweep.name, table.name), replace(table, warnings=summary.warnings)
        self.files |= {f"{stem}.md": alone.to_markdown().encode(), f"{stem}.tex": alone.latex_tabular().encode()}
        self.markdown.append(table.to_markdown())
        self.latex += [f"\\subsection*{{{latex_text(table.title)}}}\n", *_latex_pages(table)]
        self.latex += [f"{{\\footnotesize {latex_text(note)}\\par}}\n" for note in table.notes]

    def _figures(self, summary: Summary) -> list[dict[str, Any]]:
        figures = []
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            for picture in pictures(summary, self._losses(summary)):
                stem = self._stem("figures", summary.sweep.name, picture.name)
                for kind in ("png", "pdf"):
                    content = io.BytesIO()
                    picture.figure.savefig(content, format=kind, dpi=_LEADING_FIGURES.get(picture.name, 130))
                    self.files[f"{stem}.{kind}"] = content.getvalue()
                png, leads = base64.b64encode(self.files[f"{stem}.png"]).decode(), picture.name in _LEADING_FIGURES
                figures.append({"name": picture.name, "caption": picture.caption, "png": png, "leads": leads})
        return figures

    def add(self, summary: Summary) -> None:
        sweep, study = summary.sweep, summary.study
        heading = f"{sweep.name}, at {sweep.scale} scale"
        warned = (f"Warning: {warning}" for warning in summary.warnings)
        remarks = list(filter(None, [sweep.description, *summary.findings, *warned, summary.scale_note]))
        self.markdown += [f"## {markdown_text(heading)}\n", *(f"{markdown_text(text)}\n" for text in remarks)]
        self.latex += [f"\\section*{{{latex_text(heading)}}}\n", *(f"{latex_text(text)}\\par\n" for text in remarks)]
        makers = (samples_table, appendix.matrix_table, appendix.cost_table, appendix.provenance_table)
        background = [table for make in makers if (table := make(study)).rows]
        results = [table for table in (summary.overview, *summary.tables) if table.rows]
        for table in (*results, *background):
            self._add_table(summary, table)
        if any(each.row for each in summary.headlines):
            compact = compact_latex(study, summary.headlines, summary.warnings)
            self.files[f"{self._stem('tables', sweep.name, 'compact')}.tex"] = compact.encode()
        self.sections.append(
            {
                "heading": heading,
                "summary": summary,
                "done": int((study.runs["status"] == "done").sum()),
                "results": results,
                "figures": self._figures(summary),
                "background": background,
            }
        )


def write_report(workspace: Workspace, summaries: Sequence[Summary], folder: Path) -> Path:
    """Gives the page's path."""
    writer, store = _Writer(workspace), LocalStore(folder)
    for summary in summaries:
        writer.add(summary)
    environment = Environment(loader=PackageLoader("langdit.report", "."), autoescape=True, undefined=StrictUndefined)
    page = environment.get_template("report.html.jinja").render(sections=writer.sections, version=__version__)
    contrasts = [summary.contrasts for summary in summaries if len(summary.contrasts)] or [summaries[0].contrasts]
    files = writer.files | {
        "contrasts.csv": csv_text(pd.concat(contrasts)).encode(),
        "tables.md": "\n".join(writer.markdown).encode(),
        "tables.tex": "".join([*writer.latex, "\\end{document}\n"]).encode(),
        "report.html": page.encode(),
    }
    if trends := [summary.trends for summary in summaries if len(summary.trends)]:
        files["tables/trends.csv"] = csv_text(pd.concat(trends)).encode()
    # A table that an earlier report left here would pass for a current one. Nothing else in the folder is touched.
    with suppress(DamagedFileError):
        earlier = set((store.read_json_if_valid(_WRITTEN) or {"files": []})["files"]) - files.keys()
        for name in earlier.intersection(
            f"{kind}/{name}" for kind in ("tables", "figures") for name in store.children(kind)
        ):
            store.delete(name)
    for name, content in files.items():
        store.write(name, content)
    store.write_json(_WRITTEN, {"files": list(files)})
    return folder / "report.html"

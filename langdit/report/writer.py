"""Writes a report: one self-contained page, tables as Markdown and LaTeX, figures, and the numbers as CSV."""

import base64
import io
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from langdit.report.figures import PROBE_PREFIX, draw_figures
from langdit.report.figures.canvas import STYLE
from langdit.report.folder import write_files
from langdit.report.page_tables import page_tables
from langdit.report.summary import Summary, all_contrasts
from langdit.report.tables import appendix
from langdit.report.tables.compact import compact_latex
from langdit.report.tables.frames import csv_text
from langdit.report.tables.table import Table, latex_text, markdown_text
from langdit.text import slug
from langdit.version import __version__
from langdit.workspace.workspace import Workspace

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
_PLACES = {
    **dict.fromkeys(("findings", "sizes"), "lead"),
    "noise": "overview",
    **dict.fromkeys(("tuning", "compute", "contrasts", "interactions", "validation", "samplers"), "results"),
}
"""Where the page shows a figure. The others are behind a fold."""


def _samples_table(workspace: Workspace, summary: Summary) -> Table:
    seed = summary.plan.seeds[0]
    samples = {}
    for run in (run for run in summary.plan.runs if run.seed == seed):
        measurement = summary.findings.measurements[run.variant]
        if seed in measurement.seeds:
            folder = workspace.find_run(run)
            eval_key = measurement.step, measurement.settings["evaluation_id"]
            samples[run.variant] = folder.samples(eval_key, token_ids=False) if folder else []
    return appendix.samples_table(summary.findings, seed, samples)


class _Report:
    """A report's files and documents, which grow sweep by sweep."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.sections: list[dict[str, Any]] = []
        self.markdown: list[str] = []
        self.latex = [_LATEX_PREAMBLE]

    def _stem(self, folder: str, *names: str) -> str:
        """Names that differ only in their signs have the same slug, so a number keeps them apart."""
        taken = {name.rpartition(".")[0] for name in self.files}
        base = f"{folder}/{'-'.join(map(slug, names))}"
        stems = [base, *(f"{base}-{number}" for number in range(2, len(taken) + 2))]
        return next(stem for stem in stems if stem not in taken)

    def _add_table(self, summary: Summary, table: Table) -> None:
        stem = self._stem("tables", summary.plan.name, table.name)
        alone = replace(table, warnings=summary.warnings)
        self.files[f"{stem}.md"] = alone.to_markdown().encode()
        self.files[f"{stem}.tex"] = alone.latex_tabular().encode()
        self.markdown.append(table.to_markdown())
        self.latex.append(f"\\subsection*{{{latex_text(table.title)}}}\n")
        # A tabular cannot break across pages, so a long one is cut.
        for start in range(0, len(table.rows), _LATEX_ROWS_A_PAGE):
            page = replace(table, rows=table.rows[start : start + _LATEX_ROWS_A_PAGE])
            self.latex.append(f"\\fitted{{{page.latex_tabular()}}}\n")
        self.latex += [f"{{\\footnotesize {latex_text(note)}\\par}}\n" for note in table.notes]

    def _add_figures(self, summary: Summary) -> list[dict[str, Any]]:
        added = []
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            for name, (figure, caption) in draw_figures(summary.findings).items():
                stem = self._stem("figures", summary.plan.name, name)
                for kind in ("png", "pdf"):
                    content = io.BytesIO()
                    figure.savefig(content, format=kind, dpi=220 if name == "findings" else 130)
                    self.files[f"{stem}.{kind}"] = content.getvalue()
                png = base64.b64encode(self.files[f"{stem}.png"]).decode()
                place = "probes" if name.startswith(PROBE_PREFIX) else _PLACES.get(name, "more")
                added.append({"name": name, "caption": caption, "png": png, "place": place})
        return added

    def add(self, summary: Summary, samples: Table) -> None:
        plan = summary.plan
        findings = summary.findings
        heading = f"{plan.name}, at {plan.scale} scale"
        self.markdown.append(f"## {markdown_text(heading)}\n")
        self.latex.append(f"\\section*{{{latex_text(heading)}}}\n")
        warned = [f"Warning: {warning}" for warning in summary.warnings]
        for text in (plan.description, *summary.sentences, *warned, summary.scale_note):
            if text:
                self.markdown.append(f"{markdown_text(text)}\n")
                self.latex.append(f"{latex_text(text)}\\par\n")
        results = [table for table in (summary.overview, *summary.tables) if table.rows]
        tables = [appendix.matrix_table(findings), appendix.cost_table(findings), appendix.provenance_table(findings)]
        background = [table for table in (samples, *tables) if table.rows]
        for table in (*results, *background):
            self._add_table(summary, table)
        if findings.headlines:
            stem = self._stem("tables", plan.name, "compact")
            self.files[f"{stem}.tex"] = compact_latex(findings, summary.warnings).encode()
        folded = list(filter(summary.is_background, results))
        section: dict[str, Any] = {"heading": heading, "summary": summary}
        section["results"] = page_tables(table for table in results if table not in folded)
        section["background"] = page_tables([*folded, *background])
        self.sections.append(section | {"figures": self._add_figures(summary)})


def write_report(workspace: Workspace, summaries: Sequence[Summary], folder: Path) -> Path:
    """Writes the report of one or several sweeps into a folder, and gives the path of its page."""
    report = _Report()
    for summary in summaries:
        report.add(summary, _samples_table(workspace, summary))
    environment = Environment(loader=PackageLoader("langdit.report", "."), autoescape=True, undefined=StrictUndefined)
    page = environment.get_template("report.html.jinja").render(sections=report.sections, version=__version__)
    curves = [summary.curves for summary in summaries if len(summary.curves)]
    files = report.files | {
        "contrasts.csv": csv_text(all_contrasts(summaries)).encode(),
        "curves.csv": csv_text(pd.concat(curves or [summaries[0].curves])).encode(),
        "tables.md": "\n".join(report.markdown).encode(),
        "tables.tex": "".join([*report.latex, "\\end{document}\n"]).encode(),
        "report.html": page.encode(),
    }
    optional = {
        "seeds": [summary.seeds for summary in summaries],
        "outside": [summary.outside for summary in summaries],
        "trends": [summary.trends for summary in summaries],
        "multipliers": [summary.multipliers for summary in summaries],
    }
    for name, frames in optional.items():
        if filled := [frame for frame in frames if len(frame)]:
            files[f"tables/{name}.csv"] = csv_text(pd.concat(filled)).encode()
    write_files(folder, files)
    return folder / "report.html"

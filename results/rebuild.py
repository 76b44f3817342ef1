"""Writes the tables of docs/results.md again from the packs beside this file, and prints the figures that text quotes.

python results/rebuild.py

A table on the page follows a comment with its name. The tests check that the page and the README agree with the packs.
"""

import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from langdit.api.study_lookup import open_sweeps
from langdit.api.summary import summarise
from langdit.registry.metrics import ENTROPY, EXCESS_NELBO, GEN_PPL, LIKELIHOOD, METRICS, TRANSITION_KL, Metric
from langdit.report import formatting, wording
from langdit.report.summary import Summary
from langdit.report.tables.table import Table
from langdit.stats.contrasts import Contrast
from langdit.sweep.planner import Overrides

PACKS = Path(__file__).parent
PAGE = PACKS.parent / "docs" / "results.md"
README = PACKS.parent / "README.md"
MARKED_TABLE = re.compile(r"(<!-- table: ([\w-]+) -->\n\n)(?:\|.*\n)*")
PER_BYTE = METRICS["gen_ppl_byte"]
Rows = list[dict[str, str]]


@cache
def read(pack: str) -> Summary:
    """The summary of a pack's one sweep, as `langdit report` makes it."""
    workspace, ((_, plan),) = open_sweeps("", [str(PACKS / f"{pack}.zip")], Overrides())
    return summarise(workspace, plan)


def contrast(pack: str, variant: str, baseline: str, metric: Metric | None = None) -> Contrast:
    """A contrast under the first evaluation, and by default under the headline metric."""
    findings = read(pack).findings
    results = {(each.comparison.variant, each.comparison.baseline): each for each in findings.comparisons}
    return results[variant, baseline].headlines[(metric or findings.metric).name]


def level(pack: str, variant: str, metric: Metric | None = None) -> str:
    """A variant's mean over seeds, by default of the headline metric."""
    findings = read(pack).findings
    metric = metric or findings.metric
    return formatting.level(metric, findings.measurements[variant].estimates[metric.name], interval=False)


def report_rows(pack: str, table: str, *columns: str) -> Rows:
    """A table of the pack's report, with just these columns if any are given."""
    rows = next(each.rows for each in read(pack).tables if each.name == table)
    return [{column: row.get(column, "") for column in columns or row} for row in rows]


def ladder(pack: str, described: Callable[[str], dict[str, str]]) -> Rows:
    """Each rung against the one before, and the last against the first. `described` gives a rung's first columns."""
    findings = read(pack).findings
    metric = findings.metric

    def against(variant: str, baseline: str) -> dict[str, str]:
        headline = contrast(pack, variant, baseline)
        return {
            "Seeds in both": str(headline.estimate.n),
            "Vs rung before": wording.effect(headline),
            "Finding": wording.finding(headline),
            "NELBO vs rung before": wording.effect(contrast(pack, variant, baseline, LIKELIHOOD)),
        }

    rows = []
    names = findings.shown
    for place, name in enumerate(names):
        own = formatting.level(metric, findings.measurements[name].estimates[metric.name])
        rows.append({"Rung": name, **described(name), metric.label: own})
        if place:
            rows[-1] |= against(name, names[place - 1])
    return [*rows, {"Rung": f"{names[-1]} vs {names[0]}"} | against(names[-1], names[0])]


def change_and_size(rung: str) -> dict[str, str]:
    """The first columns of the laptop's ladder."""
    settings = read("ladder").findings.variants[rung].settings
    return {"Change": settings["change"], "Parameters": f"{settings['parameters']:,}"}


def sizes() -> Rows:
    """R7 against R1 at each size, with its multipliers."""
    summary = read("sizes")
    multipliers = report_rows("sizes", "multipliers")
    rows = []
    for result in summary.findings.comparisons:
        variant, baseline = result.comparison.variant, result.comparison.baseline
        headline = contrast("sizes", variant, baseline)
        title = wording.title(summary.findings, result.comparison)
        by_samples, by_likelihood = (row["Multiplier"] for row in multipliers if row["Comparison"] == title)
        rows.append(
            {
                "Size": result.size,
                "R1's parameters": f"{summary.findings.variants[baseline].settings['parameters']:,}",
                "R1": level("sizes", baseline),
                "R7": level("sizes", variant),
                "R7 against R1": wording.effect(headline),
                "Finding": wording.finding(headline),
                "Multiplier": by_samples,
                "By the NELBO": by_likelihood,
            }
        )
    return rows


def transfer() -> Rows:
    """Each formulation with R2 and R3, against itself without them."""
    findings = read("transfer").findings
    rows = []
    for headline in findings.headlines:
        variant, baseline = headline.sides
        rows.append(
            {
                "Formulation": findings.variants[baseline].settings["formulation.name"],
                "GenPPL/byte without": level("transfer", baseline),
                "With R2 and R3": wording.effect(headline),
                "Finding": wording.finding(headline),
                "NELBO without": level("transfer", baseline, LIKELIHOOD),
                "NELBO with them": wording.effect(contrast("transfer", variant, baseline, LIKELIHOOD)),
            }
        )
    return rows


def evidence() -> Rows:
    """The settled findings of the laptop's ladder and gates, with what moved beside them."""
    rows = []
    for findings in (read("ladder").findings, read("gates").findings):
        for headline, (likelihood, context_gain) in findings.evidence.items():
            rows.append(
                {
                    "Comparison": wording.title(findings, headline.comparison),
                    PER_BYTE.label: formatting.signed(PER_BYTE, headline.estimate.mean),
                    LIKELIHOOD.label: formatting.change(LIKELIHOOD, likelihood.change),
                    "Context gain": formatting.change(LIKELIHOOD, context_gain.change),
                }
            )
    return rows


def rank_correlations() -> Rows:
    """Each measure's Spearman correlation with the transition KL, over the runs at one temperature."""
    rows = []
    for pack, scorer in {"cold": "The chain", "cold-distilgpt2": "DistilGPT-2"}.items():
        for temperature, runs in read(pack).findings.evaluations.groupby("temperature", sort=False):
            row = {"Temperature": f"{temperature:g}", "Scorer": scorer}
            for metric in (GEN_PPL, PER_BYTE, ENTROPY, LIKELIHOOD):
                row[metric.label] = f"{runs[metric.name].corr(runs[TRANSITION_KL.name], 'spearman'):.2f}"
            rows.append(row)
    return sorted(rows, key=lambda row: (row["Scorer"] != "The chain", -float(row["Temperature"])))


def medians() -> Rows:
    """The measures at each temperature, beside those of the chain's own rows."""
    evaluations = read("cold").findings.evaluations
    metrics = (TRANSITION_KL, GEN_PPL, ENTROPY, LIKELIHOOD)
    rows = []
    for temperature in sorted(set(evaluations["temperature"]), reverse=True):
        runs = evaluations[evaluations["temperature"] == temperature]
        cells = {each.label: formatting.number(each, runs[each.name].median()) for each in metrics}
        rows.append({"Temperature": f"{temperature:g}"} | cells)
    real = {each.label: formatting.number(each, evaluations[f"real_{each.name}"].median()) for each in metrics[:-1]}
    return [*rows, {"Temperature": "The chain's own rows"} | real]


def controls(pack: str, table: str = "controls") -> Rows:
    """A report's table of comparisons, without the columns that say the same in every row."""
    columns = "Variant", "Against", "Seeds", read(pack).findings.metric.label, "p (Holm)", "Finding", "NELBO", "Flag"
    return report_rows(pack, table, *columns)


TABLES: dict[str, Callable[[], Rows]] = {
    "ladder": lambda: ladder("ladder", change_and_size),
    "ladder-markov": lambda: ladder(
        "ladder-markov", lambda rung: {EXCESS_NELBO.label: level("ladder-markov", rung, EXCESS_NELBO)}
    ),
    "removal": lambda: controls("removal", "removals"),
    "crossing-markov": lambda: report_rows(
        "crossing-markov", "effects", "Term", TRANSITION_KL.label, "Finding", "NELBO"
    )[:4],
    "fair-search": lambda: report_rows("fair", "tuning"),
    "fair": lambda: controls("fair"),
    "tuning-markov": lambda: ladder(
        "tuning-markov", lambda rung: {"Best rate": f"{read('tuning-markov').findings.tuned_value(rung):g}"}
    ),
    "matched-markov": lambda: controls("matched-markov"),
    "sizes": sizes,
    "transfer": transfer,
    "gates": lambda: controls("gates"),
    "gates-markov": lambda: controls("gates-markov"),
    "evidence": evidence,
    "rank-correlations": rank_correlations,
    "medians": medians,
}


def markdown(rows: Rows) -> str:
    """The rows as the lines of a Markdown table."""
    head, rule, *body = (line for line in Table("", "", rows).to_markdown().splitlines(True) if line.startswith("|"))
    return "".join([head, re.sub(r"^\| ---:", "| ---", rule), *body])  # The first column names its row.


def rebuilt_page() -> str:
    """The page, with each marked table as the packs give it."""
    return MARKED_TABLE.sub(lambda found: found[1] + markdown(TABLES[found[2]]()), PAGE.read_text(encoding="utf-8"))


def in_words(of: Contrast) -> str:
    """A contrast of a metric on a log scale as a sentence gives it, such as `12.2% lower (−19.1% to −4.7%)`."""
    mean, low, high = of.estimate.mean, of.estimate.low, of.estimate.high
    ends = " to ".join(formatting.signed(of.metric, end) for end in (low, high)).replace("-", "−")
    return f"{formatting.magnitude(of.metric, mean)} {'lower' if mean < 0 else 'higher'} ({ends})"


def quoted() -> dict[Path, Iterable[str]]:
    """The headline figures that the README and the page give in their text, in the words that they use."""
    total = contrast("ladder", "R7", "R1")
    first, last = (read("ladder").findings.variants[name].settings["parameters"] for name in ("R1", "R7"))
    of_both = [
        in_words(total),
        in_words(contrast("ladder", "R7", "R1", GEN_PPL)),
        in_words(contrast("fair", "R1-wide", "R7")),
        f"{last / first - 1:.0%} more parameters",
    ]
    multiplier = sizes()[0]["Multiplier"].replace("[", "(").replace(", ", " to ").replace("]", ")")
    return {
        README: [*of_both, f"over {total.estimate.n} seeds", f"{last:,} against {first:,}"],
        PAGE: [*of_both, multiplier],
    }


if __name__ == "__main__":
    PAGE.write_text(rebuilt_page(), encoding="utf-8")
    for page, phrases in quoted().items():
        print(page.name, *phrases, sep="\n  ")

"""What a study found, in plain sentences made from its contrasts."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd

from langdit.report import cells, formatting
from langdit.report.overview import Headline, change_of, title_of
from langdit.stats.alignment import likelihood_for
from langdit.stats.contrasts import Row, headline_row, shown
from langdit.stats.measures import shown_further
from langdit.stats.results import Study
from langdit.stats.trends import trend_findings
from langdit.sweep.comparison import Comparison
from langdit.text import listed

_MOST_NAMED, _MANY_FAMILIES = 4, 4
_MEMBERS = {
    "ladder": "rungs",
    "total": "whole ladders",
    "removal": "removals",
    "factorial": "effects and interactions",
    "control": "controls",
    "tuned": "comparisons of best grid values",
    "final": "comparisons at the end of training",
}
Found = tuple[Comparison, Row]


def _is_or_are(count: int) -> str:
    return "is" if count == 1 else "are"


class _Teller:
    def __init__(self, study: Study) -> None:
        self._study, self._metric = study, study.metric

    def _name(self, comparison: Comparison) -> str:
        return title_of(self._study, comparison, " against ")

    def _subject(self, comparison: Comparison, row: Row) -> str:
        change = change_of(self._study, comparison)
        steps = self._study.steps_for(comparison) or {}
        unusual = len({self._study.end_of(name) for name in steps}) > 1 or row["step"] != row["baseline_step"]
        details = filter(None, [change, f"step {cells.step_text(self._study, steps)}" if unusual else ""])
        return self._name(comparison) + "".join(f" ({detail})" for detail in details)

    def _difference(self, row: Row) -> str:
        size = formatting.signed(self._metric, row["estimate"])[1:]
        return f"{self._metric.label} is {size} {'lower' if row['estimate'] < 0 else 'higher'}"

    def _range(self, row: Row) -> str:
        return " to ".join(formatting.signed(self._metric, end) for end in (shown(row).low, shown(row).high))

    def one(self, comparison: Comparison, row: Row) -> str:
        subject, margin = self._subject(comparison, row), formatting.amount(self._metric, self._study.margin)
        if row["n"] == 1:
            return f"{subject}: {self._difference(row)} in one seed, which gives no interval. It needs more seeds."
        if row["finding"] == "negligible":
            return f"{subject}: the difference in {self._metric.label} is negligible, within ±{margin}."
        if row["finding"] == "open":
            text = f"{subject} is open: {self._difference(row)} on average, but could be from {self._range(row)}."
            return " ".join([text, *self._correction([(comparison, row)]), *self._advice([(comparison, row)])])
        quality = "better" if row["finding"] == self._metric.better else "worse"
        remark = f"but with {row['flag']}" if row["flag"] else f"which is {quality}"
        return f"{subject}: {self._difference(row)} ({self._range(row)}), {remark}."

    def _names(self, found: Sequence[Found]) -> str:
        return listed([self._name(comparison) for comparison, _ in found], _MOST_NAMED)

    def _correction(self, still_open: Sequence[Found]) -> Iterator[str]:
        if found := [each for each in still_open if cells.open_by_correction(each[1])]:
            yield (
                f"The interval of {self._names(found)} would settle it alone, but not after the correction for "
                "making several comparisons."
            )

    def _advice(self, still_open: Sequence[Found]) -> Iterator[str]:
        by_need = {need: [each for each in still_open if each[1]["needs"] == need] for need in ("samples", "seeds")}
        for need, found in by_need.items():
            if len(found) == len(still_open):
                yield f"More {need} would narrow {'it' if len(found) == 1 else 'them'}."
            elif found:
                rest = need == "seeds" and len(found) + len(by_need["samples"]) == len(still_open)
                yield f"More {need} would narrow {'the rest' if rest else self._names(found)}."

    def _open(self, found: Sequence[Found], subject: str) -> str:
        def reach(each: Found) -> float:
            result = shown(each[1])
            return max(abs(formatting.difference(self._metric, end)) for end in (result.low, result.high))

        *others, widest = sorted(found, key=reach)
        bounds = [formatting.at_most(self._metric, shown(row)) for _, row in (widest, others[-1])]
        text = (
            f"{subject} are open. The effect could still be as large as {bounds[0]} for "
            f"{self._name(widest[0])}, and {bounds[1]} for {'the others' if len(others) > 1 else 'the other'}."
        )
        return " ".join([text, *self._correction(found), *self._advice(found)])

    def _negligible(self, found: Sequence[Found], subject: str) -> str:
        margin = formatting.amount(self._metric, self._study.margin)
        return f"{subject} are negligible, within ±{margin}: {self._names(found)}."

    def _one_seed(self, found: Sequence[Found], subject: str) -> str:
        ends = [formatting.signed(self._metric, end(row["estimate"] for _, row in found)) for end in (min, max)]
        return (
            f"{subject} have one seed, which gives no interval. Their differences in {self._metric.label} are from "
            f"{ends[0]} to {ends[1]}. They need more seeds."
        )

    def family(self, members: Sequence[Headline], size: str, most_told: int) -> Iterator[str]:
        found = [(each.comparison, each.row) for each in members if each.row]
        noun = _MEMBERS[members[0].comparison.family] + (f" at size {size}" if size else "")
        kind = f"{len(members)} {noun}"

        def some(group: Sequence[Found]) -> str:
            if len(group) < len(members):
                return f"{len(group)} of the {kind}"
            return f"Both {noun}" if len(group) == 2 else f"All {kind}"

        resolved = [each for each in found if each[1]["finding"] in ("lower", "higher")]
        resolved.sort(key=lambda each: -abs(each[1]["estimate"]))
        told = most_told + 1 if len(resolved) == most_told + 1 else most_told  # "1 more" is no shorter than telling it.
        yield from (self.one(*each) for each in resolved[:told])
        if counts := Counter(row["finding"] for _, row in resolved[told:]):
            yield f"Of the {kind}, {listed([f'{n} more {_is_or_are(n)} {word}' for word, n in counts.items()])}."
        negligible = [each for each in found if each[1]["finding"] == "negligible"]
        still_open = [each for each in found if each[1]["finding"] == "open" and each[1]["n"] > 1]
        single = [each for each in found if each[1]["n"] == 1]
        for group, together in ((negligible, self._negligible), (still_open, self._open), (single, self._one_seed)):
            if group:
                yield together(group, some(group)) if len(group) > 1 else self.one(*group[0])

    def other_measures(self, contrasts: pd.DataFrame, comparison: Comparison) -> Iterator[str]:
        said = []
        for metric in dict.fromkeys([likelihood_for(self._study, comparison.weights), *shown_further(self._study)]):
            row = headline_row(self._study, contrasts, comparison, metric)
            if row and row["n"] > 1 and metric != self._metric:
                said.append(f"{metric.label} is {row['finding']} ({formatting.signed(metric, row['estimate'])})")
        if said:
            yield f"By other measures, {listed(said)}."


def findings_of(
    study: Study, headlines: Sequence[Headline], contrasts: pd.DataFrame, trends: pd.DataFrame
) -> list[str]:
    teller, families, found = _Teller(study), dict[tuple[str, str], list[Headline]](), []
    for each in headlines:
        size = study.variants[next(iter(each.comparison.weights))]["size"]
        families.setdefault((each.comparison.family, size), []).append(each)
    most_told = _MOST_NAMED if len(families) <= _MANY_FAMILIES else 1
    for (_, size), members in families.items():
        sentences = list(teller.family(members, size, most_told))
        if len(members) == 1 and sentences:
            sentences = [" ".join([*sentences, *teller.other_measures(contrasts, members[0].comparison)])]
        found += sentences
    lacking = Counter(cells.why_no_contrast(study, each.comparison, study.metric) for each in headlines if not each.row)
    missing = [f"No result for {n} of the {len(headlines)} comparisons: {why}." for why, n in lacking.items()]
    return [*found, *trend_findings(study, trends), *missing]

"""A sweep's findings, in plain sentences."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from langdit.registry.metrics import REFERENCES, TRANSITION_KL
from langdit.report import evidence, forecast, formatting, multipliers, tuning, wording
from langdit.stats.contrasts import ComparisonResult, Contrast
from langdit.stats.findings import Findings
from langdit.stats.trends import Trend
from langdit.text import listed

_MOST_NAMED = 4
_MANY_FAMILIES = 4
_MEMBERS = {
    "ladder": "rungs",
    "total": "whole ladders",
    "removal": "removals",
    "factorial": "effects and interactions",
    "control": "controls",
    "tuned": "comparisons of best grid values",
    "final": "comparisons at the end of training",
}


def _names(findings: Findings, contrasts: Sequence[Contrast]) -> str:
    return listed([wording.title(findings, each.comparison, " against ") for each in contrasts], _MOST_NAMED)


def _advice(findings: Findings, still_open: Sequence[Contrast]) -> Iterator[str]:
    if corrected := [each for each in still_open if each.open_by_correction]:
        names = _names(findings, corrected)
        alone = (
            f"interval of {names} would settle it" if len(corrected) == 1 else f"intervals of {names} would settle them"
        )
        yield f"The {alone} alone, but not after the correction for making several comparisons."
    for need in ("samples", "seeds"):
        needing = [each for each in still_open if each.needs == need]
        if len(needing) == len(still_open):
            yield f"More {need} would narrow {'it' if len(needing) == 1 else 'them'}."
        elif needing:
            is_the_rest = need == "seeds" and all(each.needs for each in still_open)
            yield f"More {need} would narrow {'the rest' if is_the_rest else _names(findings, needing)}."
    yield from forecast.on_open_findings(findings, still_open)


def _contrast_sentence(findings: Findings, contrast: Contrast) -> str:
    metric = contrast.metric
    change = contrast.estimate
    subject = wording.detailed_title(findings, contrast.comparison, contrast.steps, " against ")
    size = formatting.magnitude(metric, change.mean)
    difference = f"{metric.label} is {size} {'lower' if change.mean < 0 else 'higher'}"
    span = f"{formatting.signed(metric, change.low)} to {formatting.signed(metric, change.high)}"
    if change.n == 1:
        return f"{subject}: {difference} in one seed, which gives no interval. It needs more seeds."
    if contrast.finding == "negligible":
        return f"{subject}: the difference in {metric.label} is negligible, within {wording.margin(findings)}."
    if contrast.finding == "open":
        text = f"{subject} is open: {difference} on average, but could be from {span}."
        return " ".join([text, *_advice(findings, [contrast])])
    verdict = f", which is {'better' if contrast.finding == metric.better else 'worse'}"
    if contrast.diversity_losses:
        verdict = f", but with {wording.flag(contrast)}"
    elif any(each.movement == "against" and each.metric for each in findings.evidence[contrast]):
        verdict = ""
    return f"{subject}: {difference} ({span}){verdict}. {evidence.sentence(findings, contrast)}".rstrip()


def _several_open(findings: Findings, contrasts: Sequence[Contrast], subject: str) -> str:
    metric = findings.metric
    *others, widest = sorted(contrasts, key=lambda each: formatting.reach(metric, each.estimate))
    text = (
        f"{subject} are open. The effect could still be as large as {formatting.at_most(metric, widest.estimate)} for "
        f"{_names(findings, [widest])}, and {formatting.at_most(metric, others[-1].estimate)} for "
        f"{'the others' if len(others) > 1 else 'the other'}."
    )
    return " ".join([text, *_advice(findings, contrasts)])


def _several_negligible(findings: Findings, contrasts: Sequence[Contrast], subject: str) -> str:
    return f"{subject} are negligible, within {wording.margin(findings)}: {_names(findings, contrasts)}."


def _several_with_one_seed(findings: Findings, contrasts: Sequence[Contrast], subject: str) -> str:
    metric = findings.metric
    means = sorted(each.estimate.mean for each in contrasts)
    return (
        f"{subject} have one seed, which gives no interval. Their differences in {metric.label} are from "
        f"{formatting.signed(metric, means[0])} to {formatting.signed(metric, means[-1])}. They need more seeds."
    )


def _families(findings: Findings) -> list[list[ComparisonResult]]:
    families: dict[tuple[str, str], list[ComparisonResult]] = {}
    for result in findings.comparisons:
        families.setdefault((result.comparison.family, result.size), []).append(result)
    return list(families.values())


def _settled(findings: Findings, members: Sequence[ComparisonResult]) -> tuple[list[Contrast], list[Contrast]]:
    """A family's contrasts that are lower or higher, the largest first: those that are told in full, and the rest."""
    settled = [each for result in members for each in result.headlines.values() if each in findings.evidence]
    settled.sort(key=lambda each: -abs(each.estimate.mean))
    most = _MOST_NAMED if len(_families(findings)) <= _MANY_FAMILIES else 1
    told = most + 1 if len(settled) == most + 1 else most  # "1 more" is no shorter than telling it.
    return settled[:told], settled[told:]


def untold(findings: Findings) -> list[Contrast]:
    """The settled findings that the sentences only count."""
    return [each for members in _families(findings) for each in _settled(findings, members)[1]]


def _family_sentences(findings: Findings, members: Sequence[ComparisonResult]) -> Iterator[str]:
    contrasts = [each.headlines[findings.metric.name] for each in members if findings.metric.name in each.headlines]
    noun = _MEMBERS[members[0].comparison.family] + (f" at size {members[0].size}" if members[0].size else "")
    told, rest = _settled(findings, members)
    yield from (_contrast_sentence(findings, each) for each in told)
    if counts := Counter(each.finding for each in rest):
        more = [f"{n} more {'is' if n == 1 else 'are'} {word}" for word, n in counts.items()]
        yield " ".join([f"Of the {len(members)} {noun}, {listed(more)}.", *evidence.tallies(findings, rest)])
    groups = [
        (_several_negligible, [each for each in contrasts if each.finding == "negligible"]),
        (_several_open, [each for each in contrasts if each.finding == "open" and each.estimate.n > 1]),
        (_several_with_one_seed, [each for each in contrasts if each.estimate.n == 1]),
    ]
    for together, group in groups:
        if len(group) == 1:
            yield _contrast_sentence(findings, group[0])
        elif len(group) == len(members):
            yield together(findings, group, f"Both {noun}" if len(group) == 2 else f"All {len(members)} {noun}")
        elif group:
            yield together(findings, group, f"{len(group)} of the {len(members)} {noun}")


def _other_metrics(findings: Findings, result: ComparisonResult) -> str:
    headline = result.headlines.get(findings.metric.name)
    told = {each.metric for each in findings.evidence.get(headline, ())} if headline else set()
    if headline and headline.is_of_one_model:
        told.add(result.likelihood)
    said = []
    for metric in findings.without_repeats([result.likelihood, *findings.further_metrics]):
        contrast = result.headlines.get(metric.name)
        if contrast and contrast.estimate.n > 1 and metric not in {findings.metric, *told}:
            said.append(f"{metric.label} is {contrast.finding} ({formatting.signed(metric, contrast.estimate.mean)})")
    return f" By other measures, {listed(said)}." if said else ""


def _unusual_sentences(findings: Findings) -> Iterator[str]:
    entered = [contrast for contrast in findings.headlines if findings.unusual_in(contrast)]
    if not entered:
        return
    runs: dict[tuple[object, ...], str] = {}
    unusual = [run for contrast in entered for run in findings.unusual_in(contrast)]
    for side, seed in sorted(unusual, key=lambda run: list(findings.variants).index(run[0].variant.name)):
        figure = wording.run_figure(side, findings.metric, seed)
        # A run with several names goes by the first.
        runs.setdefault((side.variant.first_run_id, seed, figure), f"{side.variant.label} seed {seed} ({figure})")
    named = listed(list(runs.values()), _MOST_NAMED)
    subject = f"The unusual run {named} enters" if len(runs) == 1 else f"The unusual runs {named} enter"
    count = len(findings.comparisons)
    parts = [
        f"{subject} {len(entered)} of the {count} comparisons." if count > 1 else f"{subject} the comparison.",
        *(f"{_names(findings, [each])} is {wording.seed_by_seed(each)}." for each in entered[:_MOST_NAMED]),
    ]
    if len(entered) > _MOST_NAMED:
        parts.append("The notes under the main table give the others.")
    yield " ".join(parts)


def _trend_sentence(findings: Findings, trend: Trend) -> str:
    how = "has no trend with size that these seeds resolve"
    if trend.finding != "open":
        improves = (trend.finding == "falls") == (trend.metric.better == "lower")
        how = f"gets {'better' if improves else 'worse'} with size"
    text = (
        f"{wording.series_title(findings, trend.series)} {how}: its difference in {trend.metric.label} moves by "
        f"{formatting.change(trend.metric, trend.per_doubling)} for each doubling from "
        f"{trend.series.parameters[0]:,} to {trend.series.parameters[-1]:,} parameters."
    )
    steps = wording.series_steps(findings, trend.series)
    if len(steps) > 1:
        text += f" The sizes are read at different steps ({'; '.join(steps)}), so this is no effect of size alone."
    return text


def _trend_sentences(findings: Findings) -> Iterator[str]:
    planned = len(findings.size_series)
    trends = [trend for trend in findings.trends if trend.metric == findings.metric and trend.slope.n > 1]
    told = [trend for trend in trends if trend.finding != "open" or planned == 1][:_MOST_NAMED]
    yield from (_trend_sentence(findings, trend) for trend in told)
    if counts := Counter(trend.finding for trend in trends if trend not in told):
        others = ", ".join(f"{word}: {count}" for word, count in counts.items())
        yield f"The {'other ' if told else ''}trends with size, by finding: {others}."
    if lacking := planned - len(trends):
        yield f"No interval for {lacking} of the {planned} trend(s) with size: that needs two seeds with every size."


def _distance_from_truth(findings: Findings) -> Iterator[str]:
    """On a chain, how far the models are from it, and how far they would be without the network's error."""
    metric = TRANSITION_KL

    def span(values: Iterable[float]) -> str:
        ordered = sorted(values)
        return " to ".join(dict.fromkeys(formatting.number(metric, end) for end in (ordered[0], ordered[-1])))

    measured = [findings.measurements[name] for name in findings.shown]
    measured = [each for each in measured if metric.name in each.estimates and each.estimates[metric.name].n]
    references = {tuple(each.settings[f"{kind}_{metric.name}"] for kind in REFERENCES) for each in measured}
    if len(references) != 1:
        return  # There is no chain, or the variants' floors differ.
    real, shuffled = (formatting.number(metric, value) for value in references.pop())
    text = (
        f"The variants' {metric.label} is {span(each.estimates[metric.name].mean for each in measured)}, where real "
        f"text has {real} and shuffled text {shuffled}."
    )
    if perfect := [level.mean for each in measured if (level := each.perfect(metric)).n]:
        some = "" if len(perfect) == len(measured) else f" for the {len(perfect)} that can have one"
        text += f" With a perfect denoiser in the place of the network, it is {span(perfect)}{some}."
    yield text


def terms(findings: Findings) -> str:
    """Explains the words that the findings' sentences use."""
    notes = ["Ranges are 95% intervals over seeds. Open means that the seeds do not settle it."]
    if findings.metric.rewards_repetition:
        notes.append("GenPPL is the perplexity of a model's samples under another model.")
    if TRANSITION_KL in findings.further_metrics:
        notes.append(f"{TRANSITION_KL.label} is how far the samples are from the true Markov chain, in nats a token.")
    measured = [each.metric for own in findings.evidence.values() for each in own]
    if findings.likelihood in measured:
        notes.append("The NELBO is a bound on the held-out loss.")
    if None in measured:
        notes.append("The context gain is what a network gets from the other positions, as a mean over its curve.")
    if measured:
        notes.append("What moved with a finding goes by intervals that are not corrected.")
    return " ".join(notes)


def finding_sentences(findings: Findings) -> list[str]:
    """The findings under the headline metric, family by family, then unusual runs, sizes, tuning and any gaps."""
    sentences = []
    for members in _families(findings):
        ending = _other_metrics(findings, members[0]) if len(members) == 1 else ""
        sentences += [sentence + ending for sentence in _family_sentences(findings, members)]
    sentences += _unusual_sentences(findings)
    sentences += evidence.on_unusual_runs(findings)
    sentences += _trend_sentences(findings)
    sentences += multipliers.multiplier_sentences(findings)
    sentences += tuning.search_sentences(findings)
    sentences += _distance_from_truth(findings)
    lacking = [each for each in findings.comparisons if findings.metric.name in each.obstacles]
    for why, count in Counter(wording.obstacle(each, findings.metric) for each in lacking).items():
        sentences.append(f"No result for {count} of the {len(findings.comparisons)} comparisons: {why}.")
    return sentences

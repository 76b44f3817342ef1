"""The names and phrases that sentences, tables and figures share."""

from collections.abc import Iterable, Mapping

from langdit.registry.metrics import Metric
from langdit.report import formatting
from langdit.stats.alignment import Obstacle
from langdit.stats.contrasts import ComparisonResult, Contrast
from langdit.stats.findings import Findings
from langdit.stats.results import Measurement
from langdit.stats.trends import SizeSeries
from langdit.sweep.comparison import Comparison
from langdit.sweep.variants.replacements import split_change, with_replaced
from langdit.text import MISSING

OBSTACLES: dict[Obstacle, str] = {
    "tokenizers": "the tokenizers differ",
    "held_out_text": "the held-out rows differ",
    "no_common_step": "no common step",
    "no_final_step": "a final step is not evaluated",
    "early_step": "not measured at a step with fewer samples",
    "no_common_evaluation": "no common evaluation or seed",
    "no_runs": "runs missing",
}
_ENDINGS = {"final": ", at their ends", "tuned": ", each at its best"}


def sides(findings: Findings, comparison: Comparison, between: str = " vs ", grid: str | None = None) -> str:
    """Names a comparison's sides. The grid values that both have, or else `grid`, are said once after the names."""
    suffix = f",{comparison.grid}" if comparison.grid else ""
    names = [findings.label(name).removesuffix(suffix) for name in (comparison.variant, comparison.baseline) if name]
    values = comparison.grid if grid is None else grid
    return between.join(names) + (f" ({values})" if values else "")


def title(findings: Findings, comparison: Comparison, between: str = " vs ") -> str:
    """Names a comparison, and tells it apart from others of the same two variants."""
    return sides(findings, comparison, between) + ending(comparison)


def ending(comparison: Comparison) -> str:
    """What tells a comparison that follows from the plan's apart from that one."""
    return _ENDINGS.get(comparison.family, "")


def replaced(findings: Findings, comparison: Comparison) -> str:
    """What a step of the ladder takes back of the rungs before it, if anything."""
    if comparison.family != "ladder":
        return ""
    return split_change(findings.variants[comparison.variant].settings["change"])[1]


def row_title(findings: Findings, comparison: Comparison) -> str:
    """A comparison's title in a table that does not show what each rung changes."""
    return with_replaced(title(findings, comparison), replaced(findings, comparison))


def rung_change(findings: Findings, comparison: Comparison) -> str:
    """What a rung adds, where that is one setting and no label says it, and always what it replaces."""
    if comparison.family != "ladder":
        return ""
    settings = findings.variants[comparison.variant].settings
    own, earlier = split_change(settings["change"])
    parts = [] if settings["variant_label"] or ", " in own else [own]
    if earlier:
        parts.append(f"replaces {earlier}")
    return "; ".join(parts)


def detailed_title(findings: Findings, comparison: Comparison, steps: Mapping[str, int], between: str = " vs ") -> str:
    """A comparison's title with what a rung adds, and with the steps where its sides differ in length."""
    text = title(findings, comparison, between)
    if change := rung_change(findings, comparison):
        text += f" ({change})"
    if len({(findings.variants[name].train_steps, step) for name, step in steps.items()}) > 1:
        text += f" (step {step_text(findings, steps)})"
    return text


def series_title(findings: Findings, series: SizeSeries) -> str:
    """Names a comparison that is made at several sizes."""
    return sides(findings, series.members[0].comparison, grid=series.other_grid_values)


def series_steps(findings: Findings, series: SizeSeries) -> list[str]:
    """The different steps at which the sizes are read."""
    return list(dict.fromkeys(step_text(findings, member.steps) for member in series.members))


def step_text(findings: Findings, steps: Mapping[str, int]) -> str:
    """Where variants are read, as '40 of 80 vs 40'. A length is added where it is not the one that all have."""
    texts = []
    for name, step in steps.items():
        variant = findings.variants[name]
        ends = {
            each.train_steps for each in findings.variants.values() if each.grid == variant.grid or each.name in steps
        }
        is_partway = step < variant.train_steps and len(ends) > 1
        texts.append(f"{step:,} of {variant.train_steps:,}" if is_partway else f"{step:,}")
    return " vs ".join(dict.fromkeys(texts)) or MISSING


def seeds_text(findings: Findings, names: Iterable[str], have: int) -> str:
    """A number of seeds, with the number that all of these variants are to have if that is more."""
    planned = len(frozenset.intersection(*(findings.variants[name].seeds for name in names)))
    return str(have) if have == planned else f"{have} of {planned}"


def own_seeds(have: int, stated: int) -> str:
    """What follows a figure that rests on other seeds than its row says."""
    if have in (0, stated):
        return ""
    return " (1 seed)" if have == 1 else f" ({have} seeds)"


def run_figure(measurement: Measurement, metric: Metric, seed: int) -> str:
    """One run's value, in the metric's own unit."""
    return formatting.number(metric, formatting.natural(metric, measurement.values[metric.name].loc[seed]))


def seed_by_seed(contrast: Contrast) -> str:
    """What a contrast shows without a mean, which an unusual run pulls."""
    return (
        f"lower at {contrast.seeds_lower} of {contrast.estimate.n} seeds, with a median difference of "
        f"{formatting.signed(contrast.metric, contrast.median)}"
    )


def effect(contrast: Contrast | None) -> str:
    """A contrast's estimate and interval."""
    return formatting.change(contrast.metric, contrast.estimate) if contrast else MISSING


def finding(contrast: Contrast) -> str:
    """A contrast's finding, with a star if only the correction leaves it open."""
    return "open*" if contrast.open_by_correction else contrast.finding


def bounded_finding(contrast: Contrast | None) -> str:
    """A contrast's finding, and for an open one how large the effect can still be."""
    if contrast is None:
        return MISSING
    if contrast.finding != "open":
        return contrast.finding
    if contrast.estimate.n == 1:
        return "open (one seed)"
    return f"{finding(contrast)} (up to {formatting.at_most(contrast.metric, contrast.estimate)})"


def obstacle(result: ComparisonResult, metric: Metric) -> str:
    """Why a comparison has no contrast under the metric."""
    return OBSTACLES[result.obstacles[metric.name]]


def needs(contrast: Contrast | None) -> str:
    """What an open contrast needs more of."""
    return contrast.needs if contrast and contrast.finding == "open" else ""


def flag(contrast: Contrast) -> str:
    """The diversity that a gain in GenPPL gave up."""
    return ", ".join(f"{each.metric.diversity_loss} ({each.estimate.mean:+.2g})" for each in contrast.diversity_losses)


def margin(findings: Findings) -> str:
    """The margin within which a difference in the headline metric is negligible."""
    return f"±{formatting.amount(findings.metric, findings.margin)}"


def distinct_values(findings: Findings, column: str) -> list[str]:
    """The values of a column of provenance, over the runs and their evaluations."""
    values = [value for frame in (findings.runs, findings.evaluations) for value in frame.get(column, ())]
    parts = {part for value in values for part in formatting.setting(value).split(",")}
    return sorted(parts - {"", MISSING})


def axis_name(axis: str) -> str:
    """What to call a probe's x."""
    return "γ" if axis == "gamma" else axis

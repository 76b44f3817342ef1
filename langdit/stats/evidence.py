"""What else was measured beside a settled finding or an unusual run. It describes them, and settles nothing."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from langdit.registry.metrics import LIKELIHOOD, Metric
from langdit.stats.contrasts import ComparisonResult
from langdit.stats.intervals import Estimate, in_contrast_units
from langdit.stats.probes import CONTEXT_GAIN, CurveContrast, Curves, ProbeCurves, Series, share_rows
from langdit.stats.results import Measurement
from langdit.stats.unusual import Apart, Floats, Peers, set_apart

Movement = Literal["with", "against", "within", "not with", "unresolved"]
"""`with` is better where the finding is better, or worse where it is worse. `within` is inside the margin, and
`not with` is at most that far the finding's way."""


class Evidence(NamedTuple):
    """How another measure moved in a comparison whose headline is settled, by its uncorrected 95% interval."""

    metric: Metric | None
    """None for the context gain, which is a mean over the levels of `loss_by_noise`."""
    change: Estimate
    movement: Movement


def _movement(change: Estimate, should_rise: bool, bounded: Sequence[Estimate], margin: float) -> Movement:
    """As in a finding, too small to matter outranks the sign. For that, all of `bounded` must lie inside the margin."""
    if all(-margin < each.low and each.high < margin for each in bounded):
        return "within"
    if change.low > 0 or change.high < 0:
        return "with" if (change.mean > 0) == should_rise else "against"
    return "not with" if (change.high if should_rise else -change.low) < margin else "unresolved"


def evidence_for(
    result: ComparisonResult, headline: Metric, gen_ppl: Metric, curves: Mapping[Series, CurveContrast], margin: str
) -> list[Evidence]:
    """How the likelihood and the context gain moved. If the likelihood is the headline, GenPPL takes its place."""
    if result.headlines[headline.name].is_of_one_model:
        return []
    improved = result.headlines[headline.name].finding == headline.better
    other = gen_ppl if headline.stage == LIKELIHOOD.stage else result.likelihood
    found = []
    if contrast := result.headlines.get(other.name):
        should_rise = improved == (other.better == "higher")
        movement = _movement(contrast.estimate, should_rise, [contrast.estimate], contrast.margin)
        found.append(Evidence(other, contrast.estimate, movement))
    for series, curve in curves.items():
        if series.is_default(CONTEXT_GAIN) and curve.mean.n:
            # A mean over all levels would hide a change at a few, so each level must lie inside the margin.
            levels = list(curve.points.values())
            movement = _movement(curve.mean, improved, levels, in_contrast_units(LIKELIHOOD, margin))
            found.append(Evidence(None, curve.mean, movement))
    return found


def probes_apart(
    measurement: Measurement, seed: int, unusual: Mapping[Measurement, Sequence[int]], curves: ProbeCurves
) -> list[Apart] | None:
    """The series that set a run apart. `unusual` has every measurement of the sweep, with its unusual seeds."""

    def curves_of(each: Measurement) -> Curves:
        return curves[each.variant.name].get(each.step, {})

    def usual(each: Measurement, series: Series, xs: Floats) -> Floats:
        curve = curves_of(each)[series]
        return curve[~curve.index.isin(unusual[each])].reindex(columns=xs).to_numpy(float)

    # By run, so that aliases count once.
    alike = {
        each.variant.first_run_id: each
        for each in unusual
        if each.step == measurement.step and share_rows([each.variant, measurement.variant])
    }
    del alike[measurement.variant.first_run_id]
    peers = {}
    for series, curve in curves_of(measurement).items():
        if seed in curve.index:
            xs = curve.columns.to_numpy(float)
            variants = [usual(each, series, xs) for each in alike.values() if series in curves_of(each)]
            peers[series] = Peers(xs, curve.T[seed].to_numpy(float), usual(measurement, series, xs), variants)
    return set_apart(peers)

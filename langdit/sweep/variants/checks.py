"""Checks that span all the variants of a sweep."""

from collections.abc import Sequence

from langdit.config.evaluations import inapplicable, probes_of
from langdit.config.rate_schedule import check_decay
from langdit.errors import InputError
from langdit.registry.metrics import AT_MATCHED_ENTROPY, Metric
from langdit.sweep.variants.variant import Variant

_DECAY_SETTINGS = {"steps", "warmup", "warmup_from", "decay", "decay_options", "decay_from", "decay_floor"}


def check_variants(variants: Sequence[Variant]) -> None:
    """Raises InputError if a decay cannot be used, or the variants' evaluation settings do not make sense together."""
    _refuse_bad_decays(variants)
    _refuse_unused(variants)
    _refuse_two_meanings(variants)
    _refuse_two_probes_of_one_name(variants)
    _refuse_one_temperature(variants)


def _refuse_bad_decays(variants: Sequence[Variant]) -> None:
    """Each schedule is checked once, since that calls its decay for every step."""
    schedules = {variant.spec.train.model_dump_json(include=_DECAY_SETTINGS): variant for variant in variants}
    for variant in schedules.values():
        check_decay(variant.spec)


def _refuse_unused(variants: Sequence[Variant]) -> None:
    """An evaluation setting may serve only some formulations of a sweep, but it must serve one."""
    used = {("eval.ode_rows", "") for variant in variants if variant.evaluations[0].ode_rows}
    for variant in variants:
        asked = {("eval.sampler", part.name) for part in variant.spec.chosen("sampler")}
        asked |= {("eval.probes", part.name) for part in variant.spec.chosen("probe")}
        used |= asked - inapplicable(variant.spec).keys()
    for variant in variants:
        for request, reason in inapplicable(variant.spec).items():
            if request not in used:
                raise InputError(f"{variant.written_at[request[0]]}: in {variant.base_name}, {reason}")


def _refuse_two_meanings(variants: Sequence[Variant]) -> None:
    """A metric is one column, so it must be the same measurement for every variant."""
    first: dict[str, Metric] = {}
    for variant in variants:
        for metric in variant.metrics:
            other = first.setdefault(metric.label, metric)
            if other != metric:
                problem = f"has the label of {other.name}" if other.name != metric.name else "has other options"
                raise InputError(
                    f"{variant.written_at['eval.metrics']}: in {variant.name}, the metric {metric.name} {problem}, "
                    "so one column would hold two measurements. Give each its own name and label."
                )


def _refuse_two_probes_of_one_name(variants: Sequence[Variant]) -> None:
    """Variants' curves are compared by the probe's name."""
    options: dict[str, str] = {}
    for variant in variants:
        for probe in probes_of(variant.spec, variant.content_hashes):
            if options.setdefault(probe.name, probe.options) != probe.options:
                raise InputError(
                    f"eval.probe_options: in {variant.name}, the probe {probe.name} has other options, so one curve "
                    "would hold two measurements. Give every variant the same."
                )


def _refuse_one_temperature(variants: Sequence[Variant]) -> None:
    for variant in variants:
        headline = variant.spec.report.metric
        own = [metric.name for metric in variant.metrics]
        matched = headline in [metric.name for metric in AT_MATCHED_ENTROPY] and headline not in own
        if matched and len(variant.spec.eval.temperature) < 2:
            raise InputError(
                f"{variant.written_at['report.metric']}: report.metric: {headline} is read between temperatures, and "
                f"{variant.base_name} has one. Give eval.temperature a list, such as [1, 0.9, 1.1, 1.25]."
            )

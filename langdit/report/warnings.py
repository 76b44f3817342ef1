"""The warnings that every output carries. They are the whole sweep's, whatever `--only` shows, as its findings are."""

import math
from collections.abc import Iterator

from langdit.config.settings import MARKOV, TRUTH
from langdit.registry.metrics import FEWEST_COMPARED, REFERENCES, TRANSITION_KL
from langdit.report import formatting, outside, tuning, wording
from langdit.stats.alignment import texts_differ
from langdit.stats.findings import Findings
from langdit.stats.matched_entropy import MISSING_TEMPERATURE
from langdit.stats.results import with_impossible_bound
from langdit.sweep.schedules import about_variants, schedule_warnings
from langdit.text import listed
from langdit.version import __version__

_MOST_NAMED = 6


def on_failed_runs(findings: Findings) -> Iterator[str]:
    """Sentences that name the runs which diverged or failed, or whose bound cannot be right."""
    for status in ("diverged", "failed"):
        runs = findings.runs[findings.runs["status"] == status].to_dict("records")
        if names := [f"{findings.label(run['variant'])} seed {run['seed']}" for run in runs]:
            yield f"{listed(names, _MOST_NAMED)} {status}. A contrast leaves out the seeds that one of its sides lacks."
    rows = with_impossible_bound(findings.evaluations).to_dict("records")
    if names := list(dict.fromkeys(f"{findings.label(row['variant'])} seed {row['seed']}" for row in rows)):
        yield f"{listed(names, _MOST_NAMED)} gave a negative or infinite likelihood bound, which is left out."


def _unusual_runs(findings: Findings) -> Iterator[str]:
    metric = findings.metric
    for measurement in findings.with_unusual_runs:
        seeds = findings.unusual[measurement][metric]
        values = measurement.values[metric.name]
        own = [wording.run_figure(measurement, metric, seed) for seed in seeds]
        others = [wording.run_figure(measurement, metric, seed) for seed in values.drop(seeds).sort_values().index]
        name = measurement.variant.name
        step = "" if measurement is findings.measurements[name] else f" at step {measurement.step:,}"
        runs = listed([f"{findings.label(name)} seed {seed}" for seed in seeds])
        text = f"{runs} is an unusual run: its" if len(seeds) == 1 else f"{runs} are unusual runs: their"
        text += f" {metric.label}{step} is {listed(own)}"
        if others:  # With an even number of seeds in two camps, every run is far from the median.
            text += ", and the variant's other seeds gave "
            text += f"{others[0]} to {others[-1]}" if len(others) > _MOST_NAMED else listed(others)
        yield f"{text}. No run is dropped. Other variants may go as wrong at seeds that they have not met."


def _unexpected_steps(findings: Findings) -> Iterator[str]:
    unmoved = []
    unfinished = []
    for result in findings.all_comparisons:
        if findings.asked_step and result.steps and findings.asked_step not in result.steps.values():
            unmoved.append(
                f"{wording.title(findings, result.comparison)} (at {wording.step_text(findings, result.steps)})"
            )
        sides = [findings.variants[name] for name in result.steps]
        if len({side.train_steps for side in sides}) > 1:
            unfinished += [side.label for side in sides if result.steps[side.name] < side.train_steps]
    if unmoved:
        yield f"Step {findings.asked_step:,} cannot be read for {listed(unmoved, _MOST_NAMED)}."
    if names := list(dict.fromkeys(unfinished)):
        yield (
            f"Variants differ in length, so at a common step {listed(names, _MOST_NAMED)} "
            f"{'has' if len(names) == 1 else 'have'} not finished training. They are also compared each at its own end."
        )


def _outside_the_references(findings: Findings) -> Iterator[str]:
    metric = findings.metric
    beyond = []
    for measurement in findings.measurements.values():
        ours = formatting.natural(metric, measurement.estimates[metric.name].mean)
        references = [measurement.mean[f"{kind}_{metric.name}"] for kind in REFERENCES]
        if ours < min(references) or ours > max(references):
            beyond.append(measurement.variant.label)
    if beyond and metric.rewards_repetition:
        yield (
            f"The {metric.label} of {', '.join(beyond)} is not between real and shuffled text, "
            "so it may not measure quality there. Go by NELBO and entropy too."
        )


def _without_sampling_error(findings: Findings) -> Iterator[str]:
    metric = findings.metric
    lacking = []
    for result in findings.all_comparisons if findings.interval == "pooled" else ():
        contrast = result.headlines.get(metric.name)
        if contrast and contrast.estimate.n > 1 and math.isnan(contrast.sampling_se):
            scorers = {side.settings["scorer"] for side in contrast.sides.values()}
            if metric.rewards_repetition or (metric == TRANSITION_KL and scorers == {TRUTH}):
                lacking.append(wording.title(findings, result.comparison))
    if lacking:
        yield (
            f"These results lack samples, so no sampling error is allowed for in {listed(lacking, _MOST_NAMED)}. With "
            "the samples an interval can be wider, and a finding can differ. Load, export or pack results with them."
        )


def _other_code(findings: Findings) -> Iterator[str]:
    digests = wording.distinct_values(findings, "code_digest")
    if len(digests) > 1:
        yield f"These results come from {len(digests)} versions of the code. If a change bears on them, use --retrain."
    versions = wording.distinct_values(findings, "code_version")
    if set(versions) - {__version__}:
        yield f"These results were made by langdit {listed(versions)}, and are read by langdit {__version__}."


def _unlike_conditions(findings: Findings) -> Iterator[str]:
    # These columns exist only once a run has started, or has been evaluated.
    corpus = [column for column in map(str, findings.runs) if column.startswith("data.")]
    runs = findings.runs.reindex(columns=[*corpus, "data_checksum", "micro_batch", "device_name", "model.dropout"])
    evaluations = findings.evaluations.reindex(columns=["scorer", "scorer_revision", "protocol", "nelbo_estimator"])
    by_corpus = runs.groupby([runs[column].map(formatting.setting) for column in corpus])
    if (by_corpus["data_checksum"].nunique() > 1).any():
        yield "Runs on the same data set saw different tokens: it changed under its name. Pin data.revision."
    if (evaluations.groupby("scorer")["scorer_revision"].nunique() > 1).any():
        yield "The scorer's files differ between evaluations, so their GenPPLs may not be comparable."
    if evaluations["scorer"].nunique() > 1 or evaluations["protocol"].nunique() > 1:
        yield "Variants have different scorers or protocols. Their GenPPLs cannot be compared across those."
    if runs["micro_batch"].nunique() > 1 and (runs["model.dropout"] > 0).any():
        yield "Runs used different micro-batches, so they do not share their dropout masks."
    if (runs["device_name"].dropna() == "cpu").nunique() > 1:
        yield "Some runs trained on a CPU and some on a GPU, so they do not share their noise."
    if (evaluations["nelbo_estimator"] == 1).any():
        yield (
            "The NELBO is from the first estimator, whose noise can be larger than the differences in it. "
            "A scorer that wants a BOS, as Llama's does, got none."
        )


def _other_held_out_text(findings: Findings) -> Iterator[str]:
    evaluated = [each.variant for each in findings.measurements.values() if each.seeds]
    variants = [variant for variant in evaluated if variant.settings["data.source"] != MARKOV]
    if apart := [variant.label for variant in variants[1:] if texts_differ([variants[0], variant])]:
        yield (
            f"The held-out text of {listed(apart, _MOST_NAMED)} is not that of {variants[0].label}, so the NELBO and "
            "all else that rests on held-out rows is not contrasted between them. Give every variant one "
            "data.held_out, which retrains nothing."
        )


def _metrics_without_value(findings: Findings) -> Iterator[str]:
    rows = [row for own in findings.by_evaluation.values() for each in own for row in each.rows.to_dict("records")]
    for way, side in (("higher", "below"), ("lower", "above")):
        if runs := [f"{row['variant']} seed {row['seed']}" for row in rows if row.get(MISSING_TEMPERATURE) == way]:
            yield (
                f"No GenPPL at matched entropy for {', '.join(dict.fromkeys(runs))}: the entropy is {side} the target "
                f"at every temperature. Add a {way} one to eval.temperature."
            )
    for metric in findings.further_metrics:
        asking = [
            each for each in findings.measurements.values() if metric.name in each.variant.settings["eval.metrics"]
        ]
        lacking = [each.variant.name for each in asking if each.seeds and not each.estimates[metric.name].n]
        if lacking and metric.stage == "features":
            yield (
                f"{metric.label} has no value for {', '.join(lacking)}. It needs {FEWEST_COMPARED} samples or more, "
                "twice as many held-out rows as samples, and a step with all of eval.samples."
            )


def _unfinished_schedules(findings: Findings) -> Iterator[str]:
    read = [(name, each.step) for name, each in findings.measurements.items() if each.seeds]
    read += [side for result in findings.all_comparisons for side in result.steps.items()]
    readings = []
    for name, step in dict.fromkeys(read):
        variant = findings.variants[name]
        given = {key: value for key, value in variant.settings.items() if variant.comparable_value(key)}
        readings.append((variant.label, given, step))
    yield from schedule_warnings(readings)


def _stored_and_frozen_weights(findings: Findings) -> Iterator[str]:
    remarks = []
    for variant in findings.variants.values():
        row = variant.settings
        total = f"{int(row['parameters']):,}"
        own = []
        if variant.comparable_value("init_pin"):
            own.append(
                f"{int(row['loaded_parameters']):,} of {total} parameters are pretrained, from {row['init_origin']} "
                f"(checksum {row['init_pin'][7:15]}). Steps and FLOPs leave out that training. Every seed starts from "
                "those same weights, so no interval allows for the luck of the run that made them."
            )
            own.extend(row["init_warnings"])
        if row.get("frozen_parameters", 0) > 0:
            own.append(
                f"{int(row['frozen_parameters']):,} of {total} parameters are frozen, in "
                f"{formatting.setting(row['train.freeze'])}. They count as parameters, and FLOPs leave out what that "
                "saves in the network's backward pass."
            )
        remarks += [(variant.label, remark) for remark in own]
    yield from about_variants(remarks)


def warnings_for(findings: Findings) -> list[str]:
    """The reasons to read a sweep's findings with care."""
    found = [
        f"No run has been evaluated at step {planned:,}, so this shows step {read:,}."
        for planned, read in findings.unreached_steps.items()
    ]
    found += on_failed_runs(findings)
    found += _unusual_runs(findings)
    found += _unexpected_steps(findings)
    found += _unfinished_schedules(findings)
    found += _stored_and_frozen_weights(findings)
    found += tuning.search_warnings(findings)
    found += tuning.grid_warnings(findings)
    if findings.evaluations.empty and not findings.searches:
        found += [
            "Nothing has been evaluated under these settings. Give the --scale and --set that the sweep ran with."
        ]
    for check in (
        _outside_the_references,
        _without_sampling_error,
        _other_code,
        _unlike_conditions,
        _other_held_out_text,
        _metrics_without_value,
        outside.warnings,
    ):
        found += check(findings)
    return found

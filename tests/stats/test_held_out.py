"""What is contrasted where held-out rows differ, and sampling errors under a prompt and padding, on real runs."""

import json
import math
import shutil
from dataclasses import replace

import pytest
from scipy import stats

import langdit
from langdit.api.summary import summarise
from langdit.registry.metrics import AT_MATCHED_ENTROPY, METRICS, MMD
from langdit.stats.alignment import likelihood_for, why_incomparable
from langdit.stats.results import Results, describe_variants
from langdit.stats.sampling_error import sampling_error
from langdit.sweep.planner import Overrides, plan_sweeps
from langdit.workspace.token_files import TOKEN_COLUMNS
from langdit.workspace.workspace import Workspace
from tests.support import documents, langdit_here, run_here, write_sweep
from tests.synthetic import plant

BOTH = {"nelbo", "nelbo_byte"}
EXPECTED = {
    "separator": set(),
    "framing": set(),
    "length": {"nelbo_byte"},
    "tokenizer": {"nelbo_byte"},
    "both": set(),
    "same_tokens": BOTH,
    "other_training": BOTH,
}


@pytest.fixture(scope="module")
def swept(tmp_path_factory, scorer):
    folder = tmp_path_factory.mktemp("held-out")
    (folder / "edited.txt").write_text("\n".join(["only training sees this", *documents()[1:]]), encoding="utf-8")
    changes = {
        "separator": {"data.separator": "peace"},
        "framing": {"data.framing": True},
        "length": {"data.length": 12},
        "tokenizer": {"data.tokenizer": str(scorer)},
        "both": {"data.tokenizer": str(scorer), "data.separator": "peace"},
        "same_tokens": {"data.max_documents": 1000},
        "other_training": {"data.source": "edited.txt"},
    }
    variants = {name: {"from": "R1", "set": change} for name, change in changes.items()}
    sweep = write_sweep(folder, scorer, {"train.steps": 2, "eval.samples": 2, "eval.nfe": 1}, variants=variants)
    run_here(sweep, "--workspace", folder / "runs")
    return sweep


def forget_records(workspace):
    """Makes the evaluations like those of earlier releases."""
    for file in workspace.glob("trials/*/evaluations/*-[0-9a-f]*"):
        record = json.loads(file.read_text())
        del record["token_files"]
        file.write_text(json.dumps(record))


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize("has_token_files", [True, False])
def test_nelbos_are_contrasted_where_the_held_out_rows_are_the_same(is_recorded, has_token_files, swept, tmp_path):
    workspace = shutil.copytree(swept.parent / "runs", tmp_path / "runs")
    if not is_recorded:
        forget_records(workspace)
    if not has_token_files:
        shutil.rmtree(workspace / "data")
    (plan,) = plan_sweeps([str(swept)], Overrides())
    results = {each.comparison.variant: each for each in summarise(Workspace(workspace), plan).findings.comparisons}
    unknown = {} if is_recorded or has_token_files else {"other_training": set()}
    assert {name: BOTH & set(each.headlines) for name, each in results.items()} == EXPECTED | unknown
    assert all("gen_ppl" in each.headlines for each in results.values())
    assert results["separator"].obstacles["nelbo"] == "held_out_text"


def test_token_files_that_were_made_anew_do_not_speak_for_a_stored_run(swept, tmp_path):
    workspace = shutil.copytree(swept.parent / "runs", tmp_path / "runs")
    forget_records(workspace)
    for file in workspace.glob("data/*/manifest.json"):
        manifest = json.loads(file.read_text())
        manifest["files"]["held_out.bin"] = "all the same"
        file.write_text(json.dumps(manifest))
    assert langdit.analysis.load(workspace).runs["held_out_checksum"].isna().all()


@pytest.fixture(scope="module")
def exported(swept):
    out = swept.parent / "export"
    assert langdit_here("export", swept, "--workspace", swept.parent / "runs", "--out", out)[0] == 0
    return describe_variants(langdit.analysis.load(out).runs)


@pytest.mark.parametrize(
    ("metric", "settings", "rests_on_them"),
    [
        (METRICS["ode_bound"], {}, True),
        (MMD, {}, True),
        (next(iter(AT_MATCHED_ENTROPY)), {}, True),
        (next(iter(AT_MATCHED_ENTROPY)), {"report.entropy": 2.0}, False),
        (METRICS["gen_ppl"], {"eval.prompt_tokens": 2}, True),
        (METRICS["gen_ppl"], {}, False),
    ],
)
def test_so_is_all_that_rests_on_them_in_an_export_too(metric, settings, rests_on_them, exported):
    variants = {name: replace(each, settings={**each.settings, **settings}) for name, each in exported.items()}
    withheld = {name for name, each in variants.items() if why_incomparable([each, variants["R1"]], metric)}
    other_rows = {name for name, contrasted in EXPECTED.items() if contrasted != BOTH}
    other_tokenizers = set() if metric.across_tokenizers else {"tokenizer", "both"}
    assert withheld == (other_rows if rests_on_them else other_tokenizers)


def test_lengths_are_ranked_by_the_byte(exported):
    assert likelihood_for([exported["R1"], exported["length"]]).name == "nelbo_byte"


def test_a_seed_that_is_not_evaluated_does_not_make_rows_differ(exported):
    def with_waiting_seed(variant):
        waiting = variant.runs[1] | dict.fromkeys([*TOKEN_COLUMNS, "data_checksum"])
        return replace(variant, seeds=frozenset([1, 2]), runs={1: variant.runs[1], 2: waiting})

    sides = [with_waiting_seed(exported[name]) for name in ("R1", "other_training")]
    assert why_incomparable(sides, METRICS["nelbo"]) is None


def test_other_rows_of_the_same_text_widen_the_interval_at_any_number_of_seeds(tmp_path):
    """The seeds agree exactly, and each side's rows leave it uncertain by 0.03."""
    (tmp_path / "sweep.yaml").write_text("scale: smoke\nseeds: [1, 2, 3]\nladder: {R1: {}, R2: {data.length: 12}}")

    def truth(run, *_):
        return {"y": 3, "nelbo_byte": 3 + run.rung / 20, "nelbo_byte_se": 0.03}

    findings = summarise(*plant(tmp_path / "runs", tmp_path / "sweep.yaml", truth)).findings
    contrast = findings.comparisons[0].headlines["nelbo_byte"]
    assert contrast.estimate.half_width == pytest.approx(stats.t.ppf(0.975, 2) * math.hypot(0.03, 0.03))
    assert contrast.finding == "open"


def test_sampling_errors_leave_out_the_prompt_and_padding_as_the_metrics_do(tmp_path, scorer, workspace):
    settings = {"train.steps": 2, "model.vocab_rows": 500, "data.length": 24, "eval.prompt_tokens": 9}
    run_here(write_sweep(tmp_path, scorer, settings))
    runs, _, evaluations, samples = langdit.analysis.load(workspace)
    generated = [[token for token in ids[9:] if token < 257] for ids in samples["token_ids"]]
    assert sum(map(len, generated)) < 15 * len(samples)
    entropies = [stats.entropy([ids.count(token) for token in set(ids)]) for ids in generated]

    def error(runs):
        results = Results(runs, evaluations, read_samples=lambda *_: samples.to_dict("records"))
        return sampling_error(results, {"R1": 1}, {"R1": results.measurement("R1")}, METRICS["entropy"], [1])

    assert error(runs) == pytest.approx(stats.sem(entropies))
    forget_records(workspace)
    assert error(langdit.analysis.load(workspace).runs) == pytest.approx(stats.sem(entropies))
    assert math.isnan(error(runs.drop(columns=list(TOKEN_COLUMNS))))

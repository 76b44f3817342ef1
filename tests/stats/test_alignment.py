"""Which evaluations a contrast reads, on made-up results."""

import pytest
import yaml

from langdit.api.summary import summarise
from langdit.report.warnings import warnings_for
from langdit.stats.contrasts import compute_contrasts
from langdit.stats.findings import compute_findings
from langdit.stats.intervals import holm
from langdit.stats.results import Results
from tests.support import AUTOREGRESSIVE, MASKED, PLAID, langdit_here
from tests.synthetic import plant, table_of


def summary(tmp_path, changes, settings=None, **keys):
    """Each change against R1. ln GenPPL is 3 − nfe/100, less 0.01 at depth 5, plus a little that depends on the run."""
    variants = {name: {"from": "R1", "set": change} for name, change in changes.items()}
    sweep = {"scale": "smoke", "seeds": [1, 2, 3], "set": settings or {}, "ladder": {"R1": {}}, "variants": variants}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep | keys, sort_keys=False))

    def truth(run, seed, step, evaluation):
        bound = {"ode_bound": 2.0} if evaluation.ode_rows else {}
        effect = evaluation.nfe / 100 + 0.01 * (run.settings["model.depth"] == 5)
        return {"y": 3 - effect + int(run.run_id[:2], 16) / 1e5, **bound}

    return summarise(*plant(tmp_path / "runs", tmp_path / "sweep.yaml", truth))


def rows(found, metric="gen_ppl_byte"):
    return found.contrasts[found.contrasts["metric"] == metric]


def test_across_formulations_each_side_has_its_own_budget(tmp_path):
    changes = {"ar": AUTOREGRESSIVE, "masked": MASKED | {"eval.nfe": 20}, "plaid": PLAID, "fewer": {"eval.nfe": 2}}
    found = summary(tmp_path, changes, {"eval.nfe": [8, 4]})
    headline = rows(found).query("headline")
    others = rows(found).query("not headline")
    columns = ["variant", "nfe", "baseline_nfe"]
    assert headline[columns].to_numpy().tolist() == [["ar", 32, 8], ["masked", 20, 8], ["plaid", 8, 8]]
    assert others[columns].to_numpy().tolist() == [["ar", 32, 4], ["masked", 20, 4], ["plaid", 4, 4]]
    assert headline["estimate"].tolist() == pytest.approx([-0.24, -0.12, 0], abs=0.003)
    for family in (headline, others):
        assert family["p_holm"].tolist() == holm(family["p"].tolist())
    controls = table_of(found, "controls").to_frame().set_index("Variant")
    assert controls.loc["ar", "Calls"] == "32 vs 8"
    assert " vs " in controls.loc["ar", "Sampling FLOPs"]
    assert controls.loc["fewer", "Finding"] == "no common evaluation or seed"


@pytest.mark.parametrize("setting", ["eval.nfe", "eval.nelbo_rows", "eval.ode_rows"])
def test_each_value_of_an_evaluations_grid_is_corrected_apart(setting, tmp_path):
    changes = {"R2": {"model.norm": "rms"}, "deep": {"model.depth": 5}}
    found = rows(summary(tmp_path, changes, grid={setting: [2, 3, 4]}))
    found = found[found["family"] == "control"]
    assert found.groupby("grid").size().tolist() == [2, 2, 2]
    for _, family in found.groupby("grid"):
        assert family["p_holm"].tolist() == holm(family["p"].tolist())
    assert found["p_holm"].tolist() != holm(found["p"].tolist())


def test_a_setting_of_one_side_removes_only_its_own_metric(tmp_path):
    changes = {"plaid": PLAID, "R2": {"model.norm": "rms"}, "rows": {"model.depth": 3, "eval.nelbo_rows": 8}}
    changes["steps"] = {"model.depth": 1, "eval.ode_steps": 3}
    found = summary(tmp_path, changes, {"eval.ode_rows": 4})
    assert list(rows(found)["variant"]) == list(changes)
    assert list(rows(found, "nelbo")["variant"]) == ["plaid", "R2", "steps"]
    assert list(rows(found, "ode_bound")["variant"]) == ["R2", "rows"]


def test_a_nelbo_from_the_first_estimator_is_warned_of_and_not_contrasted_with_todays(tmp_path):
    found = summary(tmp_path, {"deep": {"model.depth": 5}, "R2": {"model.norm": "rms"}})
    evaluations = found.findings.evaluations.copy()
    evaluations.loc[evaluations["variant"] == "deep", "nelbo_estimator"] = 1
    results = Results(found.findings.runs, evaluations, found.plan.comparisons)
    findings = compute_findings(results, compute_contrasts(results))
    assert [each.comparison.variant for each in findings.headlines] == ["deep", "R2"]
    assert [each.comparison.variant for each in findings.contrasts if each.metric.name == "nelbo"] == ["R2"]
    assert "from the first estimator" in " ".join(warnings_for(findings))
    assert "from the first estimator" not in " ".join(found.warnings)


def test_a_sampler_is_a_change_to_test_or_a_protocol_to_share(tmp_path):
    columns = ["sampler", "baseline_sampler"]
    assert rows(summary(tmp_path, {"heun": {"eval.sampler": "heun"}}))[columns].to_numpy().tolist() == [
        ["heun", "euler"]
    ]
    shared = summary(tmp_path, {"plaid": PLAID, "ar": AUTOREGRESSIVE}, {"eval.sampler": ["heun", "ddpm"]})
    assert rows(shared)[columns].to_numpy().tolist() == [
        ["heun", "heun"],
        ["ddpm", "ddpm"],
        ["own", "heun"],
        ["own", "ddpm"],
    ]


def test_metrics_a_token_are_not_contrasted_across_tokenizers(tmp_path, scorer):
    found = summary(tmp_path, {"bpe": {"data.tokenizer": str(scorer)}}, {"report.metric": "nelbo"})
    assert set(found.contrasts["metric"]) == {"gen_ppl", "gen_ppl_byte"}
    assert "the tokenizers differ" in table_of(found, "controls").to_markdown()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("set: {formulation.name: plaid, eval.ode_rows: 2}\nladder: {a: {}}", ":1: in a, the ODE bound is LangFlow's"),
        ("ladder:\n  a: {}\n  b: {formulation.name: masked, eval.sampler: heun}", ":3: in b, eval.sampler"),
        (
            "ladder:\n  a: {formulation.name: masked}\n  b: {model.cond_factor: 2}",
            ":3: in b, model.cond_factor does not",
        ),
        ("ladder: {a: {eval.sampler: huen}}", "Did you mean 'heun'?"),
        ("ladder: {a: {eval.metrics: [entrpy]}}", "Did you mean 'entropy'?"),
        ("ladder: {a: {report.metric: nelob}}", "Did you mean 'nelbo'?"),
        ("ladder: {a: {train.optimizer: muon, train.optimizer_options.rl: 1}}", "'train.optimizer_options.lr'?"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(text, expected, tmp_path, workspace):
    (tmp_path / "sweep.yaml").write_text(text)
    code, _, errors = langdit_here("sweep", "plan", tmp_path / "sweep.yaml")
    assert code == 2
    assert expected in errors

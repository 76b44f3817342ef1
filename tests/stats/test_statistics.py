"""Contrasts, steps and best values, on made-up results whose answers are known."""

import math

import numpy as np
import pytest
from scipy import stats

from langdit.analysis import ladder_table, load
from langdit.api.summary import summarise
from langdit.errors import InputError
from langdit.stats.intervals import estimate, holm
from tests.synthetic import noise, plant, run_of, table_of

FACTORS = {
    "norm": ("model.norm", "rms"),
    "width": ("model.cond_factor", 2),
    "detach": ("shortcut.detach", True),
    "calibration": ("shortcut.calibration", "noise"),
}


def rows_of(summary, metric="gen_ppl_byte"):
    return summary.contrasts[summary.contrasts["metric"] == metric]


def test_with_no_effect_intervals_cover_zero_95_percent_of_the_time():
    results = [estimate(values) for values in np.random.default_rng(0).normal(size=(6000, 3))]
    assert np.mean([result.low <= 0 <= result.high for result in results]) == pytest.approx(0.95, abs=0.008)


def test_the_contrasts_have_one_column_that_judges_them(tmp_path):
    columns = summarise(*plant(tmp_path, "ladder", lambda *_: 3, scale="smoke", only="R1,R2")).contrasts.columns
    assert set(columns) & {"finding", "verdict", "seeds_needed"} == {"finding"}


def test_holm_on_a_worked_example():
    assert holm([0.01, 0.04, math.nan, 0.03, 0.005]) == pytest.approx([0.03, 0.06, math.nan, 0.06, 0.02], nan_ok=True)
    assert holm([0.6, 0.9]) == [1, 1]


def test_planted_effects_and_an_interaction_are_recovered(tmp_path):
    def truth(run, seed, step, evaluation):
        code = {factor: 1 if run.settings[key] == on else -1 for factor, (key, on) in FACTORS.items()}
        planted = -0.10 * code["norm"] + 0.04 * code["width"] - 0.06 * code["detach"] * code["calibration"]
        return 3 + planted / 2 + noise(seed, scale=0.5) + noise(run.variant, seed)

    summary = summarise(*plant(tmp_path, "crossing", truth, scale="smoke", seeds="1,2,3,4,5"))
    effects = rows_of(summary).set_index("variant")
    planted = {"norm": -0.10, "width": 0.04, "detach × calibration": -0.06}
    assert len(effects) == 15
    assert effects["estimate"].to_dict() == pytest.approx(dict.fromkeys(effects.index, 0) | planted, abs=0.002)
    assert set(effects.query("p_holm < 0.05").index) == set(planted)
    resolved = effects.loc[effects["finding"].isin(["lower", "higher"]), "finding"]
    assert resolved.to_dict() == {"norm": "lower", "width": "higher", "detach × calibration": "lower"}
    assert (
        table_of(summary, "effects")
        .rows[0]["GenPPL/byte"]
        .startswith(f"{100 * math.expm1(effects['estimate']['norm']):+.1f}% [")
    )


def test_contrasts_equal_scipys_over_the_seeds_that_both_sides_have(tmp_path):
    def y(name, seed):
        if (name, seed) in {("R3", 2), ("R5", 1), ("R5", 2), ("R5", 3)}:
            return None
        return 3 - 0.02 * int(name[1]) + noise(name, seed, scale=0.01)

    summary = summarise(
        *plant(tmp_path, "ladder", lambda run, seed, *_: y(run.variant, seed), scale="smoke", seeds="1,2,3,4")
    )
    rows = rows_of(summary)
    assert rows["n"].tolist() == [4, 3, 3, 1, 1, 4, 4]
    for row in rows.itertuples():
        pairs = [(y(row.variant, seed), y(row.baseline, seed)) for seed in (1, 2, 3, 4)]
        upper, lower = np.array([pair for pair in pairs if None not in pair]).T
        assert row.estimate == pytest.approx((upper - lower).mean())
        if row.n == 1:
            assert np.isnan([row.ci_low, row.ci_high, row.p, row.p_holm]).all()
        else:
            test = stats.ttest_rel(upper, lower)
            assert [row.ci_low, row.ci_high, row.p] == pytest.approx([*test.confidence_interval(), test.pvalue])
    adjacent = rows[rows["family"] == "ladder"]
    total = rows.iloc[-1]
    assert adjacent["p_holm"].min() == pytest.approx(4 * adjacent["p"].min())
    assert total["family"] == "total"
    assert total["p_holm"] == total["p"]
    first = table_of(summary, "table4").rows[0]
    assert first["GenPPL/byte"].startswith(f"{stats.gmean([math.exp(y('R1', seed)) for seed in (1, 2, 3, 4)]):.2f} [")
    assert [(row["Variant"], row["Seed"]) for row in table_of(summary, "missing").rows] == [
        ("R5", "1"),
        ("R3", "2"),
        ("R5", "2"),
        ("R5", "3"),
    ]


def test_steps_and_protocols_are_never_pooled(tmp_path):
    def truth(run, seed, step, evaluation):
        if step == 2000 and (run.variant, seed) != ("R1", 42):
            return None
        return 3 + (run.variant == "R2") * (step / 1e4 + evaluation.nfe / 100 + (evaluation.protocol == "mdlm"))

    plant(tmp_path, "ladder", truth, only="R1,R2", assignments=["eval.protocol=mdlm"])
    planted = plant(tmp_path, "ladder", truth, only="R1,R2", assignments=["eval.nfe=8,4"])
    latest = summarise(*planted)
    assert latest.contrasts.empty
    assert [row["Seeds"] for row in table_of(latest, "table4").rows] == ["1 of 3", "0 of 3"]
    earlier = rows_of(summarise(*planted, step=1000))
    assert earlier[["step", "nfe", "protocol", "headline"]].to_numpy().tolist() == [
        [1000, 8, "paper", True],
        [1000, 4, "paper", False],
    ]
    assert earlier["estimate"].tolist() == pytest.approx([0.18, 0.14])
    with pytest.raises(InputError, match="500, 1000, 2000"):
        summarise(*planted, step=7)


def test_a_flop_matched_contrast_shows_both_steps(tmp_path):
    workspace, plan = plant(tmp_path, "matched", lambda run, seed, step, _: step / 1e3)
    steps = plan.variants["R1-equal-flops"].settings["train.steps"]
    row = rows_of(summarise(workspace, plan)).set_index(["variant", "baseline"]).loc["R1-equal-flops", "R7"]
    assert row["step"] == steps
    assert row["baseline_step"] == 2000
    assert row["estimate"] == pytest.approx(steps / 1e3 - 2)
    assert steps != 2000


def test_the_best_grid_value_goes_by_nelbo_on_common_seeds_and_not_by_genppl(tmp_path):
    def truth(run, seed, *_):
        rate = run.settings["train.lr"]
        if (rate, seed) == (5e-3, 43) or (run.base_variant, rate) == ("R3", 1e-3):
            return None
        return {"y": 3 + 100 * rate, "nelbo": 12 - 100 * rate - 9 * (seed == 43)}

    (tmp_path / "grid.yaml").write_text("ladder: ladder\ngrid: {train.lr: [3e-4, 1e-3, 5e-3]}")
    workspace, plan = plant(tmp_path / "runs", tmp_path / "grid.yaml", truth, scale="smoke", only="R1,R2,R3")
    workspace.find_run(run_of(plan, "R2,lr=0.005", 43)).update_state(diverged_at=1)
    summary = summarise(workspace, plan)
    assert [row["Best value"] for row in table_of(summary, "best").rows] == ["lr=0.005", "lr=0.001"]
    assert sum(table.name.startswith("table4") for table in summary.tables) == 3
    assert rows_of(summary)[["family", "variant", "baseline"]].iloc[-1].tolist() == [
        "tuned",
        "R2,lr=0.001",
        "R1,lr=0.005",
    ]


def test_a_grid_over_the_budget_reads_each_value_at_its_own_end(tmp_path):
    (tmp_path / "grid.yaml").write_text("ladder: {A: {}, B: {model.depth: 3}}\ngrid: {train.steps: [1000, 3000]}")
    summary = summarise(
        *plant(tmp_path / "runs", tmp_path / "grid.yaml", lambda v, s, step, e: {"y": 3, "nelbo": 1 / step})
    )
    assert [table.title[:25] for table in summary.tables[:2]] == [
        "The ladder at step 1,000,",
        "The ladder at step 3,000,",
    ]
    assert [row["Best value"] for row in table_of(summary, "best").rows] == ["steps=3000"] * 2


def test_table_4_never_takes_a_figure_from_another_protocol(tmp_path):
    def truth(run, seed, step, evaluation):
        return None if evaluation.nfe == 64 else 3 + 0.1 * run.rung - (evaluation.self_cond == "weighted")

    unfinished = summarise(*plant(tmp_path / "a", "ladder", truth, scale="smoke", assignments=["eval.nfe=64,8"]))
    assert {row["Total"] for row in table_of(unfinished, "table4").rows[1:]} == {"–"}
    plant(tmp_path / "b", "ladder", truth, scale="smoke")
    plant(tmp_path / "b", "ladder", truth, scale="smoke", only="R7", assignments=["eval.self_cond=weighted"])
    assert ladder_table(load(tmp_path / "b")).rows[-1]["Vs rung before"].startswith("+10.5%")


def test_table_3_puts_published_figures_beside_the_papers_own_runs(tmp_path):
    planted = plant(
        tmp_path, "extended", lambda *_: 3, scale="paper", seeds="1", assignments=["eval.temperature=1,0.9"]
    )
    shown = [
        (row["Variant"][0], row["NFE"], row["Published (GenPPL/token)"])
        for row in table_of(summarise(*planted), "table3").rows
        if "Published (GenPPL/token)" in row
    ]
    assert shown == [("l", "128", "44.72"), ("l", "1,024", "21.72"), ("p", "128", "27.51"), ("p", "1,024", "11.33")]


def test_flags_and_warnings(tmp_path):
    planted = {
        "R1": {"y": 3},
        "R2": {"y": 2, "entropy": 2.0},
        "R3": {"y": 1, "entropy": 2.0, "repetition": 0.3},
        "R4": {"y": 2, "entropy": 1.0, "code_digest": "b"},
    }
    summary = summarise(
        *plant(tmp_path, "ladder", lambda run, *_: planted[run.variant], scale="smoke", only="R1,R2,R3,R4")
    )
    assert rows_of(summary)["flag"].tolist() == ["lower entropy (-1)", "more repetition (+0.3)", ""]
    assert "of R3 is not between real and shuffled" in summary.warnings[0]
    assert "2 versions of the code" in summary.warnings[1]


@pytest.mark.parametrize(
    ("options", "where"),
    [
        ({"scale": "paper"}, ["table4"]),
        ({"scale": "paper", "assignments": ["train.batch=8"]}, ["published"]),
        ({"scale": "paper", "assignments": ["eval.temperature=0.9"]}, ["published"]),
        ({"scale": "smoke"}, []),
    ],
)
def test_published_figures_stand_beside_ours_or_apart_or_nowhere(options, where, tmp_path):
    def truth(run, seed, step, _):
        return math.log(1.1 * 87.48) if step in (40, 50_000) else None

    summary = summarise(*plant(tmp_path, "ladder", truth, seeds="42", **options))
    assert [table.name for table in summary.tables if "87.48" in table.to_markdown()] == where
    if where == ["table4"]:
        frame = table_of(summary, "table4").to_frame()
        assert frame["Published (GenPPL/token)"].tolist() == ["87.48", "84.41", "", "80.74", "", "74.03", "61.73"]
        assert frame["Ours vs published"][0] == "+10.0%"


def test_a_plugin_under_a_built_in_name_is_not_the_papers_model(tmp_path):
    norm = "plugins.norm('rms')(lambda spec: torch.nn.LayerNorm(spec.model.width))"
    (tmp_path / "mine.py").write_text(f"import torch\nfrom langdit import plugins\n{norm}\n")
    (tmp_path / "sweep.yaml").write_text("plugins: [mine.py]\nladder: {R1: {}, R2: {model.norm: rms}}")
    options = {"scale": "paper", "seeds": "42", "assignments": ["train.stop_at=50k"]}

    summary = summarise(*plant(tmp_path / "runs", tmp_path / "sweep.yaml", lambda *_: 4, **options))

    assert table_of(summary, "table4").to_frame()["Published (GenPPL/token)"].tolist() == ["87.48", ""]

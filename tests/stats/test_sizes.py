"""Every variant at several sizes."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from langdit.api.summary import summarise
from langdit.stats.intervals import holm
from langdit.sweep.planner import Overrides, plan_sweeps
from tests.support import langdit_here
from tests.synthetic import noise, plant, table_of

SIZES = "sizes: {s: {model.width: 50%}, m: {}, l: {model.width: 128, model.depth: 200%}}\n"


@pytest.mark.parametrize(("scale", "width", "heads"), [("laptop", 32, 2), ("gpu", 384, 6), ("paper", 768, 12)])
def test_the_shipped_sizes_follow_the_scale_and_reuse_the_ladders_runs(scale, width, heads):
    sizes, ladder = plan_sweeps(["sizes", "ladder"], Overrides(scale=scale))
    runs = list(sizes.variants.values())
    shapes = [(run.settings["model.width"], run.settings["model.heads"]) for run in runs if run.base_variant == "R7"]
    assert shapes == [(width // 2, heads // 2), (width, heads), (2 * width, 2 * heads)]
    assert [run.variant_key for run in runs[2:4]] == [ladder.variants[name].variant_key for name in ("R1", "R7")]


def y(run, seed):
    """R2's gain grows with the width."""
    return 3 - 0.05 * (run.rung > 1) * math.log(run.settings["model.width"]) + noise(run.variant, seed)


def test_contrasts_stay_within_a_size_and_the_trend_is_fitted_per_seed(tmp_path, workspace):
    (tmp_path / "sweep.yaml").write_text(f"ladder: ladder\nscale: smoke\n{SIZES}")
    opened, plan = plant(workspace, tmp_path / "sweep.yaml", lambda run, seed, *_: y(run, seed))
    out = tmp_path / "out"
    assert langdit_here("report", tmp_path / "sweep.yaml", "--out", out)[0] == 0
    rungs = pd.read_csv(out / "contrasts.csv").query("metric == 'gen_ppl_byte' and family == 'ladder'")
    assert rungs.groupby("size").size().to_dict() == {"s": 6, "m": 6, "l": 6}
    for size, family in rungs.groupby("size"):
        assert family["baseline"].str.endswith(f",size={size}").all()
        assert family["pooled_df"].max() == pytest.approx(5)
        for prefix in ("", "pooled_"):
            assert family[f"{prefix}p_holm"].tolist() == pytest.approx(holm(family[f"{prefix}p"].tolist()))

    first, second = ([each for each in plan.variants.values() if each.rung == rung] for rung in (1, 2))
    x = np.log([each.parameters for each in first])
    differences = ([y(b, seed) - y(a, seed) for a, b in zip(first, second, strict=True)] for seed in plan.seeds)
    test = stats.ttest_1samp([stats.linregress(x, each).slope for each in differences], 0)
    trends = pd.read_csv(out / "tables" / "trends.csv").query("metric == 'gen_ppl_byte' and family == 'ladder'")
    assert trends.iloc[0][["ci_low", "ci_high", "p"]].tolist() == pytest.approx(
        [*test.confidence_interval(), test.pvalue]
    )
    assert trends["finding"].tolist() == ["falls", *["open"] * 5]
    low = math.expm1(math.log(2) * test.confidence_interval().low)
    assert any(
        "R2 vs R1 gets better with size" in text and f"[{low:+.1%}" in text
        for text in summarise(opened, plan).sentences
    )
    assert (out / "figures" / "sweep-sizes.png").exists()


def test_a_seed_that_lacks_a_size_has_no_trend(tmp_path):
    def truth(run, seed, *_):
        return None if (run.variant, seed) == ("R7,size=large", 43) else y(run, seed)

    assert set(summarise(*plant(tmp_path, "sizes", truth, scale="smoke")).trends["n"]) == {2}


def test_every_trend_is_accounted_for_and_says_where_it_is_read(tmp_path):
    def truth(run, seed, *_):
        lost = run.variant == "R7,size=l" and seed > 42
        return None if lost else 0.05 * run.rung * math.log(run.settings["model.width"]) + noise(run.variant, seed)

    longer = SIZES.replace("model.depth", "train.steps")
    (tmp_path / "sweep.yaml").write_text(f"ladder: ladder\nscale: smoke\n{longer}")
    sentences = summarise(*plant(tmp_path / "runs", tmp_path / "sweep.yaml", truth)).sentences
    *_, told, others, lacking = (text for text in sentences if "multiplier" not in text)
    assert "gets worse with size" in told
    assert "The sizes are read at different steps (40; 80)" in told
    assert others == "The other trends with size, by finding: rises: 1."
    assert lacking.startswith("No interval for 2 of the 7 trend(s)")


def test_a_size_is_never_a_best_value(tmp_path):
    def truth(run, *_):
        return {"y": 3, "nelbo": abs(run.settings["model.width"] * run.settings["train.lr"] - 3.2)}

    text = "scale: smoke\nladder: {A: {}, B: {model.norm: rms}}\nsizes: {s: {model.width: 16}, m: {}}\n"
    (tmp_path / "sweep.yaml").write_text(text)
    assert "best" not in [
        each.name for each in summarise(*plant(tmp_path / "a", tmp_path / "sweep.yaml", truth)).tables
    ]
    (tmp_path / "sweep.yaml").write_text(text + "grid: {train.lr: [0.1, 0.2]}")
    summary = summarise(*plant(tmp_path / "b", tmp_path / "sweep.yaml", truth))
    assert [row["Best value"] for row in table_of(summary, "best").rows] == ["size=s,lr=0.2", "size=m,lr=0.1"] * 2
    assert set(summary.contrasts.query("family == 'tuned'")["baseline"]) == {"A,size=s,lr=0.2", "A,size=m,lr=0.1"}


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("grid: {model: [{width: 32, depth: 2}, {width: 64, depth: 4}]}", [], ":2: grid: model lists groups"),
        ("sizes: {a: {}, b: {model.width: 100%}}", [], ":2: sizes: b gives the same runs as a"),
        ("sizes: {a: 32}", [], ":2: the size a needs settings"),
        ("sizes: [a, b]", [], ":2: sizes: expected settings"),
        ("sizes: {a: {model.widht: 8}}", [], ":2: unknown setting 'model.widht'"),
        ("sizes: {a: {model.width: 30}}", [], ":2: in R1, model.heads (2) must divide"),
        ("sizes: {a: {model.depth: 1}}\nrungs: {R8: {model.depth: 3}}", [], "R8 also sets model.depth"),
        ("sizes: {a: {model.depth: 1}}\ngrid: {model.depth: [2, 3]}", [], ":3: grid: the size a also sets"),
        ("sizes: {a: {model.depth: 1}}", ["--set", "model.depth=3"], "--set model.depth: the size a also sets it"),
        ("grid: {train.lr: [1, 2]}", ["--set", "train.lr=3"], "--set train.lr: the grid also sets it"),
        ("labels: {R9: Nine}", [], ":2: labels: there is no variant 'R9'"),
        ("labels: {R2: R3}", [], ":2: labels: two variants would be called 'R3'"),
        ("until: {within: 3%, max_seed: 4}", [], ":2: unknown key 'max_seed'. Did you mean 'max_seeds'?"),
        ("until: {max_seeds: 4}", [], ":2: until.within"),
        ("until: {within: 3}", [], "write 3%"),
        ("", ["--within", "narrow"], "--within narrow: expected a percentage"),
        ("", ["--within", "0%"], "--within 0%: expected a percentage"),
        ("", ["--set", "report.margin=2"], "write 2%"),
        (
            "variants: {alone: {from: R1, compare: false, set: {model.depth: 3}}}",
            ["--within", "3%"],
            "compares nothing",
        ),
    ],
)
def test_a_slip_is_refused_at_its_line(text, flags, expected, tmp_path, workspace):
    (tmp_path / "sweep.yaml").write_text(f"ladder: ladder\n{text}")
    code, _, errors = langdit_here("sweep", "plan", tmp_path / "sweep.yaml", *flags)
    assert code == 2
    assert expected in errors

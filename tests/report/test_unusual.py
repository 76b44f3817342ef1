"""An unusual run is named in every output, and never dropped."""

import math

import pandas as pd
import pytest

from langdit.api.result import Result
from langdit.api.summary import summarise
from langdit.report.figures.effects import headline_forest
from langdit.report.terminal import print_summary
from langdit.report.writer import write_report
from langdit.stats.unusual import typical_gap, unusual_seeds
from tests.stats import simulation
from tests.synthetic import noise, plant

FIRST_RUNGS = {"R1": {42: 30.0, 43: 42.7, 44: 28.7}, "R2": {42: 29.4, 43: 29.0, 44: 29.274}}
WARNING = "R1 seed 43 is an unusual run: its GenPPL/byte is 42.70, and the variant's other seeds gave 28.70 and 30.00."
SEED_BY_SEED = "lower at 2 of 3 seeds, with a median difference of -2.0%"


def one_bad_run(run, seed, *_):
    if run.variant in FIRST_RUNGS:
        return math.log(FIRST_RUNGS[run.variant][seed])
    return math.log(29) - 0.1 * (run.rung == 7) + noise(run.variant, seed, scale=0.01)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return plant(tmp_path_factory.mktemp("runs"), "ladder", one_bad_run, scale="smoke")


@pytest.fixture(scope="module")
def summary(planted):
    return summarise(*planted)


@pytest.fixture(scope="module")
def report(planted, summary, tmp_path_factory):
    return write_report(planted[0], [summary], tmp_path_factory.mktemp("report")).parent


def test_the_run_is_kept_and_spoils_no_other_rung(summary):
    rows = summary.contrasts.query("metric == 'gen_ppl_byte' and family == 'ladder'").set_index("variant")
    assert rows.loc["R2", "n"] == 3
    assert rows.loc["R2", "estimate"] == pytest.approx(math.log(29.4 * 29 * 29.274 / (30 * 42.7 * 28.7)) / 3)
    assert rows.loc["R2", "seeds_lower"] == 2
    assert rows.loc["R2", "median"] == pytest.approx(math.log(0.98))
    assert rows["unusual_runs"].tolist() == ["R1 seed 43", "", "", "", "", ""]
    assert rows.loc["R7", "finding"] == "lower"


def test_a_run_with_two_names_is_one_unusual_run(tmp_path):
    (tmp_path / "sweep.yaml").write_text(
        "ladder: ladder\nvariants: {again: {from: R1, set: {eval.nelbo_rows: 9}, versus: R3}}"
    )

    def truth(run, seed, *_):
        return one_bad_run(run.model_copy(update={"variant": run.variant.replace("again", "R1")}), seed)

    summary = summarise(*plant(tmp_path / "runs", tmp_path / "sweep.yaml", truth, scale="smoke"))
    assert len([warning for warning in summary.warnings if "unusual" in warning]) == 1
    assert "The unusual run R1 seed 43 (42.70) enters 2 of" in " ".join(summary.sentences)


@pytest.mark.slow
def test_every_output_names_it_and_gives_its_contrasts_seed_by_seed(planted, summary, report, capsys):
    print_summary(summary)
    result = Result(planted[0], "study", [summary], [])
    files = ["report.html", "tables.md", "tables.tex", "tables/ladder-table4.md", "tables/ladder-compact.tex"]
    for text in (capsys.readouterr().out, repr(result), *((report / name).read_text() for name in files)):
        plain = " ".join(text.split()).replace("&#39;", "'").replace("\\%", "%")
        assert WARNING in plain
        assert SEED_BY_SEED in plain
    assert pd.read_csv(report / "tables" / "seeds.csv")["unusual"].equals(summary.seeds["unusual"])


def test_the_findings_name_it_with_its_figure(summary):
    assert summary.sentences[-1].startswith("The unusual run R1 seed 43 (42.70) enters 2 of the 7 comparisons.")
    assert summary.sentences[-1].endswith(f"R2 against R1 is {SEED_BY_SEED}.")
    assert summary.warnings[0].startswith(WARNING)
    assert "did not meet" in summary.overview.notes[-1]


def test_the_table_of_seeds_has_every_run_in_the_metrics_own_unit(summary):
    seeds = summary.seeds
    headline = seeds.query("metric == 'gen_ppl_byte'")
    assert list(seeds)[:5] == ["variant", "seed", "metric", "value", "unusual"]
    assert len(headline) == 21
    assert headline.query("variant == 'R1'")["value"].tolist() == pytest.approx([30, 42.7, 28.7])
    assert headline.query("unusual")[["variant", "seed"]].values.tolist() == [["R1", 43]]
    assert not seeds.query("metric == 'nelbo'")["unusual"].any()


def test_the_forest_plot_draws_each_seed(summary):
    sound, unusual = headline_forest(summary.findings).axes[0].collections[2:4]
    assert sound.get_offsets()[:, 0].tolist() == pytest.approx([-2, 2])
    assert unusual.get_offsets()[:, 0].tolist() == pytest.approx([100 * (29 / 42.7 - 1)])


def test_a_contrast_that_lacks_the_seed_does_not_claim_the_run(tmp_path):
    def truth(run, seed, *_):
        return None if (run.variant, seed) == ("R2", 43) else one_bad_run(run, seed)

    summary = summarise(*plant(tmp_path, "ladder", truth, scale="smoke"))
    named = summary.contrasts.query("metric == 'gen_ppl_byte' and unusual_runs != ''")
    assert named["family"].tolist() == ["total"]


def test_the_limit_is_six_typical_gaps_from_the_median():
    assert unusual_seeds({1: 0, 2: 1, 3: 7.1}, gap=1, margin=0) == [3]
    assert unusual_seeds({1: 0, 2: 1, 3: 6.9}, gap=1, margin=0) == []
    assert unusual_seeds({1: -5.1, 2: 1, 3: 2}, gap=1, margin=0) == [1]
    assert unusual_seeds({1: 0, 2: 100}, gap=1, margin=0) == []


def test_where_most_runs_tie_the_margin_is_the_limit():
    assert unusual_seeds({1: 0, 2: 0, 3: 0.001}, gap=0, margin=0.02) == []
    assert unusual_seeds({1: 0, 2: 0, 3: 0.3}, gap=0, margin=0.02) == [3]


def test_aliases_count_once_in_the_typical_gap():
    variants = [("a", {1: 0, 2: 1, 3: 3}), ("b", {1: 0, 2: 10})]
    assert typical_gap(variants) == 2.5
    assert typical_gap([*variants, ("b", {1: 0, 2: 10})]) == 2.5
    assert typical_gap([("a", {1: 5})]) == 0


@pytest.mark.parametrize("variants", [4, 7])
def test_under_two_percent_of_sound_studies_name_a_run(variants):
    assert simulation.names_a_run("equal", 1000, variants=variants) < 0.02

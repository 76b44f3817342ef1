"""docs/results.md and the README say what the packs in results/ hold."""

import math
import re

import pytest
from scipy import stats

from langdit.analysis import load
from results import rebuild
from tests.packs.support import assert_has_no_path, members, ok

PACKS = sorted(rebuild.PACKS.glob("*.zip"))
PAGE = rebuild.PAGE.read_text(encoding="utf-8")


def test_the_page_and_the_readme_are_as_the_packs_give_them():
    assert rebuild.rebuilt_page() == PAGE, "The page is stale. Run: python results/rebuild.py"
    for page, phrases in rebuild.quoted().items():
        text = " ".join(page.read_text(encoding="utf-8").split())
        assert [phrase for phrase in phrases if phrase not in text] == []


def test_every_table_of_figures_on_the_page_is_rebuilt():
    assert [name for _, name in rebuild.MARKED_TABLE.findall(PAGE)] == list(rebuild.TABLES)
    others = re.findall(r"\n\n\| (\w+) \|", rebuild.MARKED_TABLE.sub("", PAGE))
    assert others == ["Question", "Scale"]


def test_the_headline_follows_from_the_stored_figures_by_hand():
    evaluations = load(rebuild.PACKS / "ladder.zip").evaluations
    by_seed = (
        evaluations.pivot(index="seed", columns="variant", values="gen_ppl_byte")[["R1", "R7"]].dropna().map(math.log)
    )
    test = stats.ttest_rel(by_seed["R7"], by_seed["R1"])
    figures = [100 * math.expm1(each) for each in ((by_seed["R7"] - by_seed["R1"]).mean(), *test.confidence_interval())]
    assert "| {:+.1f}% [{:+.1f}%, {:+.1f}%] | lower |".format(*figures) in PAGE


def test_the_packs_are_small_whole_and_named_on_the_page():
    assert sum(pack.stat().st_size for pack in PACKS) < 2_000_000
    assert {pack.name for pack in PACKS} == set(re.findall(r"results/([\w-]+\.zip)", PAGE))
    for pack in PACKS:
        assert set(load(pack).runs.query("role != 'tuning'")["status"]) == {"done"}
        assert not any(name.startswith("trials/") for name in members(pack))
        assert_has_no_path(pack)
        assert not re.search(rb'"/(?!study/)', b"".join(members(pack).values()))


@pytest.mark.slow
def test_a_newcomer_gets_a_report_and_can_go_on_without_training(tmp_path, workspace, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = tmp_path / ok("report", rebuild.PACKS / "ladder.zip").splitlines()[0]
    assert rebuild.in_words(rebuild.contrast("ladder", "R7", "R1")).replace("−", "-") in page.read_text()
    ok("unpack", rebuild.PACKS / "ladder.zip")
    (tmp_path / "mine.yaml").write_text("ladder: ladder-laptop")
    assert "21 distinct run(s), 21 done" in ok("sweep", "plan", "mine.yaml")

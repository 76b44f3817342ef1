"""A mixture's shares, as the plan and the report show them."""

import re

from tests.support import documents, langdit_here, run_here, shown, write_sweep

QUICK = {"eval.probes": [], "train.steps": 2}


def test_the_plan_and_the_tables_give_each_sources_share(tmp_path, scorer, workspace):
    for seed, name in enumerate("abcd", 1):
        (tmp_path / f"{name}.txt").write_text("\n".join(documents(100, seed)))
    mix = [{"source": "a.txt", "weight": 6}, {"source": "b.txt", "weight": 2}, {"source": "d.txt", "weight": 0}]
    ladder = {"mixed": {"data.mix": mix}, "plain": {"data.source": "b.txt"}}
    sweep = write_sweep(tmp_path, scorer, QUICK | {"data.held_out.source": "c.txt"}, ladder=ladder)

    def squeezed(text):
        return re.sub(r"\s+", " ", text.replace(f"{tmp_path}/", ""))

    plan = squeezed(langdit_here("sweep", "plan", sweep)[1])
    assert "The data of mixed 75% of the rows: a.txt 25% of the rows: b.txt Evaluated on: c.txt" in plan
    assert "The data of plain 100% of the rows: b.txt Evaluated on: c.txt" in plan
    run_here(sweep)
    assert "mixed a.txt 75% c.txt mixed b.txt 25% c.txt plain b.txt 100% c.txt" in squeezed(shown(sweep))


def test_a_plan_with_one_corpus_says_nothing_of_shares(tmp_path, scorer):
    code, output, _ = langdit_here("sweep", "plan", write_sweep(tmp_path, scorer))
    assert code == 0
    assert "of the rows" not in output

"""The page's tables are narrow enough, and lose nothing for it."""

from langdit.report.page_tables import page_tables
from langdit.report.tables.table import Table


def blocks_of(count):
    rows = [
        {"Variant": "R1", "Step": step} | {f"M{index}": f"{step}.{index} [-10.000, +10.000]" for index in range(count)}
        for step in ("1", "2")
    ]
    (laid_out,) = page_tables([Table("name", "title", rows)])
    return [{column.heading: column.cells for column in block} for block in laid_out.blocks]


def test_an_interval_goes_under_its_estimate_only_where_the_table_is_too_wide():
    assert blocks_of(4)[0]["M3"][0] == "1.3 [-10.000, +10.000]"
    assert blocks_of(7)[0]["M6"][0] == "1.6\n[-10.000, +10.000]"


def test_a_wider_table_is_cut_into_blocks_that_each_tell_the_rows_apart():
    blocks = blocks_of(18)
    assert [list(block)[:2] for block in blocks] == [["Variant", "Step"]] * 3
    assert [heading for block in blocks for heading in list(block)[2:]] == [f"M{index}" for index in range(18)]


def test_a_block_leaves_out_the_rows_that_have_nothing_in_it():
    rows = [{"Variant": "R1"} | {f"M{index}": "1.0 [-10.000, +10.000]" for index in range(12)}]
    (laid_out,) = page_tables([Table("name", "title", [*rows, {"Variant": "(real text)", "M0": "1.0"}])])
    assert [block[0].cells for block in laid_out.blocks] == [["R1", "(real text)"], ["R1"]]

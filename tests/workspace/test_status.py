"""What the status of a running run says."""

import time

import pytest

from langdit.workspace.run_folders.status import activity


@pytest.mark.parametrize(
    ("phase", "seconds_ago", "expected"),
    [("training", 0, "training"), ("training", 600, "no step for 10 min"), ("evaluating", 600, "evaluating")],
)
def test_only_a_run_that_trains_is_expected_to_report(phase, seconds_ago, expected):
    assert activity({"phase": phase, "time": time.time() - seconds_ago}) == expected

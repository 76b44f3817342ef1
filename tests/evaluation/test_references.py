"""Runs that want the same reference rows at once."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from langdit.config.evaluations import Evaluation
from langdit.config.settings import DataSettings
from langdit.data.tokenizer import ByteTokenizer
from langdit.evaluation import references
from langdit.evaluation.metrics import Sample
from langdit.registry.metrics import METRICS
from langdit.training.distributed import DistributedContext
from langdit.workspace.workspace import Workspace

CORPUS = SimpleNamespace(
    settings=DataSettings(),
    reference_checksum="",
    tokenizer=ByteTokenizer(),
    held_out_rows=lambda *_: np.arange(4)[None],
)


@pytest.mark.parametrize(("lock_seconds", "expected"), [(120, {"first"}), (0, {"first", "second"})])
def test_the_second_waits_for_the_first_but_not_for_ever(lock_seconds, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(references, "LOCK_SECONDS", lock_seconds)
    scoring = threading.Event()
    go_on = threading.Event()
    scored_by = set()

    def values(name):
        def scores(rows, evaluation):
            scored_by.add(name)
            scoring.set()
            if name == "first":
                assert go_on.wait(60)

        scorer = SimpleNamespace(scores=scores, samples=lambda rows, *_: [Sample(row, "", 0, 0, 0) for row in rows])
        found = references.References(Workspace(tmp_path), CORPUS, scorer, DistributedContext(), ())
        return found.values(Evaluation(scorer="any"), [METRICS["entropy"]])

    with ThreadPoolExecutor() as pool:
        first = pool.submit(values, "first")
        assert scoring.wait(60)
        second = pool.submit(values, "second")
        if lock_seconds:
            with pytest.raises(TimeoutError):
                second.result(0.3)
        else:
            second.result(60)
        go_on.set()
        assert first.result() == pytest.approx({"real_entropy": np.log(4), "shuffled_entropy": np.log(4)})
        assert second.result() == first.result()
    assert scored_by == expected

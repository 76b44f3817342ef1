"""Runs that want the same reference rows at once."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from langdit.evaluation import references
from langdit.registry.metrics import METRICS
from langdit.training.distributed import DistributedContext
from langdit.workspace.workspace import Workspace

ENTROPY = [METRICS["entropy"]]


@pytest.mark.parametrize(("patience", "measurers"), [(120, {"first"}), (0, {"first", "second"})])
def test_the_second_waits_for_the_first_but_not_for_ever(patience, measurers, tmp_path, monkeypatch):
    monkeypatch.setattr(references, "_PATIENCE_SECONDS", patience)
    measuring, go_on, measured = threading.Event(), threading.Event(), set()

    def values(name):
        def measure(*_):
            measured.add(name)
            measuring.set()
            assert name == "second" or go_on.wait(60)
            return {"entropy": 2.5}

        found = references.References(Workspace(tmp_path), None, None, DistributedContext(), ())
        found._described, found._rows, found._measured = lambda _: {}, lambda _: ([], []), measure
        return found.values(SimpleNamespace(), ENTROPY)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(values, "first")
        assert measuring.wait(60)
        second = pool.submit(values, "second")
        if patience:
            with pytest.raises(TimeoutError):
                second.result(0.3)
        else:
            second.result(60)
        go_on.set()
        assert first.result() == second.result() == {"real_entropy": 2.5, "shuffled_entropy": 2.5}
    assert measured == measurers

"""When a run counts as hung, and how long it gets to stop."""

from types import SimpleNamespace

import pytest

from langdit.orchestration.messages import Process, Report
from langdit.orchestration.stalls import StallWatch, stop_grace
from langdit.spec.settings import ResourceSettings
from langdit.training.pulse import Pulse


def report(number, beats, has_a_pace=True, slowest_step=0.1):
    process = Process(pid=1, stacks="")
    return Report(
        node="",
        process=process,
        number=number,
        beats=beats,
        has_a_pace=has_a_pace,
        slowest_step=slowest_step,
        stop_grace=0,
    )


def seconds_until_stalled(workers, elapsed=1, **resources):
    """`workers` gives their reports at each look."""
    watch = StallWatch(ResourceSettings(**resources))
    return next((look for look in range(20_000) if watch.stalled_for(dict(enumerate(workers(look))), elapsed)), None)


@pytest.mark.parametrize(
    ("workers", "resources", "expected"),
    [
        (lambda t: [report(t, 0)], {}, 121),
        (lambda t: [report(t, 0)], {"compile": True}, 601),
        (lambda t: [report(t, 0, slowest_step=30)], {}, 601),
        (lambda t: [report(t, 0, has_a_pace=False)], {}, 1801),
        (lambda t: [report(t, 0)], {"stall_after": 7}, 8),
        (lambda t: [report(t, 0, has_a_pace=False)], {"stall_after": 7}, 71),
        (lambda t: [report(t, t // 100)], {}, None),
        (lambda t: [report(t, 0), report(t, t)], {}, None),
        (lambda t: [report(t, 0), report(t, 0, has_a_pace=False)], {}, 1801),
        (lambda t: [report(0, 0, has_a_pace=False), report(t, t)], {}, 121),
        (lambda t: [], {}, None),
    ],
    ids=[
        "hung",
        "compiled",
        "slow steps",
        "evaluating",
        "given",
        "given, evaluating",
        "slow",
        "waiting for another",
        "waiting for a write",
        "frozen",
        "queued",
    ],
)
def test_when_an_attempt_is_stalled(workers, resources, expected):
    assert seconds_until_stalled(workers, **resources) == expected


def test_a_night_of_suspension_is_no_stall():
    assert seconds_until_stalled(lambda t: [report(t // 3, t // 3)], elapsed=30_000) is None


def test_compiling_and_evaluating_are_no_part_of_the_pace(monkeypatch):
    clock, pulse = [1.0], Pulse()
    monkeypatch.setattr("langdit.training.pulse.time", SimpleNamespace(monotonic=lambda: clock[0]))
    for seconds, has_a_pace in ((500, False), (2, True)):
        clock[0] += seconds
        pulse.stepped()
        assert pulse.has_a_pace is has_a_pace
    with pulse.between_steps():
        clock[0] += 900
        assert not pulse.has_a_pace
    clock[0] += 3
    pulse.stepped()
    assert (pulse.has_a_pace, pulse.slowest_step) == (True, 3)


def test_the_grace_covers_two_writes():
    run, pulse = SimpleNamespace(resources=ResourceSettings(), parameters=334_000_000), Pulse()
    assert stop_grace(run, pulse) > 2 * 5.2e9 / 50e6
    pulse.write_seconds = 20
    assert 40 < stop_grace(run, pulse) < 80
    run.resources = ResourceSettings(stop_grace=5)
    assert stop_grace(run, pulse) == 5

"""When a run counts as hung, and how long it gets to stop."""

from contextlib import suppress
from types import SimpleNamespace

import pytest

from langdit.config.settings import ResourceSettings
from langdit.orchestration.messages import WorkerProcess, WorkerReport
from langdit.orchestration.ray import cluster
from langdit.orchestration.ray.stalls import StallDetector, stop_grace
from langdit.orchestration.ray.watchdog import Watchdog
from langdit.training.heartbeat import Heartbeat


def report(number, beats, has_a_pace=True, slowest_step=0.1, grace=0):
    process = WorkerProcess(pid=1, stacks_file="")
    return WorkerReport(
        node="",
        process=process,
        number=number,
        beats=beats,
        has_a_pace=has_a_pace,
        slowest_step=slowest_step,
        stop_grace=grace,
    )


def seconds_until_stalled(workers, elapsed=1, **resources):
    """`workers` gives their reports at each look."""
    detector = StallDetector(ResourceSettings(**resources))
    return next((look for look in range(20_000) if detector.stalled_for(dict(enumerate(workers(look))), elapsed)), None)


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
    clock = [1.0]
    heartbeat = Heartbeat()
    monkeypatch.setattr("langdit.training.heartbeat.time", SimpleNamespace(monotonic=lambda: clock[0]))
    for seconds, has_a_pace in ((500, False), (2, True)):
        clock[0] += seconds
        heartbeat.stepped()
        assert heartbeat.has_a_pace is has_a_pace
    with heartbeat.between_steps():
        clock[0] += 900
        assert not heartbeat.has_a_pace
    clock[0] += 3
    heartbeat.stepped()
    assert heartbeat.has_a_pace
    assert heartbeat.slowest_step == 3


def test_the_grace_covers_two_writes():
    run = SimpleNamespace(resources=ResourceSettings(), parameters=334_000_000)
    heartbeat = Heartbeat()
    assert stop_grace(run, heartbeat) > 2 * 5.2e9 / 50e6
    heartbeat.write_seconds = 20
    assert 40 < stop_grace(run, heartbeat) < 80
    run.resources = ResourceSettings(stop_grace=5)
    assert stop_grace(run, heartbeat) == 5


class EndOfWatch(BaseException):
    pass


def watch(monkeypatch, reports, attempts, seconds):
    """Runs a watchdog on a clock of its own. Gives it, and the second and cause of its giving up."""
    clock, gave_up = [0], []

    def sleep(_):
        clock[0] += 1
        if gave_up or clock[0] > seconds:
            raise EndOfWatch

    monkeypatch.setattr(
        "langdit.orchestration.ray.watchdog.time", SimpleNamespace(monotonic=lambda: clock[0], sleep=sleep)
    )
    store = SimpleNamespace(reports=lambda *_: reports(clock[0]))
    watchdog = Watchdog(store, lambda cause: gave_up.extend([clock[0], cause]))
    for number, resources in enumerate(attempts):
        watchdog.watch(str(number), ResourceSettings(**resources))
    with suppress(EndOfWatch):
        watchdog._check_for_ever()
    return watchdog, gave_up


@pytest.mark.parametrize(
    ("holds_cores", "can_hold", "works", "resources", "second", "cause"),
    [
        (False, False, False, {}, 1802, "for 30 min, too few nodes were up"),
        (False, False, False, {"stall_after": 5}, 1802, "too few nodes"),
        (False, False, False, {"stall_after": 400}, 4002, "too few nodes"),
        (True, True, False, {}, 1802, "started no worker"),
        (True, True, False, {"stall_after": 5}, 152, "started no worker"),
        (False, True, False, {}, None, None),
        (True, False, True, {}, None, None),
    ],
    ids=["no nodes", "no nodes, quick steps", "no nodes, patient", "hung", "hung, given", "queued", "at work"],
)
def test_when_a_sweep_gives_up_on_starting(monkeypatch, holds_cores, can_hold, works, resources, second, cause):
    monkeypatch.setattr(cluster, "holds_cores", lambda: holds_cores)
    monkeypatch.setattr(cluster, "can_hold", lambda demand: can_hold)
    _, gave_up = watch(monkeypatch, lambda t: {0: report(t, t)} if works else {}, [resources], 5000)
    if second is None:
        assert gave_up == []
    else:
        assert gave_up[0] == second
        assert cause in gave_up[1]


@pytest.mark.parametrize(
    ("attempts", "expected"),
    [([], 13), ([{}], 113), ([{}] * 4, 413), ([{"stop_grace": 5}] * 4, 5), ([{"stop_grace": 500}, {}], 500)],
)
def test_runs_that_stop_together_share_the_disk(monkeypatch, attempts, expected):
    watchdog, _ = watch(monkeypatch, lambda t: {0: report(t, t, grace=113)}, attempts, 1)
    assert watchdog.stop_grace() == expected

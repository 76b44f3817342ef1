"""When a run counts as hung, and how long it gets to stop."""

from types import SimpleNamespace

import pytest

from langdit.config.settings import ResourceSettings
from langdit.orchestration.messages import WorkerProcess, WorkerReport
from langdit.orchestration.ray import cluster
from langdit.orchestration.ray.stalls import StallDetector, stop_grace
from langdit.orchestration.ray.starts import StartWatch
from langdit.orchestration.ray.watchdog import Watchdog
from langdit.training.heartbeat import Heartbeat


def report(number, beats, has_a_pace=True, slowest_step=0.1, grace=0):
    process = WorkerProcess(pid=1, stacks_file="")
    return WorkerReport(
        node="",
        reservation="",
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


def watch_starts(monkeypatch, granted, at_work=(), can_hold=True, is_autoscaled=False, **resources):
    """Gives the second and cause of giving up, and the first second at which each reservation was released."""
    second, released = 0, {}
    monkeypatch.setattr(cluster, "granted_reservations", lambda: granted)
    monkeypatch.setattr(cluster, "can_hold", lambda demand: can_hold)
    monkeypatch.setattr(cluster, "release_reservation", lambda name: released.setdefault(name, second))
    starts, demand = StartWatch(is_autoscaled), ResourceSettings(**resources)
    for second in range(90_000):
        is_requeued = second % 3600 == 3599  # As when Ray Train's own wait ends.
        if cause := starts.check([] if is_requeued else [demand], at_work, 1):
            return second, cause, released
    return None, "", released


@pytest.mark.parametrize(
    ("situation", "second", "cause"),
    [
        ({"granted": {}, "can_hold": False}, 1801, "for 30 min, too few nodes were up"),
        ({"granted": {}, "can_hold": False, "is_autoscaled": True, "stall_after": 5}, 86_425, "for 24.0 h, too few"),
        ({"granted": {"a": False}, "is_autoscaled": True}, 1801, "started no worker"),
        ({"granted": {"a": False}, "stall_after": 5}, 151, "started no worker"),
        ({"granted": {}}, None, ""),
        ({"granted": {"a": True}, "at_work": {"a"}, "can_hold": False}, None, ""),
    ],
    ids=["lost nodes", "no spot machines", "hung", "hung, given", "queued", "at work"],
)
def test_when_a_sweep_gives_up_on_starting(monkeypatch, situation, second, cause):
    given_up_at, given_cause, released = watch_starts(monkeypatch, **situation)
    assert given_up_at == second
    assert cause in given_cause
    assert released == {}


def test_one_start_that_hangs_is_ended_while_others_work(monkeypatch):
    granted = {"working": True, "hung": True, "Tune's spare actor": False}
    assert watch_starts(monkeypatch, granted, at_work={"working"}) == (None, "", {"hung": 1200})


@pytest.mark.parametrize(
    ("attempts", "expected"),
    [([], 13), ([{}], 113), ([{}] * 4, 413), ([{"stop_grace": 5}] * 4, 5), ([{"stop_grace": 500}, {}], 500)],
)
def test_runs_that_stop_together_share_the_disk(attempts, expected):
    watchdog = Watchdog(None, print)
    for number, resources in enumerate(attempts):
        watchdog.watch(str(number), ResourceSettings(**resources))
        watchdog._watched[str(number)].reports = {0: report(0, 0, grace=113)}
    assert watchdog.stop_grace() == expected

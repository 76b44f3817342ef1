"""One live view of a sweep on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Callable, Collection, Sequence

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from langdit.console import messages, say
from langdit.orchestration.messages import Outcome
from langdit.sweep.run import Run
from langdit.text import duration, printable

_PLAIN_LINE_SECONDS = 30.0
_MOST_ROWS = 12
_EVALUATION_SHARE = 0.1
"""An evaluation's weight in the time left, as a share of its run's training."""


class ProgressView:
    """Shows what a session reports. Its methods are those of `orchestration.observer.Observer`."""

    def __init__(self, on_progress: Callable[[Collection[str]], None] = lambda left: None, live: bool = True) -> None:
        """`on_progress` gets the ids of the runs that are left: at the start, and whenever one has ended."""
        self._on_progress = on_progress
        self._is_live = live and messages.is_terminal
        self._live = Live(console=messages, transient=True, auto_refresh=False)
        self._runs: dict[str, Run] = {}
        self._first_steps: dict[str, int] = {}
        self._steps: dict[str, int] = {}
        self._phases: dict[str, str] = {}
        self._ended: dict[str, str] = {}
        self._printed = self._started = time.monotonic()
        self._first_work: tuple[float, float] | None = None

    def __enter__(self) -> "ProgressView":
        if self._is_live:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def note(self, message: str) -> None:
        say(message)

    def warn(self, message: str) -> None:
        say(f"Warning: {message}", "yellow")

    def _show(self, view: RenderableType, line: str) -> None:
        if self._is_live:
            self._live.update(view, refresh=True)
        elif time.monotonic() - self._printed > _PLAIN_LINE_SECONDS:
            self._printed = time.monotonic()
            say(line)

    def preparing(self, source: str, documents: int, tokens: int) -> None:
        line = printable(f"Preparing {source}: {documents:,} documents, {tokens:,} tokens")
        if not self._phases.get(source):
            self._phases[source] = "preparing"
            self._printed = 0
        self._show(Text(line), line)

    def planned(self, runs: Sequence[Run], steps: dict[str, int], reused: int) -> None:
        self._runs = {run.run_id: run for run in runs}
        self._first_steps = dict(steps)
        self._steps = dict(steps)
        self._phases = {}
        self._started = time.monotonic()
        if not runs:
            say(f"Nothing to train: {reused} run(s) done already.")
        else:
            trained = all(steps[run.run_id] >= run.furthest_step for run in runs)
            remark = " Nothing to train, only to evaluate." if trained else ""
            say(f"{len(runs)} run(s) to do, {reused} done already.{remark}")
            self._printed = time.monotonic()
            self._on_progress(self._runs.keys())
            self._refresh()

    def advanced(self, run: Run, step: int, phase: str) -> None:
        self._steps[run.run_id] = max(step, self._first_steps[run.run_id])
        self._phases[run.run_id] = phase
        self._refresh()

    def ended(self, run: Run, outcome: Outcome | None) -> None:
        self._phases.pop(run.run_id, None)
        if outcome is not None:
            self._ended[run.run_id] = outcome.status
            line = f"[{len(self._ended)}/{len(self._runs)}] {run.label}: {outcome.status}"
            if outcome.status != "done":
                say(f"{line}: {outcome.cause}" if outcome.cause else line, "red")
            elif not self._is_live:
                say(line)
            self._on_progress(self._runs.keys() - self._ended.keys())
        self._refresh()

    def _share_done(self) -> float:
        done = total = 0.0
        for run_id, run in self._runs.items():
            first = self._first_steps[run_id]
            step = self._steps[run_id]
            evaluation = _EVALUATION_SHARE * (run.furthest_step - run.first_step)
            due = [at for at in run.required_steps if at > first] or list(run.required_steps)
            whole = max(run.furthest_step - first, 0) + evaluation * len(due)
            so_far = step - first + evaluation * sum(first < at < step for at in due)
            total += whole * run.step_flops
            done += (whole if run_id in self._ended else so_far) * run.step_flops
        return done / total if total else 0.0

    def _time_left(self, share: float) -> str:
        """Estimates it from the pace since work was first seen, so that starting Ray does not count."""
        now = time.monotonic()
        if self._first_work is None and share > 0:
            self._first_work = now, share
        if self._first_work is None or share <= self._first_work[1]:
            return "time left not known yet"
        return f"about {duration((now - self._first_work[0]) * (1 - share) / (share - self._first_work[1]))} left"

    def _refresh(self) -> None:
        share = self._share_done()
        elapsed = duration(time.monotonic() - self._started)
        overall = f"{len(self._ended)}/{len(self._runs)} runs, {share:.0%}, {elapsed} gone, {self._time_left(share)}"
        grid = Table.grid(padding=(0, 2))
        running = []
        for run_id, phase in list(self._phases.items())[:_MOST_ROWS]:
            run = self._runs[run_id]
            step = self._steps[run_id]
            status = f"{step:,}/{run.furthest_step:,} {phase}"
            grid.add_row(Text(printable(run.label)), ProgressBar(run.furthest_step, step, width=24), Text(status))
            running.append(f"{run.label} {status}")
        self._show(Group(Text(overall, "bold"), grid), "; ".join([overall, *running]))

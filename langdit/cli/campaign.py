"""One `sweep run` from start to end: the runs that were asked for, then the rounds that `until` adds."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from langdit.cli.output import say
from langdit.cli.progress import ProgressView
from langdit.errors import InputError
from langdit.orchestration.session import Failure, Session
from langdit.spec.sweep import Sweep
from langdit.workspace.rounds import add_round, record_rule
from langdit.workspace.workspace import Workspace

if TYPE_CHECKING:
    from langdit.analysis.summary import Summary


class Campaign:
    def __init__(
        self, workspace: Workspace, sweeps: Sequence[Sweep], address: str | None, retrain: Collection[str]
    ) -> None:
        self._workspace, self._sweeps, self._address = workspace, list(sweeps), address
        self._retrain = retrain
        self._session: Session | None = None
        self._shown_early: set[str] = set()

    @property
    def has_yet_to_set_aside(self) -> bool:
        return bool(self._retrain) and (self._session is None or self._session.has_yet_to_set_aside)

    def run(self) -> tuple[list["Summary"], list[Failure]]:
        while True:
            with ProgressView(self._show_provisional) as view:
                self._session = Session(self._workspace, self._sweeps, view, self._address, self._retrain)
                failures = self._session.run()
            self._retrain, self._shown_early = (), {sweep.name for sweep in self._sweeps}
            for sweep in self._sweeps:
                if sweep.until:
                    record_rule(self._workspace, sweep, sweep.until)
            summaries = list(map(self._summary, self._sweeps))
            # A failure can be mended, so nothing is decided without its run. A divergence is a result.
            if any(failure.status != "diverged" for failure in failures):
                return summaries, failures
            grown = list(map(self._after_next_round, summaries))
            if not any(grown):
                return summaries, failures
            self._sweeps = [new or old for new, old in zip(grown, self._sweeps, strict=True)]

    def _summary(self, sweep: Sweep) -> "Summary":
        from langdit.analysis.summary import summarise  # pandas takes a second, which the start need not wait.

        return summarise(self._workspace, sweep)

    def _after_next_round(self, summary: "Summary") -> Sweep | None:
        from langdit.analysis.narrowing import announcement, next_round

        sweep = summary.sweep
        added = next_round(sweep, summary.study, summary.headlines, sweep.until) if sweep.until else None
        if added is None:
            return None
        grown = add_round(self._workspace, sweep, added)
        say(announcement(grown, summary.study), "bold")
        return grown

    def _show_provisional(self, left: Collection[str]) -> None:
        """Once for each sweep, when its first seed is complete and others are not."""
        for sweep in self._sweeps:
            seeds = {run.seed for run in sweep.runs if run.run_id in left}
            if seeds and sweep.seeds[0] not in seeds and sweep.comparisons and sweep.name not in self._shown_early:
                from langdit.cli.findings import print_provisional

                self._shown_early.add(sweep.name)
                with suppress(OSError, InputError):  # The runs matter more. The final summary will name the cause.
                    print_provisional(self._summary(sweep))

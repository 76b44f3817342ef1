"""One `sweep run` from start to end: the runs that were asked for, then the rounds that `until` adds."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from langdit.api.progress import ProgressView
from langdit.console import say
from langdit.errors import InputError
from langdit.orchestration.session import Failure, Placement, Session
from langdit.sweep.variants.variant import Sweep
from langdit.workspace.rounds import add_round, record_rule
from langdit.workspace.studies import StudyRecord
from langdit.workspace.workspace import Workspace

if TYPE_CHECKING:
    from langdit.api.result import Result
    from langdit.api.summary import Summary


class SweepRunner:
    def __init__(
        self,
        workspace: Workspace,
        sweeps: Sequence[Sweep],
        studies: Sequence[StudyRecord],
        placement: Placement,
        retrain: Collection[str],
    ) -> None:
        """The last of `studies` is this command's own."""
        self._workspace, self._sweeps, self._studies = workspace, list(sweeps), studies
        self._placement, self._retrain = placement, retrain
        self._session: Session | None = None
        self._shown_early: set[str] = set()

    @property
    def has_yet_to_set_aside(self) -> bool:
        return bool(self._retrain) and (self._session is None or self._session.has_yet_to_set_aside)

    def run(self) -> "Result":
        *renamed, study = self._studies
        say(f"Study: {study.name}", "bold")
        for earlier in renamed:
            say(f"Its files have changed, so what it gave before is now the study {earlier.name}.")
        if self._placement.in_process and any(run.resources.workers > 1 for s in self._sweeps for run in s.runs):
            say("--debug trains with one worker, so rounding and dropout masks may differ from a normal run.", "yellow")
        summaries, failures = self._until_narrow()
        from langdit.api.result import Result

        return Result(self._workspace, study.name, summaries, failures)

    def _until_narrow(self) -> tuple[list["Summary"], list[Failure]]:
        while True:
            # A live view would draw over a debugger's prompt.
            with ProgressView(self._show_provisional, live=not self._placement.in_process) as view:
                self._session = Session(
                    self._workspace, self._sweeps, self._studies, view, self._placement, self._retrain
                )
                failures = self._session.run()
            self._retrain, self._shown_early = (), {sweep.name for sweep in self._sweeps}
            for sweep in self._sweeps:
                if sweep.until:
                    record_rule(self._workspace, sweep, sweep.until)
            summaries = list(map(self._summary, self._sweeps))
            # A failure can be mended, so nothing is decided without its run. A divergence is a result.
            if any(failure.status != "diverged" for failure in failures):
                return summaries, failures
            grown = list(map(self._after_next_round, self._sweeps, summaries))
            if not any(grown):
                return summaries, failures
            self._sweeps = [new or old for new, old in zip(grown, self._sweeps, strict=True)]
            self._studies = [self._studies[-1].with_sweeps(self._workspace, self._sweeps)]

    def _summary(self, sweep: Sweep) -> "Summary":
        from langdit.api.summary import summarise  # pandas takes a second, which the start need not wait.

        return summarise(self._workspace, sweep)

    def _after_next_round(self, sweep: Sweep, summary: "Summary") -> Sweep | None:
        from langdit.stats.adaptive import announcement, next_round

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
                from langdit.report.terminal import print_provisional

                self._shown_early.add(sweep.name)
                with suppress(OSError, InputError):  # The runs matter more. The final summary will name the cause.
                    print_provisional(self._summary(sweep))

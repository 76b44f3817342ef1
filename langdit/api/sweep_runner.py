"""One `sweep run` from start to end: its study is recorded, its runs are done, and `until` adds rounds."""

import shlex
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from langdit.api.progress import ProgressView
from langdit.api.study_update import plan_study, save_study, with_generations
from langdit.console import say
from langdit.errors import InputError
from langdit.files import cache_compiled_code
from langdit.orchestration.session import Failure, LeaseCheck, Placement, Session
from langdit.sweep.plan import SweepPlan
from langdit.sweep.planner import select_variants
from langdit.sweep.run import Run
from langdit.sweep.warnings import planned_warnings
from langdit.text import listed
from langdit.workspace.cleanup.removals import set_aside
from langdit.workspace.locks import STARTING
from langdit.workspace.run_folders.status import run_status
from langdit.workspace.studies.record import Request, Study
from langdit.workspace.workspace import Workspace

if TYPE_CHECKING:
    from langdit.api.result import Result
    from langdit.report.summary import Summary


class SweepRunner:
    """Runs one command. It holds the workspace's locks, and on S3 its lease, until the last round has ended."""

    def __init__(
        self,
        workspace: Workspace,
        request: Request,
        plans: Sequence[SweepPlan],
        name: str | None,
        resumed: Study | None,
        placement: Placement,
        retrained: Collection[str],
    ) -> None:
        """`retrained` names the variants to train anew. The arguments before it are as for `plan_study`."""
        self._workspace = workspace
        self._request = request
        self._whole_plans = plans
        self._name = name
        self._resumed = resumed
        self._adds_rounds = {plan.name for plan in plans if plan.until}
        self._placement = placement
        self._retrained = retrained
        self._replaced: list[Run] = []
        self._locks = ExitStack()
        self._startup_lock = ExitStack()
        self._lease_is_lost: LeaseCheck | None = None
        self._shown_early: set[str] = set()
        self.is_recorded = False
        """Whether the study has been stored. From then on, continuing it takes no `--retrain`."""

    def run(self) -> "Result":
        """Raises InputError before anything has trained, and KeyboardInterrupt once the runs have stopped."""
        cache_compiled_code()
        with self._locks:
            if self._workspace.exists:
                self._lock_workspace()
            update = plan_study(
                self._workspace, self._request, self._whole_plans, self._name, self._resumed, bool(self._retrained)
            )
            self._study = update.study
            self._displaced = update.displaced
            self._announce(update.former_name)
            if self._retrained:
                self._start_new_generations()
            summaries, failures = self._run_rounds()

        from langdit.api.result import Result

        return Result(self._workspace, self._study.name, summaries, failures)

    @property
    def _plans(self) -> list[SweepPlan]:
        return select_variants(self._study.plans, self._request.overrides.only)

    def _lock_workspace(self) -> LeaseCheck:
        """Makes the workspace if need be, and gives a check for a lost lease. Only the first call does anything."""
        if self._lease_is_lost is None:
            self._lease_is_lost = self._locks.enter_context(self._workspace.writable(say))
            self._locks.enter_context(self._startup_lock)
            self._startup_lock.enter_context(
                self._workspace.locks.shared(STARTING)
            )  # Released once the study is saved.
        return self._lease_is_lost

    def _announce(self, former_name: str) -> None:
        say(f"Study: {self._study.name}", "bold")
        if former_name != self._study.name:
            say(f"That is the new name of the study {former_name}.")
        if self._displaced:
            say(f"Its files have changed, so what it gave before is now the study {self._displaced.name}.")
        if self._placement.in_process and any(run.resources.workers > 1 for run in self._study.runs):
            say("--debug trains with one worker, so rounding and dropout masks may differ from a normal run.", "yellow")
        for warning in planned_warnings(self._plans):
            say(f"Warning: {warning}", "yellow")

    def _start_new_generations(self) -> None:
        if self._workspace.locks.is_shared(self._study.id):
            raise InputError(f"--retrain: another sweep is training {shlex.quote(self._study.name)}. Stop it first.")
        before = [run for plan in self._study.plans for run in plan.whole.runs]
        run_ids = {run.run_id for plan in self._plans for run in plan.runs if run.variant in self._retrained}
        plans = with_generations(self._workspace, self._study.plans, run_ids)
        self._study = self._study.model_copy(update={"plans": tuple(plans)})
        after = {run.key for plan in plans for run in plan.whole.runs}
        self._replaced = [run for run in before if run.key not in after]

    def _record_study(self) -> None:
        """The first session calls this once its checks have passed, so that bad input leaves no study behind."""
        if self.is_recorded:
            return
        self._locks.enter_context(self._workspace.locks.shared(self._study.id))
        if self._displaced:
            self._workspace.studies.write(self._displaced)
        self._study = save_study(self._workspace, self._study)
        self.is_recorded = True
        self._startup_lock.close()
        if self._replaced:
            self._retire_replaced_runs()

    def _retire_replaced_runs(self) -> None:
        successors = {run.run_id: run for run in self._study.runs}
        for run in self._replaced:
            if run.run_id in successors and (old := self._workspace.find_run(run)):
                # Later studies may evaluate or continue the new run at the steps that the old one kept.
                self._workspace.make_run(successors[run.run_id]).protect(old.protected_steps())
        for location in set_aside(self._workspace, self._replaced):
            say(f"Set aside: {location}")
        replaced = {run.key for run in self._replaced}
        studies = self._workspace.studies.all()
        if keepers := [study.name for study in studies if any(run.key in replaced for run in study.needed_runs)]:
            say(f"The earlier runs stay as they are for {listed(keepers)}. Give --retrain there to redo those too.")

    def _run_rounds(self) -> tuple[list["Summary"], list[Failure]]:
        while True:
            # A live view would draw over a debugger's prompt.
            with ProgressView(self._show_provisional, live=not self._placement.in_process) as view:
                session = Session(self._workspace, self._plans, view, self._placement)
                failures = session.run(self._lock_workspace, self._record_study)
            self._shown_early = {plan.name for plan in self._plans}
            summaries = [self._summary(plan) for plan in self._plans]
            # A failed run can be run again, so no round is added without it. A diverged run is final.
            if any(failure.status != "diverged" for failure in failures) or not self._add_round(summaries):
                return summaries, failures

    def _summary(self, plan: SweepPlan) -> "Summary":
        from langdit.api.summary import summarise  # pandas takes a second, which the start need not wait for.

        return summarise(self._workspace, plan)

    def _add_round(self, summaries: Sequence["Summary"]) -> bool:
        """Records the next round of each sweep whose intervals are too wide. False if none needs one."""
        from langdit.api.summary import announcement, next_round

        plans = {plan.name: plan for plan in self._study.plans}
        grown = []
        for summary in summaries:
            name = summary.plan.name
            if name in self._adds_rounds and (added := next_round(summary)):
                plans[name] = replace(plans[name], rounds=(*plans[name].rounds, added))
                grown.append(summary)
        if grown:
            self._study = save_study(self._workspace, self._study.model_copy(update={"plans": tuple(plans.values())}))
        for summary in grown:
            say(announcement(next(plan for plan in self._plans if plan.name == summary.plan.name), summary), "bold")
        return bool(grown)

    def _show_provisional(self, left: Collection[str]) -> None:
        """Shows each sweep's table once, when its first seed is complete and others are not."""
        for plan in self._plans:
            seeds = {run.seed for run in plan.runs if run.run_id in left}
            if seeds and plan.seeds[0] not in seeds and plan.comparisons and plan.name not in self._shown_early:
                from langdit.report.terminal import print_provisional

                self._shown_early.add(plan.name)
                with suppress(OSError, InputError):  # The runs matter more. The final summary will name the cause.
                    # Runs that lack only probes will change no figure.
                    if any(run_status(run, self._workspace.find_run(run)).status != "done" for run in plan.runs):
                        print_provisional(self._summary(plan))

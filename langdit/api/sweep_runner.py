"""One `sweep run` from start to end: its study is recorded, its runs are done, and rounds are added to it."""

import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from langdit.api.budget import Budget
from langdit.api.progress import ProgressView
from langdit.api.study_update import plan_study, save_study, with_generations
from langdit.config.adaptive import Round
from langdit.console import say
from langdit.errors import InputError
from langdit.files import cache_compiled_code
from langdit.orchestration.session import Failure, LeaseCheck, Placement, Session
from langdit.sweep.plan import SweepPlan, distinct_runs
from langdit.sweep.planner import select_variants
from langdit.sweep.run import Run
from langdit.sweep.warnings import planned_warnings
from langdit.text import duration, listed
from langdit.workspace.cleanup.removals import set_aside
from langdit.workspace.locks import STARTING
from langdit.workspace.run_folders.status import is_stranded, run_status
from langdit.workspace.studies.record import Request, Study
from langdit.workspace.workspace import Workspace

if TYPE_CHECKING:
    from langdit.api.result import Result
    from langdit.report.summary import Summary

_MOST_NAMED = 4


def _reopened(plan: SweepPlan, retrained: Collection[str]) -> SweepPlan:
    """The plan without the best values that rest on runs which are trained anew. Those are chosen again."""
    renewed = [run for run in plan.whole.runs if run.tuning_for and run.run_id in retrained]
    generations = {run.tuning_for: run.generation for run in renewed if run.generation}
    return plan.with_round(Round(retrained=generations)) if generations else plan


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
        budget: Budget | None,
    ) -> None:
        """`retrained` names the variants to train anew. The arguments before it are as for `plan_study`."""
        self._workspace = workspace
        self._request = request
        self._whole_plans = plans
        self._name = name
        self._resumed = resumed
        self._with_until = {plan.name for plan in plans if plan.until}
        self._placement = placement
        self._retrained = retrained
        self._budget = budget
        self._left_open: list[str] = []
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
                self._retrain()
            self._restart_stranded_runs()
            summaries, failures = self._run_rounds()

        from langdit.api.result import Result

        return Result(self._workspace, self._study.name, summaries, failures, self._left_open)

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

    def _retrain(self) -> None:
        if self._workspace.locks.is_shared(self._study.id):
            raise InputError(f"--retrain: another sweep is training {shlex.quote(self._study.name)}. Stop it first.")
        selected = [run for plan in self._plans for run in plan.runs]
        self._start_new_generations(
            {run.run_id for run in selected if (run.tuning_for or run.variant) in self._retrained}
        )

    def _restart_stranded_runs(self) -> None:
        """Training on this machine gives other weights, which must not join the results that a pack has brought."""
        stranded = [run for run in distinct_runs(self._plans) if is_stranded(run, self._workspace.find_run(run))]
        if stranded:
            labels = listed([run.label for run in stranded], _MOST_NAMED)
            say(f"{labels} came in a pack without a checkpoint to go on from, and will be trained from the start.")
            self._start_new_generations({run.run_id for run in stranded})

    def _start_new_generations(self, run_ids: Collection[str]) -> None:
        before = [run for plan in self._study.plans for run in plan.whole.runs]
        plans = with_generations(self._workspace, self._study.plans, run_ids)
        after = {run.key for plan in plans for run in plan.whole.runs}
        self._replaced += [run for run in before if run.key not in after]
        self._study = self._study.model_copy(update={"plans": tuple(_reopened(plan, run_ids) for plan in plans)})

    def _check_time(self, unfinished: Sequence[Run], cluster_room: int | None) -> None:
        """A round has been checked before its session starts, so only the first session is checked here."""
        if self._budget:
            self._budget.cluster_room = cluster_room or self._budget.cluster_room
            if not self.is_recorded:
                self._budget.check_first_runs(unfinished)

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
                failures = session.run(self._lock_workspace, self._check_time, self._record_study)
            self._shown_early = {plan.name for plan in self._plans}
            summaries = [self._summary(plan) for plan in self._plans]
            # A failed run can be run again, so no round is added without it. A diverged run is final.
            if any(failure.status != "diverged" for failure in failures) or not self._add_round(summaries):
                return summaries, [*failures, *self._searches_without_a_best(summaries)]

    def _searches_without_a_best(self, summaries: Sequence["Summary"]) -> Iterator[Failure]:
        from langdit.api.summary import next_round

        for summary in summaries:
            goes_on = next_round(summary) or Round()
            for name, curve in summary.findings.searches.items():
                if summary.plan.selects(name) and curve.has_only_diverged and name not in goes_on.tried:
                    lowest = next(run for run in summary.plan.runs if run.tuning_for == name)
                    folder = self._workspace.find_run(lowest)
                    cause = f"its search found no {curve.setting} at which it does not. Start from another value."
                    yield Failure(name, "diverged", cause, folder.log_url if folder else "")

    def _summary(self, plan: SweepPlan) -> "Summary":
        from langdit.api.summary import summarise, within_reach  # The start need not wait for pandas.

        return within_reach(self._workspace, summarise(self._workspace, plan))

    def _add_round(self, summaries: Sequence["Summary"]) -> bool:
        """Records the next round of each sweep that needs one, if the budget allows. False if none is added."""
        from langdit.api.summary import announcement, next_round

        plans = {plan.name: plan for plan in self._study.plans}
        grown = []
        self._left_open = []
        for summary in summaries:
            name = summary.plan.name
            added = next_round(summary)
            # A study remembers its rule, but only a command that has one adds seeds or samples.
            if added and (name in self._with_until or not added.narrows):
                proposed = plans | {name: plans[name].with_round(added)}
                if self._fits_the_budget(list(proposed.values()), summary, added):
                    plans = proposed
                    grown.append(summary)
        if grown:
            self._study = save_study(self._workspace, self._study.model_copy(update={"plans": tuple(plans.values())}))
        for summary in grown:
            plan = next(plan for plan in self._plans if plan.name == summary.plan.name)
            say(announcement(self._workspace, plan, summary), "bold")
        return bool(grown)

    def _fits_the_budget(self, plans: Sequence[SweepPlan], summary: "Summary", added: Round) -> bool:
        """Whether the plans, which have the round that is added to the summary's, would end in time."""
        from langdit.report.rounds import left_open

        budget = self._budget
        if budget is None:
            return True
        selected = select_variants(with_generations(self._workspace, plans), self._request.overrides.only)
        needed = budget.wall_time(distinct_runs(selected))
        if needed.seconds <= budget.seconds_left:
            return True
        self._left_open.append(
            f"The budget of {budget.written} has {duration(budget.seconds_left)} left, so {summary.plan.name} stops: "
            f"its next round would take {needed}. Left open: "
            f"{left_open(summary.findings, summary.progress, added)}. The same command goes on from here."
        )
        return False

    def _show_provisional(self, left: Collection[str]) -> None:
        """Shows each sweep's table once, when its first seed is complete and others are not."""
        for plan in self._plans:
            seeds = {run.seed for run in plan.runs if run.run_id in left}
            if any(map(plan.is_searching, plan.selected)):
                continue
            if seeds and plan.seeds[0] not in seeds and plan.comparisons and plan.name not in self._shown_early:
                from langdit.report.terminal import print_provisional

                self._shown_early.add(plan.name)
                with suppress(OSError, InputError):  # The runs matter more. The final summary will name the cause.
                    # Runs that lack only probes will change no figure.
                    if any(run_status(run, self._workspace.find_run(run)).status != "done" for run in plan.runs):
                        print_provisional(self._summary(plan))

"""The warnings that a plan gives before anything trains."""

from collections.abc import Sequence

from langdit.sweep.plan import SweepPlan
from langdit.sweep.schedules import about_variants, planned_schedule_warnings


def planned_warnings(plans: Sequence[SweepPlan]) -> list[str]:
    """The warnings about the selected variants' schedules and starting weights, and about runs that are not reused."""
    of_starts = [(run.variant, warning) for plan in plans for run in plan.runs for warning in run.start.warnings]
    of_ladders = [
        f"{plan.name} takes its ladder from a study with '{key}:', which is not taken over. To reuse that study's "
        "runs, copy the entry into this sweep file."
        for plan in plans
        for key in plan.not_taken_over
    ]
    return [*planned_schedule_warnings(plans), *about_variants(of_starts), *of_ladders]

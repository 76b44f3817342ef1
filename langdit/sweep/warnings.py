"""The warnings that a plan gives before anything trains."""

from collections.abc import Sequence

from langdit.sweep.plan import SweepPlan
from langdit.sweep.schedules import about_variants, planned_schedule_warnings


def planned_warnings(plans: Sequence[SweepPlan]) -> list[str]:
    """The warnings about the selected variants' schedules and starting weights."""
    of_starts = [(run.variant, warning) for plan in plans for run in plan.runs for warning in run.start.warnings]
    return [*planned_schedule_warnings(plans), *about_variants(of_starts)]

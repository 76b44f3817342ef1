"""What the sweep's process, the scheduler and the workers tell each other."""

from typing import Any, Literal

from langdit.spec.identity import Evaluation
from langdit.spec.plugin_source import Plugin
from langdit.spec.settings import ResourceSettings
from langdit.spec.values import Settings
from langdit.workspace.run import Slot

STOP_GRACE_SECONDS = 13.0
"""How long runs get to write a checkpoint once they are told to stop."""


class Fit(Settings):
    """The largest model of a sweep, from which its one micro-batch is chosen."""

    name: str
    row_bytes: int
    parameters: int


class Job(Settings):
    """All that the requested sweeps want of one run."""

    run_id: str
    label: str
    seed: int
    spec: dict[str, Any]
    """Not yet validated, because its plugins are only loaded in the worker."""
    resources: ResourceSettings
    first_step: int
    last_step: int
    due: dict[int, tuple[Evaluation, ...]]
    parent_run_id: str | None
    data_path: str
    fit: Fit
    step_flops: float

    @property
    def slots(self) -> list[Slot]:
        return [(step, evaluation.id) for step, evaluations in self.due.items() for evaluation in evaluations]


class Setup(Settings):
    """Where jobs run. The scheduler answers it with `ready` or `refused`."""

    workspace: str
    address: str | None
    """None for the embedded cluster."""
    token: str
    """Names this session: its keys in Ray, and the file by which nodes prove that they see the workspace."""
    scratch: str
    demands: tuple[ResourceSettings, ...]

    @property
    def token_path(self) -> str:
        return f"sessions/{self.token}.json"


class Plan(Settings):
    jobs: tuple[Job, ...]
    plugins: tuple[Plugin, ...]
    scorers: dict[str, str]
    """For each scorer: a local folder, or on a cluster its path in the workspace."""


class Assignment(Settings):
    """One attempt at one job."""

    ticket: str
    setup: Setup
    job: Job
    plugins: tuple[Plugin, ...]
    scorers: dict[str, str]


class Outcome(Settings):
    """How one attempt at a job ended. `crashed` is tried again; `failed` is what a retry cannot mend."""

    status: Literal["done", "stopped", "diverged", "failed", "crashed", "busy"]
    cause: str = ""
    trace: str = ""


class Event(Settings):
    kind: Literal["ready", "refused", "note", "started", "requeued", "finished", "closed"]
    run_id: str = ""
    message: str = ""
    outcome: Outcome | None = None

"""What the sweep's process, the scheduler and the workers tell each other."""

from collections.abc import Sequence
from typing import Literal, Protocol

from langdit.config.settings import ResourceSettings
from langdit.registry.plugin_code import Plugin
from langdit.sweep.run import Run
from langdit.values import Settings
from langdit.workspace.runs.folder import State

STOP_GRACE_SECONDS = 13.0
"""The least that runs get by default to write a checkpoint, once they are told to stop."""


class Setup(Settings):
    """Where runs go. The scheduler answers it with `ready` or `refused`."""

    workspace: str
    address: str | None
    """None for the embedded cluster."""
    token: str
    """Names this session: its keys in Ray, and the file by which nodes prove that they see the workspace."""
    scratch: str
    demands: tuple[ResourceSettings, ...]
    bfloat16: bool
    """Whether any run trains in it."""
    log_path: str = ""
    """Where in the workspace Ray's log goes."""

    @property
    def token_path(self) -> str:
        return f"sessions/{self.token}.json"


class Job(Settings):
    """The runs of a command. One attempt gets a plan of its one run, with just the plugins that it may load."""

    runs: tuple[Run, ...]
    plugins: tuple[Plugin, ...]
    scorers: dict[str, str]
    """For each scorer: a local folder, or on a cluster its path in the workspace."""

    @property
    def plugin_ids(self) -> tuple[str, ...]:
        return tuple(plugin.id for plugin in self.plugins)

    def narrowed(self, run: Run, plugin_ids: Sequence[str]) -> "Job":
        by_id = dict(zip(self.plugin_ids, self.plugins, strict=True))
        return Job(runs=(run,), plugins=tuple(by_id[each] for each in plugin_ids), scorers=self.scorers)


class Outcome(Settings):
    """How one attempt at a run ended."""

    status: State
    cause: str = ""
    trace: str = ""
    retry: bool = False
    """Whether another attempt may do better: after a crash, or when another process held the run."""
    may_be_a_bug: bool = False
    """For an error that a passing fault and a mistake can both raise. Twice the same is taken as a mistake."""


class Process(Settings):
    pid: int
    stacks: str
    """The file on its node to which it writes them when it is asked."""


class WorkerReport(Settings):
    """What a worker says of itself, twice a second."""

    node: str
    process: Process
    number: int
    beats: int
    has_a_pace: bool
    slowest_step: float
    stop_grace: float


class Event(Settings):
    kind: Literal["ready", "refused", "note", "started", "ended", "stopping", "closed"]
    run_id: str = ""
    message: str = ""
    outcome: Outcome | None = None
    """None after an attempt from which the run goes back into the queue."""
    seconds: float = 0
    """How long the runs get to stop."""


class Scheduler(Protocol):
    log_url: str

    def send(self, plan: Job, /) -> None: ...
    def next_event(self, timeout: float) -> Event | None: ...

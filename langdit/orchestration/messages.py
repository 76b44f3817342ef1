"""The messages between the sweep's own process, the scheduler and the workers."""

from collections.abc import Sequence
from typing import Literal, Protocol

from langdit.config.settings import ResourceSettings
from langdit.orchestration.capacity import NodeGroup
from langdit.registry.plugin import Plugin
from langdit.sweep.run import Run
from langdit.values import Settings
from langdit.workspace.run_folders.folder import State

STOP_GRACE_SECONDS = 13.0
"""The least time that runs get by default to write a checkpoint, once they are told to stop."""


class Setup(Settings):
    """Where a command's runs go, and what they need there. The scheduler answers it with `ready` or `refused`."""

    workspace: str
    address: str | None
    """The cluster's address, or None for this machine."""
    demands: tuple[ResourceSettings, ...]
    """The distinct resources that the runs ask for."""
    bfloat16: bool
    """Whether any run trains in bfloat16."""
    session_id: str = ""
    """Keeps this command's keys in Ray apart from other commands'."""
    scratch: str = ""
    """A temporary folder for Ray."""
    log_path: str = ""
    """Where in the workspace Ray's log goes."""
    network_settings: dict[str, str] = {}  # noqa: RUF012
    """The command's environment variables for NCCL and Gloo. A cluster's workers would inherit only their node's."""

    @property
    def marker_path(self) -> str:
        """The file that a node reads to prove that it sees the workspace."""
        return f"sessions/{self.session_id}.json"


class Job(Settings):
    """Runs, with the plugins and scorers that they need.

    A scheduler is sent all of a command's runs. A worker is sent one, with only the plugins that it may load.
    """

    runs: tuple[Run, ...]
    plugins: tuple[Plugin, ...]
    scorers: dict[str, str]
    """By content hash, each scorer's local folder, or on a cluster its path in the workspace."""

    @property
    def run(self) -> Run:
        """The one run of a worker's job."""
        (run,) = self.runs
        return run

    @property
    def plugin_ids(self) -> tuple[str, ...]:
        """The ids of its plugins, in the order of loading."""
        return tuple(plugin.id for plugin in self.plugins)

    def for_attempt(self, run: Run, plugin_ids: Sequence[str]) -> "Job":
        """The job of one attempt: this run, with only these plugins."""
        by_id = {plugin.id: plugin for plugin in self.plugins}
        return Job(runs=(run,), plugins=tuple(by_id[plugin_id] for plugin_id in plugin_ids), scorers=self.scorers)


class Outcome(Settings):
    """How one attempt at a run ended."""

    status: State
    cause: str = ""
    trace: str = ""
    retry: bool = False
    """Whether another attempt may do better: after a crash, or when another process held the run."""
    may_be_a_bug: bool = False
    """Whether a mistake in the code could have raised the error too. If it then repeats, the run has failed."""


class WorkerProcess(Settings):
    """A worker's process on its node."""

    pid: int
    stacks_file: str
    """The file to which it writes its stack traces when it is asked."""


class WorkerReport(Settings):
    """A worker's heartbeat, which it sends to the watchdog twice a second."""

    node: str
    reservation: str
    """The id of the placement group that holds its cores."""
    process: WorkerProcess
    number: int
    """Counts the reports, so it stands still only if the whole process is frozen."""
    beats: int
    """Counts the worker's steps and batches."""
    has_a_pace: bool
    """Whether it is taking training steps, whose usual length is known."""
    slowest_step: float
    stop_grace: float
    """The seconds that it needs to stop at a checkpoint."""


class Event(Settings):
    """What a scheduler tells the sweep's own process."""

    kind: Literal["ready", "refused", "note", "started", "ended", "stopping", "closed"]
    run_id: str = ""
    message: str = ""
    """With `closed`: why the scheduler gave up, if it did."""
    outcome: Outcome | None = None
    """With `ended`: the run's outcome, or None if it goes back into the queue."""
    runs_at_once: int = 1
    """With `ready`: how many runs the machines can hold."""
    nodes: tuple[NodeGroup, ...] = ()
    """With `ready`: the most that those machines can give."""
    seconds: float = 0
    """With `stopping`: how long the runs get to stop."""


class Scheduler(Protocol):
    """Gets a job's runs done, and tells what happens as events."""

    log_url: str

    def send(self, job: Job, /) -> None:
        """Starts on the job's runs."""

    def next_event(self, timeout: float) -> Event | None:
        """Gives the next event, or None if none comes in `timeout` seconds. The last is `closed`."""

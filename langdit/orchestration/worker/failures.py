"""Turns an error in a worker into its run's outcome: what to tell the user, and whether to try again."""

import re
import traceback

from langdit import registry
from langdit.errors import InputError, first_line, is_disk_full
from langdit.orchestration.messages import Job, Outcome
from langdit.registry.kinds import KINDS
from langdit.registry.plugin_code import blame, line_in_plugin
from langdit.registry.table import Part
from langdit.values import as_list
from langdit.workspace.stores.documents import DamagedFileError

_MISTAKES = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    NotImplementedError,
    RecursionError,
    SyntaxError,
    TypeError,
    ValueError,
)
"""Errors that the same code would raise again."""
_DEVICES_AND_NETWORKS = re.compile(r"cuda|cudnn|cublas|nccl|gloo|connection|timed? ?out", re.IGNORECASE)


def _is_machine_fault(error: Exception) -> bool:
    # torch raises RuntimeError for a lost peer and for a wrong shape alike, so only the message tells.
    return isinstance(error, OSError) or bool(_DEVICES_AND_NETWORKS.search(f"{type(error).__name__} {error}"))


def _plugin_parts(job: Job) -> list[Part]:
    """The plugins' parts that the run chooses."""
    settings = [run.settings for run in (job.run, *job.run.others)]
    loaded = [part for plugin in job.plugins for part in registry.parts_of(plugin.digest)]
    return [part for part in loaded if any(part.name in as_list(each[KINDS[part.kind].chosen_by]) for each in settings)]


def _cause(error: Exception, job: Job) -> str:
    cause = f"{type(error).__name__}: {first_line(error)}"
    culprit = blame(error, _plugin_parts(job))
    if line_in_plugin(error):
        return f"{culprit} raised {cause}"
    return f"{cause} (see {culprit})" if culprit else cause


def outcome_of(error: Exception, job: Job) -> Outcome:
    """The outcome of an attempt that raised this error."""
    from langdit.training.memory import is_out_of_memory

    trace = "".join(traceback.format_exception(error))
    if isinstance(error, DamagedFileError):
        return Outcome(status="failed", cause=f"{error} Restore it, or redo its run with --retrain.")
    if isinstance(error, InputError):
        return Outcome(status="failed", cause=_cause(error, job) if line_in_plugin(error) else str(error))
    if is_disk_full(error):
        cause = "the disk is full. Nothing already written is harmed: free some space and run the same command."
        return Outcome(status="failed", cause=cause, trace=trace)
    if is_out_of_memory(error):
        cause = "it ran out of memory. Lower resources.micro_batch, which continues the same run."
        return Outcome(status="failed", cause=cause, trace=trace)
    retry = not isinstance(error, _MISTAKES)
    may_be_a_bug = not _is_machine_fault(error)
    return Outcome(status="failed", cause=_cause(error, job), trace=trace, retry=retry, may_be_a_bug=may_be_a_bug)

"""Turns an error in a worker into its run's outcome: what to tell the user, and whether to try again."""

import traceback

from langdit import registry
from langdit.errors import InputError, is_disk_full
from langdit.orchestration.messages import Job, Outcome
from langdit.registry.kinds import KINDS
from langdit.registry.plugin_code import blame, explained, line_in_plugin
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
_WRONG_PATHS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)
_DEVICES_AND_NETWORKS = ("torch.cuda.", "torch.distributed.", "ray.")


def _is_machine_fault(error: Exception) -> bool:
    """Judges by the error's type and by where it was raised. Its message may hold any word."""
    import torch

    if isinstance(error, OSError):
        return not (isinstance(error, _WRONG_PATHS) and line_in_plugin(error))
    if isinstance(error, torch.AcceleratorError | torch.distributed.DistError):
        return True
    # Gloo raises a plain RuntimeError for a lost peer.
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(modules) and f"{modules[-1]}.".startswith(_DEVICES_AND_NETWORKS)


def _plugin_parts(job: Job) -> list[Part]:
    """The plugins' parts that the run chooses."""
    settings = [run.settings for run in (job.run, *job.run.others)]
    loaded = [part for plugin in job.plugins for part in registry.parts_of(plugin.digest)]
    return [part for part in loaded if any(part.name in as_list(each[KINDS[part.kind].chosen_by]) for each in settings)]


def _cause(error: Exception, job: Job) -> str:
    cause = explained(error)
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

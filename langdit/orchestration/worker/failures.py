"""What an error in a worker means for its run."""

import re
import traceback

from langdit.errors import InputError, first_line, is_disk_full
from langdit.orchestration.messages import Job, Outcome
from langdit.registry import table as registry
from langdit.registry.kinds import KINDS
from langdit.registry.plugin_code import blame, line_in_plugin
from langdit.registry.table import Part
from langdit.values import as_list
from langdit.workspace.stores.documents import DamagedFileError

_MISTAKES = (
    *(ArithmeticError, AssertionError, AttributeError, ImportError, LookupError, NameError),
    *(NotImplementedError, RecursionError, SyntaxError, TypeError, ValueError),
)
"""The same code would raise them again."""
_DEVICES_AND_NETWORKS = re.compile(r"cuda|cudnn|cublas|nccl|gloo|connection|timed? ?out", re.IGNORECASE)


def _is_of_the_machine(error: Exception) -> bool:
    """torch raises RuntimeError for a lost peer and for a wrong shape alike, so only the message tells."""
    return isinstance(error, OSError) or bool(_DEVICES_AND_NETWORKS.search(f"{type(error).__name__} {error}"))


def _plugin_parts(plan: Job) -> list[Part]:
    settings = [run.settings for run in (plan.runs[0], *plan.runs[0].others)]
    loaded = [part for plugin in plan.plugins for part in registry.parts_of(plugin.digest)]
    return [part for part in loaded if any(part.name in as_list(each[KINDS[part.kind].chosen_by]) for each in settings)]


def _cause(error: Exception, plan: Job) -> str:
    cause, culprit = f"{type(error).__name__}: {first_line(error)}", blame(error, _plugin_parts(plan))
    if line_in_plugin(error):
        return f"{culprit} raised {cause}"
    return f"{cause} (see {culprit})" if culprit else cause


def outcome_of(error: Exception, plan: Job) -> Outcome:
    from langdit.training.memory import is_out_of_memory

    trace = "".join(traceback.format_exception(error))
    if isinstance(error, DamagedFileError):
        return Outcome(status="failed", cause=f"{error} Restore it, or redo its run with --retrain.")
    if isinstance(error, InputError):
        return Outcome(status="failed", cause=_cause(error, plan) if line_in_plugin(error) else str(error))
    if is_disk_full(error):
        cause = "the disk is full. Nothing already written is harmed: free some space and run the same command."
        return Outcome(status="failed", cause=cause, trace=trace)
    if is_out_of_memory(error):
        cause = "it ran out of memory. Lower resources.micro_batch, which continues the same run."
        return Outcome(status="failed", cause=cause, trace=trace)
    retry, may_be_a_bug = not isinstance(error, _MISTAKES), not _is_of_the_machine(error)
    return Outcome(status="failed", cause=_cause(error, plan), trace=trace, retry=retry, may_be_a_bug=may_be_a_bug)

"""What an error in a worker means for its run."""

import traceback

from langdit.errors import InputError, first_line, is_disk_full
from langdit.orchestration.jobs import Outcome
from langdit.workspace.store import DamagedFileError


def outcome_of(error: Exception) -> Outcome:
    from langdit.training.memory import is_out_of_memory

    trace = "".join(traceback.format_exception(error))
    if isinstance(error, DamagedFileError):
        return Outcome(status="failed", cause=f"{error} Restore it, or redo its run with --retrain.")
    if isinstance(error, InputError):
        return Outcome(status="failed", cause=str(error))
    if is_disk_full(error):
        cause = "the disk is full. Nothing already written is harmed: free some space and run the same command."
        return Outcome(status="failed", cause=cause, trace=trace)
    if is_out_of_memory(error):
        cause = "it ran out of memory. Lower resources.micro_batch, which leaves the experiment as it is."
        return Outcome(status="failed", cause=cause, trace=trace)
    return Outcome(status="crashed", cause=f"{type(error).__name__}: {first_line(error)}", trace=trace)

"""Repairs a damaged checkpoint that is not its run's latest, by putting one that was trained again in its place."""

from contextlib import suppress

from langdit.errors import InputError
from langdit.training.checkpoint import Checkpoint
from langdit.workspace.run_folders.folder import RunFolder
from langdit.workspace.stores.documents import DamagedFileError

_MAX_REPAIRS = 3


class DamagedCheckpointError(DamagedFileError):
    """A run's checkpoint at `step` failed its checksums while it was read."""

    def __init__(self, step: int, damage: DamagedFileError) -> None:
        super().__init__(str(damage))
        self.step = step


def schedule_repair(folder: RunFolder, step: int, damage: DamagedFileError) -> None:
    """Records that a checkpoint must be trained again. Gives up after three repairs of one checkpoint."""
    set_aside = folder.store.children(f"{folder.path}/damaged")
    repairs = sum(name.startswith(f"step-{step:09d}-") for name in set_aside)
    if repairs >= _MAX_REPAIRS:
        raise damage
    folder.update_state(redo=sorted({*folder.state().redo, step}))
    folder.warn(f"{damage} It is trained again.")


def valid_step_before(folder: RunFolder, step: int) -> int | None:
    """Returns the latest earlier step that training can go on from, if any."""
    for earlier in reversed([each for each in folder.checkpoint_steps() if each < step]):
        with suppress(InputError):
            Checkpoint.of(folder, earlier).require_optimizer()
            Checkpoint.of(folder, earlier).verify()
            return earlier
    return None


def replacement(folder: RunFolder) -> Checkpoint:
    """Returns the place where a repaired checkpoint is written, so that the damaged one goes only once it is whole."""
    return Checkpoint(folder.store, f"{folder.path}/checkpoints/redone")


def put_in_place(folder: RunFolder, step: int) -> None:
    """Moves the replacement to its step. The step's evaluations stay if the weights came out the same to the bit."""
    new = replacement(folder)
    is_same = False
    with suppress(DamagedFileError):
        weights = [each.manifest()["files"]["ema.safetensors"] for each in (new, Checkpoint.of(folder, step))]
        is_same = weights[0] == weights[1]
    folder.set_aside_checkpoint(step, with_evaluations=not is_same)
    folder.store.move(new.path, folder.checkpoint_path(step))
    folder.update_state(redo=[each for each in folder.state().redo if each != step])
    outcome = "to the same weights" if is_same else "and is evaluated again"
    folder.log(f"Step {step} was trained again, {outcome}.")

"""A damaged checkpoint that is not its run's latest: noting it, and putting one that was trained again in its place."""

from contextlib import suppress

from langdit.errors import InputError
from langdit.training.checkpoint import Checkpoint
from langdit.workspace.runs.folder import RunFolder
from langdit.workspace.stores.documents import DamagedFileError

_MOST_TIMES = 3


class DamagedCheckpointError(DamagedFileError):
    def __init__(self, step: int, damage: DamagedFileError) -> None:
        super().__init__(str(damage))
        self.step = step


def ask_to_redo(folder: RunFolder, step: int, damage: DamagedFileError) -> None:
    """A disk that spoils one checkpoint again and again is not fought for ever."""
    if (
        sum(name.startswith(f"step-{step:09d}-") for name in folder.store.children(f"{folder.path}/damaged"))
        >= _MOST_TIMES
    ):
        raise damage
    folder.update_state(redo=sorted({*folder.state().redo, step}))
    folder.warn(f"{damage} It is trained again.")


def sound_step_before(folder: RunFolder, step: int) -> int | None:
    for earlier in reversed([each for each in folder.checkpoint_steps() if each < step]):
        with suppress(InputError):
            Checkpoint.of(folder, earlier).require_optimizer()
            Checkpoint.of(folder, earlier).verify()
            return earlier
    return None


def replacement(folder: RunFolder) -> Checkpoint:
    """Where it is written, so that the damaged one goes only once this is whole."""
    return Checkpoint(folder.store, f"{folder.path}/checkpoints/redone")


def put_in_place(folder: RunFolder, step: int) -> None:
    """The step's evaluations stay if the weights came out the same to the bit."""
    new, is_same = replacement(folder), False
    with suppress(DamagedFileError):
        weights = [each.manifest()["files"]["ema.safetensors"] for each in (new, Checkpoint.of(folder, step))]
        is_same = weights[0] == weights[1]
    folder.set_aside_checkpoint(step, with_evaluations=not is_same)
    folder.store.move(new.path, folder.checkpoint_path(step))
    folder.update_state(redo=[each for each in folder.state().redo if each != step])
    folder.log(f"Step {step} was trained again{', to the same weights' if is_same else ', and is evaluated again'}.")

"""Real processes for the tests: started with a mark, so that exactly those can be found and ended."""

import os
import random
import socket
import subprocess
import time
import uuid
from contextlib import suppress

import psutil
import pytest

isolated = pytest.mark.skipif("LANGDIT_TEST_ISOLATED" not in os.environ, reason="needs tests/isolated")

# From 32768 up, the kernel may give a port to any socket before its test binds it. Ray's workers stay below 30000.
# Each process has its own order, since several may run tests at once.
_UNUSED_PORTS = iter(random.SystemRandom().sample(range(30_000, 32_768), 2_768))

# A run that chooses this plugin's optimiser, which is AdamW, has its rank zero stand still once at a chosen point.
TRAPPED = {"train.optimizer": "trapped"}
TRAP = """
import json, os, time
from pathlib import Path
from langdit import plugins
from langdit.evaluation.model_evaluator import ModelEvaluator
from langdit.training.optimizers import adamw
from langdit.training.step import TrainStep
from langdit.workspace.stores.base import LocalStore

plugins.optimizer("trapped")(adamw)

def trap(owner, method, phase, when):
    original = getattr(owner, method)
    def trapped(*arguments):
        armed = Path(os.environ["TRAPS"], phase)
        if os.environ.get("RANK", "0") == "0" and when(*arguments) and armed.exists():
            armed.with_name("environment.json").write_text(json.dumps(dict(os.environ)))
            armed.write_text(str(os.getpid()))
            armed.rename(armed.with_suffix(".sprung"))
            while armed.with_suffix(".sprung").exists():
                time.sleep(0.1)
        return original(*arguments)
    setattr(owner, method, trapped)

trap(TrainStep, "step", "training", lambda self, step, tokens: step == 6)
trap(LocalStore, "writing", "checkpoint", lambda self, path: path.endswith("08/optimizer.safetensors"))
trap(ModelEvaluator, "samples", "evaluation", lambda *arguments: True)
"""


def wait_for(condition, what, seconds=300):
    """Waits until the condition gives something true, and gives that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return result


def free_port():
    """A port on loopback that nothing listens on, and that no earlier call gave."""
    for port in _UNUSED_PORTS:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("every port that the tests may use is taken")


def is_listening(port):
    """Whether something listens on this port of loopback."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Started:
    """A command that runs in the background, in a session of its own, with its output in a file."""

    def __init__(self, arguments, folder, environment=None, **options):
        self._mark = uuid.uuid4().hex
        self._log = folder / f"{self._mark}.log"
        # Ray renames its workers, which would overwrite the environment that holds the mark.
        marked = os.environ | (environment or {}) | {"LANGDIT_TEST_MARK": self._mark, "SPT_NOENV": "1"}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, arguments)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=marked,
                start_new_session=True,
                **options,
            )

    @property
    def output(self):
        """All that it has printed so far."""
        return self._log.read_text()

    def family(self):
        """Every live process that descends from this one, orphans included."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("LANGDIT_TEST_MARK") == self._mark:
                    found.append(process)
        return found

    def wait_for(self, condition, what):
        """Waits for the condition, and fails at once if the command ends first."""

        def reached():
            result = condition()
            assert result or self.process.poll() is None, f"it ended before {what}:\n{self.output}"
            return result

        return wait_for(reached, what)

    def finish(self, expect=0):
        """Waits for the command to end with this exit code, and gives its output."""
        assert self.process.wait(600) == expect, self.output
        return self.output

    def kill(self):
        """Kills the command and all that it started."""
        while family := self.family():
            for process in family:
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(0.05)
        self.process.wait()


class Traps:
    """Writes the plugin trap.py, which holds a worker still in training, in a checkpoint or in an evaluation."""

    def __init__(self, folder):
        self._folder = folder
        (folder / "trap.py").write_text(TRAP)

    def arm(self, *phases):
        """Makes the next worker that reaches each of these phases stand still there."""
        for phase in phases:
            (self._folder / phase).touch()

    def caught(self, phase, started):
        """Waits for a worker to stand at the trap, and gives its process."""
        sprung = self._folder / f"{phase}.sprung"
        started.wait_for(sprung.exists, f"the {phase} trap")
        return psutil.Process(int(sprung.read_text()))

    def release(self, phase):
        """Lets the worker at the trap go on."""
        (self._folder / f"{phase}.sprung").unlink()

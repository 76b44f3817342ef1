"""Checks that this machine can train and sample correctly, and says how fast. It needs no data.

`python -m langdit.doctor` runs on a machine that has only torch, numpy, safetensors, pydantic and yaml.
"""

import argparse
import json
import platform
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from langdit import registry
from langdit.config.settings import RunSpec
from langdit.doctor import agreement, exchange, machine
from langdit.doctor.check import Check, CheckFunction, check_in_subprocess
from langdit.errors import InputError
from langdit.sweep.planner import scale_spec
from langdit.version import __version__

_NAME_COLUMNS = 22


def _device_type(name: str | None) -> str:
    # A GPU that torch cannot use is the first thing to report, so the driver's own tool counts as a sign of one.
    if name is None:
        return "cuda" if shutil.which("nvidia-smi") or torch.cuda.device_count() else "cpu"
    if name.lower() not in ("cpu", "cuda"):
        raise InputError(f"the device '{name}' is not known. Use cpu or cuda. CUDA_VISIBLE_DEVICES chooses the GPUs.")
    return name.lower()


def checks(spec: RunSpec) -> Iterator[Check]:
    """Runs every check. If bfloat16 or the compiler fails, the later checks do without it, and still say something."""
    device = torch.device("cuda", 0) if spec.resources.device == "cuda" else torch.device("cpu")
    (driver,) = check_in_subprocess({"driver": partial(machine.driver, device)})
    yield driver

    def run(**functions: CheckFunction) -> Iterator[Check]:
        if driver.ok:
            return check_in_subprocess(functions)
        detail = "It cannot run until the driver check passes. --device cpu checks the CPU."
        return (Check(name, False, detail) for name in functions)

    (bfloat16,) = run(bfloat16=partial(machine.bfloat16, device))
    yield bfloat16
    (compiler,) = run(compiler=partial(machine.compiler, device))
    yield compiler
    if not bfloat16.ok:
        spec = spec.model_copy(update={"train": spec.train.model_copy(update={"precision": "fp32"})})
    if not compiler.ok:
        spec = spec.model_copy(update={"resources": spec.resources.model_copy(update={"compile": False})})
    yield from run(memory=partial(machine.memory, spec, device))
    yield from run(randomness=partial(machine.randomness, device))
    yield from run(exchange=partial(exchange.exchange, device))
    # These go side by side, since most of their time is compiling.
    formulations = {
        part.name: partial(agreement.agreement, part.name, device, bfloat16.ok, spec.resources.compile)
        for part in registry.parts_of(None)
        if part.kind == "formulation"
    }
    yield from run(**formulations)
    yield from run(speed=partial(machine.speed, spec))


def _as_text(check: Check) -> str:
    start = f"{'ok' if check.ok else 'FAILED':<7}{check.name}".ljust(_NAME_COLUMNS)
    width = shutil.get_terminal_size().columns
    return textwrap.fill(
        check.detail, width, initial_indent=start, subsequent_indent=" " * _NAME_COLUMNS, break_on_hyphens=False
    )


def print_report(device: str | None, scale: str | None, overrides: Sequence[str], as_json: bool) -> bool:
    """Runs and prints every check, and gives whether all passed."""
    device_type = _device_type(device)
    if not scale:
        scale = "paper" if device_type == "cuda" else "laptop"
    spec = scale_spec(scale, [*overrides, f"resources.device={device_type}"])
    output = sys.stderr if as_json else sys.stdout
    print(f"Checking {device_type}, for the scale {scale}.", file=output, flush=True)
    done = []
    for check in checks(spec):
        print(_as_text(check), file=output, flush=True)
        done.append(check)
    if as_json:
        versions = {"langdit": __version__, "torch": torch.__version__, "python": platform.python_version()}
        asked = {"system": platform.platform(), "device": device_type, "scale": scale, "set": list(overrides)}
        print(json.dumps(versions | asked | {"checks": [check._asdict() for check in done]}, indent=1))
    return all(check.ok for check in done)


def main() -> None:
    """The command line of `python -m langdit.doctor`."""
    parser = argparse.ArgumentParser(prog="python -m langdit.doctor", description=__doc__)
    parser.add_argument("--device", help="cpu or cuda. By default cuda, if this machine has a GPU.")
    parser.add_argument("--scale", help="For memory and speed. By default paper on a GPU, and laptop on a CPU.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    try:
        sys.exit(0 if print_report(options.device, options.scale, options.set, options.json) else 1)
    except InputError as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        sys.exit(130)

"""Checks that this machine can run what a spec asks for. Each refusal says what to do."""

import os
import shutil
import sysconfig
from pathlib import Path

import torch

from langdit.errors import InputError, first_line

_FIRST_BFLOAT16_CAPABILITY = 8


def require_driver() -> None:
    """Raises InputError unless this build of torch can start CUDA with the machine's driver."""
    if torch.version.cuda is None:
        raise InputError(f"torch {torch.__version__} is built without CUDA. Install a CUDA build of torch.")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise InputError(
            f"torch {torch.__version__} needs a GPU whose driver supports CUDA {torch.version.cuda}, and says: "
            f"{first_line(error)} Compare that with `nvidia-smi`. Update the driver, or install a torch built for it."
        ) from None


def require_bfloat16(device: torch.device) -> None:
    """Raises InputError if the device is a GPU without bfloat16 products."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < _FIRST_BFLOAT16_CAPABILITY:
        raise InputError(
            f"{torch.cuda.get_device_name(device)} is older than Ampere, and lacks the products that bf16 needs. "
            "Set train.precision=fp32."
        )


def require_compiler(device: torch.device) -> str:
    """Returns the path of the compiler that `torch.compile` needs, or raises InputError."""
    # Triton builds its launchers in C, and a CPU's kernels are in C++.
    variable = "CC" if device.type == "cuda" else "CXX"
    names = ["gcc", "clang"] if device.type == "cuda" else ["g++"]
    if variable in os.environ:
        names = [os.environ[variable]]
    for name in names:
        path = shutil.which(name)
        if path is not None:
            break
    else:
        raise _missing_for_compile(names[0])
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise _missing_for_compile("Python.h")
    return path


def _missing_for_compile(name: str) -> InputError:
    return InputError(
        f"resources.compile needs {name}, which is missing. Install it "
        "(on Debian and Ubuntu: apt-get install g++ python3-dev), or set resources.compile=false."
    )


def require_supported(device: torch.device, bfloat16: bool, compiles: bool) -> None:
    """Raises InputError unless the device has the driver, the precision and the compiler that a run needs."""
    if device.type == "cuda":
        require_driver()
    if bfloat16:
        require_bfloat16(device)
    if compiles:
        require_compiler(device)

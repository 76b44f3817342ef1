"""Whether this machine can run what a spec asks for. Each refusal says what to do."""

import os
import shutil
import sysconfig
from pathlib import Path

import torch

from langdit.errors import InputError, first_line

_FIRST_BFLOAT16_CAPABILITY = 8


def require_driver() -> None:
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
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < _FIRST_BFLOAT16_CAPABILITY:
        raise InputError(
            f"{torch.cuda.get_device_name(device)} is older than Ampere, and lacks the products that bf16 needs. "
            "Set train.precision=fp32."
        )


def require_compiler(device: torch.device) -> str:
    """Gives its path. Triton builds its launchers in C, and a CPU's kernels are in C++."""
    variable, usual = ("CC", ["gcc", "clang"]) if device.type == "cuda" else ("CXX", ["g++"])
    names = [os.environ[variable]] if variable in os.environ else usual
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None or not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise InputError(
            f"resources.compile needs {names[0] if path is None else 'Python.h'}, which is missing. Install it "
            "(on Debian and Ubuntu: apt-get install g++ python3-dev), or set resources.compile=false."
        )
    return path


def require_fit(device: torch.device, bfloat16: bool, compiles: bool) -> None:
    if device.type == "cuda":
        require_driver()
    if bfloat16:
        require_bfloat16(device)
    if compiles:
        require_compiler(device)

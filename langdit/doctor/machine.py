"""The checks of the device itself. Each gives what it found, or raises InputError with what to do."""

import os
import platform
import shutil
import subprocess

import torch
from torch import Tensor

from langdit import bench
from langdit.config.settings import RunSpec
from langdit.doctor.check import SEND_REPORT
from langdit.errors import InputError, first_line
from langdit.model.products import add_product
from langdit.model.randomness import Draws
from langdit.sweep import costs
from langdit.training import preflight
from langdit.training.memory import is_out_of_memory, needed_bytes

_FLOAT32_ERROR = 1e-5
_GIB = 2**30


def relative_error(ours: Tensor, exact: Tensor) -> float:
    """The norm of the difference, relative to the norm of the exact value."""
    return float((ours.cpu().double() - exact).norm() / exact.norm())


def require_near(what: str, error: float, limit: float) -> str:
    """Raises InputError if the error is over the limit, and otherwise gives it as text."""
    if not error <= limit:  # NaN fails too.
        raise InputError(f"{what} is off by {error:.1e}, where {limit:.0e} is allowed. {SEND_REPORT}")
    return f"{error:.0e}"


def _operands(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    left, right = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0)).to(dtype)
    return left, right


def _product_error(device: torch.device, dtype: torch.dtype) -> float:
    left, right = _operands(dtype)
    product = add_product(torch.ones(left.shape, device=device), left.to(device), right.to(device))
    return relative_error(product, 1 + left.double() @ right.double())


def _gpus() -> str:
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    cards = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    if not shutil.which("nvidia-smi"):
        return cards
    query = ["nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader"]
    version = subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()
    return f"{cards}, driver {version}"


def driver(device: torch.device) -> str:
    """Checks that torch can compute on the device, in true float32."""
    if device.type == "cpu":
        found = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), which needs no driver"
    else:
        preflight.require_driver()
        found = _gpus()
        try:
            torch.ones(1, device=device).exp().item()
        except RuntimeError as error:
            raise InputError(
                f"torch {torch.__version__} cannot run on {found}: {first_line(error)}. It is built for "
                f"{', '.join(torch.cuda.get_arch_list())}. Free the card, or install a torch that is built for it."
            ) from None
    require_near("A float32 product", _product_error(device, torch.float32), _FLOAT32_ERROR)
    return f"{found}; torch {torch.__version__}."


def bfloat16(device: torch.device) -> str:
    """Checks that products of bfloat16 matrices accumulate in float32."""
    preflight.require_bfloat16(device)
    error = require_near("A bfloat16 product", _product_error(device, torch.bfloat16), _FLOAT32_ERROR)
    return f"Products of bfloat16 keep a float32 result, to {error}."


def _log_sum(values: Tensor) -> Tensor:
    return values.exp().sum(-1).log()


def compiler(device: torch.device) -> str:
    """Checks that torch.compile works and gives the right result."""
    path = preflight.require_compiler(device)
    values, _ = _operands(torch.float32)
    try:
        compiled = torch.compile(_log_sum, fullgraph=True)(values.to(device))
    except Exception as error:  # Dynamo, Inductor and Triton each have errors of their own.
        raise InputError(
            f"torch.compile fails with {path}: {first_line(error)}. Mend that compiler, or set resources.compile=false."
        ) from None
    require_near("A compiled sum", relative_error(compiled, _log_sum(values.double())), _FLOAT32_ERROR)
    return f"torch.compile works, with {path}."


def memory(spec: RunSpec, device: torch.device) -> str:
    """Checks that a run of the spec fits in the device's memory."""
    rows = bench.micro_batch(spec, device)
    activation_bytes = rows * costs.activation_bytes_per_row(spec)
    needed = needed_bytes(device, spec.resources.gpu_share, activation_bytes, costs.parameters(spec))
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        found = f"{free / _GIB:.1f} of {total / _GIB:.1f} GiB are free"
    else:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        found = f"There are {free / _GIB:.1f} GiB"
    found += f", and a run with a micro-batch of {rows} needs up to {needed / _GIB:.1f}."
    if needed > free:
        raise InputError(f"{found} End what else uses the memory, or lower resources.micro_batch or the scale.")
    return found


def randomness(device: torch.device) -> str:
    """Checks that a row's noise does not depend on the rows beside it, which paired variants rely on."""
    together = Draws(0, 1, range(4), device).normal("noise", 2**18)
    alone = Draws(0, 1, [2], device).normal("noise", 2**18)
    if not torch.equal(together[2], alone[0]):
        raise InputError(f"A row's noise depends on its batch. {SEND_REPORT}")
    moments = together.double() @ together.double().T / together.shape[1]
    error = require_near("The noise's covariance", relative_error(moments, torch.eye(4).double()), 0.02)
    return f"Each row has noise of its own, whatever its batch, with unit covariance to {error}."


def speed(spec: RunSpec) -> str:
    """Measures how fast one worker trains the spec."""
    try:
        measured = bench.measure(spec, "train", False, spec.resources.threads)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise InputError("A training step ran out of memory. Lower resources.micro_batch or the scale.") from None
        raise
    rate = measured["tokens_per_s"]
    rows = measured["micro_batch"]
    return (
        f"One worker trains {spec.formulation.name} in {spec.train.precision}"
        f"{', compiled,' if spec.resources.compile else ''} at {rate:,.0f} tokens/s with a micro-batch of {rows}, in "
        f"{measured['peak_bytes'] / _GIB:.1f} GiB. For `sweep plan`, set resources.tokens_per_s={rate:.0f}."
    )

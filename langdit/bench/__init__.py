"""Speed and memory of a training step and a sampling step, tuned and plain. It needs no data.

`python -m langdit.bench` runs on a machine that has only torch, numpy, safetensors, pydantic and yaml.
"""

import argparse
import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from itertools import count, product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from langdit import registry
from langdit.config.dotted import flatten, show
from langdit.config.layers import parse_overrides
from langdit.config.settings import RunSpec
from langdit.errors import InputError
from langdit.formulations.building import build
from langdit.formulations.language_model import LanguageModel
from langdit.model.buffers import keep_freed_pages
from langdit.model.counting import count_flops
from langdit.model.randomness import Draws
from langdit.processes import Parent, Subprocess, SubprocessDiedError
from langdit.registry.kinds import KINDS
from langdit.sweep import costs
from langdit.sweep.planner import scale_spec
from langdit.training.distributed import DistributedContext
from langdit.training.memory import fitting_micro_batch, is_out_of_memory, one_hot_rows, rows_token_by_token
from langdit.training.step import TrainStep

_LEAST_REPEATS = 3
_LEAST_SECONDS = 1.0
_WEIGHT_SPREAD = 0.02
_PLAIN_LOGIT_COPIES = 5
_PLAIN_SHARE_OF_MEMORY = 0.4


def _device(spec: RunSpec, threads: int | None) -> torch.device:
    if threads is not None:
        torch.set_num_threads(threads)
    if spec.resources.device == "cuda":
        return torch.device("cuda", 0)
    keep_freed_pages()
    return torch.device("cpu")


def _timings(action: Callable[[], object], device: torch.device, warm_up: int) -> list[float]:
    timings: list[float] = []
    while len(timings) < warm_up + _LEAST_REPEATS or sum(timings[warm_up:]) < _LEAST_SECONDS:
        started = time.perf_counter()
        action()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        timings.append(time.perf_counter() - started)
    return timings[warm_up:]


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, getrusage would carry over the parent's peak.
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def matrix_rate(spec: RunSpec, device: torch.device) -> float:
    """Returns the FLOP/s of a large square `torch.mm` in the spec's precision, as a second's median."""
    size = 8192 if device.type == "cuda" else 2048
    dtype = torch.bfloat16 if spec.train.precision == "bf16" and device.type == "cuda" else torch.float32
    left, right, out = (torch.randn(size, size, device=device, dtype=dtype) for _ in range(3))
    return 2 * size**3 / statistics.median(_timings(lambda: torch.mm(left, right, out=out), device, 2))


def micro_batch(spec: RunSpec, device: torch.device, plain: bool = False) -> int:
    """Returns the rows of a micro-batch: as in a run, or for `plain` as many as leave room for all their logits."""
    share = spec.resources.gpu_share
    row_bytes = costs.activation_bytes_per_row(spec)
    parameters = costs.parameters(spec)
    if plain:
        row_bytes += _PLAIN_LOGIT_COPIES * 4 * spec.data.length * spec.model.vocab_rows
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        fitting = fitting_micro_batch(device, share, row_bytes, parameters, _PLAIN_SHARE_OF_MEMORY * memory)
    else:
        fitting = fitting_micro_batch(device, share, row_bytes, parameters)
    return min(spec.resources.micro_batch or fitting, spec.train.batch)


def _as_if_trained(model: LanguageModel) -> LanguageModel:
    """Fills the layers that start at zero. A GPU multiplies zeros with less power, and so at a higher clock."""
    for parameter in model.parameters():
        if parameter.ndim and not parameter.any():
            torch.nn.init.normal_(parameter, std=_WEIGHT_SPREAD)
    return model


class _Workload(NamedTuple):
    run: Callable[[int], object]
    """Takes one step, given its number."""
    tokens: int
    flops_per_token: float


def _training(model: LanguageModel, rows: int, plain: bool) -> _Workload:
    spec = model.spec
    train_step = TrainStep(model, 0, DistributedContext(device=model.device), rows, plain)
    tokens = torch.randint(spec.model.vocab_rows, (spec.train.batch, spec.data.length), device=model.device)
    return _Workload(lambda step: train_step.step(step, tokens), tokens.numel(), costs.training_flops_per_token(spec))


@torch.no_grad()
def _sampling(model: LanguageModel, rows: int, plain: bool) -> _Workload:
    spec = model.spec
    model.eval().requires_grad_(False)
    if spec.resources.compile and not plain:
        model.compile_networks()
    timed = model.sampling_step(rows, model.vocabulary(bfloat16=spec.train.precision == "bf16", plain=plain))
    cost = costs.model_cost(spec)
    if cost.call_flops is None:
        one_row = model.sampling_step(1, model.vocabulary(plain=True))
        flops_per_position = count_flops(lambda: one_row.run(Draws(0, 0, range(1), model.device))) / timed.positions
    else:
        flops_per_position = timed.calls * cost.call_flops + (cost.choice_flops if timed.whole else 0)

    @torch.no_grad()
    def run(step: int) -> object:
        return timed.run(Draws(0, step, range(rows), model.device))

    return _Workload(run, timed.tokens, rows * timed.positions * flops_per_position / timed.tokens)


def measure(spec: RunSpec, task: str, plain: bool, threads: int | None) -> dict[str, Any]:
    """Times the task `train` or `sample`, for one row of the results. In a fresh process, the peak is its own."""
    device = _device(spec, threads)
    before = _peak_bytes(device) if device.type == "cpu" else 0
    if plain and device.type == "cuda" and spec.train.precision == "bf16":
        torch.set_float32_matmul_precision("high")  # TF32, which anyone who accepts bfloat16 would switch on.
    model = _as_if_trained(build(spec, 0).to(device))
    rows = micro_batch(spec, device, plain)
    if task == "sample" and spec.traits.one_hot:
        rows = min(rows, one_hot_rows(spec, device))
    if task == "sample" and model.samples_token_by_token:
        rows = rows_token_by_token(micro_batch(spec, device))  # As an evaluation does, and on both paths.
    workload = _training(model, rows, plain) if task == "train" else _sampling(model, rows, plain)
    steps = count(spec.train.steps)  # Past every warm-up.
    untimed = 2 if spec.resources.compile and not plain else 1
    speed = workload.tokens / statistics.median(_timings(lambda: workload.run(next(steps)), device, untimed))
    peak = _peak_bytes(device) - before
    rate = matrix_rate(spec, device)  # Right after, since the speed of a shared machine drifts from minute to minute.
    return {
        "tokens_per_s": speed,
        "peak_bytes": peak,
        "matmul_share": speed * workload.flops_per_token / rate,
        "flops_per_s": speed * workload.flops_per_token,
        "matmul_flops_per_s": rate,
        "micro_batch": rows,
    }


def _measure_as_child(parent: Parent, *arguments: Any) -> dict[str, Any]:
    return measure(*arguments)


def _measure_in_subprocess(spec: RunSpec, task: str, plain: bool, threads: int | None) -> dict[str, Any]:
    try:
        with Subprocess(_measure_as_child, spec, task, plain, threads) as child:
            return child.result()
    except (SubprocessDiedError, RuntimeError, MemoryError) as error:
        if isinstance(error, SubprocessDiedError) or is_out_of_memory(error):
            raise InputError("the benchmark ran out of memory. Lower it with --set resources.micro_batch=N.") from None
        raise


def _specs(scale: str, overrides: Sequence[str]) -> list[RunSpec]:
    """Every built-in formulation, unless one is set. The others do without the settings that do not apply to them."""
    kind = KINDS["formulation"]
    specs = [scale_spec(scale, overrides)]
    if kind.chosen_by in parse_overrides(overrides) or specs[0].formulation.name != kind.default:
        return specs
    shared = [each for each in overrides if not each.startswith(f"{kind.options_at}.")]
    defaults = flatten(RunSpec())
    for part in registry.parts_of(None):
        if part.kind == kind.name and part.name != kind.default:
            resets = [f"{key}={show(defaults[key])}" for key in part.traits.refused]
            specs.append(scale_spec(scale, [*shared, f"{kind.chosen_by}={part.name}", *resets]))
    return specs


def run(scale: str, overrides: Sequence[str], on_start: Callable[[str], None] = lambda label: None) -> dict[str, Any]:
    """Measures each formulation, task and path at a scale. It uses every core, unless `resources.threads` is set."""
    given = parse_overrides(overrides)
    specs = _specs(scale, overrides)
    on_gpu = specs[0].resources.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise InputError("resources.device is cuda, but this machine has no GPU. Add --set resources.device=cpu.")
    threads = specs[0].resources.threads if "resources.threads" in given else None
    results = []
    for spec, task, path in product(specs, ("train", "sample"), ("tuned", "plain")):
        on_start(f"{spec.formulation.name} {task} {path}")
        measured = _measure_in_subprocess(spec, task, path == "plain", threads)
        named = {"formulation": spec.formulation.name, "task": task, "path": path}
        results.append(named | measured)
    device = torch.cuda.get_device_name(0) if on_gpu else f"CPU, {threads or torch.get_num_threads()} thread(s)"
    return {"device": device, "torch": str(torch.__version__), "results": results}


def as_text(report: dict[str, Any]) -> str:
    """Formats the report of `run` as a table."""
    layout = "{:<16}{:<8}{:<7}{:>12}{:>10}{:>10}  {}"
    lines = [
        f"{report['device']}; torch {report['torch']}",
        layout.format("formulation", "task", "path", "tokens/s", "vs plain", "peak MiB", "share of the matrix rate"),
    ]
    plain = {(row["formulation"], row["task"]): row for row in report["results"] if row["path"] == "plain"}
    for row in report["results"]:
        speed = row["tokens_per_s"]
        reference = plain[row["formulation"], row["task"]]["tokens_per_s"]
        figures = f"{speed:,.0f}", f"{speed / reference:.2f}x", f"{row['peak_bytes'] / 2**20:,.0f}"
        share = f"{row['matmul_share']:.0%} of {row['matmul_flops_per_s'] / 1e9:,.0f} GFLOP/s"
        lines.append(layout.format(row["formulation"], row["task"], row["path"], *figures, share))
    return "\n".join(lines)


def print_report(scale: str, overrides: Sequence[str], as_json: bool) -> None:
    """Runs the benchmark and prints its report, with progress on standard error."""
    report = run(scale, overrides, lambda label: print(f"Measuring {label}", file=sys.stderr))
    print(json.dumps(report, indent=1) if as_json else as_text(report))


def main() -> None:
    """Runs `python -m langdit.bench`."""
    parser = argparse.ArgumentParser(prog="python -m langdit.bench", description=__doc__)
    parser.add_argument("--scale", default="laptop")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    try:
        print_report(options.scale, options.set, options.json)
    except InputError as error:
        parser.exit(2, f"error: {error}\n")

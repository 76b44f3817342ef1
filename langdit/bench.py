"""Speed and memory of a training step and a sampling step, tuned and plain. It needs no data.

`python -m langdit.bench` runs on a machine that has only torch, numpy, safetensors, pydantic and yaml.
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import count, product
from pathlib import Path
from typing import Any, TypeVar

import torch

from langdit.config.dotted import flatten, show
from langdit.config.resolve import parse_overrides
from langdit.config.settings import RunSpec
from langdit.errors import InputError
from langdit.formulations.building import build
from langdit.formulations.language_model import LanguageModel
from langdit.model import fused
from langdit.model.buffers import keep_freed_pages
from langdit.model.products import onednn_product
from langdit.model.randomness import Draws
from langdit.model.recording import STEPS_BEFORE_REPLAY
from langdit.registry import table as registry
from langdit.registry.kinds import KINDS
from langdit.sweep import costs
from langdit.sweep.planner import scale_spec
from langdit.training.distributed import DistributedContext
from langdit.training.memory import fitting_micro_batch, is_out_of_memory
from langdit.training.step import TrainStep

T = TypeVar("T")
_LEAST_REPEATS, _LEAST_SECONDS = 3, 1.0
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
    """FLOP/s of a large square product in the spec's precision, by the fastest library: a second's median."""
    size = 8192 if device.type == "cuda" else 2048
    dtype = torch.bfloat16 if spec.train.precision == "bf16" and device.type == "cuda" else torch.float32
    left, right, out = (torch.randn(size, size, device=device, dtype=dtype) for _ in range(3))
    products = [lambda: torch.mm(left, right, out=out)]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        products.append(lambda: onednn_product(left, right.T))
    return 2 * size**3 / min(statistics.median(_timings(each, device, 2)) for each in products)


def micro_batch(spec: RunSpec, device: torch.device, plain: bool = False) -> int:
    row_bytes, parameters = costs.activation_bytes_per_row(spec), costs.parameters(spec)
    fitting = fitting_micro_batch(device, spec.resources.gpu_share, row_bytes, parameters)
    if plain:
        row_bytes += _PLAIN_LOGIT_COPIES * 4 * spec.data.length * spec.model.vocab_rows
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        fitting = fitting_micro_batch(
            device, spec.resources.gpu_share, row_bytes, parameters, _PLAIN_SHARE_OF_MEMORY * memory
        )
    return min(spec.resources.micro_batch or fitting, spec.train.batch)


def _as_if_trained(model: LanguageModel) -> LanguageModel:
    """A GPU multiplies zeros with less power, and so at a higher clock, than it does real weights."""
    for parameter in model.parameters():
        if parameter.ndim and not parameter.any():
            torch.nn.init.normal_(parameter, std=_WEIGHT_SPREAD)
    return model


def measure(spec: RunSpec, task: str, plain: bool, threads: int | None) -> dict[str, Any]:
    """One row of the results. Run it in a fresh process, so that the peak is its own."""
    device = _device(spec, threads)
    before = _peak_bytes(device) if device.type == "cpu" else 0
    fused.enabled.set(not plain)
    if plain and device.type == "cuda" and spec.train.precision == "bf16":
        torch.set_float32_matmul_precision("high")  # TF32, which anyone who accepts bfloat16 would switch on.
    model, rows = _as_if_trained(build(spec, 0).to(device)), micro_batch(spec, device, plain)
    steps = count(spec.train.steps)  # Past every warm-up.
    untimed = 2 if spec.resources.compile and not plain else 1
    if task == "train":
        stepper = TrainStep(model, 0, DistributedContext(device=device), rows, plain)
        tokens = torch.randint(spec.model.vocab_rows, (spec.train.batch, spec.data.length), device=device)
        untimed += STEPS_BEFORE_REPLAY if stepper.recorded else 0
        size, flops = tokens.numel(), costs.training_flops_per_token(spec)

        def step() -> object:
            return stepper.step(next(steps), tokens)
    else:
        model.eval().requires_grad_(False)
        if spec.resources.compile and not plain:
            model.compile_networks()
        vocabulary = model.vocabulary(bfloat16=spec.train.precision == "bf16", plain=plain)
        with torch.no_grad():
            timed = model.sampling_step(rows, vocabulary)
        cost = costs.model_cost(spec)
        each_token = timed.calls * (cost.call_flops or 0) + timed.whole * cost.choice_flops
        size, flops = timed.tokens, rows * spec.data.length * each_token / timed.tokens

        @torch.no_grad()
        def step() -> object:
            return timed.run(Draws(0, next(steps), range(rows), device))

    speed = size / statistics.median(_timings(step, device, untimed))
    peak = _peak_bytes(device) - before
    rate = matrix_rate(spec, device)  # Right after, since the speed of a shared machine drifts from minute to minute.
    shares = {"matmul_share": speed * flops / rate, "flops_per_s": speed * flops, "matmul_flops_per_s": rate}
    return {"tokens_per_s": speed, "peak_bytes": peak, **shares, "micro_batch": rows}


def _in_own_process(function: Callable[..., T], *arguments: object) -> T:
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, BrokenProcessPool) or is_out_of_memory(error):
            raise InputError("the benchmark ran out of memory. Lower it with --set resources.micro_batch=N.") from None
        raise


def _specs(scale: str, overrides: Sequence[str]) -> list[RunSpec]:
    """Every built-in formulation, unless one is set. The others do without the settings that do not apply to them."""
    first, kind = scale_spec(scale, overrides), KINDS["formulation"]
    if kind.chosen_by in parse_overrides(overrides) or first.formulation.name != kind.default:
        return [first]
    shared, defaults = [each for each in overrides if not each.startswith(f"{kind.options_at}.")], flatten(RunSpec())
    others = [part for part in registry.parts_of(None) if part.kind == kind.name and part.name != kind.default]
    return [
        first,
        *(
            scale_spec(
                scale,
                [
                    *shared,
                    f"{kind.chosen_by}={part.name}",
                    *(f"{key}={show(defaults[key])}" for key in part.traits.refused),
                ],
            )
            for part in others
        ),
    ]


def run(scale: str, overrides: Sequence[str], on_start: Callable[[str], None] = lambda label: None) -> dict[str, Any]:
    """It uses every core, unless `resources.threads` is set."""
    given, specs = parse_overrides(overrides), _specs(scale, overrides)
    on_gpu = specs[0].resources.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise InputError("resources.device is cuda, but this machine has no GPU. Add --set resources.device=cpu.")
    threads = specs[0].resources.threads if "resources.threads" in given else None
    results = []
    for spec, task, path in product(specs, ("train", "sample"), ("tuned", "plain")):
        on_start(f"{spec.formulation.name} {task} {path}")
        measured = _in_own_process(measure, spec, task, path == "plain", threads)
        named = {"formulation": spec.formulation.name, "task": task, "path": path}
        results.append(named | measured)
    device = torch.cuda.get_device_name(0) if on_gpu else f"CPU, {threads or torch.get_num_threads()} thread(s)"
    return {"device": device, "torch": str(torch.__version__), "results": results}


def as_text(report: dict[str, Any]) -> str:
    layout = "{:<16}{:<8}{:<7}{:>12}{:>10}{:>10}  {}"
    lines = [
        f"{report['device']}; torch {report['torch']}",
        layout.format("formulation", "task", "path", "tokens/s", "vs plain", "peak MiB", "share of the matrix rate"),
    ]
    plain = {(row["formulation"], row["task"]): row for row in report["results"] if row["path"] == "plain"}
    for row in report["results"]:
        speed, reference = row["tokens_per_s"], plain[row["formulation"], row["task"]]["tokens_per_s"]
        figures = f"{speed:,.0f}", f"{speed / reference:.2f}x", f"{row['peak_bytes'] / 2**20:,.0f}"
        share = f"{row['matmul_share']:.0%} of {row['matmul_flops_per_s'] / 1e9:,.0f} GFLOP/s"
        lines.append(layout.format(row["formulation"], row["task"], row["path"], *figures, share))
    return "\n".join(lines)


def print_report(scale: str, overrides: Sequence[str], as_json: bool) -> None:
    report = run(scale, overrides, lambda label: print(f"Measuring {label}", file=sys.stderr))
    print(json.dumps(report, indent=1) if as_json else as_text(report))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m langdit.bench", description=__doc__)
    parser.add_argument("--scale", default="laptop")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    try:
        print_report(options.scale, options.set, options.json)
    except InputError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()

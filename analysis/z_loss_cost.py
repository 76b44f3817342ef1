"""What the example z-loss adds to a training step's peak memory and time, at the paper's vocabulary.

Each figure is from the benchmark's `measure`, on one thread of a fresh process. Arguments name the formulations.
"""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

from langdit.bench import measure
from langdit.registry.plugin_code import activate
from langdit.registry.plugin_search import read_plugin
from langdit.sweep.planner import scale_spec

EXAMPLES = Path(__file__).parent.parent / "sweeps" / "examples"
MODEL = ["model.vocab_rows=151936", "model.width=256", "model.depth=4", "model.heads=4", "model.cond_width=128"]
BATCH = ["data.length=256", "train.batch=8"]


def measured(settings: list[str]) -> dict[str, Any]:
    activate([read_plugin("z_loss.py", EXAMPLES)])
    with patch("time.perf_counter", time.process_time):  # So that the machine's other work is not counted.
        return measure(scale_spec("laptop", [*MODEL, *BATCH, *settings]), "train", plain=False, threads=1)


if __name__ == "__main__":
    print("| Formulation | Peak MiB | With a z-loss | Change | Step time with a z-loss |")
    print("|---|---:|---:|---:|---:|")
    for name in sys.argv[1:] or ["langflow", "plaid", "masked", "autoregressive"]:
        results = []
        for terms in ("[]", "z-loss"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results.append(pool.submit(measured, [f"formulation.name={name}", f"loss.terms={terms}"]).result())
        before, after = (each["peak_bytes"] / 2**20 for each in results)
        slower = results[0]["tokens_per_s"] / results[1]["tokens_per_s"]
        print(f"| {name} | {before:,.0f} | {after:,.0f} | {after / before - 1:+.0%} | {slower:.2f}× |", flush=True)

"""A workspace of made-up evaluations, for which the right answers are known."""

import math

import numpy as np

from langdit.sweep.planner import Overrides, plan_sweeps
from langdit.version import __version__
from langdit.workspace.workspace import Workspace
from tests.support import record_study

_PROVENANCE = {"code_version": __version__, "code_digest": "a", "scorer_revision": "a", "device_name": "cpu"}


def noise(*key, scale=0.002):
    """A normal draw that depends only on the key."""
    return scale * np.random.default_rng(list(str(key).encode())).normal()


def table_of(summary, name):
    """A summary's table of that name."""
    return next(table for table in summary.tables if table.name == name)


def run_of(plan, variant, seed):
    """A plan's run of a variant at a seed."""
    return next(run for run in plan.runs if run.variant == variant and run.seed == seed)


def plant(location, reference, truth, text="some text", **options):
    """Plans a sweep and fills a workspace with its results, as `fill` does."""
    (plan,) = plan_sweeps([str(reference)], Overrides(**options))
    return fill(Workspace(location), plan, truth, text)


def fill(workspace, plan, truth, text="some text"):
    """Records the plan as a study with made-up evaluations, and gives the workspace and the plan.

    `truth(run, seed, step, evaluation)` gives ln GenPPL, None for a missing evaluation, or a dict. That has ln GenPPL
    as "y", and may have other metrics, provenance, and as "rows" each sample's scores and token ids.
    """
    record_study(workspace, plan)
    for run in plan.runs:
        folder = workspace.make_run(run)
        for step, evaluation, metric in run.required_evals.values():
            planted = None if metric else truth(run, run.seed, step, evaluation)
            if planted is not None:
                _write(folder, run, step, evaluation, planted if isinstance(planted, dict) else {"y": planted}, text)
    return workspace, plan


def _write(folder, run, step, evaluation, planted, text):
    gen_ppl = math.exp(planted["y"])
    metrics = {"gen_ppl": gen_ppl, "gen_ppl_byte": gen_ppl, "gen_ppl_se": 0.01, "gen_ppl_byte_se": 0.01}
    metrics |= {"nelbo": 2.0, "entropy": 3.0, "repetition": 0.0, "duplicates": 0.0}
    metrics |= {name: value for name, value in planted.items() if name not in ("y", "rows", *_PROVENANCE)}
    for kind, value in (("real", 4.0), ("shuffled", 200.0)):
        metrics |= {f"{kind}_gen_ppl": value, f"{kind}_gen_ppl_byte": value, f"{kind}_entropy": 3.1}
    record = {
        "step": step,
        "id": evaluation.id,
        "label": evaluation.label,
        "settings": evaluation.model_dump(),
        "metrics": metrics,
        "cost": {
            "denoiser_calls": evaluation.nfe,
            "sampling_flops": run.sampling_flops(evaluation.nfe),
            "flops": step * run.step_flops,
            "train_seconds": 1,
            "eval_seconds": 1,
        },
        "curves": {name: [0.0, 1.0] for name in ("t", "gamma", "shortcut", "feedback")},
        "provenance": {name: planted.get(name, default) for name, default in _PROVENANCE.items()},
        "stages": dict.fromkeys(("samples", "scores"), evaluation.id),
        "token_files": {"tokenizer_size": run.settings["model.vocab_rows"]},
        "time": 0,
    }
    alike = {"token_ids": [1], "text": text, "nll_sum": 1.0, "scored_tokens": 1, "scored_bytes": 1}
    rows = [alike | row for row in planted.get("rows", [{}] * evaluation.samples)]
    folder.write_stage(step, evaluation.id, {"rows": rows})
    folder.write_evaluation((step, evaluation.id), record)

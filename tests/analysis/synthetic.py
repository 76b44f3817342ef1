"""A workspace of made-up evaluations, for which the right answers are known."""

import math

import numpy as np

from langdit.sweep.planner import Overrides, plan_sweeps
from langdit.workspace.workspace import Workspace
from tests.support import record_study


def noise(*key, scale=0.002):
    return scale * np.random.default_rng(list(str(key).encode())).normal()


def table_of(summary, name):
    return next(table for table in summary.tables if table.name == name)


def run_of(sweep, variant, seed):
    return next(run for run in sweep.runs if (run.variant, run.seed) == (variant, seed))


def plant(location, reference, truth, text="some text", **choices):
    """`truth(variant, seed, step, evaluation)` gives ln GenPPL, a dict of metrics, or None for a missing evaluation.

    In a dict, "rows" gives each sample's scores and token ids.
    """
    workspace, (sweep,) = Workspace(location), plan_sweeps([str(reference)], Overrides(**choices))
    return fill(workspace, sweep, truth, text)


def fill(workspace, sweep, truth, text="some text"):
    record_study(workspace, sweep)
    variants = {variant.name: variant for variant in sweep.variants}
    for run in sweep.runs:
        folder, variant = workspace.make_run(run), variants[run.variant]
        for step in variant.spec.evaluated_steps:
            for evaluation in (
                due.evaluation for due in run.required_evals.values() if due.step == step and not due.metric
            ):
                planted = truth(variant, run.seed, step, evaluation)
                if planted is None:
                    continue
                planted = planted if isinstance(planted, dict) else {"y": planted}
                ppl = math.exp(planted.pop("y"))
                alike = {"token_ids": [1], "text": text, "nll_sum": 1.0, "scored_tokens": 1, "scored_bytes": 1}
                rows = [alike | row for row in planted.pop("rows", [{}] * evaluation.samples)]
                metrics = {
                    "gen_ppl": ppl,
                    "gen_ppl_byte": ppl,
                    "gen_ppl_se": 0.01,
                    "gen_ppl_byte_se": 0.01,
                    "nelbo": 2.0,
                }
                metrics |= {"entropy": 3.0, "repetition": 0.0, "duplicates": 0.0} | planted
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
                        "flops": variant.flops_at(step),
                        "train_seconds": 1,
                        "eval_seconds": 1,
                    },
                    "curves": {name: [0.0, 1.0] for name in ("t", "gamma", "shortcut", "feedback")},
                    "provenance": {"code_digest": planted.get("code_digest", "a"), "device_name": "cpu"}
                    | {"scorer_revision": planted.get("scorer_revision", "a")},
                    "time": 0,
                }
                folder.write_stage(step, evaluation.id, {"rows": rows})
                stages = dict.fromkeys(("samples", "scores"), evaluation.id)
                folder.write_evaluation((step, evaluation.id), record | {"stages": stages})
    return workspace, sweep

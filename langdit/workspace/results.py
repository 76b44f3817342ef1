"""A run's results as rows of the four tables: runs, metrics, evaluations and samples."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from langdit.config.evaluations import OWN_SAMPLER, Evaluation, own_sampler_name
from langdit.errors import InputError
from langdit.registry.metrics import LIKELIHOOD, METRICS, REFERENCES, Metric
from langdit.sweep.run import Run
from langdit.workspace.runs.folder import RunFolder
from langdit.workspace.runs.status import RunStatus, run_status, shown_slots
from langdit.workspace.workspace import Workspace

Row = dict[str, Any]
Rows = dict[str, Iterable[Row]]
"""By table. The samples are read as they are taken, an evaluation at a time, so they can be taken once."""
Stored = tuple[Row, Callable[[], list[Row]]]
"""A slot's record, and what reads its samples."""
RUN_KEYS = ["sweep", "variant", "seed", "run_id"]
EVALUATION_KEYS = ["step", "nfe", "temperature", "protocol", "scorer", "evaluation_id"]
_DESCRIBED = (
    *("scale", "base_variant", "grid", "role", "rung", "change", "parent_variant", "parent_run_id", "last_step"),
    *("size", "variant_label", "ladder_length"),
)
_OTHER_COLUMNS = (
    *("scale", "label", "eval_seed", "held_out_rows", "scored_tokens", "scored_bytes", "denoiser_calls", "flops"),
    *("sampling_flops", "train_seconds", "eval_seconds", "torch_version", "device_name", "scorer_revision"),
)
_TAKEN_PREFIXES = (*(f"{kind}_" for kind in (*REFERENCES, LIKELIHOOD.name)), "curve_", "code_")
_HEADINGS = (
    *("Variant", "Step", "Seeds", "Rung", "Change", "Parameters", "Verdict", "Total", "Against", "Flag", "Calls"),
    *("Comparison", "Finding", "Needs"),
)


def refuse_taken_column(metric: Metric) -> None:
    """A metric becomes a column of `evaluations` under its name, and of the report's tables under its label."""
    taken = {
        *RUN_KEYS,
        *EVALUATION_KEYS,
        *Evaluation.model_fields,
        *_OTHER_COLUMNS,
        *(f"{name}_se" for name in METRICS),
    }
    if metric.name in taken or metric.name.startswith(_TAKEN_PREFIXES):
        raise InputError(f"the results have a column such as '{metric.name}' already. Give your metric another name.")
    if metric.label in (*_HEADINGS, *(other.label for other in METRICS.values())):
        raise InputError(f"the tables have a column '{metric.label}' already. Give your metric another label.")


def _evaluation_row(run: Row, record: Mapping[str, Any]) -> Row:
    settings = Evaluation.model_validate(record["settings"]).model_dump()
    settings["eval_seed"] = settings.pop("seed")
    if settings["sampler"] == OWN_SAMPLER:
        settings["sampler"] = own_sampler_name(run["formulation.name"])
    cost = dict(record["cost"])
    if "sampling_flops" not in cost and run.get("call_flops"):  # Format 1 did not record it.
        cost["sampling_flops"] = cost["denoiser_calls"] * run["call_flops"] * run["data.length"]
    curves = {f"curve_{name}": values for name, values in record["curves"].items()}
    named = {"step": record["step"], "evaluation_id": record["id"], "label": record["label"]}
    return {**named, **settings, **record["metrics"], **cost, **curves, **record["provenance"]}


def _sample_rows(keys: Row, evaluations: Iterable[tuple[Row, Callable[[], list[Row]]]]) -> Iterator[Row]:
    for evaluation, read in evaluations:
        named = keys | {key: evaluation[key] for key in EVALUATION_KEYS}
        yield from (named | each | {"token_ids": np.array(each["token_ids"], np.int32)} for each in read())


def result_rows(run: Row, logged: Iterable[tuple[int, str, float]], stored: list[Stored]) -> Rows:
    """From the run's own row, its (step, metric, value)s, and its slots."""
    keys = {key: run[key] for key in (*RUN_KEYS, "scale")}
    metrics = [keys | {"step": step, "metric": name, "value": value} for step, name, value in sorted(logged)]
    values = {(record["step"], record["id"]): record["metrics"] for record, _ in stored}
    evaluations = []
    for record, read in stored:
        if "settings" in record:
            evaluation = keys | _evaluation_row(run, record)
            for metric_id in run.get("metric_ids", ()):
                evaluation |= values.get((record["step"], f"{record['id']}.{metric_id}"), {})
            evaluations.append((evaluation, read))
    rows = [evaluation for evaluation, _ in evaluations]
    return {"runs": [run], "metrics": metrics, "evaluations": rows, "samples": _sample_rows(keys, evaluations)}


def read_results(
    workspace: Workspace, run: Run, *, metrics: bool = True, samples: bool = True, steps: Collection[int] | None = None
) -> Rows:
    folder = workspace.find_run(run)
    now = run_status(run, folder)
    if folder is None:
        return result_rows(run_row(run, None, now), [], [])
    journal = folder.journal.read() if metrics else []
    eval_keys = [eval_key for eval_key in shown_slots(run, now) if steps is None or eval_key[0] in steps]
    return result_rows(
        run_row(run, folder, now),
        [(row["step"], name, value) for row in journal for name, value in row["values"].items()],
        [
            (folder.evaluation(eval_key), partial(folder.samples, eval_key) if samples else list)
            for eval_key in eval_keys
        ],
    )


def run_row(run: Run, folder: RunFolder | None, now: RunStatus) -> dict[str, Any]:
    attempts = now.state.attempts
    trained = [attempt for attempt in attempts if attempt["trains"]] or list(attempts)
    provenance = {key: value for key, value in trained[-1].items() if key not in ("trains", "time")} if trained else {}
    # A run that was resumed under other code rests on both.
    for key in ("code_digest", "code_revision") if trained else ():
        provenance[key] = ",".join(dict.fromkeys(attempt[key] for attempt in trained))
    return {
        **{key: getattr(run, key) for key in RUN_KEYS},
        "status": now.status,
        "parameters": run.parameters,
        **{key: getattr(run, key) for key in _DESCRIBED},
        "evaluated_steps": list(run.evaluated_steps),
        "evaluation_ids": [evaluation.id for evaluation in run.evaluations],
        "evaluation_ids_early": [evaluation.id for evaluation in run.early_evaluations],
        "compared_steps": list(run.compared_steps),
        "further_metrics": json.dumps([metric.model_dump() for metric in run.metrics]),
        "metric_ids": [metric.id for metric in run.metrics],
        "uses_nfe": run.uses_nfe,
        "call_flops": run.call_flops,
        "step": now.step,
        "cause": now.cause,
        **run.settings,
        "data_pin": run.content_hashes["data.source"],
        "tokenizer_pin": run.content_hashes["data.tokenizer"],
        "folder": folder.path if folder else None,
        "attempts": len(attempts),
        **provenance,
    }

"""A run's results as rows of the tables: runs, metrics, evaluations, samples and probes."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from langdit.config.evaluations import OWN_SAMPLER, Evaluation, own_sampler_name
from langdit.errors import InputError
from langdit.registry.metrics import ERROR_UNITS, LIKELIHOOD, METRICS, REFERENCES, Metric
from langdit.sweep.run import EvalKey, Run
from langdit.workspace.run_folders.folder import RunFolder, State
from langdit.workspace.run_folders.journal import JournalEntry
from langdit.workspace.run_folders.status import run_status
from langdit.workspace.token_files import TOKEN_COLUMNS, describe_token_files
from langdit.workspace.workspace import Workspace

TableRow = dict[str, Any]
RunRows = dict[str, Iterable[TableRow]]
"""One run's rows, by table. The samples are an iterator that reads one evaluation at a time."""
StoredEvaluation = tuple[TableRow, Callable[[], list[TableRow]]]
"""The record of an evaluation, a further metric or a probe, and a function that reads its samples."""
RUN_KEYS = ["sweep", "variant", "seed", "run_id"]
EVALUATION_KEYS = ["step", "nfe", "temperature", "protocol", "scorer", "evaluation_id"]
VARIANCES = "sampling_variances"
"""The column of `runs` that stands in for samples which a pack left out. It exists only if there are such."""
_DESCRIBED = (
    *("scale", "base_variant", "grid", "role", "rung", "change", "parent_variant", "parent_run_id", "last_step"),
    *("size", "variant_label", "ladder_length", "tuning_for"),
)
_OTHER_COLUMNS = (
    *("scale", "label", "eval_seed", "held_out_rows", "scored_tokens", "scored_bytes", "denoiser_calls", "flops"),
    *("sampling_flops", "train_seconds", "eval_seconds", "torch_version", "device_name", "scorer_revision"),
)
_TAKEN_PREFIXES = (*(f"{kind}_" for kind in (*REFERENCES, LIKELIHOOD.name)), "curve_", "code_")
_HEADINGS = (
    *("Variant", "Step", "Seeds", "Rung", "Change", "Parameters", "Total", "Against", "Flag", "Calls"),
    *("Comparison", "Finding", "Needs"),
)


def refuse_taken_column(metric: Metric) -> None:
    """Refuses a plugin's metric whose name is a column of `evaluations` already, or whose label is one of a report."""
    taken = {
        *RUN_KEYS,
        *EVALUATION_KEYS,
        *Evaluation.model_fields,
        *_OTHER_COLUMNS,
        *METRICS,
        *ERROR_UNITS,
        *(f"{name}_se" for name in METRICS),
    }
    if metric.name in taken or metric.name.startswith(_TAKEN_PREFIXES):
        raise InputError(f"the results have a column such as '{metric.name}' already. Give your metric another name.")
    if metric.label in (*_HEADINGS, *(other.label for other in METRICS.values())):
        raise InputError(f"the tables have a column '{metric.label}' already. Give your metric another label.")


def _evaluation_row(run: TableRow, record: Mapping[str, Any]) -> TableRow:
    settings = Evaluation.model_validate(record["settings"]).model_dump()
    settings["eval_seed"] = settings.pop("seed")
    if settings["sampler"] == OWN_SAMPLER:
        settings["sampler"] = own_sampler_name(run["formulation.name"])
    cost = dict(record["cost"])
    if "sampling_flops" not in cost and run.get("call_flops"):
        cost["sampling_flops"] = cost["denoiser_calls"] * run["call_flops"] * run["data.length"]
    curves = {f"curve_{name}": values for name, values in record["curves"].items()}
    named = {"step": record["step"], "evaluation_id": record["id"], "label": record["label"]}
    return {**named, **settings, **record["metrics"], **cost, **curves, **record["provenance"]}


def _sample_rows(
    keys: TableRow, evaluations: Iterable[tuple[TableRow, Callable[[], list[TableRow]]]]
) -> Iterator[TableRow]:
    for evaluation, read in evaluations:
        named = keys | {key: evaluation[key] for key in EVALUATION_KEYS}
        yield from (named | each | {"token_ids": np.array(each["token_ids"], np.int32)} for each in read())


def _probe_rows(keys: TableRow, records: Iterable[TableRow]) -> Iterator[TableRow]:
    for record in records:
        named = keys | {key: record[key] for key in ("step", "probe", "axis", "family")} | {"probe_id": record["id"]}
        for series, points in record["series"].items():
            yield from (named | {"series": series, "x": x, "value": value} for x, value in points)


def result_rows(run: TableRow, logged: Iterable[tuple[int, str, float]], stored: list[StoredEvaluation]) -> RunRows:
    """A run's rows, from its row of `runs`, its logged (step, metric, value)s and its stored evaluations."""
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
    return {
        "runs": [run],
        "metrics": metrics,
        "evaluations": rows,
        "samples": _sample_rows(keys, evaluations),
        "probes": _probe_rows(keys, [record for record, _ in stored if record["id"] in run.get("probe_ids", ())]),
    }


def _attempts(run: Run, attempts: Iterable[dict[str, Any]], last_result: float) -> list[dict[str, Any]]:
    """The attempts that had a part in the run's results. Later ones trained or evaluated it for another study."""
    return [each for each in attempts if each.get("resumed_from", 0) < run.furthest_step or each["time"] <= last_result]


def _provenance(attempts: list[dict[str, Any]]) -> dict[str, Any]:
    trained = [attempt for attempt in attempts if attempt["trains"]] or attempts
    if not trained:
        return {}
    provenance = {key: value for key, value in trained[-1].items() if key not in ("trains", "time")}
    # A run that was resumed under other code rests on both.
    for key in ("code_version", "code_digest", "code_revision"):
        provenance[key] = ",".join(dict.fromkeys(attempt[key] for attempt in trained))
    return provenance


def _token_files(
    run: Run, folder: RunFolder | None, eval_keys: list[EvalKey], data_checksum: str | None
) -> dict[str, Any]:
    """What the run's first evaluation recorded of its token files, or else what those say now."""
    required = run.required_evals
    # Another request for the run may have another held-out corpus.
    own = [key for key in eval_keys if required[key].evaluation.held_out == run.evaluations[0].held_out]
    if folder is None or not own:
        return {}
    recorded: dict[str, Any] = folder.evaluation(own[0]).get("token_files", {})
    return recorded or describe_token_files(folder.store, min(run.data_shares), data_checksum)


@dataclass(frozen=True)
class StoredRun:
    """The part of a run's folder that a study asked for. What other studies have added to the folder is left out."""

    run: Run
    folder: RunFolder | None
    status: State
    eval_keys: list[EvalKey]
    """Its evaluations and further metrics, and then its probes."""
    row: TableRow
    """Its row of the `runs` table."""
    attempts: list[dict[str, Any]]

    @classmethod
    def read(cls, workspace: Workspace, run: Run) -> "StoredRun":
        """Reads a run's status and which of its evaluations exist. Those of `run.others` are shown, and not needed."""
        folder = workspace.find_run(run)
        now = run_status(run.model_copy(update={"others": ()}), folder)
        eval_keys = sorted(now.eval_keys.intersection(run.required_evals))
        last_result = max((now.evaluation_times[key] for key in eval_keys), default=0)
        attempts = _attempts(run, now.state.attempts, last_result)
        provenance = _provenance(attempts)
        metric_ids = {metric.name: metric.id for request in (*run.others, run) for metric in request.metrics}
        row = {
            **{key: getattr(run, key) for key in RUN_KEYS},
            "status": now.status,
            "parameters": run.parameters,
            "loaded_parameters": run.start.loaded.parameters,
            "frozen_parameters": run.start.frozen.parameters,
            **{key: getattr(run, key) for key in _DESCRIBED},
            "tuned_setting": run.search.setting if run.search else "",
            "evaluated_steps": list(run.evaluated_steps),
            "evaluation_ids": [evaluation.id for evaluation in run.evaluations],
            "evaluation_ids_early": [evaluation.id for evaluation in run.early_evaluations],
            "compared_steps": list(run.compared_steps),
            "further_metrics": json.dumps([metric.model_dump() for metric in run.metrics]),
            "metric_ids": list(metric_ids.values()),
            "probe_ids": [probe.id for probe in run.shown_probes],
            "uses_nfe": run.uses_nfe,
            "call_flops": run.call_flops,
            "step": min(now.step, run.furthest_step),
            "cause": now.cause,
            **run.settings,
            "data.mix": json.dumps(mix, ensure_ascii=False) if (mix := run.settings.get("data.mix")) else None,
            "plugin_ids": ",".join(run.plugin_ids),
            "data_pin": run.content_hashes["data.source"],
            "held_out_pin": run.content_hashes.get("held_out_text"),
            "tokenizer_pin": run.content_hashes["data.tokenizer"],
            "init_pin": run.identity.get("train.init_from.path"),
            "init_origin": run.start.origin,
            "init_warnings": list(run.start.warnings),
            "folder": folder.path if folder else None,
            "attempts": len(attempts),
            **dict.fromkeys(TOKEN_COLUMNS),
            **_token_files(run, folder, eval_keys, provenance.get("data_checksum")),
            **provenance,
        }
        notes = folder.pack_notes() if folder else []
        if variances := {key: value for note in notes for key, value in note.variances.items()}:
            row[VARIANCES] = json.dumps(variances)
        probe_keys = [(step, probe_id) for probe_id in row["probe_ids"] for step in run.required_steps]
        eval_keys += [key for key in probe_keys if key in now.eval_keys]
        return cls(run, folder, now.status, eval_keys, row, attempts)

    def journal(self) -> list[JournalEntry]:
        """The values that were logged up to the run's last step."""
        entries = self.folder.journal.read() if self.folder else []
        return [entry for entry in entries if entry["step"] <= self.run.furthest_step]


def read_run_rows(
    workspace: Workspace, run: Run, *, journal: bool = True, samples: bool = True, steps: Collection[int] | None = None
) -> RunRows:
    """A run's rows of each table. The keywords leave out its logged values, its samples or other steps."""
    stored = StoredRun.read(workspace, run)
    folder = stored.folder
    if folder is None:
        return result_rows(stored.row, [], [])
    entries = stored.journal() if journal else []
    logged = [(entry["step"], name, value) for entry in entries for name, value in entry["values"].items()]
    eval_keys = [key for key in stored.eval_keys if steps is None or key[0] in steps]
    evaluations: list[StoredEvaluation] = [
        (folder.evaluation(key), partial(folder.samples, key) if samples else lambda: []) for key in eval_keys
    ]
    return result_rows(stored.row, logged, evaluations)

"""The records of formats 1 and 3, as studies.

Both formats listed the runs of every command in `sweeps/`. Format 3 added `studies/`, and `rounds/`, which all studies
of a sweep shared. A study of format 3 also holds the rounds that it ran, so it needs nothing from that folder.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from langdit.config.source_files import SourceFiles
from langdit.sweep.comparison import Comparison, ladder_comparisons, pair
from langdit.sweep.plan import SweepPlan
from langdit.sweep.planner import Overrides
from langdit.sweep.run import FIRST_GENERATION, Run
from langdit.values import fingerprint
from langdit.workspace.run_folders.index import RunIndex
from langdit.workspace.stores.base import Store
from langdit.workspace.studies.record import RECORD_NAME, Request, Studies, Study, default_name

Document = dict[str, Any]
Identities = Mapping[str, dict[str, Any]]
"""The identity of each run that has a folder, by its id."""

LATER_SETTINGS = {
    "model.block": "modulated",
    "model.attention": "rotary",
    "model.network": "stack",
    "train.optimizer": "adamw",
    "train.decay_floor": 0.0,
    "report.interval": "pooled",
    "report.margin": "2%",
}
"""Settings that earlier formats did not have, and that reports read."""
_LATER_FIELDS = {
    **dict.fromkeys(("metrics", "plugin_ids", "continued_at", "compared_steps"), ()),
    **dict.fromkeys(("call_flops", "ladder_length"), None),
    **{"uses_nfe": True, "step_flops": 0, "choice_flops": 0, "size": "", "variant_label": ""},
}


def sweep_records(store: Store, if_damaged: str = "") -> dict[str, Document]:
    """The valid records in `sweeps/` by path, oldest first. With `--workspace .`, the user's files lie there too."""
    names = [name for name in store.children("sweeps") if re.fullmatch(r".+-[0-9a-f]{8}\.json", name)]
    documents = {f"sweeps/{name}": store.read_json_if_valid(f"sweeps/{name}", if_damaged) for name in names}
    records = {path: document for path, document in documents.items() if document and "trials" in document}
    return dict(sorted(records.items(), key=lambda item: item[1]["time"]))


def _run(trial: Document, identities: Identities) -> Run:
    fields = _LATER_FIELDS | {key: value for key, value in trial.items() if key in Run.model_fields}
    fields |= {
        "content_hashes": trial["pins"],
        "sizing": trial.get("fit"),
        "identity": trial.get("identity") or identities.get(trial["run_id"], {}),
        "settings": trial["settings"] | {key: LATER_SETTINGS[key] for key in LATER_SETTINGS.keys() - trial["settings"]},
    }
    return Run.model_validate(fields)


def _ladder(names: Sequence[str], known: Mapping[str, Run]) -> list[Comparison]:
    """A sweep that ran its ladder lists every rung first. Of its variants `names`, `--only` left just the `known`."""
    rungs = [run for run in known.values() if run.rung]
    if not rungs:
        return []
    length = rungs[0].ladder_length or max(run.rung or 0 for run in rungs)
    places = {name: place for place, name in enumerate(names[:length], 1)}
    if length > len(names) or any(run.rung != places.get(name) for name, run in known.items()):
        return []
    # Format 1 did not record the length, so a variant that never ran may be a higher rung.
    top_is_sure = rungs[0].ladder_length or all(name in known for name in names[length : length + 1])
    return [
        each
        for each in ladder_comparisons(names[:length])
        if known.keys() >= each.weights.keys() and (top_is_sure or each.family != "total")
    ]


def _comparisons(names: Sequence[str], variants: Sequence[Run]) -> list[Comparison]:
    """The comparisons that follow from the runs: the ladder's and the removals'. The others need the sweep file."""
    found = []
    for grid in dict.fromkeys(run.grid for run in variants):
        own = [run for run in variants if run.grid == grid]
        at_point = [name for name in names if not grid or name.endswith(f",{grid}")]
        found += [replace(each, grid=grid) for each in _ladder(at_point, {run.variant: run for run in own})]
        for removal in own:
            for full in own:
                if removal.role == "removal" and removal.change.startswith(f"{full.base_variant} without "):
                    found.append(replace(pair("removal", removal.variant, full.variant), grid=grid))
    return found


def _plan_of_record(record: Document, records: Sequence[Document], identities: Identities) -> SweepPlan:
    """The variants that `--only` left out come from the other records, since findings rested on them."""
    runs = [_run(trial, identities) for trial in record["trials"]]
    seeds = tuple(dict.fromkeys(run.seed for run in runs))
    selected = frozenset(run.variant for run in runs)
    evaluations = {run.evaluations for run in runs}
    keys = record["variant_keys"]
    left_out = {}
    for other in records:
        if (other["name"], other["scale"]) == (record["name"], record["scale"]) and selected != keys.keys():
            for run in (_run(trial, identities) for trial in other["trials"]):
                is_the_same = run.variant_key == keys.get(run.variant) and run.evaluations in evaluations
                if is_the_same and run.variant not in selected and run.seed in seeds:
                    left_out[run.address] = run
    names = list(keys)
    planned = sorted([*runs, *left_out.values()], key=lambda run: (seeds.index(run.seed), names.index(run.variant)))
    return SweepPlan(
        name=record["name"],
        scale=record["scale"],
        description="",
        seeds=seeds,
        planned=tuple(planned),
        all_comparisons=tuple(_comparisons(names, list({run.variant: run for run in planned}.values()))),
        only=None if selected == keys.keys() else selected,
    )


def _from_records(study_id: str, own: Sequence[Document], records: Sequence[Document], identities: Identities) -> Study:
    """A study from the sweep records alone, which hold neither its files nor its `--set`."""
    latest = {record["name"]: record for record in own}.values()
    plans = tuple(_plan_of_record(record, records, identities) for record in latest)
    first = plans[0]
    only = ",".join(filter(first.selects, first.variants)) if first.only else None
    overrides = Overrides(first.scale, ",".join(map(str, first.seeds)), only)
    request = Request(references=tuple(plan.name for plan in plans), overrides=overrides, sources=SourceFiles())
    name = default_name(first.name, study_id)
    return Study(
        id=study_id,
        name=name,
        is_named=False,
        created=own[0]["time"],
        last_run=own[-1]["time"],
        command=f"{request.command(name, False)}  # Any --set was not recorded.",
        plans=plans,
        request=None,
    )


def _from_format_3(stored: Document, own: Sequence[Document], identities: Identities) -> Study:
    plans = []
    for layout in stored["layouts"]:
        kept = {key: value for key, value in layout.items() if key not in ("trials", "within_is_a_flag")}
        plans.append(kept | {"planned": [_run(trial, identities) for trial in layout["trials"]]})
    request = stored["request"]
    if request:
        choices = request["choices"]
        overrides = Overrides(*(choices[key] for key in ("scale", "seeds", "only", "overrides", "within")))
        request = {"references": request["references"], "overrides": asdict(overrides), "sources": request["sources"]}
    times = {"created": stored["time"], "last_run": max([stored["time"], *(record["time"] for record in own)])}
    named = {key: stored[key] for key in ("id", "name", "is_named", "command")}
    return Study.model_validate(named | times | {"plans": plans, "request": request})


def _completed(plan: SweepPlan, own: Sequence[Document], identities: Identities) -> SweepPlan:
    """A run that `--only` left out is part of the study if it has a folder, since its findings have read it so far."""
    generations = {run.run_id: FIRST_GENERATION if run.run_id in identities else None for run in plan.whole.runs}
    generations |= {run.run_id: FIRST_GENERATION for run in plan.runs}
    file_hashes = {path: digest for record in own for path, digest in record["contents"].items()}
    return replace(plan, generations=generations, file_hashes=file_hashes)


def convert_studies(store: Store) -> None:
    """Writes today's record for every study of format 3, and for every command that only `sweeps/` records."""
    records = sweep_records(store, "A command that only it records is left out, until it is given again.")
    records_by_study: dict[str, list[Document]] = {}
    for path, record in records.items():
        records_by_study.setdefault(record.get("study_id") or fingerprint({"record": path}), []).append(record)
    identities = {folder.label.run_id: folder.label.identity for folder in RunIndex(store, list).all()}
    stored_ids = [name.removesuffix(".json") for name in store.children("studies") if re.fullmatch(RECORD_NAME, name)]
    for study_id in dict.fromkeys([*stored_ids, *records_by_study]):
        stored = store.read_json_if_valid(f"studies/{study_id}.json")
        own = records_by_study.get(study_id, [])
        if stored and "layouts" in stored:
            study = _from_format_3(stored, own, identities)
        elif own and not stored:
            study = _from_records(study_id, own, list(records.values()), identities)
        else:
            continue
        plans = tuple(_completed(plan, own, identities) for plan in study.plans)
        Studies(store).write(study.model_copy(update={"plans": plans}))


def delete_old_records(store: Store) -> None:
    """Deletes the records in `rounds/` and `sweeps/`, and nothing else that lies there."""
    own_file = r".+-[0-9a-f]{16}-[0-9a-f]{16}/(start|rule|round-\d+)\.json"
    rounds = [f"rounds/{name}" for name in store.files("rounds") if re.fullmatch(own_file, name)]
    store.delete_files(rounds, within="rounds")
    store.delete_files(sweep_records(store), within="sweeps")

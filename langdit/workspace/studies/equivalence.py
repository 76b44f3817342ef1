"""Comparing the plan of a sweep file with a stored one. Variants are told apart by identity, never by name."""

from collections.abc import Mapping
from dataclasses import replace

from langdit.config.adaptive import Round
from langdit.config.dotted import nest, show
from langdit.config.identity import is_held_out_setting
from langdit.sweep.plan import SweepPlan
from langdit.sweep.run import Run
from langdit.text import listed
from langdit.values import fingerprint

_MOST_NAMED = 4
NOT_OF_A_STUDY = ("resources.", "eval.probes", "eval.probe_options.")
"""The settings that a command may change and still continue the same study."""


def _results_key(run: Run) -> str:
    """Equal for two variants that are tuned and trained alike, and evaluated alike at the same steps."""
    # No setting chooses the estimator. It labels a result, and a report says which one it shows.
    evaluations = tuple(each.model_copy(update={"nelbo_estimator": 0}) for each in run.evaluations)
    required = run.model_copy(update={"evaluations": evaluations}).required_evals
    search = [run.search.model_dump()] if run.search else []
    return fingerprint({"of": [run.variant_key, run.last_step, evaluations[0].id, sorted(required), *search]})


def _experiment_key(run: Run) -> str:
    """Equal for two variants of which a study shows the very same."""
    report = {key: value for key, value in run.settings.items() if key.startswith("report.")}
    return fingerprint({"of": [_results_key(run), run.evaluations[0].id, report]})


def has_same_results(stored: SweepPlan, asked: SweepPlan) -> bool:
    """Whether two plans ask for the same runs and evaluations, however they name and report them."""

    def key(plan: SweepPlan) -> object:
        return plan.name, plan.scale, set(plan.seeds), set(map(_results_key, plan.variants.values()))

    return key(stored) == key(asked)


def selected_work(plan: SweepPlan) -> set[tuple[str, str, int, str]]:
    """One key for each selected variant at each seed that was asked for."""
    keys = [_experiment_key(run) for run in plan.selected.values()]
    return {(plan.name, plan.scale, seed, key) for seed in plan.seeds for key in keys}


def experiment_id(plan: SweepPlan) -> str:
    """Equal for two plans that differ only in resources, probes, `until`, `--only`, or their variants' names."""
    keys = {name: _experiment_key(run) for name, run in plan.variants.items()}
    comparisons = [
        (each.family, sorted((keys[name], weight) for name, weight in each.weights.items()))
        for each in plan.all_comparisons
    ]
    return fingerprint({"work": sorted(selected_work(plan.whole)), "comparisons": sorted(comparisons)})


def earlier_names(stored: SweepPlan, asked: SweepPlan) -> dict[str, str]:
    """What the stored plan called each variant of the asked one that trains the same runs."""
    names = {}
    for name, run in asked.variants.items():
        same_runs = [other for other in stored.variants.values() if other.variant_key == run.variant_key]
        same_results = [other for other in same_runs if _results_key(other) == _results_key(run)]
        if candidates := [other.variant for other in same_results or same_runs]:
            names[name] = name if name in candidates else candidates[0]
    return names


def _adapted(added: Round, stored: SweepPlan, asked: SweepPlan, names: Mapping[str, str]) -> Round:
    """A round for the asked variants. A new one gets its peers' samples, since a contrast's sides must be alike."""
    seeds = {name: added.seeds[earlier] for name, earlier in names.items() if earlier in added.seeds}
    raised = {stored.variants[name].settings["eval.samples"]: count for name, count in added.samples.items()}
    asked_samples = {name: run.settings["eval.samples"] for name, run in asked.variants.items()}
    samples = {name: raised[count] for name, count in asked_samples.items() if count in raised}
    return added.model_copy(update={"seeds": seeds, "samples": samples})


def _adapted_search(added: Round, same_searches: Mapping[str, str]) -> Round:
    """A round of `tune` for the asked variants. `same_searches` gives their earlier names."""
    entries = added.model_dump(include={"tried", "chosen", "retrained"})
    renamed = {
        field: {name: by_variant[earlier] for name, earlier in same_searches.items() if earlier in by_variant}
        for field, by_variant in entries.items()
    }
    return Round.model_validate(renamed)


def with_rounds_of(stored: SweepPlan, asked: SweepPlan) -> SweepPlan:
    """The asked plan with the stored one's rounds, unless its seeds or the training of a variant have changed."""
    names = earlier_names(stored, asked)
    still_trained = {run.variant_key for run in asked.variants.values()}
    changed = [
        name
        for name in asked.variants.keys() & stored.variants.keys()
        if name not in names and stored.variants[name].variant_key not in still_trained
    ]
    if changed or (stored.scale, set(stored.seeds)) != (asked.scale, set(asked.seeds)):
        return asked
    same_searches = {
        name: earlier
        for name, earlier in names.items()
        if asked.variants[name].search and _results_key(asked.variants[name]) == _results_key(stored.variants[earlier])
    }
    rounds = (
        _adapted(added, stored, asked, names) if added.narrows else _adapted_search(added, same_searches)
        for added in stored.rounds
    )
    return replace(asked, rounds=tuple(added for added in rounds if added.narrows or added.searches))


def edited_probes(stored: SweepPlan, asked: SweepPlan) -> list[str]:
    """The names of the stored plan's probes that are asked for with another plugin or other options."""
    latest = {probe.name: (probe.plugin_id, probe.options) for run in asked.planned for probe in run.probes}
    shown = {probe.name: (probe.plugin_id, probe.options) for run in stored.planned for probe in run.shown_probes}
    return [name for name, made_by in shown.items() if latest.get(name, made_by) != made_by]


def with_probes_of(stored: SweepPlan, asked: SweepPlan) -> SweepPlan:
    """The asked plan, still showing the stored one's probes. One that is asked for again replaces its namesake."""
    names = earlier_names(stored, asked)
    edited = edited_probes(stored, asked)

    def carried(run: Run) -> Run:
        earlier = stored.variants[names[run.variant]].shown_probes if run.variant in names else []
        kept = [probe for probe in earlier if probe not in run.probes and probe.name not in edited]
        return run.model_copy(update={"earlier_probes": tuple(kept)})

    return replace(asked, planned=tuple(map(carried, asked.planned)))


def _changed_corpora(stored: Run, asked: Run) -> list[str]:
    """The changes to `data.mix` and `data.held_out`, which name files among other things."""
    changes = []
    for group in ("data.mix", "data.held_out"):
        was, now = (nest(run.settings)["data"].get(group.removeprefix("data.")) for run in (stored, asked))
        if was != now:
            changes.append(f"{group} was {show(was)} and is {show(now)}")
            continue
        for source in asked.sources.values():
            has_changed = stored.content_hashes.get(source.setting) != asked.content_hashes[source.setting]
            if has_changed and source.group == group:
                changes.append(f"the contents of {source.data.source} in {group} have changed")
    return changes


def _changed_settings(stored: Run, asked: Run) -> list[str]:
    changes = _changed_corpora(stored, asked)
    said = ("data.mix", "data.source") if asked.settings["data.mix"] else ("data.mix",)
    for key, value in asked.settings.items():
        if key in said or is_held_out_setting(key):
            continue
        was = stored.settings.get(key, value)
        if key in asked.content_hashes:
            if stored.content_hashes[key] != asked.content_hashes[key]:
                file = "data.transitions" if key.startswith("data.") and asked.settings["data.transitions"] else key
                changes.append(f"the contents of {file} have changed" if was == value else f"{key} is now {value}")
        elif key == "train.init_from.path" and was == value and stored.identity.get(key) != asked.identity.get(key):
            changes.append("the contents of train.init_from have changed")
        elif was != value and not key.startswith(NOT_OF_A_STUDY):
            changes.append(f"{key} was {show(was)} and is {show(value)}")
    if stored.plugin_ids != asked.plugin_ids:
        changes.append("a plugin has changed, or a module or file that it reads")
    elif stored.identity.get("corrections") != asked.identity.get("corrections"):
        changes.append("an earlier release ignored a part of its plugin in training")
    if stored.search != asked.search and not changes:
        changes.append("'tune:' has changed")
    return changes or ["a plugin of its evaluation, or the steps that are compared, have changed"]


def changes_between(stored: SweepPlan, asked: SweepPlan) -> list[str]:
    """What makes the asked plan differ from the stored one, as clauses for a message."""
    if stored.scale != asked.scale:
        return [f"the scale was {stored.scale} and is {asked.scale}"]
    changes = []
    if set(stored.seeds) != set(asked.seeds):
        changes.append(f"the seeds were {show(stored.seeds)} and are {show(asked.seeds)}")
    old = {name: _results_key(run) for name, run in stored.variants.items()}
    new = {name: _results_key(run) for name, run in asked.variants.items()}
    unmatched = [name for name, key in new.items() if key not in old.values()]
    for name in unmatched:
        if name in old:
            changes += _changed_settings(stored.variants[name], asked.variants[name])
    if added := [name for name in unmatched if name not in old]:
        changes.append(f"the study lacks {listed(added, _MOST_NAMED)}")
    if gone := [name for name, key in old.items() if key not in new.values() and name not in unmatched]:
        changes.append(f"the file no longer has {listed(gone, _MOST_NAMED)}")
    return list(dict.fromkeys(changes))

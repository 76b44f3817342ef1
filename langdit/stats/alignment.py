"""Which evaluations of a comparison's sides are read against each other."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import product
from typing import Any

import pandas as pd

from langdit.registry.metrics import ENTROPY, LIKELIHOOD, MATCHED, METRICS, Metric
from langdit.stats.matched import TARGET
from langdit.stats.results import Reading, Study

Sides = Mapping[str, Reading]
PROTOCOL_COLUMNS = ("temperature", "protocol", "scorer", "samples", "eval_seed", "prompt_tokens")
"""What must be equal on all sides. The sampler and `eval.self_cond` may differ: they can be the change under test."""
_STAGE_COLUMNS = {
    "likelihood": ("nelbo_rows", "nelbo_estimator"),
    "bounds": ("ode_rows", "ode_steps"),
    "features": (f"real_{ENTROPY.name}",),  # It tells one set of real text from another.
    "temperatures": (TARGET,),
}
"""What must be equal too, but only for the metrics of one stage."""
_TOKENS = ("tokenizer_pin",)
_HELD_OUT_TEXT = (
    *("data_pin", "data.config", "data.split", "data.revision", "data.text_column", "data.document"),
    *("data.max_documents", "data.held_out_every", "data.held_out_last"),
)
_HEADLINE = None


def protocol_of(reading: Reading, any_temperature: bool = False) -> tuple[Any, ...]:
    return tuple(
        None if any_temperature and name == "temperature" else reading.setting(name) for name in PROTOCOL_COLUMNS
    )


def takes_nfe(study: Study, variant: str) -> bool:
    return study.variants[variant].get("uses_nfe") is not False


def _own_budgets(study: Study, sides: Collection[str]) -> bool:
    """A step of one formulation is not a step of another, so across them each side keeps its own `nfe`."""
    formulations = {study.variants[name]["formulation.name"] for name in sides}
    return len(formulations) > 1 or not all(takes_nfe(study, name) for name in sides)


def _pairings(offered: Mapping[str, list[Reading]], column: str, may_differ: bool) -> dict[Any, dict[str, Any]]:
    """Each side's value of a setting: for every value that all have, and if they may differ, each one's first too."""
    values = {name: list(dict.fromkeys(each.setting(column) for each in own)) for name, own in offered.items()}
    firsts = {name: own[0] for name, own in values.items()}
    found: dict[Any, dict[str, Any]] = {_HEADLINE: firsts} if may_differ else {}
    for value in dict.fromkeys(value for own in values.values() for value in own):
        if all(value in own or (may_differ and len(own) == 1) for own in values.values()):
            chosen = {name: value if value in own else own[0] for name, own in values.items()}
            found[_HEADLINE if chosen == firsts else value] = chosen
    return found


def _correction_key(study: Study, sides: Sides) -> tuple[Any, ...]:
    """Contrasts are corrected together if their baselines were asked for alike. The baseline is the last side."""
    asked = study.variants[list(sides)[-1]]
    budgets = [side.setting("nfe") for name, side in sides.items() if takes_nfe(study, name)]
    return budgets[-1] if budgets else asked["eval.nfe"][0], asked["eval.nelbo_rows"], asked["eval.ode_rows"]


def aligned(
    study: Study, steps: Mapping[str, int], any_temperature: bool = False
) -> Iterator[tuple[tuple[Any, ...], Sides]]:
    """The sides' readings under each protocol that they share, with a key that is equal for like protocols.

    With `any_temperature`, each side is read at its own first one.
    """
    offered = {name: study.readings(name, step) for name, step in steps.items()}
    if any_temperature:
        firsts = {name: study.variants[name]["eval.temperature"][0] for name in steps}
        offered = {
            name: [each for each in own if each.setting("temperature") == firsts[name]] for name, own in offered.items()
        }
    if not all(offered.values()):
        return
    own_budgets = _own_budgets(study, steps)
    samplers, budgets = _pairings(offered, "sampler", True), _pairings(offered, "nfe", own_budgets)
    for sampler, budget in product(samplers, budgets):
        by_protocol = {
            name: {
                protocol_of(reading, any_temperature): reading
                for reading in readings
                if (reading.setting("sampler"), reading.setting("nfe"))
                == (samplers[sampler][name], budgets[budget][name])
            }
            for name, readings in offered.items()
        }
        for protocol in next(iter(by_protocol.values())):
            if all(protocol in side for side in by_protocol.values()):
                sides = {name: side[protocol] for name, side in by_protocol.items()}
                yield (*protocol, sampler, *_correction_key(study, sides)), sides


def is_headline(study: Study, sides: Sides) -> bool:
    return all(side.setting("evaluation_id") in study.headline_ids(name) for name, side in sides.items())


def _differ(study: Study, names: Iterable[str], columns: Iterable[str]) -> bool:
    described = pd.DataFrame([study.variants[name] for name in names]).reindex(columns=list(columns))
    return bool((described.nunique(dropna=False) > 1).any())


def likelihood_for(study: Study, names: Iterable[str]) -> Metric:
    """Per token, or per byte where the tokens are not the same."""
    return METRICS["nelbo_byte"] if _differ(study, names, _TOKENS) else LIKELIHOOD


def why_incomparable(study: Study, names: Collection[str], metric: Metric) -> str:
    """Empty if the metric means the same for these variants."""
    if not metric.across_tokenizers and _differ(study, names, _TOKENS):
        return "the tokenizers differ"
    if metric.stage in ("likelihood", "bounds") and _differ(study, names, _HELD_OUT_TEXT):
        return "the held-out texts differ"
    return ""


def comparable(study: Study, sides: Sides, metric: Metric) -> bool:
    """Whether the metric means the same on all of these aligned sides."""
    rows = pd.concat(side.rows.reindex(columns=_STAGE_COLUMNS.get(metric.stage, [])) for side in sides.values())
    return bool((rows.nunique() <= 1).all()) and not why_incomparable(study, sides, metric)


def headline_sides(study: Study, steps: Mapping[str, int] | None, metric: Metric) -> Sides | None:
    found = aligned(study, steps, metric in MATCHED) if steps else ()
    return next((sides for _, sides in found if is_headline(study, sides) and comparable(study, sides, metric)), None)

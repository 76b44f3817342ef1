"""Turns what pydantic found wrong into a message that points at the line, and suggests what was meant."""

from difflib import get_close_matches

from pydantic_core import ErrorDetails

from langdit import registry
from langdit.config.dotted import show
from langdit.config.identity import is_held_out_setting
from langdit.config.layers import DEFAULTS, Layer, last_written
from langdit.config.settings import ContinueFrom, MixEntry, ReadingSettings, RunSpec
from langdit.errors import suggest
from langdit.registry.kinds import KINDS
from langdit.values import SettingError, as_list, fold_case

_OPTIONS = {
    "seed": "--seeds 1,2,3, or 'seeds:' at the top of the sweep file. eval.seed is only the seed of sampling",
    "scale": "--scale, or 'scale:' at the top of the sweep file",
    "only": "--only",
    "within": "--within, or 'until:' at the top of the sweep file",
    "budget": "--budget",
    "tune": "'tune:' at the top of the sweep file",
    "workspace": "--workspace",
}
"""What users take for settings, and where it goes."""


def _known_settings(merged: Layer) -> list[str]:
    known = [key for key in DEFAULTS if not key.startswith("formulation.")]
    known += [f"train.continue_from.{field}" for field in ContinueFrom.model_fields]
    known += [f"data.held_out.{field}" for field in ReadingSettings.model_fields]
    for kind in KINDS.values():
        written = merged[kind.chosen_by].value if kind.chosen_by in merged else DEFAULTS[kind.chosen_by]
        names = [name for name in map(fold_case, as_list(written)) if name in registry.names(kind.name)]
        for name in names:
            prefix = f"{kind.options_at}.{name}" if kind.is_list else kind.options_at
            known += [f"{prefix}.{field}" for field in registry.find(kind.name, name).options.model_fields]
    return known


def _nearest_setting(key: str, known: list[str]) -> str:
    ending = key.rpartition(".")[2]
    if ending.removesuffix("s") == "seed" or key in _OPTIONS:
        return f"Use {_OPTIONS[ending.removesuffix('s')]}."
    same_ending = [name for name in known if name.rpartition(".")[2] == ending]
    if "held" not in key:  # The held-out corpus repeats the names of other settings.
        same_ending = [name for name in same_ending if not is_held_out_setting(name)]
    if len(same_ending) == 1:
        return f"Did you mean '{same_ending[0]}'?"
    groups = get_close_matches(key, RunSpec.model_fields, n=1)
    if groups and "." not in key:
        return f"Did you mean '{groups[0]}'?"
    group = [name for name in known if name.partition(".")[0] == key.partition(".")[0]]
    return suggest(key, group or known)


def describe_fault(fault: ErrorDetails) -> str:
    """Says in a sentence what pydantic found wrong with a value."""
    details = fault.get("ctx", {})
    if fault["type"] == "literal_error":
        choices = details["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"not a known value. {suggest(str(fault['input']), choices)}"
    if fault["type"] in ("model_type", "dict_type"):
        return "expected 'key: value' entries here."
    message = str(details["error"]) if "error" in details else fault["msg"].replace("Input should", "it should")
    return message if message.endswith((".", "?")) else f"{message}."


def _explain_entry(fault: ErrorDetails) -> str:
    """Says what is wrong with an entry of `data.mix`."""
    _, _, index, *names = fault["loc"]
    name = str(names[0]) if names else "source"
    if fault["type"] == "extra_forbidden":
        is_common = f"data.{name}" in DEFAULTS
        fix = f"All entries share data.{name}." if is_common else suggest(name, MixEntry.model_fields)
        problem = f"unknown key '{name}'. {fix}"
    elif fault["type"] == "missing":
        problem = f"it needs a {name}."
    else:
        written = f"{name}: '{show(fault['input'])}': " if names else ""
        problem = written + describe_fault(fault)
    return f"data.mix, entry {int(index) + 1}: {problem}"


def explain_fault(fault: ErrorDetails, merged: Layer, context: str) -> str:
    """Says where the setting at fault was written, and what is wrong with it."""
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, SettingError):
        return f"{last_written(cause.keys, merged)}: {context}{cause}"
    if fault["loc"][:2] == ("data", "mix"):
        return f"{last_written(['data.mix'], merged)}: {context}{_explain_entry(fault)}"
    path = ".".join(part for part in fault["loc"] if isinstance(part, str))
    key = next((key for key in reversed(merged) if key == path or key.startswith(f"{path}.")), None)
    if key is None:
        sibling = next((merged[key].where for key in merged if key.startswith(path.rpartition(".")[0])), "the scale")
        return f"{sibling}: {context}{path}: {describe_fault(fault)}"
    if fault["type"] == "extra_forbidden" or key != path:
        return f"{merged[key].where}: unknown setting '{key}'. {_nearest_setting(key, _known_settings(merged))}"
    if fault["type"] == "model_type":
        inner = [name for name in _known_settings(merged) if name.startswith(f"{key}.")]
        return f"{merged[key].where}: '{key}' is a group of settings. Set one of: {', '.join(inner)}."
    return f"{merged[key].where}: {key}: '{show(merged[key].value)}': {describe_fault(fault)}"

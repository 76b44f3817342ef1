"""Whether one variant can take over another's checkpoint."""

from langdit.config.cost_formulas import layer_cost
from langdit.config.identity import training_identity
from langdit.config.settings import RunSpec
from langdit.registry.kinds import KINDS
from langdit.sweep import costs
from langdit.sweep.start import Start
from langdit.sweep.variants.variant import Variant
from langdit.values import SettingError

_SHAPES_WEIGHTS = ("model.", "formulation.name", "formulation.state_width", "data.tokenizer", "plugins")
_EXCHANGEABLE = ("calibration", "gate")
"""These may change while neither the old nor the new one has weights."""
_OF_EACH_BRANCH = ("decay", "times", "loss_weight", "loss_term")
"""These leave the network as it is. Any weights that they have are named after them, so their shapes decide."""


def _has_weights(spec: RunSpec, kind: str) -> bool:
    if spec.plugin_ids:
        return any(name.startswith(f"network.{kind}.") for name in costs.model_cost(spec).shapes)
    return layer_cost(spec, kind).parameters > 0


def _model_plugins(spec: RunSpec) -> set[str]:
    """The plugins that a checkpoint depends on."""
    return {part.plugin for part in spec.parts.values() if part.plugin and part.kind not in _OF_EACH_BRANCH}


def continued_start(own: Start, parent: Variant) -> Start:
    """The start of a variant that continues from another: what that one loaded, and what it freezes itself."""
    inherited = parent.start
    if own.file and (inherited.file is None or (own.file.sha256, own.keys) != (inherited.file.sha256, inherited.keys)):
        raise SettingError(
            f"train.init_from would have no effect, since train.continue_from takes every weight from "
            f"{parent.base_name}. Remove one of them.",
            "train.init_from.path",
            "train.init_from.only",
        )
    return inherited.model_copy(update={"frozen": own.frozen}) if inherited.file else own


def why_not_continued(child: Variant, parent: Variant) -> str | None:
    """Says why a variant cannot start from its parent's checkpoint, or gives None if it can."""
    ours = training_identity(child.spec, child.content_hashes)
    theirs = parent.identity
    specs = child.spec, parent.spec
    differing = {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)} - {"model.dropout"}
    if _model_plugins(child.spec) == _model_plugins(parent.spec):
        differing.discard("plugins")
    if "train.optimizer" in differing:
        return f"train.optimizer differs from {parent.base_name}'s, so its optimiser's state does not fit."
    weighted = [KINDS[kind].chosen_by for kind in _EXCHANGEABLE if any(_has_weights(spec, kind) for spec in specs)]
    for key in sorted(differing):
        if key.startswith((*_SHAPES_WEIGHTS, *weighted)):
            return f"{key} differs from {parent.base_name}'s, so its weights do not fit."
    if not any(spec.plugin_ids for spec in specs):
        return None
    shapes = costs.counted_cost(child.spec).shapes
    inherited = costs.counted_cost(parent.spec).shapes
    for name in sorted(shapes.keys() | inherited.keys()):
        if shapes.get(name) != inherited.get(name):
            return f"the shape of {name} differs from {parent.base_name}'s, so its weights do not fit."
    return None

"""What a spec costs: parameters, FLOPs, memory and disk."""

from pkgutil import resolve_name

from langdit.config.cost_formulas import ModelCost
from langdit.config.dotted import flatten
from langdit.config.identity import is_training_setting
from langdit.config.settings import RunSpec
from langdit.values import fingerprint

_FLOAT_BYTES = 4
_COUNTED: dict[str, ModelCost] = {}


def model_cost(spec: RunSpec) -> ModelCost:
    """By formula, unless a plugin has a hand in the model: then it is built and counted, which takes torch."""
    formula = spec.parts["formulation"].formula
    if formula is not None and not spec.plugin_ids:
        cost: ModelCost = formula(spec)
        return cost
    settings = {key: value for key, value in flatten(spec).items() if is_training_setting(key)}
    key = fingerprint(settings | {"plugins": spec.plugin_ids})
    if key not in _COUNTED:
        _COUNTED[key] = resolve_name("langdit.sweep.counting:count_in_subprocess")(spec)
    return _COUNTED[key]


def parameters(spec: RunSpec) -> int:
    return model_cost(spec).parameters


def training_flops_per_token(spec: RunSpec) -> float:
    return model_cost(spec).training_flops


def training_flops_per_step(spec: RunSpec) -> float:
    return training_flops_per_token(spec) * spec.train.batch * spec.data.length


def activation_bytes_per_row(spec: RunSpec) -> int:
    """A generous estimate of what a training pass keeps for one row."""
    model = spec.model
    per_block = 16 * model.width + 2 * model.ff_width
    element = 3 if spec.train.precision == "bf16" else _FLOAT_BYTES  # Norms stay in float32 under bf16.
    return spec.data.length * (model.depth * per_block * element + 16 * model.width * _FLOAT_BYTES)


def checkpoint_bytes(spec: RunSpec) -> int:
    """Weights, their average and AdamW's two moments. Muon keeps less."""
    return 4 * _FLOAT_BYTES * parameters(spec)

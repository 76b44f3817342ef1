"""What a spec costs: parameters, FLOPs and memory."""

from langdit.config.cost_formulas import MODEL_FORMULAS, ModelCost
from langdit.config.dotted import flatten
from langdit.config.identity import is_training_setting
from langdit.config.settings import RunSpec
from langdit.values import fingerprint

_FLOAT_BYTES = 4
_COUNTED: dict[str, ModelCost] = {}


def model_cost(spec: RunSpec) -> ModelCost:
    """A model's parameters and FLOPs: by formula, or by building and counting it if the run has a plugin."""
    if not spec.plugin_ids:
        return MODEL_FORMULAS[spec.formulation.name](spec)
    from langdit.sweep.counting import count_in_subprocess  # Here, so that planning without plugins needs no torch.

    settings = {key: value for key, value in flatten(spec).items() if is_training_setting(key)}
    key = fingerprint(settings | {"plugins": spec.plugin_ids})
    if key not in _COUNTED:
        _COUNTED[key] = count_in_subprocess(spec)
    return _COUNTED[key]


def parameters(spec: RunSpec) -> int:
    """The number of the model's parameters."""
    return model_cost(spec).parameters


def training_flops_per_token(spec: RunSpec) -> float:
    """The FLOPs of the forward and backward passes, for one token."""
    return model_cost(spec).training_flops


def training_flops_per_step(spec: RunSpec) -> float:
    """The FLOPs of one training step, over all workers."""
    return training_flops_per_token(spec) * spec.train.batch * spec.data.length


def activation_bytes_per_row(spec: RunSpec) -> int:
    """A generous estimate of the memory that a training pass keeps for one row."""
    model = spec.model
    per_block = 16 * model.width + 2 * model.ff_width
    element = 3 if spec.train.precision == "bf16" else _FLOAT_BYTES  # Norms stay in float32 under bf16.
    return spec.data.length * (model.depth * per_block * element + 16 * model.width * _FLOAT_BYTES)

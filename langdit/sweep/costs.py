"""What a spec costs: parameters, FLOPs and memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from langdit.config.cost_formulas import MODEL_FORMULAS, ModelCost
from langdit.config.dotted import flatten
from langdit.config.evaluations import OWN_SAMPLER, Evaluation
from langdit.config.identity import is_training_setting
from langdit.config.settings import RunSpec
from langdit.values import fingerprint

if TYPE_CHECKING:
    from langdit.formulations.weights.cut_off import CutOff
    from langdit.formulations.weights.freezing import ModelWeights

T = TypeVar("T")
_FLOAT_BYTES = 4
_ONE_HOT_BYTES = 8
"""For each value of a one-hot state: the state, and a copy for its product."""
_OPTIMIZER_ONLY = ("train.lr", "train.schedule_lr", "train.weight_decay")
"""These change no count, so a search over them builds each model once."""
_COUNTED: dict[tuple[object, str], object] = {}


def _counted(count: Callable[[RunSpec], T], spec: RunSpec) -> T:
    from langdit.sweep.counting import count_in_subprocess

    settings = {
        key: value for key, value in flatten(spec).items() if is_training_setting(key) and key not in _OPTIMIZER_ONLY
    }
    key = count, fingerprint(settings | {"plugins": spec.plugin_ids, "nfe": spec.eval.nfe})
    if key not in _COUNTED:
        _COUNTED[key] = count_in_subprocess(count, spec)
    return cast(T, _COUNTED[key])


def model_cost(spec: RunSpec) -> ModelCost:
    """A model's parameters and FLOPs: by formula, or by building and counting it if the run has a plugin."""
    if not spec.plugin_ids:
        return MODEL_FORMULAS[spec.formulation.name](spec)
    return counted_cost(spec)


def counted_cost(spec: RunSpec) -> ModelCost:
    """A model's cost by building and counting it, which also gives the shapes of its weights."""
    from langdit.formulations import building  # Here, so that planning without plugins needs no torch.

    return _counted(building.counted_cost, spec)


def model_weights(spec: RunSpec) -> ModelWeights:
    """A model's weights by name, and what freezing some of them saves. It builds the model."""
    from langdit.formulations.weights.freezing import counted_weights

    return _counted(counted_weights, spec)


def cut_off(spec: RunSpec, fresh_and_frozen: Sequence[str]) -> CutOff:
    """The weights that have no effect while the named ones keep their starting values. It builds the model."""
    from langdit.formulations.weights.cut_off import cut_off_weights

    train = spec.train.model_copy(update={"freeze": tuple(fresh_and_frozen)})
    return _counted(cut_off_weights, spec.model_copy(update={"train": train}))


def corrections(spec: RunSpec) -> dict[str, Any]:
    """The entry of an identity that sets a run apart from one that an earlier release trained wrongly, if it did."""
    used = model_cost(spec).corrections if spec.plugin_ids else ()
    return {"corrections": list(used)} if used else {}


def corrected(evaluation: Evaluation, spec: RunSpec) -> Evaluation:
    """The evaluation, set apart from one that an earlier release sampled with another number of calls, if it did."""
    calls = model_cost(spec).corrected_calls.get(evaluation.nfe) if spec.plugin_ids else None
    if calls is None or evaluation.sampler != OWN_SAMPLER:
        return evaluation
    return evaluation.model_copy(update={"sampler_options": f'{{"calls":{calls}}}'})


def parameters(spec: RunSpec) -> int:
    """The number of the model's parameters."""
    return model_cost(spec).parameters


def training_flops_per_token(spec: RunSpec) -> float:
    """The FLOPs of the forward and backward passes, for one token. Those that freezing saves are left out."""
    saved = model_weights(spec).saved_flops if spec.train.freeze else 0
    return model_cost(spec).training_flops - saved


def training_flops_per_step(spec: RunSpec) -> float:
    """The FLOPs of one training step, over all workers."""
    return training_flops_per_token(spec) * spec.train.batch * spec.data.length


def activation_bytes_per_row(spec: RunSpec) -> int:
    """A generous estimate of the memory that a training pass keeps for one row."""
    model = spec.model
    layers = model.depth + model_cost(spec).extra_layers
    per_block = 16 * model.width + 2 * model.ff_width
    element = 3 if spec.train.precision == "bf16" else _FLOAT_BYTES  # Norms stay in float32 under bf16.
    state = _ONE_HOT_BYTES * model.vocab_rows if spec.traits.one_hot else 0
    return spec.data.length * (layers * per_block * element + 16 * model.width * _FLOAT_BYTES + state)

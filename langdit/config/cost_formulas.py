"""Parameters and FLOPs of the built-in parts. FLOPs count matrix products, at two for a multiply-add."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from langdit.config.settings import RunSpec
from langdit.registry.traits import PlaidSettings

NOISE_FEATURES = 256
CALIBRATION_WIDTH = 32
PLAID_NOISE_FEATURES = 64
PLAID_SCHEDULE_WIDTH = 1024
EARLIEST_TIME = 0.001
"""Masked diffusion: t is at least this, and a token is masked with probability (1 − EARLIEST_TIME)·t."""
MASKED_SHARE = (1 - EARLIEST_TIME) * (1 + EARLIEST_TIME) / 2
"""The share of a training batch that is masked, on average."""


class Cost(NamedTuple):
    """The parameters of some layers, and the FLOPs of their forward pass."""

    parameters: int = 0
    flops: float = 0
    """FLOPs a token."""
    row_flops: int = 0
    """Further FLOPs that are spent once a row."""


@dataclass(frozen=True)
class ModelCost:
    """The parameters of a whole model, and its FLOPs for one token of a row."""

    parameters: int
    training_flops: float
    """Forward and backward, with any bootstrap pass and without detached gradients."""
    call_flops: float | None = None
    """The FLOPs of each sampling call. None if there is no formula, and sampling has to be counted as it runs."""
    choice_flops: float = 0
    """The FLOPs spent once a token in sampling, however many calls there are."""
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The shapes of the weights by name, for a model that was built to be counted."""
    corrections: tuple[str, ...] = ()
    """What its loss uses that earlier releases ignored. They are part of its runs' identity."""
    corrected_calls: Mapping[int, int] = field(default_factory=dict)
    """Its own sampler's calls, for each `eval.nfe` at which earlier releases made another number."""
    extra_layers: int = 0
    """How many more times than `model.depth` a pass of its network runs a block. It may be negative."""


def layer_cost(spec: RunSpec, kind: str) -> Cost:
    """The cost of the spec's part of a kind. It must be a built-in part: a plugin's is built and counted."""
    return _LAYER_FORMULAS[kind, spec.parts[kind].name](spec)


def _free(spec: RunSpec) -> Cost:
    return Cost()


def _gain(spec: RunSpec) -> Cost:
    return Cost(spec.model.width)


def _scalar(spec: RunSpec) -> Cost:
    return Cost(1)


def _gelu(spec: RunSpec) -> Cost:
    width = spec.model.width
    inner = spec.model.ff_width
    return Cost(2 * width * inner + inner + width, 4 * width * inner)


def _rotary_attention(spec: RunSpec) -> Cost:
    """Causal attention counts in full, as PyTorch's own counter has it."""
    model = spec.model
    qk_gains = 2 * model.width // model.heads if model.qk_norm else 0
    return Cost(4 * model.width**2 + qk_gains, 8 * model.width**2 + 4 * spec.data.length * model.width)


def _noise_calibration(spec: RunSpec) -> Cost:
    weights = (spec.model.conditioning + 1) * CALIBRATION_WIDTH
    return Cost(weights + CALIBRATION_WIDTH + 1, 2 * weights / spec.data.length)


def _conditioning(spec: RunSpec, inputs: int, outputs: int) -> Cost:
    """A linear layer that acts once a row, in a network that has a noise level."""
    return Cost((inputs + 1) * outputs, 0, 2 * inputs * outputs) if spec.traits.conditioned else Cost()


def _total(*costs: Cost) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def _modulated_block(spec: RunSpec) -> Cost:
    layers = (layer_cost(spec, kind) for kind in ("norm", "attention", "norm", "feed_forward"))
    return _total(*layers, _conditioning(spec, spec.model.conditioning, 6 * spec.model.width))


def _body(spec: RunSpec, own: Cost) -> Cost:
    """The network with a formulation's `own` input layers. The head's parameters count here, and its FLOPs do not."""
    model = spec.model
    calibration = layer_cost(spec, "calibration")
    shared = _total(
        *[layer_cost(spec, "block")] * model.depth,
        layer_cost(spec, "norm"),
        layer_cost(spec, "gate"),
        Cost(model.vocab_rows * (model.width + 1)),
        _conditioning(spec, NOISE_FEATURES, model.conditioning),
        _conditioning(spec, model.conditioning, model.conditioning),
        _conditioning(spec, model.conditioning, 2 * model.width),
    )
    flops = shared.flops + shared.row_flops / spec.data.length + calibration.flops + own.flops
    return Cost(shared.parameters + calibration.parameters + own.parameters, flops)


def _head_flops(spec: RunSpec) -> int:
    return 2 * spec.model.vocab_rows * spec.model.width


def gaussian(spec: RunSpec, body: Cost, state_width: int, trains_mean: bool, detached_flops: float) -> ModelCost:
    """The cost of a Gaussian model with this body. A call is the body, head, shortcut and posterior mean.

    `detached_flops` are those of the body that need no gradient, because their input is constant.
    """
    codebook_product = 2 * spec.model.vocab_rows * state_width
    call = body.flops + _head_flops(spec) + 2 * codebook_product
    forward = call if trains_mean else call - codebook_product
    detached = detached_flops + (codebook_product if spec.shortcut.detach else 0)
    return ModelCost(body.parameters, 3 * forward - detached + spec.self_cond.fraction * call, call)


def _langflow(spec: RunSpec) -> ModelCost:
    width = spec.model.width
    projection = 2 * width * width
    own = Cost(spec.model.vocab_rows * width + projection + 3, 2 * projection)
    return gaussian(spec, _body(spec, own), width, trains_mean=False, detached_flops=0)


def _plaid(spec: RunSpec) -> ModelCost:
    assert isinstance(spec.formulation, PlaidSettings)
    width = spec.model.width
    state = spec.formulation.state_width
    per_token = 2 * state * width
    per_row = PLAID_NOISE_FEATURES * width
    parameters = spec.model.vocab_rows * state + per_token + per_row + 3 * PLAID_SCHEDULE_WIDTH + 2
    own = Cost(parameters, 2 * (per_token + per_row / spec.data.length))
    return gaussian(spec, _body(spec, own), state, trains_mean=True, detached_flops=2 * state * width)


def one_hot(spec: RunSpec, body: Cost, detached_flops: float) -> ModelCost:
    """The cost of a model on one-hot states with this body. It has no shortcut, and x̂ takes no product."""
    call = body.flops + _head_flops(spec)
    return ModelCost(body.parameters, 3 * call - detached_flops, call)


def _flm(spec: RunSpec) -> ModelCost:
    table = spec.model.vocab_rows * spec.model.width
    return one_hot(spec, _body(spec, Cost(table, 2 * table)), detached_flops=2 * table)


def _uniform(spec: RunSpec) -> ModelCost:
    """Its sampler applies the head only where a token may move, so that is counted as it runs."""
    body = _body(spec, Cost(spec.model.vocab_rows * spec.model.width))
    into_level = _conditioning(spec, NOISE_FEATURES, spec.model.conditioning).row_flops / spec.data.length
    return ModelCost(body.parameters, 3 * (body.flops + _head_flops(spec)) - into_level)


def masked(spec: RunSpec, body: Cost | None = None) -> ModelCost:
    """The cost of a masked model, by default with the built-in body.

    Only masked positions need the head: in training their expected share, and in sampling each position once.
    """
    body = body or _body(spec, Cost((spec.model.vocab_rows + 1) * spec.model.width))
    training = 3 * (body.flops + MASKED_SHARE * _head_flops(spec))
    return ModelCost(body.parameters, training, body.flops, _head_flops(spec))


def fed_tokens(spec: RunSpec) -> int:
    """The rows of an autoregressive model's embedding. A chain has no EOS, so one more row starts its samples."""
    return spec.model.vocab_rows + spec.data.is_markov


def autoregressive(spec: RunSpec, body: Cost | None = None) -> ModelCost:
    """The cost of an autoregressive model, by default with the built-in body.

    With the cache, each token passes once. Masked keys are counted, in sampling as in training.
    """
    body = body or _body(spec, Cost(fed_tokens(spec) * spec.model.width))
    call = body.flops + _head_flops(spec)
    return ModelCost(body.parameters, 3 * call, 0, call)


_LAYER_FORMULAS: dict[tuple[str, str], Callable[[RunSpec], Cost]] = {
    ("block", "modulated"): _modulated_block,
    ("attention", "rotary"): _rotary_attention,
    ("norm", "layer"): _gain,
    ("norm", "rms"): _gain,
    ("feed_forward", "gelu"): _gelu,
    ("calibration", "none"): _free,
    ("calibration", "noise"): _noise_calibration,
    ("calibration", "fixed"): _free,
    ("calibration", "learned"): _scalar,
    ("gate", "none"): _free,
    ("gate", "confidence"): _free,
    ("gate", "shuffled"): _free,
    ("gate", "fixed"): _free,
    ("gate", "learned"): _scalar,
}
MODEL_FORMULAS: dict[str, Callable[[RunSpec], ModelCost]] = {
    "langflow": _langflow,
    "plaid": _plaid,
    "flm": _flm,
    "uniform": _uniform,
    "masked": masked,
    "autoregressive": autoregressive,
}
"""The cost of each built-in formulation, for a spec without plugins."""

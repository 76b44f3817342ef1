"""Parameter, FLOP, memory and disk formulas. FLOPs count matrix products, at two for a multiply-add."""

from langdit.spec.settings import RunSpec

NOISE_FEATURES = 256
_FLOAT_BYTES = 4


def _conditioning_weights(spec: RunSpec) -> tuple[int, int]:
    """Weights and biases of the layers that act once a row: the noise embedding and every modulation."""
    model = spec.model
    modulated = (6 * model.depth + 2) * model.width
    weights = model.conditioning * (NOISE_FEATURES + model.conditioning + modulated)
    return weights, 2 * model.conditioning + modulated


def parameters(spec: RunSpec) -> int:
    model = spec.model
    part = {kind: chosen.cost(spec).parameters for kind, chosen in spec.parts.items()}
    qk_gains = 2 * model.width // model.heads if model.qk_norm else 0
    block = 4 * model.width**2 + qk_gains + 2 * part["norm"] + part["feed_forward"]
    head = part["norm"] + model.vocab_rows * (model.width + 1)
    shared = model.depth * block + head + sum(_conditioning_weights(spec))
    return shared + part["calibration"] + part["gate"] + part["formulation"]


def _body_flops(spec: RunSpec) -> float:
    model, length = spec.model, spec.data.length
    part = {kind: chosen.cost(spec).flops for kind, chosen in spec.parts.items()}
    block = 8 * model.width**2 + 4 * length * model.width + 2 * part["norm"] + part["feed_forward"]
    conditioning = 2 * _conditioning_weights(spec)[0] / length
    return model.depth * block + part["norm"] + conditioning + part["calibration"] + part["formulation"]


def _codebook_product_flops(spec: RunSpec) -> int:
    return 2 * spec.model.vocab_rows * spec.parts["formulation"].cost(spec).state_width


def denoiser_flops_per_token(spec: RunSpec) -> float:
    """One call without gradient: the network, head, shortcut and posterior mean."""
    return _body_flops(spec) + 2 * spec.model.vocab_rows * spec.model.width + 2 * _codebook_product_flops(spec)


def training_flops_per_token(spec: RunSpec) -> float:
    """Forward and backward, with the bootstrap pass and without detached gradients."""
    call, codebook_product = denoiser_flops_per_token(spec), _codebook_product_flops(spec)
    formulation = spec.parts["formulation"].cost(spec)
    forward = call if formulation.trains_posterior_mean else call - codebook_product
    detached = formulation.constant_input_flops + (codebook_product if spec.shortcut.detach else 0)
    return 3 * forward - detached + spec.self_cond.fraction * call


def training_flops_per_step(spec: RunSpec) -> float:
    return training_flops_per_token(spec) * spec.train.batch * spec.data.length


def activation_bytes_per_row(spec: RunSpec) -> int:
    """A generous estimate of what a training pass keeps for one row."""
    model = spec.model
    per_block = 16 * model.width + 2 * model.ff_width
    element = 3 if spec.train.precision == "bf16" else _FLOAT_BYTES  # Norms stay in float32 under bf16.
    return spec.data.length * (model.depth * per_block * element + 16 * model.width * _FLOAT_BYTES)


def checkpoint_bytes(spec: RunSpec) -> int:
    """Weights, their average and AdamW's two moments."""
    return 4 * _FLOAT_BYTES * parameters(spec)

"""The built-in block and its layers. Shapes: B rows, L tokens, d width, c conditioning width."""

from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from langdit.config.cost_formulas import NOISE_FEATURES
from langdit.config.settings import RunSpec
from langdit.model.assembly import build_part
from langdit.model.cache import KeyValueCache
from langdit.model.fused import RMS_EPSILON, gelu, rms_normed
from langdit.registry.table import implements

_FREQUENCY_BASE = 10_000.0


class ZeroLinear(nn.Linear):
    """A linear layer that starts at zero."""

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)


class RmsNorm(nn.RMSNorm):
    """torch's RMSNorm, with a faster gradient on a CPU."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=RMS_EPSILON)

    def forward(self, x: Tensor) -> Tensor:
        as_built = self.eps == RMS_EPSILON and self.weight is not None  # A plugin may have changed either.
        return rms_normed(x, self.weight) if as_built else super().forward(x)


@implements("norm", "layer")
def layer_norm(spec: RunSpec) -> nn.Module:
    """LayerNorm with a gain and no bias."""
    return nn.LayerNorm(spec.model.width, eps=1e-5, bias=False)


@implements("norm", "rms")
def rms_norm(spec: RunSpec) -> nn.Module:
    """RMSNorm with a gain (R2)."""
    return RmsNorm(spec.model.width)


@implements("feed_forward", "gelu")
class GeluFeedForward(nn.Module):
    """Two linear layers with a GELU between them."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        self.up = nn.Linear(spec.model.width, spec.model.ff_width)
        self.down = nn.Linear(spec.model.ff_width, spec.model.width)

    def forward(self, h: Tensor) -> Tensor:
        out: Tensor = self.down(gelu(self.up(h)))
        return out


class NoiseEmbedding(nn.Module):
    """Embeds the noise level: c_γ = SiLU(Linear(SiLU(Linear([cos γf, sin γf])))), with f_k = 10000^(−k/128)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(NOISE_FEATURES, width)
        self.second = nn.Linear(width, width)

    def forward(self, gamma: Tensor) -> Tensor:
        half = NOISE_FEATURES // 2
        exponents = torch.arange(half, device=gamma.device, dtype=gamma.dtype) / -half
        angles = gamma[:, None] * _FREQUENCY_BASE**exponents
        features = torch.cat([angles.cos(), angles.sin()], dim=-1)
        return functional.silu(self.second(functional.silu(self.first(features))))


@lru_cache(maxsize=8)
def rotary_tables(length: int, head_width: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the rotary embedding's cos and signed sin, each [L, 1, head width]. Channel i pairs with i + half."""
    with torch.inference_mode(False):  # The cached tables must serve training too.
        exponents = torch.arange(0, head_width, 2, dtype=torch.float64) / -head_width
        angles = torch.arange(length, dtype=torch.float64)[:, None, None] * _FREQUENCY_BASE**exponents
        cos = torch.cat([angles.cos(), angles.cos()], -1)
        sin = torch.cat([-angles.sin(), angles.sin()], -1)
        return cos.to(device, dtype), sin.to(device, dtype)


def modulate(normed: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Returns normed·(1 + scale) + shift, in float32, since bfloat16 would round a small scale away."""
    return torch.addcmul(shift.to(normed.dtype), normed, 1 + scale.to(normed.dtype))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies the rotary embedding to queries or keys, [B, L, heads, head width]."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def _head_norm(spec: RunSpec) -> nn.Module:
    if spec.model.qk_norm:
        return RmsNorm(spec.model.width // spec.model.heads)
    return nn.Identity()


@implements("attention", "rotary")
class Attention(nn.Module):
    """The built-in attention: multi-head, with rotary positions, and with QK-norm if `model.qk_norm` is set.

    A subclass can use `project`, the output layer `out`, and the attributes `heads` and `causal`.

    Args:
        spec: The run's settings.

    Example:
        @plugins.attention("unscaled")
        class Unscaled(plugins.Attention):
            def forward(self, h, cos, sin):
                query, key, value = self.project(h, cos, sin)
                mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal, scale=1)
                return self.out(mixed.transpose(1, 2).flatten(2))
    """

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        width = spec.model.width
        self.heads = spec.model.heads
        self.causal = spec.traits.causal
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.query_norm = _head_norm(spec)
        self.key_norm = _head_norm(spec)

    def project(self, h: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the normed and rotated queries and keys, and the values. Each is [B, heads, L, head width]."""
        query, key, value = self.qkv(h).unflatten(-1, (3, self.heads, -1)).unbind(2)
        if h.is_cpu:  # Broadcasting over the heads would make a slow loop of one head's width.
            cos, sin = (
                table.expand(*table.shape[:-2], self.heads, -1).contiguous() for table in torch.atleast_1d(cos, sin)
            )

        def rotated(x: Tensor, norm: nn.Module) -> Tensor:
            return rotate(norm(x.to(cos.dtype)), cos, sin).to(value.dtype).transpose(1, 2)

        return rotated(query, self.query_norm), rotated(key, self.key_norm), value.transpose(1, 2)

    def forward(self, h: Tensor, cos: Tensor, sin: Tensor, cache: KeyValueCache | None = None) -> Tensor:
        query, key, value = self.project(h, cos, sin)
        if cache is None:
            mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        else:
            mixed = cache.attend(self, query, key, value)
        out: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return out


@implements("block", "modulated")
class Block(nn.Module):
    """A Transformer block that the noise level modulates and gates. Without one it is an ordinary pre-norm block."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        if spec.traits.conditioned:
            self.modulation = ZeroLinear(spec.model.conditioning, 6 * spec.model.width)
        self.attention_norm = build_part("norm", spec, "attention_norm")
        self.attention = build_part("attention", spec, "attention")
        self.ff_norm = build_part("norm", spec, "ff_norm")
        self.ff = build_part("feed_forward", spec, "ff")
        self.dropout = nn.Dropout(spec.model.dropout)

    def forward(
        self, h: Tensor, conditioning: Tensor | None, cos: Tensor, sin: Tensor, cache: KeyValueCache | None = None
    ) -> Tensor:
        """h: [B, L, d], in float32 throughout. conditioning: [B, c]."""
        cached = {} if cache is None else {"cache": cache}
        if conditioning is None:
            h = h + self.dropout(self.attention(self.attention_norm(h), cos, sin, **cached))
            plain: Tensor = h + self.dropout(self.ff(self.ff_norm(h)))
            return plain
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(conditioning)[:, None].chunk(6, dim=-1)
        attended = self.attention(modulate(self.attention_norm(h), shift1, scale1), cos, sin, **cached)
        h = h + gate1 * self.dropout(attended)
        modulated: Tensor = h + gate2 * self.dropout(self.ff(modulate(self.ff_norm(h), shift2, scale2)))
        return modulated

"""Each layer's largest attention logit and mean attention entropy, over all levels."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from langdit.evaluation.probes.held_out import Curves, HeldOut
from langdit.formulations.autoregressive import Autoregressive
from langdit.formulations.language_model import LanguageModel
from langdit.registry.table import implements

_LOGITS_AT_ONCE = 2**24
_HIDING_BIAS = -1e4
"""A bias at or under this is a mask. Not every attention writes one as −∞."""


@dataclass
class _Totals:
    largest: float = 0.0
    entropy: float = 0.0
    queries: int = 0

    def add(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> None:
        """Takes the arguments of `scaled_dot_product_attention`, and makes its maps for a few queries at a time."""
        if enable_gqa:
            key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
        bias = query.new_zeros(query.shape[-2], key.shape[-2])
        if is_causal:
            bias = torch.full_like(bias, -math.inf).triu(1)
        if attn_mask is not None:
            bias = bias + (torch.where(attn_mask, 0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask)
        size = max(_LOGITS_AT_ONCE // (query.shape[:-2].numel() * key.shape[-2]), 1)
        for queries, biases in zip(query.split(size, -2), bias.split(size, -2), strict=True):
            logits = (scale * queries) @ key.mT
            is_hidden = biases <= _HIDING_BIAS
            self.largest = max(self.largest, float(logits.abs().masked_fill_(is_hidden, 0).max()))
            entropies = torch.special.entr((logits + biases).softmax(-1)).sum(-1)
            self.entropy += float(entropies.double().nansum())  # A query that sees no key has no map.
            self.queries += int(entropies.isfinite().sum())


class _Watcher(TorchFunctionMode):
    """Sees each call of `scaled_dot_product_attention`, so it follows a plugin's own scale, mask and projections."""

    def __init__(self) -> None:
        super().__init__()
        self.layer: int | None = None
        self.totals: dict[int, _Totals] = {}

    def enter(self, layer: int | None, *hook_arguments: object) -> None:
        self.layer = layer

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and self.layer is not None:
            self.totals.setdefault(self.layer, _Totals()).add(*args, **kwargs)
        return func(*args, **kwargs)


@implements("probe", "attention")
def attention(model: LanguageModel, held_out: HeldOut) -> Curves:
    """A block that never calls `scaled_dot_product_attention` has no point."""
    watcher = _Watcher()
    for layer, block in enumerate(block for network in model.shared_networks() for block in network.blocks):
        block.register_forward_pre_hook(partial(watcher.enter, layer))
        block.register_forward_hook(partial(watcher.enter, None))

    def measure(gamma: float) -> dict[int, _Totals]:
        watcher.totals = {}
        with watcher:
            for rows in held_out:
                rows.features(gamma)
        return watcher.totals

    found = held_out.map(measure, [0.0] if isinstance(model, Autoregressive) else held_out.levels)
    curves: Curves = {"max_logit": {}, "entropy": {}}
    for layer in sorted({layer for totals in found for layer in totals}):
        levels = [totals[layer] for totals in found if layer in totals]
        curves["max_logit"][layer] = max(each.largest for each in levels)
        curves["entropy"][layer] = sum(each.entropy for each in levels) / sum(each.queries for each in levels)
    return curves

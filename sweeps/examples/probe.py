"""A probe: the size of the residual stream after each block, at each noise level."""

import torch
from torch import Tensor

from langdit import plugins


@plugins.probe("residual", family="gaussian")
def residual(model: plugins.LanguageModel, held_out: plugins.HeldOut) -> dict[str, dict[float, float]]:
    latest = {}  # The second pass writes over the first.
    for block in model.network.blocks:
        block.register_forward_hook(lambda block, inputs, h: latest.update({block: h.norm(dim=-1).mean(-1)}))

    def measure(gamma: float) -> dict[str, Tensor]:
        norms = []
        for rows in held_out:
            rows.features(gamma)
            norms.append(torch.stack(list(latest.values()), dim=1))  # [rows, blocks]
        return {f"block {index}": norm for index, norm in enumerate(torch.cat(norms).mean(0))}

    return held_out.by_level(measure)

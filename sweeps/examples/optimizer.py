"""An optimiser: RMSprop with momentum for the blocks' matrices, and AdamW for the rest."""

from typing import Any

from torch import optim

from langdit import plugins


class Options(plugins.Settings):
    momentum: float = 0.5


@plugins.optimizer("rmsprop", Options)
def rmsprop(spec: plugins.RunSpec, groups: list[dict[str, Any]], options: Options) -> list[optim.Optimizer]:
    matrices = [group for group in groups if group["role"] == "matrix"]
    rest = [group for group in groups if group["role"] != "matrix"]
    return [optim.RMSprop(matrices, momentum=options.momentum), optim.AdamW(rest, betas=spec.train.betas)]

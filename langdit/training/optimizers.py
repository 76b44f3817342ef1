"""The optimisers, and the groups of parameters that they are given."""

from typing import Any

import torch
from torch.optim import Optimizer

from langdit.config.settings import RunSpec
from langdit.errors import InputError
from langdit.formulations.language_model import LanguageModel
from langdit.formulations.weights.freezing import frozen_parameters
from langdit.registry.built_in import MuonSettings
from langdit.registry.plugin_code import definitions
from langdit.registry.table import implements

Groups = list[dict[str, Any]]
"""PyTorch's parameter groups, each with `params`, `lr`, `weight_decay` and the `role` of its members."""


def parameter_groups(model: LanguageModel) -> Groups:
    """Groups the model's trained parameters by role, each group with its peak rate and weight decay.

    A group that `train.freeze` empties stays, so that an optimiser gets the roles that it expects.
    """
    train = model.spec.train
    roles = model.parameter_roles()
    frozen = set(frozen_parameters(model))
    learning = [parameter for parameter in roles if parameter.requires_grad or parameter in frozen]
    groups: Groups = []
    for role, decay in (("matrix", train.weight_decay), ("embedding", train.weight_decay), ("gain", 0.0)):
        members = [parameter for parameter in learning if roles[parameter] == role]
        groups.append({"role": role, "params": members, "lr": train.lr, "weight_decay": decay})
    for group in model.rate_groups():
        rate = train.schedule_lr or group.default_rate or train.lr
        groups.append({"role": "schedule", "params": group.parameters, "lr": rate, "weight_decay": group.weight_decay})
    present = [group for group in groups if group["params"]]
    return [group | {"params": [each for each in group["params"] if each not in frozen]} for group in present]


def build_optimizers(model: LanguageModel) -> list[Optimizer]:
    """Builds the optimisers that `train.optimizer` chooses, and checks that they hold each parameter once."""
    part = model.spec.parts["optimizer"]
    groups = parameter_groups(model)
    wanted = sorted(id(parameter) for group in groups for parameter in group["params"])
    built = part.build(model.spec, groups)
    optimizers = [built] if isinstance(built, Optimizer) else list(built)
    taken = [id(parameter) for each in optimizers for group in each.param_groups for parameter in group["params"]]
    if sorted(taken) != wanted:
        raise InputError(f"{definitions([part])} must give each parameter of its groups to exactly one optimiser.")
    return optimizers


@implements("optimizer", "adamw")
def adamw(spec: RunSpec, groups: Groups) -> Optimizer:
    """Builds fused AdamW over all groups."""
    return torch.optim.AdamW(groups, betas=spec.train.betas, fused=True)


@implements("optimizer", "muon")
def muon(spec: RunSpec, groups: Groups, options: MuonSettings) -> list[Optimizer]:
    """Builds Muon for the attention and feed-forward matrices, with train.weight_decay, and AdamW for the rest."""
    matrices = [group | {"lr": options.lr} for group in groups if group["role"] == "matrix"]
    if not matrices:
        raise InputError(f"muon finds no matrix in {spec.formulation.name}. Name some in its `parameter_roles`.")
    rest = [group for group in groups if group["role"] != "matrix"]
    return [torch.optim.Muon(matrices, momentum=options.momentum), adamw(spec, rest)]

"""Formulations: a state, objective, schedule and sampler around the shared network."""

from langdit.formulations.base import Formulation
from langdit.model.randomness import initial_seed, named
from langdit.spec.settings import RunSpec


def build(spec: RunSpec, seed: int) -> Formulation:
    """The spec's model with its starting weights, on the CPU."""
    with initial_seed(seed):
        model: Formulation = named("formulation", spec.parts["formulation"].build, spec)
    return model

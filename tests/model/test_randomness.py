"""Keyed randomness: what a draw depends on, and what it does not."""

import torch
from scipy import stats

from langdit.model.randomness import Draws, seeded
from tests.support import CPU


def test_a_draw_depends_on_the_global_row_and_not_on_its_neighbours():
    whole = Draws(1, 5, range(8), CPU).normal("noise", 3, 5)
    assert torch.equal(Draws(1, 5, [6, 2], CPU).normal("noise", 3, 5), whole[[6, 2]])


def test_seed_purpose_step_and_row_each_give_independent_numbers():
    first = Draws(1, 5, [0], CPU).normal("noise", 20_000)[0]
    assert stats.kstest(first, "norm").pvalue > 0.001
    for seed, step, row, purpose in [(2, 5, 0, "noise"), (1, 6, 0, "noise"), (1, 5, 1, "noise"), (1, 5, 0, "other")]:
        other = Draws(seed, step, [row], CPU).normal(purpose, 20_000)[0]
        assert abs(stats.pearsonr(first, other).statistic) < 0.03
        assert len(set(first.tolist()) & set(other.tolist())) < 100


def test_seeding_a_block_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    with seeded(CPU, 1, "dropout"):
        first = torch.rand(3)
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(1)
    with seeded(CPU, 1, "dropout"):
        assert torch.equal(torch.rand(3), first)

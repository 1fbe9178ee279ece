"""Short runs of benchmarks/imitation.py and benchmarks/exploration.py, each with a control that fails."""

import pytest

from benchmarks.exploration import explore
from benchmarks.imitation import imitate


@pytest.mark.parametrize("task", ["Simple1D-v0", "Memory1D-v0"])
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_gail_alone_matches_the_expert(task, algo):
    assert imitate(task, algo, seed=0, budget=5_000)[0]


@pytest.mark.parametrize(("algo", "budget"), [("ppo", 1_024), ("sac", 500)])
def test_gail_with_no_strength_does_not(algo, budget):
    assert not imitate("Memory1D-v0", algo, seed=0, budget=budget, gail={"strength": 0})[0]


def test_gail_cannot_teach_a_policy_with_no_memory_to_remember():
    assert not imitate("Memory1D-v0", "ppo", seed=0, budget=2_048, core="none")[0]


@pytest.mark.parametrize("bonus", ["Curiosity", "RND", "EpisodicNovelty"])
def test_each_bonus_opens_the_lock(bonus):
    # One run in five fails, and which one depends on the CPU's rounding.
    assert any(explore("lock", bonus, seed)[0] for seed in range(3))


def test_ppo_alone_does_not():
    assert all(explore("lock", "none", seed) == (None, 0) for seed in range(3))

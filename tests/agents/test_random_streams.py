"""A seeded model's run does not depend on other models."""

import random

import numpy as np
import pytest
import torch

import recall_rl
from tests.tasks import Anything, quick_model


def run(algo, between):
    """`between` runs wherever a script could do something else."""
    model = quick_model(algo, Anything())
    between()
    model.learn(16, lambda *_: model.num_timesteps != 5 or between() or True)
    between()
    return model.learn(16, reset_num_timesteps=False).policy.parameters_to_vector()


OTHERS = {
    "made": lambda: recall_rl.make(Anything, seed=1, memory_size=8),
    "unseeded": lambda: quick_model("ppo", Anything(), seed=None),
    "trained": lambda: quick_model("sac", Anything(), seed=1).learn(16),
}


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_another_model_changes_nothing(algo, other):
    np.testing.assert_array_equal(run(algo, OTHERS[other]), run(algo, lambda: None))


def test_a_script_with_one_model_can_seed_by_hand_and_is_never_rewound():
    assert (run("ppo", lambda: torch.manual_seed(5)) != run("ppo", lambda: None)).any()
    drawn = []
    run("ppo", lambda: drawn.append(random.random()))
    assert len(set(drawn)) == 3

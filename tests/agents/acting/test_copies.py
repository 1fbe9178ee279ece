"""Kernels hold addresses, which a copy must not share."""

import copy
import pickle

import numpy as np
import pytest

import recall_rl


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda agent: pickle.loads(pickle.dumps(agent))])
@pytest.mark.parametrize("algo", ["ppo", "sac", "predictive"])
def test_a_copy_of_an_agent_goes_on_as_the_agent_does(algo, copied):
    agent = recall_rl.make("Pendulum-v1", algo, seed=0).agent()
    first, *later = np.random.default_rng(0).uniform(-1, 1, (4, 3)).astype(np.float32)
    agent.act(first)
    twin = copied(agent)
    actions = [twin.act(obs).item() for obs in later]
    assert actions == [agent.act(obs).item() for obs in later]
    assert len(set(actions)) == 3

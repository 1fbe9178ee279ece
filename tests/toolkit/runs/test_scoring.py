import gymnasium as gym
import numpy as np
import pytest

from recall_rl import Agent
from recall_rl.agents.acting.players import AgentPlayer
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.runs.playing import Budget, envs_for, play


class Latch:
    """Solves MemoryCue by adding up the cues."""

    state_size = 1

    def __init__(self):
        env = gym.make("MemoryCue-v0")
        self.observations, self.actions = ObservationSpec(env.observation_space), ActionSpec(env.action_space)

    def act(self, obs, state, masks, deterministic):
        state = state + obs[:, :1]
        return (state > 0).astype(np.float32), state


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize(("forget_every", "is_kept"), [(None, True), (6, True), (5, True), (4, False), (1, False)])
def test_forgetting_counts_the_steps_of_each_episode(n_envs, forget_every, is_kept):
    config = {"env": "MemoryCue-v0", "env_kwargs": {"length": 5}}  # the cue is at step 0, and the answer at step 4
    with envs_for(agent := Agent(Latch()), config, n_envs, None) as venv:
        score = play(AgentPlayer(agent, True, forget_every), venv, Budget(60), 0).score()
    assert score["episodes"] == 60
    assert score["mean_return"] == 1 if is_kept else abs(score["mean_return"]) < 0.4

"""The default solves the line tasks within their budgets, and cannot without memory."""

import gymnasium as gym
import pytest
import torch

import recall_rl
from recall_rl.wrappers.vectorize import SerialVecEnv, monitored

BUDGETS = {("ppo", "Simple1D-v0"): 3000, ("ppo", "Memory1D-v0"): 3000}
actions = pytest.mark.parametrize("discrete", [True, False])


def scores(model, task, discrete):
    """Half of all untrained networks get full marks with deterministic actions, so sampled ones are scored too."""
    env = SerialVecEnv([lambda: monitored(gym.make(task, discrete=discrete))] * 100)
    env.seed(1_000_000)
    with torch.random.fork_rng([]):
        return [recall_rl.evaluate(model, env, 100, deterministic)[0] for deterministic in (True, False)]


def train(algo, task, discrete, core, seed):
    unaided = {"previous_action": False}  # repeating the last action would need no memory
    model = recall_rl.make(task, algo, seed=seed, core=core, env_kwargs={"discrete": discrete}, policy_kwargs=unaided)
    assert min(scores(model, task, discrete)) < 0.8
    model.learn(BUDGETS.get((algo, task), 1000))
    return scores(model, task, discrete)


@actions
@pytest.mark.parametrize(
    ("algo", "task", "core"),
    [
        ("ppo", "Simple1D-v0", None),
        *(("ppo", "Memory1D-v0", core) for core in (None, "lstm", "gru")),
        ("sac", "Simple1D-v0", None),
        ("sac", "Memory1D-v0", None),
    ],
)
def test_solved(algo, task, core, discrete):
    deterministic, sampled = train(algo, task, discrete, core, seed=0)
    assert deterministic > 0.995  # 0.99 would leave room for a long detour
    assert sampled > 0.8


@actions
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_not_solved_without_memory(algo, discrete):
    assert max(train(algo, "Memory1D-v0", discrete, "none", seed=0)) < 0.8

"""`evaluate` and `EvalCallback`: seeds, the training env, and wrappers outside VecNormalize."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import recall_rl
from tests.tasks import quick_model


class Clock(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 1.0, self.time == 6, False, {}


def watcher(times):
    """Fails on a step that does not follow from the observation that was acted on."""

    def watch(names, _):
        step = names["transition"]
        assert step.final_obs[0, 0] == step.obs[0, 0] + 1
        times.append(step.obs[0, 0])
        return True

    return sb3.common.callbacks.ConvertCallback(watch)


def test_a_seed_repeats_the_episodes_and_leaves_the_generators_alone():
    model, before = quick_model("ppo", gym.make("CartPole-v1")), torch.get_rng_state()
    first, again, other = (
        recall_rl.evaluate(model, gym.make("CartPole-v1"), 5, False, return_episode_rewards=True, seed=seed)
        for seed in (1, 1, 2)
    )
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_evaluating_in_the_training_env_splices_no_episodes(algo):
    env, times = Clock(), []
    model, callback = quick_model(algo, env), recall_rl.EvalCallback(env, eval_freq=4, n_eval_episodes=1, verbose=0)
    model.learn(40, [callback, watcher(times)])
    assert callback.last_mean_reward == 6
    model.learn(3, watcher(times), reset_num_timesteps=False)
    recall_rl.evaluate(model, env, 1)
    model.learn(3, watcher(times), reset_num_timesteps=False)
    assert len(times) >= 46
    with pytest.raises(ValueError, match="splice"):
        model.learn(3, lambda *_: recall_rl.evaluate(model, model.get_env(), 1))


def test_a_stock_model_starts_new_episodes_or_refuses():
    model = sb3.PPO("MlpPolicy", env := Clock(), n_steps=8, batch_size=8, n_epochs=1).learn(8)
    recall_rl.evaluate(model, env, 1)
    assert model.learn(8, reset_num_timesteps=False).rollout_buffer.observations.ravel().tolist()[:3] == [0, 1, 2]
    with pytest.raises(ValueError, match="splice"):
        model.learn(8, recall_rl.EvalCallback(env))


def test_wrappers_outside_vec_normalize_count():
    def build():
        return VecFrameStack(VecNormalize(make_vec_env("Pendulum-v1", seed=0, env_kwargs={"max_episode_steps": 9})), 3)

    model, synced = quick_model("ppo", build(), learning_rate=0.05).learn(64), build()
    synced.venv.obs_rms, synced.venv.training = model.get_vec_normalize_env().obs_rms, False
    assert recall_rl.evaluate(model, build(), 2) == pytest.approx(evaluate_policy(model, synced, 2))

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

import recall_rl
from recall_rl import CheckpointCallback, load
from tests.agents.checkpoints.models import LSTM, MEMORY, REPLAY, ROLLOUT, numbers, play, ppo, sac, task, weights

HALF = 64


class Scaled(gym.RewardWrapper):
    """It has a setting, and no state."""

    def __init__(self, env):
        super().__init__(env)
        self.scale = 2.0

    def reward(self, reward):
        return self.scale * reward


class Counting(Scaled):
    """It has state, and does not offer it."""

    def reward(self, reward):
        self.scale += 1
        return reward


class Starts(BaseCallback):
    def _on_training_start(self):
        self.starts, self.memory = self.model._last_episode_starts.copy(), self.model.collector.fresh_state().copy()
        self.obs = self.model._last_obs.copy()

    def _on_step(self):
        return True


def noise():
    return OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))


def continuous():
    return task(discrete=False)


def stacked():
    return make_vec_env("MemoryCue-v0", 2, wrapper_class=lambda env: gym.wrappers.FrameStackObservation(Scaled(env), 2))


def rewarded():
    return VecNormalize(recall_rl.RewardWrapper(task(8), [recall_rl.Curiosity(), recall_rl.EpisodicNovelty()]))


def guidance():
    demos = recall_rl.record(gym.make("Memory1D-v0", max_episode_steps=11), ppo().agent(), 4)
    providers = [recall_rl.RND(), recall_rl.GAIL(demos), recall_rl.EpisodicNovelty()]
    return {"reward_providers": providers, "cloning": recall_rl.Cloning(demos)}


SMALL = {"policy_kwargs": {"net_arch": [8]}}
# How to build the env, and the model.
RUNS = {
    "ppo": (task, lambda env: ppo(env, learning_rate=LinearSchedule(1e-2, 0, 1), normalize_reward=True)),
    "preset": (lambda: gym.make("Memory1D-v0"), lambda env: recall_rl.make(env, seed=0, n_steps=32)),
    "windows": (stacked, lambda env: ppo(env, sequence_length=4, policy_kwargs=MEMORY | {"previous_action": True})),
    "layers": (lambda: VecNormalize(VecFrameStack(VecMonitor(task()), 3)), lambda env: ppo(env, "MlpLstmPolicy")),
    "sde": (continuous, lambda env: ppo(env, use_sde=True)),
    "sac": (task, sac),
    "ppo guided": (task, lambda env: ppo(env, **guidance())),
    "sac guided": (task, lambda env: sac(env, **guidance())),
    "sac warming up": (task, lambda env: sac(env, learning_starts=HALF + 20)),
    "sac with noise": (lambda: VecNormalize(continuous()), lambda env: sac(env, action_noise=noise())),
    "stock recurrent": (task, lambda e: sb3_contrib.RecurrentPPO("MlpLstmPolicy", e, policy_kwargs=LSTM, **ROLLOUT)),
    "stock with providers": (rewarded, lambda env: sb3.PPO("MlpPolicy", env, **SMALL, **ROLLOUT | {"n_steps": 8})),
    "stock dqn": (task, lambda env: sb3.DQN("MlpPolicy", env, target_update_interval=20, **SMALL, **REPLAY)),
    "stock sac": (
        continuous,
        lambda env: sb3.SAC("MlpPolicy", env, train_freq=4, action_noise=noise(), **SMALL, **REPLAY),
    ),
}


def finish_all(folder):
    """In a process of its own."""
    for name, (make_env, _) in RUNS.items():
        model = load(Path(folder, name, f"rl_model_{HALF}_steps.zip"), make_env())
        recall_rl.save(model.learn(HALF, reset_num_timesteps=False), Path(folder, name, "resumed.zip"))


@pytest.mark.filterwarnings("ignore:.*Monitor")
def test_a_run_resumed_in_a_new_process_equals_one_never_stopped(tmp_path):
    expected = {}
    for name, (make_env, build) in RUNS.items():
        model = build(make_env())
        model.learn(2 * HALF, CheckpointCallback(HALF // model.n_envs, tmp_path / name, save_replay_buffer=True))
        expected[name] = numbers(model)
        assert numbers(load(tmp_path / name / f"rl_model_{HALF}_steps.zip")) != expected[name]
        if "guided" in name:
            assert play(recall_rl.Agent.load(tmp_path / name / f"rl_model_{2 * HALF}_steps.zip")) == play(model.agent())
    script = f"import sys; from {__name__} import finish_all; finish_all(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=Path(__file__).parents[3])
    assert [name for name in RUNS if numbers(load(tmp_path / name / "resumed.zip")) != expected[name]] == []


def test_saving_does_not_change_a_run(tmp_path):
    assert numbers(ppo().learn(96, CheckpointCallback(16, tmp_path))) == numbers(ppo().learn(96))


def test_the_run_waits_through_a_load_with_no_env(path, trained):
    expected = numbers(trained.learn(32, reset_num_timesteps=False))
    load(path).save(path)
    model = load(path)
    model.set_env(task())
    assert numbers(model.learn(32, reset_num_timesteps=False)) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="other start methods import torch again in each worker")
def test_envs_in_other_processes(path):
    def remote():
        options = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
        return make_vec_env(lambda: gym.make("Memory1D-v0", max_episode_steps=11), 2, **options)

    model = ppo(remote()).learn(32)
    model.save(path)
    expected = numbers(model.learn(32, reset_num_timesteps=False))
    for env in remote(), task():
        resumed = load(path, env).learn(32, reset_num_timesteps=False)
        env.close()
        assert numbers(resumed) == expected
        assert [episode["l"] for episode in resumed.ep_info_buffer] == [one["l"] for one in model.ep_info_buffer]
    model.env.close()
    model.save(path)
    assert numbers(load(path)) == expected


def resumes_episodes(path, env):
    load(path, env).learn(0, seen := Starts(), reset_num_timesteps=False)
    assert seen.starts.all() == (not seen.memory.any())
    return not seen.starts.all()


def test_new_episodes_start_unless_all_can_be_restored(path, trained):
    assert resumes_episodes(path, task())
    assert not resumes_episodes(path, task(3))
    assert not resumes_episodes(path, make_vec_env("Simple1D-v0", 2))
    for make_env in (
        lambda: make_vec_env("CartPole-v1", 2),
        lambda: make_vec_env("Memory1D-v0", 2, wrapper_class=Counting),
    ):
        ppo(make_env()).learn(32).save(path)
        assert not resumes_episodes(path, make_env())
    sac().learn(32).save(path)  # without its replay buffer
    assert not resumes_episodes(path, task())


@pytest.mark.parametrize("build", [ppo, lambda: sb3.PPO("MlpPolicy", task(), **ROLLOUT)])
def test_a_save_in_mid_step_holds_no_episodes(path, build):
    model = build()
    model.learn(8, lambda *_: recall_rl.save(model, path) or model.num_timesteps < 6)
    loaded = load(path, task())
    loaded.learn(0, reset_num_timesteps=False)
    assert loaded._last_episode_starts.all()


def test_new_episodes_are_repeatable_and_not_those_of_step_0(path):
    model = ppo(make_vec_env("CartPole-v1", 2)).learn(32, first := Starts())
    model.save(path)
    runs = []
    for _ in range(2):
        runs.append(weights(load(path, make_vec_env("CartPole-v1", 2)).learn(32, later := Starts(), 1, "run", False)))
        assert not np.array_equal(first.obs, later.obs)
    assert torch.equal(*runs)


def test_a_new_seed_replaces_the_saved_generators(path, trained):
    def after(model, reset=False):
        return weights(model.learn(32, reset_num_timesteps=reset)).tolist()

    reseeded = load(path, task())
    reseeded.set_random_seed(1)
    assert after(reseeded) != after(load(path, task())) != after(load(path, task(), seed=1))
    assert after(load(path, task(), seed=1)) == after(load(path, task(), seed=1)) != after(load(path, task(), seed=2))
    assert after(load(path, task()), reset=True) == after(load(path, task()), reset=True)


def test_a_broken_env_does_not_cost_the_weights(path, trained):
    trained.env.envs[0].unwrapped.state_dict = lambda: {"socket": object()}
    with pytest.warns(UserWarning, match="start new episodes.*socket"):
        trained.save(path)
    assert not resumes_episodes(path, task())


def test_a_replay_buffer_that_cannot_carry_on(path):
    model = sb3.SAC("MlpPolicy", "Pendulum-v1", **SMALL, **REPLAY).learn(10)
    recall_rl.save(model, path, include=["replay_buffer"])
    buffer = load(path, "Pendulum-v1").learn(1, reset_num_timesteps=False).replay_buffer
    np.testing.assert_array_equal(buffer.observations[:10], model.replay_buffer.observations[:10])
    assert buffer.dones[8:11, 0].tolist() == buffer.timeouts[8:11, 0].tolist() == [0, 1, 0]
    with pytest.warns(UserWarning, match="starts with an empty one"):
        assert load(path, make_vec_env("Pendulum-v1", 2)).replay_buffer.size() == 0

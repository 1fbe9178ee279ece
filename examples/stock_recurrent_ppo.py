"""sb3-contrib's own RecurrentPPO with curiosity: train, save, and go on in a new process with `recall_rl.load`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import recall_rl


def start(path):
    curiosity = recall_rl.Curiosity(strength=0.02)
    env = VecNormalize(recall_rl.RewardWrapper(make_vec_env("CartPole-v1", 8), [curiosity]))
    options = {"n_steps": 32, "batch_size": 256, "n_epochs": 4, "policy_kwargs": {"lstm_hidden_size": 32}}
    model = RecurrentPPO("MlpLstmPolicy", env, seed=0, **options).learn(1_024)
    model.save(path)  # SB3's own save. The zip holds the curiosity module too.
    print(f"Saved after {model.num_timesteps} steps", flush=True)


def go_on(path):
    model = recall_rl.load(path, make_vec_env("CartPole-v1", 8))  # puts both wrappers back, with what they learnt
    model.learn(1_024, reset_num_timesteps=False)
    mean, _ = recall_rl.evaluate(model, make_vec_env("CartPole-v1"), 5)
    print(f"Went on to {model.num_timesteps} steps with {model.env.providers[0].name}. Return: {mean:.0f}")


if len(sys.argv) > 1:
    go_on(sys.argv[1])
else:
    with tempfile.TemporaryDirectory() as folder:
        start(path := Path(folder, "ppo.zip"))
        subprocess.run([sys.executable, __file__, path], check=True)

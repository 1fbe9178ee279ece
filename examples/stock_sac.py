"""SB3's own SAC with a novelty bonus: train, save, and go on in a new process with SB3's own `load`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import recall_rl


def make_env():
    return recall_rl.RewardWrapper(make_vec_env("Pendulum-v1"), [recall_rl.RND(strength=0.1)])


def start(folder):
    model = SAC("MlpPolicy", make_env(), buffer_size=10_000, batch_size=64, policy_kwargs={"net_arch": [32]}, seed=0)
    model.learn(300)
    model.save(folder / "sac.zip")  # holds RND's networks and its optimiser too
    model.save_replay_buffer(folder / "replay.pkl")
    print(f"Saved after {model.num_timesteps} steps", flush=True)


def go_on(folder):
    model = SAC.load(folder / "sac.zip", make_env())
    model.load_replay_buffer(folder / "replay.pkl")
    model.learn(200, reset_num_timesteps=False)  # as it starts, the new RND takes over what the saved one learnt
    mean, _ = evaluate_policy(model, make_vec_env("Pendulum-v1"), 2)
    print(f"Went on to {model.num_timesteps} steps. Return: {mean:.0f}")


if len(sys.argv) > 1:
    go_on(Path(sys.argv[1]))
else:
    with tempfile.TemporaryDirectory() as folder:
        start(Path(folder))
        subprocess.run([sys.executable, __file__, folder], check=True)

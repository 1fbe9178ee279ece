"""Train with checkpoints, resume from the middle, and end with the very same weights."""

import tempfile
from pathlib import Path

import gymnasium as gym
import torch

import recall_rl

with tempfile.TemporaryDirectory() as folder:
    model = recall_rl.make("Memory1D-v0", seed=0, n_envs=1, n_steps=64)
    model.learn(1024, callback=recall_rl.CheckpointCallback(save_freq=256, save_path=folder, keep_checkpoints=3))
    print("Kept:", *sorted(path.name for path in Path(folder).iterdir()))

    resumed = recall_rl.load(Path(folder, "rl_model_512_steps.zip"), env=gym.make("Memory1D-v0"))
    resumed.learn(1024 - resumed.num_timesteps, reset_num_timesteps=False)
    is_same = all(map(torch.equal, model.policy.parameters(), resumed.policy.parameters()))
    print("The resumed run has the same weights:", is_same)

    agent = recall_rl.Agent.load(Path(folder, "rl_model_1024_steps.zip"))
    print("First action:", agent.act(gym.make("Memory1D-v0").reset(seed=0)[0]))

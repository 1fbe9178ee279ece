"""Record episodes under a stock algorithm, save them, and fit a small world model to the sequences."""

import tempfile

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

from recall_rl import EpisodeBuffer, RecordEpisodes

buffer = EpisodeBuffer(capacity_episodes=500, sequence_length=16, batch_size=32)
env = RecordEpisodes(make_vec_env("CartPole-v1", n_envs=8), buffer)
PPO("MlpPolicy", env, n_steps=256, n_epochs=1, seed=0, device="cpu").learn(2_000)
env.close()

with tempfile.TemporaryDirectory() as folder:
    buffer.save(folder)
    buffer = EpisodeBuffer.load(folder, memory_map=False)  # as the folder is about to go
print(buffer)

memory, head = nn.GRU(4 + 2, 32, batch_first=True), nn.Linear(32, 4)
optimizer = torch.optim.Adam([*memory.parameters(), *head.parameters()], lr=1e-2)


def prediction_error(split: str) -> torch.Tensor:
    """The squared error of the predicted change in observation, over the real steps of one batch."""
    batch = EpisodeBuffer.batch_to_torch(buffer.sample_sequences(split))
    obs, next_obs = batch["obs"][:, :-1], batch["obs"][:, 1:]
    features, _ = memory(torch.cat([obs, nn.functional.one_hot(batch["actions"], 2)], dim=-1))
    return (obs + head(features) - next_obs)[batch["mask"]].square().mean()


print(f"Validation error before training: {prediction_error('val').item():.5f}")
for _ in range(100):
    optimizer.zero_grad()
    prediction_error("train").backward()
    optimizer.step()
print(f"Validation error after training:  {prediction_error('val').item():.5f}")

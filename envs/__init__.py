"""Small tasks with known answers."""

import gymnasium as gym


def register_tasks() -> None:
    gym.register("Simple1D-v0", "recall_rl.envs.line:Simple1D", reward_threshold=0.99, max_episode_steps=500)
    gym.register("Memory1D-v0", "recall_rl.envs.line:Memory1D", reward_threshold=0.99, max_episode_steps=500)
    gym.register("MemoryCue-v0", "recall_rl.envs.cue:MemoryCue", reward_threshold=0.95)

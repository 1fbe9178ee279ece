"""SAC with a GRU on a task with discrete actions."""

import gymnasium as gym

import recall_rl

model = recall_rl.make("Memory1D-v0", algo="sac", core="gru", seed=0).learn(500)
print(f"Mean return: {recall_rl.evaluate(model, gym.make('Memory1D-v0'), n_eval_episodes=20)[0]:.3f}")

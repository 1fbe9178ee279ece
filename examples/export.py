"""Train an agent that must remember a cue, export it, and play the file in two ways."""

import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime

import recall_rl

model = recall_rl.make("Memory1D-v0", core="gru", seed=0).learn(3_000)
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "policy.onnx")
    model.export(path)
    model.export(Path(folder, "unity.onnx"), target="unity")
    model.export(Path(folder, "godot.onnx"), target="godot")
    print("Wrote", *sorted(file.name for file in Path(folder).iterdir()))
    agent = recall_rl.Agent.load(path)
    session = onnxruntime.InferenceSession(path)

env = gym.make("Memory1D-v0")

# An Agent keeps its own memory.
(obs, _), total, done = env.reset(seed=1), 0.0, False
while not done:
    obs, reward, terminated, truncated, _ = env.step(agent.act(obs))
    total, done = total + float(reward), terminated or truncated
print(f"Return with Agent:        {total:.2f}")

# Any other program passes state_out back as state_in.
shapes = {one.name: one.shape for one in session.get_inputs()}
inputs = {
    "state_in": np.zeros((1, shapes["state_in"][1]), np.float32),
    "episode_start": np.array([True]),
    "action_masks": np.ones((1, 2), bool),
}
(obs, _), total, done = env.reset(seed=1), 0.0, False
while not done:
    action, state = session.run(["action", "state_out"], inputs | {"obs": obs[None]})
    inputs |= {"state_in": state, "episode_start": np.array([False])}
    obs, reward, terminated, truncated, _ = env.step(action[0])
    total, done = total + float(reward), terminated or truncated
print(f"Return with ONNX Runtime: {total:.2f}")

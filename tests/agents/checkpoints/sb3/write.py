"""Write zips with an old release of SB3 and sb3-contrib: python write.py

Run it in an environment that has that release and no Recall. It must stay valid Python 3.7.
"""

import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import get_linear_fn

RELEASE = tuple(map(int, sb3.__version__.split(".")[:2]))
gym = __import__("gym" if RELEASE < (2, 0) else "gymnasium")
spaces = gym.spaces
BOX = spaces.Box(-1, 1, (2,))
MIXED = spaces.Dict({"a": BOX, "b": spaces.Discrete(3), "c": spaces.MultiDiscrete([2, 3]), "d": spaces.MultiBinary(2)})


class Noise(gym.Env):
    def __init__(self, observation_space=BOX, action_space=BOX):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, seed=None, options=None):
        self.steps = 0
        return self.observation_space.sample() if RELEASE < (2, 0) else (self.observation_space.sample(), {})

    def step(self, action):
        self.steps += 1
        ends = [self.steps == 5] if RELEASE < (2, 0) else [self.steps == 5, False]
        return (self.observation_space.sample(), float(np.sum(action)), *ends, {})


class Squeeze(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)
        self.layer = torch.nn.Linear(2, 3)

    def forward(self, obs):
        return self.layer(obs)


def linear_schedule(initial):
    return lambda progress: progress * initial


def models():
    rollout = {"n_steps": 8, "batch_size": 8, "seed": 0}
    replay = {"batch_size": 4, "learning_starts": 8, "buffer_size": 50, "seed": 0}
    layers = {"pi": [4], "vf": [3]}
    lstm = {"lstm_hidden_size": 3, "net_arch": [layers] if RELEASE < (1, 8) else layers}
    yield "recurrent", sb3_contrib.RecurrentPPO("MlpLstmPolicy", Noise(), policy_kwargs=lstm, **rollout)
    schedules = {"learning_rate": linear_schedule(np.float64(0.01)), "clip_range": get_linear_fn(0.3, 0.1, 0.5)}
    env = Noise(MIXED, spaces.MultiDiscrete([3, 2]))
    model = sb3_contrib.RecurrentPPO("MultiInputLstmPolicy", env, policy_kwargs=lstm, **schedules, **rollout)
    model.notes = Path("logs", "first")
    yield "scheduled", model
    shared = {"net_arch": [5, layers] if RELEASE < (1, 8) else layers, "features_extractor_class": Squeeze}
    yield "ppo", sb3.PPO("MlpPolicy", Noise(), policy_kwargs=shared, **rollout)
    noise = NormalActionNoise(np.zeros(2), np.ones(2))
    yield "sac", sb3.SAC("MlpPolicy", Noise(), action_noise=noise, policy_kwargs={"net_arch": [4]}, **replay)
    yield "dqn", sb3.DQN("MlpPolicy", Noise(BOX, spaces.Discrete(3)), policy_kwargs={"net_arch": [4]}, **replay)


def as_lists(obs):
    return {key: as_lists(part) for key, part in obs.items()} if isinstance(obs, dict) else np.asarray(obs).tolist()


def main():
    folder, expected = Path(f"{RELEASE[0]}.{RELEASE[1]}"), {}
    folder.mkdir()
    for name, model in models():
        model.learn(24).save(folder / "whole.zip")
        # Deflated, to keep the repository small, and without the description of the machine.
        with zipfile.ZipFile(folder / "whole.zip") as whole, zipfile.ZipFile(folder / f"{name}.zip", "w", 8) as kept:
            for entry in set(whole.namelist()) - {"system_info.txt"}:
                kept.writestr(entry, whole.read(entry))
        state, steps = None, []
        for obs in [model.observation_space.sample() for _ in range(8)]:
            action, state = model.predict(obs, state, deterministic=True)
            steps.append([as_lists(obs), as_lists(action)])
        expected[name] = steps
    (folder / "whole.zip").unlink()
    (folder / "expected.json").write_text(json.dumps({"python": sys.version.split()[0], **expected}) + "\n")


if __name__ == "__main__":
    main()

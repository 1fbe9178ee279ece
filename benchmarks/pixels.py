"""Speed, memory use and the choice of encoder on 84 x 84 x 3 frames. One thread, in CPU seconds.

python benchmarks/pixels.py speed [--peers recall sb3-contrib]    `recall` also runs with an earlier release installed
python benchmarks/pixels.py memory --algo sac --length 27000
python benchmarks/pixels.py encoders [--seconds 60 --seeds 3]
"""

import argparse
import os
import resource
import sys
import time

os.environ["OMP_NUM_THREADS"] = "1"

import gymnasium as gym
import numpy as np
import sb3_contrib
import torch
from stable_baselines3.common.env_util import make_vec_env

import recall_rl

IMAGE = gym.spaces.Box(0, 255, (84, 84, 3), np.uint8)
ENCODERS = {
    "patches": {},
    "patches-64": {"features_extractor_kwargs": {"cnn_output_dim": 64}},
    "nature": {"features_extractor_kwargs": {"patches": False}},
}


class Still(gym.Env):
    """It costs next to nothing."""

    def __init__(self, length=64):
        self.observation_space, self.action_space, self._length = IMAGE, gym.spaces.Discrete(2), length
        self._frames = np.random.default_rng(0).integers(256, size=(4, *IMAGE.shape), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        self._time = 0
        return self._frames[0], {}

    def step(self, action):
        self._time += 1
        return self._frames[self._time % 4], float(action == self._time % 2), self._time == self._length, False, {}


class Catch(gym.Env):
    """A ball of 3 x 3 pixels falls at a slant, and vanishes halfway down. A catch pays 1 and a miss -1."""

    def __init__(self):
        self.observation_space, self.action_space = IMAGE, gym.spaces.Discrete(3)
        self._background = np.full(IMAGE.shape, (140, 70, 20), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._x, self._slant = self.np_random.integers(10, 72), self.np_random.integers(-1, 2)
        self._y, self._paddle = 0, 42
        return self._frame(), {}

    def step(self, action):
        self._x, self._y = self._x + self._slant, self._y + 8
        self._paddle = min(max(self._paddle + 6 * (int(action) - 1), 6), 78)
        ends = self._y == 80
        return self._frame(), float(ends and (1 if abs(self._x + 1 - self._paddle) <= 8 else -1)), ends, False, {}

    def _frame(self):
        frame = self._background.copy()
        frame[81:, self._paddle - 6 : self._paddle + 6] = 90, 190, 90
        if self._y <= 40:
            frame[self._y : self._y + 3, self._x : self._x + 3] = 236
        return frame


def product_limit():
    """Multiply-adds a second in a large matrix product."""
    a, seconds = torch.randn(1024, 1024), []
    for _ in range(8):
        start = time.process_time()
        a @ a
        seconds.append(time.process_time() - start)
    return 1024**3 / min(seconds)


def multiply_adds(model):
    """For one env step: acting, and in each epoch forward and backward. The first layer's input needs no gradient."""
    patches = model.policy.features_extractor.cnns[0]
    groups = patches.tiling.groups
    first = groups * patches.tiling.group_size * patches.patch.weight.numel()
    weights = sum(tensor.numel() for tensor in model.policy.parameters() if tensor.ndim == 2)
    forward = weights + first - patches.patch.weight.numel() + (groups - 1) * patches.group.weight.numel()
    return forward + model.n_epochs * (3 * forward - first)


def speed(options):
    for peer in options.peers:
        if peer == "recall":
            model = recall_rl.make(Still, seed=0)
            recall_rl.make(Still, seed=0, n_steps=8, batch_size=32).learn(1)  # loads the kernels
        else:
            model = sb3_contrib.RecurrentPPO("CnnLstmPolicy", make_vec_env(Still, 8), seed=0, device="cpu")
        start = time.process_time()
        while time.process_time() - start < options.seconds:
            model.learn(1, reset_num_timesteps=False)
        rate = model.num_timesteps / (time.process_time() - start)
        print(f"{peer}: {rate:,.0f} steps/s over {model.num_timesteps:,} steps, {model.n_epochs} epochs")
        if getattr(model.policy.features_extractor, "patches", False):
            work, limit = multiply_adds(model), product_limit()
            print(f"  {work / 1e6:.1f}M multiply-adds a step: {rate * work / limit:.0%} of {limit / 1e9:.0f}G a second")


def memory(options):
    """Each env plays a whole episode, whose length is the stated horizon. SAC trains only then, on a full buffer."""
    model = recall_rl.make(lambda: Still(options.length), options.algo, seed=0, memory_horizon=options.length)
    steps = model.n_envs * options.length
    if options.algo == "sac":
        model.learning_starts = max(steps, model.buffer_size) + 1000
        steps = model.learning_starts + 3 * model.n_envs * model.train_freq.frequency
    model.learn(steps)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{options.algo}, {options.length:,}-step episodes: {peak / 1e9:.2f} GB after {model.num_timesteps:,} steps")


def encoders(options):
    """The time until Catch's last 100 episodes average 0.8, or their mean when the time is up."""
    for name in options.encoders:
        recall_rl.make(Catch, policy_kwargs=ENCODERS[name], n_steps=8, batch_size=32).learn(1)
        for seed in range(options.seeds):
            model, start, mean = recall_rl.make(Catch, seed=seed, policy_kwargs=ENCODERS[name]), time.process_time(), -1
            model.schedule_end = 100_000
            while mean < 0.8 and time.process_time() - start < options.seconds:
                model.learn(1, reset_num_timesteps=False)
                mean = np.mean([episode["r"] for episode in model.ep_info_buffer])
            seconds = time.process_time() - start
            print(f"{name}, seed {seed}: {mean:.2f} after {model.num_timesteps:,} steps, {seconds:.0f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["speed", "memory", "encoders"])
    parser.add_argument("--peers", nargs="+", default=["recall", "sb3-contrib"], choices=["recall", "sb3-contrib"])
    parser.add_argument("--encoders", nargs="+", default=list(ENCODERS), choices=list(ENCODERS))
    parser.add_argument("--algo", default="ppo", choices=["ppo", "sac"])
    parser.add_argument("--length", type=int, default=27_000)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    {"speed": speed, "memory": memory, "encoders": encoders}[options.measure](options)


if __name__ == "__main__":
    main()

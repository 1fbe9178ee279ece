"""What init_path gains where the env has changed: the score at step 0, and the steps to learn a harder task.

python benchmarks/older_agent.py [--seeds 21 22 23]
"""

import argparse
import itertools
import os
import tempfile
from functools import partial
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

import recall_rl
from recall_rl.envs.sequences import Parity, Tally

OLD_STEPS, MOST_STEPS, SOLVED = 100_000, 400_000, 0.9


def with_a_sensor(env):
    """One more value, which says nothing."""
    rng, size = np.random.default_rng(0), env.observation_space.shape[0]
    space = gym.spaces.Box(-np.inf, np.inf, (size + 1,))
    return gym.wrappers.TransformObservation(env, lambda obs: np.float32([*obs, rng.normal()]), space)


TASKS = {
    "more bits and a sensor": (partial(Parity, 5), lambda: with_a_sensor(Parity(8))),
    "more flashes and choices": (partial(Tally, 14, 5), partial(Tally, 20, 7)),
}


class UntilSolved(BaseCallback):
    def _on_step(self):
        returns = [episode["r"] for episode in self.model.ep_info_buffer]
        return len(returns) < 100 or np.mean(returns) < SOLVED


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[21, 22, 23])
    print("task,seed,old_score,with_a_sensor_at_step_0,steps_from_old,steps_from_fresh")
    for (name, (easy, harder)), seed in itertools.product(TASKS.items(), parser.parse_args().seeds):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "old.zip")
            (old := recall_rl.make(easy, seed=seed).learn(OLD_STEPS)).save(path)
            new = recall_rl.make(lambda easy=easy: with_a_sensor(easy()), seed=seed, init_path=path)
            pairs = (old, easy()), (new, with_a_sensor(easy()))
            scores = [f"{recall_rl.evaluate(model, env, 200, seed=1000)[0]:.3f}" for model, env in pairs]
            models = (recall_rl.make(harder, seed=seed, init_path=start) for start in (path, None))
            steps = [model.learn(MOST_STEPS, UntilSolved()).num_timesteps for model in models]
        print(name, seed, *scores, *steps, sep=",", flush=True)


if __name__ == "__main__":
    main()

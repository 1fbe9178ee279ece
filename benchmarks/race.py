"""Wall time to balance CartPole, with and without its velocities. Each learner has its own network and settings.

python benchmarks/race.py [--pufferlib PYTHON] [--popjaxrl COMMAND] [--seeds 1 2 3 4 5]

Each run is a process that may use every core. It ends when its likeliest actions average 475 over 20 new episodes.
These tests are not timed. Recall has nothing set. sb3-contrib has RL Zoo's settings for CartPole without velocity. The
other two have the quickest of 20 and 11 random settings, tried on other seeds. --settings gives PufferLib others.

PYTHON imports pufferlib 3.0.0 and heavyball 1. COMMAND is given the task and the seed, and prints what `run` returns.
Ours is peer.py's copy of popjaxrl on gymnax's CartPole, with one LSTM that actor and critic share, and POPJAXRL below.
It has no normalisation, so it gets the angle times 10 and the reward times 0.05.
"""

import time

BEGAN = time.perf_counter()

# ruff: noqa: E402
import argparse
import configparser
import contextlib
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

SHOWN = {"whole": [1, 1, 1, 1], "positions": [1, 0, 1, 0]}
THRESHOLD, EPISODES, LIMIT = 475, 20, 500
PUFFERLIB = {"envs": 256, "width": 64, "bptt_horizon": 16, "minibatch_size": 512, "update_epochs": 2}
PUFFERLIB |= {"learning_rate": 0.04, "gamma": 0.98}
POPJAXRL = {"width": 32, "NUM_ENVS": 16, "NUM_STEPS": 32, "NUM_MINIBATCHES": 2, "UPDATE_EPOCHS": 4}
POPJAXRL |= {"LR": 0.01, "GAMMA": 0.98}


class Poles(CartPoleVectorEnv):
    """Gymnasium's NumPy CartPoles. The peers expect an ended one to start again within the step."""

    def __init__(self, task, count):
        super().__init__(count)
        self.shown = np.array(SHOWN[task], np.float32)

    def reset(self, **options):
        return super().reset(**options)[0] * self.shown, {}

    def step(self, actions):
        obs, *rest = super().step(actions)
        return obs * self.shown, *rest

    def step_and_restart(self, actions):
        final, rewards, terminated, truncated, _ = self.step(actions)
        ended, self.prev_done = self.prev_done, np.zeros_like(terminated)
        self.state[:, ended], self.steps[ended] = self.np_random.uniform(self.low, self.high, (4, ended.sum())), 0
        return self.state.T.astype(np.float32) * self.shown, rewards, terminated, truncated, final


def recall(task, seed):
    """Returns a function that trains on and gives the steps so far, and one from observations and state to both."""
    import recall_rl

    model = recall_rl.make(Poles(task, 16), seed=seed)
    return sb3_functions(model)


def sb3_functions(model):
    def train():
        return model.learn(1, reset_num_timesteps=False, log_interval=None).num_timesteps

    return train, lambda obs, state: model.predict(obs, state, deterministic=True)


def sb3_contrib(task, seed):
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
    from torch import nn

    poles = Poles(task, 8)

    class Adapter(DummyVecEnv):
        """Its own envs give only the spaces and attributes."""

        def reset(self):
            return poles.reset(seed=seed)[0]

        def step_wait(self):
            obs, rewards, terminated, truncated, final = poles.step_and_restart(self.actions)
            infos = [{} for _ in obs]
            for row in np.flatnonzero(truncated & ~terminated):
                infos[row] = {"TimeLimit.truncated": True, "terminal_observation": final[row]}
            return obs, rewards, terminated | truncated, infos

    def falling(first):
        return lambda _: first * max(0, 1 - envs.obs_rms.count / 100_000)

    envs = VecNormalize(Adapter([lambda: gym.make("CartPole-v1")] * 8), gamma=0.98)
    network = {"ortho_init": False, "activation_fn": nn.ReLU, "lstm_hidden_size": 64, "net_arch": [64]}
    settings = {"gamma": 0.98, "gae_lambda": 0.8, "clip_range": falling(0.2), "policy_kwargs": network, "seed": seed}
    train, act = sb3_functions(RecurrentPPO("MlpLstmPolicy", envs, falling(1e-3), 32, 256, 20, **settings))
    return train, lambda obs, state: act(envs.normalize_obs(obs), state)


def pufferlib(task, seed, **settings):
    import pufferlib
    import torch
    from pufferlib.models import Default, LSTMWrapper
    from pufferlib.pufferl import PuffeRL

    defaults = configparser.ConfigParser()
    defaults.read(Path(pufferlib.__file__).parent / "config" / "default.ini")
    config = {name: _parsed(text) for name, text in defaults["train"].items()} | PUFFERLIB | settings
    config |= {"env": "cartpole", "seed": seed, "device": "cpu", "use_rnn": True, "checkpoint_interval": 10**6}
    poles, width = Poles(task, config["envs"]), config["width"]

    class Adapter(pufferlib.PufferEnv):
        single_observation_space, single_action_space = gym.spaces.Box(-np.inf, np.inf, (4,)), gym.spaces.Discrete(2)
        num_agents = agents_per_batch = poles.num_envs

        def reset(self, seed=None):
            self.observations[:] = poles.reset(seed=seed)[0]
            return self.observations, []

        def step(self, actions):
            self.observations[:], self.rewards[:], terminated, truncated, _ = poles.step_and_restart(actions)
            self.terminals[:] = terminated | truncated
            return self.observations, self.rewards, self.terminals, self.truncations, []

    class Trainer(PuffeRL):
        def print_dashboard(self, clear=False):
            pass

    torch.manual_seed(seed)
    policy = LSTMWrapper(env := Adapter(), Default(env, width), width, width)
    trainer = Trainer(config, env, policy)
    trainer.utilization.stop()  # a thread that samples the machine's load

    def train():
        trainer.evaluate()
        trainer.train()
        return trainer.global_step

    @torch.no_grad()
    def act(obs, state):
        state = state or {"lstm_h": None, "lstm_c": None}
        return policy.forward_eval(torch.from_numpy(obs), state)[0].argmax(1).numpy(), state

    return train, act


def _parsed(text):
    with contextlib.suppress(ValueError):
        return json.loads(text.lower().replace("_", ""))
    return text


PEERS = {"Recall": recall, "sb3-contrib": sb3_contrib, "PufferLib": pufferlib}


def passes(task, act):
    poles, state, alive, lost = Poles(task, EPISODES), None, np.ones(EPISODES, bool), 0
    obs, _ = poles.reset(seed=1_000_000)
    for step in range(1, LIMIT):
        actions, state = act(obs, state)
        obs, _, terminated, *_ = poles.step(actions)
        lost, alive = lost + (alive & terminated).sum() * (LIMIT - step), alive & ~terminated
        if lost > (LIMIT - THRESHOLD) * EPISODES:
            return False
    return True


def run(task, train, act, most_seconds):
    """The start-up holds the imports and the first update, and so any compiling. Tests come every 1,000 steps or 5%."""
    steps, due, seconds = train(), 0, 0.0
    start_up = time.perf_counter() - BEGAN
    while seconds < most_seconds:
        if steps >= due:
            if passes(task, act):
                return {"steps": steps, "start_up": start_up, "seconds": seconds}
            due = max(steps + 1000, 1.05 * steps)
        began, steps = time.perf_counter(), train()
        seconds += time.perf_counter() - began
    return {"steps": np.inf, "start_up": start_up, "seconds": np.inf}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pufferlib", metavar="PYTHON")
    parser.add_argument("--popjaxrl", metavar="COMMAND", type=shlex.split)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(1, 6))
    parser.add_argument("--settings", default="{}")
    parser.add_argument("--seconds", type=float, default=60, help="after which a run has failed")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        peer, task, seed = options.one
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # PufferLib leaves a link there
            functions = PEERS[peer](task, int(seed), **json.loads(options.settings) if peer == "PufferLib" else {})
            return print(json.dumps(run(task, *functions, options.seconds)))
    pythons = {"Recall": sys.executable, "sb3-contrib": sys.executable, "PufferLib": options.pufferlib}
    flags = __file__, "--settings", options.settings, "--seconds", str(options.seconds), "--one"
    commands = {peer: python and [python, *flags, peer] for peer, python in pythons.items()}
    commands = {peer: command for peer, command in (commands | {"popjaxrl": options.popjaxrl}).items() if command}
    print("| Task | Learner | Solved | Steps | Training, s | With start-up, s |\n" + "|---" * 6 + "|")
    for task in SHOWN:
        results = {peer: [] for peer in commands}
        for seed in options.seeds:
            for peer, command in commands.items():
                results[peer].append(json.loads(subprocess.check_output([*command, task, str(seed)]).splitlines()[-1]))
        for peer, runs in results.items():
            steps, seconds = (statistics.median(one[key] for one in runs) for key in ("steps", "seconds"))
            whole = statistics.median(one["seconds"] + one["start_up"] for one in runs)
            solved = f"{sum(one['steps'] < np.inf for one in runs)} of {len(runs)}"
            print(f"| {task} | {peer} | {solved} | {steps:,.0f} | {seconds:.2f} | {whole:.1f} |", flush=True)


if __name__ == "__main__":
    main()

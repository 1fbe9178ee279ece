"""Recall, sb3-contrib and PufferLib on EnvPool's CartPole, with one network and one number of updates.

python benchmarks/envpool_race.py [--pufferlib PYTHON] [--seeds 0 1 2]

PYTHON imports pufferlib 3.0.0 and envpool. Each run is a process on one thread, timed in CPU seconds, env included. It
ends when the last 100 training episodes average 475. All three have an LSTM of 64 and a tanh layer of 64 for each of
actor and critic, Adam, and the same coefficients. What still differs in PufferLib: it draws minibatches at random,
empties the memory at each rollout and not at an episode's end, and takes a time limit for a true ending.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque

os.environ["OMP_NUM_THREADS"] = "1"

import envpool
import numpy as np
import torch
from torch import nn

ENVS, N_STEPS, BATCH, EPOCHS, WIDTH, RATE = 32, 32, 256, 10, 64, 1e-3
DISCOUNTS = {"gamma": 0.98, "gae_lambda": 0.8}  # RL Zoo's for CartPole
THRESHOLD, BUDGET = 475, 200_000


def make_pool(seed):
    return envpool.make_gymnasium("CartPole-v1", num_envs=ENVS, num_threads=1, seed=1000 * seed)


class RestartingPool:
    """The peers expect an ended env to start again within the step."""

    def __init__(self, seed):
        self.pool, self.totals, self.returns = make_pool(seed), np.zeros(ENVS), deque(maxlen=100)

    def step(self, actions):
        final, rewards, terminated, truncated, _ = self.pool.step(actions)
        obs, (ended,) = final.copy(), (terminated | truncated).nonzero()
        self.totals += rewards
        if len(ended):
            self.returns.extend(self.totals[ended])
            self.totals[ended], obs[ended] = 0, self.pool.reset(ended.astype(np.int32))[0]
        return obs, rewards, terminated, truncated, final


def sb3_model(algorithm, env, seed):
    options = {"lstm_hidden_size": WIDTH, "net_arch": [WIDTH]}
    return algorithm(
        "MlpLstmPolicy", env, RATE, N_STEPS, BATCH, EPOCHS, **DISCOUNTS, policy_kwargs=options, seed=seed, device="cpu"
    )


def recall_rounds(seed):
    """Yields the steps so far and the latest returns: once before the clock starts, and then after each update."""
    import recall_rl

    sb3_model(recall_rl.RecurrentPPO, make_pool(seed), seed).learn(1)  # loads the kernels
    model = sb3_model(recall_rl.RecurrentPPO, make_pool(seed), seed)
    yield 0, []
    while True:
        model.learn(1, reset_num_timesteps=False, log_interval=None)
        yield model.num_timesteps, [episode["r"] for episode in model.ep_info_buffer]


def sb3_contrib_rounds(seed):
    import gymnasium as gym
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    source = RestartingPool(seed)

    class Adapter(DummyVecEnv):
        """Its own envs give only the spaces and attributes."""

        def reset(self):
            return source.pool.reset()[0]

        def step_wait(self):
            obs, rewards, terminated, truncated, final = source.step(self.actions)
            infos = [{} for _ in range(ENVS)]
            for row in np.flatnonzero(truncated & ~terminated):
                infos[row] = {"TimeLimit.truncated": True, "terminal_observation": final[row]}
            return obs, rewards, terminated | truncated, infos

    model = sb3_model(RecurrentPPO, Adapter([lambda: gym.make("CartPole-v1")] * ENVS), seed)
    while True:
        yield model.num_timesteps, source.returns
        model.learn(1, reset_num_timesteps=False, log_interval=None)


class TwoLstms(nn.Module):
    """MlpLstmPolicy's network, behind PufferLib's interface. Like its own, it acts with cells that share weights."""

    hidden_size = 2 * WIDTH

    def __init__(self):
        super().__init__()
        self.lstms = nn.ModuleList(nn.LSTM(4, WIDTH, batch_first=True) for _ in range(2))
        self.cells = nn.ModuleList(nn.LSTMCell(4, WIDTH) for _ in range(2))
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, n)) for n in (2, 1)
        )
        for lstm, cell, head, gain in zip(self.lstms, self.cells, self.heads, (0.01, 1), strict=True):
            for name, _ in list(cell.named_parameters()):
                setattr(cell, name, getattr(lstm, f"{name}_l0"))
            for layer, size in (head[0], 2**0.5), (head[2], gain):
                nn.init.orthogonal_(layer.weight, size)
                nn.init.zeros_(layer.bias)

    def forward_eval(self, obs, state):
        halves = zip(self.cells, state["lstm_h"].chunk(2, 1), state["lstm_c"].chunk(2, 1), strict=True)
        hidden, cells = zip(*(cell(obs, (h, c)) for cell, h, c in halves), strict=True)
        state.update(lstm_h=torch.cat(hidden, 1), lstm_c=torch.cat(cells, 1))
        return self.heads[0](hidden[0]), self.heads[1](hidden[1])

    def forward(self, obs, state):
        return [head(lstm(obs)[0].flatten(0, 1)) for lstm, head in zip(self.lstms, self.heads, strict=True)]


def pufferlib_rounds(seed):
    import gymnasium as gym
    import pufferlib
    from pufferlib.pufferl import PuffeRL

    source = RestartingPool(seed)

    class Adapter(pufferlib.PufferEnv):
        single_observation_space, single_action_space = gym.spaces.Box(-np.inf, np.inf, (4,)), gym.spaces.Discrete(2)
        num_agents = agents_per_batch = ENVS

        def reset(self, seed=None):
            self.observations[:] = source.pool.reset()[0]
            return self.observations, []

        def step(self, actions):
            self.observations[:], self.rewards[:], terminated, truncated, _ = source.step(actions)
            self.terminals[:] = terminated | truncated
            return self.observations, self.rewards, self.terminals, self.truncations, []

    class Trainer(PuffeRL):
        def print_dashboard(self, clear=False):
            pass

    config = {"env": "cartpole", "seed": seed, "device": "cpu", "precision": "float32", "use_rnn": True}
    config |= {"torch_deterministic": True, "cpu_offload": False, "compile": False, "anneal_lr": False}
    config |= {"total_timesteps": 2 * BUDGET, "checkpoint_interval": BUDGET, "data_dir": ".", "update_epochs": EPOCHS}
    config |= {"batch_size": "auto", "bptt_horizon": N_STEPS, "minibatch_size": BATCH, "max_minibatch_size": BATCH}
    config |= {"optimizer": "adam", "learning_rate": RATE, "adam_beta1": 0.9, "adam_beta2": 0.999, "adam_eps": 1e-5}
    config |= DISCOUNTS | {"clip_coef": 0.2, "ent_coef": 0, "max_grad_norm": 0.5}
    config |= {"vf_coef": 1, "vf_clip_coef": 1e9}  # it halves the squared error
    config |= {"vtrace_rho_clip": 1, "vtrace_c_clip": 1, "prio_alpha": 0, "prio_beta0": 0}
    torch.manual_seed(seed)
    trainer = Trainer(config, Adapter(), TwoLstms())
    trainer.utilization.stop()  # a thread that samples the machine's load
    while True:
        yield trainer.global_step, source.returns
        trainer.evaluate()
        trainer.train()


PEERS = {"Recall": recall_rounds, "sb3-contrib": sb3_contrib_rounds, "PufferLib": pufferlib_rounds}


def run(peer, seed):
    rounds = PEERS[peer](seed)
    next(rounds)
    start = time.process_time()
    for steps, returns in rounds:
        is_solved = len(returns) == 100 and statistics.fmean(returns) >= THRESHOLD
        if is_solved or steps >= BUDGET:
            return {"steps": steps, "seconds": time.process_time() - start, "is_solved": is_solved}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pufferlib", metavar="PYTHON")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--one", choices=PEERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # PufferLib leaves a link there
            return print(json.dumps(run(options.one, options.seeds[0])))
    pythons = {"Recall": sys.executable, "sb3-contrib": sys.executable, "PufferLib": options.pufferlib}
    results = {peer: [] for peer, python in pythons.items() if python}
    for seed in options.seeds:
        for peer, runs in results.items():
            output = subprocess.check_output([pythons[peer], __file__, "--one", peer, "--seeds", str(seed)])
            runs.append(json.loads(output.splitlines()[-1]))
            print(peer, seed, runs[-1], file=sys.stderr, flush=True)
    print("| | Steps/s | Solved | Median steps | Median CPU s |\n|---|---|---|---|---|")
    for peer, runs in results.items():
        rate = statistics.median(one["steps"] / one["seconds"] for one in runs)
        steps, seconds = (statistics.median(one[key] for one in runs) for key in ("steps", "seconds"))
        solved = sum(one["is_solved"] for one in runs)
        print(f"| {peer} | {rate:,.0f} | {solved} of {len(runs)} | {steps:,.0f} | {seconds:.1f} |")


if __name__ == "__main__":
    main()

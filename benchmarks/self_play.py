"""What self-play learns, and what it costs. One thread; all times are the process's CPU time.

python benchmarks/self_play.py {lines,tictactoe,connect_four,hidden,speed} [--seeds 0 1 2]
"""

import argparse
import os
import statistics
import time

os.environ["OMP_NUM_THREADS"] = "1"

import gymnasium as gym
import numpy as np
import pettingzoo
from pettingzoo.utils import BaseWrapper
from self_play_games import Chests, line_scores, train_on_lines

import recall_rl
from recall_rl import SelfPlay, play

TICTACTOE_STEPS, HIDDEN_STEPS, TIMED_STEPS = 200_000, 100_000, 20_000
CONNECT_FOUR_SECONDS = 90


def tictactoe():
    return pettingzoo.make("aec", "classic/tictactoe_v3")


def rock_paper_scissors():
    return pettingzoo.make("parallel", "classic/rps_v2")


class Referee(BaseWrapper):
    """Counts forbidden moves, which tic-tac-toe itself only punishes."""

    illegal = 0

    def step(self, action):
        if action is not None and not self.observe(self.agent_selection)["action_mask"][action]:
            Referee.illegal += 1
        super().step(action)


class AgainstRandom(gym.Env):
    """The plain way to train against a random player in a turn-based game, with none of Recall's code."""

    def __init__(self, make_game):
        self.game, self.seat = make_game(), None
        first = self.game.possible_agents[0]
        self.observation_space, self.action_space = self.game.observation_space(first), self.game.action_space(first)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.game.reset(seed=seed)
        self.seat = self.game.possible_agents[self.np_random.integers(2)]
        return self._wait()[0], {}

    def step(self, action):
        self.game.step(action)
        return self._wait()

    def _wait(self):
        while True:
            observation, _, terminated, truncated, _ = outcome = self.game.last()
            if self.game.agent_selection == self.seat:
                return outcome
            allowed = np.flatnonzero(observation["action_mask"])
            self.game.step(None if terminated or truncated else allowed[self.np_random.integers(len(allowed))])


class AgainstRandomInParallel(AgainstRandom):
    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.seat, self.other = self.game.possible_agents
        return self.game.reset(seed=seed)[0][self.seat], {}

    def step(self, action):
        outcome = self.game.step({self.seat: action, self.other: self.np_random.integers(self.action_space.n)})
        return tuple(part[self.seat] for part in outcome)


def lines(seeds):
    print("| Seed | swap_steps | Learner: deterministic | sampled | Opponent: deterministic | sampled |")
    for seed in seeds:
        for swap_steps in 2_000, 4_000:
            model = train_on_lines(swap_steps, seed)
            opponent = model.env._league.opponent().snapshot.agent
            scores = [*line_scores(model.agent()), *line_scores(opponent)]
            print(f"| {seed} | {swap_steps} |", *(f"{score:.3f} |" for score in scores), flush=True)


def connect_four(seeds):
    """With slots against without, after the same CPU time. They sample their moves, so that games differ."""

    def make_game():
        return pettingzoo.make("aec", "classic/connect_four_v3")

    def trained(slots, seed):
        model = recall_rl.make(SelfPlay(make_game), seed=seed, slots=slots).learn(1)  # which loads the kernels
        start = time.process_time()
        return model.learn(10**8, lambda *_: time.process_time() - start < CONNECT_FOUR_SECONDS)

    print("| Seed | Steps with slots | Without | Slots' wins | Draws | Losses |")
    for seed in seeds:
        models = [trained(slots, seed) for slots in (True, False)]
        counts = (
            *(model.num_timesteps for model in models),
            *play(make_game, models, 500, deterministic=False, seed=seed),
        )
        print(f"| {seed} |", *(f"{count:,} |" for count in counts), flush=True)


def noughts_and_crosses(seeds):
    print("| Seed | CPU seconds | Wins | Draws | Losses | Illegal moves, training included |")
    for seed in seeds:
        start, Referee.illegal = time.process_time(), 0
        model = recall_rl.make(SelfPlay(lambda: Referee(tictactoe())), seed=seed).learn(TICTACTOE_STEPS)
        seconds = time.process_time() - start
        score = play(lambda: Referee(tictactoe()), [model, None], 1_000, seed=seed)
        print(f"| {seed} | {seconds:.0f} |", *(f"{count} |" for count in (*score, Referee.illegal)), flush=True)


def hidden(seeds):
    print("| Seed | LSTM's wins | Draws | Losses | The same with sampled actions |")
    for seed in seeds:
        options = {"seed": seed, "memory_horizon": 6, "gamma": 1.0, "ent_coef": 0.02}
        models = [
            recall_rl.make(SelfPlay(Chests, 32), core=core, **options).learn(HIDDEN_STEPS) for core in ("lstm", "none")
        ]
        score, sampled = (play(Chests, models, 1_000, deterministic=flag, seed=seed) for flag in (True, False))
        print(f"| {seed} |", *(f"{count} |" for count in score), *sampled, "|", flush=True)


def steps_per_second(make_game, is_self_play, seed, steps=TIMED_STEPS):
    plain = AgainstRandomInParallel if make_game is rock_paper_scissors else AgainstRandom
    env = SelfPlay(make_game) if is_self_play else lambda: plain(make_game)
    settings = {"memory_horizon": 5, "n_steps": 128, "batch_size": 256, "ent_coef": 0.3, "normalize_reward": False}
    policy = {"core": "lstm", "memory_size": 64, "net_arch": [64], "activation_fn": "Tanh"}
    settings["policy_kwargs"] = policy | {"normalize_observations": False}
    model = recall_rl.make(env, seed=seed, n_envs=16, **settings)
    start = time.process_time()
    model.learn(steps)
    return model.num_timesteps / (time.process_time() - start)


def speed(seeds):
    print("| Game | Against random, steps/s | Self-play, steps/s | Ratio of medians | Range over rounds |")
    for name, make_game in ("tictactoe_v3", tictactoe), ("rps_v2", rock_paper_scissors), ("Chests", Chests):
        steps_per_second(make_game, True, 0, steps=1)  # loads the kernels
        rounds = [[steps_per_second(make_game, flag, seed) for flag in (False, True)] for seed in seeds]
        plain, ours = map(statistics.median, zip(*rounds, strict=True))
        ratios = [second / first for first, second in rounds]
        print(f"| {name} | {plain:,.0f} | {ours:,.0f} | {ours / plain:.0%} | {min(ratios):.0%}–{max(ratios):.0%} |")


def main():
    experiments = {
        "lines": lines,
        "connect_four": connect_four,
        "tictactoe": noughts_and_crosses,
        "hidden": hidden,
        "speed": speed,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    options = parser.parse_args()
    experiments[options.experiment](options.seeds)


if __name__ == "__main__":
    main()

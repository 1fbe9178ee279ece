"""The games that self-play is measured on, besides PettingZoo's own."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from stable_baselines3.common.env_util import make_vec_env

import recall_rl
from recall_rl.envs.line import Simple1D

LINE_SETTINGS = {
    "learning_rate": 2e-3,
    "n_steps": 128,
    "batch_size": 64,
    "n_epochs": 8,
    "sequence_length": 16,
    "policy_kwargs": {"memory_size": 32, "memory_horizon": 16, "net_arch": [32]},
}


class TwoLines(ParallelEnv):
    """Each team has a Simple1D of its own, so a team's return shows which weights it has."""

    metadata = {"name": "two_lines"}  # noqa: RUF012
    possible_agents = ("learner", "opponent")

    def __init__(self):
        self.lines = {agent: Simple1D() for agent in self.possible_agents}
        self.history = {agent: [] for agent in self.possible_agents}  # the return of every finished episode

    def observation_space(self, agent):
        return self.lines[agent].observation_space

    def action_space(self, agent):
        return self.lines[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents, self.returns = list(self.possible_agents), dict.fromkeys(self.possible_agents, 0.0)
        seeds = [None, None] if seed is None else [2 * seed, 2 * seed + 1]
        observations = {agent: self.lines[agent].reset(seed=seeds[i])[0] for i, agent in enumerate(self.agents)}
        return observations, {agent: {} for agent in self.agents}

    def step(self, actions):
        outcomes = {agent: self.lines[agent].step(action) for agent, action in actions.items()}
        for agent, (_, reward, is_over, _, _) in outcomes.items():
            self.returns[agent] += reward
            if is_over:
                self.agents.remove(agent)
                self.history[agent].append(self.returns[agent])
        return tuple({agent: outcome[part] for agent, outcome in outcomes.items()} for part in range(5))


def train_on_lines(swap_steps, seed):
    """ML-Agents' test of its ghost trainer: 2,500 steps, always against the latest model."""
    options = {"save_steps": 2_000, "swap_steps": swap_steps, "play_against_latest_model_ratio": 1.0}
    env = recall_rl.SelfPlay(TwoLines, 1, "learner", **options)
    return recall_rl.RecurrentPPO("MemoryPolicy", env, seed=seed, **LINE_SETTINGS).learn(2_500)


def line_scores(agent):
    """The mean return of 100 episodes of Simple1D, with deterministic and with sampled actions."""
    env = make_vec_env("Simple1D-v0", 50, seed=0, env_kwargs={"max_episode_steps": 200})
    return [recall_rl.evaluate(agent, env, 100, deterministic)[0] for deterministic in (True, False)]


class Chests(AECEnv):
    """Three of six shut chests hold gold. In turn, each player peeks thrice, passes, and takes two. More gold wins.

    A player sees its own turn number, the chests that are left, and what it peeked at on its previous turn.
    """

    metadata = {"name": "chests"}  # noqa: RUF012
    possible_agents = ("first", "second")
    CHESTS, PEEKS, TURNS = 6, 3, 6
    OBSERVATIONS = spaces.Dict(
        turn=spaces.Discrete(TURNS + 1),
        peek=spaces.Box(-1, 1, (CHESTS,)),
        action_mask=spaces.MultiBinary(CHESTS),
    )
    ACTIONS = spaces.Discrete(CHESTS)
    rng = None

    def observation_space(self, agent):
        return self.OBSERVATIONS

    def action_space(self, agent):
        return self.ACTIONS

    def reset(self, seed=None, options=None):
        if seed is not None or self.rng is None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.agent_selection = list(self.possible_agents), "first"
        self.contents = self.rng.permutation([1, -1] * (self.CHESTS // 2))
        self.is_left = np.ones(self.CHESTS, np.int8)
        self.turns, self.gold, self.rewards, self._cumulative_rewards = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.peeks, self.infos = {}, {agent: {} for agent in self.agents}

    def observe(self, agent):
        peek = np.zeros(self.CHESTS, np.float32)
        if agent in self.peeks:
            peek[self.peeks[agent]] = self.contents[self.peeks[agent]]
        return {"turn": self.turns[agent], "peek": peek, "action_mask": self.is_left.copy()}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            return self._was_dead_step(action)
        if not self.is_left[action]:
            raise ValueError(f"Chest {action} is gone")
        if self.turns[agent] < self.PEEKS:
            self.peeks[agent] = action
        elif self.turns[agent] == self.PEEKS:
            del self.peeks[agent]
        else:
            self.gold[agent] += self.contents[action]
            self.is_left[action] = 0
        self.turns[agent] += 1
        self.agent_selection = "second" if agent == "first" else "first"
        if self.turns["second"] == self.TURNS:
            lead = float(np.sign(self.gold["first"] - self.gold["second"]))
            self.rewards, self.terminations = {"first": lead, "second": -lead}, dict.fromkeys(self.agents, True)
            self._accumulate_rewards()

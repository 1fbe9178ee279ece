"""Small cooperative games, in each of which one thing matters, and a task that needs a curriculum."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Pair:
    """A parallel game of two, with one reward for all who are in it. A subclass has `begin`, `move` and `see`."""

    possible_agents = ("a", "b")
    size, choices, length = 1, 2, 1

    def __init__(self):
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (self.size,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(self.choices)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        self.begin()
        return self.observe(self.agents), {}

    def step(self, actions):
        playing, self.time = self.agents, self.time + 1
        reward = self.move(actions)
        self.agents = self.agents if self.time < self.length else []
        ended = {agent: agent not in self.agents for agent in playing}
        return self.observe(playing), dict.fromkeys(playing, reward), ended, dict.fromkeys(playing, False), {}

    def observe(self, agents):
        return {agent: np.array(self.see(agent), np.float32) for agent in agents}

    def close(self):
        pass


class Passwords(Pair):
    """Memory. Each sees its own password at the start, and both must say theirs at the end. Guessing earns 0.25."""

    size, length = 2, 6

    def begin(self):
        self.words = dict(zip(self.agents, self.rng.integers(2, size=2), strict=True))

    def see(self, agent):
        return [(2 * self.words[agent] - 1) * (self.time == 0), self.time == self.length - 1]

    def move(self, actions):
        return float(self.time == self.length and actions == self.words)


class Weather(Pair):
    """The team critic. Both must repeat a sign, which earns 1, but the weather that each sees pays far more.

    A member's own view leaves the other's weather as noise. `skill` is what was earned by the choices.
    """

    size, choices, gusts = 5, 4, 20

    def begin(self):
        self.signs = dict(zip(self.agents, self.rng.integers(4, size=2), strict=True))
        self.weather = dict(zip(self.agents, self.rng.uniform(-1, 1, 2), strict=True))

    def see(self, agent):
        return [*(self.signs[agent] == sign for sign in range(4)), self.weather[agent]]

    def move(self, actions):
        self.skill = float(actions == self.signs)
        return self.skill + self.gusts * sum(self.weather.values())


class Sacrifice(Pair):
    """Credit after death. If "a" gives its life at the first step, the team earns 1 at the last, and otherwise 0.2."""

    size, length = 2, 4

    def begin(self):
        pass

    def see(self, agent):
        return [agent == "a", self.time / self.length]

    def move(self, actions):
        if self.time == 1 and actions["a"] == 1:
            self.agents = ["b"]
        return (0.2 if "a" in self.agents else 1.0) * (self.time == self.length)


class Survival(Pair):
    """Private rewards. Staying pays a member 1 a step, and leaving pays it 3, once. The best is 9 + 3."""

    possible_agents, length, parting_gift = ("a", "b", "c", "d"), 10, 3.0

    def begin(self):
        pass

    def see(self, agent):
        return [self.time]

    def pay(self, agent, leaves):
        return self.parting_gift if leaves else 1.0

    def move(self, actions):
        self.agents = [agent for agent in self.agents if not actions[agent]]

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        return observations, {agent: self.pay(agent, leaves) for agent, leaves in actions.items()}, *rest


class Tightrope(gym.Env):
    """Follow `length` signs in a row, of four kinds, for 1. A wrong step ends the episode with nothing."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(4)

    def __init__(self, length=20):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.sign = self.length, int(self.np_random.integers(4))
        return self.sign, {}

    def step(self, action):
        is_right, self.left, self.sign = action == self.sign, self.left - 1, int(self.np_random.integers(4))
        return self.sign, float(is_right and self.left <= 0), bool(not is_right or self.left <= 0), False, {}


TIGHTROPE_LESSONS = {"length": {"lessons": [{"value": 2, "reward": 0.7}, {"value": 6, "reward": 0.7}, {"value": 20}]}}


def play_team(agent_of, game, episodes, seed=10_000, deterministic=True):
    """Each episode's return for a member that lives to its end. `agent_of()` gives one member its Agent."""
    agents, returns = {name: agent_of() for name in game.possible_agents}, []
    for episode in range(episodes):
        (observations, _), totals = game.reset(seed=seed + episode), dict.fromkeys(agents, 0.0)
        for agent in agents.values():
            agent.reset()
        while playing := list(game.agents):
            actions = {name: agents[name].act(observations[name], deterministic=deterministic) for name in playing}
            observations, rewards, *_ = game.step(actions)
            for name in playing:
                totals[name] += rewards[name]
            last = playing
        returns.append(getattr(game, "skill", np.mean([totals[name] for name in last])))
    return float(np.mean(returns))

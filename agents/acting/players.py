"""Who can choose the actions in an `EpisodeLoop`: chance, or an `Agent`."""

import numpy as np
from gymnasium import spaces

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.episodes import EnvActions, TimeStep
from recall_rl.base.spaces.actions import ActionSpec


class RandomPlayer:
    def __init__(self, space: spaces.Space, seed: int) -> None:
        self._spec, self._rng = ActionSpec(space), np.random.default_rng(seed)

    def __call__(self, now: TimeStep) -> EnvActions:
        return self._spec.to_env(self._spec.random(len(now.ages), now.masks, self._rng))


class AgentPlayer:
    """`forget_every` clears the memory before steps N, 2N and so on of each episode."""

    def __init__(self, agent: Agent, deterministic: bool = True, forget_every: int | None = None) -> None:
        self.agent, self._deterministic, self._forget_every = agent, deterministic, forget_every
        agent.reset()

    def __call__(self, now: TimeStep) -> EnvActions:
        agent = self.agent
        held = None if now.waiting is None else agent.state_dict()["memory"]
        agent.reset(now.ages % self._forget_every == 0 if self._forget_every else now.ages == 0)
        self.prepare(now)
        actions = agent.act(now.obs, now.masks, self._deterministic)
        if now.waiting is not None and held is not None:
            agent.load_state_dict({"memory": np.where(now.waiting[:, None], held, agent.state_dict()["memory"])})
        return actions

    def prepare(self, now: TimeStep) -> None:
        """A subclass may read or change the agent's memory here."""

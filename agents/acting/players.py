"""Who can choose the actions in an `EpisodeLoop`: chance, an `Agent`, or a model with SB3's `predict`."""

import inspect
from typing import Any

import numpy as np
from gymnasium import spaces

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.episodes import TimeStep
from recall_rl.base.normalizer import Normalizer
from recall_rl.base.spaces.actions import ActionSpec


class RandomPlayer:
    def __init__(self, space: spaces.Space, seed: int) -> None:
        self._spec, self._rng = ActionSpec(space), np.random.default_rng(seed)

    def __call__(self, now: TimeStep) -> Any:
        return self._spec.to_env(self._spec.random(len(now.ages), now.masks, self._rng))


class AgentPlayer:
    """`forget_every` clears the memory before steps N, 2N and so on of each episode."""

    def __init__(self, agent: Agent, deterministic: bool = True, forget_every: int | None = None) -> None:
        self.agent, self._deterministic, self._forget_every = agent, deterministic, forget_every
        agent.reset()

    def __call__(self, now: TimeStep) -> Any:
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


class ModelPlayer:
    def __init__(self, model: Any, deterministic: bool, normalizer: Normalizer | None) -> None:
        self._model, self._deterministic, self._normalizer = model, deterministic, normalizer
        self._takes_masks = "action_masks" in inspect.signature(model.predict).parameters
        self._state: Any = None

    def __call__(self, now: TimeStep) -> Any:
        obs, before = now.obs if self._normalizer is None else self._normalizer(now.obs), self._state
        masks = {"action_masks": now.masks} if self._takes_masks and now.masks is not None else {}
        actions, self._state = self._model.predict(
            obs, state=before, episode_start=now.ages == 0, deterministic=self._deterministic, **masks
        )
        if now.waiting is not None and before:
            self._state = tuple(np.where(now.waiting[:, None], *pair) for pair in zip(before, self._state, strict=True))
        return actions

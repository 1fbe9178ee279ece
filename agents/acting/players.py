"""Who can choose the actions in an `EpisodeLoop`: chance, an `Agent` or a user's function."""

import contextlib
import inspect
from collections.abc import Callable

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.episodes import EnvActions, TimeStep
from recall_rl.base.arrays import Rows, named
from recall_rl.base.spaces.actions import ActionSpec, nested


class RandomPlayer:
    def __init__(self, space: spaces.Space, seed: int) -> None:
        self._spec, self._rng = ActionSpec(space), np.random.default_rng(seed)

    def __call__(self, now: TimeStep) -> EnvActions:
        return self._spec.to_env(self._spec.random(len(now.ages), now.masks, self._rng))


class AgentPlayer:
    """`forget_every` clears the memory before steps N, 2N and so on of each episode."""

    def __init__(self, agent: Agent, deterministic: bool | None = None, forget_every: int | None = None) -> None:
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


class FunctionPlayer:
    """The function takes one observation of `space`, and `action_masks` if it has that argument."""

    def __init__(self, function: Callable[..., object], space: spaces.Space, venv: VecEnv) -> None:
        if hasattr(function, "reset") and venv.num_envs > 1:
            raise ValueError("A function with a reset method remembers one episode, so it needs a single env")
        self._function, self._space, self._actions = function, space, venv.action_space
        self._takes_masks = False
        with contextlib.suppress(ValueError, TypeError):  # some of C's have no signature
            self._takes_masks = "action_masks" in inspect.signature(function).parameters

    def __call__(self, now: TimeStep) -> EnvActions:
        if now.ages[0] == 0 and hasattr(self._function, "reset"):
            self._function.reset()
        actions = []
        for row in range(len(now.ages)):
            obs = nested(self._space, (rows[row].copy() for rows in named(now.obs).values()))
            masks = {"action_masks": None if now.masks is None else now.masks[row]} if self._takes_masks else {}
            actions.append(_checked(self._function(obs, **masks), self._actions))
        return actions if isinstance(self._actions, spaces.Dict | spaces.Tuple) else np.array(actions)


def _checked(action: object, space: spaces.Space) -> object:
    try:
        return _member(action, space)
    except (ValueError, TypeError, LookupError):
        raise ValueError(f"The function returned {action!r:.80}, which is not an action of {space}") from None


def _member(action: Rows, space: spaces.Space) -> object:
    """In the space's shapes and dtypes. A Box takes finite values beyond its bounds, which many envs clip."""
    if isinstance(space, spaces.Dict):
        return {key: _member(action[key], part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_member(value, part) for value, part in zip(action, space.spaces, strict=True))
    array = np.asarray(action)
    if array.dtype.kind not in "fiub" or not np.isfinite(array).all():
        raise ValueError
    member = array.astype(space.dtype).reshape(space.shape or ())
    if isinstance(space, spaces.Box):
        return member
    if not (space.contains(member) and np.array_equal(member.flat, array.flat)):
        raise ValueError
    return member[()]

"""Take demonstrations from an agent."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.imitation.tutor import check_normalizer
from recall_rl.agents.sb3.evaluation import MOST_IDLE_STEPS, MaskTracker, ModelPlayer
from recall_rl.base.arguments import check_flag, check_integer
from recall_rl.base.arrays import map_arrays, named, unnamed
from recall_rl.base.normalizer import Normalizer
from recall_rl.base.spaces.actions import nested
from recall_rl.episodes.buffer import EpisodeBuffer
from recall_rl.wrappers.rewards.tape import Step, StepReader
from recall_rl.wrappers.rewards.wrapper import without_bonus
from recall_rl.wrappers.vector.batched import pending_rows
from recall_rl.wrappers.vector.vectorize import layers_of, vectorize

FIELDS = "actions", "rewards", "terminated", "truncated"
Actor = Callable[[Any, np.ndarray], Any]  # from a batch of observations and their episode starts, to actions


def record(
    env: str | gym.Env[Any, Any] | VecEnv,
    agent: Any,
    episodes: int,
    *,
    deterministic: bool = True,
    seed: int | None = None,
) -> EpisodeBuffer:
    """Play whole episodes, and return them with raw observations, the task's own rewards and any action masks.

    :param env: A Gymnasium id, an env or a VecEnv.
    :param agent: An `Agent`, a model, or a function from one observation to one action. If the function has a `reset`
        method, that is called before each episode.
    :param seed: For the env.
    """
    episodes, deterministic = check_integer("episodes", episodes, 1), check_flag("deterministic", deterministic)
    if not (isinstance(agent, Agent) or hasattr(agent, "predict") or callable(agent)):
        raise TypeError(f"Expected an Agent, a model or a function from observation to action, not {agent!r:.80}")
    # Taken as a mere function, `agent.act` would carry its memory from one episode into the next.
    owner, method = getattr(agent, "__self__", None), getattr(agent, "__name__", None)
    if isinstance(owner, Agent | BaseAlgorithm) and method in ("act", "predict"):
        agent = owner
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(gym.make(env)) if isinstance(env, str) else env
        scaler = unwrap_vec_normalize(source) if isinstance(source, VecEnv) else None
        source = source if scaler is None else stack.enter_context(_without(scaler, source))
        venv = MaskTracker(vectorize(source, monitor=False))
        stack.enter_context(without_bonus(venv))
        if seed is not None:
            venv.seed(check_integer("seed", seed, 0))
        if isinstance(agent, Agent) or hasattr(agent, "predict"):
            return _play(venv, _model_actor(agent, venv, scaler, deterministic), episodes)
        return _play(venv, _function_actor(agent, source.observation_space, venv), episodes)


@contextlib.contextmanager
def _without(scaler: VecNormalize, venv: Any) -> Iterator[VecEnv]:
    """`venv` with that layer taken out meanwhile. Those outside it still apply."""
    if venv is scaler:
        yield scaler.venv
        return
    layers = layers_of(venv)
    outer = layers[layers.index(scaler) - 1]
    outer.venv = scaler.venv
    try:
        yield venv
    finally:
        outer.venv = scaler


def _play(venv: MaskTracker, act: Actor, episodes: int) -> EpisodeBuffer:
    buffer, reader = EpisodeBuffer(), StepReader(venv.observation_space, venv.action_space)
    # A share for each env, as the first episodes to end would be the shortest.
    wanted = np.bincount(np.arange(episodes) % venv.num_envs, minlength=venv.num_envs)
    running: list[list[Step]] = [[] for _ in wanted]
    finished: list[list[Step]] = []
    starts: np.ndarray = np.ones(venv.num_envs, np.bool_)
    obs = venv.reset()
    held: Any = None
    everything = np.ones((venv.num_envs, venv.reader.spec.mask_size), np.bool_)
    while wanted.any():
        before, masks, actions = reader.observations(obs), venv.masks, act(obs, starts)
        if (pending := pending_rows(venv)) is not None:  # their steps belong to the actions that they took first
            for row in np.flatnonzero(pending).tolist():
                actions[row] = held[row]
        held, taken, result = actions, reader.actions(actions), venv.step(actions)
        step = reader.step(before, starts, taken, result) | {"masks": everything if masks is None else masks}
        obs, starts = result[0], step["done"]
        if (is_empty := venv.idle_steps > MOST_IDLE_STEPS).any():  # no member comes to play those rows' shares
            wanted[venv.idle_steps.argmin()] += wanted[is_empty].sum()
            wanted[is_empty] = 0
        is_real = ~venv.was_idle if (pending := pending_rows(venv)) is None else ~venv.was_idle & ~pending
        for row in np.flatnonzero(is_real).tolist():
            running[row].append({field: _row(arrays, row) for field, arrays in step.items()})
            if starts[row]:
                finished += [running[row]] if wanted[row] else []
                running[row], wanted[row] = [], max(wanted[row] - 1, 0)
        if not wanted.any() or venv.reader.is_offered or not everything.size:  # else a mask may yet turn up
            while finished:
                _add(buffer, finished.pop(0), venv.reader.is_offered)
    return buffer


def _add(buffer: EpisodeBuffer, steps: list[Step], has_masks: bool) -> None:
    obs = [step["obs"] for step in steps] + [steps[-1]["reached"]]
    fields: dict[str, Any] = {field: [step[field] for step in steps] for field in FIELDS}
    buffer.add_episode(obs, **fields, action_masks=[step["masks"] for step in steps] if has_masks else None)


def _model_actor(agent: Any, venv: MaskTracker, scaler: Any, deterministic: bool) -> Actor:
    player, state = ModelPlayer(agent, venv), None
    player.normalizer = player.normalizer or Normalizer.of(scaler)
    if scaler is not None:
        check_normalizer(Normalizer.of(scaler), venv.observation_space)

    def act(obs: Any, starts: np.ndarray) -> Any:
        nonlocal state
        actions, state = player.predict(obs, state, starts, deterministic)
        return actions

    return act


def _function_actor(function: Any, space: gym.Space[Any], venv: VecEnv) -> Actor:
    if hasattr(function, "reset") and venv.num_envs > 1:
        raise ValueError("A function with a reset method remembers one episode, so it needs a single env")
    is_hybrid = isinstance(venv.action_space, gym.spaces.Dict | gym.spaces.Tuple)

    def act(obs: Any, starts: np.ndarray) -> Any:
        if starts[0] and hasattr(function, "reset"):
            function.reset()
        rows = [named(_row(obs, row)) for row in range(venv.num_envs)]
        actions = [function(nested(space, iter(row.values()))) for row in rows]
        actions = [_checked(action, venv.action_space) for action in actions]
        return actions if is_hybrid else np.array(actions)

    return act


def _checked(action: Any, space: gym.Space[Any]) -> Any:
    try:
        return _member(action, space)
    except (ValueError, TypeError, LookupError):
        raise ValueError(f"The function returned {action!r:.80}, which is not an action of {space}") from None


def _member(action: Any, space: Any) -> Any:
    """In the space's shapes and dtypes. A Box takes finite values beyond its bounds, which many envs clip."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _member(action[key], part) for key, part in space.spaces.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_member(value, part) for value, part in zip(action, space.spaces, strict=True))
    array = np.asarray(action)
    if array.dtype.kind not in "fiub" or not np.isfinite(array).all():
        raise ValueError
    member = array.astype(space.dtype).reshape(space.shape)
    if isinstance(space, gym.spaces.Box):
        return member
    if not (space.contains(member) and np.array_equal(member.flat, array.flat)):
        raise ValueError
    return member[()]


def _row(arrays: Any, row: int) -> Any:
    return unnamed(map_arrays(lambda rows: rows[row].copy(), named(arrays)))

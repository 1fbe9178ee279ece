"""Take demonstrations from an agent."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.episodes import EnvActions, EpisodeLoop, Player, TimeStep
from recall_rl.agents.acting.players import AgentPlayer, FunctionPlayer
from recall_rl.agents.imitation.cloner import check_normalizer
from recall_rl.agents.sb3.checkpoints.carried import normalizer_of
from recall_rl.agents.sb3.playing import ModelPlayer, Predictor, borrowed, frozen, seeded_if_asked
from recall_rl.base.arguments import check_flag, check_integer
from recall_rl.base.arrays import Arrays, Rows, map_arrays, named, unnamed
from recall_rl.base.normalizer import Normalizer
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.episodes.buffer import EpisodeBuffer
from recall_rl.wrappers.families import make_by_id
from recall_rl.wrappers.rewards.steps import Step, StepReader
from recall_rl.wrappers.vector.fitting import fit_spaces
from recall_rl.wrappers.vectorize import vectorize

Teacher: TypeAlias = Agent | Predictor | Callable[..., object]
FIELDS = "actions", "rewards", "terminated", "truncated"


def record(
    env: str | gym.Env[Any, Any] | VecEnv,
    agent: Teacher,
    episodes: int,
    *,
    deterministic: bool | None = None,
    seed: int | None = None,
) -> EpisodeBuffer:
    """Play whole episodes, and return them with raw observations, the task's own rewards and any action masks.

    :param env: A Gymnasium id, an env or a VecEnv.
    :param agent: An `Agent`, a model, or a function from one observation to one action. If the function has a `reset`
        method, that is called before each episode.
    :param deterministic: As for `Agent.act`.
    :param seed: For the env and for sampled actions.
    """
    episodes = check_integer("episodes", episodes, 1)
    deterministic = None if deterministic is None else check_flag("deterministic", deterministic)
    if not (isinstance(agent, Agent) or hasattr(agent, "predict") or callable(agent)):
        raise TypeError(f"Expected an Agent, a model or a function from observation to action, not {agent!r:.80}")
    # Taken as a mere function, `agent.act` would carry its memory from one episode into the next.
    owner, method = getattr(agent, "__self__", None), getattr(agent, "__name__", None)
    if isinstance(owner, Agent | BaseAlgorithm) and method in ("act", "predict"):
        agent = owner
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(make_by_id(env)) if isinstance(env, str) else env
        venv = vectorize(source, monitor=False)
        if isinstance(agent, Agent | BaseAlgorithm):  # its masks may be in another order
            venv = fit_spaces(venv, venv.observation_space, agent.action_space)
        player = _player(agent, source.observation_space, venv, deterministic)
        stack.enter_context(borrowed(agent, venv))
        stack.enter_context(frozen(venv))
        with seeded_if_asked(venv, seed):
            return _play(player, venv, episodes)


def _play(player: Player, venv: VecEnv, episodes: int) -> EpisodeBuffer:
    buffer, reader = EpisodeBuffer(), StepReader(venv.observation_space, venv.action_space)
    everything = np.ones((venv.num_envs, ActionSpec(venv.action_space).mask_size), np.bool_)
    running: list[list[Step]] = [[] for _ in everything]
    finished: list[list[Step]] = []
    seen: Rows = None
    held: EnvActions = []

    def act(now: TimeStep) -> EnvActions:
        nonlocal seen, held
        seen, actions = reader.observations(now.obs), player(now)  # a copy, as the env may write into `obs`
        for row in () if now.waiting is None else np.flatnonzero(now.waiting).tolist():
            actions[row] = held[row]  # its step belongs to the action that it took first
        held = actions
        return actions

    has_masks = False
    for played in EpisodeLoop(act, venv, episodes, uses_monitor=False):
        has_masks = played.before.masks is not None
        step = reader.step(seen, played.before.ages == 0, reader.actions(played.actions), played.outcome)
        step["masks"] = played.before.masks if has_masks else everything
        for row in np.flatnonzero(played.counted).tolist():
            running[row].append({field: _row(arrays, row) for field, arrays in step.items()})
            if step["done"][row]:
                finished.append(running[row])
                running[row] = []
        while finished and (has_masks or not everything.size):  # else a mask may yet turn up
            _add(buffer, finished.pop(0), has_masks)
    for steps in finished:
        _add(buffer, steps, has_masks)
    return buffer


def _add(buffer: EpisodeBuffer, steps: list[Step], has_masks: bool) -> None:
    obs = [step["obs"] for step in steps] + [steps[-1]["reached"]]
    fields: dict[str, Any] = {field: [step[field] for step in steps] for field in FIELDS}
    buffer.add_episode(obs, **fields, action_masks=[step["masks"] for step in steps] if has_masks else None)


def _player(agent: Teacher, space: gym.Space[Any], venv: VecEnv, deterministic: bool | None) -> Player:
    """It gets raw observations, so a model's are normalised here: by its own statistics, or else by the env's."""
    if not isinstance(agent, Agent) and not hasattr(agent, "predict"):
        return FunctionPlayer(agent, space, venv)
    normalizer = Normalizer.of(unwrap_vec_normalize(venv))
    check_normalizer(normalizer, venv.observation_space)
    if isinstance(agent, Agent):
        return AgentPlayer(agent, deterministic)
    own = normalizer_of(agent) if isinstance(agent, BaseAlgorithm) else None
    return ModelPlayer(agent, deterministic, own or normalizer)


def _row(arrays: Arrays, row: int) -> Arrays:
    return unnamed(map_arrays(lambda rows: rows[row].copy(), named(arrays)))

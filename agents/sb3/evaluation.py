"""SB3's evaluation, with masks and observation normalisation supplied."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import callbacks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_normalize

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.checkpoints.carried import normalizer_of
from recall_rl.agents.checkpoints.normalization import is_unused
from recall_rl.agents.checkpoints.saving import save
from recall_rl.base.arguments import check_integer
from recall_rl.wrappers.vector.batched import active_rows, pending_rows
from recall_rl.wrappers.vector.masks import MaskReader
from recall_rl.wrappers.vector.vectorize import vectorize

MOST_IDLE_STEPS = 1000


def evaluate(
    model: Any,
    env: gym.Env[Any, Any] | gym.vector.VectorEnv | VecEnv,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    callback: Callable[[dict[str, Any], dict[str, Any]], None] | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
) -> tuple[float, float] | tuple[list[float], list[int]]:
    """SB3's `evaluate_policy`, for a model or an `Agent`.

    It passes on action masks. A model trained under VecNormalize uses its own statistics, unless `env` has some.
    """
    check_integer("n_eval_episodes", n_eval_episodes, 1)
    venv = MaskTracker(vectorize(env))
    player: Any = ModelPlayer(model, venv)

    def on_step(variables: dict[str, Any], names: dict[str, Any]) -> None:
        row, pending = variables["i"], pending_rows(venv)
        if venv.was_idle[row] or (pending is not None and pending[row]):
            variables["current_lengths"][row] -= 1
            if venv.idle_steps[row] > MOST_IDLE_STEPS:  # no member comes to play this row's share of the episodes
                targets, done = variables["episode_count_targets"], variables["episode_counts"][row]
                targets[venv.idle_steps.argmin()] += targets[row] - done
                targets[row] = done
        elif callback is not None:
            callback(variables, names)

    options = deterministic, render, on_step, reward_threshold, return_episode_rewards, warn
    return evaluate_policy(player, venv, n_eval_episodes, *options)


class EvalCallback(callbacks.EvalCallback):
    """SB3's, with its arguments. It passes on masks, and `eval_env` need not be wrapped as the training env is."""

    def __init__(self, eval_env: gym.Env[Any, Any] | gym.vector.VectorEnv | VecEnv, *args: Any, **kwargs: Any) -> None:
        self._tracker = MaskTracker(vectorize(eval_env))
        super().__init__(self._tracker, *args, **kwargs)
        check_integer("n_eval_episodes", self.n_eval_episodes, 1)

    def _init_callback(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Training and eval env are not of the same type")
            super()._init_callback()

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return True
        model = self.model
        self.model = ModelPlayer(model, self._tracker, follows_training=True)  # type: ignore[assignment]
        try:
            return super()._on_step()
        finally:
            self.model = model


@contextlib.contextmanager
def memory_held(agent: Agent, venv: VecEnv) -> Iterator[None]:
    """Around `agent.act`: a row that waits for its last action's outcome makes no decision, so it remembers none."""
    pending = pending_rows(venv)
    before = agent.state_dict()["memory"] if pending is not None else None
    yield
    if pending is not None and before is not None:
        agent.load_state_dict({"memory": np.where(pending[:, None], before, agent.state_dict()["memory"])})


class MaskTracker(VecEnvWrapper):
    masks: np.ndarray | None = None
    was_idle: np.ndarray  # [n] bool: the rows that spent the latest step on a reset, and now start an episode

    def reset(self) -> Any:
        obs, self.was_idle = self.venv.reset(), np.zeros(self.num_envs, np.bool_)
        self.idle_steps = np.zeros(self.num_envs, np.int64)  # in a row
        self.reader = MaskReader(self.venv)
        self.masks = self.reader.read(obs)
        return obs

    def step_wait(self) -> Any:
        active = active_rows(self.venv)
        self.was_idle = np.zeros(self.num_envs, np.bool_) if active is None else ~active
        self.idle_steps = (self.idle_steps + 1) * self.was_idle
        obs, rewards, dones, infos = self.venv.step_wait()
        self.masks = self.reader.read(obs, dones, infos)
        return obs, rewards, dones, infos


class ModelPlayer:
    """Stands in for the model before SB3's evaluation loop."""

    def __init__(self, model: Any, venv: MaskTracker, follows_training: bool = False) -> None:
        if not isinstance(model, Agent) and not hasattr(model, "predict"):
            raise TypeError(f"Expected a model or an Agent to evaluate, not {model!r:.80}")
        self._model, self._venv, self.normalizer = model, venv, None
        if isinstance(model, BaseAlgorithm):
            self.normalizer = normalizer_of(model)
        # The env's own VecNormalize is bypassed where the model has the statistics that count.
        self._bypassed = unwrap_vec_normalize(venv)
        prefers_model = self.normalizer and self._bypassed and (follows_training or is_unused(self._bypassed))
        if self._bypassed and not (isinstance(model, Agent) or prefers_model):
            self._bypassed = self.normalizer = None
        self._takes_masks = isinstance(model, Agent) or "action_masks" in inspect.signature(model.predict).parameters

    def predict(self, obs: Any, state: Any, episode_start: np.ndarray, deterministic: bool) -> tuple[Any, Any]:
        if self._bypassed is not None:
            obs = self._bypassed.get_original_obs()
        episode_start = episode_start | self._venv.was_idle
        masks = self._venv.masks if self._takes_masks else None
        if masks is None and self._takes_masks and self._venv.reader.is_offered:
            masks = np.ones((self._venv.num_envs, self._venv.reader.spec.mask_size), np.bool_)
        if isinstance(self._model, Agent):
            self._model.reset(None if state is None else episode_start)
            with memory_held(self._model, self._venv):
                return self._model.act(obs, masks, deterministic), ()
        if self.normalizer is not None:
            obs = self.normalizer(obs)
        options = {} if masks is None else {"action_masks": masks}
        actions, after = self._model.predict(
            obs, state=state, episode_start=episode_start, deterministic=deterministic, **options
        )
        if state and (pending := pending_rows(self._venv)) is not None:
            after = tuple(np.where(pending[:, None], *pair) for pair in zip(state, after, strict=True))
        return actions, after

    def save(self, path: str) -> None:
        """The best model is a checkpoint, whatever the algorithm."""
        save(self._model, path)

    def get_vec_normalize_env(self) -> None:
        """None, or SB3 would walk both stacks of wrappers and fail where they differ."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

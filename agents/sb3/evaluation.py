"""SB3's `evaluate_policy` and `EvalCallback`, with masks and observation normalisation supplied."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import callbacks
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.episodes import EpisodeLoop, EpisodeResult, PlayedStep
from recall_rl.agents.sb3.checkpoints.saving import save
from recall_rl.agents.sb3.playing import Predictor, borrowed, fitted, player_in, seeded_if_asked, trains_in
from recall_rl.base.arguments import check_integer
from recall_rl.wrappers.vectorize import vectorize

StepCallback = Callable[[dict[str, Any], dict[str, Any]], None]


def evaluate(
    model: Agent | Predictor,
    env: gym.Env[Any, Any] | gym.vector.VectorEnv | VecEnv,
    n_eval_episodes: int = 10,
    deterministic: bool | None = None,
    render: bool = False,
    callback: StepCallback | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
    *,
    seed: int | None = None,
) -> tuple[float, float] | tuple[list[float], list[int]]:
    """SB3's `evaluate_policy`, for a model or an `Agent`. Returns are in the task's own reward.

    It passes on action masks. A model trained under VecNormalize uses its own statistics, unless `env` has some.

    :param deterministic: By default True, unless `train` has found the model's sampled actions better.
    :param seed: For the env and for sampled actions, so that two models meet the same episodes.
    """
    check_integer("n_eval_episodes", n_eval_episodes, 1)
    venv = vectorize(env)
    with seeded_if_asked(venv, seed):
        results = _play(model, venv, n_eval_episodes, deterministic, render, callback, warn)
    returns, lengths = [result.total for result in results], [result.length for result in results]
    mean = float(np.mean(returns))
    if reward_threshold is not None and not mean > reward_threshold:
        raise AssertionError(f"The mean return, {mean:.2f}, is below the threshold of {reward_threshold:.2f}")
    return (returns, lengths) if return_episode_rewards else (mean, float(np.std(returns)))


class EvalCallback(callbacks.EvalCallback):
    """SB3's, with its arguments. It passes on masks, and `eval_env` need not be wrapped as the training env is.

    In the training env itself, an evaluation waits for the end of the rollout, and new episodes start after it.
    """

    def __init__(self, eval_env: gym.Env[Any, Any] | gym.vector.VectorEnv | VecEnv, *args: Any, **kwargs: Any) -> None:
        super().__init__(vectorize(eval_env), *args, **kwargs)
        check_integer("n_eval_episodes", self.n_eval_episodes, 1)
        self._is_due, self._goes_on = False, True

    def _init_callback(self) -> None:
        self._is_due, self._goes_on = False, True
        if trains_in(self.model, self.eval_env) and (self.parent is not None or not hasattr(self.model, "collector")):
            raise ValueError("eval_env is the training env, and evaluating would splice its episodes. Build a second.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Training and eval env are not of the same type")
            super()._init_callback()

    def _on_step(self) -> bool:
        if self.eval_freq > 0 and self.n_calls % self.eval_freq == 0:
            self._is_due = trains_in(self.model, self.eval_env)
            if not self._is_due:
                return self._evaluate()
        return self._goes_on

    def _on_rollout_end(self) -> None:
        if self._is_due:
            self._is_due, self._goes_on = False, self._evaluate()

    def _evaluate(self) -> bool:
        """Whether the training goes on."""
        options = self.n_eval_episodes, self.deterministic, self.render, self._log_success_callback, self.warn
        self._is_success_buffer = []
        results = _play(self.model, self.eval_env, *options, prefers_model=True)
        self._log([result.total for result in results], [result.length for result in results])
        if self.last_mean_reward > self.best_mean_reward:
            self.best_mean_reward = self.last_mean_reward
            if self.verbose:
                print("New best mean reward!")
            if self.best_model_save_path is not None:
                save(self.model, os.path.join(self.best_model_save_path, "best_model"))
            if self.callback_on_new_best is not None and not self.callback_on_new_best.on_step():
                return False
        return self._on_event()

    def _log(self, returns: list[float], lengths: list[int]) -> None:
        """Under SB3's names, in the logger and in evaluations.npz."""
        self.last_mean_reward, successes = float(np.mean(returns)), self._is_success_buffer
        if self.log_path is not None:
            self.evaluations_timesteps.append(self.num_timesteps)
            self.evaluations_results.append(returns)
            self.evaluations_length.append(lengths)
            self.evaluations_successes += [successes] if successes else []
            arrays: dict[str, Any] = {"results": self.evaluations_results, "ep_lengths": self.evaluations_length}
            arrays |= {"successes": self.evaluations_successes} if successes else {}
            np.savez(self.log_path, timesteps=self.evaluations_timesteps, **arrays)
        if self.verbose:
            mean, spread = self.last_mean_reward, np.std(returns)
            print(f"Eval num_timesteps={self.num_timesteps}, episode_reward={mean:.2f} +/- {spread:.2f}")
        for name, values in ("mean_reward", returns), ("mean_ep_length", lengths), ("success_rate", successes):
            if values:
                self.logger.record(f"eval/{name}", float(np.mean(values)))
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)


def _play(
    model: Agent | Predictor,
    venv: VecEnv,
    episodes: int,
    deterministic: bool | None,
    render: bool,
    callback: StepCallback | None,
    warn: bool,
    prefers_model: bool = False,
) -> list[EpisodeResult]:
    venv = fitted(venv, model)
    with borrowed(model, venv), player_in(venv, model, deterministic, prefers_model) as player:
        loop = EpisodeLoop(player, venv, episodes)
        if warn and not loop.is_monitored:
            warnings.warn(
                "This env has no Monitor, so wrappers that change its rewards change the score.", stacklevel=3
            )
        for step in loop:
            if callback is not None:
                _call_for_each_env(callback, step, {"model": model, "env": venv, "episode_counts": loop.counts})
            if render:
                venv.render()
    return loop.results


def _call_for_each_env(callback: StepCallback, step: PlayedStep, names: dict[str, Any]) -> None:
    """With the local variables of SB3's loop."""
    obs, rewards, dones, infos = step.outcome
    names |= {"observations": step.before.obs, "actions": step.actions, "new_observations": obs, "rewards": rewards}
    names |= {"dones": dones, "infos": infos, "current_rewards": step.returns, "current_lengths": step.lengths}
    for row in np.flatnonzero(step.counted).tolist():
        callback(names | {"i": row, "reward": rewards[row], "done": dones[row], "info": infos[row]}, {})

"""Play fresh episodes with an agent."""

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.evaluation import evaluate
from recall_rl.base.arrays import count_rows
from recall_rl.config.layers import Config
from recall_rl.runs.environments import open_envs

# An agent that never reaches the end of an episode would otherwise play for ever.
MAX_EPISODE_STEPS = 10_000


def score_agent(
    agent: Agent,
    config: Config,
    episodes: int,
    seed: int,
    *,
    n_envs: int = 1,
    deterministic: bool = True,
    forget_every: int | None = None,
    max_steps: int = MAX_EPISODE_STEPS,
    watch: Callable[[VecEnv], None] | None = None,
    venv: VecEnv | None = None,
) -> dict[str, Any]:
    """The score as plain data. In a game, the other side moves at random.

    :param watch: Called before each action.
    :param venv: Open envs, to use in place of the config's.
    """
    with contextlib.ExitStack() as cleanup:
        if venv is None:
            venv = open_envs(config | {"seed": seed}, n_envs, max_steps)
            cleanup.callback(venv.close)
        check_fit(agent, venv, config["env"])
        venv.seed(seed)
        set_random_seed(seed)
        endings: list[dict[str, Any]] = []

        def note_ending(names: dict[str, Any], _: dict[str, Any]) -> None:
            if names["done"] and "episode" in names["info"]:
                endings.append(names["info"])

        player = _Observed(agent, forget_every, (lambda: watch(venv)) if watch else None)
        evaluate(player, venv, episodes, deterministic, callback=note_ending, warn=False)
    returns = np.array([info["episode"]["r"] for info in endings], np.float64)
    lengths = [int(info["episode"]["l"]) for info in endings]
    score = {
        "episodes": len(returns),
        "deterministic": deterministic,
        "forget_every": forget_every,
        **{f"{name}_return": float(getattr(returns, name)()) for name in ("mean", "std", "min", "max")},
        "mean_length": sum(lengths) / len(lengths),
        "cut_short": sum(info["episode"]["l"] == max_steps and bool(info["TimeLimit.truncated"]) for info in endings),
    }
    if results := Counter(info["game_result"] for info in endings if "game_result" in info):
        score |= {"wins": results["win"], "draws": results["draw"], "losses": results["loss"]}
    return score | {"returns": returns.tolist(), "lengths": lengths}


def check_fit(agent: Agent, venv: VecEnv, name: str) -> None:
    """Observations are checked as they come, but nothing else would notice the wrong kind of action."""
    own, theirs = agent._policy.actions, type(agent._policy.actions)(venv.action_space)
    if (own.continuous, tuple(own.branches)) != (theirs.continuous, tuple(theirs.branches)):
        raise ValueError(f"The agent acts in {own.space}, but {name} takes {venv.action_space}")


class _Observed(Agent):
    """Shows each step to a watcher, and clears the memory every `forget_every` steps of each episode."""

    def __init__(self, agent: Agent, forget_every: int | None, watch: Callable[[], None] | None) -> None:
        vars(self).update(vars(agent))
        self._forget_every, self._watch = forget_every, watch
        self._ages: np.ndarray | None = None  # [envs], steps since the memory was cleared

    def reset(self, rows: Any = None) -> None:
        super().reset(rows)
        if rows is None:
            self._ages = None
        elif self._ages is not None:
            self._ages[rows] = 0

    def act(self, obs: Any, action_masks: Any = None, deterministic: bool = True) -> Any:
        if self._watch is not None:
            self._watch()
        if self._forget_every is not None:
            if self._ages is None:
                self._ages = np.zeros(count_rows(obs), np.int64)
            self.reset(self._ages >= self._forget_every)
            self._ages += 1
        return super().act(obs, action_masks, deterministic)

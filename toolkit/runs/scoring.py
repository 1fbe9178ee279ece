"""Score an agent on fresh episodes."""

import contextlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.players import AgentPlayer
from recall_rl.agents.sb3.playing import fitted
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.config.layers import Config
from recall_rl.runs.env_names import is_engine
from recall_rl.runs.envs.building import Cut, Wrap, open_envs
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import MEAN_LENGTH
from recall_rl.runs.measures import mean_numbers
from recall_rl.runs.playing import Budget, Played, play

# An agent that never reaches the end of an episode would otherwise play for ever.
SHORTEST_CUT, USUAL_EPISODES_IN_A_CUT = 10_000, 10


def cut_for(usual_length: float) -> int:
    """Where to cut the episodes of an env that has no time limit of its own."""
    return max(SHORTEST_CUT, int(USUAL_EPISODES_IN_A_CUT * usual_length))


def cut_of(model: Path, max_steps: int | None = None) -> Cut:
    """The user's limit, or one from the most that the model's run says of how long an episode lasts."""
    lengths = [0.0]
    if run := RunFolder.around(model):
        with contextlib.suppress(ValueError):  # a log or summary that cannot be read does not stop the play
            lengths.append(run.read_config().get("memory_horizon") or 0)
            if (score := run.read_summary()["score"]) and not score.get("cut_short"):
                lengths.append(score.get("mean_length", 0))
            lengths += [row.get(MEAN_LENGTH, 0) for row in run.read_rows()]
    return Cut(max_steps or cut_for(max(lengths)), max_steps is not None)


def score_agent(
    agent: Agent,
    config: Config,
    episodes: int,
    seed: int,
    *,
    n_envs: int = 1,
    deterministic: bool = True,
    forget_every: int | None = None,
    cut: Cut | None = None,
    watch: Callable[[VecEnv, int], None] | None = None,
    wrap: Wrap | None = None,
) -> dict[str, Any]:
    """The score as plain data. In a game, the other side moves at random.

    :param watch: Called before each action, with the envs and the number of episodes so far.
    :param wrap: As in `open_envs`.
    """
    with contextlib.closing(open_envs(config | {"seed": seed}, n_envs, cut, wrap=wrap)) as opened:
        venv = fitted_to(agent, opened, config["env"])
        player = AgentPlayer(agent, deterministic, forget_every)
        watcher = None if watch is None else lambda count: watch(venv, count)
        played = play(player, venv, Budget(episodes, warms_up=is_engine(config["env"])), seed, watch=watcher)
    return score_of(played, deterministic, forget_every)


def score_of(played: Played, deterministic: bool = True, forget_every: int | None = None) -> dict[str, Any]:
    returns, lengths, infos = played.returns, played.lengths, [episode.info for episode in played.episodes]
    score = {
        "episodes": len(returns),
        "deterministic": deterministic,
        "forget_every": forget_every,
        **{f"{name}_return": float(getattr(returns, name)()) for name in ("mean", "std", "min", "max")},
        "mean_length": sum(lengths) / len(lengths),
        "reward_per_step": played.reward_per_step,
        "cut_short": played.cut_short,
    }
    if results := Counter(info["game_result"] for info in infos if "game_result" in info):
        score |= {"wins": results["win"], "draws": results["draw"], "losses": results["loss"]}
    numbers = mean_numbers(infos)
    return score | ({"info": numbers} if numbers else {}) | {"returns": returns.tolist(), "lengths": lengths}


def fitted_to(agent: Agent | BaseAlgorithm, venv: VecEnv, name: str) -> VecEnv:
    """Observations are checked as they come, but nothing else would notice the wrong kind of action."""
    venv = fitted(venv, agent)
    own, theirs = ActionSpec(agent.action_space), ActionSpec(venv.action_space)
    if (own.continuous, own.branches) != (theirs.continuous, theirs.branches):
        raise ValueError(f"The agent acts in {own.space}, but {name} takes {venv.action_space}")
    return venv

"""Reinforcement learning for agents that have to remember. Only the names in `__all__` are public.

Importing this package registers the test tasks. Everything that needs torch loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from recall_rl.envs import register_tasks

if TYPE_CHECKING:
    from recall_rl.agents.acting.agent import Agent
    from recall_rl.agents.cores.core import Core
    from recall_rl.agents.evaluation import EvalCallback, evaluate
    from recall_rl.agents.policies.memory import MemoryPolicy
    from recall_rl.agents.ppo.algorithm import RecurrentPPO
    from recall_rl.agents.replay.buffer import EpisodeReplayBuffer
    from recall_rl.builder import make
    from recall_rl.envs.godot.vec_env import GodotVecEnv
    from recall_rl.episodes.buffer import EpisodeBuffer
    from recall_rl.episodes.episode import Episode
    from recall_rl.wrappers.previous_reward import PreviousReward
    from recall_rl.wrappers.record_episodes import RecordEpisodes

__all__ = [
    "Agent",
    "Core",
    "Episode",
    "EpisodeBuffer",
    "EpisodeReplayBuffer",
    "EvalCallback",
    "GodotVecEnv",
    "MemoryPolicy",
    "PreviousReward",
    "RecordEpisodes",
    "RecurrentPPO",
    "evaluate",
    "make",
]

_MODULES = {
    "Agent": "agents.acting.agent",
    "Core": "agents.cores.core",
    "Episode": "episodes.episode",
    "EpisodeBuffer": "episodes.buffer",
    "EpisodeReplayBuffer": "agents.replay.buffer",
    "GodotVecEnv": "envs.godot.vec_env",
    "EvalCallback": "agents.evaluation",
    "MemoryPolicy": "agents.policies.memory",
    "PreviousReward": "wrappers.previous_reward",
    "RecordEpisodes": "wrappers.record_episodes",
    "RecurrentPPO": "agents.ppo.algorithm",
    "evaluate": "agents.evaluation",
    "make": "builder",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)


register_tasks()

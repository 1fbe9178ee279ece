"""Reinforcement learning for agents that have to remember. Only the names in `__all__` are public.

Importing this package registers the test tasks. Everything that needs torch loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from recall_rl.envs import register_tasks

if TYPE_CHECKING:
    from recall_rl.agents.replay.buffer import EpisodeReplayBuffer
    from recall_rl.episodes.buffer import EpisodeBuffer
    from recall_rl.episodes.episode import Episode
    from recall_rl.wrappers.previous_reward import PreviousReward
    from recall_rl.wrappers.record_episodes import RecordEpisodes

__all__ = [
    "Episode",
    "EpisodeBuffer",
    "EpisodeReplayBuffer",
    "PreviousReward",
    "RecordEpisodes",
]

_MODULES = {
    "Episode": "episodes.episode",
    "EpisodeBuffer": "episodes.buffer",
    "EpisodeReplayBuffer": "agents.replay.buffer",
    "PreviousReward": "wrappers.previous_reward",
    "RecordEpisodes": "wrappers.record_episodes",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)


register_tasks()

"""Reinforcement learning for agents that have to remember. Only the names in `__all__` are public.

Importing this package registers the test tasks. Everything that needs torch loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from recall_rl.envs import register_tasks

if TYPE_CHECKING:
    from recall_rl.agents.acting.agent import Agent
    from recall_rl.agents.checkpoints.errors import CheckpointError
    from recall_rl.agents.cores.core import Core
    from recall_rl.agents.imitation.cloning import Cloning
    from recall_rl.agents.imitation.recording import record
    from recall_rl.agents.sb3.checkpoint_callback import CheckpointCallback
    from recall_rl.agents.sb3.checkpoints.modules import get_modules
    from recall_rl.agents.sb3.checkpoints.opening import load
    from recall_rl.agents.sb3.checkpoints.saving import save
    from recall_rl.agents.sb3.evaluation import EvalCallback, evaluate
    from recall_rl.agents.sb3.policies.memory import MemoryPolicy
    from recall_rl.agents.sb3.ppo import RecurrentPPO
    from recall_rl.agents.sb3.replay_buffer import EpisodeReplayBuffer
    from recall_rl.agents.sb3.rewards.wrapper import RewardWrapper
    from recall_rl.agents.sb3.sac import RecurrentSAC
    from recall_rl.agents.teams.matches import play
    from recall_rl.agents.teams.training import train_teams
    from recall_rl.builder import make
    from recall_rl.diagnosis.examination import diagnose
    from recall_rl.diagnosis.report import Diagnosis
    from recall_rl.envs.godot.vec_env import GodotVecEnv
    from recall_rl.envs.unity.vec_env import UnityVecEnv
    from recall_rl.episodes.buffer import EpisodeBuffer
    from recall_rl.episodes.demos.read import read_demos
    from recall_rl.episodes.episode import Episode
    from recall_rl.runs.envs.single import make_env
    from recall_rl.trainer import train
    from recall_rl.wrappers.curriculum.wrapper import Curriculum
    from recall_rl.wrappers.games.self_play.vec_env import SelfPlay
    from recall_rl.wrappers.games.team import Team
    from recall_rl.wrappers.previous_reward import PreviousReward
    from recall_rl.wrappers.record_episodes import RecordEpisodes
    from recall_rl.wrappers.rewards.curiosity import Curiosity
    from recall_rl.wrappers.rewards.gail import GAIL
    from recall_rl.wrappers.rewards.novelty import EpisodicNovelty
    from recall_rl.wrappers.rewards.provider import RewardProvider
    from recall_rl.wrappers.rewards.rnd import RND

__all__ = [
    "GAIL",
    "RND",
    "Agent",
    "CheckpointCallback",
    "CheckpointError",
    "Cloning",
    "Core",
    "Curiosity",
    "Curriculum",
    "Diagnosis",
    "Episode",
    "EpisodeBuffer",
    "EpisodeReplayBuffer",
    "EpisodicNovelty",
    "EvalCallback",
    "GodotVecEnv",
    "MemoryPolicy",
    "PreviousReward",
    "RecordEpisodes",
    "RecurrentPPO",
    "RecurrentSAC",
    "RewardProvider",
    "RewardWrapper",
    "SelfPlay",
    "Team",
    "UnityVecEnv",
    "diagnose",
    "evaluate",
    "get_modules",
    "load",
    "make",
    "make_env",
    "play",
    "read_demos",
    "record",
    "save",
    "train",
    "train_teams",
]

_MODULES = {
    "Agent": "agents.acting.agent",
    "CheckpointCallback": "agents.sb3.checkpoint_callback",
    "CheckpointError": "agents.checkpoints.errors",
    "Cloning": "agents.imitation.cloning",
    "Core": "agents.cores.core",
    "Curiosity": "wrappers.rewards.curiosity",
    "Diagnosis": "diagnosis.report",
    "Curriculum": "wrappers.curriculum.wrapper",
    "Episode": "episodes.episode",
    "EpisodeBuffer": "episodes.buffer",
    "EpisodeReplayBuffer": "agents.sb3.replay_buffer",
    "EpisodicNovelty": "wrappers.rewards.novelty",
    "EvalCallback": "agents.sb3.evaluation",
    "GAIL": "wrappers.rewards.gail",
    "GodotVecEnv": "envs.godot.vec_env",
    "MemoryPolicy": "agents.sb3.policies.memory",
    "PreviousReward": "wrappers.previous_reward",
    "RND": "wrappers.rewards.rnd",
    "RecordEpisodes": "wrappers.record_episodes",
    "RecurrentPPO": "agents.sb3.ppo",
    "RecurrentSAC": "agents.sb3.sac",
    "RewardProvider": "wrappers.rewards.provider",
    "RewardWrapper": "agents.sb3.rewards.wrapper",
    "SelfPlay": "wrappers.games.self_play.vec_env",
    "Team": "wrappers.games.team",
    "UnityVecEnv": "envs.unity.vec_env",
    "diagnose": "diagnosis.examination",
    "evaluate": "agents.sb3.evaluation",
    "get_modules": "agents.sb3.checkpoints.modules",
    "load": "agents.sb3.checkpoints.opening",
    "make": "builder",
    "make_env": "runs.envs.single",
    "play": "agents.teams.matches",
    "read_demos": "episodes.demos.read",
    "record": "agents.imitation.recording",
    "save": "agents.sb3.checkpoints.saving",
    "train": "trainer",
    "train_teams": "agents.teams.training",
}


def _public(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


if not TYPE_CHECKING:  # or a type checker would accept any name
    __getattr__ = _public


def __dir__() -> list[str]:
    return list(__all__)


register_tasks()

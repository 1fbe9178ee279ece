"""What a run does with demonstrations. They may be private, so only its checkpoints hold their rows."""

from pathlib import Path
from typing import Any

from recall_rl.agents.checkpoints.manifest import read_manifest
from recall_rl.agents.sb3.checkpoints.saving import save_model
from recall_rl.config.layers import Config
from recall_rl.episodes.buffer import EpisodeBuffer
from recall_rl.episodes.demos.read import read_demos
from recall_rl.runs.files.folder import RunFolder
from recall_rl.wrappers.rewards.demonstrations import withheld
from recall_rl.wrappers.rewards.gail import GAIL

WITHHOLDS = "withholds_demos"  # in a file's note


def demos_of(config: Config, given: EpisodeBuffer | None) -> EpisodeBuffer | None:
    if "demos" in config:
        return read_demos(config["demos"], **config.get("demo_columns", {}))
    if "demo_columns" in config:
        raise ValueError("demo_columns names the columns of the file that demos names, and there is none")
    return given


def describe_demos(demos: EpisodeBuffer) -> str:
    has_rewards = any(episode.rewards.any() for episode in demos.episodes.values())
    amount = f"{demos.summary()['env_steps']:,} logged steps in {len(demos):,} episodes"
    return f"Learning from {amount}, {'with' if has_rewards else 'which have no'} rewards, before the first in the env."


def holds_demos(model: Any) -> bool:
    return bool(_users(model)) or getattr(getattr(model, "replay_buffer", None), "logged", 0) > 0


def save_to_share(model: Any, path: Path, note: dict[str, Any]) -> None:
    """Without the replay buffer, or any row of the demonstrations."""
    with withheld(_users(model)):
        save_model(model, path, note=note | ({WITHHOLDS: True} if holds_demos(model) else {}))


def resumable(folder: RunFolder) -> list[Path]:
    """Newest first. A model.zip without the demonstrations has a whole twin among the checkpoints."""
    paths = folder.models()
    if folder.model in paths[:-1]:
        try:
            is_partial = WITHHOLDS in ((read_manifest(folder.model) or {}).get("note") or {})
        except ValueError:  # whoever loads it says what is wrong
            return paths
        return sorted(paths, key=lambda path: is_partial and path == folder.model)
    return paths


def _users(model: Any) -> list[Any]:
    wrapped = model.env.providers if model.env is not None and hasattr(model.env, "providers") else ()
    users = [one for one in (*(getattr(model, "reward_providers", None) or ()), *wrapped) if isinstance(one, GAIL)]
    return list(dict.fromkeys(filter(None, [*users, getattr(model, "cloning", None)])))

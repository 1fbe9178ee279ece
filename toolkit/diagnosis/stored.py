"""What a run's files say, beside its log."""

import contextlib
from pathlib import Path

import gymnasium as gym

from recall_rl.agents.checkpoints.errors import CheckpointError
from recall_rl.agents.checkpoints.manifest import read_manifest
from recall_rl.config.layers import Config
from recall_rl.runs.files.folder import RunFolder


def threshold_of(config: Config) -> float | None:
    """The registered one. Other arguments may make it another task, to which that does not apply."""
    spec = gym.registry.get(config["env"].rpartition(":")[2])
    if spec is None or any(spec.kwargs.get(key, ...) != value for key, value in config.get("env_kwargs", {}).items()):
        return None
    return spec.reward_threshold


def best_checkpoint(folder: RunFolder) -> str | None:
    if folder.best_model.is_file():
        return str(folder.best_model)
    scores: dict[Path, float] = {}
    for path in folder.saved_checkpoints():
        with contextlib.suppress(CheckpointError):
            if (score := ((read_manifest(path) or {}).get("note") or {}).get("mean_return")) is not None:
                scores[path] = score
    return str(max(scores, key=scores.__getitem__)) if scores else None

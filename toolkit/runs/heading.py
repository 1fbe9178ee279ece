"""What a run says as it starts: the settings that were chosen for it."""

import math
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from recall_rl.agents.learners.ppo.growth import count_rollouts, largest_growth
from recall_rl.config.layers import Config
from recall_rl.runs.env_names import algo_label
from recall_rl.runs.files.folder import RunFolder


def heading(folder: RunFolder, config: Config, model: Any) -> list[str]:
    core, workers = getattr(model.policy, "core", None), config.get("workers", 1)
    network = f"core {getattr(core, '__name__', core)}" if isinstance(core, str | type) else type(model.policy).__name__
    envs = f"{workers} workers of " * (workers > 1) + f"{model.n_envs} env(s)"
    settings = f"{algo_label(config['algo'])}, {network}, {envs}, seed {config['seed']}"
    start = f"from step {model.num_timesteps:,} to" if model.num_timesteps else "for"
    choices = [f"horizon {config['memory_horizon']:,}"] if config.get("memory_horizon") else []
    choices += [f"discount {model.gamma:.6g}"] if getattr(model, "gamma", None) else []
    choices += _pace(model, config["steps"], model.n_envs * workers)
    chosen = f"Chosen: {', '.join(choices)}. " if choices else ""
    path = f"It computes in {model.compute_path()}." if hasattr(model, "compute_path") else ""
    title = f"Training on {config['env']} ({settings}) {start} {config['steps']:,} steps in {folder.name}"
    return [title, chosen + path]


def _pace(model: Any, steps: int, n_envs: int) -> list[str]:
    """The rollout, and how many of those or of gradient steps there are in `steps`, as far as that is known."""
    if isinstance(model, OnPolicyAlgorithm):
        sizes = steps, model.n_steps * n_envs, getattr(model, "rollout_growth", 1)
        grown = f" to {model.n_steps * largest_growth(*sizes):,}" * (largest_growth(*sizes) > 1)
        rollout, updates = f"{model.n_steps:,}{grown} steps", count_rollouts(*sizes)
    elif isinstance(model, OffPolicyAlgorithm):
        frequency, unit = model.train_freq  # type: ignore[misc]
        rollout, size = f"{frequency:,} {TrainFrequencyUnit(unit).value}{'s' * (frequency > 1)}", frequency * n_envs
        if unit != TrainFrequencyUnit.STEP:
            return [f"rollout {n_envs} x {rollout}"]
        each = size if model.gradient_steps < 0 else model.gradient_steps
        updates = each * max(0, math.ceil(steps / size) - int(model.learning_starts) // size)
    else:
        return []
    return [f"rollout {n_envs} x {rollout}", f"{updates:,} update{'s' * (updates != 1)}"]

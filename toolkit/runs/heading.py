"""What a run says as it starts: the settings that were chosen for it."""

import math
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from recall_rl.agents.learners.ppo.growth import count_rollouts, largest_growth
from recall_rl.config.layers import Config
from recall_rl.runs.files.folder import RunFolder


def heading(folder: RunFolder, config: Config, model: Any) -> list[str]:
    core = getattr(model.policy, "core", None)
    network = type(model.policy).__name__ if core is None else f"core {getattr(core, '__name__', core)}"
    workers = f"{model.peers.count} workers of " if model.peers.count > 1 else ""
    settings = f"{config['algo'].upper()}, {network}, {workers}{model.n_envs} env(s), seed {config['seed']}"
    start = f"from step {model.num_timesteps:,} to" if model.num_timesteps else "for"
    choices = [f"horizon {config['memory_horizon']:,}"] if config.get("memory_horizon") else []
    choices += [f"discount {model.gamma:.6g}", f"rollout {_rollout(model, config['steps'])}"]
    if (updates := count_updates(model, config["steps"])) is not None:
        choices.append(f"{updates:,} update{'s' * (updates != 1)}")
    return [
        f"Training on {config['env']} ({settings}) {start} {config['steps']:,} steps in {folder.name}",
        f"Chosen: {', '.join(choices)}. It computes in {model.compute_path()}.",
    ]


def count_updates(model: Any, steps: int) -> int | None:
    """PPO's rollouts or SAC's gradient steps within `steps`. None if that depends on the episodes."""
    if not isinstance(model, OffPolicyAlgorithm):
        return count_rollouts(steps, model.n_steps * model.n_envs * model.peers.count, model.rollout_growth)
    frequency, unit = model.train_freq  # type: ignore[misc]
    if unit != TrainFrequencyUnit.STEP:
        return None
    rollout = frequency * model.n_envs
    each = rollout if model.gradient_steps < 0 else model.gradient_steps
    return each * max(0, math.ceil(steps / rollout) - model.learning_starts // rollout)


def _rollout(model: Any, steps: int) -> str:
    if not isinstance(model, OffPolicyAlgorithm):
        n_envs = model.n_envs * model.peers.count
        growth = largest_growth(steps, model.n_steps * n_envs, model.rollout_growth)
        grown = f" to {model.n_steps * growth:,}" * (growth > 1)
        return f"{n_envs} x {model.n_steps:,}{grown} steps"
    frequency, unit = model.train_freq  # type: ignore[misc]
    return f"{model.n_envs} x {frequency:,} {TrainFrequencyUnit(unit).value}{'s' * (frequency > 1)}"

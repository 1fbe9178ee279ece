"""What `make` chose and why, in sentences."""

from typing import Any

from recall_rl.presets.horizon import Horizon

_SOURCES = {
    "stated": "as memory_horizon says",
    "limit": "from the env's time limit",
    "probe": "from the longest of a few random episodes",
    "endless": "since no random episode ended",
}
_FEATURES = {
    "previous_action": "the memory sees what the agent did",
    "adaptive_credit": "the run picks the actor's discount and lambda from its data",
    "novelty_bonus": "unfamiliar observations are rewarded while episodes pass with no sign of the task's reward",
    "barrier_ratio": "no choice of action dies out early",
    "full_rate_width": "layers of the heads with more inputs learn more slowly, so that they fit less noise",
    "center_values": "the critic's offset is corrected after each rollout",
    "rollout_growth": "rollouts and minibatches grow as the run goes on, so that faint signals show through the noise",
}


def explain(settings: dict[str, Any], given: set[str], horizon: Horizon, n_envs: int, preset: str | None) -> list[str]:
    """`given` names the user's own settings, and `preset` the env id if it has one."""
    flat = settings | settings["policy_kwargs"]

    def listed(*names: str) -> str:
        return ", ".join(f"{name}={flat[name]}{' (yours)' * (name in given)}" for name in names if name in flat)

    windows = "windows span the horizon if they can, so that a gradient reaches what had to be remembered"
    if horizon.is_dense and flat["sequence_length"] != horizon.steps:
        windows = "episodes are long and rewards frequent, so short windows give more updates"
    if horizon.has_step_cost and "n_epochs" in settings:
        windows += "; but each step costs the same and only endings differ, so the default is plain PPO"
    if horizon.is_sparse and "n_epochs" in settings:
        windows += "; a rollout holds few episodes, so the default is plain PPO"
    pace = "n_steps" if "n_epochs" in settings else "train_freq"
    lines = [
        f"Settings: the preset for {preset}." if preset else "Settings: the default, fitted to this env.",
        f"Horizon: {horizon.steps:,} steps, {_SOURCES[horizon.source]}.",
        f"Updates: n_envs={n_envs}, {listed(pace, 'sequence_length', 'batch_size', 'gamma')}; {windows}.",
    ]
    if "core" in flat:
        why = "; a linear core stores and a GRU computes" if flat["core"] == "dual" else ""
        lines.append(f"Memory: {listed('core', 'memory_size')}{why}.")
    is_on = flat | {"rollout_growth": flat.get("rollout_growth", 1) != 1}
    return lines + [f"{listed(name)}: {why}." for name, why in _FEATURES.items() if is_on.get(name)]

"""What `make` chose and why, in sentences."""

from typing import Any

_FEATURES = {
    "previous_action": "the memory sees what the agent did",
    "adaptive_credit": "the run picks the actor's discount and lambda from its data",
    "novelty_bonus": "unfamiliar observations are rewarded while episodes pass with no sign of the task's reward",
    "barrier_ratio": "no choice of action dies out early",
    "focus_entropy": "exploration counts most at the steps that matter",
    "full_rate_width": "layers of the heads with more inputs learn more slowly, so that they fit less noise",
    "center_values": "the critic's offset is corrected after each rollout",
}


def explain(settings: dict[str, Any], given: set[str], n_envs: int, sees_frames: bool) -> list[str]:
    """`given` names the user's own settings."""
    flat = settings | settings["policy_kwargs"]

    def listed(*names: str) -> str:
        return ", ".join(f"{name}={flat[name]}{' (yours)' * (name in given)}" for name in names if name in flat)

    pace = "n_steps" if "n_epochs" in settings else "train_freq"
    lines = [
        f"Settings: the default{' for frames' * sees_frames}.",
        f"Updates: n_envs={n_envs}, {listed(pace, 'sequence_length', 'batch_size', 'gamma', 'learning_rate')}.",
    ]
    if settings["adaptive"]:
        lines.append(f"From there on, these follow the run's episodes: {', '.join(settings['adaptive'])}.")
    if "core" in flat:
        why = "; a linear core stores and a GRU computes" if flat["core"] == "dual" else ""
        lines.append(f"Memory: {listed('core', 'memory_size')}{why}.")
    return lines + [f"{listed(name)}: {why}." for name, why in _FEATURES.items() if flat.get(name)]

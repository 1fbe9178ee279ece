"""Small tasks with known answers."""

import gymnasium as gym

# One task for each kind of difficulty, by its module.
SUITE = {
    "sequences": ("Parity", "Lookup", "Tally"),
    "feedback": ("Bandit", "RuleSwitch", "Beacon"),
    "journeys": ("KeyDoor", "Homing", "Lock"),
}


def register_tasks() -> None:
    gym.register("Simple1D-v0", "recall_rl.envs.line:Simple1D", reward_threshold=0.99, max_episode_steps=500)
    gym.register("Memory1D-v0", "recall_rl.envs.line:Memory1D", reward_threshold=0.99, max_episode_steps=500)
    gym.register("MemoryCue-v0", "recall_rl.envs.cue:MemoryCue", reward_threshold=0.95)
    for module, names in SUITE.items():
        for name in names:  # in a namespace, as a user's own task may well have such a name
            gym.register(f"recall/{name}-v0", f"recall_rl.envs.{module}:{name}")

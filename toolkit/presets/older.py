"""What `make` takes from the agent that `init_path` names: its network, whatever the default would be."""

import inspect
from typing import Any

from recall_rl.agents.checkpoints.errors import CheckpointError
from recall_rl.agents.checkpoints.manifest import Location, read_manifest
from recall_rl.agents.checkpoints.trees import TAG
from recall_rl.agents.learners.registry import LEARNERS
from recall_rl.agents.sb3.checkpoints.parameters import spaces_in
from recall_rl.presets.settings import slots_of

NETWORK = "core memory_size n_lstm_layers shared_lstm enable_critic_lstm previous_action slots".split()  # noqa: SIM905
NETWORK += "net_arch activation_fn n_critics share_features_extractor width previous_step".split()  # noqa: SIM905


def algo_of(path: Location | None, otherwise: str = "ppo") -> str:
    """The learner that wrote the file."""
    saved = ((path and read_manifest(path)) or {}).get("base_algorithm", "").partition(":")[2]
    return next((name for name, place in LEARNERS.items() if place.endswith(f":{saved}")), otherwise)


def network_of(path: Location, constructor: Any, algo: str | None) -> dict[str, Any]:
    """The arguments of a policy's or a learner's `constructor` that decide the shapes of its weights."""
    settings = (read_manifest(path) or {}).get("settings", {})
    if algo and (saved := algo_of(path, algo)) != algo:
        raise CheckpointError(f"Cannot start {algo} from {path}, which holds a {saved} agent. Leave the algo unset.")
    if algo_of(path) != algo or settings.get("policy", "MemoryPolicy") != "MemoryPolicy" or not settings:
        return {}
    parameters = inspect.signature(constructor).parameters
    stored = {name: one.default for name, one in parameters.items()} | (settings.get("policy_kwargs") or settings)
    if isinstance(activation := stored.get("activation_fn"), dict):
        stored["activation_fn"] = activation.get("name", "").rpartition(":")[2]
    names = [*NETWORK, *["memory_horizon"] * (stored.get("core") == "attention")]
    if stored.get("slots") is True and (spaces := spaces_in(path)):  # other spaces may match in another way
        match = slots_of(settings, *spaces)
        stored["slots"] = False if match is None else True if match.parts else {}
    return {name: stored[name] for name in names if name in stored and TAG not in str(stored[name])}

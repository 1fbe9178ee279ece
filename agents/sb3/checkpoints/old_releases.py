"""What earlier releases of SB3 wrote, in the form that today's takes."""

from typing import Any

import numpy as np
import torch

from recall_rl.agents.checkpoints.archive import read_tree
from recall_rl.agents.checkpoints.manifest import Source
from recall_rl.agents.checkpoints.trees import plain_dtype

_SHARED, _EXTRACTOR = "mlp_extractor.shared_net.", "features_extractor."
_BRANCHES = "mlp_extractor.policy_net.", "mlp_extractor.value_net."
_NO_LONGER_SAVED = "remove_time_limit_termination", "actor", "ent_coef_optimizer"


class _Dtype:
    def __init__(self, name: str, *_: object) -> None:
        self.name = name

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


def _number(dtype: _Dtype, content: bytes) -> float:
    return np.frombuffer(content, plain_dtype(dtype.name).newbyteorder(dtype.order)).item()


# In earlier releases a schedule's NumPy number went into the optimiser's state as it was. These read it as a plain one.
_NUMPY_STAND_INS: list[Any] = [
    (_Dtype, "numpy.dtype"),
    (_number, "numpy.core.multiarray.scalar"),
    (_number, "numpy._core.multiarray.scalar"),
]


def read_state(source: Source, entry: str) -> Any:
    """A module's entry, whoever wrote the zip."""
    if entry == "pytorch_variables.pth" and "tensors.pth" in source.entries:  # its name before 0.10
        entry = "tensors.pth"
    with torch.serialization.safe_globals(_NUMPY_STAND_INS):
        state = read_tree(source, entry)
    return _current_weights(state) if source.manifest is None and entry == "policy.pth" else state


def current_data(data: dict[str, Any]) -> dict[str, Any]:
    data = {name: value for name, value in data.items() if name not in _NO_LONGER_SAVED}
    for name in "replay_buffer_kwargs", "rollout_buffer_kwargs", "policy_kwargs":
        if name in data:
            data[name] = dict(data[name] or {})
    if (episodes := data.pop("n_episodes_rollout", 0)) > 0:  # before 1.0
        data["train_freq"] = episodes, "episode"
    for name in "online_sampling", "max_episode_length":  # HER's, before 1.8
        data.get("replay_buffer_kwargs", {}).pop(name, None)
    options = data.get("policy_kwargs", {})
    options.pop("device", None)
    if options.get("sde_net_arch") is None:
        options.pop("sde_net_arch", None)
    layers = options.get("net_arch")
    if isinstance(layers, list) and layers and isinstance(layers[-1], dict):  # before 1.8: shared layers, then a dict
        options["net_arch"] = {branch: [*layers[:-1], *layers[-1].get(branch, ())] for branch in ("pi", "vf")}
    return data


def _current_weights(state: dict[str, Any]) -> dict[str, Any]:
    """A policy's state dict. It computes what it did."""
    if state.keys() <= {"action_net.weight", "action_net.bias"}:  # ARS's one layer was not always in a Sequential
        return {name.replace(".", ".0."): tensor for name, tensor in state.items()}
    if "value_net.weight" not in state:
        return state
    state = dict(state)
    if not any(name.startswith(f"pi_{_EXTRACTOR}") for name in state):  # since 1.7 it goes by three names
        shared = {name: tensor for name, tensor in state.items() if name.startswith(_EXTRACTOR)}
        state |= {f"{side}_{name}": tensor for name, tensor in shared.items() for side in ("pi", "vf")}
    # Before 1.8, actor and critic could share their first layers. Now each gets a copy.
    depth = sum(name.startswith(_SHARED) for name in state)  # a weight and a bias, or a layer and an activation
    if not depth:
        return state
    moved: dict[str, Any] = {}
    for name, tensor in state.items():
        if name.startswith(_SHARED):
            moved |= {branch + name.removeprefix(_SHARED): tensor for branch in _BRANCHES}
        elif name.startswith(_BRANCHES):
            branch, index, kind = name.rsplit(".", 2)
            moved[f"{branch}.{int(index) + depth}.{kind}"] = tensor
        else:
            moved[name] = tensor
    return moved

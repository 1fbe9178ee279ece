"""Read the zips that SB3 has written since its release 1.6, in the form that today's takes."""

import base64
from collections.abc import Mapping
from typing import Any

import cloudpickle
import numpy as np
import sb3_contrib
import stable_baselines3
import torch

from recall_rl.agents.checkpoints.archive import read_tree
from recall_rl.agents.checkpoints.classes import OWN, package_of
from recall_rl.agents.checkpoints.errors import CheckpointError, NeedsCode
from recall_rl.agents.checkpoints.manifest import Source
from recall_rl.agents.checkpoints.trees import plain_dtype
from recall_rl.agents.sb3.checkpoints import modules, providers, unpickle

_UNUSED = {*modules.DERIVED[1:], "_last_lstm_states", "remove_time_limit_termination", "actor", "ent_coef_optimizer"}
_SHARED, _BRANCHES = "mlp_extractor.shared_net.", ("mlp_extractor.policy_net.", "mlp_extractor.value_net.")


def unpickled(entry: object, name: str, custom_objects: Mapping[str, object] = {}, trusted: bool = False) -> Any:
    """An entry of `data`. Even a trusted pickle is run only if need be: it may name `gym`, or another Python's code."""
    if not (isinstance(entry, dict) and ":serialized:" in entry):
        return entry
    content = base64.b64decode(entry[":serialized:"])
    try:
        return unpickle.read_pickle(content, name, custom_objects)
    except Exception:
        if not trusted:
            raise
    return cloudpickle.loads(content)


def read_data(source: Source, custom_objects: Mapping[str, object], trusted: bool) -> dict[str, Any]:
    data = source.json("data")
    if not isinstance(data, dict) or not {"policy_class", *modules.SPACES} <= data.keys() | custom_objects.keys():
        raise CheckpointError("its 'data' entry is not that of an SB3 model")
    skipped = {*_UNUSED, *custom_objects, *["weights"] * ("n_delta" in data)}  # ARS keeps a second copy of its policy
    values, refused = dict(custom_objects), {}
    for name in [name for name in data if name not in skipped]:
        try:
            values[name] = unpickled(data[name], name, custom_objects, trusted)
        except MemoryError:
            raise
        except Exception as error:
            refused[name] = error
    if "learning_rate" in {*refused, *custom_objects} or isinstance(refused.get("lr_schedule"), NeedsCode):
        refused.pop("lr_schedule", None)  # it is made anew from learning_rate
    if refused:
        causes = "; ".join(f"{name!r} ({error!s:.200})" for name, error in refused.items())
        problem, other_way = ("cannot be unpickled", "") if trusted else ("could run code", ", or pass trusted=True")
        advice = f"Replace them with custom_objects={{{', '.join(f'{name!r}: ...' for name in refused)}}}{other_way}."
        raise NeedsCode(f"SB3 wrote it, and these entries of its 'data' {problem}: {causes}. {advice}")
    for name in values.keys() & {"replay_buffer_kwargs", "rollout_buffer_kwargs", "policy_kwargs"}:
        gone = "online_sampling", "max_episode_length", "sde_net_arch", "device"  # since 1.8
        values[name] = {key: value for key, value in dict(values[name] or {}).items() if key not in gone}  # type: ignore[call-overload]
    options: Any = values.get("policy_kwargs", {})
    if isinstance(layers := options.get("net_arch"), list) and layers and isinstance(layers[-1], dict):  # before 1.8
        options["net_arch"] = {branch: [*layers[:-1], *layers[-1].get(branch, ())] for branch in ("pi", "vf")}
    return values


def guess_algorithm(data: dict[str, Any]) -> str:
    """SB3 does not record it. It is the one with the nearest kind of policy, and the most of these settings."""

    def likeness(algorithm: Any) -> tuple[int, int]:
        bases = [own for own in algorithm.policy_aliases.values() if issubclass(data["policy_class"], own)]
        return max((len(own.__mro__) for own in bases), default=0), len(data.keys() & modules.setting_names(algorithm))

    offered = [getattr(package, name) for package in (stable_baselines3, sb3_contrib) for name in package.__all__]
    best = max((one for one in offered if hasattr(one, "policy_aliases")), key=likeness)
    if likeness(best)[1] < len(modules.setting_names(best)) / 2:
        raise NeedsCode("SB3 wrote it, and its algorithm is not one of SB3's. Pass custom_objects={'algorithm': ...}.")
    if issubclass(best, stable_baselines3.TD3):
        is_ddpg = (data.get("policy_delay"), data.get("target_noise_clip")) == (1, 0)
        return f"stable_baselines3:{'DDPG' if is_ddpg else 'TD3'}"
    # Recall's RecurrentPPO takes sb3-contrib's place, unless it would weigh the zip's providers in another way.
    is_taken_over = best is sb3_contrib.RecurrentPPO and providers.ENTRY not in data
    return f"{OWN if is_taken_over else package_of(best)}:{best.__name__}"


class _Dtype:
    """A schedule's NumPy number once went into the optimiser's state as it was. This reads it as a plain one."""

    def __init__(self, name: str, *_: object) -> None:
        self.name = name

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]

    def number(self, content: bytes) -> float:
        return np.frombuffer(content, plain_dtype(self.name).newbyteorder(self.order)).item()


def read_state(source: Source, entry: str) -> Any:
    """A module's entry, whoever wrote the zip."""
    scalars: list[Any] = [(_Dtype.number, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    with torch.serialization.safe_globals([(_Dtype, "numpy.dtype"), *scalars]):
        state = read_tree(source, entry)
    return _current_weights(state) if source.manifest is None and entry == "policy.pth" else state


def _current_weights(state: dict[str, Any]) -> dict[str, Any]:
    """A policy's state dict. It computes what it did."""
    if state.keys() <= {"action_net.weight", "action_net.bias"}:  # ARS's one layer was not always in a Sequential
        return {name.replace(".", ".0."): tensor for name, tensor in state.items()}
    # Before 1.8, actor and critic could share their first layers. Now each gets a copy.
    moved: dict[str, torch.Tensor] = {}
    depth = sum(name.startswith(_SHARED) for name in state)  # a weight and a bias; a layer and an activation
    for name, tensor in state.items():
        names = [name]
        if name.startswith(_SHARED):
            names = [branch + name.removeprefix(_SHARED) for branch in _BRANCHES]
        elif depth and name.startswith(_BRANCHES):
            branch, index, kind = name.rsplit(".", 2)
            names = [f"{branch}.{int(index) + depth}.{kind}"]
        elif name.startswith("features_extractor.") and "value_net.weight" in state:  # since 1.7 it has three names
            names += [alias for alias in (f"pi_{name}", f"vf_{name}") if alias not in state]
        moved |= dict.fromkeys(names, tensor)
    return moved

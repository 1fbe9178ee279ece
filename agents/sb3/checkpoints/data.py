"""SB3's `data` entry. Recall writes it for stock loaders, and for the objects that only a pickle can hold."""

import base64
import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import cloudpickle
from sb3_contrib import ppo_recurrent
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import data_to_json

from recall_rl.agents.checkpoints.classes import OWN, package_of
from recall_rl.agents.checkpoints.errors import Refusal
from recall_rl.agents.checkpoints.manifest import Source
from recall_rl.agents.checkpoints.records import TableSchedule
from recall_rl.agents.checkpoints.trees import leaves
from recall_rl.agents.sb3.checkpoints.attributes import DERIVED, SPACES, attribute_of
from recall_rl.agents.sb3.checkpoints.old_releases import current_data
from recall_rl.agents.sb3.checkpoints.providers import ENTRY
from recall_rl.agents.sb3.checkpoints.unpickle import HoldsCode, read_pickle
from recall_rl.wrappers.rewards.provider import Configurable

_PICKLE = ":serialized:"
# SB3 does not record the algorithm. The first of these marks that is a base of the policy, or a key, tells it.
_MARKS: dict[type | str, str] = {
    RecurrentActorCriticPolicy: "recall_rl:RecurrentPPO",
    MaskableActorCriticPolicy: "sb3_contrib:MaskablePPO",
    "cg_max_steps": "sb3_contrib:TRPO",
    "n_delta": "sb3_contrib:ARS",
    "top_quantiles_to_drop_per_net": "sb3_contrib:TQC",
    "n_quantiles": "sb3_contrib:QRDQN",
    "exploration_fraction": "stable_baselines3:DQN",
    "target_policy_noise": "stable_baselines3:TD3",
    "target_update_interval": "stable_baselines3:SAC",
    "target_entropy": "sb3_contrib:CrossQ",
    "clip_range": "stable_baselines3:PPO",
    "vf_coef": "stable_baselines3:A2C",
}


def data_of(model: BaseAlgorithm, values: dict[str, object]) -> dict[str, object]:
    """What cannot be pickled is left out, since that is no reason to lose a checkpoint."""
    policy = model.policy_class
    if isinstance(model, ppo_recurrent.RecurrentPPO) and package_of(policy) == OWN:
        policy = getattr(ppo_recurrent, policy.__name__, policy)  # which opens where Recall is not installed
    values = {"verbose": 0} | {attribute_of(name): value for name, value in values.items()}
    values |= {name: getattr(model, name) for name in (*SPACES, "n_envs")} | {"_last_obs": None, "policy_class": policy}
    data: dict[str, object] = {}
    for name, value in values.items():
        try:
            if not any(isinstance(leaf, Configurable) for leaf in leaves(value)):
                data |= json.loads(data_to_json({name: value}))
        except Exception:
            if name.startswith(("learning_rate", "clip_range")) and (table := TableSchedule.of(value)):
                data |= json.loads(data_to_json({name: table}))
    return data


def unpickled(source: Source, names: Iterable[str]) -> dict[str, Any]:
    """Those of the names that a checkpoint has a working pickle of. This runs the file's code."""
    data, values = source.json("data"), {}
    for name in names:
        with contextlib.suppress(Exception):
            values[name] = _value(data[attribute_of(name)], name, {}, trusted=True)
    return values


def read_entries(source: Source, *names: str) -> list[Any]:
    """Without running code. None for one that the zip lacks."""
    data = source.json("data")
    return [_value(data.get(name), name, {}, trusted=False) for name in names]


def read_data(source: Source, custom_objects: Mapping[str, object], trusted: bool) -> dict[str, Any]:
    """Of a zip that SB3 wrote."""
    data = source.json("data")
    if not isinstance(data, dict) or not {"policy_class", *SPACES} <= data.keys() | custom_objects.keys():
        raise Refusal("its 'data' entry is not that of an SB3 model")
    skipped = {*DERIVED, "_last_lstm_states"} - {"lr_schedule"} | {*custom_objects}  # new episodes start
    if "n_delta" in data:  # ARS keeps a second copy of its policy
        skipped.add("weights")
    values, refused = dict(custom_objects), {}
    for name in [name for name in data if name not in skipped]:
        try:
            values[name] = _value(data[name], name, custom_objects, trusted)
        except MemoryError:
            raise
        except Exception as error:
            refused[name] = error
    if "learning_rate" in {*refused, *custom_objects} or isinstance(refused.get("lr_schedule"), HoldsCode):
        refused.pop("lr_schedule", None)  # it is made anew from learning_rate
    if refused:
        causes = "; ".join(f"{name!r} ({error!s:.200})" for name, error in refused.items())
        problem = "could not be unpickled" if trusted else "could run code"
        raise Refusal(
            f"SB3 wrote it, and these entries of its 'data' {problem}: {causes}. Replace them with custom_objects="
            f"{{{', '.join(f'{name!r}: ...' for name in refused)}}}"
            + ("." if trusted else " or, if you trust the file, pass trusted=True.")
        )
    return current_data(values)


def _value(entry: object, name: str, custom_objects: Mapping[str, object], trusted: bool) -> object:
    """Even a trusted pickle is run only if need be: it may name `gym`, or hold bytecode of another Python."""
    if not (isinstance(entry, dict) and _PICKLE in entry):
        return entry
    content = base64.b64decode(entry[_PICKLE])
    try:
        return read_pickle(content, name, custom_objects)
    except Exception:
        if not trusted:
            raise
    return cloudpickle.loads(content)


def guess_algorithm(data: dict[str, Any]) -> str:
    if ENTRY in data and issubclass(data["policy_class"], RecurrentActorCriticPolicy):
        return "sb3_contrib:RecurrentPPO"  # Recall's would weigh its providers in another way
    for mark, name in _MARKS.items():
        if mark in data or mark in data["policy_class"].__mro__:
            is_ddpg = name.endswith("TD3") and (data.get("policy_delay"), data.get("target_noise_clip")) == (1, 0)
            return "stable_baselines3:DDPG" if is_ddpg else name
    raise Refusal("SB3 wrote it, and its algorithm is not one of SB3's. Pass custom_objects={'algorithm': ...}.")

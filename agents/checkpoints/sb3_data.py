"""SB3's `data` entry. Recall writes it for stock loaders, and reads it only from zips that SB3 wrote."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import cloudpickle
from sb3_contrib import ppo_recurrent
from stable_baselines3.common.save_util import data_to_json

from recall_rl.agents.checkpoints.attributes import DERIVED, SPACES, attribute_of
from recall_rl.agents.checkpoints.classes import OWN, configured_bases, package_of
from recall_rl.agents.checkpoints.closures import HoldsCode
from recall_rl.agents.checkpoints.errors import Refusal
from recall_rl.agents.checkpoints.manifest import Source
from recall_rl.agents.checkpoints.records import TableSchedule
from recall_rl.agents.checkpoints.sb3_releases import current_data
from recall_rl.agents.checkpoints.trees import leaves
from recall_rl.agents.checkpoints.unpickle import read_pickle

PICKLE = ":serialized:"
_LSTM_POLICIES = "MlpLstmPolicy", "CnnLstmPolicy", "MultiInputLstmPolicy"
# SB3 does not record the algorithm. The first of these whose mark is in the policy's module or among the keys is it.
_MARKS = (
    ("lstm_policy", "recall_rl:RecurrentPPO"),
    ("maskable_policy", "sb3_contrib:MaskablePPO"),
    ("cg_max_steps", "sb3_contrib:TRPO"),
    ("n_delta", "sb3_contrib:ARS"),
    ("top_quantiles_to_drop_per_net", "sb3_contrib:TQC"),
    ("n_quantiles", "sb3_contrib:QRDQN"),
    ("exploration_fraction", "stable_baselines3:DQN"),
    ("target_policy_noise", "stable_baselines3:TD3"),
    ("target_update_interval", "stable_baselines3:SAC"),
    ("target_entropy", "sb3_contrib:CrossQ"),
    ("clip_range", "stable_baselines3:PPO"),
    ("vf_coef", "stable_baselines3:A2C"),
)


def write_data(model: Any, settings: dict[str, Any], attributes: dict[str, Any]) -> str:
    values = {attribute_of(name): value for name, value in settings.items()} | attributes
    values |= {name: getattr(model, name) for name in (*SPACES, "n_envs")} | {"_last_obs": None}
    values.setdefault("verbose", 0)
    policy = values["policy_class"] = model.policy_class
    if (
        isinstance(model, ppo_recurrent.RecurrentPPO)
        and package_of(policy) == OWN
        and policy.__name__ in _LSTM_POLICIES
    ):
        values["policy_class"] = getattr(ppo_recurrent, policy.__name__)  # which opens where Recall is not installed
    data: dict[str, Any] = {}
    for name, value in values.items():
        if type(value) in (bool, int, float, str, type(None)):
            data[name] = value
        elif not any(isinstance(leaf, configured_bases()) for leaf in leaves(value)):
            data |= _serialized(name, value)
    return json.dumps(data)


def _serialized(name: str, value: Any) -> dict[str, Any]:
    """Recall does not need this entry, so what cannot be pickled is no reason to lose a checkpoint."""
    try:
        return json.loads(data_to_json({name: value}))
    except Exception:
        if not callable(value) or not name.startswith(("learning_rate", "clip_range")):
            return {}
        return json.loads(data_to_json({name: TableSchedule.of(value)}))


def read_data(source: Source, custom_objects: Mapping[str, Any], trusted: bool) -> dict[str, Any]:
    data = source.json("data")
    if not isinstance(data, dict) or not {"policy_class", *SPACES} <= data.keys() | custom_objects.keys():
        raise Refusal("its 'data' entry is not that of an SB3 model")
    values, refused = dict(custom_objects), {}
    skipped = {*DERIVED, "_last_lstm_states"} - {"lr_schedule"} | {*custom_objects}  # new episodes start
    if "learning_rate" in custom_objects:  # from which lr_schedule is made
        skipped.add("lr_schedule")
    if "n_delta" in data:  # ARS keeps a second copy of its policy
        skipped.add("weights")
    for name, value in data.items():
        if name in skipped:
            continue
        if not (isinstance(value, dict) and PICKLE in value):
            values[name] = value
        else:
            try:
                values[name] = _unpickled(base64.b64decode(value[PICKLE]), name, custom_objects, trusted)
            except MemoryError:
                raise
            except Exception as error:
                if name == "lr_schedule" and isinstance(error, HoldsCode):  # it is made anew from learning_rate
                    continue
                refused[name] = f"{name!r} ({error!s:.200})"
    if "learning_rate" in refused:
        refused.pop("lr_schedule", None)
    if refused:
        replacements = ", ".join(f"{name!r}: ..." for name in refused)
        problem = "could not be unpickled" if trusted else "could run code"
        advice = "" if trusted else " or, if you trust the file, pass trusted=True"
        raise Refusal(
            f"SB3 wrote it, and these entries of its 'data' {problem}: {'; '.join(refused.values())}. "
            f"Replace them with custom_objects={{{replacements}}}{advice}."
        )
    return current_data(values)


def _unpickled(content: bytes, name: str, custom_objects: Mapping[str, Any], trusted: bool) -> Any:
    """Even a trusted pickle is run only if need be: it may name `gym`, or hold bytecode of another Python."""
    try:
        return read_pickle(content, name, custom_objects)
    except Exception:
        if not trusted:
            raise
    return cloudpickle.loads(content)


def guess_algorithm(data: dict[str, Any]) -> str:
    marks = set(data)
    modules = [cls.__module__ for cls in data["policy_class"].__mro__]
    if "sb3_contrib.common.recurrent.policies" in modules:
        marks.add("lstm_policy")
    if "sb3_contrib.common.maskable.policies" in modules:
        marks.add("maskable_policy")
    for mark, name in _MARKS:
        if mark in marks:
            is_ddpg = name.endswith("TD3") and (data.get("policy_delay"), data.get("target_noise_clip")) == (1, 0)
            return "stable_baselines3:DDPG" if is_ddpg else name
    raise Refusal("SB3 wrote it, and its algorithm is not one of SB3's. Pass custom_objects={'algorithm': ...}.")

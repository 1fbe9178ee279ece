"""Write a model's actor as a SavedModel that needs nothing of Recall."""

import json
import os
import re
import secrets
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from recall_rl.agents.policies.network import Network
from recall_rl.agents.tensorflow.export_check import check
from recall_rl.agents.tensorflow.support import supported_network
from recall_rl.agents.tensorflow.twin import Twin
from recall_rl.base.arrays import SINGLE
from recall_rl.base.atomic import sync_folder
from recall_rl.base.normalizer import Normalizer
from recall_rl.base.spaces.actions import ActionSpec

FORMAT_VERSION = 1
METADATA = Path("assets.extra", "recall.json")
# What an export consists of. A folder that holds anything else is not ours to replace.
_OWN_FILES = re.compile(r"saved_model\.pb|fingerprint\.pb|variables/variables\.[\w-]+|assets\.extra/recall\.json")


def export(model: Any, path: str | os.PathLike[str]) -> None:
    """The folder `path` is replaced only by a SavedModel that was loaded back and matched torch."""
    network, normalizer = supported_network(model), model._normalizer()
    twin, names = Twin(network, with_critic=False), _input_names(network)
    target = Path(os.path.realpath(path))  # a symbolic link stays one
    _check_replaceable(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        with tf.device("CPU"):
            module = tf.Module()
            module.weights = list(twin.mirror.variables.values())
            tf.saved_model.save(module, str(partial), signatures=_step_function(twin, normalizer, names))
            check(tf.saved_model.load(str(partial)), names, network, normalizer)
        (partial / METADATA).parent.mkdir()
        (partial / METADATA).write_text(json.dumps(_metadata(network, names), indent=2) + "\n")
        _replace(target, partial)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _input_names(network: Network) -> dict[str, str]:
    """By sensor key. TensorFlow would rename an input that is not a lower-case identifier."""
    names: dict[str, str] = {}
    for key in network.observations.sensors:
        name = "obs" if key == SINGLE else "obs_" + re.sub(r"[^a-z0-9]", "_", key.lower())
        while name in names.values():
            name += "_"
        names[key] = name
    return names


def _step_function(twin: Twin, normalizer: Normalizer | None, names: dict[str, str]) -> Any:
    actions, sensors = twin.actions, twin.network.observations.sensors
    forms = {names[key]: (sensor.shape, sensor.dtype) for key, sensor in sensors.items()}
    forms |= {"state_in": ((twin.layout.size,), np.dtype(np.float32)), "episode_start": ((), np.dtype(np.bool_))}
    if actions.branches:
        forms["action_masks"] = (actions.mask_size,), np.dtype(np.bool_)

    def step(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        obs = [_normalized(inputs[names[key]], key, normalizer) for key in sensors]
        state = tf.where(inputs["episode_start"][:, None], 0.0, inputs["state_in"])
        distribution, states = twin.act(obs, state, twin.previous(state), inputs.get("action_masks"))
        chosen = distribution.mode()
        outputs = {"action": _to_env(actions, chosen), "state_out": twin.remember(states, chosen)}
        return outputs | ({"logits": distribution.logits} if actions.branches else {})

    specs = {name: tf.TensorSpec((None, *shape), dtype, name) for name, (shape, dtype) in forms.items()}
    return tf.function(step, autograph=False).get_concrete_function(**specs)


def _normalized(rows: tf.Tensor, key: str, normalizer: Normalizer | None) -> tf.Tensor:
    if normalizer is None or key not in normalizer.means:
        return rows
    standard = (tf.cast(rows, tf.float64) - normalizer.means[key]) / normalizer.deviations[key]
    return tf.clip_by_value(standard, -float(normalizer.limit), float(normalizer.limit))


def _to_env(spec: ActionSpec, actions: tf.Tensor) -> tf.Tensor:
    """`ActionSpec.to_env` in TensorFlow."""
    if spec.continuous:
        values = tf.cast(actions if spec.low.dtype.kind == "f" else tf.math.rint(actions), tf.float64)
        values = tf.clip_by_value(values, spec.low.astype(np.float64), spec.high.astype(np.float64))
    else:
        values = tf.cast(actions, tf.int64) + spec._first
    return tf.reshape(tf.cast(values, spec.space.dtype), [-1, *spec.shape])


def _metadata(network: Network, names: dict[str, str]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "observation_inputs": {name: key for key, name in names.items()},
        "state_size": network.layout.size,
        "action_branches": list(network.actions.branches),
    }


def _check_replaceable(target: Path) -> None:
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"Cannot write {target}: it is a file, and a SavedModel is a folder")
    for file in target.rglob("*"):
        name = file.relative_to(target).as_posix()
        if not file.is_dir() and not (_OWN_FILES.fullmatch(name) and (target / METADATA).exists()):
            raise FileExistsError(
                f"Cannot replace {target}: it holds {name}, which no export of Recall's wrote. Choose a new folder."
            )


def _replace(target: Path, partial: Path) -> None:
    """No system swaps two folders portably, so the old one is moved aside, and deleted last."""
    for entry in [*partial.rglob("*"), partial]:
        if entry.is_dir():
            sync_folder(entry)
        else:
            with open(entry, "r+b") as file:
                os.fsync(file.fileno())
    _check_replaceable(target)
    old = partial.with_suffix(".old")
    try:
        if target.exists():
            os.rename(target, old)
        os.rename(partial, target)
    except BaseException:
        if old.exists() and not target.exists():
            os.rename(old, target)
        raise
    sync_folder(target.parent)
    shutil.rmtree(old, ignore_errors=True)

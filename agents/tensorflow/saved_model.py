"""Write a model's actor as a SavedModel that needs nothing of Recall. Its tensors are those of the ONNX export."""

import os
import re
import secrets
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from stable_baselines3.common.base_class import BaseAlgorithm

from recall_rl.agents.export import description as names
from recall_rl.agents.export.actor import RawActor
from recall_rl.agents.export.check import Expected, check, roll_out
from recall_rl.agents.export.interface import Feed
from recall_rl.agents.export.plain import Plain
from recall_rl.agents.tensorflow.distributions import Choices
from recall_rl.agents.tensorflow.support import supported_network
from recall_rl.agents.tensorflow.twin import Twin
from recall_rl.base.arrays import SINGLE
from recall_rl.base.atomic import replace, sync_folder
from recall_rl.base.normalizer import Normalizer
from recall_rl.base.spaces.actions import MASK_KEY, ActionSpec

METADATA = Path("assets.extra", "recall.json")
# What an export consists of. A folder that holds anything else is not ours to replace.
_OWN_FILES = re.compile(r"saved_model\.pb|fingerprint\.pb|variables/variables\.[\w-]+|assets\.extra/recall\.json")


def export(model: BaseAlgorithm, path: str | os.PathLike[str]) -> None:
    """The folder `path` is replaced only by a SavedModel that was loaded back and matched torch."""
    twin, interface = Twin(supported_network(model), with_critic=False), Plain(RawActor(model))
    actor, rollout = interface.actor, roll_out(interface)
    target = Path(os.path.realpath(path))  # a symbolic link stays one
    _check_replaceable(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        with tf.device("CPU"):
            module = tf.Module()
            module.weights = list(twin.mirror.variables.values())
            tf.saved_model.save(module, str(partial), signatures=_step_function(twin, actor))
            _check(tf.saved_model.load(str(partial)), interface, rollout)
        (partial / METADATA).parent.mkdir()
        inputs = {name: key for key, name in _input_names(actor).items()}
        (partial / METADATA).write_text(actor.describe(target="tensorflow", observation_inputs=inputs))
        _replace(target, partial)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _input_names(actor: RawActor) -> dict[str, str]:
    """By sensor key. TensorFlow would rename an input that is not a lower-case identifier."""
    inputs: dict[str, str] = {}
    for key in actor.sensors:
        name = "obs" if key == SINGLE else "obs_" + re.sub(r"[^a-z0-9]", "_", key.lower())
        while name in inputs.values():
            name += "_"
        inputs[key] = name
    return inputs


def _step_function(twin: Twin, actor: RawActor) -> tf.types.experimental.ConcreteFunction:
    spec, obs_names = actor.actions, _input_names(actor)
    forms: dict[str, Any] = {obs_names[key]: (sensor.shape, sensor.dtype) for key, sensor in actor.sensors.items()}
    forms |= {names.STATE_IN: ((twin.layout.size,), np.float32), names.EPISODE_START: ((), np.bool_)}
    if spec.branches:
        forms[names.MASKS] = (spec.mask_size,), np.bool_

    def step(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        obs = [_normalized(inputs[name], key, actor.normalizer) for key, name in obs_names.items()]
        state = tf.where(inputs[names.EPISODE_START][:, None], 0.0, inputs[names.STATE_IN])
        masks: tf.Tensor = inputs.get(names.MASKS)
        if actor.mask_keys:
            masks &= tf.cast(tf.reshape(inputs[obs_names[MASK_KEY]], [-1, spec.mask_size]), tf.bool)
        distribution, states = twin.act(obs, state, twin.previous(state), masks)
        chosen = distribution.mode()
        outputs = {names.action_name(SINGLE): _to_env(spec, chosen), names.STATE_OUT: twin.remember(states, chosen)}
        if isinstance(distribution, Choices):
            return outputs | {names.LOGITS: distribution.logits}
        return outputs | {names.MEAN: chosen, names.STD: distribution.std + tf.zeros_like(chosen)}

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
        values = tf.cast(actions, tf.int64) + np.reshape(getattr(spec.space, "start", 0), -1).astype(np.int64)
    return tf.reshape(tf.cast(values, spec.space.dtype), [-1, *spec.shape])


def _check(saved: tf.Module, interface: Plain, rollout: list[Expected]) -> None:
    renamed = {names.observation_name(key): name for key, name in _input_names(interface.actor).items()}

    def run(feed: Feed) -> Feed:
        inputs = {renamed.get(name, name): tf.constant(rows) for name, rows in feed.items()}
        return {name: tensor.numpy() for name, tensor in saved.signatures["serving_default"](**inputs).items()}

    try:
        check(interface, run, rollout)
    except ValueError as error:
        raise RuntimeError(f"The SavedModel does not match torch, so it was not written: {error}") from None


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
            replace(target, old)
        replace(partial, target)
    except BaseException:
        if old.exists() and not target.exists():
            replace(old, target)
        raise
    sync_folder(target.parent)
    shutil.rmtree(old, ignore_errors=True)

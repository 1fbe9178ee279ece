"""Act with an exported file, in ONNX Runtime. This module imports neither torch nor SB3."""

import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.export import description as names
from recall_rl.base.arrays import SINGLE, Arrays, named
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec, Sensor

if TYPE_CHECKING:
    from onnxruntime import InferenceSession


def load_agent(path: str | os.PathLike[str]) -> Agent:
    names.require("onnxruntime", "Acting with an ONNX file")
    content = Path(path).read_bytes()
    try:
        session = open_session(content)
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        raise ValueError(f"Cannot load {path}: it is damaged, or not an ONNX model. {error}") from error
    try:
        fields = names.read_description(session.get_modelmeta().custom_metadata_map)
        if fields["target"] != "onnx":
            raise ValueError(f"it was written for {fields['target']}. Export the model again with target='onnx'")
        return Agent(OnnxPolicy(session, fields), None, fields["requires_masks"], fields.get("plays_sampled", False))
    except (json.JSONDecodeError, KeyError, TypeError, AssertionError) as error:
        raise ValueError(f"Cannot load {path}: its metadata is damaged ({error!r})") from error
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from error


def open_session(content: bytes) -> "InferenceSession":
    onnxruntime = names.require("onnxruntime", "Running an ONNX file")
    options = onnxruntime.SessionOptions()
    # One step is too little work to share, and idle workers would spin on the cores that the game needs.
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # errors are raised, so they need not be printed too
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


class OnnxPolicy:
    """The `Policy` protocol. The file scales its actions itself, so `actions` is never squashed."""

    def __init__(self, session: "InferenceSession", fields: dict[str, Any]) -> None:
        self._session, self._channels_last, self._all_outputs = session, fields["channels_last"], fields["outputs"]
        self.observations = ObservationSpec(names.build_space(fields["observation_space"]))
        self.actions = spec = ActionSpec(names.build_space(fields["action_space"]))
        self.state_size: int = fields["state_size"]
        self._previous_action_size: int = fields["previous_action_size"]
        self._unscaled = ActionSpec(spec.space, fields["squashed"])
        self._sensors = [(key, names.observation_name(key), part) for key, part in self.observations.sensors.items()]
        # In the order of the columns: values, then choices.
        self._parts = sorted((spec.parts or {SINGLE: spec}).items(), key=lambda item: not item[1].continuous)
        self._outputs = [*(names.action_name(key) for key, _ in self._parts), names.STATE_OUT]
        self._defaults: dict[str, np.ndarray] = {names.EPISODE_START: np.zeros(0, np.bool_)}

    def act(
        self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        feed = self._feed(obs, state, masks)
        if deterministic:
            *parts, after = self._session.run(self._outputs, feed)
            columns = [part.from_env(array) for (_, part), array in zip(self._parts, parts, strict=True)]
            actions = columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)
        else:
            actions, after = self._sample(feed)
        # A choice looks sound even when its logits are not, so the state is checked too.
        if math.isnan(np.vdot(after, after) + np.vdot(actions, actions)):
            raise FloatingPointError("The policy's output is NaN: its state or input is too large")
        return actions, after

    def _feed(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None) -> dict[str, np.ndarray]:
        rows = len(state)
        if len(self._defaults[names.EPISODE_START]) != rows:
            self._defaults = {names.EPISODE_START: np.zeros(rows, np.bool_)}  # a fresh episode's state is zero already
            if self.actions.branches:
                self._defaults[names.MASKS] = np.ones((rows, self.actions.mask_size), np.bool_)
        feed, arrays = self._defaults.copy(), named(obs)
        feed[names.STATE_IN] = state
        if masks is not None:
            feed[names.MASKS] = masks
        for key, name, sensor in self._sensors:
            array = arrays[key] if arrays[key].dtype == sensor.dtype else _converted(sensor, arrays[key])
            feed[name] = np.moveaxis(array, 1, -1) if key in self._channels_last else array
        return feed

    def _sample(self, feed: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        spec, rng = self._unscaled, np.random  # the global one, which a `seed=` sets as it does torch's
        outputs = dict(zip(self._all_outputs, self._session.run(self._all_outputs, feed), strict=True))
        columns = []
        if spec.continuous:
            values = rng.normal(outputs[names.MEAN], outputs[names.STD])
            columns.append(np.tanh(values) if spec.squashed else values)
        if spec.branches:
            scores = outputs[names.LOGITS] + rng.gumbel(size=outputs[names.LOGITS].shape)
            columns.append(spec.likeliest(scores))
        actions, after = np.column_stack(columns).astype(np.float32), outputs[names.STATE_OUT]
        if self._previous_action_size:  # the file has put its own choice there
            after[:, -self._previous_action_size :] = spec.encode(actions)
        if spec.squashed:
            actions[:, : spec.continuous] = actions[:, : spec.continuous] * spec.radius + spec.centre
        return actions, after


def _converted(sensor: Sensor, rows: np.ndarray) -> np.ndarray:
    converted = rows.astype(sensor.dtype)
    if sensor.dtype.kind != "f" and (converted != rows).any():
        raise ValueError(f"The {sensor.label} has values that its space's type, {sensor.dtype}, cannot hold")
    return converted

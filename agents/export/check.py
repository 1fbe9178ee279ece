"""Compare an exported file with torch, one step at a time along a rollout.

The observations are made up, since stepping the user's env would disturb it and a loaded model has none.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from recall_rl.agents.acting.runners import runner_of
from recall_rl.agents.export.actor import Actor
from recall_rl.agents.export.interface import Feed, Interface, Situation
from recall_rl.agents.networks.encoder import Encoder
from recall_rl.agents.networks.patches import Patches
from recall_rl.base.arrays import unnamed
from recall_rl.base.spaces.actions import MASK_KEY, ActionSpec

RTOL, ATOL = 1e-4, 1e-5
STEPS, ROWS = 32, 5
# Made-up values lie within this many deviations of the mean that the model has seen.
SPREAD = 2


class Expected(NamedTuple):
    situation: Situation
    results: dict[str, np.ndarray]  # as `Interface.read` names them
    is_tied: dict[str, np.ndarray]  # where a result hangs on a tie that rounding may break either way


@torch.no_grad()
def roll_out(interface: Interface) -> list[Expected]:
    """Actions and states are those of the model's own way of acting, not of the code that is exported."""
    actor, rng = interface.actor, np.random.default_rng(0)
    runner, spec, ranges = runner_of(actor.policy), actor.actions, _ranges(interface)
    state, rollout = np.zeros((ROWS, actor.layout.size), np.float32), []
    for index in range(STEPS):
        # Row 0 never starts again, so that its memory fills; row 1 does at every fourth step.
        starts = rng.random(ROWS) < 0.1
        starts[:2] = False, index % 4 == 3
        obs = {key: _draw(interface, key, *ranges[key], rng) for key in actor.sensors}
        masks = _masks(spec, rng) if interface.obeys_masks else np.ones((ROWS, spec.mask_size), np.bool_)
        if actor.sees_masks:
            obs[MASK_KEY] = masks.reshape(obs[MASK_KEY].shape).astype(obs[MASK_KEY].dtype)
        situation = Situation(obs, state, starts, masks)
        fresh, given = situation.fresh_state, spec.masks(masks, ROWS)

        tensors = {key: torch.from_numpy(rows) for key, rows in obs.items()}
        step = actor(tensors, torch.from_numpy(fresh), torch.from_numpy(masks))
        results = {name: tensor.numpy() for name, tensor in step._asdict().items() if tensor is not None}
        if not all(np.isfinite(array).all() for array in results.values()):
            raise ValueError("The policy's output is NaN or infinite, so there is nothing sound to export")
        seen = unnamed(obs) if actor.normalizer is None else actor.normalizer(unnamed(obs))
        actions, state = runner.act(seen, fresh, given, True)
        in_env = ActionSpec(spec.space).from_env(spec.to_arrays(actions))
        results |= {"values": in_env[:, : spec.continuous], "choices": actions[:, spec.continuous :], "state": state}
        rollout.append(Expected(situation, results, _ties(actor, results, actions)))
    return rollout


def check(interface: Interface, run: Callable[[Feed], Feed], rollout: list[Expected]) -> None:
    """`run` is the exported step."""
    spec = interface.actor.actions
    for index, (situation, results, is_tied) in enumerate(rollout):
        rows = ROWS if index % 8 else 1  # neither is the size that was traced
        feed = {name: array[:rows] for name, array in interface.feed(situation).items()}
        for kind, found in interface.read(run(feed)).items():
            wanted = results[kind][:rows]
            if found.shape != wanted.shape:
                raise ValueError(f"its {kind} came out with the shape {found.shape}, not {wanted.shape}")
            # A squashed policy's own output lies within ±1, and scaling it scales its rounding too.
            unit = np.maximum(spec.radius, 1) if kind == "values" and spec.squashed else 1
            wrong = ~(np.abs(found - wanted) <= ATOL * unit + RTOL * np.abs(wanted))
            if (wrong := wrong & ~is_tied[kind][:rows]).any():
                had, due = found[wrong][0], wanted[wrong][0]
                raise ValueError(f"at step {index} its {kind} had {had:.7g} where torch has {due:.7g}")


def _ties(actor: Actor, results: dict[str, np.ndarray], actions: np.ndarray) -> dict[str, np.ndarray]:
    spec = actor.actions
    values = actions[:, : spec.continuous]
    values = values * spec.radius + spec.centre if spec.squashed else values
    ties = {kind: np.zeros(results[kind].shape, np.bool_) for kind in results}
    ties["values"] = actor.is_whole & np.isclose(values, np.floor(values) + 0.5, RTOL, ATOL)
    for index, (low, high) in enumerate(pairwise(spec.edges)):
        branch = results["logits"][:, low:high]
        ties["choices"][:, index] = np.isclose(branch, branch.max(axis=1, keepdims=True), RTOL, ATOL).sum(axis=1) > 1
        if actor.layout.action_size:
            first = actor.layout.size - spec.mask_size
            ties["state"][:, first + low : first + high] = ties["choices"][:, index, None]
    return ties


def _masks(spec: ActionSpec, rng: np.random.Generator) -> np.ndarray:
    masks = rng.random((ROWS, spec.mask_size)) < 0.6
    for low, high in pairwise(spec.edges):
        masks[np.arange(ROWS), rng.integers(low, high, ROWS)] = True
    return masks


def _ranges(interface: Interface) -> dict[str, tuple[Any, Any]]:
    """For each sensor, the lowest and highest value to try. Bounds alone are often far beyond what an env gives."""
    actor, ranges = interface.actor, {}
    normalized, moments = actor.normalizer.means if actor.normalizer else {}, _moments(actor)
    for key, sensor in actor.sensors.items():
        low, high = sensor.low.astype(np.float64), sensor.high.astype(np.float64)
        if interface.is_camera(key):
            low, high = np.zeros(sensor.shape), np.full(sensor.shape, 255)
        elif actor.normalizer and key in normalized:
            low, high = (normalized[key] + sign * SPREAD * actor.normalizer.deviations[key] for sign in (-1, 1))
        elif sensor.counts is None:
            mean, deviation = moments.get(key, (0, 1))
            low, high = (np.clip(np.clip(mean, low, high) + sign * SPREAD * deviation, low, high) for sign in (-1, 1))
        ranges[key] = low, high
    return ranges


def _moments(actor: Actor) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The means and deviations of the sensors that the policy standardises itself."""
    moments = {}
    for encoder in actor.standardizers:
        first = 0
        for key, sensor in encoder.flat.items():
            columns, first = slice(first, first + sensor.width), first + sensor.width
            if sensor.counts is None:
                mean, variance = (row[columns].reshape(sensor.shape) for row in (encoder.mean, encoder.variance))
                moments[key] = mean.numpy(), variance.sqrt().numpy()
    return moments


def _fitted_patches(actor: Actor, key: str) -> Patches | None:
    """The encoder that scales this sensor to the contrast of real frames. It would blow up noise and its rounding."""
    if actor.normalizer and key in actor.normalizer.means:
        return None
    for encoder in actor.policy.modules():
        if isinstance(encoder, Encoder) and key in encoder.images:
            part = encoder.cnns[list(encoder.images).index(key)]
            return part if isinstance(part, Patches) and part.span and part.tiling.codes is None else None
    return None


def _draw(interface: Interface, key: str, low: Any, high: Any, rng: np.random.Generator) -> np.ndarray:
    sensor = interface.actor.sensors[key]
    if (patches := _fitted_patches(interface.actor, key)) is None:
        values = rng.uniform(low, high, (ROWS, *sensor.shape))
    else:
        values = patches.typical_frames(ROWS, rng).reshape(ROWS, *sensor.shape).clip(sensor.low, sensor.high)
    is_whole = sensor.dtype.kind != "f" or interface.is_camera(key)
    # Through float32, which is all that an engine can send.
    return (np.rint(values) if is_whole else values).astype(np.float32).astype(sensor.dtype)

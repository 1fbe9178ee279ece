"""Compare an exported file with torch, one step at a time along a rollout.

The observations are made up, since stepping the user's env would disturb it and a loaded model has none.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from recall_rl.agents.acting.actor import ActorPolicy
from recall_rl.agents.export.actor import RawActor
from recall_rl.agents.export.interface import Feed, Interface, Situation
from recall_rl.agents.networks.distribution import branch_logits
from recall_rl.base.arrays import unnamed
from recall_rl.base.spaces.actions import ActionSpec

RTOL, ATOL = 1e-4, 1e-5
STEPS, ROWS = 32, 5
# Made-up values lie within this many deviations of the mean that the model has seen.
SPREAD = 2
# The share of its deviation that rounding to float32 may move an observation by.
BLUR = 0.05


class Expected(NamedTuple):
    situation: Situation
    results: Feed  # as `Interface.read` names them
    is_tied: Feed  # where a result hangs on a tie that rounding may break either way


@torch.no_grad()
def roll_out(interface: Interface) -> list[Expected]:
    """Actions and states are those of the model's own way of acting, not of the code that is exported."""
    actor, rng = interface.actor, np.random.default_rng(0)
    policy, spec = ActorPolicy(actor.inner), actor.actions
    state, rollout = np.zeros((ROWS, actor.state_size), np.float32), []
    observations = _made_up_observations(interface, STEPS * ROWS, rng)
    for index in range(STEPS):
        # Row 0 never starts again, so that its memory fills; row 1 does at every fourth step.
        starts = rng.random(ROWS) < 0.1
        starts[:2] = False, index % 4 == 3
        obs = {key: rows[index * ROWS : (index + 1) * ROWS] for key, rows in observations.items()}
        masks = _masks(spec, rng) if interface.obeys_masks else np.ones((ROWS, spec.mask_size), np.bool_)
        shown = actor.masks_as_observations(torch.from_numpy(masks))
        obs |= {key: rows.numpy().astype(obs[key].dtype) for key, rows in shown.items()}
        situation = Situation(obs, state, starts, masks)
        fresh, given = situation.fresh_state, spec.masks(masks, ROWS)

        tensors = {key: torch.from_numpy(rows) for key, rows in obs.items()}
        step = actor(tensors, torch.from_numpy(fresh), torch.from_numpy(masks))
        results = {name: tensor.numpy() for name, tensor in step._asdict().items()}
        results["branch_logits"] = branch_logits(spec, step.logits).numpy()
        if not all(np.isfinite(array).all() for array in results.values()):
            raise ValueError("The policy's output is NaN or infinite, so there is nothing sound to export")
        seen = unnamed(obs) if actor.normalizer is None else actor.normalizer(unnamed(obs))
        actions, state = policy.act(seen, fresh, given, True)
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


def _ties(actor: RawActor, results: Feed, actions: np.ndarray) -> Feed:
    spec = actor.actions
    values = actions[:, : spec.continuous]
    values = values * spec.radius + spec.centre if spec.squashed else values
    ties = {kind: np.zeros(results[kind].shape, np.bool_) for kind in results}
    ties["values"] = actor.is_whole & np.isclose(values, np.floor(values) + 0.5, RTOL, ATOL)
    for index, (low, high) in enumerate(pairwise(spec.edges)):
        branch = results["branch_logits"][:, low:high]
        ties["choices"][:, index] = np.isclose(branch, branch.max(axis=1, keepdims=True), RTOL, ATOL).sum(axis=1) > 1
        if actor.previous_action_size:
            first = actor.state_size - spec.mask_size
            ties["state"][:, first + low : first + high] = ties["choices"][:, index, None]
    return ties


def _masks(spec: ActionSpec, rng: np.random.Generator) -> np.ndarray:
    masks = rng.random((ROWS, spec.mask_size)) < 0.6
    for low, high in pairwise(spec.edges):
        masks[np.arange(ROWS), rng.integers(low, high, ROWS)] = True
    return masks


def _made_up_observations(interface: Interface, count: int, rng: np.random.Generator) -> Feed:
    """Like those that the model has seen. Bounds alone are often far beyond what an env gives."""
    actor, observations = interface.actor, {}
    typical = actor.encoder.typical(count, rng) if actor.encoder else {}
    for key, sensor in actor.sensors.items():
        shape, low, high = (count, *sensor.shape), sensor.low.astype(np.float64), sensor.high.astype(np.float64)
        is_normalized = actor.normalizer and key in actor.normalizer.means
        if key in typical and not is_normalized:
            rows = typical[key].clip(low, high) if sensor.dtype.kind != "f" else typical[key]  # or a cast would wrap
        elif sensor.counts is not None or interface.is_camera(key):
            rows = rng.uniform(low, high, shape) if sensor.counts is not None else rng.uniform(0, 255, shape)
        elif actor.normalizer and is_normalized:
            rows = actor.normalizer.means[key] + actor.normalizer.deviations[key] * rng.uniform(-SPREAD, SPREAD, shape)
        else:
            centre = np.clip(0, low, high)
            rows = rng.uniform(np.maximum(centre - SPREAD, low), np.minimum(centre + SPREAD, high), shape)
        rows = (np.rint(rows) if sensor.dtype.kind != "f" or interface.is_camera(key) else rows).astype(sensor.dtype)
        observations[key] = rows if interface.takes_float64 else _through_float32(rows, sensor.label)
    return observations


def _through_float32(rows: np.ndarray, label: str) -> np.ndarray:
    exact, rounded = rows.astype(np.float64), rows.astype(np.float32)
    if ((np.abs(rounded - exact) > BLUR * exact.std(axis=0)) & (np.ptp(exact, axis=0) > 0)).any():
        raise ValueError(
            f"The {label} varies too little beside its size for this target, whose inputs are float32. "
            'Subtract its offset in the env, or export with target="onnx" or "python".'
        )
    return rounded.astype(rows.dtype)

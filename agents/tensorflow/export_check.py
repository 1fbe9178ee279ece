"""Compare a loaded SavedModel with torch, step by step, on made-up episodes. No env or global generator is touched."""

from itertools import pairwise
from typing import Any

import numpy as np
import tensorflow as tf
import torch

from recall_rl.agents.cores.timelines import Grid
from recall_rl.agents.policies.network import Network
from recall_rl.base.arrays import map_arrays, unnamed
from recall_rl.base.normalizer import Normalizer
from recall_rl.base.spaces.actions import ActionSpec

STEPS, ROWS, RESET_CHANCE = 32, 4, 0.1
RTOL, ATOL = 1e-4, 1e-5


@torch.no_grad()
def check(loaded: Any, names: dict[str, str], network: Network, normalizer: Normalizer | None) -> None:
    """Raises RuntimeError unless every step, taken from the same state, gives what torch does."""
    spec, rng = network.actions, np.random.default_rng(0)
    state = np.zeros((ROWS, network.layout.size), np.float32)

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=network.policy.device)

    for _ in range(STEPS):
        raw, starts = _observations(network, normalizer, rng), rng.random(ROWS) < RESET_CHANCE
        inputs = {names[key]: rows for key, rows in raw.items()} | {"state_in": state, "episode_start": starts}
        masks = None
        if spec.branches:
            allowed = spec.one_hot(spec.random(ROWS, None, rng)) | (rng.random((ROWS, spec.mask_size)) < 0.7)
            inputs["action_masks"], masks = allowed, tensor(allowed)
        outputs = map_arrays(np.array, loaded.signatures["serving_default"](**map_arrays(tf.constant, inputs)))

        obs = map_arrays(tensor, unnamed(raw) if normalizer is None else normalizer(unnamed(raw)))
        before = tensor(np.where(starts[:, None], np.float32(0), state))
        distribution, _, after = network.run(obs, before, Grid(tensor(starts), ROWS), masks=masks, critic=False)
        best = distribution.mode().reshape(ROWS, -1).float()
        if spec.continuous:
            means = best.numpy(force=True)
            low, high = (spec.to_env(means + sign * (ATOL + RTOL * np.abs(means))) for sign in (-1, 1))
            _expect("action", (low <= outputs["action"]) & (outputs["action"] <= high))
        else:
            # Rounding may decide a near tie either way, so the choice need only be as likely as torch's own.
            chosen = spec.from_env(outputs["action"])
            theirs, ours = (distribution.log_prob(network.sb3_actions(one)) for one in (best, tensor(chosen)))
            _expect_close("action", ours.numpy(force=True), theirs)
            _expect_close("logits", _log_probs(spec, outputs["logits"], chosen), ours)
            best = tensor(chosen)
        _expect_close("state_out", outputs["state_out"], network.remember(after, best))
        state = outputs["state_out"]


def _observations(network: Network, normalizer: Normalizer | None, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Raw, and near what the running statistics have seen, since values far from those would all be clipped."""
    encoder, column, arrays = network.policy.pi_features_extractor, 0, {}
    for key, sensor in network.observations.sensors.items():
        values = rng.normal(size=(ROWS, *sensor.shape))
        if getattr(encoder, "normalize_observations", False) and sensor.counts is None:
            mean, variance = (
                moment.numpy(force=True)[column : column + sensor.width].reshape(sensor.shape)
                for moment in (encoder.mean, encoder.variance)
            )
            values = mean + values * np.sqrt(variance)
        if normalizer is not None and key in normalizer.means:
            values = normalizer.means[key] + values * normalizer.deviations[key]
        if sensor.counts is not None:
            values = rng.integers(sensor.low, sensor.high, values.shape, endpoint=True)
        elif sensor.dtype.kind != "f":
            values = np.clip(np.rint(values), sensor.low, sensor.high)
        arrays[key], column = values.astype(sensor.dtype), column + sensor.width
    return arrays


def _log_probs(spec: ActionSpec, logits: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    totals = sum(np.logaddexp.reduce(logits[:, low:high], axis=1) for low, high in pairwise(spec.edges))
    return logits.sum(axis=1, where=spec.one_hot(chosen)) - totals


def _expect_close(name: str, actual: np.ndarray, expected: torch.Tensor) -> None:
    _expect(name, np.isclose(actual, expected.numpy(force=True), RTOL, ATOL))


def _expect(name: str, matches: np.ndarray) -> None:
    if not matches.all():
        raise RuntimeError(
            f"The SavedModel's {name} does not match torch's (rtol {RTOL}, atol {ATOL}), so nothing was written"
        )

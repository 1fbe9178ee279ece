"""What a run's observations will take of the machine's memory."""

import contextlib
import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from gymnasium import spaces

from recall_rl.base.spaces.images import has_convolutions, has_patches
from recall_rl.base.spaces.observations import ObservationSpec

# What an update holds for each value of an observation, in bytes, beside the observation itself.
_FOR_PATCHES, _FOR_CONVOLUTIONS, _FOR_FLAT = 3, 20, 16
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
_NEGLIGIBLE = 100e6
ROLLOUT_BYTES, MINIBATCH_BYTES = 500_000_000, 250_000_000  # the most that `make` lets them take
_KEPT, _FOR_STATE = (
    600,
    24,
)  # about what a network adds: to a rollout's step, and to a minibatch's for each value of its state
FEWEST_STEPS = 16  # of a rollout or window, however large the frames
SAC_COPIES = 6  # of a batch: the actor, the critic and its target each encode the windows and their burn-in


class StepBytes(NamedTuple):
    stored: int
    trained: int  # in a minibatch

    def most(self, n_envs: int, state_size: int) -> tuple[int, int]:
        """How many steps of each env fit into a rollout, and how many in all into a minibatch."""
        steps = ROLLOUT_BYTES // (n_envs * (self.stored + _KEPT))
        return max(FEWEST_STEPS, steps), max(FEWEST_STEPS, MINIBATCH_BYTES // (self.trained + _FOR_STATE * state_size))


def step_bytes(space: spaces.Space, policy_kwargs: dict[str, Any]) -> StepBytes:
    patches = (policy_kwargs.get("features_extractor_kwargs") or {}).get("patches")
    stored = held = 0
    for sensor in ObservationSpec(space).sensors.values():
        stored += math.prod(sensor.shape) * sensor.dtype.itemsize
        is_image = has_patches(sensor) if patches else has_convolutions(sensor)
        held += sensor.width * (_FOR_FLAT if not is_image else _FOR_PATCHES if patches else _FOR_CONVOLUTIONS)
    return StepBytes(stored, stored + held)


def machine_bytes() -> tuple[int, int]:
    """The memory that is free now, and the most that this process could ever have."""
    memory = psutil.virtual_memory()
    most = memory.total + psutil.swap_memory().total
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no container, or one with no limit
            most = min(most, int(Path(path).read_text(encoding="ascii")))
    return min(memory.available, most), most


def check_rollout(
    step: StepBytes, steps: int, batch_size: int | None, sequence_length: int | None, growth: int
) -> None:
    """PPO fills its whole rollout before an update, so one that cannot fit once it has grown is refused."""
    batch = min(max(growth * (batch_size or steps), sequence_length or 0), growth * steps)
    steps, also = growth * steps, "rollout_growth, " * int(growth > 1)
    _check(
        (steps * step.stored, f"a rollout of {steps:,} steps (lower {also}n_steps or n_envs)"),
        (batch * step.trained, f"a minibatch of {batch:,} steps (lower batch_size and sequence_length)"),
        refuses=True,
    )


def check_replay(step: StepBytes, buffer_size: int, batch_size: int) -> None:
    """A replay buffer grows as it fills, so a short run may still fit."""
    _check(
        (buffer_size * step.stored, f"a full replay buffer of {buffer_size:,} steps (lower buffer_size)"),
        (batch_size * step.trained * SAC_COPIES, f"a batch of {batch_size:,} steps (lower batch_size)"),
        refuses=False,
    )


def _check(*parts: tuple[int, str], refuses: bool) -> None:
    if (need := sum(size for size, _ in parts)) < _NEGLIGIBLE:
        return
    (free, most), needs = machine_bytes(), f"This run needs {need / 1e9:,.1f} GB of memory"
    uses = ", and ".join(f"{size / 1e9:,.1f} GB for {use}" for size, use in parts)
    if refuses and need > most:
        raise ValueError(f"{needs}, and the machine has {most / 1e9:,.1f}: {uses}.")
    if need > free:
        warnings.warn(f"{needs}, and {free / 1e9:,.1f} is free: {uses}.", stacklevel=5)

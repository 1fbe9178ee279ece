"""One episode, and how a user's arrays become one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from recall_rl.base.arrays import Arrays
from recall_rl.episodes.columns import EXTRAS, MASKS, flags, from_columns, label, numbers, to_columns

# An array, a dict of arrays, or a dict for each step.
Field: TypeAlias = ArrayLike | Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike]]


@dataclass(frozen=True, eq=False)
class Episode:
    """T steps. Step t takes `actions[t]` on seeing `obs[t]`, earns `rewards[t]` and leads to `obs[t + 1]`.

    Several sensors, or hybrid actions, are a dict of arrays. Only the last step can be terminated or truncated.
    """

    obs: Arrays  # [T + 1, ...]
    actions: Arrays  # [T, ...]
    rewards: np.ndarray  # [T] float32
    terminated: np.ndarray  # [T] bool
    truncated: np.ndarray  # [T] bool
    action_masks: np.ndarray | None = None  # [T + 1, choices] bool; True means allowed
    extras: dict[str, np.ndarray] | None = None  # [T, ...] each: fields of the user's own

    @property
    def length(self) -> int:
        """The number of steps, T."""
        return len(self.rewards)


def checked_episode(
    obs: Field, actions: Field, rewards: ArrayLike, terminated: ArrayLike, truncated: ArrayLike,
    done: ArrayLike | None = None, action_masks: ArrayLike | None = None, extras: Field | None = None,
) -> Episode:  # fmt: skip
    """An episode of a user's arrays, which it may share, or a ValueError that names what is wrong with them."""
    rewards = numbers("rewards", rewards, np.float32)
    if rewards.ndim != 1:
        raise ValueError(f"rewards must have shape (T,), one number a step, not {rewards.shape}")
    length = len(rewards)
    if not length:
        raise ValueError("An episode needs at least one step, but rewards is empty")
    terminated, truncated = _ending("terminated", terminated, length), _ending("truncated", truncated, length)
    if done is not None and _ending("done", done, length)[-1] != (terminated[-1] or truncated[-1]):
        raise ValueError("done must equal terminated | truncated, but differs at the last step")
    own = None if extras is None or (isinstance(extras, Mapping) and not extras) else extras
    if own is not None and not isinstance(own := _field(EXTRAS, own, length, f"T = {length} rows"), dict):
        raise ValueError(f"extras must be a dict of arrays by name, not {extras!r:.80}")
    return Episode(
        _field("obs", obs, length + 1, f"T+1 = {length + 1} rows, the final observation included,"),
        _field("actions", actions, length, f"T = {length} rows"),
        rewards,
        terminated,
        truncated,
        None if action_masks is None else _masks(action_masks, length),
        own,
    )


def finished_episode(
    obs: Field, actions: Field, rewards: np.ndarray | Sequence[float], terminated: bool, truncated: bool = False,
    action_masks: ArrayLike | None = None,
) -> Episode:  # fmt: skip
    """A checked episode, from the flags of its last step. One that did not terminate counts as truncated."""
    last = np.arange(len(rewards)) == len(rewards) - 1
    truncated = truncated or not terminated
    return checked_episode(obs, actions, rewards, last & terminated, last & truncated, action_masks=action_masks)


def _field(field: str, value: Any, rows: int, expected: str) -> Arrays:
    if isinstance(value, list | tuple) and value and all(isinstance(row, Mapping) for row in value):
        if any(row.keys() != value[0].keys() for row in value):
            raise ValueError(f"The dicts in {field} have different keys")
        value = {key: [row[key] for row in value] for key in value[0]}
    if isinstance(value, Mapping) and not (value and all(isinstance(k, str) and k and k.isprintable() for k in value)):
        raise ValueError(f"A dict of {field} needs one or more keys, each a name, not {list(value)}")
    columns = {name: numbers(name, part) for name, part in to_columns(field, value).items()}
    for name, array in columns.items():
        if len(array) != rows:
            raise ValueError(f"{label(name)} must have {expected} to match the length of rewards, but has {len(array)}")
    return from_columns(field, columns)


def _ending(name: str, value: ArrayLike, length: int) -> np.ndarray:
    array = flags(name, value)
    if array.shape != (length,):
        raise ValueError(f"{name} must have shape ({length},) to match the length of rewards, not {array.shape}")
    if array[:-1].any():
        raise ValueError(
            f"{name} is True at step {array.argmax()} of {length}, but only the last step can end an episode: "
            "add each episode by itself"
        )
    return array


def _masks(value: ArrayLike, length: int) -> np.ndarray:
    masks = flags(MASKS, value)
    if masks.ndim != 2 or len(masks) not in (length, length + 1):
        raise ValueError(f"{MASKS} must have shape ({length + 1}, choices) or ({length}, choices), not {masks.shape}")
    return masks if len(masks) > length else np.concatenate([masks, np.ones_like(masks[:1])])

"""A batch of actions, checked and turned into what each agent's `set_action` receives."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

# A dict of [n_envs, ...] arrays, a dict for each env, or one array if there is only one part.
Actions = Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike]] | np.ndarray


def actions_per_agent(parts: spaces.Dict, actions: Actions, n_envs: int) -> list[dict[str, object]]:
    named = _by_name(list(parts.keys()), actions)
    if set(named) != set(parts.keys()):
        raise ValueError(f"The game has the actions {list(parts.keys())}, but step() was given {list(named)}")
    columns = [_column(key, space, named[key], n_envs) for key, space in parts.items()]
    return [dict(zip(parts.keys(), row, strict=True)) for row in zip(*columns, strict=True)]


def _by_name(keys: list[str], actions: Actions) -> Mapping[str, object]:
    if isinstance(actions, Mapping):
        return actions
    if np.iterable(actions) and all(isinstance(row, Mapping) for row in actions):
        return {key: [row[key] for row in actions if key in row] for key in set().union(*actions)}
    if len(keys) > 1:
        raise ValueError(f"The game has the actions {keys}, so step() takes a dict of arrays, not {actions!r:.80}")
    return {keys[0]: actions}


def _column(key: str, space: spaces.Space, values: object, n_envs: int) -> list:
    shape = (n_envs, *(space.shape or ()))
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"The action {key!r} must be numbers of shape {shape}, not {values!r:.80}") from None
    if array.shape[:1] != (n_envs,) or array.size != math.prod(shape):
        raise ValueError(f"The action {key!r} must have shape {shape}, not {array.shape}")
    array = array.reshape(shape)
    if not np.isfinite(array).all():
        raise ValueError(f"The action {key!r} holds NaN or infinity")
    if not isinstance(space, spaces.Discrete):
        # The plugin clamps an exported model's actions, so the game should meet the same range in training.
        return array.clip(-1, 1).tolist()
    wrong = (array < 0) | (array >= space.n) | (array % 1 != 0)
    if wrong.any():
        raise ValueError(f"The action {key!r} must be a whole number from 0 to {space.n - 1}, not {array[wrong][0]:g}")
    return array.astype(np.int64).tolist()

"""Any action space as continuous values followed by discrete branches, and the masks of those branches."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import pairwise

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from recall_rl.base.arrays import EnvValue, Rows
from recall_rl.base.spaces.observations import SEPARATOR, ObservationSpec, leaf_spaces
from recall_rl.base.spaces.one_hot import OneHot

MASK_KEY = "action_mask"
MASK_KEYS = MASK_KEY, "action_masks"  # where an observation or an info may hold the mask
NO_BOUND = 1e30  # some envs write float32's limits for an action that has no bound


def mask_keys(keys: Iterable[str]) -> list[str]:
    """Which keys of a flat observation hold the mask: one, or one for each branch, such as "action_mask/0"."""
    return [key for key in keys if key.split(SEPARATOR)[0] in MASK_KEYS]


def mask_in(obs: object, spec: "ActionSpec | None" = None) -> np.ndarray | None:
    """[n, mask size] from a batch of flat observations, if they hold it. Parts named like `spec`'s take its order."""
    if not isinstance(obs, dict) or not (keys := mask_keys(obs)):
        return None
    if spec is not None and spec.parts:
        by_name = {key.partition(SEPARATOR)[2]: key for key in keys}
        wanted = [name for name, part in spec.parts.items() if part.branches]
        keys = [by_name[name] for name in wanted] if wanted and by_name.keys() >= set(wanted) else keys
    return np.concatenate([obs[key].reshape(len(obs[key]), -1) for key in keys], axis=1)


class ActionSpec:
    """Inside Recall, actions are float32 [n, width]: `continuous` values, then a zero-based index per branch.

    Masks are bool [n, mask_size], the branches side by side, and True means allowed.
    Each element of a MultiBinary action is a branch of two. A `squashed` policy's values lie within ±1, whatever the
    space's bounds. A Tuple or Dict space is hybrid: its values and its branches each follow the order of its `parts`.
    """

    def __init__(self, space: spaces.Space, squashed: bool = False, is_part: bool = False) -> None:
        self.space, self.squashed = space, squashed
        self.is_binary = isinstance(space, spaces.MultiBinary)
        self.parts: dict[str, ActionSpec] = {}  # by path, as in `ObservationSpec`; empty unless hybrid
        self.branches: tuple[int, ...] = ()
        self.low = self.high = np.zeros(0, np.float32)
        self._first = np.zeros(1, np.int64)
        if isinstance(space, spaces.Box):
            if not (np.abs([space.low, space.high], dtype=float) < (NO_BOUND if squashed else np.inf)).all():
                raise ValueError(f"A continuous action space must have a finite lower and upper bound, not {space}")
            self.low, self.high = space.low.reshape(-1), space.high.reshape(-1)
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
            self.branches = tuple(np.reshape(counts, -1).tolist())
            self._first = np.asarray(space.start, np.int64).reshape(-1)
        elif self.is_binary:
            self.branches = (2,) * int(np.prod(space.shape or ()))
        elif isinstance(space, spaces.Dict | spaces.Tuple):
            self.parts = {key: ActionSpec(leaf, squashed, True) for key, leaf in leaf_spaces(space)}
            self._tree = ObservationSpec(space) if any(part.width for part in self.parts.values()) else None
            self.low = np.concatenate([self.low, *(part.low for part in self.parts.values())])
            self.high = np.concatenate([self.high, *(part.high for part in self.parts.values())])
            self.branches = tuple(size for part in self.parts.values() for size in part.branches)
        else:
            raise ValueError(
                "The action space must be Box, Discrete, MultiDiscrete or MultiBinary, alone or in Tuple and Dict, "
                f"not {space}"
            )
        self.continuous: int = len(self.low)
        self.width: int = self.continuous + len(self.branches)
        if not self.width and not is_part:
            raise ValueError(f"The action space holds no values: {space}")
        self.shape: tuple[int, ...] = (self.width,) if self.parts else tuple(space.shape or ())
        # Branch b owns the mask columns edges[b] to edges[b + 1].
        self.edges = np.cumsum((0, *self.branches), dtype=np.int64)
        self.mask_size = int(self.edges[-1])
        self.encoded_size = self.continuous + self.mask_size
        self._has_offset = bool(self._first.any())
        low, high = self.low.astype(float), self.high.astype(float)
        is_bounded = np.maximum(-low, high) < NO_BOUND
        self.centre = np.where(is_bounded, high / 2 + low / 2, np.clip(0, low, high)).astype(np.float32)
        self.radius = np.where(is_bounded & (high > low), high / 2 - low / 2, 1).astype(np.float32)
        self.one_hot = OneHot(self.branches)
        self.columns: dict[str, slice] = {}  # of [n, width], for each part
        value, branch = 0, self.continuous
        for key, part in self.parts.items():
            first = value if part.continuous else branch
            self.columns[key] = slice(first, first + part.width)
            value, branch = value + part.continuous, branch + len(part.branches)

    @property
    def flat_space(self) -> spaces.Space:
        """A form that SB3's distributions take: one axis, counting from zero. For a true mixture, the values alone."""
        if self.continuous:
            return spaces.Box(self.low.astype(np.float32), self.high.astype(np.float32)) if self.parts else self.space
        if self.is_binary:
            return spaces.MultiBinary(self.width)
        return spaces.MultiDiscrete(list(self.branches)) if self.shape else spaces.Discrete(self.branches[0])

    def to_env(self, actions: np.ndarray) -> EnvValue:
        """[n, width] as what a VecEnv takes: [n, *shape] members of the space, or a list of n hybrid ones."""
        if self.parts:
            return actions_by_env(self.space, self.to_arrays(actions))
        if self.continuous:
            if self.squashed:
                actions = actions * self.radius + self.centre
            if self.low.dtype.kind != "f":
                actions = np.rint(actions)
            actions = np.minimum(np.maximum(actions, self.low), self.high)
        elif self._has_offset:
            actions = actions.astype(np.int64) + self._first
        return actions.astype(self.space.dtype, copy=False).reshape(len(actions), *self.shape)

    def to_arrays(self, actions: np.ndarray) -> EnvValue:
        """As `to_env`, but hybrid actions become a flat dict of [n, ...] arrays, as episodes hold them."""
        if not self.parts:
            return self.to_env(actions)
        return {key: part.to_env(actions[:, self.columns[key]]) for key, part in self.parts.items()}

    def single(self, env_actions: EnvValue) -> EnvValue:
        """The first of what `to_env` gave. A Box holds arrays, even if they have no axes."""
        return env_actions[0, ...] if isinstance(self.space, spaces.Box) else env_actions[0]

    def from_env(self, actions: EnvValue) -> np.ndarray:
        """What `to_env` or `to_arrays` gives, as [n, width]. Several leading axes become one."""
        if self.parts:
            assert self._tree is not None
            rows = [self._tree.flatten(row) for row in ([actions] if isinstance(actions, Mapping) else actions)]
            filled = [(key, part) for key, part in self.parts.items() if part.width]
            parts = sorted(filled, key=lambda item: self.columns[item[0]].start)
            return np.concatenate([part.from_env([row[key] for row in rows]) for key, part in parts], axis=1)
        flat = np.reshape(actions, (-1 if self.width else len(actions), self.width))
        if self.squashed and self.continuous:
            flat = (flat - self.centre) / self.radius
        return (flat - self._first if self._has_offset else flat).astype(np.float32)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """[n, width] as network input [n, encoded_size]: values clipped and scaled to ±1, then one-hot choices."""
        if not self.continuous:
            return self.one_hot(actions).astype(np.float32, copy=False)
        values = actions[:, : self.continuous]
        values = np.minimum(np.maximum(values if self.squashed else (values - self.centre) / self.radius, -1), 1)
        if not self.branches:
            return values.astype(np.float32, copy=False)
        return np.concatenate([values, self.one_hot(actions[:, self.continuous :])], axis=1, dtype=np.float32)

    def scored_by(self, width: int) -> "ActionSpec":
        """What so many outputs of a policy stand for: this, or one branch with a choice for each cell of its two."""
        is_joint = len(self.branches) == 2 and not self.continuous and self.mask_size < width
        return self._cells if is_joint else self

    @cached_property
    def _cells(self) -> "ActionSpec":
        return ActionSpec(spaces.Discrete(self.branches[0] * self.branches[1]), self.squashed)

    def cells_of(self, actions: Rows) -> Rows:
        """[n, 1] from two branches' [n, 2], as arrays or tensors."""
        return actions[:, :1] * self.branches[1] + actions[:, 1:]

    def cell_masks(self, masks: Rows) -> Rows:
        height, width = self.branches
        return (masks[:, :height, None] & masks[:, None, height:]).reshape(-1, height * width)

    def likeliest(self, logits: np.ndarray) -> np.ndarray:
        """[n, branches]."""
        if self.scored_by(logits.shape[1] + self.continuous) is not self:
            return np.column_stack(np.divmod(logits.argmax(axis=1), self.branches[1]))
        return np.column_stack([logits[:, low:high].argmax(axis=1) for low, high in pairwise(self.edges)])

    def random(self, n: int, masks: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        """[n, width], uniform over what is allowed."""
        values = rng.uniform(-1, 1, (n, self.continuous))
        scores = np.where(True if masks is None else masks, rng.random((n, self.mask_size)), -1)
        choices = [self.likeliest(scores)] if self.branches else []
        parts = [values if self.squashed else values * self.radius + self.centre, *choices]
        return np.column_stack(parts).astype(np.float32)

    def masks(self, value: EnvValue, n: int, active: np.ndarray | None = None) -> np.ndarray | None:
        """A user's masks for `n` rows, checked; None if they allow everything, as rows that are not `active` do.

        A row is one flat array, a sequence with an array per branch, or a dict of these by action. A single row needs
        no batch axis.
        """
        if value is None or not self.branches:
            return None
        if type(value) is list and len(value) == n and all(map(self._is_open, value)):
            return None  # the usual case, found quickly
        masks = self.mask_rows(value, n)
        if active is not None:
            masks[~active] = True
        if np.count_nonzero(masks) == masks.size:
            return None
        open_branches = np.logical_or.reduceat(masks, self.edges[:-1], axis=1)
        if not open_branches.all():
            row, branch = np.argwhere(~open_branches)[0]
            where = f" of branch {branch}" if len(self.branches) > 1 else ""
            raise ValueError(f"The action mask of env {row} forbids every action{where}")
        return masks

    def mask_rows(self, value: EnvValue, n: int) -> np.ndarray:
        """What `masks` takes as a new bool [n, mask_size], whatever it allows."""
        is_plain = type(value) is np.ndarray and value.shape == (n, self.mask_size) and value.dtype != object
        flat = value if is_plain else _flatten_mask(self._rows_first(value, n))
        if flat.size != n * self.mask_size:
            raise ValueError(
                f"Expected {n} action mask(s) of {self.mask_size} values for {self.space}, "
                f"but got {flat.size} values in all"
            )
        if flat.dtype != np.bool_ and not ((flat == 0) | (flat == 1)).all():
            raise ValueError(f"An action mask holds only True (allowed) and False, or 1 and 0, not {value!r:.80}")
        return flat.astype(np.bool_, order="C").reshape(n, self.mask_size)

    def _is_open(self, row: object) -> bool:
        return type(row) is np.ndarray and row.dtype == np.bool_ and row.tobytes() == b"\1" * self.mask_size

    def _rows_first(self, value: EnvValue, n: int) -> EnvValue:
        if isinstance(value, Mapping):
            wanted = [key for key, part in self.parts.items() if part.branches]
            if not wanted or any(key not in value for key in wanted):
                raise ValueError(f"A dict of action masks needs the keys {wanted} of {self.space}, not {list(value)}")
            return np.concatenate([_flatten_mask(value[key]).reshape(n, -1) for key in wanted], axis=1)
        if isinstance(value, list | tuple) and value and all(isinstance(row, Mapping) for row in value):
            return [self._rows_first(row, 1) for row in value]
        rows = value if n > 1 and (isinstance(value, list | tuple) or np.ndim(value) > 1) else ()
        if not all(np.isscalar(row) or _flatten_mask(row).size == self.mask_size for row in rows):
            raise ValueError(
                f"A batch of action masks has one row of {self.mask_size} values for each of the {n} envs. "
                "Join masks that are split by branch with np.concatenate(masks, axis=1)."
            )
        return value


def actions_by_env(space: spaces.Space, actions: EnvValue) -> EnvValue:
    """What `to_env` or `to_arrays` gives, as `to_env` does."""
    if not isinstance(actions, dict):
        return actions
    # A Box holds arrays, even if they have no axes.
    parts = [(actions[key], (...,) if isinstance(leaf, spaces.Box) else ()) for key, leaf in leaf_spaces(space)]
    return [nested(space, (part[row, *rest] for part, rest in parts)) for row in range(len(parts[0][0]))]


def actions_by_part(space: spaces.Space, actions: EnvValue) -> EnvValue:
    """What `to_env` or `to_arrays` gives, as a Gymnasium vector env takes it: nested like the space, then [n, ...]."""
    if space.shape is not None:
        return np.asarray(actions)
    if isinstance(actions, dict):
        return nested(space, (actions[key] for key, _ in leaf_spaces(space)))
    empty: EnvValue = create_empty_array(space, len(actions))
    return concatenate(space, actions, empty)


def nested(space: spaces.Space, leaves: Iterator[EnvValue]) -> EnvValue:
    if isinstance(space, spaces.Dict):
        return {key: nested(part, leaves) for key, part in space.spaces.items()}
    return tuple(nested(part, leaves) for part in space.spaces) if isinstance(space, spaces.Tuple) else next(leaves)


def _flatten_mask(value: EnvValue) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:  # branches of different sizes
        return np.concatenate([_flatten_mask(part) for part in value])
    if array.dtype == object and array.ndim:
        return np.concatenate([_flatten_mask(part) for part in array])
    return array.reshape(-1)

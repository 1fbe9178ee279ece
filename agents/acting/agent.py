"""A trained policy, ready to play. This module does not import torch."""

import os
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from recall_rl.base.arrays import Arrays, count_rows
from recall_rl.base.normalizer import Normalizer
from recall_rl.base.protocols import Policy
from recall_rl.base.spaces.actions import mask_in

# What opens a file, by its suffix. Each is imported only when it is needed, so an ONNX file needs no torch.
_LOADERS = {
    ".onnx": "recall_rl.agents.export.runtime:load_agent",
    ".zip": "recall_rl.agents.sb3.checkpoints.opening:load_agent",
}


class Agent:
    """Raw observations in, actions for the env out, with the memory kept inside.

    Get one from `model.agent()` or `Agent.load(path)`. Its `deterministic` says how it plays unless it is told:
    True for the likeliest actions, and False if `train` has found sampled ones better.
    """

    def __init__(
        self,
        _policy: Policy,
        _normalizer: Normalizer | None = None,
        _requires_masks: bool = False,
        _plays_sampled: bool = False,
    ) -> None:
        self._policy, self.normalizer, self._requires_masks = _policy, _normalizer, _requires_masks
        self.deterministic = not _plays_sampled
        self._state: np.ndarray | None = None

    @staticmethod
    def load(
        path: str | os.PathLike[str],
        *,
        custom_objects: dict[str, Any] | None = None,
        trusted: bool = False,
        max_bytes: int | None = None,
    ) -> "Agent":
        """From a checkpoint, with the options of `recall_rl.load`, or from an exported .onnx, which needs no torch."""
        if isinstance(path, str | os.PathLike) and os.fspath(path).lower().endswith(".onnx"):
            return resolve_name(_LOADERS[".onnx"])(path)
        return resolve_name(_LOADERS[".zip"])(path, custom_objects or {}, trusted, max_bytes)

    @property
    def observation_space(self) -> spaces.Space:
        """As the policy reads it: nested parts side by side, and a picture's channels first."""
        return self._policy.observations.space

    @property
    def action_space(self) -> spaces.Space:
        return self._policy.actions.space

    def state_dict(self) -> dict[str, np.ndarray]:
        """A copy of what it remembers, for a saved game or a server's session.

        "memory" is float32 [episodes, size], with no rows after `reset()`. The weights are not in it.
        """
        empty = np.zeros((0, self._policy.state_size), np.float32)
        return {"memory": empty if self._state is None else self._state.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Remember what `state_dict()` gave, of this agent or of another with the same weights. Lists serve too."""
        try:
            with np.errstate(over="ignore"):
                memory = np.array(state["memory"], np.float32, order="C")
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"Expected what Agent.state_dict() returns, not {state!r:.80}") from None
        size = self._policy.state_size
        if memory.shape[1:] != (size,) and memory.shape != (0,):
            raise ValueError(f"This agent's memory has the shape [episodes, {size}], not {list(memory.shape)}")
        if not np.isfinite(memory).all():
            raise ValueError("The memory holds NaN or infinite values")
        self._state = memory if len(memory) else None

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Forget everything, as at an episode's start. In a batch, `rows` picks by index or with a bool for each."""
        if rows is None:
            self._state = None
        elif self._state is not None:
            chosen = np.atleast_1d(rows)
            if chosen.size and chosen.dtype.kind not in "bi":
                raise ValueError(f"rows must be bools or indices, not {rows!r:.80}")
            try:
                self._state[chosen if chosen.size else []] = 0
            except IndexError:
                raise ValueError(f"{rows!r:.80} does not fit a batch of {len(self._state)}") from None

    def act(self, obs: object, action_masks: object = None, deterministic: bool | None = None) -> Any:
        """One step, for one observation or a batch. In `action_masks`, True means allowed.

        :param deterministic: True takes the likeliest action, and False samples one. By default, the agent's own way.
        """
        policy, deterministic = self._policy, self.deterministic if deterministic is None else deterministic
        batch, is_batched = policy.observations.batch(obs)
        rows = count_rows(batch)
        state = np.zeros((rows, policy.state_size), np.float32) if self._state is None else self._state
        if len(state) != rows:
            raise ValueError(f"This agent remembers {len(state)} episode(s) and got {rows}. Call reset() first.")
        masks = masks_for(policy, batch, rows, action_masks, self._requires_masks)
        if self.normalizer is not None:
            batch = self.normalizer(batch)
        actions, self._state = policy.act(batch, state, masks, deterministic)
        actions = policy.actions.to_env(actions)
        return actions if is_batched else policy.actions.single(actions)


def masks_for(policy: Policy, obs: Arrays, rows: int, given: object, required: bool) -> np.ndarray | None:
    if given is None:
        given = mask_in(obs, policy.actions)
    if given is None and required:
        raise ValueError(
            "This model saw actions forbidden in training, so it needs action_masks=. "
            "recall_rl.evaluate and recall_rl.EvalCallback supply them; SB3's own do not."
        )
    return policy.actions.masks(given, rows)

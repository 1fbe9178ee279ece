"""Every episode of a demonstration ends: one that did not terminate counts as truncated."""

from typing import Any

import numpy as np

from recall_rl.episodes.episode import Episode, checked_episode


def finished_episode(
    obs: Any, actions: Any, rewards: Any, *, terminated: bool, truncated: bool = False, action_masks: Any = None
) -> Episode:
    """A checked episode, from the flags of its last step."""
    last = np.arange(len(rewards)) == len(rewards) - 1
    truncated = truncated or not terminated
    return checked_episode(obs, actions, rewards, last & terminated, last & truncated, action_masks=action_masks)

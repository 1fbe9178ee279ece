"""SB3's `predict`, with masks and checks."""

import warnings
from typing import Any

import numpy as np

from recall_rl.agents.acting.masks import masks_for
from recall_rl.agents.acting.runners import runner_of
from recall_rl.base.arrays import count_rows


def predict(
    policy: Any, observation: Any, state: Any, episode_start: Any, deterministic: bool, action_masks: Any
) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
    if policy.training:
        policy.set_training_mode(False)
    runner = runner_of(policy)
    layout = runner.network.layout
    obs, is_batched = runner.observations.batch(observation)
    rows = count_rows(obs)
    starts = None if episode_start is None else np.asarray(episode_start, np.bool_).reshape(-1)
    if starts is not None and len(starts) != rows:
        raise ValueError(f"episode_start has {len(starts)} values for {rows} observation(s)")
    watch_for_lost_state(policy, state is None and runner.state_size > 0 and (starts is None or not starts.all()))
    if state is None:
        before = np.zeros((rows, runner.state_size), np.float32)
    else:
        expected = (layout.shape.num_layers, rows, layout.shape.hidden_size)
        if [np.shape(part) for part in state] != [expected] * 2:
            raise ValueError(
                f"For {rows} observation(s), state must be two arrays of shape {expected}, as predict returned them, "
                f"not {[np.shape(part) for part in state]}"
            )
        before = np.ascontiguousarray(layout.from_pair([np.asarray(part) for part in state]), np.float32)
        if starts is not None:
            before[starts] = 0
    masks = masks_for(runner, obs, rows, action_masks, requires_masks(policy))
    actions, after = runner.act(obs, before, masks, deterministic)
    actions = runner.actions.to_env(actions)
    if not is_batched:
        actions = actions[0] if runner.actions.parts else actions.squeeze(axis=0)
    return actions, layout.to_pair(after) if layout.shape.hidden_size else None


def requires_masks(policy: Any) -> bool:
    """Whether it saw an action forbidden in training, and so never learnt to avoid it unaided."""
    return policy.__dict__.get("requires_masks", False)


def watch_for_lost_state(policy: Any, is_lost: bool) -> None:
    """One call with no state is an episode's first step. Two in a row is a loop that drops the memory."""
    notes = policy.__dict__
    if is_lost and notes.get("_state_was_lost") and not notes.get("_warned_of_lost_state"):
        notes["_warned_of_lost_state"] = True
        warnings.warn(
            "predict() was called again with no state, so the policy remembers nothing. Pass back the state that it "
            "returns, or use model.agent(), which keeps its own.",
            stacklevel=4,
        )
    notes["_state_was_lost"] = is_lost

"""SB3's `predict` over any of our policies, and an `Agent` over any of SB3's."""

import inspect
import warnings
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from recall_rl.agents.acting.agent import Agent, masks_for
from recall_rl.agents.acting.snapshot import frozen_copy, plays_sampled, requires_masks, uncompiled
from recall_rl.agents.networks.states import PairShape, StateLayout
from recall_rl.agents.sb3.own_forward import runner_for
from recall_rl.base.arrays import Arrays, count_rows
from recall_rl.base.normalizer import Normalizer
from recall_rl.base.protocols import Policy
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec

State: TypeAlias = tuple[np.ndarray, ...] | None


class Predicts:
    """A mixin that goes before SB3's policy class."""

    def predict(
        self,
        observation: object,
        state: State = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = False,
        action_masks: object = None,
    ) -> tuple[np.ndarray, State]:
        policy = cast(BasePolicy, self)
        return predict(policy, runner_for(policy), observation, state, episode_start, deterministic, action_masks)


def predict(
    policy: nn.Module, runner: Policy, observation: object, state: State, episode_start: ArrayLike | None,
    deterministic: bool, action_masks: object,
) -> tuple[np.ndarray, State]:  # fmt: skip
    """`runner` acts for `policy`. The state travels as the two halves of an LSTM's, whatever the memory is."""
    if policy.training and isinstance(policy, BasePolicy):
        policy.set_training_mode(False)
    size, network = runner.state_size, getattr(runner, "network", None)
    layout = StateLayout(PairShape(1, -(-size // 2)), size, 0, False) if network is None else network.layout
    obs, is_batched = runner.observations.batch(observation)
    rows = count_rows(obs)
    starts = None if episode_start is None else np.asarray(episode_start, np.bool_).reshape(-1)
    if starts is not None and len(starts) != rows:
        raise ValueError(f"episode_start has {len(starts)} values for {rows} observation(s)")
    _watch_for_lost_state(policy, state is None and size > 0 and (starts is None or not starts.all()))
    if state is None:
        before = np.zeros((rows, size), np.float32)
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


class StockRunner:
    """The `Policy` protocol over the `predict` of a stock policy that has no memory."""

    state_size = 0

    def __init__(self, policy: BasePolicy) -> None:
        self.policy, self._takes_masks = policy, "action_masks" in inspect.signature(policy.predict).parameters
        self.observations, self.actions = ObservationSpec(policy.observation_space), ActionSpec(policy.action_space)

    def act(
        self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        if masks is not None and not self._takes_masks:
            raise ValueError(f"A stock {type(self.policy).__name__} cannot obey action masks")
        options: dict[str, Any] = {} if masks is None else {"action_masks": masks}
        return self.actions.from_env(self.policy.predict(obs, deterministic=deterministic, **options)[0]), state


def snapshot(policy: BasePolicy, normalizer: Normalizer | None) -> Agent:
    """Draws no random numbers."""
    policy = uncompiled(policy)
    is_known = isinstance(policy, RecurrentActorCriticPolicy) or hasattr(getattr(policy, "actor", None), "memories")
    runner = (runner_for if is_known else StockRunner)(frozen_copy(policy))
    return Agent(runner, normalizer, requires_masks(policy), plays_sampled(policy))


def _watch_for_lost_state(policy: nn.Module, is_lost: bool) -> None:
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

"""The Collector under SB3's names: the attributes that its code and users' scripts read, and callbacks' `locals`."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback, ProgressBarCallback

from recall_rl.agents.acting.collector import Collector, Decide, Transition
from recall_rl.agents.networks.network import is_overridden
from recall_rl.wrappers.attaching import attach
from recall_rl.wrappers.vector.feed import Feed


def _of_collector(name: str) -> Any:
    return property(
        lambda model: getattr(model.collector, name), lambda model, new: setattr(model.collector, name, new)
    )


class Stepping(BaseAlgorithm):
    use_masking: bool
    _last_obs = _of_collector("obs")
    _last_original_obs = _of_collector("raw_obs")
    _last_episode_starts = _of_collector("starts")

    @cached_property
    def collector(self) -> Collector:
        """Holds the running episodes. In a callback's `on_step`, its `transition` is the step just taken."""
        return Collector()

    def _connect(self) -> Collector:
        """The collector, on the env that the model has now. A callback may set another in the middle of a run."""
        collector = self.collector
        feed = vars(collector).get("feed")
        if feed is None or feed.venv is not self.env:
            assert self.env is not None and self.policy is not None  # noqa: PT018
            feed = collector.feed = Feed(self.env, self.policy.squash_output)
        feed.use_masking = self.use_masking
        return collector

    def _start_episodes(self) -> None:
        self._connect().reset(self.num_timesteps)

    def _running(self) -> Collector:
        """The collector, with new episodes if it has none."""
        if self.collector.obs is None:
            attach(self.env, self)
            self._start_episodes()
        return self._connect()

    def _take_step(
        self, decide: Decide, keep: Callable[[Transition], None], callback: BaseCallback, more_locals: dict[str, Any]
    ) -> tuple[Transition, bool]:
        """One step of every env, shown to the callback and then kept. Also returns whether the run may go on."""
        collector, env, carry_on = self._running(), self.env, True
        if collector.masks is not None:
            vars(self.policy)["requires_masks"] = True
        step = collector.step(decide, self.num_timesteps)
        self.num_timesteps += step.size
        try:
            if not is_idle(callback):
                if _reads_locals(callback):
                    callback.update_locals(more_locals | {"callback": callback} | self._locals(step))
                carry_on = bool(callback.on_step())
        finally:  # also when a callback stops the run, or the model would be a step behind its envs
            collector.advance(step)
            if self.env is not env:  # which counts as the end of every episode
                collector.abandon()
                collector.starts = np.ones_like(collector.starts)
            keep(step)
        self._note_episodes(step)
        return step, carry_on

    def _locals(self, step: Transition) -> dict[str, Any]:
        """The names that SB3's loops show to callbacks, and `transition`."""
        results = {"new_obs": step.following.obs, "rewards": step.rewards, "dones": step.dones, "infos": step.infos}
        return results | {"self": self, "env": self.env, "action_masks": step.masks, "transition": step}

    def _note_episodes(self, step: Transition) -> None:
        if step.episodes is None or is_overridden(self._update_info_buffer):
            self._update_info_buffer(step.infos, step.dones)  # type: ignore[arg-type]
        elif step.episodes:  # spares a look at every env's info
            assert self.ep_info_buffer is not None and self.ep_success_buffer is not None  # noqa: PT018
            self.ep_info_buffer.extend(step.episodes)
            self.ep_success_buffer.extend(one["is_success"] for one in step.episodes if "is_success" in one)


def _reads_locals(callback: BaseCallback) -> bool:
    """Whether it may look at a step's `locals`, whose tensors cost about as much to make as a small env's step."""
    if type(callback) is CallbackList:
        return any(map(_reads_locals, callback.callbacks))
    is_known = is_idle(callback) or type(callback) is ProgressBarCallback
    return not is_known and vars(type(callback)).get("_needs_locals", True)  # a user's subclass does not inherit it


def is_idle(callback: BaseCallback) -> bool:
    """Whether it is SB3's placeholder for no callback."""
    return type(callback) is ConvertCallback and callback.callback is None

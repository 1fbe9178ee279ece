"""SB3's callbacks, as the `Watcher` of a learner's steps."""

import contextlib
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback, ProgressBarCallback

from recall_rl.agents.networks.network import is_overridden
from recall_rl.agents.sb3 import random_streams
from recall_rl.base.transition import Transition
from recall_rl.wrappers.rewards.wrapper import without_bonus


class CallbackWatcher:
    """`model` is a `Front`. `names` go into every step's `locals`."""

    def __init__(self, model: Any, callback: BaseCallback, names: dict[str, Any]) -> None:
        self._model, self._callback, self._names = model, callback, names
        self.is_idle, self.start_episodes = _is_idle(callback), model._ensure_episodes

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        model = self._model
        if not self.is_idle:
            self._callback.on_rollout_start()
            random_streams.lend(model)
            model._sync()
        with without_bonus(model.env if hasattr(model, "reward_providers") else None):  # the learner has them
            yield

    def on_step(self, step: Transition) -> bool:
        model, callback = self._model, self._callback
        model.num_timesteps += step.size
        if step.masks is not None:
            vars(model.policy)["requires_masks"] = True
        if self.is_idle:
            return True
        if _reads_locals(callback):
            results = {"new_obs": step.following.obs, "rewards": step.rewards, "dones": step.dones, "infos": step.infos}
            ours = {"self": model, "env": model.env, "callback": callback, "action_masks": step.masks}
            callback.update_locals(self._names | results | ours | {"transition": step} | model._step_locals(step))
        try:
            return bool(callback.on_step())
        finally:
            random_streams.lend(model)  # it may have made or trained another
            model._after_callback(step)

    def after_step(self, step: Transition) -> None:
        model = self._model
        if step.episodes is None or is_overridden(model._update_info_buffer):
            model._update_info_buffer(step.infos, step.dones)
        elif step.episodes:  # spares a look at every env's info
            model.ep_info_buffer.extend(step.episodes)
            model.ep_success_buffer.extend(one["is_success"] for one in step.episodes if "is_success" in one)
        model._after_step(step, self._names.get("log_interval"))


def _reads_locals(callback: BaseCallback) -> bool:
    """Whether it may look at a step's `locals`, whose tensors cost about as much to make as a small env's step."""
    if type(callback) is CallbackList:
        return any(map(_reads_locals, callback.callbacks))
    is_known = _is_idle(callback) or type(callback) is ProgressBarCallback
    return not is_known and vars(type(callback)).get("_needs_locals", True)  # a user's subclass does not inherit it


def _is_idle(callback: BaseCallback) -> bool:
    """Whether it is SB3's placeholder for no callback."""
    return type(callback) is ConvertCallback and callback.callback is None

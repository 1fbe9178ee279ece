"""A learner's steps under SB3's callbacks. Settings are the model's attributes, and are passed on as they change."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar, cast

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback, ProgressBarCallback

from recall_rl.agents.acting.collector import Collector
from recall_rl.agents.learners.loop import Collected, collect
from recall_rl.agents.learners.protocol import Context, Learner
from recall_rl.agents.networks.network import is_overridden
from recall_rl.agents.sb3 import random_streams
from recall_rl.agents.sb3.checkpoints import carried
from recall_rl.base.arrays import Rows
from recall_rl.base.peers import ALONE, Peers
from recall_rl.base.transition import Transition
from recall_rl.wrappers.attaching import attach
from recall_rl.wrappers.rewards.wrapper import without_bonus
from recall_rl.wrappers.vector.feed import Feed

Kind = TypeVar("Kind", bound=Learner)


def _of_collector(name: str) -> Rows:
    return property(
        lambda model: getattr(model.collector, name), lambda model, new: setattr(model.collector, name, new)
    )


class Collecting(BaseAlgorithm, Generic[Kind]):
    peers: Peers = ALONE  # the workers that share this run
    _shared: ClassVar[dict[str, str]] = {}  # the learner's attributes that a user may replace, by their names here
    _learner: Kind
    _context: Context
    _settings: object
    _last_obs = _of_collector("obs")
    _last_original_obs = _of_collector("raw_obs")
    _last_episode_starts = _of_collector("starts")

    @property
    def learner(self) -> Kind:
        """The plain object that does the learning, as `learners.protocol.Learner` describes it."""
        self._sync()
        return self._learner

    @cached_property
    def collector(self) -> Collector:
        """Holds the running episodes. In a callback's `on_step`, its `transition` is the step just taken."""
        return Collector()

    def episodes_state(self) -> dict[str, Any] | None:
        """What the running episodes have left in the model, for a checkpoint. None if they cannot be carried on."""
        if self.collector.obs is None or self.collector.transition is not None:
            return None
        running = getattr(self._learner, "running", {})
        return self.collector.state_dict() | {f"_last_{name}": value for name, value in running.items()}

    def load_episodes_state(self, state: Mapping[str, Any]) -> None:
        self._connect().load_state_dict(state)
        for name, value in (running := getattr(self._learner, "running", {})).items():
            if isinstance(value, dict):  # what was added since, such as a reward provider, starts with nothing
                value |= state.get(f"_last_{name}", {})
            else:
                running[name] = state.get(f"_last_{name}", value)

    def _sync(self) -> None:
        """Tell the learner what has changed in the model, by SB3's hand or a user's."""
        context, settings = self._context, vars(self._settings)
        for name in settings:
            settings[name] = getattr(self, name)
        for name, theirs in self._shared.items():
            setattr(self._learner, theirs, getattr(self, name))
        context.env, context.collector, context.peers = self.env, self.collector, self.peers
        context.steps, context.total_steps = self.num_timesteps, self._total_timesteps
        context.progress_remaining = self._current_progress_remaining
        context.logger = vars(self).get("_logger", context.logger)

    def _collect(self, callback: BaseCallback, names: dict[str, Any], until: float = math.inf) -> Collected:
        """Once `_sync` has run. `names` are for callbacks' `locals`."""
        watcher = _CallbackWatcher(self, callback, names)
        self._context.is_watched = not watcher.is_idle
        collected = collect(self._learner, self._context, watcher, until)
        self.num_timesteps = self._context.steps
        if not collected.goes_on or self.num_timesteps >= self._total_timesteps:
            carried.take_note(self)
        if collected.goes_on:
            callback.on_rollout_end()
            random_streams.lend(self)
            self.peers.before_update()
        return collected

    def _step_locals(self, step: Transition) -> dict[str, Any]:
        return {"actions": step.env_actions}

    def _after_callback(self, step: Transition) -> None:
        self._sync()

    def _after_step(self, step: Transition, log_interval: int | None) -> None:
        """As off-policy algorithms do in SB3, it follows the progress at each step, and logs by episodes."""
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        for _ in range(np.count_nonzero(step.dones)):
            self._episode_num += 1
            if log_interval is not None and self._episode_num % log_interval == 0:
                self.dump_logs()

    def _connect(self) -> Collector:
        """The collector, on the env that the model has now. A callback may set another in the middle of a run."""
        collector = self.collector
        feed = vars(collector).get("feed")
        if feed is None or feed.venv is not self.env:
            assert self.env is not None
            feed = collector.feed = Feed(self.env, self._learner.actor.actions.squashed)
        feed.use_masking = getattr(self, "use_masking", True)
        return collector

    def _start_episodes(self) -> None:
        self._connect().reset(self.num_timesteps)

    def _ensure_episodes(self) -> None:
        if self._connect().obs is None:
            attach(self.env, self)
            self._start_episodes()


class _CallbackWatcher:
    """The loop's `Watcher`. `names` go into every step's `locals`."""

    def __init__(self, model: Collecting[Any], callback: BaseCallback, names: dict[str, Any]) -> None:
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
            model._update_info_buffer(cast(list, step.infos), step.dones)
        elif step.episodes:  # spares a look at every env's info
            cast(deque, model.ep_info_buffer).extend(step.episodes)
            successes = (one["is_success"] for one in step.episodes if "is_success" in one)
            cast(deque, model.ep_success_buffer).extend(successes)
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

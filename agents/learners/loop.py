"""The steps between two updates, for every learner."""

import math
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from recall_rl.agents.learners.protocol import Context, Learner
from recall_rl.base.arrays import Arrays
from recall_rl.base.protocols import Decision
from recall_rl.base.transition import Transition


class Watcher(Protocol):
    """Whoever drives the run. Each call may change the `Context`."""

    def watching(self) -> AbstractContextManager[None]:
        """Lies around the steps."""

    def start_episodes(self) -> None:
        """Unless the collector has running ones in the context's env."""

    def on_step(self, step: Transition) -> bool:
        """Before the step is kept. False stops the run."""

    def after_step(self, step: Transition) -> None: ...


class Collected(NamedTuple):
    steps: int
    is_due: bool  # an update
    goes_on: bool


def collect(learner: Learner, context: Context, watcher: Watcher, until: float = math.inf) -> Collected:
    """Step the envs until an update is due, the watcher stops the run, or the run has taken `until` steps."""
    decide = getattr(learner, "decide", None) or partial(_sample, learner)
    getattr(learner, "begin", _nothing)()
    with watcher.watching():
        first, is_due, goes_on = context.steps, False, True
        while goes_on and not is_due and context.steps < until:
            watcher.start_episodes()
            collector, env = context.collector, context.env
            step = collector.step(decide, context.steps)
            context.steps += step.size
            try:
                goes_on = watcher.on_step(step)
            finally:  # also if the watcher raises, or the learner would be a step behind its envs
                collector.advance(step)
                if context.env is not env:  # which counts as the end of every episode
                    collector.abandon()
                    collector.starts = np.ones_like(collector.starts)
                is_due = learner.observe(step)
            watcher.after_step(step)
    steps, goes_on = context.peers.end_rollout(context.steps - first, goes_on)
    context.steps = first + steps
    if goes_on:
        watcher.start_episodes()
    getattr(learner, "end", _nothing)(goes_on)
    return Collected(steps, is_due, goes_on)


def _sample(learner: Learner, obs: Arrays, state: np.ndarray, masks: np.ndarray | None) -> Decision:
    return Decision(*learner.policy().act(obs, state, masks, False))


def _nothing(*_: bool) -> None: ...

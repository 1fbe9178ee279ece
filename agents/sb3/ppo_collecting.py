"""How RecurrentPPO plays a rollout, and turns its rewards into advantages and returns."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
import sb3_contrib
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.acting.collector import Transition
from recall_rl.agents.acting.runners import network_of, runner_of
from recall_rl.agents.learners.ppo.centering import center_values
from recall_rl.agents.learners.ppo.credit import Credit
from recall_rl.agents.learners.ppo.growth import growth_at
from recall_rl.agents.learners.ppo.reward_scale import RewardScale
from recall_rl.agents.learners.ppo.rollout import Rollout
from recall_rl.agents.learners.ppo.search import Search
from recall_rl.agents.sb3.guidance import GuidedAlgorithm
from recall_rl.agents.sb3.stepping import is_idle
from recall_rl.agents.sb3.stock_names import StockNames
from recall_rl.base.arrays import Arrays, map_arrays
from recall_rl.base.processes import blas_threads
from recall_rl.base.protocols import Decision, Explorer
from recall_rl.wrappers.rewards.wrapper import without_bonus
from recall_rl.wrappers.vector.privileged import PrivilegedReader


class Collecting(StockNames, GuidedAlgorithm, sb3_contrib.RecurrentPPO):
    policy: RecurrentActorCriticPolicy
    rollout_buffer: Rollout
    sequence_length: int | None
    normalize_reward: bool
    novelty_bonus: float
    rollout_growth: int
    center_values: bool
    framework: str
    _reward_scale: RewardScale
    _credit: Credit | None
    _search: Search | None
    _backend: Any = None
    _privileged = PrivilegedReader()
    _returns = np.zeros(0)  # of the running episodes, discounted, for the reward's scale

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        if self._is_foreign(rollout_buffer):
            return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)
        if (n_rollout_steps, self.sequence_length) != (rollout_buffer.first_size, rollout_buffer.sequence_length):
            raise ValueError("n_steps and sequence_length cannot change once a model is built. Pass them to load().")
        self.policy.set_training_mode(False)
        size = n_rollout_steps * self.n_envs * self.peers.count
        rollout_buffer.grow(growth_at(self.num_timesteps, self._total_timesteps, size, self.rollout_growth))
        rollout_buffer.reset()
        rollout_buffer.peers = self.peers
        callback.on_rollout_start()
        if self.use_sde:  # after the callback, so that a checkpoint it saves need not hold the noise
            self.policy.reset_noise(env.num_envs)
        if self._signals is not None:
            self._signals.begin()
        start = self.num_timesteps
        with without_bonus(env):  # a RewardWrapper's providers are this model's
            goes_on = self._fill(rollout_buffer, callback)
        steps, goes_on = self.peers.end_rollout(self.num_timesteps - start, goes_on)
        self.num_timesteps = start + steps
        if not goes_on:
            if self._signals is not None:
                self._signals.abandon(rollout_buffer)
            return False
        with blas_threads(1):  # its products are small
            self._finish(rollout_buffer)
        callback.on_rollout_end()
        return True

    def episodes_state(self) -> dict[str, Any] | None:
        self._take_back_states()
        state, signals = super().episodes_state(), {"_last_signals": self._signals.running} if self._signals else {}
        return state and state | signals | {"_last_returns": self._returns}

    def load_episodes_state(self, state: Mapping[str, Any]) -> None:
        self._take_back_states()
        super().load_episodes_state(state)
        self._returns = state["_last_returns"]
        if self._signals is not None:  # a provider that was added since starts with nothing
            self._signals.running |= state.get("_last_signals", {})

    def _fill(self, rollout: Rollout, callback: BaseCallback) -> bool:
        """False if a callback stopped it."""
        explorer, is_watched = self._explorer(), not is_idle(callback)

        def decide(obs: Arrays, state: np.ndarray, masks: np.ndarray | None) -> Decision:
            return explorer.explore(obs, state, masks, self._privileged.read(self.env))

        def keep(step: Transition) -> None:
            nonlocal explorer
            if is_watched:  # the callback may have changed anything
                explorer = self._explorer()
                self._take_back_locals(step)
            if np.count_nonzero(rows := step.truncated):
                final_obs = map_arrays(lambda obs: obs[rows], step.final_obs)
                final = final_obs, step.decision.state[rows], self._privileged.read_final(rows)
                rollout.final_values[rollout.pos, rows] = explorer.values(*final)
            if rollout.privileged is not None:
                rollout.privileged[rollout.pos] = self._privileged.latest
            active = None if step.size == self.n_envs else step.active
            rollout.record(step.obs, step.starts, step.state, step.decision, step.rewards, step.masks, active)
            if self._signals is not None:
                self._signals.record(step, explorer, self._privileged)

        self._take_back_states()
        if self._privileged.size:
            rollout.privileged = np.zeros((*rollout.rewards.shape, self._privileged.size), np.float32)
        context = {"rollout_buffer": rollout, "n_rollout_steps": rollout.buffer_size}
        for index in range(rollout.buffer_size):
            if self.use_sde and self.sde_sample_freq > 0 and index % self.sde_sample_freq == 0:
                self.policy.reset_noise(self.n_envs)
            if self.peers.is_lagging(index / rollout.buffer_size):
                rollout.cut(self.collector.starts)
                break
            context["n_steps"] = index
            if not self._take_step(decide, keep, callback, context)[1]:
                return False
        return True

    def _finish(self, rollout: Rollout) -> None:
        """From a full rollout's rewards to its advantages and returns."""
        collector, explorer, rewards = self._running(), self._explorer(), rollout.rewards
        left = self._current_progress_remaining
        bonus = 0.0 if self._search is None else self.novelty_bonus * self._search(rollout, collector.starts, left)
        if self.normalize_reward:
            rewards[:] = self._reward_scale(rewards, rollout, self._returns, self.gamma)
        collector.feed.warn_if_tiny(rewards)
        collector.feed.warn_if_out_of_bounds(rollout.real(rollout.observations))
        rewards *= self.extrinsic_strength
        earned = rewards + bonus
        rewards[:] = earned + self.gamma * rollout.final_values
        last = collector.obs, collector.fresh_state(), self._privileged.read(self.env)
        rollout.compute_returns_and_advantage(values := explorer.values(*last), collector.starts)
        if self.center_values:
            values = center_values(self.policy.value_net, rollout, values, collector.starts)
        if self._credit is not None:
            rollout.advantages = self._credit(network_of(self.policy), rollout, earned, values, collector.starts)
            for name, value in zip(("gamma", "gae_lambda"), self._credit.setting(rollout), strict=True):
                self.logger.record(f"train/actor_{name}", value)
        if not self.extrinsic_strength:  # only the critic's noise is in them
            rollout.advantages = np.zeros_like(rewards)
        if self._signals is not None:
            self._signals.finish(rollout, explorer.critic_latent(*last), collector.starts)
            self._signals.report.write(self.logger)

    def _explorer(self) -> Explorer:
        if self.framework == "torch":
            return runner_of(self.policy)
        if self._backend is None:
            self._backend = import_module(f"recall_rl.agents.{self.framework}.backend").Backend(self)
        return self._backend.runner()

    def _is_foreign(self, buffer: object) -> bool:
        """A buffer of sb3-contrib's, or of a user's, is filled and learned from by sb3-contrib's own loops."""
        if isinstance(buffer, Rollout):
            return False
        own = "sequence_length", "normalize_reward", "adaptive_credit", "novelty_bonus", "barrier_ratio"
        needs = [name for name in (*own, "center_values", "reward_providers", "cloning") if vars(self)[name]]
        needs += ["rollout_growth"] * (self.rollout_growth > 1)
        needs += ["action masks"] * (self.collector.masks is not None) + [self.framework] * (self.framework != "torch")
        if needs:
            raise ValueError(
                f"With a {type(buffer).__name__} as the rollout buffer, there can be no {', '.join(needs)}"
            )
        return True

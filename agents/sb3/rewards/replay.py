"""Fresh rewards for a stock off-policy model: its buffer keeps the task's, and the providers score each batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import HerReplayBuffer

from recall_rl.agents.sb3.replay_buffer import EpisodeReplayBuffer
from recall_rl.base.arrays import Arrays, map_arrays, named, unnamed
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.episodes.sequences import Sequences, read_sequences
from recall_rl.episodes.store import Draw, EpisodeStore
from recall_rl.wrappers.rewards.networks import as_numpy
from recall_rl.wrappers.rewards.provider import empty_states, traits_of
from recall_rl.wrappers.rewards.training import MINIBATCH_STEPS, context_of, learns, score
from recall_rl.wrappers.rewards.wrapper import TASK_REWARD, BonusWrapper, find_wrapper

UPDATE_INTERVAL = 4  # batches drawn for each update of the providers, as in Recall's SAC
LONG_ROWS = 8  # in the update of a provider that reads more than single steps
GOAL = "desired_goal"
_HOOKS = "add", "sample", "__getstate__"


class Context(NamedTuple):
    """Around each drawn step, a stretch of its episode."""

    batch: Sequences
    offsets: np.ndarray  # [B]: where in its row the drawn step is


Reader = Callable[[int, int], Context]  # given the most steps to read before the drawn ones, and from them on


class Rescorer:
    """Stands in front of the buffer's `add` and `sample`. A pickle of the buffer holds nothing of it."""

    def __init__(self, model: Any) -> None:
        self._model, self._buffer = model, model.replay_buffer
        if not isinstance(self._buffer, ReplayBuffer):
            raise TypeError(f"RewardWrapper cannot read a {type(self._buffer).__name__}. Give it rescore=False.")
        self._sensors = ObservationSpec(model.observation_space).sensors
        size = 0 if isinstance(self._buffer, EpisodeReplayBuffer) else self._buffer.buffer_size
        self._places = np.arange(size * model.n_envs).reshape(size, model.n_envs, 1)

    def attach(self) -> None:
        vars(self._buffer).update(zip(_HOOKS, (self.add, self.sample, self._pickled), strict=True))

    def add(
        self, obs: Arrays, next_obs: Arrays, action: np.ndarray, reward: np.ndarray, done: np.ndarray,
        infos: Sequence[dict[str, Any]], **options: Any,
    ) -> None:  # fmt: skip
        buffer, wrapper = self._buffer, self._wrapper()
        is_paid = wrapper is not None and TASK_REWARD in infos[0]
        if wrapper is not None and is_paid:
            if not np.allclose(reward, wrapper.paid):
                raise ValueError(
                    "Something outside RewardWrapper changes the reward, and scoring the replay buffer anew would undo "
                    "that. Put it inside RewardWrapper, or give that rescore=False."
                )
            reward = np.array([info[TASK_REWARD] for info in infos], np.float32)
            if not isinstance(buffer, EpisodeReplayBuffer) and buffer.handle_timeout_termination:
                cut = wrapper.began & (buffer.dones[buffer.pos - 1] == 0) & (buffer.size() > 0)  # by a reset
                buffer.dones[buffer.pos - 1, cut] = buffer.timeouts[buffer.pos - 1, cut] = 1
            self._train(wrapper)
        type(buffer).add(buffer, obs, next_obs, action, reward, done, infos, **options)

    def sample(self, batch_size: int, env: VecNormalize | None = None, **options: Any) -> Any:
        buffer = self._buffer
        if (wrapper := self._wrapper()) is None:
            return type(buffer).sample(buffer, batch_size, env, **options)
        wrapper.batches_drawn += 1
        samples, read = self._draw(batch_size, **options)
        n_steps, rows = getattr(buffer, "n_steps", 1), np.arange(batch_size)[:, None]
        ahead = read(0, n_steps).batch
        mask = ahead["mask"]  # [B, n_steps at most]
        total = wrapper.extrinsic_strength * (as_numpy(samples.rewards) if n_steps == 1 else ahead["rewards"])
        for provider in wrapper.providers:
            batch, offsets = read(context, n_steps) if (context := context_of(provider)) else (ahead, 0 * rows[:, 0])
            scores = score(provider, batch, empty_states(provider, batch_size))
            scores = scores[rows, offsets[:, None] + np.arange(mask.shape[1]) * mask]
            if wrapper.center_bonuses and traits_of(provider).is_centred and not traits_of(provider).has_baseline:
                scores -= scores[:, 0].mean()
            total = total + provider.strength * scores
        total = total if env is None else env.normalize_reward(total)
        discounts = getattr(buffer, "gamma", 1.0) ** np.arange(mask.shape[1]) * mask
        fields = {"rewards": buffer.to_torch(np.sum(total * discounts, axis=1, keepdims=True, dtype=np.float32))}
        for name in "observations", "next_observations":
            if env is not None:
                raw = map_arrays(as_numpy, getattr(samples, name))
                fields[name] = map_arrays(buffer.to_torch, env.normalize_obs(raw))
        return samples._replace(**fields)

    def _wrapper(self) -> BonusWrapper | None:
        wrapper = find_wrapper(self._model.env)
        return wrapper if wrapper is not None and wrapper.training and wrapper.rescore else None

    def _pickled(self) -> dict[str, Any]:
        state: Any = type(self._buffer).__getstate__(self._buffer)  # type: ignore[call-arg]
        return {name: value for name, value in state.items() if name not in _HOOKS}

    def _train(self, wrapper: BonusWrapper) -> None:
        """On the steps that the model learns from, so that a provider forgets none of them."""
        updates, wrapper.batches_drawn = divmod(wrapper.batches_drawn, UPDATE_INTERVAL)
        if not self._buffer.size():  # those batches came from another buffer
            return
        for provider in [provider for provider in wrapper.providers if learns(provider)] * updates:
            context = context_of(provider)
            batch = self._draw(LONG_ROWS if context else MINIBATCH_STEPS)[1](context, context + 1).batch
            wrapper.report.update(provider, batch)

    def _draw(self, count: int, **options: Any) -> tuple[Any, Reader]:
        """The buffer's own sample, not normalised, and a way to read around its steps."""
        buffer = self._buffer
        if isinstance(buffer, EpisodeReplayBuffer):
            samples = type(buffer).sample(buffer, count, **options)
            return samples, partial(self._for_providers, partial(_read_store, buffer.store, Draw(*buffer.latest_draw)))
        # SB3 does not tell which steps it drew, so for this call each step's action is its place in the buffer.
        actions = buffer.actions
        buffer.actions = self._places
        try:
            samples = type(buffer).sample(buffer, count, None, **options)
        finally:
            buffer.actions = actions
        slots, envs = np.divmod(as_numpy(samples.actions)[:, 0], buffer.n_envs)
        samples = samples._replace(actions=buffer.to_torch(actions[slots, envs]))
        return samples, partial(self._for_providers, partial(_read_arrays, buffer, slots, envs, samples))

    def _for_providers(self, read: Reader, before: int, after: int) -> Context:
        """With observations and actions as the env gave and took them."""
        (batch, offsets), model = read(before, after), self._model
        parts, shape, space = named(batch["obs"]), batch["mask"].shape, model.action_space
        obs = {key: parts[key].reshape(shape[0], -1, *one.shape) for key, one in self._sensors.items()}
        actions = batch["actions"].reshape(*shape, *space.shape)
        actions = model.policy.unscale_action(actions) if isinstance(space, spaces.Box) else actions
        return Context(batch | {"obs": unnamed(obs), "actions": actions.astype(space.dtype)}, offsets)


def _read_store(store: EpisodeStore, draw: Draw, before: int, after: int) -> Context:
    starts = np.maximum(draw.steps - before, draw.firsts)
    sizes = np.minimum(draw.steps + after, draw.lengths) - starts
    return Context(read_sequences(store, draw.handles, starts, sizes), draw.steps - starts)


def _read_arrays(buffer: Any, slots: np.ndarray, envs: np.ndarray, samples: Any, before: int, after: int) -> Context:
    """From one of SB3's buffers, whose arrays are [size, n_envs, ...] and wrap round at `pos`."""
    size, rows, slots, envs = buffer.buffer_size, np.arange(len(slots)), slots[:, None], envs[:, None]
    older = (slots - buffer.pos) % size if buffer.full else slots  # the number of steps held before each

    def unbroken(shifts: np.ndarray, held: np.ndarray) -> np.ndarray:
        goes_on = (buffer.dones[(slots + shifts) % size, envs] == 0) & (np.arange(len(shifts)) < held)
        return np.logical_and.accumulate(goes_on, axis=1).sum(axis=1)

    # With optimize_memory_usage, the oldest step's observation has been written over.
    offsets = unbroken(-1 - np.arange(before), older - (buffer.full and buffer.optimize_memory_usage))
    sizes = offsets + 1 + unbroken(np.arange(after - 1), buffer.size() - 1 - older)
    mask = np.arange(sizes.max()) < sizes[:, None]
    times = (slots - offsets[:, None] + np.minimum(np.arange(mask.shape[1]), sizes[:, None] - 1)) % size
    reached = (
        (buffer.observations, (times + 1) % size) if buffer.optimize_memory_usage else (buffer.next_observations, times)
    )
    obs = {
        key: np.concatenate([part[times[:, :1], envs], named(reached[0])[key][reached[1], envs]], axis=1)
        for key, part in named(buffer.observations).items()
    }
    rewards, done, truncated = (array[times, envs] * mask for array in (buffer.rewards, buffer.dones, buffer.timeouts))
    if isinstance(buffer, HerReplayBuffer):  # a step that was given another goal is scored as if it had had that one
        goals = as_numpy(samples.observations[GOAL])
        is_new = (goals != obs[GOAL][rows, offsets]).reshape(len(rows), -1).any(axis=1)
        obs[GOAL][is_new], rewards[rows, offsets] = goals[is_new, None], as_numpy(samples.rewards)[:, 0]
    flags = {"terminated": done > truncated, "truncated": truncated > 0, "done": done > 0, "mask": mask}
    return Context({"obs": unnamed(obs), "actions": buffer.actions[times, envs], "rewards": rewards} | flags, offsets)

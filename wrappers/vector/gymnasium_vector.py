"""A Gymnasium vector env in any autoreset mode, or an EnvPool, as a VecEnv."""

import time
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import ClipAction, DictInfoToList, RecordEpisodeStatistics
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from recall_rl.base.arrays import unnamed
from recall_rl.base.spaces.actions import MASK_KEYS, actions_by_part
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.wrappers.vector.attributes import VectorAttributes, vector_layers
from recall_rl.wrappers.vector.batched import BatchStep, Info, LazyInfos, step_infos
from recall_rl.wrappers.vector.conversion import converted, converted_rows
from recall_rl.wrappers.vector.infos import copied, has, row_of, rows_with, value_in
from recall_rl.wrappers.vector.serial import bounded_actions
from recall_rl.wrappers.vector.task_rewards import tap_task_rewards

Parts = dict[str, np.ndarray]


def adapt(env: VectorEnv) -> "GymnasiumVecEnv":
    env = env.env if isinstance(env, DictInfoToList) else env
    # By a mark of its own, as envpool is optional and slow to import.
    return EnvPoolVecEnv(env) if hasattr(env.unwrapped, "all_env_ids") else GymnasiumVecEnv(env)


class GymnasiumVecEnv(VectorAttributes):
    """In next-step mode, a row is not active for the step after its episode's end. In the others all rows always are.

    It reports episodes as Monitor does. Where the env reports them itself, as `info["episode"]`, its figures count.
    """

    def __init__(self, env: VectorEnv) -> None:
        for name in "num_envs", "single_observation_space", "single_action_space":
            if not hasattr(env, name):
                raise TypeError(f"The vector env {type(env.unwrapped).__name__} lacks the attribute {name}")
        self.env, self.mode, self._spec = env, _autoreset_mode(env), ObservationSpec(env.single_observation_space)
        self._spec.warn_of_text()
        super().__init__(env.num_envs, self._spec.space, _bounded_actions(env))
        self.metadata = env.metadata
        self.episode_returns, self.episode_lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, np.int64)
        self._began = time.time()
        self._keepers: list[_KeepsEnding] = []
        self._latest_infos: list[tuple[np.ndarray | bool, Info]] = []  # batched infos, and the rows they are latest for
        self._reset_sources = np.full(env.num_envs, {}, object)  # the batched infos of each row's latest reset
        self._is_miscounted = any(isinstance(layer, RecordEpisodeStatistics) for layer in vector_layers(env))
        self._task = tap_task_rewards(env)

    def reset(self) -> Any:
        if any(options != self._options[0] for options in self._options if options is not self._options[0]):
            raise ValueError("A vector env takes the same reset options for all of its envs")
        # The envs count up from it, and those in C, such as ALE's, hold a seed in 31 bits.
        seed = None if self._seeds[0] is None else int(self._seeds[0]) % (2**31 - self.num_envs)
        obs, infos = self.env.reset(seed=seed, options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self.active, infos = np.ones(self.num_envs, np.bool_), copied(infos)
        self.episode_returns, self.episode_lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, np.int64)
        self._latest_infos = [(True, infos)]
        self._note_reset(self.active, infos)
        return unnamed(self._parts(obs))

    def step_batch(self, actions: Any) -> BatchStep:
        n, active = self.num_envs, self.active
        raw, rewards, terminated, truncated, infos = self._step_env(actions_by_part(self.action_space, actions))
        obs, infos = self._parts(raw), copied(infos)
        rewards = np.where(active, self._per_env("reward", rewards, np.float64), 0.0)
        terminated = self._per_env("terminated flag", terminated, np.bool_) & active
        ended = (self._per_env("truncated flag", truncated, np.bool_) & active) | terminated
        rows = ended.nonzero()[0].tolist()
        final, ending_infos, self._latest_infos = obs, infos, [(True, infos)]
        if self.mode is AutoresetMode.NEXT_STEP:
            if "final_obs" in infos:
                raise ValueError(
                    "The vector env gave 'final_obs', so it resets in the same step. "
                    "Set its metadata['autoreset_mode'] to AutoresetMode.SAME_STEP."
                )
            if np.count_nonzero(active) < n:
                self._note_reset(~active, infos)
            self.active = ~ended
        elif rows and self.mode is AutoresetMode.SAME_STEP:
            final, ending_infos = self._take_endings(obs, infos, rows)
            self._note_reset(ended, infos)
        elif rows:
            obs = self._reset_rows(ended, obs, infos)

        self.episode_returns += rewards if self._task is None else np.where(active, self._task.latest.ravel(), 0.0)
        self.episode_lengths += active
        episodes = self._end_episodes(rows, ending_infos) if rows else {}

        def own_info(row: int) -> Info:
            if row not in episodes:
                return row_of(infos, row, n)
            return row_of(ending_infos, row, n) | {"episode": episodes[row]}

        truncated, final_obs = ended ^ terminated, unnamed(final)
        lazy = step_infos(own_info, terminated, truncated, final_obs)
        rewards = rewards.astype(np.float32)
        return BatchStep(unnamed(obs), rewards, terminated, truncated, final_obs, lazy, list(episodes.values()))

    def info_masks(self) -> tuple[np.ndarray, Any] | None:
        n, found = self.num_envs, []
        for is_latest, infos in self._latest_infos:
            key = MASK_KEYS[MASK_KEYS[0] not in infos]
            if key in infos and len(rows := (rows_with(infos, key, n) & is_latest).nonzero()[0]):
                masks = infos[key]
                is_dense = isinstance(masks, np.ndarray) and masks.dtype != object and masks.shape[:1] == (n,)
                found.append((rows, masks[rows] if is_dense else [value_in(masks, row, n) for row in rows]))
        if len(found) < 2:
            return found[0] if found else None
        (rows, masks), (other_rows, others) = found
        are_dense = isinstance(masks, np.ndarray) and isinstance(others, np.ndarray)
        return np.concatenate([rows, other_rows]), np.concatenate([masks, others]) if are_dense else [*masks, *others]

    def get_images(self) -> Sequence[np.ndarray | None]:
        frames: Any = self.env.render()
        return list(frames)

    def render(self, mode: str | None = None) -> np.ndarray | None:
        if self.render_mode in (None, "rgb_array"):
            return super().render(mode)
        self.env.render()
        return None

    def close(self) -> None:
        self.env.close()

    def _step_env(self, actions: Any) -> Any:
        base = self.env.unwrapped
        if self.mode is not AutoresetMode.SAME_STEP or not isinstance(base, SyncVectorEnv):
            return self.env.step(actions)
        members = base.envs
        if [keeper.env for keeper in self._keepers] != members:
            self._keepers = [_KeepsEnding(env) for env in members]
        base.envs = list(self._keepers)
        try:
            return self.env.step(actions)
        finally:
            base.envs = members

    def _parts(self, obs: Any) -> Parts:
        sensors = self._spec.sensors
        return {key: converted_rows(sensors[key], part, self.num_envs) for key, part in self._spec.flatten(obs).items()}

    def _per_env(self, name: str, values: Any, dtype: type) -> np.ndarray:
        try:
            return np.asarray(values, dtype).reshape(self.num_envs)
        except (TypeError, ValueError):
            raise ValueError(
                f"A vector env must return one {name} for each of its {self.num_envs} envs, not {values!r:.80}"
            ) from None

    def _note_reset(self, rows: np.ndarray, infos: Info) -> None:
        self._reset_sources = sources = self._reset_sources.copy()
        sources[rows] = infos
        self.reset_infos = LazyInfos(len(rows), lambda row: row_of(sources[row], row, len(rows)))  # type: ignore[assignment]

    def _take_endings(self, obs: Parts, infos: Info, rows: list[int]) -> tuple[Parts, Info]:
        """Same-step mode: the final observations and infos, which leave `infos` to describe the new episodes."""
        if "final_obs" not in infos:
            raise ValueError("A vector env that resets in the same step must give infos['final_obs'] as episodes end")
        last, ending_infos = infos.pop("final_obs"), infos.pop("final_info", {})
        final = {key: part.copy() for key, part in obs.items()}
        if isinstance(last, list) or (isinstance(last, np.ndarray) and last.dtype == object):  # one for each env
            for row in rows:
                for key, value in self._spec.flatten(last[row]).items():
                    final[key][row] = converted(self._spec.sensors[key], value, row)
        else:
            for key, part in self._parts(last).items():
                final[key][rows] = part[rows]
        if not isinstance(ending_infos, Mapping):
            ending_infos = self._batched({row: ending_infos[row] or {} for row in rows})
        for key in "_final_obs", "_final_info":
            infos.pop(key, None)
        # A vector wrapper reports episodes beside the infos of the reset.
        return final, ending_infos | {key: infos.pop(key) for key in ("episode", "_episode") if key in infos}

    def _batched(self, infos: dict[int, Info]) -> Info:
        batch: Info = {}
        for row, info in infos.items():
            for key, value in info.items():
                batch.setdefault(key, [None] * self.num_envs)[row] = value
                batch.setdefault(f"_{key}", [False] * self.num_envs)[row] = True
        return batch

    def _reset_rows(self, ended: np.ndarray, obs: Parts, infos: Info) -> Parts:
        """Disabled mode: `obs` with new episodes in the rows that ended."""
        fresh, reset_infos = self.env.reset(options={"reset_mask": ended.copy()})
        parts, reset_infos = self._parts(fresh), copied(reset_infos)
        for key, part in parts.items():
            part[~ended] = obs[key][~ended]
        self._latest_infos = [(~ended, infos), (ended, reset_infos)]
        self._note_reset(ended, reset_infos)
        return parts

    def _end_episodes(self, rows: list[int], infos: Info) -> dict[int, Info]:
        totals = zip(self.episode_returns[rows].round(6).tolist(), self.episode_lengths[rows].tolist(), strict=True)
        seconds = round(time.time() - self._began, 6)
        episodes = {row: {"r": r, "l": length, "t": seconds} for row, (r, length) in zip(rows, totals, strict=True)}
        self.episode_returns[rows] = self.episode_lengths[rows] = 0
        for row in rows if "episode" in infos or "is_success" in infos else ():
            own = value_in(infos["episode"], row, self.num_envs) if has(infos, "episode", row) else None
            if isinstance(own, dict) and own.keys() >= {"r", "l"} and not self._is_miscounted:
                episodes[row] |= own | {"r": float(own["r"]), "l": int(own["l"]), "t": seconds}
            if has(infos, "is_success", row):
                episodes[row]["is_success"] = value_in(infos["is_success"], row, self.num_envs)
        return episodes


class EnvPoolVecEnv(GymnasiumVecEnv):
    """A pool is seeded once, by `envpool.make`. Its settings, such as `max_episode_steps`, read as attributes."""

    def __init__(self, env: Any) -> None:
        self._pool = env.unwrapped
        config = self._pool.config
        if self._pool.is_async:
            raise ValueError(
                f"This EnvPool is asynchronous: each step returns {config['batch_size']} of its {config['num_envs']} "
                "envs. Leave out batch_size, so that all of them step together."
            )
        if config["max_num_players"] > 1:
            raise ValueError("This EnvPool has several players in each env. Only max_num_players=1 is supported.")
        super().__init__(env)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        return [None] * self.num_envs

    def has_attr(self, attr_name: str) -> bool:
        return attr_name in self._pool.config or super().has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name in self._pool.config:
            return [self._pool.config[attr_name] for _ in self._get_indices(indices)]
        return super().get_attr(attr_name, indices)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return list(self._pool.render(self._pool.all_env_ids))


class _KeepsEnding(gym.Wrapper[Any, Any, Any, Any]):
    """SyncVectorEnv notes the final observation and then resets the env, which may write into that same array."""

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return deepcopy(obs) if terminated or truncated else obs, reward, terminated, truncated, info


def _bounded_actions(env: VectorEnv) -> gym.Space[Any]:
    """The bounds under a ClipAction, on the vector env or on each of its envs."""
    layer = next((layer.env for layer in vector_layers(env) if isinstance(layer, ClipAction)), env)
    base = env.unwrapped
    if isinstance(base, SyncVectorEnv) and layer.single_action_space == base.single_action_space:
        return bounded_actions(base.envs[0])
    return layer.single_action_space


def _autoreset_mode(env: VectorEnv) -> AutoresetMode:
    mode = env.metadata.get("autoreset_mode")
    if env.metadata is env.unwrapped.metadata:
        # In older Gymnasium, vector envs of one env class share its metadata, and the last one built sets the mode.
        mode = getattr(env.unwrapped, "autoreset_mode", mode)
    if mode is None:
        warnings.warn(
            f"{type(env.unwrapped).__name__} has no metadata['autoreset_mode'], so it is taken to reset an env on the "
            "step after its episode's end, as Gymnasium's vector envs do.",
            stacklevel=2,
        )
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)

"""What Recall's algorithms add to SB3's base class."""

import inspect
import os
import warnings
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback, ProgressBarCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import check_for_correct_spaces, configure_logger, get_system_info, set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage, unwrap_vec_normalize

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.predict import predict
from recall_rl.agents.acting.snapshot import snapshot
from recall_rl.agents.checkpoints import carried
from recall_rl.agents.checkpoints.contents import Request
from recall_rl.agents.checkpoints.initialize import initialize
from recall_rl.agents.checkpoints.loading import load_model, resize
from recall_rl.agents.checkpoints.manifest import Location
from recall_rl.agents.checkpoints.resume import resume
from recall_rl.agents.checkpoints.saving import save_model
from recall_rl.agents.policies.network import is_overridden
from recall_rl.base.arguments import check_number, unknown_name
from recall_rl.base.arrays import SINGLE
from recall_rl.base.normalizer import Normalizer
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.wrappers.feed import Feed
from recall_rl.wrappers.vectorize import layers_of, vectorize


class Algorithm(BaseAlgorithm):
    use_kernels: bool
    use_masking: bool
    # For each env, as its latest observation found them. The state's rows are zeroed when they are next used.
    _last_state: np.ndarray
    _last_masks: np.ndarray | None = None
    _current_feed: Feed | None = None
    # True while a callback's `on_step` runs: the envs have stepped, and the `_last_*` attributes have not caught up.
    _is_mid_step = False
    _schedule_end: int | None = None  # where schedules end, if one `learn` is only part of a run
    _saved_channels_last: Sequence[str] = ()

    @property
    def policy(self) -> Any:
        try:
            return self.__dict__["policy"]
        except KeyError:
            raise AttributeError("This model has no policy yet") from None

    @policy.setter
    def policy(self, policy: Any) -> None:
        # After `model.policy = torch.compile(model.policy)`, the wrapper would hide the policy from the kernels.
        self.__dict__["policy"] = getattr(policy, "_orig_mod", policy)

    def agent(self) -> Agent:
        """A copy of the policy as it is now, which keeps its own memory and takes raw observations."""
        return snapshot(self.policy, self._normalizer())

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3. In `action_masks`, True means allowed."""
        if not is_overridden(self.policy, "predict"):
            return predict(self.policy, observation, state, episode_start, deterministic, action_masks)
        masks = {} if action_masks is None else {"action_masks": action_masks}
        if masks and "action_masks" not in inspect.signature(self.policy.predict).parameters:
            raise TypeError(f"{type(self.policy).__name__}.predict takes no action_masks")
        return self.policy.predict(observation, state, episode_start, deterministic, **masks)

    def export(self, path: str | os.PathLike[str], target: str = "onnx") -> None:
        """Write the actor for use outside Recall. The targets are "onnx", "unity", "godot" and "tensorflow"."""
        import_module("recall_rl.agents.export.targets").export(self, path, target)

    def save(self, path: Location, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """As `recall_rl.save`."""
        save_model(self, path, exclude, include)

    @classmethod
    def load(
        cls,
        path: Location,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        trusted: bool = False,
        max_bytes: int | None = None,
        **overrides: Any,
    ) -> Self:
        """As `recall_rl.load`. `force_reset` has no effect: episodes carry on exactly when the envs can be restored."""
        if print_system_info:
            get_system_info()
        request = Request(cls, device, custom_objects or {}, trusted, overrides, shows_system=print_system_info)
        return load_model(path, env, request, max_bytes)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3, for any number of envs. VecNormalize's statistics and wrappers' modules move to the new env."""
        venv = carried.wrapped(type(self), env, carried.current_statistics(self))
        check_for_correct_spaces(venv, self.observation_space, self.action_space)
        if venv.num_envs != self.n_envs:
            resize(self, venv.num_envs)
        carried.move(self, venv)
        super().set_env(venv, force_reset)
        self._saved_channels_last = self._channels_last

    def set_random_seed(self, seed: int | None = None) -> None:
        if seed is None:
            return
        carried.forget_run(self)
        set_random_seed(int(seed), using_cuda=self.device.type == "cuda")
        self.action_space.seed(int(seed))
        try:
            if self.env is not None:
                self.env.seed(int(seed))
        except (NotImplementedError, AttributeError):
            warnings.warn("The env cannot be seeded, so this run may not repeat exactly", stacklevel=2)

    def _adopt_env(self, env: GymEnv | str | None, is_required: bool) -> None:
        """What SB3's constructors do with an env, without their narrower choice of spaces."""
        if env is None and is_required:
            raise ValueError(f"{type(self).__name__} needs an env")
        if env is None:
            return
        self.env = venv = self._wrap_env(maybe_make_env(env, self.verbose), self.verbose)
        self.observation_space, self.action_space, self.n_envs = (
            venv.observation_space,
            venv.action_space,
            venv.num_envs,
        )
        self._vec_normalize_env, self._saved_channels_last = unwrap_vec_normalize(venv), self._channels_last
        if ActionSpec(self.action_space).branches and self.use_sde:
            raise ValueError("generalized State-Dependent Exploration (gSDE) can only be used with continuous actions.")

    @property
    def _feed(self) -> Feed:
        """It follows `set_env`, which a callback may call in the middle of a run."""
        assert self.env is not None
        if self._current_feed is None or self._current_feed.venv is not self.env:
            self._current_feed = Feed(self.env)
        self._current_feed.use_masking = self.use_masking
        return self._current_feed

    @property
    def _channels_last(self) -> list[str]:
        """The keys of the images that the env gives with their channels last. A model with no env remembers them."""
        if self.env is None:
            return list(self._saved_channels_last)
        layers = [layer for layer in layers_of(self.env) if isinstance(layer, VecTransposeImage) and not layer.skip]
        return [key for layer in layers for key in vars(layer).get("image_space_keys", [SINGLE])]

    def _initialize_from(self, path: str | os.PathLike[str] | None) -> None:
        if path is not None:
            initialize(self, path)

    def _normalizer(self) -> Normalizer | None:
        """What turns raw observations into those that the policy is trained on."""
        return carried.normalizer_of(self)

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return BaseAlgorithm._wrap_env(vectorize(env, monitor_wrapper), verbose)

    def _get_policy_from_name(self, policy_name: str) -> Any:
        if policy_name not in self.policy_aliases:
            raise ValueError(unknown_name("policy", policy_name, self.policy_aliases))
        return self.policy_aliases[policy_name]

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        check_number("total_timesteps", total_timesteps, 0)
        if self.env is None:
            raise ValueError("This model has no env to learn in. Pass env= when you load it, or call set_env().")
        vars(self.policy)["use_kernels"] = self.use_kernels
        self._attach_to_env()
        if reset_num_timesteps:
            self.num_timesteps = self._episode_num = 0
            self.ep_info_buffer = None
        noise = resume(self, reset_num_timesteps)
        if reset_num_timesteps or self._last_obs is None:
            self._start_episodes()
        # The reset is done, so SB3 is told to carry on; only its logger needs to know that the run is new.
        if reset_num_timesteps and not self._custom_logger:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, tb_log_name, True)
        keeps_logger, self._custom_logger = self._custom_logger, self._custom_logger or reset_num_timesteps
        try:
            return super()._setup_learn(total_timesteps, callback, False, tb_log_name, progress_bar)
        finally:
            self._custom_logger = keeps_logger
            self.action_noise = noise or self.action_noise

    def _attach_to_env(self) -> None:
        for layer in layers_of(self.env):
            if hasattr(type(layer), "_attach"):  # as SelfPlay, which takes its opponents from the model
                layer._attach(self)

    def _start_episodes(self) -> None:
        self._last_obs = None
        obs, self._last_masks = self._feed.reset(self.num_timesteps)
        self._last_obs, self._last_episode_starts = obs, np.ones(self.n_envs, np.bool_)
        if self._vec_normalize_env is not None:
            self._last_original_obs = self._vec_normalize_env.get_original_obs()

    def _follow_env(self) -> Feed:
        """Start episodes if a callback has just set a new env."""
        if self._last_obs is None:
            self._attach_to_env()
            self._start_episodes()
        return self._feed

    def _build_policy(self, policy_class: Any, **options: Any) -> Any:
        """A model that is being fitted to another number of envs keeps the policy that it has."""
        policy = vars(self).get("policy") if vars(self).pop("_keeps_policy", False) else None
        if policy is None:
            policy = policy_class(self.observation_space, self.action_space, self.lr_schedule, **options).to(
                self.device
            )
        vars(policy)["use_kernels"] = self.use_kernels
        return policy

    def _fresh_state(self) -> np.ndarray:
        """The last state, with zeros where an episode starts."""
        starts = self._last_episode_starts
        assert starts is not None
        return (
            np.where(starts[:, None], np.float32(0), self._last_state) if np.count_nonzero(starts) else self._last_state
        )

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout overshoots the total, and a negative progress would give a negative learning rate.
        self._current_progress_remaining = max(0.0, 1.0 - num_timesteps / (self._schedule_end or total_timesteps))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), carried.ATTRIBUTE, "_current_feed", "_schedule_end"]


def reads_locals(callback: BaseCallback) -> bool:
    """Whether it may look at a step's `locals`, whose tensors cost about as much to make as a small env's step."""
    if type(callback) is CallbackList:
        return any(map(reads_locals, callback.callbacks))
    is_known = is_idle(callback) or type(callback) is ProgressBarCallback
    return not is_known and vars(type(callback)).get("_needs_locals", True)  # a user's subclass does not inherit it


def is_idle(callback: BaseCallback) -> bool:
    """Whether it is SB3's placeholder for no callback."""
    return type(callback) is ConvertCallback and callback.callback is None

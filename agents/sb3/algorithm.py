"""What Recall's algorithms add to SB3's base class."""

import inspect
import os
import warnings
from collections.abc import Iterable, Mapping
from copy import deepcopy
from functools import partial
from importlib import import_module
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import check_for_correct_spaces, configure_logger, get_system_info, set_random_seed
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.collector import Collector
from recall_rl.agents.acting.predict import predict
from recall_rl.agents.acting.runners import choose_anew, network_of
from recall_rl.agents.acting.snapshot import snapshot, uncompiled
from recall_rl.agents.checkpoints import attributes, carried
from recall_rl.agents.checkpoints.contents import Request
from recall_rl.agents.checkpoints.generators import generators_kept
from recall_rl.agents.checkpoints.loading import load_model
from recall_rl.agents.checkpoints.manifest import Location
from recall_rl.agents.checkpoints.modules import own_modules, state_of
from recall_rl.agents.checkpoints.resume import resume
from recall_rl.agents.checkpoints.saving import save_model
from recall_rl.agents.networks.network import is_overridden
from recall_rl.agents.sb3.stepping import Stepping
from recall_rl.base.arguments import check_number, unknown_name
from recall_rl.base.peers import ALONE, Peers
from recall_rl.base.protocols import ComputePath, Learner
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.wrappers.attaching import attach
from recall_rl.wrappers.vector.vectorize import vectorize

_NOT_SAVED = "_learner", "_logged_run_end", "peers"


class Algorithm(Stepping):
    use_kernels: bool
    schedule_end: int | None = None  # where schedules end, if one `learn` is only a part of a run
    peers: Peers = ALONE  # the workers that share this run
    _logged_run_end: int | None = None
    _kept_policy: Any = None  # while the model is being fitted to another number of envs
    _learner: Any = None

    @property
    def policy(self) -> Any:
        try:
            return self.__dict__["policy"]
        except KeyError:
            raise AttributeError("This model has no policy yet") from None

    @policy.setter
    def policy(self, policy: Any) -> None:
        self.__dict__["policy"] = uncompiled(policy)

    def agent(self) -> Agent:
        """A copy of the policy as it is now, which keeps its own memory and takes raw observations."""
        return snapshot(self.policy, carried.normalizer_of(self))

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3. In `action_masks`, True means allowed."""
        if not is_overridden(self.policy.predict):
            return predict(self.policy, observation, state, episode_start, deterministic, action_masks)
        masks = {} if action_masks is None else {"action_masks": action_masks}
        if masks and "action_masks" not in inspect.signature(self.policy.predict).parameters:
            raise TypeError(f"{type(self.policy).__name__}.predict takes no action_masks")
        return self.policy.predict(observation, state, episode_start, deterministic, **masks)

    def compute_path(self) -> ComputePath:
        """What would compute the next update, and why. It is found anew, so ask again after you change the model."""
        self._look_again()
        return self._make_learner().path

    def log_terms(self, **terms: torch.Tensor | float) -> None:
        """Call in `loss`, to log numbers under "train/". Each is averaged over the gradient steps of an update."""
        numbers = {name: term.item() if torch.is_tensor(term) else term for name, term in terms.items()}
        getattr(self._learner, "statistics", {}).update(numbers)

    def episodes_state(self) -> dict[str, Any] | None:
        """What the running episodes have left in the model, for a checkpoint. None if they cannot be carried on."""
        collector = self.collector
        return None if collector.obs is None or collector.transition is not None else collector.state_dict()

    def load_episodes_state(self, state: Mapping[str, Any]) -> None:
        self._connect().load_state_dict(state)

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
            self._resize(venv.num_envs)
        carried.move(self, venv)
        super().set_env(venv, force_reset)
        vars(self)[carried.CHANNELS_LAST] = carried.channels_last(self)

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
        self._vec_normalize_env = unwrap_vec_normalize(venv)
        vars(self)[carried.CHANNELS_LAST] = carried.channels_last(self)
        if ActionSpec(self.action_space).branches and self.use_sde:
            raise ValueError("generalized State-Dependent Exploration (gSDE) can only be used with continuous actions.")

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
        self._look_again()
        attach(self.env, self)
        if reset_num_timesteps:
            self.num_timesteps = self._episode_num = 0
            self.ep_info_buffer = None
        noise = resume(self, reset_num_timesteps)
        if reset_num_timesteps or self._last_obs is None:
            self._start_episodes()
        # The reset is done, so SB3 is told to carry on; only its logger needs to know that the run is new.
        if reset_num_timesteps and not self._custom_logger:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, tb_log_name, True)
        # The parts of one run share a logger, or what a part's last update has recorded would be lost.
        goes_on = self.schedule_end is not None and self.schedule_end == self._logged_run_end
        keeps_logger, self._logged_run_end = self._custom_logger, self.schedule_end
        self._custom_logger = keeps_logger or reset_num_timesteps or goes_on
        try:
            return super()._setup_learn(total_timesteps, callback, False, tb_log_name, progress_bar)
        finally:
            self._custom_logger = keeps_logger
            self.action_noise = noise or self.action_noise

    def _make_learner(self) -> Learner[Any]:
        raise NotImplementedError

    def _bound_loss(self) -> Any:
        """A script may keep a number or a torch criterion in `self.loss`, which is no override."""
        own = vars(self).get("loss")
        return own if inspect.isroutine(own) or isinstance(own, partial) else type(self).loss.__get__(self)  # type: ignore[attr-defined]

    def _look_again(self) -> None:
        """Forget every choice between kernels and torch, since a user may have changed anything."""
        choose_anew(self.policy, self.use_kernels)
        self._learner = None

    def _setup_policy(self, policy_class: Any, **options: Any) -> None:
        """The start of `_setup_model`. Seeding a model that is loaded or resized would send its envs back."""
        self._setup_lr_schedule()
        if self._kept_policy is None and not carried.carried_by(self).is_seed_due:
            self.set_random_seed(self.seed)
        spaces = self.observation_space, self.action_space
        self.policy = self._kept_policy or policy_class(*spaces, self.lr_schedule, **options).to(self.device)
        self._look_again()
        self.collector = Collector(self.n_envs, network_of(self.policy).layout.joint_size)

    def _resize(self, n_envs: int) -> None:
        """Rebuild the parts that have a row for each env."""
        if self.collector.transition is not None:
            raise ValueError(
                f"The number of envs cannot change from {self.n_envs} to {n_envs} in the middle of a rollout"
            )
        if (buffer := getattr(self, "replay_buffer", None)) is not None and buffer.size():
            raise ValueError(f"The replay buffer holds the steps of {self.n_envs} env(s), so it cannot take {n_envs}")
        states = {name: deepcopy(state_of(module)) for name, module in own_modules(self).items()}
        counters, self.n_envs, self._kept_policy = attributes.counters_of(self), n_envs, self.policy
        try:
            with generators_kept():
                self._setup_model()
        finally:
            del self._kept_policy
        for name, module in own_modules(self).items():
            module.load_state_dict(states[name])
        vars(self).update(counters)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout overshoots the total, and a negative progress would give a negative learning rate.
        self._current_progress_remaining = max(0.0, 1.0 - num_timesteps / (self.schedule_end or total_timesteps))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), carried.ATTRIBUTE, "collector", "schedule_end", *_NOT_SAVED]

"""Any learner as an SB3 model: built, saved, loaded and given an env as in SB3."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterable
from copy import deepcopy
from importlib import import_module
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import configure_logger, get_system_info, set_random_seed
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.snapshot import uncompiled
from recall_rl.agents.checkpoints.generators import generators_kept
from recall_rl.agents.checkpoints.manifest import Location
from recall_rl.agents.checkpoints.states import state_of
from recall_rl.agents.learners.protocol import Context
from recall_rl.agents.networks.network import is_overridden
from recall_rl.agents.sb3 import guidance, random_streams
from recall_rl.agents.sb3.checkpoints import additions, carried, parameters
from recall_rl.agents.sb3.checkpoints.contents import Request
from recall_rl.agents.sb3.checkpoints.loading import load_model
from recall_rl.agents.sb3.checkpoints.modules import counters_of, own_modules
from recall_rl.agents.sb3.checkpoints.resume import resume
from recall_rl.agents.sb3.checkpoints.saving import save_model
from recall_rl.agents.sb3.collecting import Collecting, Kind
from recall_rl.agents.sb3.predict import State, predict
from recall_rl.base.arguments import check_integer, check_number
from recall_rl.base.normalizer import Normalizer
from recall_rl.base.protocols import ComputePath, Policy
from recall_rl.base.settings import read_settings
from recall_rl.episodes.demos.read import Demos
from recall_rl.wrappers.attaching import attach
from recall_rl.wrappers.rewards.training import modules_of
from recall_rl.wrappers.vector.fitting import with_channels_first
from recall_rl.wrappers.vectorize import vectorize

_NOT_SAVED = "_learner", "_settings", "_context", "_built_guidance", "_logged_run_end", "peers", "schedule_end"


class Front(Collecting[Kind]):
    """What `make`, `train` and `load` return. A subclass is a dataclass of its constructor's arguments."""

    Learner: ClassVar[type[Any]]
    schedule_end: int | None = None  # where schedules end, if one `learn` is only a part of a run
    _logged_run_end: int | None = None
    _kept_policy: torch.nn.Module | None = None  # while the model is being fitted to another number of envs
    __eq__, __hash__, __repr__ = object.__eq__, object.__hash__, object.__repr__  # and not those of its settings

    @property
    def policy(self) -> Any:
        try:
            return self.__dict__["policy"]
        except KeyError:
            raise AttributeError("This model has no policy yet") from None

    @policy.setter
    def policy(self, policy: torch.nn.Module) -> None:
        self.__dict__["policy"] = uncompiled(policy)

    def agent(self) -> Agent:
        """A copy of the policy as it is now, which keeps its own memory and takes raw observations."""
        raise NotImplementedError

    def predict(
        self,
        observation: object,
        state: State = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = False,
        action_masks: object = None,
    ) -> tuple[np.ndarray, State]:
        """As in SB3. In `action_masks`, True means allowed."""
        policy, arguments = self.policy, (observation, state, episode_start, deterministic)
        if not is_overridden(getattr(policy, "predict", predict)):
            return predict(policy, self._runner(), *arguments, action_masks)
        masks = {} if action_masks is None else {"action_masks": action_masks}
        if masks and "action_masks" not in inspect.signature(policy.predict).parameters:
            raise TypeError(f"{type(policy).__name__}.predict takes no action_masks")
        return policy.predict(*arguments, **masks)

    def compute_path(self) -> ComputePath:
        """What would compute the next update, and why. It is found anew, so ask again after you change the model."""
        return getattr(self.learner, "path", ComputePath("torch", "this learner has no kernels"))

    def pretrain(
        self, demos: Demos, *, gradient_steps: int | None = None, batch_size: int = 256, learning_rate: float = 3e-3
    ) -> Self:
        """Clone demonstrations into the actor, with no env steps.

        :param demos: An EpisodeBuffer, or anything that `read_demos` takes.
        :param gradient_steps: By default 20 passes over the demonstrations, but from 500 to 5,000.
        :param batch_size: In steps.
        :param learning_rate: At the start; it falls linearly to zero.
        """
        random_streams.lend(self)
        guidance.pretrain(self, self.learner, demos, gradient_steps, batch_size, learning_rate)
        return self

    def get_modules(self) -> dict[str, Any]:
        """Everything that learns, by name. Each has `state_dict()` and `load_state_dict()`."""
        modules = {"Policy": self.policy} | self.learner.parts()
        return modules | modules_of(getattr(self, "reward_providers", ()), taken=modules)

    def export(self, path: str | os.PathLike[str], target: str = "onnx") -> None:
        """Write the actor for use outside Recall. A target is "onnx", "unity", "godot", "tensorflow", or for
        one source file "python", "c" or "gdscript".
        """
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
        venv = carried.fitted(type(self), env, carried.statistics_of(self), self.observation_space, self.action_space)
        if venv.num_envs != self.n_envs:
            self._resize(venv.num_envs)
        carried.move(self, venv)
        super().set_env(venv, force_reset)
        vars(self)[carried.CHANNELS_LAST] = carried.channels_last(self)

    def get_parameters(self) -> dict[str, Any]:
        return parameters.noted(self, super().get_parameters())

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        super().set_parameters(parameters.checked(self, load_path_or_dict, device), exact_match, device)

    def set_random_seed(self, seed: int | None = None) -> None:
        if seed is None:
            return
        carried.forget_run(self)
        random_streams.lend(self)
        set_random_seed(int(seed), using_cuda=self.device.type == "cuda")
        self.action_space.seed(int(seed))
        try:
            if self.env is not None:
                self.env.seed(int(seed))
        except (NotImplementedError, AttributeError):
            warnings.warn("The env cannot be seeded, so this run may not repeat exactly", stacklevel=2)

    def _construct(self, construct: Callable[..., None], **options: Any) -> None:
        """The constructor's end. `construct`, SB3's own, is given no env, as it would refuse some of our spaces."""
        own = vars(self)
        env, init_path, is_new = own.pop("env"), own.pop("init_path"), own.pop("_init_setup_model")
        options |= {name: own.pop(name) for name in ("stats_window_size", "verbose", "device")}
        policy, given = own.pop("policy", None), own.copy()
        construct(self, policy, None, **options)
        own.update(given)
        if env is None and is_new:
            raise ValueError(f"{type(self).__name__} needs an env")
        if env is not None:
            self.env = venv = self._wrap_env(parameters.arranged_for(init_path, maybe_make_env(env, self.verbose)))
            self.observation_space, self.action_space = venv.observation_space, venv.action_space
            self.n_envs, self._vec_normalize_env = venv.num_envs, unwrap_vec_normalize(venv)
            vars(self)[carried.CHANNELS_LAST] = carried.channels_last(self)
        guidance.adopt_providers(self, is_new)
        if is_new:
            random_streams.put_aside()
            self._setup_model()
            parameters.initialize(self, init_path)

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return with_channels_first(vectorize(env, monitor_wrapper))

    def _setup_model(self) -> None:
        self._settings: Any = read_settings(self.Learner.Settings, self)
        if self.seed is not None:
            check_integer("seed", self.seed, 0)
        self._setup_lr_schedule()
        if self._kept_policy is None and not carried.carried_by(self).is_seed_due:
            self.set_random_seed(self.seed)  # a model that is loaded or resized would send its envs back
        self._context = Context(
            self.observation_space, self.action_space, self.n_envs, self.device, self.env, peers=self.peers,
            normalizer=self._normalizer, normalize_rewards=self._normalize_rewards,
            set_learning_rate=self._update_learning_rate,
        )  # fmt: skip
        self._learner = self._build_learner()
        additions.note_layers(self.policy)
        self._built_guidance = guidance.of(self)
        self.get_modules()  # refuses two of one name

    def _build_learner(self) -> Kind:
        """And the model's `policy` and `collector`."""
        raise NotImplementedError

    def _runner(self) -> Policy:
        return self._learner.policy()

    def _normalizer(self) -> Normalizer | None:
        return Normalizer.of(self._vec_normalize_env)

    def _normalize_rewards(self, rewards: np.ndarray) -> np.ndarray:
        return rewards if self._vec_normalize_env is None else self._vec_normalize_env.normalize_reward(rewards)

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
        guidance.check_unchanged(self, self._built_guidance)
        random_streams.lend(self)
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

    def _log(self, figures: dict[str, float]) -> None:
        if figures:
            self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, value in figures.items():
            self.logger.record(name if "/" in name else f"train/{name}", value)

    def _resize(self, n_envs: int) -> None:
        """Rebuild the parts that have a row for each env."""
        if self.collector.transition is not None:
            raise ValueError(
                f"The number of envs cannot change from {self.n_envs} to {n_envs} in the middle of a rollout"
            )
        if (buffer := getattr(self, "replay_buffer", None)) is not None and buffer.size():
            raise ValueError(f"The replay buffer holds the steps of {self.n_envs} env(s), so it cannot take {n_envs}")
        states = {name: deepcopy(state_of(module)) for name, module in own_modules(self).items()}
        counters, self.n_envs, self._kept_policy = counters_of(self), n_envs, self.policy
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
        return [*super()._excluded_save_params(), carried.ATTRIBUTE, "collector", *_NOT_SAVED]

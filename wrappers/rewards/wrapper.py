"""Reward providers for algorithms that know nothing of them."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecMonitor, VecNormalize, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from recall_rl.base.arguments import check_finite
from recall_rl.wrappers.rewards.callers import is_evaluating, learning_model
from recall_rl.wrappers.rewards.networks import channels_first, shapes_of
from recall_rl.wrappers.rewards.provider import RewardProvider, empty_states
from recall_rl.wrappers.rewards.steps import Step, StepReader, Stretches
from recall_rl.wrappers.rewards.training import Report, check_providers, joined, modules_of, score, set_up, train
from recall_rl.wrappers.vector.vectorize import layers_of

# Providers learn whenever this many steps have been taken in all, from rows of at most WINDOW.
TRAINING_STEPS, WINDOW = 256, 32


class RewardWrapper(VecEnvWrapper):
    """Adds each provider's reward, times its strength, to the task's, and trains the providers as steps go by.

    It goes outside Monitor and inside VecNormalize. It does neither job during `evaluate_policy`, or while `training`
    is False. Recall's own algorithms take over its providers, and give each a value head.

    :param extrinsic_strength: The weight of the task's reward.
    """

    def __init__(self, venv: VecEnv, providers: Iterable[RewardProvider], *, extrinsic_strength: float = 1.0) -> None:
        if not isinstance(venv, VecEnv):
            raise TypeError(f"RewardWrapper wraps an SB3 VecEnv, not a {type(venv).__name__}: use make_vec_env")
        if unwrap_vec_normalize(venv) is not None:
            raise ValueError(
                "RewardWrapper must go inside VecNormalize, as VecNormalize(RewardWrapper(venv, providers)). "
                "Outside it, SAC would store the reward without the bonus."
            )
        if find_wrapper(venv) is not None:
            raise ValueError("This env has a RewardWrapper already. Give all the providers to one.")
        super().__init__(venv)
        self.providers = check_providers(providers)
        self.extrinsic_strength = check_finite("extrinsic_strength", extrinsic_strength, 0)
        self.training = True
        # As the model will have it, which is the space that `load` sets providers up with.
        space = channels_first(self.observation_space, floats=False)
        # No model has set a seed yet, and a seeded run must repeat.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            for provider in self.providers:
                set_up(provider, space, self.action_space, "cpu")
        self.get_modules()  # refuses two of one name
        self._reader, self._report = StepReader(self.observation_space, self.action_space), Report()
        self._obs: Any = None
        self._checked_env: int | None = None
        self._starts = np.ones(self.num_envs, np.bool_)
        self._states = [empty_states(one, self.num_envs) for one in self.providers]
        self._returns = np.zeros((len(self.providers), self.num_envs))
        # The steps not yet learned from, and the providers' states before every WINDOW of them.
        self._tape: list[Step] = []
        self._window_states: list[list[np.ndarray]] = []

    def get_modules(self) -> dict[str, Any]:
        """Everything that the providers learn, by name."""
        return modules_of(self.providers)

    def state_dict(self) -> dict[str, Any]:
        """The running episodes and the steps not yet learned from."""
        providers = {
            provider.name: {
                "state": self._states[index],
                "total": self._returns[index],
                "window_states": [states[index] for states in self._window_states],
            }
            for index, provider in enumerate(self.providers)
        }
        return deepcopy({"obs": self._obs, "starts": self._starts, "tape": self._tape, "providers": providers})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Providers are matched by name. A new one joins the running episodes with an empty memory."""
        state = deepcopy(state)
        self._obs, self._starts, self._tape = state["obs"], state["starts"], state["tape"]
        self._window_states = [[] for _ in range(0, len(self._tape), WINDOW)]
        for index, provider in enumerate(self.providers):
            empty = np.zeros_like(self._states[index])
            fresh = {"state": empty, "total": 0, "window_states": [empty] * len(self._window_states)}
            own = state["providers"].get(provider.name, fresh)
            self._states[index], self._returns[index] = own["state"], own["total"]
            for states, saved in zip(self._window_states, own["window_states"], strict=True):
                states.append(saved)

    def reset(self) -> VecEnvObs:
        obs = self.venv.reset()
        self._obs, self._starts = self._reader.observations(obs), np.ones(self.num_envs, np.bool_)
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self._is_active = self.training and bool(self.providers or self.extrinsic_strength != 1) and not is_evaluating()
        if self._is_active:
            if self._obs is None:
                raise RuntimeError("Call reset() on RewardWrapper before step(), so that it sees the first observation")
            self._actions = self._reader.actions(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        result = obs, rewards, dones, infos = self.venv.step_wait()
        before, starts = self._obs, self._starts
        # After a step that the providers did not see, theirs is a new episode.
        self._obs, self._starts = self._reader.observations(obs), np.logical_or(dones, not self._is_active)
        if not self._is_active:
            return result
        step = self._reader.step(before, starts, self._actions, result)
        if fault := self._reader.find_fault(step):
            self._starts[:] = True
            raise ValueError(f"Env {fault[0]} returned {fault[1]}. It has not reached the reward providers.")
        total = self.extrinsic_strength * step["rewards"] + self._bonus(step)
        if len(self._tape) >= max(2, TRAINING_STEPS // self.num_envs):
            self._train()
        if np.count_nonzero(dones) or not self._tape:
            self._log()
        return obs, total.astype(np.result_type(np.asarray(rewards).dtype, np.float32)), dones, infos

    def _bonus(self, step: Step) -> np.ndarray:
        windows, bonus = Stretches([step]), np.zeros(self.num_envs, np.float32)
        before = self._states
        after = [windows.first_states(state) for state in before]
        for provider, state, totals in zip(self.providers, after, self._returns, strict=True):
            rewards = provider.strength * score(provider, windows.batch, state)[:, 0]
            self._report.add_rewards(provider.name, rewards[None], step["starts"][None], step["done"][None], totals)
            bonus += rewards
        if len(self._tape) % WINDOW == 0:
            self._window_states.append(before)
        self._tape.append(step)
        self._states = after
        return bonus

    def _train(self) -> None:
        tape, states, self._tape, self._window_states = self._tape, self._window_states, [], []
        cut = [Stretches(tape[first : first + WINDOW]) for first in range(0, len(tape), WINDOW)]
        batch = joined([windows.batch for windows in cut])
        for index, provider in enumerate(self.providers):
            firsts = [windows.first_states(state[index]) for windows, state in zip(cut, states, strict=True)]
            with torch.enable_grad():
                train(provider, batch, np.concatenate(firsts), self._report)

    def _log(self) -> None:
        model = learning_model()
        layers = layers_of(getattr(model, "env", None))
        if self not in layers:
            return
        if self._checked_env != id(model.env):  # not the env itself, which holds this wrapper
            self._check_outer_layers(layers[: layers.index(self)])
            self._checked_env = id(model.env)
        self._report.write(model.logger)

    def _check_outer_layers(self, layers: list[VecEnv]) -> None:
        if any(isinstance(layer, VecMonitor) for layer in layers):
            raise ValueError(
                "VecMonitor must go inside RewardWrapper, as RewardWrapper(VecMonitor(venv), providers). "
                "Outside it, rollout/ep_rew_mean would count the bonus as the task's return."
            )
        own = shapes_of(self.observation_space), shapes_of(self.action_space)
        for layer in reversed(layers) if self.providers else ():
            if (shapes_of(layer.observation_space), shapes_of(layer.action_space)) != own:
                warnings.warn(
                    f"{type(layer).__name__} changes the spaces outside RewardWrapper, so this model's checkpoint will "
                    "load only with an env that is wrapped in just this way. Put it inside RewardWrapper.",
                    stacklevel=2,
                )
                break


def find_wrapper(venv: VecEnv | None) -> RewardWrapper | None:
    return next((layer for layer in layers_of(venv) if isinstance(layer, RewardWrapper)), None)


def refuse_unknown_providers(wrapper: RewardWrapper, providers: Iterable[RewardProvider]) -> None:
    """A model's own `providers` replace the wrapper's, so any other there would be dropped."""
    own = {provider.name for provider in providers}
    if unknown := [provider.name for provider in wrapper.providers if provider.name not in own]:
        raise ValueError(
            f"The env's RewardWrapper has providers that this model was not built with: {unknown}. "
            "List all that you want in load(..., reward_providers=), or give an env with no RewardWrapper."
        )


def with_rewards(venv: VecEnv, providers: Iterable[RewardProvider], extrinsic_strength: float = 1.0) -> VecEnv:
    """`venv` with these providers, in place of those of any RewardWrapper in it, and inside any VecNormalize."""
    layers, old, providers = layers_of(venv), find_wrapper(venv), check_providers(providers)
    if old is not None:
        refuse_unknown_providers(old, providers)
        kept = old.training, old._obs
        RewardWrapper.__init__(old, old.venv, providers, extrinsic_strength=extrinsic_strength)
        old.training, old._obs = kept
        return venv
    normalizers = [layer for layer in layers if isinstance(layer, VecNormalize)]
    if not normalizers:
        return RewardWrapper(venv, providers, extrinsic_strength=extrinsic_strength)
    normalizers[-1].venv = RewardWrapper(normalizers[-1].venv, providers, extrinsic_strength=extrinsic_strength)
    return venv


@contextlib.contextmanager
def without_bonus(venv: VecEnv | None) -> Iterator[None]:
    """Meanwhile, any RewardWrapper in `venv` only passes steps on."""
    wrapper = find_wrapper(venv)
    if wrapper is None:
        yield
        return
    was_training, wrapper.training = wrapper.training, False
    try:
        yield
    finally:
        wrapper.training = was_training

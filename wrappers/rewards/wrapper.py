"""Reward providers around a vector env. RewardWrapper adds what this needs to know of an SB3 model."""

import contextlib
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from recall_rl.base.arrays import Rows
from recall_rl.base.protocols import Logger, Stateful
from recall_rl.wrappers.rewards.networks import channels_first
from recall_rl.wrappers.rewards.provider import RewardProvider
from recall_rl.wrappers.rewards.signal import Signal
from recall_rl.wrappers.rewards.steps import Step, StepReader, Stretches
from recall_rl.wrappers.rewards.training import Report, check_providers, joined, modules_of, set_up, train
from recall_rl.wrappers.vectorize import layers_of

# Providers learn whenever this many steps have been taken in all, from rows of at most WINDOW.
TRAINING_STEPS, WINDOW = 256, 32
# In each step's info: the task's reward, and by name what each provider added to it.
TASK_REWARD, BONUSES = "task_reward", "bonuses"


class BonusWrapper(VecEnvWrapper):
    """Pays and trains its providers as steps go by. With none, it only passes steps on."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self.extrinsic_strength, self.center_bonuses, self.rescore, self.training = 1.0, True, True, True
        self.report = Report()
        self.paid: np.ndarray = np.zeros(self.num_envs)  # at the latest step
        self.began = np.ones(self.num_envs, np.bool_)  # whether that step was an episode's first
        self.batches_drawn = 0  # from a replay buffer, since the providers last learned from it
        self._reader = StepReader(self.observation_space, self.action_space)
        self._obs: Rows = None
        self._learns_from_steps = True
        self._logger: Logger | None = None
        BonusWrapper.set_providers(self, [])

    def set_providers(self, providers: Iterable[RewardProvider]) -> None:
        """They join the running episodes with an empty memory."""
        self.providers = check_providers(providers)
        for provider in self.providers:
            # As the model will have the space, which is how `load` sets providers up.
            set_up(provider, channels_first(self.observation_space, floats=False), self.action_space, "cpu")
        self.get_modules()  # refuses two of one name
        self._signals = [Signal(provider, self.num_envs) for provider in self.providers]
        self._listed, self._starts = list(self.providers), np.ones(self.num_envs, np.bool_)
        self._steps: list[Step] = []  # not yet learned from

    def get_modules(self) -> dict[str, Stateful]:
        """Everything that the providers learn, by name."""
        return modules_of(self.providers)

    def state_dict(self) -> dict[str, Any]:
        """The running episodes and the steps not yet learned from."""
        signals = {signal.provider.name: signal.state_dict() for signal in self._signals}
        own = {"obs": self._obs, "starts": self._starts, "tape": self._steps, "batches_drawn": self.batches_drawn}
        return deepcopy(own | {"providers": signals})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Providers are matched by name. A new one joins the running episodes with an empty memory."""
        state = deepcopy(state)
        self._obs, self._starts, self._steps = state["obs"], state["starts"], state["tape"]
        self.batches_drawn = state.get("batches_drawn", 0)
        self._signals = [Signal(provider, self.num_envs) for provider in self.providers]
        for signal in self._signals:
            signal.window_states = [signal.state.copy()] * -(-len(self._steps) // WINDOW)
            signal.load_state_dict(state["providers"].get(signal.provider.name, {}))

    def reset(self) -> VecEnvObs:
        obs = self.venv.reset()
        self._obs, self._starts = self._reader.observations(obs), np.ones(self.num_envs, np.bool_)
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        if self.providers != self._listed:
            self.set_providers(self.providers)
        self._is_active = self.training and bool(self.providers or self.extrinsic_strength != 1) and self._is_wanted()
        if self._is_active:
            if self._obs is None:
                raise RuntimeError("Call reset() on RewardWrapper before step(), so that it sees the first observation")
            self._actions = self._reader.actions(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        result = obs, rewards, dones, infos = self.venv.step_wait()
        if not self._is_active:  # after a step that the providers did not see, theirs is a new episode
            self._obs, self._starts = self._reader.observations(obs), np.ones(self.num_envs, np.bool_)
            return result
        step = self._reader.step(self._obs, self._starts, self._actions, result)
        has_ended = np.count_nonzero(step["done"])
        self._obs, self._starts = self._reader.observations(obs) if has_ended else step["reached"], step["done"]
        if fault := self._reader.find_fault(step):
            self._starts = np.ones(self.num_envs, np.bool_)
            raise ValueError(f"Env {fault[0]} returned {fault[1]}. It has not reached the reward providers.")
        rewards = np.asarray(rewards)
        total = rewards * np.float32(self.extrinsic_strength)
        bonuses = {}
        for signal in self._signals:
            if self._learns_from_steps and len(self._steps) % WINDOW == 0:
                signal.window_states.append(signal.state.copy())
            total += (bonus := signal.pay(step, self.report, self.center_bonuses))
            bonuses[signal.provider.name] = bonus.tolist()
        infos = [  # new ones, as an env may give all its rows the same dict
            {**info, TASK_REWARD: reward, BONUSES: {name: paid[row] for name, paid in bonuses.items()}}
            for row, (info, reward) in enumerate(zip(infos, rewards.tolist(), strict=True))
        ]
        if self._learns_from_steps:
            self._steps.append(step)
            if len(self._steps) >= max(2, TRAINING_STEPS // self.num_envs):
                self._train()
        if self._logger is not None and (has_ended or not self._steps):
            self.report.write(self._logger)
        self.paid, self.began = total.copy(), step["starts"]
        return obs, total, dones, infos

    def _is_wanted(self) -> bool:
        """Whether the step that begins now is one to pay for and learn from."""
        return True

    def _train(self) -> None:
        steps, self._steps = self._steps, []
        cut = [Stretches(steps[first : first + WINDOW]) for first in range(0, len(steps), WINDOW)]
        batch = joined([windows.batch for windows in cut])
        for signal in self._signals:
            states, signal.window_states = signal.window_states, []
            firsts = [windows.first_states(state) for windows, state in zip(cut, states, strict=True)]
            train(signal.provider, batch, np.concatenate(firsts), self.report)


def find_wrapper(venv: VecEnv | None) -> BonusWrapper | None:
    return next((layer for layer in layers_of(venv) if isinstance(layer, BonusWrapper)), None)


def refuse_unknown_providers(wrapper: BonusWrapper, providers: Iterable[RewardProvider]) -> None:
    """A model's own `providers` replace the wrapper's, so any other there would be dropped."""
    own = {provider.name for provider in providers}
    if unknown := [provider.name for provider in wrapper.providers if provider.name not in own]:
        raise ValueError(
            f"The env's RewardWrapper has providers that this model was not built with: {unknown}. "
            "List all that you want in load(..., reward_providers=), or give an env with no RewardWrapper."
        )


@contextlib.contextmanager
def without_bonus(venv: VecEnv | None) -> Iterator[None]:
    """Meanwhile, any RewardWrapper in `venv` only passes steps on."""
    with contextlib.ExitStack() as stack:
        if (wrapper := find_wrapper(venv)) is not None:
            stack.callback(setattr, wrapper, "training", wrapper.training)
            wrapper.training = False
        yield

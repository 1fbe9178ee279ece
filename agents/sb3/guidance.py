"""What PPO and SAC share to learn from more than the task's reward."""

from collections.abc import Iterable
from typing import Any, Self

from stable_baselines3.common.callbacks import BaseCallback

from recall_rl.agents.checkpoints.carried import normalizer_of
from recall_rl.agents.imitation.cloning import Cloning
from recall_rl.agents.imitation.tutor import Tutor, check_normalizer, pretrain
from recall_rl.agents.sb3.algorithm import Algorithm
from recall_rl.base.arguments import check_finite
from recall_rl.episodes.demos.fit import Demos
from recall_rl.wrappers.rewards.gail import GAIL
from recall_rl.wrappers.rewards.panel import check_providers, modules_of, set_up
from recall_rl.wrappers.rewards.provider import RewardProvider
from recall_rl.wrappers.rewards.wrapper import find_wrapper, refuse_unknown_providers


class GuidedAlgorithm(Algorithm):
    reward_providers: list[RewardProvider]
    extrinsic_strength: float
    cloning: Cloning | None
    _signals: Any = None  # the providers' value heads, if there are providers
    _tutor: Tutor | None = None
    _built_cloning: Cloning | None = None  # whose demonstrations the tutor has

    def pretrain(
        self, demos: Demos, *, gradient_steps: int | None = None, batch_size: int = 256, learning_rate: float = 3e-3
    ) -> Self:
        """Clone demonstrations into the actor, with no env steps.

        :param demos: An EpisodeBuffer, or a path that `read_demos` takes.
        :param gradient_steps: By default 20 passes over the demonstrations, and at least 500.
        :param batch_size: In steps.
        :param learning_rate: At the start; it falls linearly to zero.
        """
        pretrain(self, demos, gradient_steps, batch_size, learning_rate)
        return self

    def _take_guidance(
        self, providers: Iterable[RewardProvider] | None, extrinsic_strength: float, cloning: Cloning | None, new: bool
    ) -> None:
        """The constructor's arguments. A `new` model, unlike one being loaded, adds its RewardWrapper's."""
        self.reward_providers, self.extrinsic_strength = check_providers(providers), extrinsic_strength
        self.cloning, wrapper = cloning, find_wrapper(self.env)
        if new and wrapper is not None:
            self.reward_providers += [one for one in wrapper.providers if one not in self.reward_providers]
            if wrapper.extrinsic_strength not in (1, extrinsic_strength) and extrinsic_strength != 1:
                raise ValueError(
                    f"extrinsic_strength is {extrinsic_strength} for the model and {wrapper.extrinsic_strength} for "
                    "its RewardWrapper. Set it in one place."
                )
            self.extrinsic_strength = wrapper.extrinsic_strength if extrinsic_strength == 1 else extrinsic_strength

    def _setup_guidance(self) -> None:
        """Once the policy exists."""
        self.reward_providers = check_providers(self.reward_providers)
        self.extrinsic_strength = check_finite("extrinsic_strength", self.extrinsic_strength, 0)
        if not (self.cloning is None or isinstance(self.cloning, Cloning)):
            raise TypeError(f"cloning must be a Cloning, as in cloning=Cloning(demos), not {self.cloning!r:.80}")
        for provider in self.reward_providers:
            set_up(provider, self.observation_space, self.action_space, self.device)
        self._signals = self._make_signals() if self.reward_providers else None
        if self.cloning is not None:
            self._tutor, self._built_cloning = Tutor(self, self.cloning.demos), self.cloning
            self.cloning.demos = self._tutor.demos.buffer  # a copy, so what is saved is what was learned from
        self.get_modules()  # refuses two of one name

    def _make_signals(self) -> Any:
        raise NotImplementedError

    def get_modules(self) -> dict[str, Any]:
        """Everything that learns, by name. Each has `state_dict()` and `load_state_dict()`."""
        modules = self._algorithm_modules()
        if self._tutor is not None:
            modules["Optimizer:Cloning"] = self._tutor.optimizer
        for provider, head in zip(self._signals.providers if self._signals else (), self._heads(), strict=True):
            modules |= {f"Value:{provider.name}": head, f"Optimizer:Value:{provider.name}": head.optimizer}
        return modules | modules_of(self.reward_providers, taken=modules)

    def _algorithm_modules(self) -> dict[str, Any]:
        raise NotImplementedError

    def _heads(self) -> list[Any]:
        return [] if self._signals is None else self._signals.heads

    def _clone(self, gradient_steps: int, batch_size: int) -> None:
        """Call after as many of the algorithm's own."""
        if self._tutor is None or self.cloning is None:
            return
        rate = self.cloning.share(self.num_timesteps) * self.lr_schedule(self._current_progress_remaining)
        if rate > 0:
            self.logger.record("cloning/loss", self._tutor.teach(self, [rate] * gradient_steps, batch_size))
        self.logger.record("cloning/learning_rate", rate)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        built = [] if self._signals is None else self._signals.providers
        if list(self.reward_providers or ()) != built or self.cloning not in (None, self._built_cloning):
            raise ValueError(
                "reward_providers and cloning cannot change once a model is built. Save it, and pass the new ones to "
                "load(), or to a new model with init_path=."
            )
        if (wrapper := find_wrapper(self.env)) is not None:
            refuse_unknown_providers(wrapper, built)
        if self.cloning is not None or any(isinstance(provider, GAIL) for provider in built):
            check_normalizer(normalizer_of(self), self.observation_space)
        return super()._setup_learn(*args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_signals", "_tutor", "_built_cloning"]

"""Reward providers for algorithms that know nothing of them."""

import warnings
from collections.abc import Iterable, Sequence

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize, VecTransposeImage, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs

from recall_rl.agents.sb3.checkpoints.providers import carry_providers
from recall_rl.agents.sb3.rewards.callers import Caller, find_caller, is_from_recall
from recall_rl.agents.sb3.rewards.evaluation import match_eval_envs
from recall_rl.agents.sb3.rewards.replay import Rescorer
from recall_rl.agents.sb3.rewards.seeding import FreshProvider
from recall_rl.base.arguments import check_finite, check_flag
from recall_rl.base.spaces.matching import arranged_like
from recall_rl.wrappers.rewards.networks import channels_first, shapes_of
from recall_rl.wrappers.rewards.provider import RewardProvider
from recall_rl.wrappers.rewards.training import check_providers, is_set_up
from recall_rl.wrappers.rewards.wrapper import BonusWrapper, find_wrapper, refuse_unknown_providers
from recall_rl.wrappers.vectorize import layers_of

SEEDING = frozenset({"set_random_seed", "_setup_model"})


class RewardWrapper(BonusWrapper):
    """Adds each provider's reward, times its strength, to the task's, and trains the providers as steps go by.

    It goes outside Monitor and inside VecNormalize. Each step's info has the `"task_reward"`, and the `"bonuses"` by
    provider. It only passes steps on during evaluation, or while `training` is False. Recall's own algorithms take
    over its providers, and give each a value head.

    :param extrinsic_strength: The weight of the task's reward.
    :param center_bonuses: Subtract each built-in provider's recent mean, so that neither stalling nor ending pays.
    :param rescore: Keep only the task's reward in a replay buffer, and score each batch as it is drawn.
    """

    def __init__(
        self,
        venv: VecEnv,
        providers: Iterable[RewardProvider],
        *,
        extrinsic_strength: float = 1.0,
        center_bonuses: bool = True,
        rescore: bool = True,
    ) -> None:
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
        self.extrinsic_strength = check_finite("extrinsic_strength", extrinsic_strength, 0)
        self.center_bonuses, self.rescore = check_flag("center_bonuses", center_bonuses), check_flag("rescore", rescore)
        self._joined: tuple[object, ...] = ()  # which call of which model's `learn`
        self._spaces = channels_first(self.observation_space, floats=False), self.action_space
        self._fresh: list[FreshProvider] = []
        self.set_providers(providers)

    def set_providers(self, providers: Iterable[RewardProvider]) -> None:
        """They join the running episodes with an empty memory."""
        providers = check_providers(providers)
        self._fresh += [FreshProvider(provider, *self._spaces) for provider in providers if not is_set_up(provider)]
        super().set_providers(providers)

    def match_order(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        """Have untrained providers read Dict parts in the order of these spaces, as those saved with them did."""
        own = channels_first(self.observation_space, floats=False)
        self._spaces = arranged_like(own, observation_space), arranged_like(self.action_space, action_space)
        for fresh in self._fresh:
            fresh.start_over(*self._spaces, seed=None)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """A model's seed also decides the networks of providers that have learned nothing yet."""
        model = find_caller(SEEDING).model
        if model is not None and self in layers_of(model.env) and not model.num_timesteps:
            for fresh in self._fresh:
                fresh.start_over(*self._spaces, seed)
        return self.venv.seed(seed)

    def reset(self) -> VecEnvObs:
        self._join(find_caller())
        return super().reset()

    def _is_wanted(self) -> bool:
        caller = find_caller()
        model = self._join(caller)
        if caller.is_evaluating or (caller.is_frozen and model is None):
            return False
        self._fresh = []
        self._logger = None if model is None else model.logger
        self._learns_from_steps = not self._rescores(model)
        return True

    def _rescores(self, model: BaseAlgorithm | None) -> bool:
        return self.rescore and getattr(model, "replay_buffer", None) is not None

    def _join(self, caller: Caller) -> BaseAlgorithm | None:
        """The stock model that is learning in this env, if any. As it begins, it is given all that it needs."""
        if (model := caller.model) is None:
            return None
        if (call := (id(model), model.start_time, id(getattr(model, "replay_buffer", None)))) == self._joined:
            return model
        if model.env is None or self not in layers_of(model.env) or is_from_recall(model):
            return None
        self._check_outer_layers(model)
        carry_providers(model)
        match_eval_envs(caller.callback, model.env)
        if self._rescores(model):
            Rescorer(model).attach()
        self._joined = call
        return model

    def _check_outer_layers(self, model: BaseAlgorithm) -> None:
        layers = layers_of(model.env)
        layers = layers[: layers.index(self)]
        if any(isinstance(layer, VecMonitor) for layer in layers):
            raise ValueError(
                "VecMonitor must go inside RewardWrapper, as RewardWrapper(VecMonitor(venv), providers). "
                "Outside it, rollout/ep_rew_mean would count the bonus as the task's return."
            )
        own = shapes_of(self.observation_space), shapes_of(self.action_space)
        layers = [layer for layer in layers if not isinstance(layer, VecTransposeImage)]
        changed = [one for one in layers if (shapes_of(one.observation_space), shapes_of(one.action_space)) != own]
        if changed and self.providers:
            fault = f"{type(changed[-1]).__name__} changes the spaces outside RewardWrapper"
            if self._rescores(model):
                raise ValueError(f"{fault}, so the providers cannot score the replay buffer. Put it inside.")
            warnings.warn(f"{fault}, so a checkpoint will load only into the same stack. Put it inside.", stacklevel=2)


def with_rewards(venv: VecEnv, providers: Sequence[RewardProvider], extrinsic_strength: float = 1.0) -> VecEnv:
    """`venv` with these providers, in place of those of any RewardWrapper in it, and inside any VecNormalize."""
    if (old := find_wrapper(venv)) is not None:
        refuse_unknown_providers(old, providers)
        old.set_providers(providers)
        old.extrinsic_strength = extrinsic_strength
        return venv
    if not (normalizers := [layer for layer in layers_of(venv) if isinstance(layer, VecNormalize)]):
        return RewardWrapper(venv, providers, extrinsic_strength=extrinsic_strength)
    normalizers[-1].venv = with_rewards(normalizers[-1].venv, providers, extrinsic_strength)
    return venv

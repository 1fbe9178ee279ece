"""What every source of extra reward has in common."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from gymnasium import spaces

from recall_rl.base.arguments import check_finite, check_number

Batch: TypeAlias = Mapping[str, Any]

# The name under which the task's own reward is logged.
EXTRINSIC = "extrinsic"
# SB3 logs rollout/ep_rew_mean and rollout/ep_len_mean.
RESERVED_NAMES = EXTRINSIC, "rew", "len"


class Traits(NamedTuple):
    """How the built-in providers differ from a user's."""

    # Floats of memory for each episode. `evaluate` starts each row from `batch["state"]`, and advances that in place.
    state_size: int = 0
    is_centred: bool = False  # the mean reward is subtracted, so that neither living nor dying pays
    learns_first: bool = False  # a fresh rollout is learned from before it is scored
    has_baseline: bool = False  # its rewards have a mean of zero over the steps that it learns from


class Configurable:
    """Remembers its constructor's arguments, so that a checkpoint can build it again with no help from a subclass."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]
    _initial: dict[str, Any]  # the attributes that a user may change later, as the constructor left them

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        instance._arguments, instance._initial = (args, kwargs), {}
        return instance

    def get_config(self) -> dict[str, Any]:
        """Keyword arguments that build an untrained twin."""
        args, kwargs = self._arguments
        parameters = _parameters(type(self))
        positional = [name for name, one in parameters.items() if one.kind is one.POSITIONAL_OR_KEYWORD]
        if len(args) > len(positional):
            raise TypeError(f"{type(self).__name__} takes arguments that have no name, so it needs its own get_config")
        # Defaults too, as a later release may change them.
        own = inspect.signature(type(self).__init__).parameters.values()
        config = {one.name: one.default for one in own if isinstance(one.default, bool | int | float | str | None)}
        config |= dict(zip(positional, args, strict=False)) | kwargs
        changed = [name for name, value in self._initial.items() if getattr(self, name) != value]
        return config | {name: getattr(self, name) for name in changed if name in parameters}


class RewardProvider(Configurable):
    """Scores steps and learns from them. Subclass it for a reward of your own; only `evaluate` is required.

    A batch is a dict of NumPy arrays, as from `EpisodeBuffer.sample_sequences`: raw `obs` [B, L+1, ...], and `actions`,
    `rewards`, `terminated`, `truncated`, `done` and `mask` [B, L, ...]. Each row is a stretch of one episode, and
    `mask` is False on the padding after it. Images are laid out as in the space that `setup` was given.

    For SB3's own algorithms, a step is scored in a row with the `context_steps` before it. By default those are 256,
    or 32 if an observation has more than 64 values. Set it to 0 in a subclass that needs none, to save time.

    :param strength: The weight of this reward beside the task's.
    :param gamma: Its discount.
    :param learning_rate: For whatever `update` trains.
    :param name: In logs and checkpoints. By default, the name of the class.
    """

    observation_space: spaces.Space
    action_space: spaces.Space
    device: torch.device
    context_steps: int | None = None

    _traits = Traits()  # private, so that no name in a user's subclass can clash with it

    def __init__(
        self, strength: float = 1.0, gamma: float = 0.99, learning_rate: float = 3e-4, name: str | None = None
    ) -> None:
        self.strength = check_finite("strength", strength, -math.inf)
        self.gamma = check_number("gamma", gamma, 0, 1)
        self.learning_rate = check_finite("learning_rate", learning_rate, 0)
        self.name = type(self).__name__ if name is None else name
        if not (isinstance(self.name, str) and self.name.strip() and self.name.isprintable()):
            raise ValueError(f"name must be a line of text, not {name!r}")
        if self.name in RESERVED_NAMES:
            raise ValueError(f"The name {self.name!r} stands for the task's own figures in the log")
        self._initial = {key: getattr(self, key) for key in ("strength", "gamma", "learning_rate", "name")}

    def setup(
        self, observation_space: spaces.Space, action_space: spaces.Space, device: torch.device | str = "cpu"
    ) -> None:
        """Build any networks. It is called before anything else; a RewardWrapper starts over with its model's seed."""
        self.observation_space, self.action_space = observation_space, action_space
        self.device = torch.device(device)

    def evaluate(self, batch: Batch) -> np.ndarray:
        """Rewards [B, L], before `strength`. It should change nothing."""
        raise NotImplementedError(f"{type(self).__name__} must define evaluate(batch)")

    def update(self, batch: Batch) -> dict[str, float]:
        """Take one learning step, and return statistics to log."""
        return {}

    def get_modules(self) -> dict[str, Any]:
        """By name, what a checkpoint must hold, optimisers included. Each has `state_dict` and `load_state_dict`."""
        return {}


def traits_of(provider: RewardProvider) -> Traits:
    return provider._traits


def empty_states(provider: RewardProvider, count: int) -> np.ndarray:
    return np.zeros((count, provider._traits.state_size), np.float32)


def _parameters(cls: type) -> dict[str, inspect.Parameter]:
    """The constructor's named parameters, and those of its bases that *args or **kwargs lead to."""
    found: dict[str, inspect.Parameter] = {}
    for owner in cls.__mro__[:-1]:
        if "__init__" in vars(owner):
            own = list(inspect.signature(vars(owner)["__init__"]).parameters.values())[1:]
            named = [one for one in own if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
            found |= {one.name: one for one in named if one.name not in found}
            if len(named) == len(own):
                break
    return found

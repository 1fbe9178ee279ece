"""Parameters reach a Python env or game as attributes, which are drawn anew just before each of its resets."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from recall_rl.base.arguments import unknown_name
from recall_rl.wrappers.curriculum.lessons import Sampler


class UnknownParameter(ValueError):
    """The env cannot take the parameters in `names`, or with none there, any."""

    names: tuple[str, ...] = ()


class Attributes:
    """Those of one Gymnasium env or PettingZoo game."""

    def __init__(self, env: Any) -> None:
        self._env, self._rng = env, np.random.default_rng()
        self._samplers: list[tuple[Any, str, Sampler]] = []

    def choose(self, samplers: Mapping[str, Sampler]) -> None:
        self._samplers = [(self._owner(name), name, sampler) for name, sampler in samplers.items()]

    def draw(self, seed: int | None) -> None:
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])  # not the env's own stream
        for owner, name, sampler in self._samplers:
            setattr(owner, name, sampler.draw(self._rng))

    def state_dict(self) -> dict[str, Any]:
        """With the running episode's values, which the env's own state may lack."""
        values = {name: getattr(owner, name) for owner, name, _ in self._samplers}
        return {"generator": self._rng.bit_generator.state, "values": values}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rng.bit_generator.state = state["generator"]
        for name, value in state["values"].items():
            setattr(self._owner(name), name, value)

    def _owner(self, name: str) -> Any:
        """The env itself, or else the Gymnasium wrapper that has the attribute."""
        layer, inner = self._env, getattr(self._env, "unwrapped", self._env)
        while isinstance(layer, gym.Wrapper) and not hasattr(layer, name):
            layer = layer.env
        owner = inner if hasattr(inner, name) else layer
        is_fixed = isinstance(found := getattr(type(owner), name, None), property) and found.fset is None
        if is_fixed or name.startswith("_") or not hasattr(owner, name) or callable(getattr(owner, name)):
            known = [
                key for key, value in vars(inner).items() if key[0] != "_" and isinstance(value, int | float | str)
            ]
            error = UnknownParameter(
                f"An env parameter is a writable, public attribute of {type(inner).__name__}, set before each reset. "
                + unknown_name("attribute", name, known)
            )
            error.names = (name,)
            raise error
        return owner


class Parameterized(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self.attributes = Attributes(env)

    # Checkpoints keep this. With a state_dict, the wrapper would pass for an env that can save its episode.
    parameter_state = property(
        lambda self: self.attributes.state_dict(), lambda self, state: self.attributes.load_state_dict(state)
    )

    def reset(self, *, seed: int | None = None, **options: Any) -> tuple[Any, dict[str, Any]]:
        self.attributes.draw(seed)
        return self.env.reset(seed=seed, **options)


def parameterize(holder: Any, samplers: Mapping[str, Sampler]) -> None:
    """For anything that keeps Gymnasium envs in a list named `envs`."""
    for index, env in enumerate(holder.envs):
        wrapped = env if isinstance(env, Parameterized) else Parameterized(env)
        wrapped.attributes.choose(samplers)
        holder.envs[index] = wrapped

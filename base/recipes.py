"""Send a worker what builds an env. What the user's script defines travels by cloudpickle."""

import contextlib
import dataclasses
import pickle
import sys
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import load_env_creator


def recipe(factory: object) -> bytes:
    """What a worker needs to build envs as this process would, the ids registered here included."""
    specs = []
    for spec in gym.registry.values():
        with contextlib.suppress(Exception):  # if it is the one in use, gym.make will say that it is missing
            if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
                spec = dataclasses.replace(spec, entry_point=load_env_creator(spec.entry_point))  # type: ignore[arg-type]
            specs.append(cloudpickle.dumps(spec))
    try:
        return pickle.dumps((sys.argv, specs, cloudpickle.dumps(factory)))
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise TypeError(
            f"The function that builds the env cannot be sent to a worker: {error}. "
            "Create such objects inside the function or the env's constructor."
        ) from error


def from_recipe(instructions: bytes) -> Any:
    """The factory, in a process that now has the same ids and arguments as the one that wrote the recipe."""
    sys.argv, specs, pickled = pickle.loads(instructions)
    factory = pickle.loads(pickled)
    for data in specs:
        with contextlib.suppress(Exception):
            spec = pickle.loads(data)
            gym.registry[spec.id] = spec
    return factory

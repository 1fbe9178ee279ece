"""`recall_rl.load` and `Agent.load`: open a zip of any algorithm."""

import contextlib
import sys
from importlib import import_module
from typing import Any

import torch
from stable_baselines3.common.type_aliases import GymEnv

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.checkpoints.classes import OWN, find_class
from recall_rl.agents.checkpoints.manifest import Location
from recall_rl.agents.learners.registry import LEARNERS
from recall_rl.agents.sb3.checkpoints.carried import normalizer_of
from recall_rl.agents.sb3.checkpoints.contents import Request
from recall_rl.agents.sb3.checkpoints.loading import load_model
from recall_rl.agents.sb3.front import Front
from recall_rl.agents.sb3.fronts import front_of
from recall_rl.agents.sb3.predict import snapshot


def load(
    path: Location,
    env: GymEnv | str | None = None,
    *,
    device: torch.device | str = "auto",
    custom_objects: dict[str, Any] | None = None,
    trusted: bool = False,
    max_bytes: int | None = None,
    **overrides: Any,
) -> Front:
    """Open a checkpoint of any algorithm, or a zip that SB3 wrote, without running code from it.

    A stock model comes back as its own class, which has only SB3's methods.

    :param custom_objects: By name, what the file cannot hold: a schedule function, or a class that is not imported.
    :param trusted: Let the file run code: unpickle its objects, and import the modules of classes that it names.
    :param max_bytes: The most that the file may unpack to. By default 1 GiB, or four times its size if that is more.
    :param overrides: New values for the algorithm's settings.
    """
    request = Request(None, device, custom_objects or {}, trusted, overrides, find_algorithm=_find_algorithm)
    return load_model(path, env, request, max_bytes)


def load_agent(path: Location, custom_objects: dict[str, Any], trusted: bool, max_bytes: int | None) -> Agent:
    request = Request(None, "cpu", custom_objects, trusted, only_acts=True, find_algorithm=_find_algorithm)
    model = load_model(path, None, request, max_bytes)
    return model.agent() if hasattr(model, "agent") else snapshot(model.policy, normalizer_of(model))


def _find_algorithm(name: str, key: str, trusted: bool) -> Any:
    """A plain learner's front exists only once it has been asked for. The registry's are imported on demand."""
    module, _, qualname = name.partition(":")
    for algo, path in LEARNERS.items():
        if path == name or (module == OWN and path.startswith(f"{OWN}.") and path.endswith(f":{qualname}")):
            return front_of(algo)
    with contextlib.suppress(ImportError):  # `find_class` explains it
        found = getattr(import_module(module) if trusted else sys.modules.get(module), qualname, None)
        if isinstance(found, type) and hasattr(found, "Settings"):
            return front_of(found)
    return find_class(name, key, trusted)

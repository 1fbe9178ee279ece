"""`recall_rl.load` and `Agent.load`: open a zip of any algorithm."""

from typing import Any

import torch
from stable_baselines3.common.type_aliases import GymEnv

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.snapshot import snapshot
from recall_rl.agents.checkpoints.manifest import Location
from recall_rl.agents.sb3.checkpoints.carried import normalizer_of
from recall_rl.agents.sb3.checkpoints.contents import Request
from recall_rl.agents.sb3.checkpoints.loading import load_model


def load(
    path: Location,
    env: GymEnv | str | None = None,
    *,
    device: torch.device | str = "auto",
    custom_objects: dict[str, Any] | None = None,
    trusted: bool = False,
    max_bytes: int | None = None,
    **overrides: Any,
) -> Any:
    """Open a checkpoint of any algorithm, or a zip that SB3 wrote, without running code from it.

    :param custom_objects: By name, what the file cannot hold: a schedule function, or a class that is not imported.
    :param trusted: Let the file run code: unpickle its objects, and import the modules of classes that it names.
    :param max_bytes: The most that the file may unpack to. By default 1 GiB, or four times its size if that is more.
    :param overrides: New values for the algorithm's settings.
    """
    return load_model(path, env, Request(None, device, custom_objects or {}, trusted, overrides), max_bytes)


def load_agent(path: Location, custom_objects: dict[str, Any], trusted: bool, max_bytes: int | None) -> Agent:
    model = load_model(path, None, Request(None, "cpu", custom_objects, trusted, only_acts=True), max_bytes)
    return model.agent() if hasattr(model, "agent") else snapshot(model.policy, normalizer_of(model))

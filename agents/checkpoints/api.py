"""`save`, `load` and `get_modules`, for Recall's models and for stock ones."""

from collections.abc import Iterable
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import GymEnv

from recall_rl.agents.checkpoints.contents import Request
from recall_rl.agents.checkpoints.loading import load_model
from recall_rl.agents.checkpoints.manifest import Location
from recall_rl.agents.checkpoints.modules import check_model, env_modules, own_modules
from recall_rl.agents.checkpoints.saving import save_model


def save(
    model: BaseAlgorithm, path: Location, *, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
) -> None:
    """Write one zip that restores the model and its run. An earlier file is replaced whole or not at all.

    :param path: A path, which gets ".zip" if it has no suffix, or a binary file.
    :param exclude: Attributes to leave out.
    :param include: With ["replay_buffer"], that is stored too.
    """
    save_model(model, path, exclude, include)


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
    :param trusted: Let the file run code: unpickle an SB3 zip freely, and import the modules of classes that it names.
    :param max_bytes: The most that the file may unpack to. By default 1 GiB, or four times its size if that is more.
    :param overrides: New values for the algorithm's settings.
    """
    return load_model(path, env, Request(None, device, custom_objects or {}, trusted, overrides), max_bytes)


def get_modules(model: BaseAlgorithm) -> dict[str, Any]:
    """Everything that learns in the model and its env, by name. Each has `state_dict()` and `load_state_dict()`."""
    check_model(model)
    modules = own_modules(model)
    return modules | {name: module for name, module in env_modules(model.env).items() if name not in modules}

"""Continue the run in a folder."""

import contextlib
import warnings
from typing import Any

from recall_rl.agents.checkpoints.api import load
from recall_rl.agents.checkpoints.errors import CheckpointError
from recall_rl.agents.checkpoints.manifest import read_manifest
from recall_rl.config.layers import Config, layered
from recall_rl.config.trees import flattened
from recall_rl.runs.env_names import free_settings, is_same_env, kind_of
from recall_rl.runs.environments import open_envs
from recall_rl.runs.folder import RunFolder
from recall_rl.runs.models import from_totals


def resumed_config(folder: RunFolder, requested: Config) -> Config:
    """The run's own settings, with the changes that a resume allows."""
    stored = folder.read_config()
    for name in "env", "algo", "steps", "seed":
        if name not in stored:
            raise ValueError(f"Cannot resume: {folder.config} has lost its {name}")
    free = free_settings(stored["env"])
    if is_same_env(stored["env"], requested.get("env", "")):
        free |= {"env"}
        if kind_of(stored["env"]) == "godot" and requested["env"] != stored["env"]:
            warnings.warn(
                f"{folder.path} was trained on {stored['env']}, and goes on with {requested['env']}.", stacklevel=1
            )
    before = flattened(stored)
    for key, value in flattened(requested).items():
        is_switch = value == {} and any(name.startswith(f"{key}.") for name in before)
        is_idle = key not in before and (value is False or (value == {} and key.endswith("_kwargs")))
        if key not in free and not is_switch and not is_idle and before.get(key) != value:
            was = f"{key}={before[key]!r:.80}" if key in before else f"no {key}"
            raise ValueError(
                f"Cannot resume {folder.path} with {key}={value!r:.80}: it was trained with {was}. "
                f"To carry its weights into a new run, use --init-from {folder.path} and another --out."
            )
    return layered(stored, requested)


def load_model(folder: RunFolder, config: Config, cleanup: contextlib.ExitStack) -> Any:
    """From the newest checkpoint that opens."""
    venv = open_envs(config, config.get("n_envs"))
    cleanup.callback(venv.close)
    failures = {}
    for path in folder.models():
        try:
            is_resized = (read_manifest(path) or {}).get("n_envs") != venv.num_envs
            totals: dict[str, Any] = from_totals(config, venv.num_envs) if is_resized else {}
            if is_resized and not totals:
                warnings.warn(
                    f"There are now {venv.num_envs} envs, so an update sees another number of steps.", stacklevel=1
                )
            model = load(path, venv, device=config.get("device", "auto"), **totals)
        except CheckpointError as error:
            if "Upgrade" in str(error):  # not damaged, so not to be passed over
                raise
            failures[path] = error
            continue
        for damaged, reason in failures.items():
            damaged.replace(f"{damaged}.damaged")
            warnings.warn(f"{reason}. It is now {damaged.name}.damaged, and {path} takes its place.", stacklevel=1)
        return model
    raise next(iter(failures.values()))

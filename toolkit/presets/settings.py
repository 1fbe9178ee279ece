"""Read the preset files, and fit their settings to a task's horizon.

A file has a `default` table and a table under `tasks` for env ids such as "A-v0|B*", later ones winning. Any of them
may hold `discrete` and `continuous` tables, for that kind of action. Keys are constructor arguments, except for
`n_envs`, `memory_horizon`, `minibatches` and `steps`, the budget that `recall train` uses.
"""

import tomllib
from fnmatch import fnmatchcase
from importlib.resources import files
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.utils import LinearSchedule

from recall_rl.agents.policies.memory import MemoryPolicy
from recall_rl.base.arguments import check_integer
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec

SHORTEST_ROLLOUT = 32
SMALLEST_MINIBATCH = 128
WIDEST_OTHER_CORE = 64
# Steps of all the envs together. More envs shorten the rollout rather than make updates rarer.
LARGEST_ROLLOUT = 8192
_KERNEL_CORES = "linear", "lstm", "gru", "rnn", "none"
_CLASSES = {"activation_fn": torch.nn, "optimizer_class": torch.optim}


def read_preset(algo: str, env_id: str | None, action_space: spaces.Space) -> dict[str, Any]:
    tables = tomllib.loads(files("recall_rl.presets").joinpath(f"{algo}.toml").read_text(encoding="utf-8"))
    matches = [
        table
        for patterns, table in tables["tasks"].items()
        if any(fnmatchcase(env_id or "", pattern) for pattern in patterns.split("|"))
    ]
    preset: dict[str, Any] = {}
    for table in tables["default"], *matches:
        kinds = {kind: table.pop(kind, {}) for kind in ("discrete", "continuous")}
        preset = merged(
            merged(preset, table), kinds["continuous" if ActionSpec(action_space).continuous else "discrete"]
        )
    return preset


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`policy_kwargs` merge key by key, and everything else is replaced."""
    return base | changes | {"policy_kwargs": (base.get("policy_kwargs") or {}) | (changes.get("policy_kwargs") or {})}


def as_argument(name: str, value: Any) -> Any:
    """A setting as the constructor takes it. Files give classes by name, and a ramp as `{start, end}`."""
    if name == "policy_kwargs":
        names = {key: value[key] for key in _CLASSES if isinstance(value.get(key), str)}
        return value | {key: getattr(_CLASSES[key], text) for key, text in names.items()}
    if isinstance(value, dict) and value.keys() == {"start", "end"}:
        return LinearSchedule(value["start"], value["end"], 1.0)
    return value


def fit_ppo(
    preset: dict[str, Any], overrides: dict[str, Any], horizon: int, n_envs: int, is_stated: bool
) -> dict[str, Any]:
    """What neither names follows from the horizon, and the preset gives way to the overrides.

    A horizon that `is_stated`, rather than read off the episodes' length, always fits in the rollout.
    """
    settings = merged(_fit_core(preset, overrides), overrides)
    minibatches = settings.pop("minibatches")
    # Whole episodes, if they all have the horizon's length, and one or more for each minibatch however few the envs.
    wanted = minibatches * max(horizon, SMALLEST_MINIBATCH)
    n_steps = horizon * -(-max(SHORTEST_ROLLOUT, -(-wanted // n_envs)) // horizon)
    largest = max(LARGEST_ROLLOUT, 2 * wanted)
    if "n_steps" not in settings and n_steps * n_envs > largest:
        window = settings.get("sequence_length") or (horizon if is_stated else 1)
        n_steps = max(SHORTEST_ROLLOUT, largest // n_envs, check_integer("sequence_length", window, 1))
        settings.setdefault("sequence_length", min(horizon, n_steps))
        minibatches = max(minibatches, minibatches * n_steps * n_envs // largest)
    n_steps = check_integer("n_steps", settings.setdefault("n_steps", n_steps), 1)
    settings.setdefault("batch_size", max(1, n_steps * n_envs // minibatches))
    return _fit_window(settings, overrides, horizon)


def fit_sac(
    preset: dict[str, Any], overrides: dict[str, Any], horizon: int, n_envs: int, is_stated: bool
) -> dict[str, Any]:
    settings = merged(preset, overrides)
    # Several episodes a batch where that is affordable, and each step replayed about 128 times whatever the batch.
    batch_size = settings.setdefault("batch_size", max(256, min(4 * horizon, 2048)))
    settings.setdefault("train_freq", max(1, check_integer("batch_size", batch_size, 1) // (128 * n_envs)))
    return _fit_window(settings, overrides, horizon)


def runs_in_kernels(settings: dict[str, Any], observation_space: spaces.Space) -> bool:
    """Whether the CPU kernels cover the network. Such a network is too small to gain from a GPU."""
    options = settings["policy_kwargs"]
    return (
        settings["policy"] in ("MemoryPolicy", MemoryPolicy)
        and options.get("core") in _KERNEL_CORES
        and "features_extractor_class" not in options
        and not any(len(sensor.shape) == 3 for sensor in ObservationSpec(observation_space).sensors.values())
        and settings.get("use_kernels", True)
        and not settings.get("use_sde")
        and settings.get("framework", "torch") == "torch"
    )


def _fit_core(preset: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Only the linear core is cheap at the widths that presets give it, and TensorFlow does not have it."""
    own = preset["policy_kwargs"]
    if own.get("core") != "linear":
        return preset
    core = overrides["policy_kwargs"].get("core", "lstm" if overrides.get("framework") == "tensorflow" else "linear")
    width = own["memory_size"] if core == "linear" else min(own["memory_size"], WIDEST_OTHER_CORE)
    return merged(preset, {"policy_kwargs": {"core": core, "memory_size": width}})


def _fit_window(settings: dict[str, Any], overrides: dict[str, Any], horizon: int) -> dict[str, Any]:
    settings.setdefault("gamma", max(0.95, 1 - 1 / horizon))
    window, batch_size = settings.setdefault("sequence_length", horizon), settings["batch_size"]
    if type(window) is int and type(batch_size) is int and 0 < batch_size < window:
        if "batch_size" not in overrides:
            settings["batch_size"] = window
        elif "sequence_length" not in overrides:
            settings["sequence_length"] = batch_size
    return settings

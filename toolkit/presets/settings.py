"""Read a learner's recipe, and lay a user's settings over it.

A file has the recipe, and tables with what differs for `discrete` or `continuous` actions and for a camera's `frames`.
Keys are constructor arguments, except for `n_envs`, and for `steps`, the budget that `recall train` uses.
"""

import math
import tomllib
from importlib.resources import files
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.utils import LinearSchedule

from recall_rl.agents.cores.dual import SMALLEST_DUAL
from recall_rl.agents.sb3.policies.memory import MemoryPolicy
from recall_rl.base.arguments import check_integer
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.images import has_convolutions
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.base.spaces.slots import Match, match_slots

OPEN_HORIZON = 32_768  # these two cores hold short times beside long ones, so they need not be told a task's
_PPO_CORES = {"dual": (384, OPEN_HORIZON), "linear": (256, OPEN_HORIZON)}  # the width and the horizon
_OTHER_CORE = 64, 64  # no other is cheap at such widths
FEW_CHOICES = 8
REPLAYS = 128  # SAC learns from each step about so many times, whatever the batch
_NEED_TORCH = ["barrier_ratio", "focus_entropy", "normalize_advantage"]  # the last goes with the one before
_KERNEL_CORES = "dual", "linear", "lstm", "gru", "rnn", "none"
_CLASSES = {"activation_fn": torch.nn, "optimizer_class": torch.optim}


def read_preset(algo: str, action_space: spaces.Space, sees_frames: bool = False) -> dict[str, Any]:
    recipe = tomllib.loads(files("recall_rl.presets").joinpath(f"{algo}.toml").read_text(encoding="utf-8"))
    discrete, continuous, frames = (recipe.pop(kind) for kind in ("discrete", "continuous", "frames"))
    spec = ActionSpec(action_space)
    recipe = merged(recipe, continuous if spec.continuous else discrete)
    if "barrier_ratio" in recipe:  # of many choices most are bad, and keeping all of them alive would cost too much
        choices = math.prod(spec.branches) if len(spec.branches) == 2 else max(spec.branches)
        recipe["barrier_ratio"] = round(recipe["barrier_ratio"] * min(1, FEW_CHOICES / choices) ** 3, 3)
    return merged(recipe, frames) if sees_frames else recipe


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`policy_kwargs` merge key by key, and everything else is replaced."""
    return base | changes | {"policy_kwargs": (base.get("policy_kwargs") or {}) | (changes.get("policy_kwargs") or {})}


def as_argument(name: str, value: object) -> object:
    """A setting as the constructor takes it. Files give classes by name, and a ramp as `{start, end}`."""
    if name == "policy_kwargs" and isinstance(value, dict):
        names = {key: value[key] for key in _CLASSES if isinstance(value.get(key), str)}
        return value | {key: getattr(_CLASSES[key], text) for key, text in names.items()}
    if isinstance(value, dict) and value.keys() == {"start", "end"}:
        return LinearSchedule(value["start"], value["end"], 1.0)
    return value


def hint_in(settings: dict[str, Any]) -> int | None:
    """The `memory_horizon`, unless it is the one that says nothing of the task."""
    horizon = settings.get("memory_horizon")
    return None if horizon in (None, OPEN_HORIZON) else check_integer("memory_horizon", horizon, 1)


def fit_ppo(preset: dict[str, Any], overrides: dict[str, Any], hint: int | None, n_envs: int) -> dict[str, Any]:
    """The recipe leaves out only what cannot run with the overrides."""
    own, given = dict(preset["policy_kwargs"]), overrides["policy_kwargs"]
    is_torch = overrides.get("framework", "torch") == "torch"
    is_known = is_torch and (isinstance(overrides["policy"], str) or overrides["policy"] is MemoryPolicy)
    unable = ["adaptive_credit", "center_values"] * (not is_known) + _NEED_TORCH * (not is_torch)
    if own:
        core = given.get("core", "lstm" if not is_torch else "linear" if _is_tiny(given) else own["core"])
        own["core"], (own["memory_size"], own["memory_horizon"]) = core, _PPO_CORES.get(core, _OTHER_CORE)
        if core == "none" or overrides.get("cloning"):
            own["previous_action"] = False  # it is a memory of one step, and a clone would learn to repeat it
        has_own_encoder = "features_extractor_class" in given
        has_own_critic = "enable_critic_lstm" in given or not given.get("share_features_extractor", True)
        unable += ["slots"] * bool(core == "none" or not is_known or has_own_encoder or overrides.get("use_sde"))
        unable += ["full_rate_width"] * (not is_known) + ["shared_lstm"] * has_own_critic
        own = {name: value for name, value in own.items() if name not in unable}
    preset = {name: value for name, value in preset.items() if name not in unable} | {"policy_kwargs": own}
    if overrides.get("rollout_growth", 1) != 1:  # another way to choose these two
        preset["adaptive"] = [name for name in preset["adaptive"] if name not in ("n_steps", "batch_size")]
    # The recipe's values are only where they start, and too small to stay at.
    usual = {"n_steps": max(32, 2048 // n_envs), "batch_size": 256, "sequence_length": 64, "gamma": 0.99}
    preset |= {name: usual[name] for name in usual.keys() - set(overrides.get("adaptive", preset["adaptive"]) or ())}
    settings = _laid_over(preset, overrides, hint)
    if "n_steps" not in overrides and type(window := settings["sequence_length"]) is int:
        settings["n_steps"] = max(settings["n_steps"], window)
    return settings


def fit_sac(preset: dict[str, Any], overrides: dict[str, Any], hint: int | None, n_envs: int) -> dict[str, Any]:
    preset, given = preset | {"batch_size": max(256, min(4 * (hint or 0), 2048))}, overrides["policy_kwargs"]
    if "learning_rate" in overrides:  # it is then the whole network's
        del preset["core_learning_rate"]
    if not str(overrides.get("ent_coef", "auto")).startswith("auto"):  # a fixed one is in the reward's own units
        del preset["normalize_reward"]
    settings = _laid_over(preset, overrides, hint)
    if "core" not in given and _is_tiny(given):
        settings["policy_kwargs"]["core"] = "gru"
    if "train_freq" not in settings:
        batch_size = check_integer("batch_size", settings["batch_size"], 1)
        settings["train_freq"] = max(1, batch_size // (REPLAYS * n_envs))
        settings.setdefault("gradient_steps", max(1, REPLAYS * n_envs // batch_size))
    return settings


def slots_of(settings: dict[str, Any], observation_space: spaces.Space, action_space: spaces.Space) -> Match | None:
    """Those that a model with these settings has."""
    own = settings.get("policy_kwargs") or settings
    sees_choices = own.get("previous_action", own.get("previous_step", own is settings))
    return match_slots(
        ObservationSpec(observation_space), ActionSpec(action_space), own.get("slots", False), sees_choices
    )


def runs_in_kernels(settings: dict[str, Any], observation_space: spaces.Space) -> bool:
    """Whether the CPU kernels cover the network. Such a network is too small to gain from a GPU."""
    options = settings["policy_kwargs"]
    return (
        settings["policy"] in ("MemoryPolicy", MemoryPolicy, "MlpLstmPolicy", "MlpPolicy")
        and options.get("core", "lstm") in _KERNEL_CORES
        and "features_extractor_class" not in options
        and (
            (options.get("features_extractor_kwargs") or {}).get("patches")
            or not any(map(has_convolutions, ObservationSpec(observation_space).sensors.values()))
        )
        and settings.get("use_kernels", True)
        and not settings.get("use_sde")
        and settings.get("framework", "torch") == "torch"
    )


def _laid_over(preset: dict[str, Any], overrides: dict[str, Any], hint: int | None) -> dict[str, Any]:
    """A setting that is given stays as it is. Windows start at the hint, and a minibatch holds one."""
    preset = preset | {"adaptive": [name for name in preset["adaptive"] if name in preset and name not in overrides]}
    hinted = {"sequence_length": hint, "gamma": max(preset["gamma"], 1 - 1 / hint)} if hint else {}
    settings = merged(preset | hinted, overrides)
    window, batch_size = settings["sequence_length"], settings["batch_size"]
    if type(window) is int and type(batch_size) is int and 0 < batch_size < window:
        if "batch_size" not in overrides:
            settings["batch_size"] = window
        elif "sequence_length" not in overrides:
            settings["sequence_length"] = batch_size
    return settings


def _is_tiny(policy_kwargs: dict[str, Any]) -> bool:
    return type(size := policy_kwargs.get("memory_size")) is int and size < SMALLEST_DUAL

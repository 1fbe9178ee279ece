"""Read the preset files, and fit their settings to a task's horizon.

A file has a `default` table and a table under `tasks` for env ids such as "A-v0|B*", later ones winning. Any of them
may hold `discrete` and `continuous` tables, for that kind of action, and a `frames` table, for a camera's pictures.
Keys are constructor arguments, except for `n_envs`, `memory_horizon`, `steps`, the budget that `recall train` uses,
and the tables `sparse`, `dense`, `step_cost`, `final_choice`, `informed` and `control`, which say when they apply.
"""

import tomllib
from fnmatch import fnmatchcase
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
from recall_rl.presets.horizon import SHORT_HORIZON, Horizon

SHORTEST_ROLLOUT = 32
# Steps of all the envs together. More envs shorten the rollout rather than make updates rarer.
ROLLOUT, LARGEST_ROLLOUT, GROWN_ROLLOUT = 2048, 8192, 20_000
WINDOW, LONGEST_DENSE_SPAN = 64, 256  # for long episodes with frequent rewards
CONTROL_WINDOW = 8  # SAC's, for such episodes with continuous actions
WIDEST_OTHER_CORE = 64
EXTRA_WIDTH = 128  # for the dual core's linear part, to tell apart more steps
_KERNEL_CORES = "dual", "linear", "lstm", "gru", "rnn", "none"
_CLASSES = {"activation_fn": torch.nn, "optimizer_class": torch.optim}


def read_preset(algo: str, env_id: str | None, action_space: spaces.Space, sees_frames: bool = False) -> dict[str, Any]:
    tables = tomllib.loads(files("recall_rl.presets").joinpath(f"{algo}.toml").read_text(encoding="utf-8"))
    matches = [
        table
        for patterns, table in tables["tasks"].items()
        if any(fnmatchcase(env_id or "", pattern) for pattern in patterns.split("|"))
    ]
    preset: dict[str, Any] = {}
    for table in tables["default"], *matches:
        kinds = {kind: table.pop(kind, {}) for kind in ("discrete", "continuous", "frames")}
        preset = merged(
            merged(preset, table), kinds["continuous" if ActionSpec(action_space).continuous else "discrete"]
        )
        preset = merged(preset, kinds["frames"]) if sees_frames else preset
    return preset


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


def ppo_envs(horizon: Horizon) -> int:
    """As many as fill a rollout, since each step of all the envs has a fixed cost."""
    span = _span(horizon)
    return 8 if horizon.is_sparse or span > LONGEST_DENSE_SPAN else 32 if span <= 96 else 16


def fit_ppo(preset: dict[str, Any], overrides: dict[str, Any], horizon: Horizon, n_envs: int) -> dict[str, Any]:
    """What neither names follows from the horizon, and the preset gives way to the overrides.

    A horizon that is stated always fits in the rollout, and so do short episodes, however many the envs.
    """
    settings, span = merged(_give_way(preset, overrides, horizon), overrides), _span(horizon)
    # Cutting a short episode gains little, and loses what lies a whole window back.
    window = WINDOW if horizon.is_dense and (span == WINDOW or span > 3 * WINDOW) else horizon.steps
    # Whole episodes, if they all have the horizon's length, and eight or more windows however few the envs.
    fewest = max(SHORTEST_ROLLOUT, -(-8 * window // n_envs))
    n_steps = span * max(round(ROLLOUT / (n_envs * span)), -(-fewest // span))
    largest = max(LARGEST_ROLLOUT, 16 * window)
    if "n_steps" not in settings and n_steps * n_envs > largest:
        is_needed = horizon.source == "stated" or (window <= SHORT_HORIZON and not horizon.is_dense)
        least = settings.get("sequence_length") or (window if is_needed else 1)
        n_steps = max(SHORTEST_ROLLOUT, largest // n_envs, check_integer("sequence_length", least, 1))
        window = min(window, n_steps)
    rollout = check_integer("n_steps", settings.setdefault("n_steps", n_steps), 1) * n_envs
    settings.setdefault("batch_size", max(1, min(rollout // 8, 256 if rollout <= 2 * ROLLOUT else 1024)))
    if "rollout_growth" in settings.keys() - overrides.keys():
        settings["rollout_growth"] = max(1, min(settings["rollout_growth"], GROWN_ROLLOUT // rollout))
    reach = span if span == horizon.steps else 100 if horizon.steps <= LONGEST_DENSE_SPAN else 200
    # What lies beyond a time limit is never seen, so a critic that looks much further only adds its own guesses.
    settings.setdefault("gamma", max(0.95 if horizon.is_cut else 0.99, 1 - 1 / reach))
    return _fit_window(settings, overrides, window)


def fit_sac(preset: dict[str, Any], overrides: dict[str, Any], horizon: Horizon, n_envs: int) -> dict[str, Any]:
    preset, given, window = dict(preset), overrides["policy_kwargs"], horizon.steps
    control = preset.pop("control")
    if horizon.is_dense and preset["policy_kwargs"]:  # rewards are probed only where actions are continuous
        preset, window = merged(preset, control), CONTROL_WINDOW
        overrides = merged(overrides, {"policy_kwargs": {"memory_horizon": preset["policy_kwargs"]["memory_horizon"]}})
    if "learning_rate" in overrides:
        del preset["core_learning_rate"]
    if not str(overrides.get("ent_coef", "auto")).startswith("auto"):  # a fixed one is in the reward's own units
        del preset["normalize_reward"]
    settings = merged(preset, overrides)
    if "core" not in given and _is_too_small_for_dual(given):
        settings["policy_kwargs"]["core"] = "gru"
    # Several episodes a batch where that is affordable, and each step replayed about 128 times whatever the batch.
    batch_size = settings.setdefault("batch_size", max(256, min(4 * window, 2048)))
    if "train_freq" not in settings:
        settings["train_freq"] = max(1, check_integer("batch_size", batch_size, 1) // (128 * n_envs))
        settings.setdefault("gradient_steps", max(1, 128 * n_envs // batch_size))
    settings.setdefault("gamma", max(0.95, 1 - 1 / horizon.steps))
    return _fit_window(settings, overrides, window)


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


def _span(horizon: Horizon) -> int:
    """The steps that a rollout keeps together. Episodes of differing lengths do not line up with it anyway."""
    return WINDOW if horizon.is_dense and (horizon.ends_early or horizon.steps > LONGEST_DENSE_SPAN) else horizon.steps


def _give_way(preset: dict[str, Any], overrides: dict[str, Any], horizon: Horizon) -> dict[str, Any]:
    """The preset, less what would contradict the overrides or cannot run with them."""
    preset = dict(preset)
    names = "sparse", "informed", "dense", "step_cost", "final_choice"
    sparse, informed, dense, step_cost, final_choice = (preset.pop(name, {}) for name in names)
    preset = merged(preset, dense if horizon.is_dense else final_choice if horizon.has_final_choice else {})
    preset = merged(preset, step_cost if horizon.has_step_cost else {})
    if horizon.is_cut and overrides["policy_kwargs"].get("privileged_size"):
        preset = merged(preset, informed | {"gamma": max(0.9, 1 - 2 / horizon.steps)})
    if horizon.is_sparse:
        preset = merged(preset, sparse if preset["policy_kwargs"] else sparse | {"policy_kwargs": {}})
    own, given = dict(preset["policy_kwargs"]), overrides["policy_kwargs"]
    is_torch = overrides.get("framework", "torch") == "torch"
    is_known = is_torch and (isinstance(overrides["policy"], str) or overrides["policy"] is MemoryPolicy)
    unwanted = {
        "adaptive_credit": not is_known or "gae_lambda" in overrides,
        "barrier_ratio": not is_torch or "ent_coef" in overrides,
        "center_values": not is_known,
        "rollout_growth": "n_steps" in overrides or "batch_size" in overrides,
        "novelty_bonus": overrides.get("reward_providers") or overrides.get("cloning"),
    }
    if own.get("core") in ("dual", "linear"):
        is_tiny = _is_too_small_for_dual(given)
        own["core"] = given.get("core", "lstm" if not is_torch else "linear" if is_tiny else own["core"])
        if own["core"] not in ("dual", "linear"):  # no other is cheap at such widths
            own["memory_size"] = min(own["memory_size"], WIDEST_OTHER_CORE)
        elif own["core"] == "dual" and horizon.steps > WINDOW:
            own["memory_size"] += EXTRA_WIDTH
    if "previous_action" in own and (given.get("core") == "none" or overrides.get("cloning")):
        own["previous_action"] = False  # it is a memory of one step, and a clone would learn to repeat it
    if not is_known or "learning_rate" in overrides or "optimizer_class" in given:
        own.pop("full_rate_width", None)
    if "enable_critic_lstm" in given or not given.get("share_features_extractor", True):
        own.pop("shared_lstm", None)
    return {name: value for name, value in preset.items() if not unwanted.get(name)} | {"policy_kwargs": own}


def _is_too_small_for_dual(policy_kwargs: dict[str, Any]) -> bool:
    return type(size := policy_kwargs.get("memory_size")) is int and size < SMALLEST_DUAL


def _fit_window(settings: dict[str, Any], overrides: dict[str, Any], window: int) -> dict[str, Any]:
    window, batch_size = settings.setdefault("sequence_length", window), settings["batch_size"]
    if type(window) is int and type(batch_size) is int and 0 < batch_size < window:
        if "batch_size" not in overrides:
            settings["batch_size"] = window
        elif "sequence_length" not in overrides:
            settings["sequence_length"] = batch_size
    return settings

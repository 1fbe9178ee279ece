"""`train`: what `recall train` does, from Python."""

import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback

from recall_rl.agents.sb3.front import Front
from recall_rl.agents.sb3.ppo import RecurrentPPO
from recall_rl.agents.sb3.predictive import PredictiveSAC
from recall_rl.agents.sb3.sac import RecurrentSAC
from recall_rl.builder import Env
from recall_rl.config.layers import Config, checked
from recall_rl.config.schema import PYTHON_ONLY
from recall_rl.config.trees import flattened, merged
from recall_rl.config.yaml_text import is_plain
from recall_rl.episodes.demos.read import is_data_frame, read_demos
from recall_rl.foreground import train_in_foreground
from recall_rl.presets.older import algo_of
from recall_rl.runs.algorithms import algo_name, algorithm_of, arguments_of
from recall_rl.runs.console.progress import Reporter
from recall_rl.runs.console.signals import StopSignals
from recall_rl.runs.env_names import algo_named_by_file
from recall_rl.runs.envs.given import named_env
from recall_rl.runs.envs.traits import fingerprint
from recall_rl.runs.files.folder import RunFolder, find_model
from recall_rl.runs.request import RunRequest, requested_config

Model = TypeVar("Model", bound=BaseAlgorithm)


@overload
def train(env: Env, algo: Literal["ppo"] | None = None, **settings: Any) -> RecurrentPPO: ...
@overload
def train(env: Env, algo: Literal["sac"], **settings: Any) -> RecurrentSAC: ...
@overload
def train(env: Env, algo: Literal["predictive"], **settings: Any) -> PredictiveSAC: ...
@overload
def train(env: Env, algo: type[Model], **settings: Any) -> Model: ...
@overload
def train(env: Env, algo: str | type, **settings: Any) -> Front: ...
def train(
    env: Env,
    algo: str | type | None = None,
    *,
    steps: int | float | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    force: bool = False,
    workers: int | None = None,
    eval_env: Env | None = None,
    baseline: Callable[..., object] | None = None,
    callback: MaybeCallback = None,
    verbose: int = 1,
    **settings: Any,
) -> BaseAlgorithm:
    """Make a model, train it, and write the run folder that `recall eval`, `plot` and `diagnose` read.

    Ctrl-C saves the run before it raises KeyboardInterrupt. The model that it returns keeps its envs open.

    :param env: An id, an env's class, a function that returns an env, or anything else that `make` takes.
    :param algo: As for `make`, or one of SB3's own classes. By default "ppo", or that of the run to resume.
    :param steps: The total to reach. By default, the learner's usual budget.
    :param out: The run's folder. By default, runs/ and the env's name.
    :param resume: Continue the run in that folder.
    :param force: Replace the run in that folder.
    :param workers: Train PPO in this many processes, each with envs of its own. `callback` runs in this one alone.
    :param eval_env: Where `eval_every` evaluates, if not in further copies of `env`.
    :param baseline: A rule to beat, as a function from an observation to an action. It plays the final episodes too.
    :param callback: SB3 callbacks. One that ends the training early leaves a finished run.
    :param verbose: With 0, nothing is printed.
    :param settings: The arguments of `make`, and the settings of a config, such as `eval_every`. `demos` may also
        be an `EpisodeBuffer` or a DataFrame.
    """
    _check_arguments(callback, settings)
    if baseline is not None and (isinstance(baseline, type) or not callable(baseline)):
        raise ValueError(f"baseline must be a function from an observation to an action, not {baseline!r:.80}")
    if is_data_frame(settings.get("demos")):
        settings["demos"] = read_demos(settings["demos"], **settings.pop("demo_columns", {}))
    given, named = named_env(env, settings.pop("env_kwargs", None) or {})
    folder = RunFolder.named_after(named["env"]) if out is None else RunFolder(Path(out).expanduser())
    if algo is None and resume and folder.config.is_file():
        algo = algo_named_by_file(folder.read_config(), folder.config)
    if algo is None and (start := settings.get("init_path", settings.get("init_from"))) is not None:
        algo = algo_of(find_model(Path(start).expanduser()))
    name = algo_name(algo or "ppo")
    algorithm = algorithm_of(algo if isinstance(algo, type) else name)
    plain, objects = _split(settings | {"steps": steps, "workers": workers}, name, arguments_of(algorithm))
    entries = sorted(f"{key}={fingerprint(value)}" for key, value in flattened(objects).items())
    plain |= named | ({"algo": name} if algo else {}) | ({"from_python": entries} if objects else {})
    request = RunRequest(
        requested_config(plain), resume, force, {}, given, algorithm, eval_env, objects, callback, baseline, True
    )
    signals = StopSignals()

    def give_up() -> None:
        if signals.number != signal.SIGINT:  # which should not end a notebook's kernel
            signals.exit()

    try:
        trained = train_in_foreground(folder, request, Reporter(bool(verbose)), signals, give_up)
    finally:
        if signals.number not in (None, signal.SIGINT):  # now it does what it would have done
            signal.raise_signal(signals.number)
    if trained.summary["status"] != "finished":
        raise KeyboardInterrupt(f"Saved at step {trained.summary['steps']:,}. Continue with resume=True.")
    return trained.model


def _check_arguments(callback: object, settings: dict[str, Any]) -> None:
    """Those that no config checks. Now, before an earlier run is replaced."""
    for one in callback if isinstance(callback, list) else [] if callback is None else [callback]:
        if not isinstance(one, BaseCallback) and (isinstance(one, type) or not callable(one)):
            raise ValueError(f"callback must be an SB3 callback, a function or a list of them, not {one!r:.80}")
    for name in "env_kwargs", "policy_kwargs":
        if not isinstance(settings.get(name) or {}, dict):
            raise ValueError(f"{name} must be a dict, not {settings[name]!r:.80}")
    if "total_timesteps" in settings:
        raise ValueError("train takes steps=, not total_timesteps=")


def _split(settings: dict[str, Any], algo: str, arguments: set[str]) -> tuple[Config, dict[str, Any]]:
    """Those that a config can hold, and those that go straight to `make`, which checks them."""
    arguments = {*arguments, "core", "reward_providers", "demos"}
    if (start := settings.pop("init_path", None)) is not None:
        settings["init_from"] = start
    if "tensorboard_log" in settings:
        raise ValueError(f"train takes no tensorboard_log: {PYTHON_ONLY['tensorboard_log']}, into the run's folder")
    policy = [{"policy_kwargs": {key: value}} for key, value in (settings.pop("policy_kwargs", None) or {}).items()]
    plain: Config = {}
    objects: dict[str, Any] = {}
    others: list[Config] = [{name: _simplified(value)} for name, value in settings.items()]
    for setting in others + policy:
        try:
            checked({"algo": algo} | setting)
            is_held = is_plain(setting)
        except ValueError:
            if setting.keys() - arguments:
                raise
            is_held = False
        if not is_held and setting.keys() - arguments:
            raise ValueError(f"{next(iter(setting))} takes only numbers, text, lists and dicts")
        plain, objects = (merged(plain, setting), objects) if is_held else (plain, merged(objects, setting))
    return plain, objects


def _simplified(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else os.fspath(value) if isinstance(value, Path) else value

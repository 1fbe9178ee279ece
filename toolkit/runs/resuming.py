"""Continue the run in a folder."""

import contextlib
import inspect
import shlex
import warnings
from pathlib import Path
from typing import Any

from recall_rl.agents.checkpoints.errors import DamagedCheckpoint
from recall_rl.agents.checkpoints.manifest import read_manifest
from recall_rl.agents.sb3.checkpoints.opening import load
from recall_rl.base.atomic import replace
from recall_rl.config.layers import Config, layered
from recall_rl.config.trees import flattened
from recall_rl.config.wrappers import chosen_wrappers
from recall_rl.presets.settings import as_argument
from recall_rl.runs.algorithms import algorithm_of
from recall_rl.runs.demos import demos_of, resumable
from recall_rl.runs.env_names import algo_named_by_file, bare_name, free_settings, is_engine, is_same_env, is_unnamed
from recall_rl.runs.envs.building import open_envs, with_curriculum
from recall_rl.runs.envs.traits import KIND, fingerprint
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import STEPS
from recall_rl.runs.models import from_totals
from recall_rl.runs.request import RunRequest


def resumed_config(folder: RunFolder, requested: Config) -> Config:
    """The run's own settings, with the changes that a resume allows."""
    stored = folder.read_config()
    for name in "env", "algo", "steps", "seed":
        if name not in stored:
            raise ValueError(f"Cannot resume: {folder.config} has lost its {name}")
    if "unity" in requested and "unity" not in stored:  # a trainer file, whose parts for Unity have had no effect
        requested = {key: value for key, value in requested.items() if key not in ("unity", "env_parameters")}
    if "wrappers" in stored:
        wrappers = chosen_wrappers(stored["wrappers"], requested.get("wrappers"), folder.config)
        requested = requested | {"wrappers": wrappers}
    had = stored.get("from_python", [])
    for entry in requested.get("from_python", ()):
        if entry not in had and (name := entry.partition("=")[0]) not in had:  # the first release kept only names
            raise _refusal(folder, f"this {name}", "another")
    requested = {key: value for key, value in requested.items() if key not in ("from_python", "built_env")}
    free, algo = free_settings(stored["env"]), requested.get("algo") or algo_named_by_file(stored, folder.config)
    if "__main__:" in f"{algo}{stored['algo']}" and str(algo).partition(":")[2] == stored["algo"].partition(":")[2]:
        free |= {"algo"}  # a script's class, which the command knows by the script's name
    if is_same_env(stored["env"], requested.get("env", "")):
        free |= {"env"}
        if is_engine(stored["env"]) and requested["env"] != stored["env"]:
            warnings.warn(
                f"{folder.name} was trained on {stored['env']}, and goes on with {requested['env']}.", stacklevel=1
            )
    before = flattened(stored)
    if "eval_every" not in stored:  # no best model has been chosen by them yet
        free |= {key for key in flattened(requested) if key.startswith("eval_env_kwargs")}
    for key, value in flattened(requested).items():
        is_switch = value == {} and any(name.startswith(f"{key}.") for name in before)
        is_idle = key not in before and (value is False or (value == {} and key.endswith("_kwargs")))
        if key in (stored.get("adaptive") or ()) and "adaptive" not in requested:
            raise _refusal(folder, f"{key}={value!r:.80}", f"a {key} that follows the run")
        if key not in free and not is_switch and not is_idle and before.get(key) != value:
            was = f"{key}={before[key]!r:.80}" if key in before else f"no {key}"
            raise _refusal(folder, f"{key}={value!r:.80}", was)
    config = layered(stored, requested)
    is_there = "demos" in requested and "demos_read" in stored and Path(config["demos"]).exists()
    if is_there and fingerprint(demos_of(config, None)) != stored["demos_read"]:
        raise _refusal(folder, f"what {config['demos']} holds now", "other rows")
    return config


def _refusal(folder: RunFolder, change: str, before: str) -> ValueError:
    return ValueError(
        f"Cannot resume {folder.name} with {change}: it was trained with {before}. "
        f"To carry its weights into a new run, use --init-from {shlex.quote(str(folder.name))} and another --out."
    )


def steps_between_checkpoints(config: Config) -> int:
    return config.get("checkpoint_every", max(1000, config["steps"] // 10))


def check_untrained(folder: RunFolder) -> None:
    """A run with no model may start again only if it never had one."""
    steps, rows = folder.read_summary()["steps"] if folder.summary.exists() else 0, folder.read_rows()
    # A row is logged just before each checkpoint.
    if steps or sum(row[STEPS] >= steps_between_checkpoints(folder.read_config()) for row in rows) > 1:
        raise FileNotFoundError(
            f"Cannot resume {folder.name}: it has been trained, but holds neither model.zip nor checkpoints. "
            "Put its model back as model.zip, or start again with --force."
        )


def _expected_env(stored: Config, name: str) -> dict[str, str]:
    """The traits of the run's env. Without a record of them, its name tells if that is an id or a class."""
    if "built_env" in stored:
        return stored["built_env"]
    before, is_hidden = bare_name(stored["env"]), is_unnamed(stored["env"]) or is_unnamed(name)
    is_class = before[:1].isupper() and "Vec" not in before
    return {KIND: before} if is_hidden and is_class and before != bare_name(name) else {}


def load_model(folder: RunFolder, config: Config, request: RunRequest, cleanup: contextlib.ExitStack) -> Any:
    """From the newest checkpoint that is not damaged. Any other failure, such as too little memory, changes nothing."""
    algorithm_of(request.algo or config["algo"])  # a checkpoint finds only classes that are imported
    expected = {"expected_env": _expected_env(folder.read_config(), config["env"])}
    venv, _ = with_curriculum(open_envs(config | expected, config.get("n_envs"), cleanup, request.env), config)
    functions: dict[str, Any] = {name: value for name, value in request.objects.items() if inspect.isfunction(value)}
    if isinstance(ramp := config.get("ent_coef"), dict):  # the first release's checkpoints hold only its latest value
        functions["ent_coef"] = as_argument("ent_coef", ramp)
    failures = {}
    for path in resumable(folder):
        try:
            is_resized = (read_manifest(path) or {}).get("n_envs") != venv.num_envs
            totals: dict[str, Any] = from_totals(config, venv.num_envs) if is_resized else {}
            if is_resized and not totals and "n_steps" not in (config.get("adaptive") or ()):
                warnings.warn(
                    f"There are now {venv.num_envs} envs, so an update sees another number of steps.", stacklevel=1
                )
            model = load(path, venv, device=config.get("device", "auto"), custom_objects=functions, **totals)
        except DamagedCheckpoint as error:
            failures[path] = error
            continue
        for damaged, reason in failures.items():
            replace(damaged, Path(f"{damaged}.damaged"))
            warnings.warn(f"{reason}. It is now {damaged.name}.damaged, and {path} takes its place.", stacklevel=1)
        return model
    raise next(iter(failures.values()))

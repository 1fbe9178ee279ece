"""What ENV names, and which names a file may not act on. Nothing here imports or starts what it looks at."""

import os
import re
import shlex
from pathlib import Path
from typing import Literal

import gymnasium as gym

EDITOR = "godot-editor"
_GAME_SUFFIXES = (".x86_64", ".x86_32", ".arm64", ".exe", ".app", ".godot")
_ID = re.compile(r"(?:[\w.]+:)?(?:[\w-]+/)?[\w.-]+?-v\d+")
# Modules that a file may name: the env packages that Recall works with.
KNOWN_MODULES = re.compile(
    r"pettingzoo\.(?:classic|butterfly|sisl|atari)\.\w+_v\d+|(?:recall_rl|popgym|minigrid):[\w./-]+"
)


def kind_of(env: str) -> Literal["gymnasium", "pettingzoo", "godot"]:
    if env == EDITOR or env.lower().rstrip("/\\").endswith(_GAME_SUFFIXES):
        return "godot"
    if _ID.fullmatch(env) or re.fullmatch(r"[\w.]{2,}:[\w./-]+", env):
        return "gymnasium"
    if any(spec.id == env or spec.name == env for spec in gym.registry.values()):
        return "gymnasium"
    is_path = os.path.isfile(env) or any(os.path.exists(env + suffix) for suffix in _GAME_SUFFIXES)
    if not is_path and all(part.isidentifier() for part in env.split(".")):
        return "pettingzoo" if "." in env or Path(f"{env}.py").is_file() else "gymnasium"
    return "godot" if is_path or re.search(r"[\s/\\]", env) else "gymnasium"


def check_named_by_file(env: str, file: Path, how: str) -> None:
    """A file may pick among installed envs. Only the command line may name a module to import or a program to run."""
    kind = kind_of(env)
    # Shimmy's two compatibility ids import whatever their arguments name.
    is_registered = kind == "gymnasium" and ":" not in env
    if (is_registered or KNOWN_MODULES.fullmatch(env) or env == EDITOR) and not re.search(r"GymV\d+Environment", env):
        return
    effect = "start a program" if kind == "godot" else "import a module"
    raise ValueError(
        f"{file} names the env {env!r:.200}, which would {effect}, and a config never runs code. "
        f"If you trust it, name it yourself: {how} {shlex.quote(env)}"
    )


def is_same_env(first: str, second: str) -> bool:
    """A game may move, or go from the editor to an export, and an id may gain or lose its module."""
    return kind_of(first) == kind_of(second) == "godot" or first.rpartition(":")[2] == second.rpartition(":")[2]


def free_settings(env: str) -> set[str]:
    """What may change when a run on this env is resumed."""
    free = {"steps", "checkpoint_every", "keep_checkpoints", "log_every", "eval_episodes", "save_replay_buffer"}
    of_games = "speedup", "show_window", "port", "timeout", "connect_timeout", "n_parallel"
    return free | {"threads", "device"} | {f"env_kwargs.{name}" for name in of_games if kind_of(env) == "godot"}


def check_is_env(env: str) -> None:
    """Say what to type instead of a file that is no env."""
    path = Path(env)
    if re.search(r"\s", env) and not os.path.exists(env):  # a program and its arguments
        return
    if path.suffix.lower() in (".yaml", ".yml"):
        raise ValueError(f"{env} is a config, not an env. Write: ENV --config {shlex.quote(env)}")
    if path.suffix == ".py":
        raise ValueError(
            f"Name the module, not its file: {path.stem}:Id for a Gymnasium env, or {path.stem} for a game"
        )
    project = path.parent if path.name == "project.godot" else path
    if env not in gym.registry and os.path.isfile(project / "project.godot"):
        raise ValueError(f'{env} is a Godot project. Name an export of it, "godot --path {project}", or {EDITOR}.')


def game_command(env: str) -> list[str] | None:
    """A path, or a program and its arguments. None is the editor."""
    if env == EDITOR:
        return None
    if any(os.path.exists(os.path.expanduser(env) + suffix) for suffix in ("", *_GAME_SUFFIXES)):
        return [env]
    return shlex.split(env.replace("\\", "/") if os.name == "nt" else env)


def short_name(env: str) -> str:
    """Fit for a folder's name."""
    kind = kind_of(env)
    if kind == "godot":
        words = game_command(env) or [EDITOR]
        has_project = "--path" in words[:-1]
        name = Path(words[words.index("--path") + 1]).resolve().name if has_project else Path(words[0]).stem
    else:
        name = env.rpartition(":" if kind == "gymnasium" else ".")[2]
    return re.sub(r"[^\w.-]+", "-", name).strip(".-")[:100] or "run"

"""What ENV names, and which names a file may not act on. Nothing here imports or starts what it looks at."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym

from recall_rl.config.schema import STOCK
from recall_rl.envs.process import unity_build
from recall_rl.wrappers.families import family_of

EDITOR, UNITY_EDITOR = "godot-editor", "unity-editor"
UNITY = "unity:"  # before a program, it says that this is a Unity game
_GAME_SUFFIXES = (".x86_64", ".x86_32", ".arm64", ".arm32", ".rv64", ".exe", ".app", ".godot")
_PLAIN_DOOM_ARGUMENTS = {"frame_skip", "max_buttons_pressed", "max_episode_steps", "screen_resolution"}
_ID = re.compile(r"(?:[\w.]+:)?(?:[\w-]+/)?[\w.-]+?-v\d+")
# In PettingZoo's registry: one of its own games, or one that a module registers, spelt with _v.
_GAME_ID = re.compile(r"pettingzoo:[\w./-]+|(?:atari|butterfly|classic|sisl)/\w+(?:-v\d+)?|[\w.]{2,}:[\w./-]+_v\d+")
# Settings that change what is kept of a run and where it is computed, and not what it learns.
BOOKKEEPING = frozenset(
    ("checkpoint_every", "keep_checkpoints", "log_every", "eval_episodes", "eval_seconds", "eval_every")
) | {"threads", "device", "env_workers", "workers", "cut_stragglers"}
# Modules that a file may name: the env packages that Recall works with.
KNOWN_MODULES = re.compile(
    r"pettingzoo\.(?:classic|butterfly|sisl|atari)\.\w+_v\d+|(?:recall_rl|popgym|minigrid|ale_py|pettingzoo):[\w./-]+"
)


def kind_of(env: str) -> Literal["gymnasium", "pettingzoo", "godot", "unity"]:
    if is_unnamed(env):
        return "gymnasium"
    if _is_unity(env):
        return "unity"
    if _is_game_id(env):
        return "pettingzoo"
    if env == EDITOR or env.lower().rstrip("/\\").endswith(_GAME_SUFFIXES):
        return "godot"
    if _ID.fullmatch(env) or re.fullmatch(r"[\w.]{2,}:[\w./-]+", env):
        return "gymnasium"
    if any(spec.id == env or spec.name == env for spec in gym.registry.values()):
        return "gymnasium"
    is_path = os.path.isfile(env) or any(os.path.exists(env + suffix) for suffix in _GAME_SUFFIXES)
    if not is_path and family_of(env):  # without its version
        return "gymnasium"
    if not is_path and all(part.isidentifier() for part in env.split(".")):
        return "pettingzoo" if "." in env or Path(f"{env}.py").is_file() else "gymnasium"
    return "godot" if is_path or re.search(r"[\s/\\]", env) else "gymnasium"


def is_engine(env: str) -> bool:
    """Whether it is a game that runs in a process of its own, and decides its number of envs itself."""
    return kind_of(env) in ("godot", "unity")


def _is_unity(env: str) -> bool:
    if env == UNITY_EDITOR or (env.startswith(UNITY) and not _ID.fullmatch(env)):
        return True
    return env not in gym.registry and any(map(unity_build, (env, env.partition(" -")[0])))  # perhaps with arguments


def is_unnamed(env: str) -> bool:
    """`recall_rl.train` records an env that no name would build again as, say, "<mine:Maze>"."""
    return env.startswith("<") and env.endswith(">")


def game_id(env: str) -> str | None:
    """As PettingZoo's registry spells it. None for a game that is named by its module."""
    return re.sub(r"_v(?=\d+$)", "-v", env.rpartition(":")[2]) if _is_game_id(env) else None


def _is_game_id(env: str) -> bool:
    name = env.rpartition(":")[2]
    if name in gym.registry or os.path.exists(env):
        return False
    pettingzoo = sys.modules.get("pettingzoo")  # a module that registers a game has imported it
    registries = [getattr(pettingzoo, f"{api}_registry", ()) for api in ("aec", "parallel")]
    return bool(_GAME_ID.fullmatch(env)) or any(name in registry for registry in registries)


def needs_naming(env: str) -> bool:
    """A file may pick among installed envs. Only the command line may name a module to import or a program to run."""
    is_registered = (kind_of(env) == "gymnasium" or game_id(env) is not None) and ":" not in env
    is_harmless = (is_registered or KNOWN_MODULES.fullmatch(env) or env in (EDITOR, UNITY_EDITOR)) and not is_unnamed(
        env
    )
    # Shimmy's two compatibility ids import whatever their arguments name.
    return not is_harmless or bool(re.search(r"GymV\d+Environment", env))


def check_named_by_file(config: dict[str, Any], file: Path, how: str) -> None:
    env = config["env"]
    # Some of ViZDoom's arguments choose the program that it starts.
    starts_program = family_of(env) == "vizdoom" and bool(config.get("env_kwargs", {}).keys() - _PLAIN_DOOM_ARGUMENTS)
    if not needs_naming(env) and not starts_program:
        return
    if is_unnamed(env):
        raise ValueError(
            f"The env of {file.parent} was given in Python, as {env[1:-1]:.200}, and has no id. "
            f"Name it with {how} module:Id, or {how} module:Name for a class or function."
        )
    effect = "start a program" if starts_program or is_engine(env) else "import a module"
    raise ValueError(
        f"{file} names the env {env!r:.200}, which would {effect}, and a config never runs code. "
        f"If you trust it, name it yourself: {how} {shlex.quote(env)}"
    )


def algo_named_by_file(config: dict[str, Any], file: Path) -> str | None:
    """A file may pick a learner or one of SB3's algorithms. Only the user may name a module to import."""
    if (algo := config.get("algo")) and ":" in algo and not STOCK.fullmatch(algo):
        raise ValueError(
            f"{file} names the algo {algo:.200}, which would import a module, and a config never runs code. "
            f"If you trust it, name it yourself: --algo {algo:.200}, or in Python pass the class."
        )
    return algo


def algo_label(algo: str) -> str:
    return algo if ":" in algo else algo.upper()


def is_same_env(first: str, second: str) -> bool:
    """A game may move, or go from the editor to an export, and an id may gain or lose its module.

    An env with no name shows what it is only once it is built.
    """
    if first and second and (is_unnamed(first) or is_unnamed(second)):
        return True
    return (is_engine(first) and kind_of(first) == kind_of(second)) or bare_name(first) == bare_name(second)


def bare_name(env: str) -> str:
    """Without its module. PettingZoo's modules, such as pettingzoo.classic.go_v6, are the former names of its ids."""
    env = re.sub(r"^pettingzoo\.(\w+)\.", r"\1/", env.strip("<>"))
    return game_id(env) or env.rpartition(":")[2]


def free_settings(env: str) -> set[str]:
    """What may change when a run on this env is resumed."""
    free = {"steps", "save_replay_buffer", *BOOKKEEPING}
    of_games = "speedup", "show_window", "port", "timeout", "connect_timeout", "n_parallel"
    names = (*of_games, "time_scale", "no_graphics", "resolution", "num_areas", "max_agents") if is_engine(env) else ()
    return free | {f"{block}.{name}" for block in ("env_kwargs", "unity") for name in names}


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
    if env in (EDITOR, UNITY_EDITOR):
        return None
    env = env.removeprefix(UNITY)
    if any(os.path.exists(os.path.expanduser(env) + suffix) for suffix in ("", *_GAME_SUFFIXES)):
        return [env]
    return shlex.split(env.replace("\\", "/") if os.name == "nt" else env)


def short_name(env: str) -> str:
    """Fit for a folder's name."""
    kind = kind_of(env)
    if is_engine(env):
        words = game_command(env) or [env]
        has_project = "--path" in words[:-1]
        name = Path(words[words.index("--path") + 1]).resolve().name if has_project else Path(words[0]).stem
    elif game_id(env) is not None:
        name = re.split("[:/]", env)[-1]
    else:
        name = env.rpartition(":" if kind == "gymnasium" else ".")[2]
    return re.sub(r"[^\w.-]+", "-", name).strip(".-")[:100] or "run"

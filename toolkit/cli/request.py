"""The config that a command line asks for."""

from typing import Any

from recall_rl.config.layers import Config, assignments, checked, read_config, read_value
from recall_rl.config.schema import Providers
from recall_rl.config.trees import merged, nested
from recall_rl.config.wrappers import chosen_wrappers
from recall_rl.runs.console.output import notice
from recall_rl.runs.env_names import algo_named_by_file, check_is_env, check_named_by_file, kind_of


def read_layers(given: dict[str, Any], command: str, algo: str | None = None) -> list[Config]:
    """The file's, the flags' and those of `--set`, from the options that `train` and `sweep` share.

    :param algo: If none of them names one.
    """
    plain = "env", "algo", "core", "seed", "init_from", "demos", "env_workers", "workers", "cut_stragglers"
    flags = {name: given[name] for name in plain if given.get(name) is not None}
    for name in "steps", "checkpoint_every", "eval_every":
        if given[name] is not None:
            flags[name] = read_value(given[name], f"--{name.replace('_', '-')}")
    for name in *Providers.model_fields, "cloning":
        if given[name] is not None:
            block = name if name == "cloning" else f"reward_providers.{name}"
            flags = merged(flags, nested(f"{block}.strength", given[name]))
    if given["env_args"]:
        flags["env_kwargs"] = assignments(given["env_args"], "--env-arg")
    if given["eval_env_args"]:
        flags["eval_env_kwargs"] = assignments(given["eval_env_args"], "--eval-env-arg")
    if given["wrappers"]:
        flags |= checked({"wrappers": list(given["wrappers"])})
    overrides = assignments(given["settings"] or (), "--set")

    file: Config = {}
    if given["config"] is not None:
        file, notices = read_config(given["config"], given["behavior"], (flags | overrides).get("algo", algo))
        for text in notices:
            notice(text)
        if "env" in file and not (flags | overrides).get("env"):
            check_named_by_file(file, given["config"], f"recall {command}")
        if not (flags | overrides).get("algo"):
            algo_named_by_file(file, given["config"])
        if "wrappers" in file and "wrappers" not in overrides:
            flags["wrappers"] = chosen_wrappers(file["wrappers"], flags.get("wrappers"), given["config"])
    elif given["behavior"] is not None and kind_of(flags.get("env") or "") == "unity":
        flags["unity"] = {"behavior": given["behavior"]}
    elif given["behavior"] is not None:
        raise ValueError("--behavior picks from an ML-Agents file, so it needs --config")
    return [{"algo": algo} if algo else {}, file, flags, overrides]


def require_env(config: Config, command: str) -> str:
    if "env" not in config:
        raise ValueError(f"Name an env, as in: recall {command} Memory1D-v0")
    check_is_env(config["env"])
    return config["env"]

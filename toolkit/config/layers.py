"""A config is a plain dict, built in layers: a file, then the command's flags, then each `--set`."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from recall_rl.config.ml_agents.layouts import is_trainer_file
from recall_rl.config.ml_agents.translation import translate
from recall_rl.config.schema import ALTERNATIVES, MEMORY_SETTINGS, VERSION, Run, block_of, read_algo
from recall_rl.config.trees import flattened, merged, nested
from recall_rl.config.yaml_text import parse_yaml, read_yaml, to_yaml

Config = dict[str, Any]
PATH_KEYS = ("init_from", "demos", "reward_providers.gail.demos", "cloning.demos")
# Together they mark a config that a run has written: nobody sets all of these by hand.
ONLY_IN_RESOLVED = {"seed", "n_envs", "device", "use_kernels", "use_masking", "extrinsic_strength"}


def read_config(path: Path, behavior: str | None = None, algo: str | None = None) -> tuple[Config, list[str]]:
    """Our YAML or an ML-Agents trainer file, and notices about what has no effect.

    :param algo: For a file that names none.
    """
    data = read_yaml(path)
    notices: list[str] = []
    try:
        if not isinstance(data, dict) or not data:
            raise ValueError("a config is a block of `key: value` lines" + ("" if data else ", and this one is empty"))
        if is_trainer_file(data):
            data, notices = translate(data, behavior)
        elif behavior is not None:
            raise ValueError("--behavior is for ML-Agents trainer files, and this is a Recall config")
        config = checked(data if data.get("algo") or not algo else data | {"algo": algo})
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if config.get("team") and config.keys() >= ONLY_IN_RESOLVED:
        config.setdefault("credit_after_death", True)  # a run that does not name it was trained so
    for key, text in paths_of(config).items():
        beside = path.parent / text
        if not Path(text).expanduser().exists() and beside.exists():
            config = merged(config, nested(key, beside.as_posix()))
    return config, notices


def checked(data: Config) -> Config:
    """The same settings in their own types, or a ValueError that names the first bad one."""
    version = data.get("version")
    if isinstance(version, int | float) and version > VERSION:
        raise ValueError(f"this is a version {version} config, and this Recall reads up to {VERSION}. Upgrade Recall.")
    algo = read_algo(data.get("algo"))
    data = _with_memory_on_top(data | {"algo": algo} if data.get("algo") else data)
    block = Run if data.keys() <= Run.model_fields.keys() else block_of(algo)  # the first needs no torch
    config = block.read(data).given()
    config.pop("version", None)
    # A part that is off is written as false, since a key with nothing under it turns it on.
    for key, value in flattened(config).items():
        if value is None and (key == "cloning" or key.startswith("reward_providers.")):
            config = merged(config, nested(key, False))
    return config


def layered(*layers: Config) -> Config:
    """Later layers win, key by key."""
    config: Config = {}
    for layer in map(_with_memory_on_top, layers):
        for total, parts in ALTERNATIVES.items():
            replaced = parts if total in layer else (total,) if layer.keys() & parts else ()
            config = {key: value for key, value in config.items() if key not in replaced}
        if layer.get("demos"):  # they replace those that earlier layers gave to GAIL or cloning
            for key in paths_of(config).keys() - {"init_from"}:
                config = merged(config, nested(key, None))
        if config.get("adaptive") and "adaptive" not in layer:  # a value that is given later stays as it is
            given = {*layer, *(part for total in layer.keys() & ALTERNATIVES for part in ALTERNATIVES[total])}
            config["adaptive"] = [name for name in config["adaptive"] if name not in given]
        config = merged(config, layer)
    return checked(config)


def assignments(texts: Iterable[str], flag: str) -> Config:
    """From `KEY=VALUE` words, where a key may be dotted and a value is YAML."""
    layer: Config = {}
    for text in texts:
        key, value = split_assignment(text, flag)
        layer = merged(layer, nested(key, read_value(value, flag)))
    return layer


def split_assignment(text: str, flag: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (equals and value and all(key.split("."))):
        raise ValueError(f"{flag} takes KEY=VALUE, not {text!r:.80}")
    return key.replace("-", "_"), value


def read_value(text: str, flag: str) -> Any:
    if text == "None":  # as Python's users type it
        return None
    if text.startswith("#") or " #" in text:  # no comment, on a command line
        return text
    try:
        return parse_yaml(text)
    except ValueError as error:
        raise ValueError(f"{flag} cannot read the value {text!r:.80}: {error}") from None


def value_text(value: object) -> str:
    """As `read_value` takes it."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=lambda number: number.item()).replace('"', "")  # NumPy's


def paths_of(config: Config) -> dict[str, str]:
    """The files that a run reads, by dotted key."""
    return {key: value for key, value in flattened(config).items() if key in PATH_KEYS}


def config_text(config: Config) -> str:
    return to_yaml({"version": VERSION} | config)


def _with_memory_on_top(layer: Config) -> Config:
    """As with `make`, the memory's settings may also be given in `policy_kwargs`."""
    layer = copy.deepcopy(layer)
    policy = layer.get("policy_kwargs")
    for name in policy.keys() & MEMORY_SETTINGS if isinstance(policy, dict) else ():
        value = layer["policy_kwargs"].pop(name)
        if layer.setdefault(name, value) != value:
            raise ValueError(f"{name} is {layer[name]!r:.60}, but policy_kwargs.{name} is {value!r:.60}")
    return layer

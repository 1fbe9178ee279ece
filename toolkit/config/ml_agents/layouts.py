"""Pick a behaviour from a trainer file, and bring the two older layouts to the current one."""

import difflib
from collections.abc import Container
from typing import Any

from recall_rl.base.arguments import unknown_name
from recall_rl.base.settings import Positive
from recall_rl.config.blocks import Block
from recall_rl.config.ml_agents import schema
from recall_rl.config.ml_agents.reading import Reader
from recall_rl.config.schema import Run
from recall_rl.config.trees import merged, without_nulls

_HYPERPARAMETERS = schema.PPO.model_fields.keys() | schema.SAC.model_fields.keys()
_NETWORK = {"normalize", "hidden_units", "num_layers", "vis_encode_type"}
_OLD_CURIOSITY = {"curiosity_strength": "strength", "curiosity_enc_size": "encoding_size"}
_OLD_NAMES = {"trainer", "use_recurrent", "pretraining", "num_update", "train_interval", "use_curiosity", "gamma"}
_FLAT_KEYS = {*_HYPERPARAMETERS, *_NETWORK, *schema.Memory.model_fields, *_OLD_CURIOSITY, *_OLD_NAMES}
_SIGNS = {"trainer", "max_steps", "batch_size", "buffer_size", "hidden_units", "reward_signals", "use_recurrent"}
_OLD_RATIO, _RATIO = "play_against_current_self_ratio", "play_against_latest_model_ratio"
_ONLY_CURRENT = {"trainer_type", "hyperparameters", "network_settings"}


class _OldSettings(Block):
    use_recurrent: bool = False
    use_curiosity: bool = False
    num_update: Positive = 1
    train_interval: Positive = 1


def is_trainer_file(data: dict[str, Any]) -> bool:
    """Even with a misspelt `behaviors`, so that the error names the right word."""
    strangers = {key: value for key, value in data.items() if key not in Run.model_fields}
    is_ours = any(isinstance(data.get(key), str | int | float) for key in ("env", "algo", "steps", "version"))
    return ((_is_flat_file(strangers) or _is_curriculum_file(strangers)) and not is_ours) or any(
        difflib.get_close_matches(key.lower(), ["behaviors", "default_settings"], cutoff=0.8) for key in strangers
    )


def split_file(data: dict[str, Any], name: str | None, reader: Reader) -> tuple[schema.File, str, dict[str, Any]]:
    """The settings of the whole file, and the chosen behaviour's name and settings, with the file's defaults."""
    if _is_curriculum_file(data):
        raise ValueError(
            "it is a separate curriculum file of an early ML-Agents, and holds no trainer's settings. Give the trainer "
            "file, and write these lessons into it as environment_parameters."
        )
    if _is_flat_file(data):
        behaviors = {key: value for key, value in data.items() if key != "default"}
        file, defaults = schema.File(), data.get("default")
    else:
        file = reader.read(schema.File, data)
        behaviors, defaults = file.behaviors, file.default_settings
    if len(names := list(behaviors)) > 1 and name is None:
        raise ValueError(f"it has {len(names)} behaviours, so choose one with --behavior: {', '.join(names)}")
    name = next(iter(names), "default") if name is None else name
    if name not in behaviors and (name != "default" or defaults is None):
        raise ValueError(unknown_name("behaviour", name, names) if names else "it has no behaviours")
    layers: list[Any] = [{} if layer is None else layer for layer in (defaults, behaviors.get(name))]
    for layer in layers:
        if not isinstance(layer, dict):
            raise ValueError(f"the settings of {name} should be a block of `key: value` lines, not {layer!r:.60}")
        if isinstance(signals := layer.get("reward_signals"), dict):  # a bare name is a signal with its defaults
            layer["reward_signals"] = {key: {} if value is None else value for key, value in signals.items()}
    if _is_flat_file(data):
        return file, name, without_nulls(layers[0] | layers[1])
    if defaults is not None and "reward_signals" in layers[1]:  # ML-Agents fills in the defaults before it merges
        layers[0] = {"reward_signals": {"extrinsic": {}}} | layers[0]
    return file, name, without_nulls(merged(*layers))


def _is_flat_file(data: dict[str, Any]) -> bool:
    """Up to ML-Agents 0.16: `default`, and a block for each behaviour."""
    if data.keys() & schema.File.model_fields:
        return False
    return "default" in data or any(isinstance(block, dict) and block.keys() & _SIGNS for block in data.values())


def _is_curriculum_file(data: dict[str, Any]) -> bool:
    """Up to ML-Agents 0.16: a block for each behaviour, or in JSON just one."""
    return any(isinstance(one, dict) and one.keys() >= {"measure", "thresholds"} for one in (data, *data.values()))


def trainer_of(settings: dict[str, Any]) -> str:
    trainer = str(settings.get("trainer_type", settings.get("trainer", "ppo"))).strip().lower()
    if trainer in ("offline_bc", "online_bc", "imitation"):
        raise ValueError(f"{trainer} only clones. Use ppo with a behavioral_cloning block, or `pretrain` in Python.")
    if trainer not in schema.TRAINERS:
        raise ValueError(unknown_name("trainer", trainer, schema.TRAINERS))
    return trainer


def modernized(settings: dict[str, Any], unused: dict[str, str]) -> dict[str, Any]:
    """A behaviour in the current layout, whichever it came in."""
    if isinstance(block := settings.get("self_play"), dict) and _RATIO not in block:
        settings = settings | {"self_play": {_RATIO if key == _OLD_RATIO else key: block[key] for key in block}}
    trainer, misplaced = trainer_of(settings), sorted(settings.keys() & _FLAT_KEYS)
    if not misplaced:
        return settings
    if current := sorted(settings.keys() & _ONLY_CURRENT):
        raise ValueError(
            f"{misplaced[0]} stands where ML-Agents' old layout has it, but {current[0]} is from the current one. "
            "Check the indentation."
        )
    known = _FLAT_KEYS | schema.Behavior.model_fields.keys()
    for key in sorted(settings.keys() - known):
        if difflib.get_close_matches(key, known, 1, 0.9):
            raise ValueError(unknown_name("setting", key, known - _ONLY_CURRENT))
        unused[key] = "it is unknown"
    settings = {key: value for key, value in settings.items() if key in known}

    def taken(keys: Container[str]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if key in keys}

    old = _OldSettings.read(taken(_OldSettings.model_fields))
    behavior = taken(settings.keys() - _FLAT_KEYS) | {"network_settings": taken(_NETWORK)}
    behavior["hyperparameters"] = taken(schema.TRAINERS[trainer].model_fields)
    for key in taken(_HYPERPARAMETERS - behavior["hyperparameters"].keys()):
        unused[key] = f"{trainer} does not have it"
    if pace := taken({"num_update", "train_interval"}):
        if trainer == "sac" and "steps_per_update" not in settings:
            behavior["hyperparameters"]["steps_per_update"] = old.train_interval / old.num_update
        else:
            unused |= dict.fromkeys(pace, "it is for sac without steps_per_update")

    if old.use_recurrent:
        behavior["network_settings"]["memory"] = taken(schema.Memory.model_fields)
    else:
        unused |= dict.fromkeys(taken(schema.Memory.model_fields), "use_recurrent is not true")

    if "reward_signals" in settings:
        unused |= dict.fromkeys(taken({"gamma", "use_curiosity", *_OLD_CURIOSITY}), "reward_signals replaces it")
    else:
        behavior["reward_signals"] = {"extrinsic": taken({"gamma"})}
        if old.use_curiosity:
            curiosity = {_OLD_CURIOSITY[key]: value for key, value in taken(_OLD_CURIOSITY).items()}
            behavior["reward_signals"]["curiosity"] = {"strength": 0.01} | taken({"gamma"}) | curiosity
        else:
            unused |= dict.fromkeys(taken(_OLD_CURIOSITY), "use_curiosity is not true")

    if "pretraining" in settings and "behavioral_cloning" in settings:
        unused["pretraining"] = "behavioral_cloning replaces it"
    elif "pretraining" in settings:
        behavior["behavioral_cloning"] = settings["pretraining"]
    return behavior

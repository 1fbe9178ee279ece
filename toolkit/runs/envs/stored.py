"""The env in which a stored model plays. Nothing here imports torch, so a mistake is named at once."""

from collections.abc import Sequence
from pathlib import Path

from recall_rl.agents.acting.agent import Agent
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.config.layers import Config, checked
from recall_rl.config.trees import merged
from recall_rl.config.wrappers import Wrapper, chosen_wrappers, names_of
from recall_rl.runs.env_names import EDITOR, bare_name, check_named_by_file, is_same_env, kind_of
from recall_rl.runs.envs.given import objects_in
from recall_rl.runs.files.folder import RunFolder
from recall_rl.wrappers.families import RESIZED, usual_preprocessing

_WATCHED_UNITY = {"n_parallel": 1, "time_scale": 1, "no_graphics": False, "resolution": [1280, 720]}


def env_config_for(
    model: Path | None,
    env: str | None,
    env_kwargs: Config,
    is_watched: bool = False,
    wrappers: Sequence[Wrapper] | None = (),
) -> Config:
    """The config of the env that a model plays in: that of its run, unless `env` names another."""
    run = RunFolder.around(model) if model else None
    stored = run.read_config() if run else {}
    name = env or stored.get("env")
    if name is None:
        raise ValueError(f"{model} is not in a run folder, so name its env with --env")
    if run and not env:
        check_named_by_file(stored, run.config, "--env")
    own = ["env_kwargs", "env_parameters", "self_play", "team", "credit_after_death", "unity"]
    kept = ["previous_reward", "preprocessing", *own * is_same_env(name, stored.get("env", ""))]
    config: Config = {"env": name} | {key: stored[key] for key in kept if key in stored}
    # What stands in for an object is replaced, where a block would be merged.
    unwanted = objects_in(config.get("env_kwargs", {})) & env_kwargs.keys()
    if kind_of(name) == "godot" and (is_watched or name == EDITOR):  # one game, at its own speed
        unwanted |= {"n_parallel", "speedup"}
    config["env_kwargs"] = {key: value for key, value in config.get("env_kwargs", {}).items() if key not in unwanted}
    if (traits := stored.get("built_env", {})).get("env") == bare_name(name):  # but perhaps built in another way
        chosen_by_user = {*env_kwargs, *["wrappers"] * bool(wrappers)}
        config["expected_env"] = {key: text for key, text in traits.items() if key not in chosen_by_user}
    typed = checked({"wrappers": wrappers or None}).get("wrappers")
    if chosen := chosen_wrappers(stored.get("wrappers", []), typed, run.config) if run else typed:
        config["wrappers"] = chosen
    usual = usual_preprocessing(name, env_kwargs, names_of(chosen or []))
    if not run and usual and (not model or usual not in RESIZED or _sees_frames_of(model, RESIZED[usual])):
        config["preprocessing"] = usual
    if kind_of(name) == "unity" and is_watched:
        config = merged(config, {"env_kwargs": _WATCHED_UNITY})
    return merged(config, {"env_kwargs": env_kwargs})


def _sees_frames_of(model: Path, sides: tuple[int, int]) -> bool:
    """Outside a run, only its observations tell whether a model was trained on preprocessed frames."""
    sensors = ObservationSpec(Agent.load(model).observation_space).sensors.values()
    return any(len(sensor.shape) > 2 and sensor.sides == sides for sensor in sensors)

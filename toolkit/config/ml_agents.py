"""Translate an ML-Agents trainer file. Each setting in it either changes the result or gets a notice."""

import difflib
from collections import defaultdict
from typing import Any

from recall_rl.config import ml_agents_schema as theirs
from recall_rl.config.ml_agents_layouts import is_curriculum_file, is_flat_file, modernized, split_file, trainer_of
from recall_rl.config.ml_agents_leniency import as_ml_agents_reads
from recall_rl.config.ml_agents_parameters import ParameterReader
from recall_rl.config.ml_agents_schema import Unused, unused_in
from recall_rl.config.schema import Run

# Where ML-Agents' linear schedules end.
_LAST_LEARNING_RATE, _LAST_BETA, _LAST_EPSILON = 1e-10, 1e-5, 0.1
_GAME_SETTINGS = {
    "num_envs": "n_parallel",
    "num_areas": "num_areas",
    "base_port": "port",
    "timeout_wait": "timeout",
    "time_scale": "time_scale",
    "no_graphics": "no_graphics",
}


def is_trainer_file(data: dict[str, Any]) -> bool:
    """Even with a misspelt `behaviors`, so that the error names the right word."""
    strangers = {key: value for key, value in data.items() if key not in Run.model_fields}
    is_ours = any(isinstance(data.get(key), str | int | float) for key in ("env", "algo", "steps", "version"))
    return ((is_flat_file(strangers) or is_curriculum_file(strangers)) and not is_ours) or any(
        difflib.get_close_matches(key.lower(), ["behaviors", "default_settings"], cutoff=0.8) for key in strangers
    )


def translate(data: dict[str, Any], name: str | None) -> tuple[dict[str, Any], list[str]]:
    """Our config for one behaviour, and the notices."""
    unused: Unused = {}
    oddities: list[str] = []
    file, name, settings = split_file(as_ml_agents_reads(theirs.File, data, oddities), name)
    try:
        algo = trainer_of(settings)
        settings = modernized(settings, unused)
        behavior = theirs.Behavior.read(as_ml_agents_reads(theirs.Behavior, settings, oddities))
        given = as_ml_agents_reads(theirs.TRAINERS[algo], behavior.hyperparameters, oddities, "hyperparameters.")
        trainer = theirs.TRAINERS[algo].read(given, "hyperparameters")
        config: dict[str, Any] = {"algo": "ppo" if algo == "poca" else algo}
        config |= _run(behavior, unused) | _network(behavior.network_settings, trainer)
    except ValueError as error:
        raise ValueError(f"behaviour {name}: {error}") from None
    if isinstance(trainer, theirs.PPO):
        config |= _ppo(trainer)
        config["policy_kwargs"] |= {"shared_lstm": trainer.shared_critic, "enable_critic_lstm": True}
    else:
        config |= _sac(trainer)
    config |= _signals(behavior.reward_signals, unused) | _teachers(behavior) | _whole_file(file)
    config |= _game(file, name, behavior)
    unused |= unused_in(behavior) | unused_in(trainer, "hyperparameters.") | unused_in(file)
    if parameters := ParameterReader(name, unused, oddities).read(file.environment_parameters):
        config["env_parameters"] = parameters
    if algo == "poca":
        config |= {} if behavior.self_play else {"team": True}
        oddities.append("poca becomes PPO with a critic that sees the team. It has no counterfactual baseline.")
    providers = config.get("reward_providers", {})
    for provider, part in providers.items() if algo == "sac" else ():
        if part["gamma"] != config["gamma"]:
            unused[f"reward_signals.{provider}.gamma"] = "SAC has one discount for all rewards"
    notices = oddities + _grouped(unused)
    if providers:
        notices.append("Recall scales reward signals differently, so the same strength may weigh more or less.")
    if behavior.network_settings.memory:
        notices.append("hidden_units and num_layers become layers after the memory; ML-Agents puts them before it.")
    return config, notices


def _run(behavior: theirs.Behavior, unused: Unused) -> dict[str, Any]:
    keep, interval = max(0, behavior.keep_checkpoints), behavior.checkpoint_interval
    if behavior.even_checkpoints and keep:
        interval = max(1, behavior.max_steps // keep)
        if "checkpoint_interval" in behavior.model_fields_set:
            unused["checkpoint_interval"] = "even_checkpoints replaces it"
    elif behavior.even_checkpoints:
        unused["even_checkpoints"] = "it needs keep_checkpoints above 0"
    config: dict[str, Any] = {"steps": behavior.max_steps, "checkpoint_every": interval, "keep_checkpoints": keep}
    if "summary_freq" in behavior.model_fields_set:
        config["log_every"] = behavior.summary_freq
    if str(behavior.init_path).lower().endswith(".zip"):
        config["init_from"] = behavior.init_path
    elif behavior.init_path:
        unused["init_path"] = "ML-Agents' checkpoints do not fit Recall's networks, so this run starts afresh"
    return config


def _network(network: theirs.Network, trainer: theirs.PPO | theirs.SAC) -> dict[str, Any]:
    layers = [network.hidden_units] * network.num_layers
    policy = {"net_arch": layers, "normalize_observations": network.normalize, "previous_action": False}
    if (memory := network.memory) is None:
        if isinstance(trainer, theirs.SAC):
            return {"core": "none", "policy_kwargs": policy}
        # In PPO, core "none" is itself a layer.
        return {"core": "none", "memory_size": network.hidden_units, "policy_kwargs": policy | {"net_arch": layers[1:]}}
    if memory.memory_size % 2:
        raise ValueError(f"memory_size holds both halves of an LSTM's state, so it cannot be {memory.memory_size}")
    if memory.sequence_length > trainer.batch_size:
        raise ValueError(f"sequence_length ({memory.sequence_length}) is above batch_size ({trainer.batch_size})")
    sizes = {"memory_size": memory.memory_size // 2, "sequence_length": memory.sequence_length}
    return {"core": "lstm", **sizes, "policy_kwargs": policy}


def _ppo(trainer: theirs.PPO) -> dict[str, Any]:
    schedule = trainer.learning_rate_schedule
    epsilon = _scheduled(trainer.epsilon, trainer.epsilon_schedule or schedule, _LAST_EPSILON)
    return {
        "rollout_size": trainer.buffer_size,
        "batch_size": trainer.batch_size,
        "n_epochs": trainer.num_epoch,
        "learning_rate": _scheduled(trainer.learning_rate, schedule, _LAST_LEARNING_RATE),
        "ent_coef": _scheduled(trainer.beta, trainer.beta_schedule or schedule, _LAST_BETA),
        "clip_range": epsilon,
        "clip_range_vf": epsilon or None,
        "gae_lambda": trainer.lambd,
        "normalize_reward": False,
    }


def _sac(trainer: theirs.SAC) -> dict[str, Any]:
    return {
        "buffer_size": trainer.buffer_size,
        "batch_size": trainer.batch_size,
        "learning_starts": trainer.buffer_init_steps,
        "learning_rate": _scheduled(trainer.learning_rate, trainer.learning_rate_schedule, _LAST_LEARNING_RATE),
        "core_learning_rate": None,
        "tau": trainer.tau,
        "steps_per_update": trainer.steps_per_update,
        "ent_coef": f"auto_{trainer.init_entcoef}",
        "save_replay_buffer": trainer.save_replay_buffer,
    }


def _scheduled(start: float, schedule: str, end: float) -> Any:
    return {"start": start, "end": end} if schedule == "linear" else start


def _signals(signals: theirs.Signals, unused: Unused) -> dict[str, Any]:
    present = {name: signal for name, signal in signals if signal is not None}
    providers = {}
    for name, signal in present.items():
        if not isinstance(signal, theirs.Curiosity):
            continue
        width = signal.network_settings.hidden_units
        if "network_settings" not in signal.model_fields_set:
            width = signal.encoding_size or width
        elif signal.encoding_size:
            unused[f"reward_signals.{name}.encoding_size"] = "network_settings replaces it"
        providers[name] = signal.model_dump(include={"strength", "gamma", "learning_rate", "use_actions", "use_vail"})
        providers[name]["hidden_size"] = width
        if isinstance(signal, theirs.GAIL):
            providers[name]["demos"] = signal.demo_path
    if not present:
        raise ValueError("reward_signals names no signal, so there is nothing to learn from")
    return {
        "gamma": next(iter(present.values())).gamma,
        "extrinsic_strength": signals.extrinsic.strength if signals.extrinsic else 0.0,
    } | ({"reward_providers": providers} if providers else {})


def _teachers(behavior: theirs.Behavior) -> dict[str, Any]:
    config: dict[str, Any] = {}
    if cloning := behavior.behavioral_cloning:
        config["cloning"] = {"demos": cloning.demo_path, "strength": cloning.strength, "steps": max(cloning.steps, 0)}
    if self_play := behavior.self_play:
        config["self_play"] = self_play.model_dump(exclude={"team_change"}) | {
            # Beyond these bounds, ML-Agents does what it does at them.
            "save_steps": max(self_play.save_steps, 1),
            "swap_steps": max(self_play.swap_steps, 1),
            "play_against_latest_model_ratio": min(max(self_play.play_against_latest_model_ratio, 0), 1),
        }
    return config


def _whole_file(file: theirs.File) -> dict[str, Any]:
    config: dict[str, Any] = {}
    envs = file.env_settings
    if envs.model_fields_set & {"num_envs", "num_areas"}:
        config["n_envs"] = envs.num_envs * envs.num_areas
    if envs.seed >= 0:  # -1 asks for a random one
        config["seed"] = envs.seed
    if file.torch_settings.device:
        config["device"] = str(file.torch_settings.device)
    return config


def _game(file: theirs.File, name: str, behavior: theirs.Behavior) -> dict[str, Any]:
    """The settings that take effect if the env is a Unity game."""
    envs, engine = file.env_settings, file.engine_settings
    given = envs.given() | engine.given()
    game = {ours: given[key] for key, ours in _GAME_SETTINGS.items() if key in given}
    if name != "default":
        game["behavior"] = name
    if given.keys() & {"width", "height"}:
        game["resolution"] = [engine.width, engine.height]
    if behavior.self_play is None:
        game["self_play"] = False
    elif behavior.self_play.team_change is not None:
        game["team_change"] = max(behavior.self_play.team_change, 1)
    return {"unity": game}


def _grouped(unused: Unused) -> list[str]:
    by_reason = defaultdict(list)
    for name, reason in unused.items():
        by_reason[reason].append(name)
    return [
        f"{', '.join(names)} {'has' if len(names) == 1 else 'have'} no effect: {reason}."
        for reason, names in by_reason.items()
    ]

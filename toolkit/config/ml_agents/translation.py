"""Translate an ML-Agents trainer file. Each setting in it either changes the result or gets a notice."""

from typing import Any

from recall_rl.config.ml_agents import schema as theirs
from recall_rl.config.ml_agents.layouts import modernized, split_file, trainer_of
from recall_rl.config.ml_agents.parameters import read_parameter
from recall_rl.config.ml_agents.reading import Reader

# Where ML-Agents' linear schedules end.
_LAST_LEARNING_RATE, _LAST_BETA, _LAST_EPSILON = 1e-10, 1e-5, 0.1
_GAME_SETTINGS = {"num_envs": "n_parallel", "base_port": "port", "timeout_wait": "timeout"}  # those that are renamed


def translate(data: dict[str, Any], name: str | None) -> tuple[dict[str, Any], list[str]]:
    """Our config for one behaviour, and the notices."""
    file, name, settings = split_file(data, name, reader := Reader())
    try:
        algo = trainer_of(settings)
        behavior = reader.read(theirs.Behavior, modernized(settings, reader.unused))
        trainer = reader.read(theirs.TRAINERS[algo], behavior.hyperparameters, "hyperparameters")
        config: dict[str, Any] = {"algo": "ppo" if algo == "poca" else algo}
        config |= _run(behavior, reader.unused) | _network(behavior.network_settings, trainer)
    except ValueError as error:
        raise ValueError(f"behaviour {name}: {error}") from None
    config |= _ppo(trainer) if isinstance(trainer, theirs.PPO) else _sac(trainer)
    config |= _signals(behavior.reward_signals, reader, algo) | _teachers(behavior) | _whole_file(file, name, behavior)
    for key, value in file.environment_parameters.items():
        parameter = read_parameter(reader, value, f"environment_parameters.{key}", name)
        config.setdefault("env_parameters", {})[key] = parameter
    if algo == "poca":
        config |= {} if behavior.self_play else {"team": True}
        reader.remarks.append("poca becomes PPO with a critic that sees the team. It has no counterfactual baseline.")
    if behavior.network_settings.memory:
        reader.remarks.append("hidden_units and num_layers follow the memory here; ML-Agents puts them before it.")
    return config, reader.notices()


def _run(behavior: theirs.Behavior, unused: dict[str, str]) -> dict[str, Any]:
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
    if isinstance(trainer, theirs.PPO):
        policy |= {"shared_lstm": trainer.shared_critic, "enable_critic_lstm": True, "full_rate_width": 0}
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
        # So that `beta` and `lambd` mean what they do there.
        **{"normalize_advantage": True, "focus_entropy": False, "barrier_ratio": 0.0, "adaptive_credit": False},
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


def _signals(signals: theirs.Signals, reader: Reader, algo: str) -> dict[str, Any]:
    if not (present := {name: signal for name, signal in signals if signal is not None}):
        raise ValueError("reward_signals names no signal, so there is nothing to learn from")
    gamma, providers = next(iter(present.values())).gamma, {}
    for name, signal in present.items():
        if not isinstance(signal, theirs.Curiosity):
            continue
        width = signal.network_settings.hidden_units
        if "network_settings" not in signal.model_fields_set:
            width = signal.encoding_size or width
        elif signal.encoding_size:
            reader.unused[f"reward_signals.{name}.encoding_size"] = "network_settings replaces it"
        if algo == "sac" and signal.gamma != gamma:
            reader.unused[f"reward_signals.{name}.gamma"] = "SAC has one discount for all rewards"
        providers[name] = signal.model_dump(include={"strength", "gamma", "learning_rate", "use_actions", "use_vail"})
        providers[name]["hidden_size"] = width
        if isinstance(signal, theirs.GAIL):
            providers[name]["demos"] = signal.demo_path
    config = {"gamma": gamma, "extrinsic_strength": signals.extrinsic.strength if signals.extrinsic else 0.0}
    if providers:
        config["reward_providers"] = providers
        reader.remarks.append("Recall scales reward signals differently, so the same strength may weigh more or less.")
    return config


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


def _whole_file(file: theirs.File, name: str, behavior: theirs.Behavior) -> dict[str, Any]:
    envs, engine = file.env_settings, file.engine_settings
    given = envs.given() | engine.given()
    # These take effect if the env is a Unity game.
    game = {_GAME_SETTINGS.get(key, key): given[key] for key in given if key not in ("seed", "width", "height")}
    if name != "default":
        game["behavior"] = name
    if given.keys() & {"width", "height"}:
        game["resolution"] = [engine.width, engine.height]
    if behavior.self_play is None:
        game["self_play"] = False
    elif behavior.self_play.team_change is not None:
        game["team_change"] = max(behavior.self_play.team_change, 1)
    config: dict[str, Any] = {"unity": game}
    if given.keys() & {"num_envs", "num_areas"}:
        config["n_envs"] = envs.num_envs * envs.num_areas
    if envs.seed >= 0:  # -1 asks for a random one
        config["seed"] = envs.seed
    if file.torch_settings.device:
        config["device"] = str(file.torch_settings.device)
    return config

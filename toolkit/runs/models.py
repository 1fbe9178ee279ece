"""From a config to a model, and to the resolved config that gives the same model again."""

import contextlib
import inspect
import secrets
import warnings
from collections.abc import Container
from fractions import Fraction
from typing import Any

from recall_rl.advice import LearnerAdvice
from recall_rl.agents.imitation import cloning as imitation
from recall_rl.agents.learners.registry import LEARNERS
from recall_rl.agents.sb3.rewards.wrapper import RewardWrapper
from recall_rl.builder import Plan, plan
from recall_rl.config import schema
from recall_rl.config.layers import ONLY_IN_RESOLVED, Config, checked, paths_of
from recall_rl.config.schema import ALTERNATIVES, MEMORY_SETTINGS
from recall_rl.config.trees import flattened, merged, nested
from recall_rl.config.wrappers import names_of
from recall_rl.episodes.buffer import EpisodeBuffer
from recall_rl.runs.algorithms import algorithm_of, arguments_of, is_stock, stock_plan
from recall_rl.runs.console.progress import Reporter
from recall_rl.runs.demos import demos_of, describe_demos
from recall_rl.runs.env_names import is_engine, is_unnamed, kind_of
from recall_rl.runs.envs.building import open_copies, open_envs, with_curriculum
from recall_rl.runs.envs.factories import gym_factory, loaded_kind
from recall_rl.runs.envs.given import is_ready
from recall_rl.runs.envs.traits import KIND, common_traits, fingerprint
from recall_rl.runs.files.progress import RECENT_EPISODES
from recall_rl.runs.request import RunRequest
from recall_rl.wrappers.families import check_preprocessing, usual_preprocessing
from recall_rl.wrappers.games.team import Team
from recall_rl.wrappers.rewards import curiosity, gail, novelty, rnd
from recall_rl.wrappers.vectorize import vectorize

PROVIDERS = {"curiosity": curiosity.Curiosity, "rnd": rnd.RND, "novelty": novelty.EpisodicNovelty, "gail": gail.GAIL}
MOST_ENVS_FOR_A_ROLLOUT = 16
_NOT_ARGUMENTS = {*schema.Run.model_fields, *ALTERNATIVES, "save_replay_buffer"}
_NOT_ONLY_FOR_UNITY = {"behavior", "self_play", "n_parallel", "num_areas"}
_NOT_DEFAULTS = {"env", "cloning", "policy_kwargs", "_init_setup_model", *schema.PYTHON_ONLY}  # a null turns cloning on
_DERIVED = {"n_steps", "batch_size", "sequence_length", "train_freq", "gamma"}  # a config may give them in another way


def build_model(
    requested: Config, request: RunRequest, reporter: Reporter, cleanup: contextlib.ExitStack
) -> tuple[Any, Config, list[str]]:
    """A new model, every setting that made it, and why. `cleanup` closes the envs that were built for it."""
    names = [entry.partition("=")[0] for entry in requested.get("from_python", ())]
    if lost := [name for name in names if name not in flattened(request.objects)]:
        raise ValueError(
            f"This run was given {', '.join(lost)} in Python, which a config cannot hold. "
            "Call recall_rl.train again, or go without by --set from_python=null."
        )
    config: Config = {"algo": "ppo", "seed": secrets.randbelow(100_000)} | requested
    config = _with_teachers(config, "demos" in config or "demos" in request.objects, request.algo or config["algo"])
    is_given = is_ready(request.env) or is_unnamed(config["env"])
    if not is_given and not config.keys() >= ONLY_IN_RESOLVED:  # a run's own config says whether it had any
        usual = usual_preprocessing(config["env"], config.get("env_kwargs", {}), names_of(config.get("wrappers", [])))
        config = ({"preprocessing": usual} if usual else {}) | config
    check_preprocessing(config.get("preprocessing", "none"), config["env"], is_given)
    local = config
    for key, path in paths_of(config).items():
        local = merged(local, nested(key, request.moved.get(path, path)))
    # Before a game starts, as a missing file is the likeliest mistake.
    teachers = _teachers(local, demos := demos_of(local, request.objects.get("demos")))
    config.pop("built_env", None)
    config |= {"demos_read": fingerprint(demos)} if "demos" in config else {}
    advice = LearnerAdvice('add --algo predictive, or in Python algo="predictive"', reporter.say)
    chosen = _plan(config, request, cleanup, local.get("init_from"), advice)
    if "unity" in config or is_stock(chosen.algorithm):
        chosen.env, config = with_curriculum(chosen.env, config)
    if config.keys() >= ONLY_IN_RESOLVED:
        chosen.reasons = []  # nothing is left to choose
        chosen.settings = _without_preset(chosen.settings, merged(config, request.objects))
    if "cloning" in teachers and config.get("pretrain") and "cloning" not in requested:  # so that it can do better
        teachers["cloning"].steps = config["cloning"]["steps"] = config.get("steps", chosen.steps) // 2
    resolved = _resolved(config, chosen)
    settings: Config = chosen.settings | from_totals(config, chosen.env.num_envs)
    settings |= teachers | ({"train_freq": tuple(pace)} if isinstance(pace := settings.get("train_freq"), list) else {})
    if is_stock(chosen.algorithm) and (providers := settings.pop("reward_providers", None)):
        chosen.env = RewardWrapper(chosen.env, providers)
    start = {"init_path": local["init_from"]} if "init_from" in local else {}
    chosen.settings = {"stats_window_size": RECENT_EPISODES} | start | settings
    model = chosen.build()
    if demos is not None and config.get("pretrain"):
        reporter.say(describe_demos(demos))
        model.pretrain(demos)
    if getattr(model, "replay_buffer", None) is not None:
        resolved.setdefault("save_replay_buffer", True)
    if config["algo"] in LEARNERS and "policy_kwargs" in resolved:
        policy = model.policy
        defaults = _defaults(type(policy), schema.policy_block_of(config["algo"]).model_fields)
        defaults |= {name: getattr(policy, name) for name in ("ortho_init", "log_std_init") if hasattr(policy, name)}
        defaults["activation_fn"] = policy.activation_fn.__name__
        resolved["policy_kwargs"] = defaults | resolved["policy_kwargs"]
    return model, checked(_without_objects(resolved, request.objects)), chosen.reasons + chosen.changes


def _plan(
    config: Config, request: RunRequest, cleanup: contextlib.ExitStack, start: str | None, advice: LearnerAdvice
) -> Plan:
    algorithm, given = algorithm_of(request.algo or config["algo"]), request.env
    kind, n_envs = "gymnasium" if given is not None else loaded_kind(config["env"]), config.get("n_envs")
    if "self_play" in config and kind not in ("pettingzoo", "unity"):
        warnings.warn(f"self_play has no effect: {config['env']} is not a PettingZoo game.", stacklevel=1)
    if config.get("team") and kind not in ("pettingzoo", "unity") and not is_ready(given):
        warnings.warn(f"team has no effect: {config['env']} is not a PettingZoo id or module.", stacklevel=1)
    if kind == "unity" and config.get("unity", {}).keys() & {"n_parallel", "num_areas"}:
        n_envs = None  # a trainer file's count of games and areas, which is not that of their agents
    elif kind != "unity" and (idle := sorted(config.get("unity", {}).keys() - _NOT_ONLY_FOR_UNITY)):
        warnings.warn(f"{', '.join(idle)}: no effect, as {config['env']} is not a Unity game.", stacklevel=1)
    if n_envs is None and "rollout_size" in config and kind not in ("godot", "unity") and not is_ready(given):
        windows = config["rollout_size"] // (config.get("sequence_length") or 64)  # each env's share should hold one
        n_envs = max(1, config.get("env_workers", 0), min(MOST_ENVS_FOR_A_ROLLOUT, windows))
    is_built_by_plan = kind == "gymnasium" and not is_ready(given)

    def note(built: object) -> None:
        """What all the copies have in common. Of a class, the config holds the arguments already."""
        if is_unnamed(config["env"]) and (traits := common_traits(config.get("built_env"), built)):
            is_class, varied = isinstance(given, type), config.get("env_parameters", {})
            config["built_env"] = {k: v for k, v in traits.items() if k == KIND or not (is_class or k in varied)}

    if is_ready(given):
        note(given)
    env: Any = gym_factory(config, given, note) if is_built_by_plan else open_envs(config, n_envs, cleanup, given)
    if kind != "gymnasium":
        n_envs = None if isinstance(env, Team) else n_envs  # it counted games
        if n_envs not in (None, env.num_envs):
            raise ValueError(
                f"n_envs is {n_envs}, but the game has {env.num_envs} agents. "
                "Use --set n_envs=null, and --env-arg n_parallel=N for more copies of the game."
            )
    overrides = {name: value for name, value in config.items() if name not in _NOT_ARGUMENTS}
    if "rollout_size" in config:
        overrides |= from_totals(config, n_envs or env.num_envs)
    overrides |= {name: config[name] for name in (*MEMORY_SETTINGS, "env_workers") if name in config}
    overrides = merged(overrides, {name: one for name, one in request.objects.items() if name != "demos"})
    if is_stock(algorithm):
        for name in "cloning", "pretrain", "init_from", *MEMORY_SETTINGS:
            if config.get(name, False) is not False:
                raise ValueError(f"{name} needs one of Recall's learners, not a stock {algorithm.__name__}")
        count = n_envs or config.get("env_workers") or 1
        venv = open_copies(env, count, overrides.pop("env_workers", None), None) if is_built_by_plan else vectorize(env)
        chosen = stock_plan(algorithm, venv, overrides)
    else:
        if "unity" not in config:  # a trainer file's may not fit the env, and are tried afterwards
            overrides["env_parameters"] = config.get("env_parameters")
        heard = advice if config.get("workers", 1) == 1 else None  # the predictive learner takes no workers
        chosen = plan(env, algorithm, n_envs=n_envs, advice=heard, init_path=start, **overrides)
        del chosen.settings["init_path"]  # a config has it as init_from
    if is_built_by_plan:
        cleanup.callback(chosen.env.close)
    return chosen


def _without_preset(settings: dict[str, Any], config: Config) -> dict[str, Any]:
    """A run's own config names every setting of its day. One that came later gets the constructor's default, which
    is how that run behaved, and not the preset's.
    """
    kept = {name: value for name, value in settings.items() if name in config or name in _DERIVED}
    if "policy_kwargs" not in settings:
        return kept
    policy = settings["policy_kwargs"].keys() & {*config.get("policy_kwargs", {}), *MEMORY_SETTINGS}
    options = {name: value for name, value in settings["policy_kwargs"].items() if name in policy}
    if (encoder := config.get("policy_kwargs", {}).get("features_extractor_kwargs")) is not None:
        options["features_extractor_kwargs"] = encoder
    return kept | {"policy_kwargs": options}


def _without_objects(config: Config, objects: dict[str, Any]) -> Config:
    names = {*objects, *objects.get("policy_kwargs", {})} - {"policy_kwargs"}
    kept = {name: value for name, value in config.items() if name not in names}
    if "policy_kwargs" in kept:
        kept["policy_kwargs"] = {name: value for name, value in kept["policy_kwargs"].items() if name not in names}
    return kept


def from_totals(config: Config, n_envs: int) -> dict[str, int]:
    """SB3 counts the steps of one env, where ML-Agents counts those of all."""
    if "rollout_size" in config:
        return {"n_steps": -(-config["rollout_size"] // n_envs)}
    if "steps_per_update" in config:
        pace = Fraction(config["steps_per_update"]).limit_denominator(1000) / n_envs
        pace = pace.limit_denominator(100) if pace > 0.1 else Fraction(1, round(1 / max(pace, Fraction(1, 10**6))))
        return {"train_freq": pace.numerator, "gradient_steps": pace.denominator}
    return {}


def _resolved(config: Config, chosen: Plan) -> Config:
    """The defaults too, so that a later release's presets cannot change the run."""
    names = (
        schema.block_of(config["algo"]).model_fields if config["algo"] in LEARNERS else arguments_of(chosen.algorithm)
    )
    resolved = _defaults(chosen.algorithm, names) | config | chosen.settings
    resolved["device"] = config.get("device", resolved.get("device", "auto"))  # "auto" is chosen anew on each machine
    for total in config.keys() & ALTERNATIVES:
        resolved = {name: value for name, value in resolved.items() if name not in ALTERNATIVES[total]}
    resolved.setdefault("steps", chosen.steps)
    base = chosen.env.unwrapped
    if isinstance(base, Team) and kind_of(config["env"]) == "pettingzoo":
        resolved |= {"team": True, "n_envs": len(base.games), "credit_after_death": base.credit_after_death}
    elif not is_engine(config["env"]):
        resolved["n_envs"] = chosen.env.num_envs
    if kind_of(config["env"]) != "unity":
        resolved.pop("unity", None)
    return resolved


def _defaults(constructor: type, names: Container[str]) -> Config:
    parameters = inspect.signature(constructor).parameters
    return {
        name: parameter.default
        for name, parameter in parameters.items()
        if name in names and name not in _NOT_DEFAULTS
        if isinstance(parameter.default, bool | int | float | str | None)
    }


def _with_teachers(config: Config, has_demos: bool, algo: str | type) -> Config:
    """`demos` serves GAIL and cloning where they name none. If nothing asks for it, the run starts from it."""
    providers = {
        name: _defaults(PROVIDERS[name], schema.GAIL.model_fields) | part
        for name, part in config.get("reward_providers", {}).items()
        if part is not False
    }
    algorithm = algorithm_of(algo)
    is_alone = has_demos and "gail" not in providers and config.get("cloning", False) is False
    config = ({"pretrain": True} if is_alone else {}) | config
    if is_alone and is_stock(algorithm):
        raise ValueError(f"A stock {algorithm.__name__} can use demos only through GAIL: add --gail STRENGTH")
    needs_none = is_alone and config.get("pretrain") and _keeps_near(algorithm)
    cloning = config.get("cloning", {} if is_alone and not needs_none else False)
    cloning = cloning if cloning is False else _defaults(imitation.Cloning, schema.Cloning.model_fields) | cloning
    users = {"gail": providers.get("gail", False), "cloning": cloning}
    users = {name: part for name, part in users.items() if part is not False}
    if config.get("pretrain") and not has_demos:
        raise ValueError("pretrain needs demonstrations: add --demos PATH")
    if has_demos and not config.get("pretrain") and all("demos" in part for part in users.values()):
        raise ValueError("Nothing would use demos: GAIL and cloning are off, or name their own")
    for name, part in users.items():
        if "demos" not in part and not has_demos:
            raise ValueError(f"{name} needs demonstrations: add --demos PATH")
    changes = {"reward_providers": providers} if "reward_providers" in config else {}
    return config | changes | ({} if cloning is False else {"cloning": cloning})


def _keeps_near(algorithm: Any) -> bool:
    """Whether it does without cloning, or has to."""
    return getattr(algorithm.Learner, "keeps_near_demos", "cloning" not in arguments_of(algorithm))


def _teachers(config: Config, shared: EpisodeBuffer | None) -> dict[str, Any]:
    """The constructor's `reward_providers` and `cloning`."""
    demos = {"demos": shared}
    providers = [
        PROVIDERS[name](**(demos | part if name == "gail" else part))
        for name, part in config.get("reward_providers", {}).items()
    ]
    cloning = config.get("cloning", False)
    arguments: dict[str, Any] = {"reward_providers": providers} if providers else {}
    return arguments | ({} if cloning is False else {"cloning": imitation.Cloning(**demos | cloning)})

"""Every setting of a run config. Values are plain data, and a name can only pick from a list, so nothing runs code.

The command's own settings are declared here. A learner's come from its `Settings`, and a policy's from its constructor.
"""

import inspect
import re
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, get_type_hints

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from recall_rl.agents.learners.registry import LEARNERS
from recall_rl.base.arguments import unknown_name
from recall_rl.base.settings import Amount, Count, Positive, Share, setting_names
from recall_rl.config.blocks import Block, Interval, Number, PathText, Ramp, one_of
from recall_rl.config.wrappers import read_wrappers
from recall_rl.episodes.demos.table_columns import USUAL as COLUMNS
from recall_rl.wrappers.curriculum.lessons import read_parameters
from recall_rl.wrappers.games.self_play import league

VERSION = 1
STOCK = re.compile(r"(stable_baselines3|sb3_contrib):\w+")
MEMORY_SETTINGS = ("core", "memory_size", "memory_horizon")
# Settings that count the steps of all envs together, and the constructor's arguments that each of them decides.
ALTERNATIVES = {"rollout_size": ("n_steps",), "steps_per_update": ("train_freq", "gradient_steps")}
# Arguments of SB3's constructors that a config does not have.
_LOGGING = "tensorboard_log", "verbose", "stats_window_size"
_IN_PYTHON = "pass it to recall_rl.make in Python"
PYTHON_ONLY = {
    "init_path": "it is called init_from",
    **dict.fromkeys(_LOGGING, "the command does its own logging"),
    **dict.fromkeys(("replay_buffer_kwargs", "optimize_memory_usage"), _IN_PYTHON),
}
# `true`, or a key with nothing under it, turns a part on with its defaults; `false` turns it off.
Switch = BeforeValidator(lambda value: {} if value is None or value is True else None if value is False else value)


class _Policy(Block):
    net_arch: list[Positive] | dict[Literal["pi", "vf", "qf"], list[Positive]] | None = None
    # Classes of torch.nn and torch.optim.
    activation_fn: Annotated[str, one_of("Tanh", "ReLU", "LeakyReLU", "ELU", "GELU", "SiLU")] | None = None
    optimizer_class: Annotated[str, one_of("Adam", "AdamW", "RMSprop", "SGD")] | None = None


class Provider(Block):
    strength: Number | None = None
    gamma: Share | None = None
    learning_rate: Amount | None = None
    name: str | None = None
    hidden_size: Positive | None = None


class GAIL(Provider):
    demos: PathText | None = None
    use_actions: bool | None = None
    use_vail: bool | None = None
    gradient_penalty_weight: Amount | None = None
    memory_size: Positive | None = None


class Providers(Block):
    nullable = ("curiosity", "rnd", "novelty", "gail")
    curiosity: Annotated[Provider | None, Switch] = None
    rnd: Annotated[Provider | None, Switch] = None
    novelty: Annotated[Provider | None, Switch] = None
    gail: Annotated[GAIL | None, Switch] = None


class Cloning(Block):
    demos: PathText | None = None
    strength: Amount | None = None
    steps: Count | None = None


class _Lineup(Block):
    result: Annotated[str, one_of("final_reward", "return")] | None = None
    team: str | Count | None = None
    teams: dict[str, list[str]] | None = None


SelfPlay: Any = _Lineup.extended(get_type_hints(league.Settings, include_extras=True))


class Unity(Block):
    """What a trainer file of ML-Agents says of its game. Any other env passes over it."""

    behavior: str | None = None
    n_parallel: Positive | None = None
    num_areas: Positive | None = None
    port: Positive | None = None
    timeout: Interval | None = None
    time_scale: Interval | None = None
    no_graphics: bool | None = None
    resolution: list[Positive] | None = None
    self_play: Literal[False] | None = None  # both of two teams learn
    team_change: Positive | None = None


def _parameters(value: dict[str, Any]) -> dict[str, Any]:
    read_parameters(value)
    return value


class Run(Block):
    """What the command itself reads. The rest goes to the algorithm's constructor."""

    nullable = ("cloning",)
    version: Positive | None = None
    env: Annotated[str, Field(min_length=1)] | None = None
    env_kwargs: dict[str, Any] | None = None
    preprocessing: Annotated[str, one_of("none", "minigrid", "atari", "minatar", "vizdoom")] | None = None
    wrappers: Annotated[Any, PlainValidator(read_wrappers)] = None
    algo: str | None = None
    steps: Positive | None = None
    n_envs: Positive | None = None
    env_workers: Count | None = None
    workers: Positive | None = None
    cut_stragglers: bool | None = None
    core: Annotated[str, one_of("lstm", "gru", "rnn", "linear", "dual", "attention", "none")] | None = None
    memory_size: Positive | None = None
    memory_horizon: Positive | None = None
    previous_reward: bool | None = None
    init_from: PathText | None = None
    checkpoint_every: Positive | None = None
    keep_checkpoints: Count | None = None
    log_every: Positive | None = None
    eval_episodes: Count | None = None
    eval_seconds: Interval | None = None
    eval_every: Positive | None = None
    eval_env_kwargs: dict[str, Any] | None = None
    threads: Positive | None = None
    demos: PathText | None = None
    demo_columns: dict[Annotated[str, one_of(*COLUMNS)], str | list[str] | dict[str, str | list[str]]] | None = None
    demos_read: str | None = None  # what that file held; a resume checks it
    pretrain: bool | None = None
    reward_providers: Providers | None = None
    cloning: Annotated[Cloning | None, Switch] = None
    self_play: SelfPlay | None = None
    team: bool | None = None
    credit_after_death: bool | Literal["auto"] | None = None
    env_parameters: Annotated[dict[str, Any], AfterValidator(_parameters)] | None = None
    unity: Unity | None = None
    from_python: list[str] | None = None  # settings that `recall_rl.train` was given as objects
    built_env: dict[str, str] | None = None  # what an env given in Python was built as; a resume checks it


class _Algorithm(Run):
    algo_name: ClassVar[str]
    seed: Annotated[Count, Field(lt=2**32)] | None = None
    device: str | None = None

    @model_validator(mode="after")
    def _has_no_conflict(self) -> Self:
        for name in self.model_fields_set & {*_LOGGING, "init_path"}:
            raise ValueError(self.complaint(name))
        for total in self.model_fields_set & ALTERNATIVES.keys():
            for part in self.model_fields_set.intersection(ALTERNATIVES[total]):
                raise ValueError(f"{total} decides {part}, so set only one of them")
        return self

    @classmethod
    def complaint(cls, key: str) -> str:
        if key in PYTHON_ONLY or key in inspect.signature(_front_named(cls.algo_name)).parameters:
            return f"{key} cannot be set in a config: {PYTHON_ONLY.get(key, _IN_PYTHON)}"
        if key in policy_block_of(cls.algo_name).model_fields:
            return f"Unknown setting {key!r}. Did you mean 'policy_kwargs.{key}'?"
        if others := [algo for algo in LEARNERS if key in block_of(algo).model_fields]:
            origin = ". A trainer file of ML-Agents sets it" if key in ALTERNATIVES else ""
            return f"{key} is a setting of algo: {' and '.join(others)} only{origin}"
        return super().complaint(key)


class _AnyClass(_Algorithm):
    """For a stock algorithm or a user's class. Any other key goes to the constructor, which checks it."""

    model_config = ConfigDict(extra="allow")
    learning_rate: Amount | Ramp | None = None
    save_replay_buffer: bool | None = None


def read_algo(value: object) -> str:
    """A learner's name in any case, or a class as "module:Class", which nothing here imports."""
    name = str(value or "ppo").strip()
    if re.fullmatch(r"[\w.]+:[\w.]+", name):
        return name
    if name.lower() not in LEARNERS:
        raise ValueError(unknown_name("algo", name, [*LEARNERS, "stable_baselines3:PPO", "sb3_contrib:RecurrentPPO"]))
    return name.lower()


def _front_named(algo: str) -> Any:
    """The class of a learner's models. Only now is torch imported."""
    from recall_rl.agents.sb3.fronts import front_of

    return front_of(algo)


@cache
def block_of(algo: str) -> type[Run]:
    """Every setting of a run, for a name that `read_algo` gave."""
    if algo not in LEARNERS:
        return _AnyClass
    settings = _front_named(algo).Learner.Settings
    declared = get_type_hints(settings, include_extras=True)
    hints = {name: declared[name] for name in setting_names(settings) if name not in PYTHON_ONLY}
    if "n_steps" in hints and "buffer_size" not in hints:  # as in SB3, that makes it the length of a rollout
        hints["rollout_size"] = Positive
    else:
        hints |= {"save_replay_buffer": bool} | ({"steps_per_update": Interval} if "train_freq" in hints else {})
    if (policy := policy_block_of(algo)).model_fields:
        hints |= {"policy": str, "policy_kwargs": policy}
    block = _Algorithm.extended(hints)
    block.algo_name = algo
    return block


@cache
def policy_block_of(algo: str) -> type[Block]:
    """`policy_kwargs`: the optional arguments of the learner's SB3 policies. Empty if it has none."""
    hints: dict[str, object] = {}
    for policy in _front_named(algo).policy_aliases.values():
        for owner in [one for one in policy.__mro__ if one.__name__.endswith("Policy")]:
            arguments, declared = inspect.signature(owner.__init__).parameters, get_type_hints(owner.__init__)
            hints = {name: declared[name] for name, one in arguments.items() if one.default is not one.empty} | hints
    if not hints:
        return Block
    block = _Policy.extended({name: hints[name] for name in hints if name not in ("use_sde", *MEMORY_SETTINGS)})
    block.nullable = ("net_arch",)
    return block

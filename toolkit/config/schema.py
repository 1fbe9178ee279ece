"""Every setting of a run config. Values are plain data, and a name can only pick from a list, so nothing runs code."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from recall_rl.base.arguments import unknown_name
from recall_rl.config.blocks import Amount, Block, Count, Integer, Number, PathText, Positive, Share, one_of
from recall_rl.config.wrappers import read_wrappers
from recall_rl.wrappers.curriculum.lessons import read_parameters

VERSION = 1
STOCK = re.compile(r"(stable_baselines3|sb3_contrib):\w+")
# Classes of torch.nn and torch.optim.
ACTIVATIONS = ("Tanh", "ReLU", "LeakyReLU", "ELU", "GELU", "SiLU")
OPTIMIZERS = ("Adam", "AdamW", "RMSprop", "SGD")
MEMORY_SETTINGS = ("core", "memory_size", "memory_horizon")


class Ramp(Block):
    """From `start` at the first step to `end` at the last, in a straight line."""

    start: Amount
    end: Amount


class _Constant(Block):
    value: Amount


def _rate(value: Any) -> Any:
    if isinstance(value, dict):
        return Ramp.read(value).given()
    try:
        return _Constant.read({"value": value}).value
    except ValueError:
        raise ValueError(f"should be a number of at least 0, or {{start: A, end: B}}, not {value!r:.60}") from None


def _switch(value: Any) -> Any:
    """`true`, or a key with nothing under it, turns a part on with its defaults; `false` turns it off."""
    return {} if value is None or value is True else None if value is False else value


class _Layers(Block):
    layers: list[Positive]


def _net_arch(value: Any) -> Any:
    if not isinstance(value, dict):
        return _Layers.read({"layers": value}).layers
    for key in value.keys() - {"pi", "vf", "qf"}:
        raise ValueError(unknown_name("network", key, ["pi", "vf", "qf"]))
    return {key: _Layers.read({"layers": layers}).layers for key, layers in value.items()}


def _auto_or_number(value: Any) -> Any:
    if not isinstance(value, str | int | float) or isinstance(value, bool):
        raise ValueError(f"should be a number or auto, not {value!r:.60}")
    return value


def _frequency(value: Any) -> Any:
    count, unit = value if isinstance(value, list) and len(value) == 2 else (value, "step")
    if type(count) is not int or count < 1 or unit not in ("step", "episode"):
        raise ValueError(f"should be a number of steps, or [N, episode], not {value!r:.60}")
    return value


Rate = Annotated[Any, PlainValidator(_rate)]
Automatic = Annotated[Any, PlainValidator(_auto_or_number)]
Switch = BeforeValidator(_switch)
Seed = Annotated[Count, Field(lt=2**32)]


class _Policy(Block):
    nullable = ("net_arch",)
    net_arch: Annotated[Any, AfterValidator(lambda value: value if value is None else _net_arch(value))] = None
    activation_fn: Annotated[str, one_of(*ACTIVATIONS)] | None = None
    n_lstm_layers: Positive | None = None
    previous_action: bool | None = None
    normalize_observations: bool | None = None
    normalize_images: bool | None = None
    log_std_init: Number | None = None
    use_expln: bool | None = None
    share_features_extractor: bool | None = None
    features_extractor_kwargs: dict[str, Any] | None = None
    optimizer_class: Annotated[str, one_of(*OPTIMIZERS)] | None = None
    optimizer_kwargs: dict[str, Any] | None = None


class PPOPolicy(_Policy):
    shared_lstm: bool | None = None
    enable_critic_lstm: bool | None = None
    privileged_size: Count | None = None
    full_rate_width: Count | None = None
    ortho_init: bool | None = None
    full_std: bool | None = None
    squash_output: bool | None = None
    lstm_hidden_size: Positive | None = None
    lstm_kwargs: dict[str, Any] | None = None


class SACPolicy(_Policy):
    n_critics: Positive | None = None
    clip_mean: Amount | None = None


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


class SelfPlay(Block):
    save_steps: Positive | None = None
    swap_steps: Positive | None = None
    window: Positive | None = None
    play_against_latest_model_ratio: Share | None = None
    initial_elo: Number | None = None
    result: Annotated[str, one_of("final_reward", "return")] | None = None
    team: str | Count | None = None
    teams: dict[str, list[str]] | None = None


class Unity(Block):
    """What a trainer file of ML-Agents says of its game. Any other env passes over it."""

    behavior: str | None = None
    n_parallel: Positive | None = None
    num_areas: Positive | None = None
    port: Positive | None = None
    timeout: Annotated[Number, Field(gt=0)] | None = None
    time_scale: Annotated[Number, Field(gt=0)] | None = None
    no_graphics: bool | None = None
    resolution: list[Positive] | None = None
    self_play: Literal[False] | None = None  # both of two teams learn
    team_change: Positive | None = None


def _parameters(value: dict[str, Any]) -> dict[str, Any]:
    read_parameters(value)
    return value


class Run(Block):
    """What the command itself reads. The rest goes to the algorithm's constructor."""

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
    eval_seconds: Annotated[Number, Field(gt=0)] | None = None
    eval_every: Positive | None = None
    eval_env_kwargs: dict[str, Any] | None = None
    threads: Positive | None = None
    demos: PathText | None = None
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
    seed: Seed | None = None
    policy: str | None = None
    learning_rate: Rate = None
    batch_size: Positive | None = None
    sequence_length: Positive | None = None
    n_steps: Positive | None = None
    gamma: Share | None = None
    extrinsic_strength: Number | None = None
    use_sde: bool | None = None
    sde_sample_freq: Integer | None = None
    device: str | None = None
    use_kernels: bool | None = None
    use_masking: bool | None = None

    @model_validator(mode="after")
    def _one_way_to_say_it(self) -> Any:
        for total, parts in ALTERNATIVES.items():
            for part in self.model_fields_set.intersection(parts) if total in self.model_fields_set else ():
                raise ValueError(f"{total} decides {part}, so set only one of them")
        return self

    @classmethod
    def complaint(cls, key: str) -> str:
        for algo, block in BLOCKS.items():
            if key in block.model_fields:
                origin = f". A {algo} trainer file of ML-Agents sets it" if key in ALTERNATIVES else ""
                return f"{key} is a setting of algo: {algo} only{origin}"
            if key in POLICY_BLOCKS[algo].model_fields:
                return f"Unknown setting {key!r}. Did you mean 'policy_kwargs.{key}'?"
        if key in PYTHON_ONLY:
            return f"{key} cannot be set in a config: {PYTHON_ONLY[key]}"
        return super().complaint(key)


class PPO(_Algorithm):
    nullable = ("cloning", "batch_size", "sequence_length", "clip_range_vf", "target_kl")
    rollout_size: Positive | None = None
    n_epochs: Positive | None = None
    gae_lambda: Share | None = None
    clip_range: Rate = None
    clip_range_vf: Annotated[Any, AfterValidator(lambda value: value if value is None else _rate(value))] = None
    ent_coef: Rate = None
    vf_coef: Amount | None = None
    max_grad_norm: Amount | None = None
    target_kl: Amount | None = None
    normalize_advantage: bool | None = None
    normalize_reward: bool | None = None
    adaptive_credit: bool | None = None
    novelty_bonus: Amount | None = None
    barrier_ratio: Amount | None = None
    rollout_growth: Positive | None = None
    center_values: bool | None = None
    framework: Annotated[str, one_of("torch", "tensorflow")] | None = None
    policy_kwargs: PPOPolicy | None = None


class SAC(_Algorithm):
    nullable = ("cloning", "sequence_length", "burn_in", "core_learning_rate")
    steps_per_update: Annotated[Number, Field(gt=0)] | None = None
    save_replay_buffer: bool | None = None
    buffer_size: Positive | None = None
    learning_starts: Count | None = None
    tau: Share | None = None
    train_freq: Annotated[Any, PlainValidator(_frequency)] = None
    gradient_steps: Annotated[Integer, Field(ge=-1)] | None = None
    ent_coef: Automatic = None
    target_entropy: Automatic = None
    target_update_interval: Positive | None = None
    use_sde_at_warmup: bool | None = None
    burn_in: Count | None = None
    core_learning_rate: Annotated[Any, AfterValidator(lambda value: value if value is None else _rate(value))] = None
    policy_kwargs: SACPolicy | None = None


class Stock(Run):
    """Any other key goes to the constructor, which is known only once its package is imported."""

    model_config = ConfigDict(extra="allow")
    seed: Seed | None = None
    device: str | None = None
    learning_rate: Rate = None
    save_replay_buffer: bool | None = None


def read_algo(value: object) -> str:
    """A learner's name in any case, or a stock algorithm as "stable_baselines3:PPO"."""
    name = str(value or "ppo").strip()
    if not STOCK.fullmatch(name) and name.lower() not in BLOCKS:
        raise ValueError(unknown_name("algo", name, [*BLOCKS, "stable_baselines3:PPO", "sb3_contrib:RecurrentPPO"]))
    return name if STOCK.fullmatch(name) else name.lower()


BLOCKS: dict[str, type[_Algorithm]] = {"ppo": PPO, "sac": SAC}
POLICY_BLOCKS: dict[str, type[_Policy]] = {"ppo": PPOPolicy, "sac": SACPolicy}
# Settings that count the steps of all envs together, and the constructor's arguments that each of them decides.
ALTERNATIVES = {"rollout_size": ("n_steps",), "steps_per_update": ("train_freq", "gradient_steps")}
# Constructor arguments that a config does not have.
PYTHON_ONLY = {
    "init_path": "it is called init_from",
    **dict.fromkeys(("tensorboard_log", "verbose", "stats_window_size"), "the command does its own logging"),
    **dict.fromkeys(
        ("action_noise", "replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage"),
        "pass it to recall_rl.make in Python",
    ),
}

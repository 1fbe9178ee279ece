"""The current layout of ML-Agents' trainer files, with the defaults of ML-Agents 1.1.

A setting that has no effect here says why, and may hold anything.
"""

from typing import Annotated, Any

from pydantic import Field

from recall_rl.base.settings import Amount, Count, Positive, Share
from recall_rl.config.blocks import Block, Interval, Number, PathText, one_of

_FOLLOWS = "cloning follows the trainer's updates"
_NO_PROGRAM = "a config starts no program, so type the build as ENV"
_NO_RESTART = "a game that fails ends the run, and --resume continues it"
_THEIR_DEFAULT = "ML-Agents' defaults are used"
SAMPLERS = {
    "constant": ["value"],
    "uniform": ["min_value", "max_value"],
    "gaussian": ["mean", "st_dev"],
    "multirangeuniform": ["intervals"],
}

Schedule = Annotated[str, one_of("constant", "linear")]


def unused(reason: str, default: object = None) -> Any:
    return Field(default, description=reason)


class Lenient(Block):
    """A block in which ML-Agents ignores unknown keys."""


class PPO(Block):
    batch_size: Positive = 1024
    buffer_size: Positive = 10240
    learning_rate: Amount = 3e-4
    beta: Amount = 5e-3
    epsilon: Amount = 0.2
    lambd: Share = 0.95
    num_epoch: Positive = 3
    shared_critic: bool = False
    learning_rate_schedule: Schedule = "linear"
    beta_schedule: Schedule | None = None
    epsilon_schedule: Schedule | None = None


class SAC(Block):
    batch_size: Positive = 128
    buffer_size: Positive = 50000
    buffer_init_steps: Count = 0
    learning_rate: Amount = 3e-4
    learning_rate_schedule: Schedule = "constant"
    tau: Share = 0.005
    steps_per_update: Interval = 1
    init_entcoef: Interval = 1.0
    save_replay_buffer: bool = False
    reward_signal_steps_per_update: Any = unused("providers learn with each update")


class Memory(Lenient):
    sequence_length: Positive = 64
    memory_size: Positive = 128


class Network(Lenient):
    normalize: bool = False
    hidden_units: Positive = 128
    num_layers: Annotated[Count, Field(le=1000)] = 2
    vis_encode_type: Any = unused("the encoder follows from the size of each image", "simple")
    memory: Memory | None = None
    goal_conditioning_type: Any = unused("goals are ordinary observations", "hyper")
    deterministic: Any = unused("training samples its actions, and `recall eval` has --deterministic", False)
    use_recurrent: Any = unused("a `memory` block is what gives a network memory")


class ProviderNetwork(Network):
    memory: Any = unused("ML-Agents ignores it too")
    normalize: Any = unused("providers always standardise their inputs", False)
    num_layers: Any = unused("a provider's depth is fixed", 2)


class Extrinsic(Block):
    gamma: Share = 0.99
    strength: Number = 1.0
    network_settings: Network = Field(default_factory=Network, description="the env's reward needs no network")


class Curiosity(Extrinsic):
    network_settings: ProviderNetwork = Field(default_factory=ProviderNetwork)
    learning_rate: Amount = 3e-4
    encoding_size: Positive | None = None


class RND(Curiosity):
    learning_rate: Amount = 1e-4


class GAIL(Curiosity):
    demo_path: PathText
    use_actions: bool = False
    use_vail: bool = False


class Signals(Block):
    extrinsic: Extrinsic | None = None
    curiosity: Curiosity | None = None
    rnd: RND | None = None
    gail: GAIL | None = None


class Cloning(Lenient):
    demo_path: PathText
    steps: int = 0
    strength: Amount = 1.0
    samples_per_update: Any = unused(_FOLLOWS, 0)
    num_epoch: Any = unused(_FOLLOWS)
    batch_size: Any = unused(_FOLLOWS)


class SelfPlay(Lenient):
    save_steps: int = 20000
    team_change: int | None = None
    swap_steps: int = 2000
    window: Positive = 10
    play_against_latest_model_ratio: Number = 0.5
    initial_elo: Number = 1200.0


class Behavior(Block):
    trainer_type: Any = None
    hyperparameters: dict[str, Any] = Field(default_factory=dict)
    network_settings: Network = Field(default_factory=Network)
    reward_signals: Signals = Field(default_factory=lambda: Signals(extrinsic=Extrinsic()))
    behavioral_cloning: Cloning | None = None
    self_play: SelfPlay | None = None
    init_path: Any = None
    max_steps: Positive = 500000
    time_horizon: Any = unused("returns run to the end of the episode or rollout", 64)
    summary_freq: Positive = 50000
    checkpoint_interval: Positive = 500000
    keep_checkpoints: int = 5
    even_checkpoints: bool = False
    threaded: Any = unused("acting and learning take turns", False)
    framework: Any = unused("ML-Agents dropped it too")


class EnvSettings(Block):
    num_envs: Positive = 1
    num_areas: Positive = 1
    seed: int = -1
    env_path: Any = unused(_NO_PROGRAM)
    env_args: Any = unused(_NO_PROGRAM)
    base_port: Positive = 5005
    timeout_wait: Interval = 60
    max_lifetime_restarts: Any = unused(_NO_RESTART)
    restarts_rate_limit_n: Any = unused(_NO_RESTART)
    restarts_rate_limit_period_s: Any = unused(_NO_RESTART)


class EngineSettings(Block):
    width: Positive = 84
    height: Positive = 84
    quality_level: Any = unused(_THEIR_DEFAULT)
    time_scale: Interval = 20
    target_frame_rate: Any = unused(_THEIR_DEFAULT)
    capture_frame_rate: Any = unused(_THEIR_DEFAULT)
    no_graphics: bool = False
    no_graphics_monitor: Any = unused("all games run alike")


class SamplerParameters(Block):
    value: Number = 0.0
    min_value: Number = 0.0
    max_value: Number = 1.0
    mean: Number = 1.0
    st_dev: Number = 1.0
    intervals: list[list[Number]] = Field([[0.0, 1.0]])
    seed: Any = unused("samplers follow the run's seed")


class Sampler(Lenient):
    sampler_type: Annotated[str, one_of(*SAMPLERS)]
    sampler_parameters: SamplerParameters


class Criteria(Lenient):
    behavior: Any
    measure: Annotated[str, one_of("reward", "progress")] = "reward"
    threshold: Number = 0.0
    min_lesson_length: int = 0
    signal_smoothing: bool = True
    require_reset: bool = False


class Lesson(Lenient):
    value: Any
    name: Any = None
    completion_criteria: dict[str, Any] | None = None


class Curriculum(Block):
    curriculum: Annotated[list[dict[str, Any]], Field(min_length=1)]


class TorchSettings(Lenient):
    device: Any = None


class File(Block):
    behaviors: dict[str, Any] = Field(default_factory=dict)
    default_settings: dict[str, Any] | None = None
    environment_parameters: dict[str, Any] = Field(default_factory=dict)
    env_settings: EnvSettings = Field(default_factory=EnvSettings)
    engine_settings: EngineSettings = Field(default_factory=EngineSettings)
    checkpoint_settings: Any = unused("use --out, --resume, --force and --init-from")
    torch_settings: TorchSettings = Field(default_factory=TorchSettings)
    debug: Any = unused("set RECALL_DEBUG=1 for tracebacks")


TRAINERS: dict[str, type[PPO | SAC]] = {"ppo": PPO, "sac": SAC, "poca": PPO}

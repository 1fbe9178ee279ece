"""The current layout of ML-Agents' trainer files, with the defaults of ML-Agents 1.1.

A setting that has no effect here may hold anything.
"""

from typing import Annotated, Any

from pydantic import Field

from recall_rl.config.blocks import Amount, Block, Count, Integer, Number, PathText, Positive, Share, one_of

Schedule = Annotated[str, one_of("constant", "linear")]
Interval = Annotated[Number, Field(gt=0)]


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
    reward_signal_steps_per_update: Any = None


class Memory(Lenient):
    sequence_length: Positive = 64
    memory_size: Positive = 128


class Network(Lenient):
    normalize: bool = False
    hidden_units: Positive = 128
    num_layers: Annotated[Count, Field(le=1000)] = 2
    vis_encode_type: Annotated[str, one_of("simple", "nature_cnn", "resnet", "match3", "fully_connected")] = "simple"
    memory: Memory | None = None
    goal_conditioning_type: Annotated[str, one_of("hyper", "none")] = "hyper"
    deterministic: Any = False


class Extrinsic(Block):
    gamma: Share = 0.99
    strength: Number = 1.0
    network_settings: Network = Field(default_factory=Network)


class Curiosity(Extrinsic):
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
    steps: Integer = 0
    strength: Amount = 1.0
    samples_per_update: Any = 0
    num_epoch: Any = None
    batch_size: Any = None


class SelfPlay(Lenient):
    save_steps: Integer = 20000
    team_change: Integer | None = None
    swap_steps: Integer = 2000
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
    time_horizon: Any = 64
    summary_freq: Positive = 50000
    checkpoint_interval: Positive = 500000
    keep_checkpoints: Integer = 5
    even_checkpoints: bool = False
    threaded: Any = False
    framework: Any = None


class EnvSettings(Block):
    num_envs: Positive = 1
    num_areas: Positive = 1
    seed: Integer = -1
    env_path: Any = None
    env_args: Any = None
    base_port: Positive = 5005
    timeout_wait: Interval = 60
    max_lifetime_restarts: Any = None
    restarts_rate_limit_n: Any = None
    restarts_rate_limit_period_s: Any = None


class EngineSettings(Block):
    width: Positive = 84
    height: Positive = 84
    quality_level: Any = None
    time_scale: Interval = 20
    target_frame_rate: Any = None
    capture_frame_rate: Any = None
    no_graphics: bool = False
    no_graphics_monitor: Any = None


class CheckpointSettings(Block):
    run_id: Any = None
    results_dir: Any = None
    initialize_from: Any = None
    load_model: Any = None
    resume: Any = None
    force: Any = None
    train_model: Any = None
    inference: Any = None


class TorchSettings(Lenient):
    device: Any = None


class File(Block):
    behaviors: dict[str, Any] = Field(default_factory=dict)
    default_settings: dict[str, Any] | None = None
    environment_parameters: dict[str, Any] = Field(default_factory=dict)
    env_settings: EnvSettings = Field(default_factory=EnvSettings)
    engine_settings: EngineSettings = Field(default_factory=EngineSettings)
    checkpoint_settings: CheckpointSettings = Field(default_factory=CheckpointSettings)
    torch_settings: TorchSettings = Field(default_factory=TorchSettings)
    debug: Any = False


TRAINERS: dict[str, type[PPO | SAC]] = {"ppo": PPO, "sac": SAC, "poca": PPO}

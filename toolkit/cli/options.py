"""The options that several subcommands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from recall_rl.agents.learners.registry import LEARNERS


def option(text: str, metavar: str, *names: str) -> Any:
    return Option(*names, help=text, metavar=metavar, show_default=False)


def flag(name: str, text: str) -> Any:
    return Option(name, help=text, show_default=False)


def argument(text: str, metavar: str) -> Any:
    return Argument(help=text, metavar=metavar, show_default=False)


EnvArgs = Annotated[list[str] | None, option("An argument of the env. Repeatable.", "KEY=VALUE", "--env-arg")]
Wrappers = Annotated[
    list[str] | None,
    option("Wrap each env, as module:Class or 'module:Class(key=value)'. Repeatable.", "WRAPPER", "--wrapper"),
]
Behavior = Annotated[str | None, option("Which behaviour of an ML-Agents file or a Unity game to use.", "NAME")]
Model = Annotated[Path, argument("A run folder, a checkpoint or an ONNX file.", "MODEL")]
PlayEnv = Annotated[str | None, option("As for train; by default the env of the model's run.", "ENV", "--env")]
PlaySeed = Annotated[int, Option(min=0, max=2**31, metavar="N", help="For the env and for sampled actions.")]
Sample = Annotated[bool, flag("--sample", "Sample the actions instead of taking the likeliest.")]
MaxSteps = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Cut a Gymnasium env's episodes off here; by default only if they seem endless."),
]
Json = Annotated[bool, flag("--json", "Print JSON.")]
Force = Annotated[bool, flag("--force", "Replace what is at --out.")]
_ENVS = (
    "A Gymnasium id, module:Id or module:Class; a PettingZoo id or module; a Godot or Unity game, "
    "godot-editor or unity-editor. Optional if a config names one."
)
_ALGOS = f"{', '.join(LEARNERS)}, or a class as module:Class, such as stable_baselines3:PPO. By default ppo."


@dataclass
class _RunOptions:
    env: Annotated[str | None, argument(_ENVS, "ENV")] = None
    algo: Annotated[str | None, option(_ALGOS, "NAME")] = None
    core: Annotated[str | None, option("The memory: dual, linear, gru, lstm, rnn, attention or none.", "NAME")] = None
    config: Annotated[Path | None, option("A Recall config or an ML-Agents trainer file.", "FILE", "--config")] = None
    behavior: Behavior = None
    steps: Annotated[str | None, option("The total to reach, as 500000 or 5e5; by default the preset's.", "N")] = None
    init_from: Annotated[str | None, option("Start from the weights of a checkpoint or run folder.", "PATH")] = None
    checkpoint_every: Annotated[str | None, option("Steps between checkpoints; by default a tenth of all.", "N")] = None
    env_args: EnvArgs = None
    wrappers: Wrappers = None
    settings: Annotated[list[str] | None, option("Any setting of a config. Repeatable.", "KEY=VALUE", "--set")] = None
    curiosity: Annotated[float | None, option("Reward steps whose outcome is hard to predict.", "STRENGTH")] = None
    rnd: Annotated[float | None, option("Reward observations that are rare in the run.", "STRENGTH")] = None
    novelty: Annotated[float | None, option("Reward observations that are new in the episode.", "STRENGTH")] = None
    demos: Annotated[str | None, option("Demonstrations, for --gail and --cloning. Alone, it clones.", "PATH")] = None
    gail: Annotated[float | None, option("Reward steps that resemble the demonstrations.", "STRENGTH")] = None
    cloning: Annotated[float | None, option("Also learn the demonstrations' actions.", "STRENGTH")] = None
    env_workers: Annotated[int | None, option("Step the envs in this many processes.", "N")] = None
    eval_every: Annotated[str | None, option("Steps between evaluations, which keep best_model.zip.", "N")] = None
    eval_env_args: Annotated[
        list[str] | None, option("An env argument that differs in those. Repeatable.", "KEY=VALUE", "--eval-env-arg")
    ] = None


def with_run_options(command: Callable[..., int]) -> Callable[..., int]:
    """Those of `train` and `sweep`, which arrive in the command's last parameter, `**given`."""
    *own, _ = inspect.signature(command).parameters.values()
    vars(command)["__signature__"] = inspect.Signature([*own, *inspect.signature(_RunOptions).parameters.values()])
    return command

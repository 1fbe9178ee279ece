"""The options that several subcommands share."""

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


def _strength(text: str) -> Any:
    return option(text, "STRENGTH")


Env = Annotated[
    str | None,
    argument(
        "A Gymnasium id, module:Id or module:Class; a PettingZoo id or module; a Godot or Unity game, "
        "godot-editor or unity-editor. Optional if a config names one.",
        "ENV",
    ),
]
Algo = Annotated[
    str | None,
    option(f"{', '.join(LEARNERS)}, or a class as module:Class, such as stable_baselines3:PPO. Default: ppo.", "NAME"),
]
Core = Annotated[str | None, option("The memory: dual, linear, gru, lstm, rnn, attention or none.", "NAME")]
ConfigFile = Annotated[Path | None, option("A Recall config or an ML-Agents trainer file.", "FILE", "--config")]
Behavior = Annotated[str | None, option("Which behaviour of an ML-Agents file or a Unity game to use.", "NAME")]
Steps = Annotated[str | None, option("The total to reach, as 500000 or 5e5; by default the preset's budget.", "N")]
InitFrom = Annotated[str | None, option("Start from the weights of a checkpoint or run folder.", "PATH")]
CheckpointEvery = Annotated[str | None, option("Steps between checkpoints; by default a tenth of the run.", "N")]
EnvArgs = Annotated[list[str] | None, option("An argument of the env. Repeatable.", "KEY=VALUE", "--env-arg")]
Wrappers = Annotated[
    list[str] | None,
    option("Wrap each env, as module:Class or 'module:Class(key=value)'. Repeatable.", "WRAPPER", "--wrapper"),
]
EnvWorkers = Annotated[int | None, option("Step the envs in this many processes.", "N")]
EvalEvery = Annotated[str | None, option("Steps between evaluations, which keep best_model.zip.", "N")]
EvalEnvArgs = Annotated[
    list[str] | None, option("An argument of the env that differs in those. Repeatable.", "KEY=VALUE", "--eval-env-arg")
]
Settings = Annotated[list[str] | None, option("Any setting of a config. Repeatable.", "KEY=VALUE", "--set")]
Demos = Annotated[str | None, option("Demonstrations, for --gail and --cloning. Alone, it means cloning.", "PATH")]
Curiosity = Annotated[float | None, _strength("Reward steps whose outcome is hard to predict.")]
RND = Annotated[float | None, _strength("Reward observations that are rare in the run.")]
Novelty = Annotated[float | None, _strength("Reward observations that are new in the episode.")]
GAIL = Annotated[float | None, _strength("Reward steps that resemble the demonstrations.")]
Cloning = Annotated[float | None, _strength("Also learn the demonstrations' actions.")]

Model = Annotated[Path, argument("A run folder, a checkpoint or an ONNX file.", "MODEL")]
PlayEnv = Annotated[str | None, option("As for train; by default the env of the model's run.", "ENV", "--env")]
PlaySeed = Annotated[int, Option(min=0, max=2**31, metavar="N", help="For the env and for sampled actions.")]
Episodes = Annotated[int, Option(min=1, metavar="N", help="How many episodes to play.")]
Sample = Annotated[bool, flag("--sample", "Sample the actions instead of taking the likeliest.")]
MaxSteps = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Cut a Gymnasium env's episodes off here; by default only if they seem endless."),
]
Json = Annotated[bool, flag("--json", "Print JSON.")]
Force = Annotated[bool, flag("--force", "Replace what is at --out.")]

"""Every subcommand and its options. The work is done in the modules that they import."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from recall_rl.cli import options as o
from recall_rl.runs.console.output import say

# Plain help, since loading Rich's would nearly double its time.
app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 120},
)


@app.callback(invoke_without_command=True)
def recall(context: typer.Context, version: Annotated[bool, o.flag("--version", "Print the version.")] = False) -> None:
    """Train agents that have to remember. Start with: recall train Memory1D-v0"""
    if version:
        from importlib import metadata

        say(f"recall {metadata.version('recall-rl')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


@app.command()
@o.with_run_options
def train(
    seed: Annotated[int | None, o.option("By default a random one, which the run's config records.", "N")] = None,
    out: Annotated[Path | None, o.option("The run's folder; by default runs/ENV.", "DIR")] = None,
    resume: Annotated[bool, o.flag("--resume", "Continue the run at --out.")] = False,
    force: o.Force = False,
    workers: Annotated[int | None, o.option("Train PPO in this many processes, each with its own envs.", "N")] = None,
    cut_stragglers: Annotated[bool, o.flag("--cut-stragglers", "Do not wait for a slow worker's rollout.")] = False,
    env_option: Annotated[str | None, o.option("The same as the argument ENV.", "ENV", "--env")] = None,
    **given: Any,
) -> int:
    """Train an agent, with checkpoints, logs and a learning curve."""
    from recall_rl.cli.training import run_training

    if given["env"] and env_option:
        raise ValueError("Name the env once: with --env or without")
    given |= {
        "env": given["env"] or env_option,
        "seed": seed,
        "workers": workers,
        "cut_stragglers": cut_stragglers or None,
    }
    return run_training(given, out, resume, force)


@app.command("eval")
def evaluate(
    model: o.Model,
    env: o.PlayEnv = None,
    env_args: o.EnvArgs = None,
    wrappers: o.Wrappers = None,
    episodes: Annotated[int | None, typer.Option(min=1, metavar="N", help="100, or 5 with a window or GIF.")] = None,
    seed: o.PlaySeed = 0,
    sample: o.Sample = False,
    forget_every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Clear the memory every N steps, to see what it is worth.")
    ] = None,
    max_steps: o.MaxSteps = None,
    as_json: o.Json = False,
    window: Annotated[bool, o.flag("--window", "Watch the episodes.")] = False,
    gif: Annotated[Path | None, o.option("Save the episodes as an animation.", "FILE")] = None,
) -> None:
    """Score an agent on fresh episodes, or watch it."""
    from recall_rl.cli.playing import Play, run_evaluation

    play = Play(model, env, env_args, episodes or (5 if window or gif else 100), seed, sample, max_steps, wrappers)
    run_evaluation(play, forget_every, as_json, window, gif)


class _DiagnoseCommand(TyperCommand):
    def parse_args(self, context: Any, words: list[str]) -> list[str]:
        """`--html` may come without a file, which Typer has no way to say."""
        if "--html" in words and not words[words.index("--html") :][:2][-1].lower().endswith((".html", ".htm")):
            words = ["--html=" if word == "--html" else word for word in words]
        return super().parse_args(context, words)


@app.command(cls=_DiagnoseCommand)
def diagnose(
    run: Annotated[Path, o.argument("A run folder, or a checkpoint.", "RUN")],
    env: o.PlayEnv = None,
    env_args: o.EnvArgs = None,
    wrappers: o.Wrappers = None,
    seed: o.PlaySeed = 0,
    seconds: Annotated[float, typer.Option(min=1, metavar="N", help="About the most time to spend playing.")] = 40,
    as_json: o.Json = False,
    html: Annotated[
        str | None, o.option("Write a page with the curves; by default into the run.", "[FILE.html]")
    ] = None,
) -> None:
    """Say why an agent is not learning, and whether it uses its memory."""
    from recall_rl.cli.diagnosing import run_diagnosis

    run_diagnosis(run, env, env_args, seed, seconds, as_json, html, wrappers)


@app.command()
def record(
    model: o.Model,
    out: Annotated[Path, o.option("The folder for the episodes.", "DIR")],
    env: o.PlayEnv = None,
    env_args: o.EnvArgs = None,
    wrappers: o.Wrappers = None,
    episodes: Annotated[int, typer.Option(min=1, metavar="N", help="How many episodes to play.")] = 100,
    seed: o.PlaySeed = 0,
    sample: o.Sample = False,
    max_steps: o.MaxSteps = None,
    force: o.Force = False,
) -> None:
    """Record an agent's episodes as demonstrations."""
    from recall_rl.cli.playing import Play, run_recording

    run_recording(Play(model, env, env_args, episodes, seed, sample, max_steps, wrappers), out, force)


@app.command()
def export(
    model: Annotated[Path, o.argument("A run folder or a checkpoint.", "MODEL")],
    out: Annotated[Path | None, o.option("By default beside the model, named after it.", "PATH")] = None,
    target: Annotated[str, o.option("onnx, python, c, gdscript, godot, unity or tensorflow.", "NAME")] = "onnx",
    force: o.Force = False,
) -> None:
    """Write an agent as ONNX (the default), as one source file, or for Unity, Godot or TensorFlow."""
    from recall_rl.cli.playing import run_export

    run_export(model, out, target, force)


@app.command()
def inspect(
    path: Annotated[Path, o.argument("A run folder, a checkpoint, an ONNX file or demonstrations.", "PATH")],
    as_json: o.Json = False,
) -> None:
    """Say what a checkpoint or demonstration file holds."""
    from recall_rl.cli.reading import run_inspection

    run_inspection(path, as_json)


@app.command()
def plot(
    runs: Annotated[list[Path], o.argument("Run folders, or folders that hold them.", "RUNS...")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .png, .svg or .pdf file.")] = Path("curves.png"),
    metric: Annotated[str, typer.Option(metavar="NAME", help="A column of progress.csv.")] = "rollout/ep_rew_mean",
    env: Annotated[str | None, o.option("Also draw a random policy's score in this env.", "ENV", "--env")] = None,
    wrappers: o.Wrappers = None,
) -> None:
    """Draw learning curves, with intervals across seeds."""
    from recall_rl.cli.reading import run_plot

    run_plot(runs, out, metric, env, wrappers)


@app.command("config")
def show_config(
    file: Annotated[Path, o.argument("A Recall config or an ML-Agents trainer file.", "FILE")],
    behavior: o.Behavior = None,
) -> None:
    """Check a config, or translate one from ML-Agents, and print it."""
    from recall_rl.cli.reading import run_translation

    run_translation(file, behavior)


@app.command()
@o.with_run_options
def sweep(
    seeds: Annotated[str, typer.Option(metavar="SEEDS", help="A count, a range such as 10-14, or a list.")] = "3",
    vary: Annotated[list[str] | None, o.option("A setting and its values. Repeatable.", "KEY=A,B,...")] = None,
    out: Annotated[Path | None, o.option("The sweep's folder; by default sweeps/ENV.", "DIR")] = None,
    workers: Annotated[int | None, typer.Option(min=1, metavar="N", help="Runs at a time; one for each CPU.")] = None,
    ray: Annotated[str | None, o.option("Run on the Ray cluster at HOST:PORT, or auto.", "ADDRESS")] = None,
    force: Annotated[bool, o.flag("--force", "Train all runs again.")] = False,
    **given: Any,
) -> int:
    """Train each setting with each seed, locally or on Ray."""
    from recall_rl.cli.sweeping import run_sweep

    return run_sweep(given, seeds, vary or [], out, workers, ray, force)

"""`recall export`, `inspect`, `plot` and `config`, which work on files."""

import sys
from pathlib import Path
from typing import Annotated

import recall_rl
from recall_rl.cli.options import Behavior, Force, Json, Wrappers, argument, option
from recall_rl.config.layers import Config, config_text, read_config, value_text
from recall_rl.runs.console.output import notice, say, say_json, write
from recall_rl.runs.console.signals import stoppable
from recall_rl.runs.files.describing import describe
from recall_rl.runs.files.folder import find_model
from recall_rl.runs.files.progress import MEAN_RETURN


def export(
    model: Annotated[Path, argument("A run folder or a checkpoint.", "MODEL")],
    out: Annotated[Path | None, option("By default beside the model, named after it.", "PATH")] = None,
    target: Annotated[str, option("onnx, python, c, gdscript, godot, unity or tensorflow.", "NAME")] = "onnx",
    force: Force = False,
) -> None:
    path = find_model(model)
    if path.suffix.lower() == ".onnx":
        raise ValueError(f"{path} is an export already. Name the checkpoint or its run folder.")
    from recall_rl.agents.export import targets

    name = targets.name_for(path.stem, target)
    if out is None or (out.is_dir() and target != "tensorflow"):
        out = (out or path.parent) / name
    if target != "tensorflow" and not out.suffix:
        raise ValueError(f"--out must be a folder that exists or a name such as {name}, not {out}")
    check_free(out, force)
    say(*(f"Wrote {written}" for written in targets.export(recall_rl.load(path, device="cpu"), out, target)))


def check_free(out: Path, force: bool) -> None:
    if not force and out.exists() and (out.is_file() or any(out.iterdir())):
        raise FileExistsError(f"{out} exists already. Replace it with --force, or change --out.")


def inspect(
    path: Annotated[Path, argument("A run folder, a checkpoint, an ONNX file or demonstrations.", "PATH")],
    as_json: Json = False,
) -> None:
    (say_json if as_json else _say_tree)(describe(path))


def _say_tree(tree: Config, indent: str = "") -> None:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            say(f"{indent}{name}:")
            _say_tree(value, indent + "  ")
        else:
            say(f"{indent}{name}: {f'{value:.6g}' if isinstance(value, float) else value_text(value)}")


def plot(
    runs: Annotated[list[Path], argument("Run folders, or folders that hold them.", "RUNS...")],
    out: Annotated[Path, option("A .png, .svg or .pdf file.", "FILE")] = Path("curves.png"),
    metric: Annotated[str, option("A column of progress.csv.", "NAME")] = MEAN_RETURN,
    env: Annotated[str | None, option("Also draw a random policy's score in this env.", "ENV", "--env")] = None,
    wrappers: Wrappers = None,
) -> None:
    from recall_rl.runs.results import curves, groups

    found, place, random = groups.find_runs(runs), out.absolute(), None  # an env may change the working folder
    title, grouped = groups.group_runs(found)
    if env is not None:
        from recall_rl.runs.playing import random_score

        with stoppable():
            random = random_score(found[0], env, wrappers)
    curves.draw_groups(grouped, title, place, metric, random)
    say(f"Found {sum(map(len, grouped.values()))} run(s) in {len(grouped)} group(s). Plot: {out}")


def show_config(
    file: Annotated[Path, argument("A Recall config or an ML-Agents trainer file.", "FILE")], behavior: Behavior = None
) -> None:
    config, notices = read_config(file, behavior)
    for text in notices:
        notice(text)
    write(config_text(config), sys.stdout)

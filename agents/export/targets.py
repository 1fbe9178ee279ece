"""`model.export`: trace, print, check, and only then write."""

import os
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from recall_rl.agents.export import description
from recall_rl.agents.export.actor import RawActor
from recall_rl.agents.export.check import check, roll_out
from recall_rl.agents.export.engines.godot import Godot
from recall_rl.agents.export.engines.sync_script import write_sync_script
from recall_rl.agents.export.engines.unity import Unity, warn_of_unknown_operators
from recall_rl.agents.export.interface import Feed, Interface
from recall_rl.agents.export.plain import Plain
from recall_rl.agents.export.printers.c import C
from recall_rl.agents.export.printers.flat import Flat
from recall_rl.agents.export.printers.gdscript import GDScript
from recall_rl.agents.export.printers.program import Unprintable
from recall_rl.agents.export.printers.python import Python, as_function
from recall_rl.agents.export.runtime import open_session
from recall_rl.base.arguments import unknown_name
from recall_rl.base.atomic import atomic_write

if TYPE_CHECKING:
    from onnx import ModelProto

INTERFACES: dict[str, type[Interface]] = {"onnx": Plain, "unity": Unity, "godot": Godot}
INTERFACES |= {"python": Python, "c": C, "gdscript": GDScript}
# What the command adds to a model's name, for each target.
ENDINGS = {"onnx": ".onnx", "unity": "_unity.onnx", "godot": "_godot.onnx", "tensorflow": "_tensorflow"}
ENDINGS |= {"python": "_policy.py", "c": "_policy.h", "gdscript": "_policy.gd"}
# Above one, so that no axis of the batch is mistaken for one to broadcast or squeeze.
_TRACED_ROWS = 3

Run = Callable[[Feed], Feed]


def name_for(stem: str, target: str) -> str:
    if target not in ENDINGS:
        raise ValueError(unknown_name("export target", target, ENDINGS))
    return stem + ENDINGS[target]


def export(model: BaseAlgorithm, path: str | os.PathLike[str], target: str = "onnx") -> list[Path]:
    """Returns what it wrote."""
    path, suffix = Path(path), Path(name_for("model", target)).suffix
    if target == "tensorflow":
        import_module("recall_rl.agents.tensorflow.saved_model").export(model, path)
        return [path]
    if path.suffix.lower() == ".zip":
        raise ValueError(f"{path} is a checkpoint's name, and an export cannot stand in for one. Use {suffix}.")
    if path.suffix.lower() in {".onnx", ".py", ".h", ".gd"} - {suffix}:
        raise ValueError(
            f"The target {target!r} writes a {suffix} file, not {path.name}. Name the target that you want."
        )
    for package in "onnx", "onnxruntime", "onnxslim":
        description.require(package, "Export")
    from recall_rl.agents.export.graph import trace  # it imports onnx

    interface = INTERFACES[target](RawActor(model))
    rollout = roll_out(interface)
    example = {name: array[:_TRACED_ROWS] for name, array in interface.feed(rollout[1].situation).items()}
    try:
        graph = trace(interface, example)
    except Exception as error:
        raise RuntimeError(f"The policy cannot be turned into ONNX, so {path} was not written: {error}") from error
    content, run = (
        _as_source(interface, graph, path) if isinstance(interface, Flat) else _as_onnx(interface, graph, target)
    )
    try:
        check(interface, run, rollout)
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        raise RuntimeError(
            f"The export does not match torch, so {path} was not written: {error}. In a core or extractor of yours, "
            "look for Python branches on a tensor's values, NumPy, .item() and random numbers. A tiny difference is "
            "rounding in very large activations, which normalised observations avoid."
        ) from error
    if target == "unity":
        warn_of_unknown_operators({node.op_type for node in graph.graph.node})
    with atomic_write(path) as file:
        file.write(content)
    return [path, *(write_sync_script(path, target == "gdscript") if target in ("godot", "gdscript") else ())]


def _as_onnx(interface: Interface, graph: "ModelProto", target: str) -> tuple[bytes, Run]:
    actor = interface.actor
    graph.producer_name, graph.producer_version = "recall-rl", version("recall-rl")
    inputs, outputs = ([value.name for value in values] for values in (graph.graph.input, graph.graph.output))
    fields = actor.describe(
        target=target,
        inputs=inputs,
        outputs=outputs,
        channels_last=actor.channels_last,
        squashed=bool(actor.actions.squashed),
        previous_action_size=actor.previous_action_size,
    )
    graph.metadata_props.add(key=description.METADATA_KEY, value=fields)
    session = open_session(content := graph.SerializeToString())
    return content, lambda feed: dict(zip(outputs, session.run(outputs, feed), strict=True))


def _as_source(interface: Flat, graph: "ModelProto", path: Path) -> tuple[bytes, Run]:
    from recall_rl.agents.export.printers.operators import program_of  # it imports onnx

    try:
        source = interface.source(program := program_of(graph.graph), path)
    except Unprintable as error:
        classes = {type(module) for module in interface.actor.inner.modules()}
        libraries = "torch.", "recall_rl.", "stable_baselines3.", "sb3_contrib."
        own = sorted(one.__name__ for one in classes if not one.__module__.startswith(libraries))
        raise ValueError(
            f"{path} was not written, since {type(interface).__name__} source cannot hold {error}. "
            + f"Your own modules in this policy are {', '.join(own)}. " * bool(own)
            + f"Export it as ONNX, with target={'godot' if isinstance(interface, GDScript) else 'onnx'!r}."
        ) from None
    step = as_function(interface, program)
    return source.encode(), lambda feed: {"output": np.array([step(row) for row in feed["input"]])}

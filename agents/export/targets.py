"""`model.export`: trace, describe, check, and only then write."""

import os
from importlib import import_module
from importlib.metadata import version

from stable_baselines3.common.base_class import BaseAlgorithm

from recall_rl.agents.export import description
from recall_rl.agents.export.actor import Actor
from recall_rl.agents.export.check import check, roll_out
from recall_rl.agents.export.godot import Godot, write_script
from recall_rl.agents.export.interface import Interface
from recall_rl.agents.export.plain import Plain
from recall_rl.agents.export.runtime import open_session
from recall_rl.agents.export.unity import Unity, warn_of_unknown_operators
from recall_rl.base.arguments import unknown_name
from recall_rl.base.atomic import atomic_write

INTERFACES: dict[str, type[Interface]] = {"onnx": Plain, "unity": Unity, "godot": Godot}
TARGETS = (*INTERFACES, "tensorflow")
# Above one, so that no axis of the batch is mistaken for one to broadcast or squeeze.
_TRACED_ROWS = 3


def export(model: BaseAlgorithm, path: str | os.PathLike[str], target: str = "onnx") -> None:
    if target not in TARGETS:
        raise ValueError(unknown_name("export target", target, TARGETS))
    if target == "tensorflow":
        import_module("recall_rl.agents.tensorflow.saved_model").export(model, path)
        return
    if os.fspath(path).lower().endswith(".zip"):
        raise ValueError(f"{path} is a checkpoint's name, and an export cannot stand in for one. Use .onnx.")
    onnx = description.require("onnx", "Export")
    description.require("onnxruntime", "Export")
    from recall_rl.agents.export.tracing import trace  # it imports onnx

    interface = INTERFACES[target](actor := Actor(model))
    rollout = roll_out(interface)
    example = {name: array[:_TRACED_ROWS] for name, array in interface.feed(rollout[1].situation).items()}
    try:
        graph = trace(interface, example)
    except Exception as error:
        raise RuntimeError(f"The policy cannot be turned into ONNX, so {path} was not written: {error}") from error
    graph.producer_name, graph.producer_version = "recall-rl", version("recall-rl")
    inputs, outputs = ([value.name for value in values] for values in (graph.graph.input, graph.graph.output))
    fields: dict[str, object] = {
        "target": target,
        "inputs": inputs,
        "outputs": outputs,
        "channels_last": actor.channels_last,
    }
    fields |= {"squashed": bool(actor.actions.squashed), "previous_action_size": actor.layout.action_size}
    onnx.helper.set_model_props(graph, {description.METADATA_KEY: actor.describe(**fields)})
    content = graph.SerializeToString()
    try:
        session = open_session(content)
        check(interface, lambda feed: dict(zip(outputs, session.run(outputs, feed), strict=True)), rollout)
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
    if target == "godot":
        write_script(path)

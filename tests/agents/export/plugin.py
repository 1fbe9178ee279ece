"""Run the shipped GDScript without Godot: turned line by line into Python, on a model of the plugin's inference.

This tests the script's logic. gdtoolkit checks its syntax.
"""

import re
from types import SimpleNamespace

import numpy as np

from tests.agents.export.models import Session

_TO_PYTHON = [
    (r"^extends .*", ""),
    (r"^func (\w+)\((.*)\)( -> \w+)?:", lambda match: f"def {match[1]}({re.sub(r': [A-Za-z]+', '', match[2])}):"),
    (r"\bvar (\w+)(: \w+ =| :=)", r"\1 ="),
    (r"= \[\]$", "= Array()"),
    (r"= \{\}$", "= Dictionary()"),
    (r"(\w+) is (String|float|int|bool)", r"isinstance(\1, \2)"),
    (r"(\w+)\.hex_decode\(\)", r"bytes.fromhex(\1)"),
    (r"for (\w+) in (.*\.size\(\)|int\(.*\)):", r"for \1 in range(\2):"),
    (r"(\w+)\.has_method\(", r"hasattr(\1, "),
]


class Array(list):
    size, append_array = list.__len__, list.extend

    def is_empty(self):
        return not self

    def slice(self, begin):
        return Array(self[begin:])

    def resize(self, size):
        self[:] = [None] * size

    def fill(self, value):
        self[:] = [value] * len(self)


class Dictionary(dict):
    has = dict.__contains__

    def erase(self, key):
        self.pop(key, None)


class OnnxModel:
    """The plugin's ONNXModel and the C# behind it."""

    def __init__(self, path, action_space):
        self._session = Session(path)
        self.action_output_size = self._session.outputs["output"][1][1]
        kinds = {part["action_type"] for part in action_space.values()}
        total = sum(part["size"] for part in action_space.values())
        self.action_means_only = kinds == {"continuous"} and total == self.action_output_size

    def run_inference(self, obs, state_ins):
        feed = {key: np.float32([[float(value) for value in values]]) for key, values in obs.items()}
        outputs = self._session(feed | {"state_ins": np.float32([state_ins])})
        return {name: Array(outputs[name].reshape(-1).tolist()) for name in ("output", "state_outs")}


def decode(output, action_space, means_only, pick=np.argmax):
    """The Sync node's reading of `output`."""
    action, rest = {}, np.array(output)
    for key, part in action_space.items():
        mine, is_discrete = rest[: part["size"]], part["action_type"] == "discrete"
        action[key] = int(pick(mine)) if is_discrete else mine.clip(-1, 1).tolist()
        rest = rest[part["size"] * (1 if is_discrete or means_only else 2) :]
    return action


def start_game(model_path, agents, pick=np.argmax):
    """A function that makes one decision for every controller, by the script beside the model, and plays a frame."""
    model = OnnxModel(model_path, agents[0].get_action_space())
    for agent in agents:
        agent.onnx_model, agent.get_done = model, lambda agent=agent: agent.done
    sync = {
        "Array": Array,
        "Dictionary": Dictionary,
        "String": str,
        "false": False,
        "agents_inference": Array(agents),
        "_action_space_inference": [agent.get_action_space() for agent in agents],
        "_get_obs_from_agents": lambda agents: [agent.get_obs() for agent in agents],
        "_set_agent_actions": lambda actions, agents: list(map(type(agents[0]).set_action, agents, actions)),
        "_reset_agents_if_done": lambda agents: [setattr(agent, "done", False) for agent in agents],
        "_extract_action_dict": lambda *arguments: decode(*arguments, pick),
        "get_tree": lambda: SimpleNamespace(set_pause=bool),
    }
    source = model_path.with_name("recall_sync.gd").read_text()
    for pattern, replacement in _TO_PYTHON:
        source = re.sub(pattern, replacement, source, flags=re.MULTILINE)
    exec(source, sync)

    def frame():
        sync["_inference_process"]()
        for agent in agents:
            agent.physics_frame()

    return frame

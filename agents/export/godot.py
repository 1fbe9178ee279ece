"""`target="godot"`: a model for the Godot RL Agents plugin, and the script that carries its memory.

The plugin feeds each key of a dictionary as flat floats and decodes the start of `output`. So the memory leaves as
the rest of `output`, and `recall_sync.gd` passes it back under a key of its own.
"""

import os
import warnings
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch

from recall_rl.agents.export.actor import Actor
from recall_rl.agents.export.interface import Feed, Interface, Situation, Tensors
from recall_rl.base.atomic import atomic_write

SCRIPT = "recall_sync.gd"
# In a project. Its `run_inference` took one array of observations before it took a dictionary of them.
_WRAPPER = "addons/godot_rl_agents/onnx/wrapper/ONNX_wrapper.gd"
# Games keep their copy of the script, so these inputs and the layout of `output` are a stored format.
MEMORY, MASKS, CHOICES = "recall_memory", "recall_masks", "recall_choices"
_RESERVED = MEMORY, MASKS, CHOICES, "state_ins", "state_outs", "output"


class Godot(Interface):
    def __init__(self, actor: Actor) -> None:
        super().__init__(actor)
        self.refuse_offsets()
        spec = actor.actions
        if (spec.low < -1).any() or (spec.high > 1).any():
            raise ValueError(
                f"Godot's plugin clamps continuous actions to ±1, and this model's reach further: {spec.space}. "
                "Train with gymnasium.wrappers.RescaleAction(env, -1, 1), and scale them back in the game."
            )
        self.names = {key: key or "obs" for key in actor.sensors}
        for key in self.names.keys() & _RESERVED:
            raise ValueError(f"A model for Godot needs the name {key!r} itself, so no observation can have that key")
        # The script passes masks only to a model with a memory, so one that needs them gets a memory of one zero.
        self.memory_size = actor.layout.size or int(actor.requires_masks and not actor.sees_masks)
        self.takes_masks = bool(self.memory_size and spec.branches)
        self.obeys_masks = self.takes_masks or actor.sees_masks
        # The plugin expects as many unused slots as means, unless the means are the whole output.
        self.has_gaps = bool(self.memory_size or spec.branches)

    def forward(self, inputs: Tensors) -> Tensors:
        actor, spec = self.actor, self.actor.actions
        obs = {key: self._sensed(key, inputs[name]) for key, name in self.names.items()}
        state = inputs[MEMORY] if actor.layout.size else inputs[next(iter(self.names.values()))][:, :0]
        if actor.layout.action_size and spec.branches:  # the plugin may have drawn other choices than the likeliest
            state = torch.cat([state[:, : -spec.mask_size], inputs[CHOICES]], dim=1)
        step = actor(obs, state, inputs[MASKS] > 0 if self.takes_masks else None)
        values = None if step.mean is None else actor.scaled(step.mean)
        slots, first = [], 0
        for key, part in actor.parts.items():
            if part.continuous:
                slots.append(actor.part_of(key, values, None))
                slots += [0 * slots[-1]] * self.has_gaps
            else:
                slots.append(step.logits[:, first : first + part.mask_size])
                first += part.mask_size
        if self.memory_size:
            slots.append(step.state if actor.layout.size else inputs[MEMORY])
        return {"output": torch.cat(slots, dim=1), "state_outs": inputs["state_ins"]}

    def feed(self, situation: Situation) -> Feed:
        count, feed = len(situation.starts), {}
        for key, name in self.names.items():
            rows = self.to_raw(key, situation.obs[key])
            feed[name] = (np.moveaxis(rows, 1, -1) if self._is_interleaved(key) else rows).reshape(count, -1)
        if self.memory_size:
            feed[MEMORY] = situation.fresh_state if self.actor.layout.size else np.zeros((count, 1))
        if self.takes_masks:
            feed[MASKS] = situation.masks
            feed[CHOICES] = np.zeros_like(situation.masks)
            if self.actor.layout.action_size:
                feed[CHOICES] = situation.fresh_state[:, -self.actor.actions.mask_size :]
        return {name: rows.astype(np.float32) for name, rows in (feed | {"state_ins": np.ones(count)}).items()}

    def read(self, outputs: Feed) -> Feed:
        kinds: dict[str, list[np.ndarray]] = {"values": [], "logits": []}
        rest = outputs["output"]
        for part in self.actor.parts.values():
            kinds["values" if part.continuous else "logits"].append(rest[:, : part.encoded_size])
            rest = rest[:, part.encoded_size + part.continuous * self.has_gaps :]
        found = {kind: np.concatenate(columns, axis=1) for kind, columns in kinds.items() if columns}
        return found | ({"state": rest} if self.actor.layout.size else {})

    def _sensed(self, key: str, rows: torch.Tensor) -> torch.Tensor:
        shape = self.raw_shape(key)
        if self._is_interleaved(key):
            return self.from_raw(key, rows.reshape(-1, *shape[1:], shape[0]).permute(0, 3, 1, 2))
        return rows if len(shape) == 1 else self.from_raw(key, rows.reshape(-1, *shape))

    def _is_interleaved(self, key: str) -> bool:
        """As GodotVecEnv reads it: a camera declares its channels first, but keeps each pixel's together."""
        shape = self.raw_shape(key)
        return ("2d" in key or self.is_camera(key)) and len(shape) == 3 and shape[0] <= 4 < shape[2]


def write_script(model_path: str | os.PathLike[str]) -> None:
    """Beside the model. A script that is there already may have been edited, and stays."""
    path = Path(model_path).with_name(SCRIPT)
    for wrapper in (folder / _WRAPPER for folder in path.resolve().parents):
        if wrapper.is_file() and b"run_inference(obs:Array" in wrapper.read_bytes().replace(b" ", b""):
            warnings.warn(
                f"This game's plugin is too old to play the model. Replace {wrapper.parents[2]} with that folder of "
                "github.com/edbeeching/godot_rl_agents_plugin from commit 585dec7 (May 2025) on, and build again.",
                stacklevel=4,
            )
    if not path.exists():
        with atomic_write(path) as file:
            file.write((files("recall_rl.agents.export") / SCRIPT).read_bytes())

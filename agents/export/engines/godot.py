"""`target="godot"`: a model for the Godot RL Agents plugin.

The plugin feeds each key of a dictionary as flat floats and decodes the start of `output`. So the memory leaves as
the rest of `output`, and `recall_sync.gd` passes it back under a key of its own.
"""

import warnings

import numpy as np
import torch

from recall_rl.agents.export.actor import RawActor, Tensors
from recall_rl.agents.export.interface import Feed, Interface, Situation
from recall_rl.agents.networks.distribution import branch_logits

# Games keep their copy of the script, so these inputs and the layout of `output` are a stored format.
MEMORY, MASKS, CHOICES = "recall_memory", "recall_masks", "recall_choices"
_RESERVED = MEMORY, MASKS, CHOICES, "state_ins", "state_outs", "output"


class Godot(Interface):
    def __init__(self, actor: RawActor) -> None:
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
        if actor.plays_sampled:
            warnings.warn(
                "This model plays better with sampled actions. Godot's plugin samples only discrete ones, and only "
                "with Deterministic Inference off. An export with target='gdscript' samples all by itself.",
                stacklevel=4,
            )
        # The script passes masks only to a model with a memory, so one that needs them gets a memory of one zero.
        self.memory_size = actor.state_size or int(actor.needs_masks)
        self.takes_masks = bool(self.memory_size and spec.branches)
        self.obeys_masks = self.takes_masks or bool(actor.mask_keys)
        # The plugin expects as many unused slots as means, unless the means are the whole output.
        self.has_gaps = bool(self.memory_size or spec.branches)

    def forward(self, inputs: Tensors) -> Tensors:
        actor, spec = self.actor, self.actor.actions
        obs = {key: self.from_flat(key, inputs[name]) for key, name in self.names.items()}
        state = inputs[MEMORY] if actor.state_size else inputs[next(iter(self.names.values()))][:, :0]
        if actor.previous_action_size and spec.branches:  # the plugin may have drawn other choices than the likeliest
            state = torch.cat([state[:, : -spec.mask_size], inputs[CHOICES]], dim=1)
        step = actor(obs, state, inputs[MASKS] > 0 if self.takes_masks else None)
        action, slots, first = actor.act(step), [], 0
        for key, part in actor.parts.items():
            if part.continuous:
                slots.append(actor.part_of(key, action))
                slots += [0 * slots[-1]] * self.has_gaps
            else:
                slots.append(branch_logits(spec, step.logits)[:, first : first + part.mask_size])
                first += part.mask_size
        if self.memory_size:
            slots.append(action.state if actor.state_size else inputs[MEMORY])
        return {"output": torch.cat(slots, dim=1), "state_outs": inputs["state_ins"]}

    def feed(self, situation: Situation) -> Feed:
        feed = {name: self.to_flat(key, situation.obs[key]) for key, name in self.names.items()}
        if self.memory_size:
            feed[MEMORY] = situation.fresh_state if self.actor.state_size else np.zeros((len(situation.starts), 1))
        if self.takes_masks:
            feed[MASKS] = situation.masks
            feed[CHOICES] = np.zeros_like(situation.masks)
            if self.actor.previous_action_size:
                feed[CHOICES] = situation.fresh_state[:, -self.actor.actions.mask_size :]
        feed["state_ins"] = np.ones(len(situation.starts))
        return {name: rows.astype(np.float32) for name, rows in feed.items()}

    def read(self, outputs: Feed) -> Feed:
        parts = self.actor.parts.values()
        widths = [width for part in parts for width in (part.encoded_size, part.continuous * self.has_gaps)]
        *slots, memory = np.hsplit(outputs["output"], np.cumsum(widths))
        return self.by_kind(slots[::2], "branch_logits") | {"state": memory[:, : self.actor.state_size]}

    def is_interleaved(self, key: str) -> bool:
        return ("2d" in key or self.is_camera(key)) and is_interleaved(self.raw_shape(key))


def is_interleaved(shape: tuple[int, ...]) -> bool:
    """As GodotVecEnv reads an image: a camera declares its channels first, but keeps each pixel's together."""
    return len(shape) == 3 and shape[0] <= 4 < shape[2]

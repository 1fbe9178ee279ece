"""`target="onnx"`: the env's own arrays in and out, for any ONNX runtime."""

import numpy as np
import torch

from recall_rl.agents.export import description as names
from recall_rl.agents.export.actor import Tensors
from recall_rl.agents.export.interface import Feed, Interface, Situation
from recall_rl.base.spaces.actions import ActionSpec


class Plain(Interface):
    takes_float64 = True

    def forward(self, inputs: Tensors) -> Tensors:
        actor, state = self.actor, inputs[names.STATE_IN]
        obs = {key: self.from_raw(key, inputs[names.observation_name(key)]) for key in actor.sensors}
        if actor.state_size:
            state = torch.where(inputs[names.EPISODE_START][:, None], torch.zeros(()), state)
        step = actor(obs, state, inputs.get(names.MASKS))
        action = actor.act(step)
        outputs = {
            names.action_name(key): _member(part, actor.part_of(key, action)) for key, part in actor.parts.items()
        }
        outputs[names.STATE_OUT] = action.state
        outputs |= {names.MEAN: step.mean, names.STD: step.std} if actor.actions.continuous else {}
        return outputs | ({names.LOGITS: step.logits} if actor.actions.branches else {})

    def feed(self, situation: Situation) -> Feed:
        feed = {names.observation_name(key): self.to_raw(key, rows) for key, rows in situation.obs.items()}
        feed |= {names.STATE_IN: situation.state, names.EPISODE_START: situation.starts}
        return feed | ({names.MASKS: situation.masks} if self.actor.actions.branches else {})

    def read(self, outputs: Feed) -> Feed:
        found = {name: outputs[name] for name in (names.MEAN, names.STD, names.LOGITS) if name in outputs}
        parts = self.actor.parts.items()
        columns = (ActionSpec(one.space, is_part=True).from_env(outputs[names.action_name(key)]) for key, one in parts)
        return found | self.by_kind(columns) | {"state": outputs[names.STATE_OUT]}


def _member(part: ActionSpec, columns: torch.Tensor) -> torch.Tensor:
    """[B, width] as [B, *shape] members of the part's space."""
    start = np.reshape(getattr(part.space, "start", 0), -1)
    if start.any():
        columns = columns + torch.from_numpy(start.astype(np.int64))
    columns = columns.to(torch.from_numpy(np.zeros(0, part.space.dtype)).dtype)
    if columns.dtype == torch.float64:  # a bound rounded to float32 may lie outside the space
        columns = columns.maximum(torch.tensor(part.low)).minimum(torch.tensor(part.high))
    return columns if len(part.shape) == 1 else columns.reshape(-1, *part.shape)

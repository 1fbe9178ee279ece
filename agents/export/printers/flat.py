"""What the source files share: one row of numbers in, and one out."""

from importlib.resources import files
from pathlib import Path
from string import Template

import numpy as np
import torch

from recall_rl.agents.export.actor import RawActor, Tensors
from recall_rl.agents.export.interface import Feed, Interface, Situation
from recall_rl.agents.export.printers.program import Program
from recall_rl.base.spaces.actions import ActionSpec


class Flat(Interface):
    """The input is the observation's parts, the masks, the noise and the state, side by side.

    The noise is a normal number for each continuous value and a Gumbel one for each choice; zeros give the likeliest
    action. The output is the action's parts, in the env's units and the space's order, and then the next state.
    """

    def __init__(self, actor: RawActor) -> None:
        super().__init__(actor)
        spec = actor.actions
        self.sizes = {key: int(np.prod(sensor.shape)) for key, sensor in actor.sensors.items()}
        self.widths = [sum(self.sizes.values()), spec.mask_size, spec.continuous, actor.logit_size, actor.state_size]

    def forward(self, inputs: Tensors) -> Tensors:
        actor, rows = self.actor, inputs["input"]
        seen, *others = rows.split(self.widths, dim=1)
        masks, normal, gumbel, state = (columns.float() for columns in others)
        obs = {}
        for key, columns in zip(self.sizes, seen.split(list(self.sizes.values()), dim=1), strict=True):
            obs[key] = self.from_flat(key, columns if actor.sensors[key].dtype == np.float64 else columns.float())
        action = actor.act(actor(obs, state, masks > 0 if actor.actions.branches else None), normal, gumbel)
        parts = [actor.part_of(key, action).float() + _start(part) for key, part in actor.parts.items()]
        return {"output": torch.cat(parts + [action.state] * bool(actor.state_size), dim=1)}

    def feed(self, situation: Situation) -> Feed:
        noise = np.zeros((len(situation.masks), sum(self.widths[2:4])))
        obs = [self.to_flat(key, rows) for key, rows in situation.obs.items()]
        columns = [*obs, situation.masks, noise, situation.fresh_state]
        return {"input": np.hstack(columns).astype(np.float64 if self.takes_float64 else np.float32)}

    def read(self, outputs: Feed) -> Feed:
        parts = self.actor.parts.values()
        *columns, state = np.hsplit(outputs["output"], np.cumsum([part.width for part in parts]))
        actions = (own - _start(part).numpy() for own, part in zip(columns, parts, strict=True))
        return self.by_kind(actions) | {"state": state}

    def source(self, program: Program, path: Path) -> str:
        """The text of the file."""
        raise NotImplementedError

    def fill(self, template: str, **fields: object) -> str:
        """One of the files in templates/, with `fields` and the sizes put in."""
        actor, spec = self.actor, self.actor.actions
        sizes = {"observation_size": self.widths[0], "action_size": spec.width, "mask_size": spec.mask_size}
        sizes |= {"logit_size": actor.logit_size}
        sizes |= {"continuous": spec.continuous, "state_size": actor.state_size, "input_size": sum(self.widths)}
        text = (files(__package__) / "templates" / template).read_text(encoding="utf-8")
        flags = {"needs_masks": int(actor.needs_masks), "deterministic": int(not actor.plays_sampled)}
        return Template(text).substitute(sizes | flags | fields)


def _start(part: ActionSpec) -> torch.Tensor:
    return torch.tensor(np.reshape(getattr(part.space, "start", 0), -1), dtype=torch.float32)

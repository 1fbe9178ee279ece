"""Gradient steps that move an actor towards demonstrated actions."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from gymnasium import spaces

from recall_rl.agents.acting.actor import Actor, Sequences, unroll
from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.networks.trunk import as_tensors
from recall_rl.base.arrays import Rows, map_arrays
from recall_rl.base.normalizer import Normalizer
from recall_rl.base.peers import ALONE, Peers
from recall_rl.base.pieces import Pieces
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.wrappers.rewards.demonstrations import LONGEST_HISTORY, Demonstrations

DEFAULT_WINDOW = 64
MAX_GRAD_NORM = 1.0


class Cloner:
    """Has an Adam of its own for `parameters`, so that cloning leaves the learner's moments alone.

    Of `settings` it reads `sequence_length`, `use_masking` and `use_kernels`, if they are there.
    """

    def __init__(self, demos: Demonstrations, parameters: Iterable[torch.Tensor], settings: object) -> None:
        self.demos, self.optimizer, self._settings = demos, torch.optim.Adam(parameters), settings

    def teach(
        self, actor: Actor, rates: Sequence[float], batch_size: int, normalize: Normalizer | None, peers: Peers = ALONE
    ) -> float:
        """One step at each learning rate. Returns the mean loss."""
        step, total = ClippedStep(self.optimizer, getattr(self._settings, "use_kernels", True)), 0.0
        assert isinstance(actor, torch.nn.Module)
        modes = {module: module.training for module in actor.modules()}
        actor.train()
        try:
            for rate in rates:
                self.optimizer.param_groups[0]["lr"] = rate
                self.optimizer.zero_grad()
                loss = cloning_loss(actor, *self._draw(actor, batch_size, normalize))
                loss.backward()
                peers.sum_gradients(step.parameters, 1 / peers.count)
                step(MAX_GRAD_NORM)
                total += loss.item()
        finally:
            self.optimizer.zero_grad()
            for module, was_training in modes.items():
                module.training = was_training
        return total / max(1, len(rates))

    def _draw(self, actor: Actor, batch_size: int, normalize: Normalizer | None) -> tuple[Sequences, np.ndarray]:
        """Windows drawn so that every step is as likely, each after the earlier part of its episode; and their rows."""
        remembers = actor.state_size > 0
        length = (getattr(self._settings, "sequence_length", None) or DEFAULT_WINDOW) if remembers else 1
        episodes, starts, sizes = self.demos.draw(length, batch_size)
        history = np.minimum(starts, LONGEST_HISTORY * remembers)
        batch, pieces = self.demos.read(episodes, starts - history, history + sizes), Pieces(history + sizes)
        owners = pieces.order[pieces.owners]

        def packed(name: str) -> Rows:
            return map_arrays(lambda array: array[owners, pieces.steps], batch[name])

        masks = packed("action_masks") if "action_masks" in batch else None
        sequences = Sequences(
            pieces,
            packed("obs") if normalize is None else normalize(packed("obs")),
            actor.actions.from_env(packed("actions")),
            None if masks is None or masks.all() or not getattr(self._settings, "use_masking", True) else masks,
        )
        return sequences, np.flatnonzero(pieces.steps >= history[owners])


def cloning_loss(actor: Actor, sequences: Sequences, counted: np.ndarray) -> torch.Tensor:
    """The mean cross-entropy of the branches, plus the mean squared error of sampled values on a scale of ±1.

    Only the `counted` rows count; the others fill the memory. A likelihood for the values would drive their spread to
    zero on a deterministic expert, and end exploration.
    """
    spec, distribution = actor.actions, unroll(actor, sequences)
    actions = as_tensors(sequences.actions, distribution.outputs.device)
    values = actions[:, : spec.continuous]
    errors = sum(-one / len(spec.branches) for one in distribution.choice_log_probs(actions))
    if spec.continuous and spec.squashed:
        noise = torch.randn_like(distribution.mean) * distribution.log_std.exp()  # fresh for each row, even with gSDE
        errors = errors + (distribution.squash(distribution.mean + noise) - values).square().mean(dim=1)
    elif spec.continuous:
        squares = (distribution.mean - values).square() + (2 * distribution.log_std).exp()
        errors = errors + (squares / values.new_tensor(spec.radius**2)).mean(dim=1)
    return torch.as_tensor(errors)[counted].mean()


def check_normalizer(normalizer: Normalizer | None, observation_space: spaces.Space) -> None:
    """Demonstrations are raw, so it must be able to turn them into what the policy sees."""
    shapes = {key: sensor.shape for key, sensor in ObservationSpec(observation_space).sensors.items()}
    if normalizer is not None and any(shapes.get(key) != mean.shape for key, mean in normalizer.means.items()):
        raise ValueError(
            "A wrapper outside VecNormalize, such as VecFrameStack, changes the observations, so raw demonstrations "
            "cannot be matched with what the policy sees. Put that wrapper inside VecNormalize."
        )

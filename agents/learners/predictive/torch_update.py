"""Soft actor-critic over single beliefs, in torch: the reference for the kernels, and the path for all else."""

import math

import numpy as np
import torch
from torch import nn

from recall_rl.agents.acting.actor import ActorPolicy
from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.learners.predictive.acting import TorchReader
from recall_rl.agents.learners.predictive.networks import Networks, value_of
from recall_rl.agents.networks.trunk import as_tensors
from recall_rl.base.protocols import ComputePath

REWARD_SHARE = 0.2  # a critic counts in units of five usual rewards
BARRIER = 0.001  # on the mean log-probability of the choices, so that none is ever lost


class TorchUpdate:
    """Takes and returns arrays. A critic reads the belief, the action's values and the predictor's hidden layer.

    It learns only what the predicted reward leaves of an action's value.
    """

    def __init__(self, networks: Networks, steps: list[ClippedStep], reason: str) -> None:
        """`steps` are the actor's and the critics'."""
        self._networks, self.steps, self.path = networks, steps, ComputePath("torch", reason)
        self.policy, self.reader = ActorPolicy(networks.explorer), TorchReader(networks.explorer.memory)
        self._spec = networks.explorer.memory.choices

    @torch.no_grad()
    def critic_inputs(self, beliefs: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """And the predicted reward, for encoded actions."""
        inputs, rewards = self._predict(*self._tensors(beliefs, actions))
        return inputs.cpu().numpy(), rewards.cpu().numpy()

    @torch.no_grad()
    def next_values(self, beliefs: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """The lower of the target critics', of the actor's own actions."""
        seen, allowed = self._tensors(beliefs, masks)
        actions, _ = self._networks.explorer.distribution(seen, allowed).relax()
        return self._values(self._networks.targets, seen, actions).amin(dim=0).cpu().numpy()

    def train_critics(self, inputs: np.ndarray, actions: np.ndarray, targets: np.ndarray) -> float:
        seen, taken, wanted = self._tensors(inputs, actions, targets)
        values = value_of(torch.stack([critic(seen) for critic in self._networks.critics]), taken, self._spec)
        return _descend((values - wanted).square().mean(), self.steps[1])

    def train_actor(
        self, beliefs: np.ndarray, masks: np.ndarray | None, ent_coefs: np.ndarray, taken: np.ndarray, pulls: np.ndarray
    ) -> np.ndarray:
        """`pulls` hold each column of an action near the one `taken`. Returns each part's mean entropy."""
        seen, allowed, logged, weights = self._tensors(beliefs, masks, taken, pulls)
        distribution = self._networks.explorer.distribution(seen, allowed)
        actions, entropies = distribution.relax()  # sampled values, and each choice's probability
        values = self._values(self._networks.critics, seen, actions)
        penalties = (actions - logged).square() @ weights + BARRIER * distribution.barrier()
        _descend((penalties - values.mean(dim=0) - entropies @ entropies.new_tensor(ent_coefs)).mean(), self.steps[0])
        return entropies.detach().mean(dim=0).cpu().numpy()

    def _values(self, critics: nn.ModuleList, beliefs: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """[critics, rows]."""
        inputs, rewards = self._predict(beliefs, actions)
        values = value_of(torch.stack([critic(inputs) for critic in critics]), actions, self._spec)
        return rewards + values

    def _predict(self, beliefs: torch.Tensor, actions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        known = torch.cat([beliefs, actions[:, : self._spec.continuous]], dim=1)
        hidden = self._networks.predictor.hidden(known)
        rewards = value_of(
            self._networks.predictor.reward(hidden) + self._networks.actor.memory.scores(beliefs), actions, self._spec
        )
        return torch.cat([known, hidden], dim=1), REWARD_SHARE * rewards

    def _tensors(self, *arrays: np.ndarray | None) -> list[torch.Tensor]:
        return [as_tensors(array, self._networks.explorer.memory.usual_change.device) for array in arrays]


def _descend(loss: torch.Tensor, step: ClippedStep) -> float:
    step.clear_gradients()
    loss.backward(inputs=[tensor for tensor in step.parameters if tensor.requires_grad])
    step(math.inf)
    return loss.item()

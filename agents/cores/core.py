"""The interface of a memory core."""

import torch
from torch import nn


class Core(nn.Module):
    """Subclass this for a memory of your own, and pass the class as `core`.

    Set `state_size` in the constructor. A state of all zeros must mean a fresh episode. Further arguments of your
    constructor come from the policy's `core_kwargs`. `recall_rl.check_core` tests a core.

    :param input_size: Features per step.
    :param memory_size: Outputs per step.
    :param memory_horizon: How many steps it should start out able to hold.
    """

    state_size: int

    def __init__(self, input_size: int, memory_size: int, memory_horizon: int) -> None:
        super().__init__()
        self.input_size = input_size
        self.memory_size = memory_size
        self.memory_horizon = memory_horizon

    def forward(
        self, inputs: torch.Tensor, state: torch.Tensor, starts: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Outputs [T, B, memory_size] and the last state, from inputs [T, B, input_size] and state [B, state_size].

        Where the bool `starts[t, b]` is set, step t begins from a zero state.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(inputs, state, starts)")

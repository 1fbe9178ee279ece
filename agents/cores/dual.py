"""A core that stores beside a core that computes."""

import torch
from torch import nn

from recall_rl.agents.cores.core import Core
from recall_rl.agents.cores.linear import LinearRecurrence
from recall_rl.agents.cores.recurrent import gru, input_spread
from recall_rl.base.arguments import check_integer

SMALLEST_DUAL = 4
GRU_HORIZON = 32  # a GRU that starts out slower learns to compute more slowly


class Dual(Core):
    """The output is three parts side by side: a linear core on the input, a GRU on one ReLU layer of the input, and
    that layer itself. The last two each take a quarter of the width, or from 256 up 64 or a sixth.
    """

    def __init__(self, input_size: int, memory_size: int, memory_horizon: int) -> None:
        super().__init__(input_size, check_integer("memory_size", memory_size, SMALLEST_DUAL), memory_horizon)
        part = min(memory_size // 4, max(64, memory_size // 6))
        self.stores = LinearRecurrence(input_size, memory_size - 2 * part, memory_horizon)
        layer = nn.Linear(input_size, part)
        nn.init.normal_(layer.weight, std=input_spread(input_size))
        nn.init.zeros_(layer.bias)
        self.sees = nn.Sequential(layer, nn.ReLU())
        self.computes = gru(part, part, min(memory_horizon, GRU_HORIZON))
        self.state_size = self.stores.state_size + self.computes.state_size

    def forward(
        self, inputs: torch.Tensor, state: torch.Tensor, starts: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        seen, states = self.sees(inputs), state.split([self.stores.state_size, self.computes.state_size], dim=1)
        stored, first = self.stores(inputs, states[0], starts)
        computed, second = self.computes(seen, states[1], starts)
        return torch.cat([stored, computed, seen], dim=2), torch.cat([first, second], dim=1)

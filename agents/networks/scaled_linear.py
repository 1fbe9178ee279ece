"""An actor's last layer, for actions in any units."""

import numpy as np
import torch
from torch import nn


class ScaledLinear(nn.Linear):
    """`layer`'s outputs times a fixed `radius`, plus a fixed `centre`. Outputs beyond their length are left alone.

    Adam moves each weight by about the learning rate. Here that is the same share of every action's range.
    """

    radius: torch.Tensor
    centre: torch.Tensor

    def __init__(self, layer: nn.Linear, radius: np.ndarray, centre: np.ndarray) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")  # which draws no random numbers
        self.weight, self.bias, others = layer.weight, layer.bias, (0, layer.out_features - len(radius))
        self.register_buffer("radius", torch.from_numpy(np.pad(radius, others, constant_values=1)))
        self.register_buffer("centre", torch.from_numpy(np.pad(centre, others)))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input) * self.radius + self.centre

"""A gated linear recurrence: moving averages, some slow and some turning, whose gates read only the input."""

import math

import torch
from torch import nn

from recall_rl.agents.cores.core import Core
from recall_rl.agents.cores.recurrent import HORIZONS_HELD, input_spread

TURNING_SHARE = 0.625
TURNING_GAIN = 0.35
SHORTEST_TIME, MIDDLE_TIME = 0.1, 128  # half of the averages lie between these, however long the horizon


class LinearRecurrence(Core):
    """Units come in pairs, each a point in the plane. At every step a pair turns by its own fixed angle, and then
    moves towards a projection of the input by the share that its gate allows.

    Pairs that do not turn hold a value for up to several horizons. Those that do are a running Fourier transform, from
    which one linear layer can read what was seen a given number of steps ago.

    The state is every pair's first unit, then every second unit, and then a 1 once the episode has begun. The
    projection has an extra input that is 1 on an episode's first step.
    """

    constants: torch.Tensor  # [3, pairs]: the cosine and sine of the angle, and the gain on the input

    def __init__(self, input_size: int, memory_size: int, memory_horizon: int) -> None:
        super().__init__(input_size, memory_size, memory_horizon)
        self.pairs = -(-memory_size // 2)
        self.state_size = 2 * self.pairs + 1
        self.projection = nn.Linear(input_size + 1, 3 * self.pairs)  # first units, second units, gates
        self._initialize()

    def forward(
        self, inputs: torch.Tensor, state: torch.Tensor, starts: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        first, second, begun = state.masked_fill(starts[0, :, None], 0).split([self.pairs, self.pairs, 1], dim=1)
        fresh = torch.cat([1 - begun[None], starts[1:, :, None].float()]) if len(inputs) > 1 else 1 - begun[None]
        to_first, to_second, gates = self.projection(torch.cat([inputs, fresh], dim=2)).split(self.pairs, dim=2)
        cos, sin, gain = self.constants[0], self.constants[1], self.constants[2]
        write = gates.sigmoid()
        keep = (1 - write).masked_fill(starts[..., None], 0)
        terms = keep * cos, keep * sin, write * gain * to_first, write * gain * to_second
        firsts, seconds = _scan(first, second, *terms)
        outputs = torch.cat([firsts, seconds], dim=2)[..., : self.memory_size].tanh()
        return outputs, torch.cat([firsts[-1], seconds[-1], torch.ones_like(begun)], dim=1)

    @torch.no_grad()
    def prefer_first_inputs(self, count: int) -> None:
        """Have half of the averages, and most turning pairs, start as if there were only the first `count` inputs.

        The rest are the previous action, which in many tasks is only noise.
        """
        weight, index = self.projection.weight.view(3, self.pairs, -1), torch.arange(self.pairs)
        ignores_rest = index % 4 < 2 + (index >= self.pairs - int(self.pairs * TURNING_SHARE))
        weight[:, ignores_rest, :count] *= input_spread(count) / input_spread(self.input_size)
        weight[:, ignores_rest, count:-1] = 0

    @torch.no_grad()
    def _initialize(self) -> None:
        horizon, turning = self.memory_horizon, int(self.pairs * TURNING_SHARE)
        still = self.pairs - turning
        slow = -(-still // 2)
        # Evenly spaced angles tell apart about as many steps as there are angles, so they hold no longer than that.
        span, middle = min(horizon, turning) / 2, math.log10(min(horizon, MIDDLE_TIME))
        times = torch.cat(
            [
                torch.logspace(math.log10(HORIZONS_HELD * horizon), middle, slow),
                torch.logspace(math.log10(SHORTEST_TIME), middle, still - slow),
                torch.full((turning,), span),
            ]
        )
        angles = torch.cat([torch.zeros(still), (torch.arange(turning) + 0.5) * math.pi / max(turning, 1)])
        # Averaging shrinks an input that varies, and this gain undoes some of that. A steady one cancels as it turns.
        gains = torch.cat([torch.ones(still), torch.full((turning,), TURNING_GAIN * math.sqrt(2 * span + 1))])
        self.register_buffer("constants", torch.stack([angles.cos(), angles.sin(), gains]))

        weight, bias = self.projection.weight.view(3, self.pairs, -1), self.projection.bias.view(3, self.pairs)
        weight.normal_(std=input_spread(self.input_size))
        weight[2, still:] = 0  # a gate that varies would blur the transform
        bias.zero_()
        bias[2] = -times.log()  # it writes 1 / (time + 1) of the input
        # Every other slow average starts from its first input instead of from zero.
        weight[:, :, -1] = 0
        weight[2, :slow:2, -1] = times[:slow:2].log() + 2


def _scan(first: torch.Tensor, second: torch.Tensor, *terms: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """z[t] = a[t] z[t - 1] + b[t] for complex numbers in two parts, in log2(T) rounds that each double the reach."""
    a_real, a_imaginary, b_real, b_imaginary = terms
    reach = 1
    while reach < len(a_real):
        real, imaginary = a_real[reach:], a_imaginary[reach:]
        a, b = (a_real[:-reach], a_imaginary[:-reach]), (b_real[:-reach], b_imaginary[:-reach])
        b_real = torch.cat([b_real[:reach], b_real[reach:] + real * b[0] - imaginary * b[1]])
        b_imaginary = torch.cat([b_imaginary[:reach], b_imaginary[reach:] + real * b[1] + imaginary * b[0]])
        a_real = torch.cat([a_real[:reach], real * a[0] - imaginary * a[1]])
        a_imaginary = torch.cat([a_imaginary[:reach], real * a[1] + imaginary * a[0]])
        reach *= 2
    return b_real + a_real * first - a_imaginary * second, b_imaginary + a_real * second + a_imaginary * first

"""Torch's GRU in NumPy. On a few long rows, as a discriminator reads them, torch's own is several times slower."""

from typing import Any

import numpy as np
import torch
from torch import nn

HALF, ONE = np.float32(0.5), np.float32(1)


def run_gru(gru: nn.GRU, inputs: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    """The states [B, L, size] after each of `inputs` [B, L, width], from `state` [B, size]."""
    if not inputs.is_cpu:
        return gru(inputs, state[None])[0]
    input_weight, weight, input_bias, bias = gru.parameters()
    projected = nn.functional.linear(inputs.transpose(0, 1), input_weight, input_bias)
    return _Recurrence.apply(projected, state, weight, bias).transpose(0, 1)


def step_gru(projected: np.ndarray, state: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, ...]:
    """From the input's share of the three gates [B, 3 * size]: the next state, and what its gradient needs."""
    size, recurrent = state.shape[1], state.dot(weight.T) + bias
    gates = np.tanh((projected + recurrent)[:, : 2 * size] * HALF) * HALF + HALF  # a sigmoid that cannot overflow
    recalled = recurrent[:, 2 * size :]
    candidate = np.tanh(projected[:, 2 * size :] + gates[:, :size] * recalled)
    return candidate + gates[:, size:] * (state - candidate), gates, recalled, candidate


class _Recurrence(torch.autograd.Function):
    """Time is the first axis."""

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
        projected, first, weight, bias = (tensor.detach().numpy() for tensor in tensors)
        steps, state = [], first
        for row in projected:
            steps.append(step_gru(row, state, weight, bias))
            state = steps[-1][0]
        ctx.first, ctx.steps, ctx.weight = first, steps, weight
        return torch.from_numpy(np.array([step[0] for step in steps]))

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        states, gates, recalled, candidate = map(np.array, zip(*ctx.steps, strict=True))
        before, (reset, keep) = np.concatenate([ctx.first[None], states[:-1]]), np.split(gates, 2, axis=2)
        # The slopes of a state with respect to each gate's sum, [L, B, 3, size].
        to_candidate = (ONE - keep) * (ONE - candidate**2)
        to_reset, to_keep = to_candidate * recalled * reset * (ONE - reset), (before - candidate) * keep * (ONE - keep)
        d_recurrent = np.stack([to_reset, to_keep, to_candidate * reset], axis=2)
        flat, d_states, carried = d_recurrent.reshape(*states.shape[:2], -1), d_outputs[0].numpy().copy(), 0
        for time in reversed(range(len(states))):
            d_states[time] += carried
            d_recurrent[time] *= d_states[time, :, None]
            carried = d_states[time] * keep[time] + flat[time].dot(ctx.weight)
        d_weight, d_bias = np.tensordot(flat, before, ([0, 1], [0, 1])), flat.sum(axis=(0, 1))
        d_recurrent[:, :, 2] = d_states * to_candidate  # now the input's share, which no reset gate scales
        return torch.from_numpy(flat), None, torch.from_numpy(d_weight), torch.from_numpy(d_bias)

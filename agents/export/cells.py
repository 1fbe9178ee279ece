"""Torch's recurrent layers as matrix products and gates.

Unity has no GRU or RNN operator, and for a single step the fused ones are no faster.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recall_rl.agents.cores.recurrent import Recurrence, is_ordinary

# What nn.LSTM, nn.GRU and nn.RNN call, and their `mode`.
FUSED = {torch.lstm: "LSTM", torch.gru: "GRU", torch.rnn_tanh: "RNN_TANH", torch.rnn_relu: "RNN_RELU"}


class SingleStep(Recurrence):
    """For one step from a state that has been cleared already, which spares its graph all reshaping."""

    def forward(self, inputs: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        parts = state.split(self.memory_size, 1) if self.state_size > self.memory_size else [state]
        output, parts = _step(self.rnn.mode, self.rnn.all_weights, inputs.flatten(0, 1), parts)
        return output[None], torch.cat(parts, dim=1)


def use_single_steps(root: nn.Module) -> None:
    for parent in list(root.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is Recurrence and is_ordinary(child.rnn):
                parent.register_module(name, SingleStep(child.rnn))


def unroll(mode: str, inputs: Tensor, hidden: Tensor, weights: list[Tensor], *options: int) -> tuple | None:
    """One of `FUSED`, with its arguments. None for packed sequences, two directions and projections."""
    has_biases, layers, *_, batch_first = options
    count, halves, time = 2 + 2 * (has_biases is True), hidden if mode == "LSTM" else [hidden], int(batch_first)
    if not isinstance(has_biases, bool) or len(weights) != layers * count:
        return None
    by_layer = [weights[first : first + count] for first in range(0, len(weights), count)]
    outputs, parts = [], [half[layer] for layer in range(layers) for half in halves]
    for step in range(inputs.shape[time]):
        output, parts = _step(mode, by_layer, inputs.select(time, step), parts)
        outputs.append(output)
    count = 2 if mode == "LSTM" else 1
    return torch.stack(outputs, time), *(torch.stack(parts[half::count]) for half in range(count))


def _step(mode: str, layers: Sequence, inputs: Tensor, parts: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Every tensor is [B, width]. `parts` is each layer's h, and then any c, layer after layer."""
    before, after = iter(parts), list[Tensor]()
    for weight_ih, weight_hh, *biases in layers:
        hidden, size = next(before), int(weight_hh.shape[1])
        seen = nn.functional.linear(inputs, weight_ih, *biases[:1])
        held = nn.functional.linear(hidden, weight_hh, *biases[1:])
        if mode == "LSTM":
            write, keep, candidate, read = (seen + held).split(size, dim=1)
            cell = keep.sigmoid() * next(before) + write.sigmoid() * candidate.tanh()
            inputs = read.sigmoid() * cell.tanh()
        elif mode == "GRU":
            (seen_gates, seen), (held_gates, held) = (sums.split([2 * size, size], dim=1) for sums in (seen, held))
            reset, keep = (seen_gates + held_gates).sigmoid().split(size, dim=1)
            candidate = (seen + reset * held).tanh()
            inputs = candidate + keep * (hidden - candidate)
        else:
            inputs = (seen + held).tanh() if mode == "RNN_TANH" else (seen + held).relu()
        after += [inputs, cell] if mode == "LSTM" else [inputs]
    return inputs, after

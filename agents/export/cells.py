"""Torch's recurrent modules as matrix products and gates.

Unity has no GRU or RNN operator, and for a single step the fused ones are no faster.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

from recall_rl.agents.cores.recurrent import Recurrence


def spell_out(root: nn.Module) -> None:
    """Give each plain LSTM, GRU and RNN under `root` a forward pass of basic operators. This edits the modules."""
    for module in root.modules():
        if _is_plain(module):
            module.forward = partial(_unroll, module)
        elif type(module) is Recurrence and _is_plain(module.rnn):
            module.forward = partial(_advance, module.rnn)  # type: ignore[method-assign]


def _is_plain(module: Any) -> bool:
    return type(module) in (nn.LSTM, nn.GRU, nn.RNN) and not (module.bidirectional or module.proj_size)


def _advance(rnn: Any, inputs: torch.Tensor, state: torch.Tensor, starts: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """`Recurrence.forward` for one step from a cleared state, without its reshaping."""
    count = rnn.num_layers * (2 if isinstance(rnn, nn.LSTM) else 1)
    output, parts = _step(rnn, inputs.flatten(0, 1), list(state.split(rnn.hidden_size, 1)) if count > 1 else [state])
    return output[None], torch.cat(parts, dim=1)


def _unroll(rnn: Any, input: torch.Tensor, hx: Any = None) -> tuple[torch.Tensor, Any]:
    """The module's own `forward`, with torch's names for the arguments."""
    time, count = int(rnn.batch_first), 2 if isinstance(rnn, nn.LSTM) else 1
    if hx is None:
        parts = [input.new_zeros(input.shape[1 - time], rnn.hidden_size)] * (rnn.num_layers * count)
    else:
        parts = [half[layer] for layer in range(rnn.num_layers) for half in (hx if count == 2 else [hx])]
    outputs = []
    for step in range(input.shape[time]):
        output, parts = _step(rnn, input.select(time, step), parts)
        outputs.append(output)
    last = tuple(torch.stack(parts[half::count]) for half in range(count))
    return torch.stack(outputs, time), last if count == 2 else last[0]


def _step(rnn: Any, inputs: torch.Tensor, parts: list[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Every tensor is [B, width]. `parts` is each layer's h, and then any c, layer after layer."""
    before, after, size = iter(parts), [], rnn.hidden_size
    for weight_ih, weight_hh, *biases in rnn.all_weights:
        hidden = next(before)
        seen = nn.functional.linear(inputs, weight_ih, *biases[:1])
        held = nn.functional.linear(hidden, weight_hh, *biases[1:])
        if isinstance(rnn, nn.LSTM):
            write, keep, candidate, read = (seen + held).split(size, dim=1)
            cell = keep.sigmoid() * next(before) + write.sigmoid() * candidate.tanh()
            inputs = read.sigmoid() * cell.tanh()
            after += [inputs, cell]
        elif isinstance(rnn, nn.GRU):
            (seen_gates, seen), (held_gates, held) = (sums.split([2 * size, size], dim=1) for sums in (seen, held))
            reset, keep = (seen_gates + held_gates).sigmoid().split(size, dim=1)
            candidate = (seen + reset * held).tanh()
            inputs = candidate + keep * (hidden - candidate)
            after.append(inputs)
        else:
            inputs = (seen + held).tanh() if rnn.nonlinearity == "tanh" else (seen + held).relu()
            after.append(inputs)
    return inputs, after

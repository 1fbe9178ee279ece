"""Torch's LSTM, GRU and tanh RNN as cores."""

import math
from itertools import pairwise

import torch
from torch import nn

from recall_rl.agents.cores.core import Core

# The slowest unit starts out holding its value for this many horizons.
HORIZONS_HELD = 4


class Recurrence(Core):
    """Around a torch module of any depth. The state is each layer's h, and then any c, layer after layer."""

    def __init__(self, module: nn.RNNBase, memory_horizon: int = 1) -> None:
        super().__init__(module.input_size, module.hidden_size, memory_horizon)
        self.rnn = module
        self._parts = 2 if isinstance(module, nn.LSTM) else 1
        self.state_size = module.num_layers * self._parts * module.hidden_size

    def forward(
        self, inputs: torch.Tensor, state: torch.Tensor, starts: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # [parts, layers, B, memory_size]
        hidden = state.reshape(len(state), self.rnn.num_layers, self._parts, self.memory_size).permute(2, 1, 0, 3)
        # One fused call for each stretch in which no episode starts.
        cuts = (starts[1:].any(dim=1).nonzero()[:, 0] + 1).tolist() if len(inputs) > 1 else []
        outputs = []
        for first, end in pairwise([0, *cuts, len(inputs)]):
            hidden = hidden.masked_fill(starts[first, :, None], 0).contiguous()
            output, last = self.rnn(inputs[first:end], hidden.unbind() if self._parts == 2 else hidden[0])
            hidden = torch.stack(last) if self._parts == 2 else last[None]
            outputs.append(output)
        return torch.cat(outputs), hidden.permute(2, 1, 0, 3).flatten(1)


def is_ordinary(module: nn.RNNBase) -> bool:
    """Whether it is one of torch's three, with tanh, running one way over [time, batch] with no projection."""
    unusual = module.bidirectional or module.batch_first or module.proj_size or module.mode == "RNN_RELU"
    return type(module) in (nn.LSTM, nn.GRU, nn.RNN) and not unusual


def lstm(input_size: int, memory_size: int, memory_horizon: int) -> Core:
    return _gated(nn.LSTM(input_size, memory_size), memory_horizon)


def gru(input_size: int, memory_size: int, memory_horizon: int) -> Core:
    return _gated(nn.GRU(input_size, memory_size), memory_horizon)


def rnn(input_size: int, memory_size: int, memory_horizon: int) -> Core:
    module = _cleared(nn.RNN(input_size, memory_size))
    module.get_parameter("weight_hh_l0").data.copy_(
        torch.diag(torch.sigmoid(_log_time_constants(memory_size, memory_horizon)))
    )
    return Recurrence(module, memory_horizon)


def input_spread(inputs: int) -> float:
    """Of the first weights on a core's input."""
    return min(1.0, math.sqrt(2 / max(inputs, 1)))


def _gated(module: nn.RNNBase, memory_horizon: int) -> Core:
    size = module.hidden_size
    # The second gate decides what is kept, in both the LSTM and the GRU.
    _cleared(module).get_parameter("bias_ih_l0").data[size : 2 * size] = _log_time_constants(size, memory_horizon)
    return Recurrence(module, memory_horizon)


def _cleared(module: nn.RNNBase) -> nn.RNNBase:
    """Units start out independent, each a fading trace of strong inputs. Torch's defaults forget within a few steps."""
    for tensor in module.parameters():
        nn.init.zeros_(tensor)
    nn.init.normal_(module.get_parameter("weight_ih_l0"), std=input_spread(module.input_size))
    return module


def _log_time_constants(size: int, memory_horizon: int) -> torch.Tensor:
    """Evenly spread. A gate with the bias log(t) keeps t / (t + 1) of a value at each step."""
    return torch.linspace(math.log(HORIZONS_HELD * memory_horizon), 0, size)

"""Build a memory from a core's name or class."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from recall_rl.agents.cores.attention import Attention
from recall_rl.agents.cores.core import Core
from recall_rl.agents.cores.dual import Dual
from recall_rl.agents.cores.linear import LinearRecurrence
from recall_rl.agents.cores.recurrent import Recurrence, gru, lstm, rnn
from recall_rl.base.arguments import check_integer, unknown_name


class Memoryless(Core):
    """One tanh layer in the memory's place: the control for any claim about memory."""

    state_size = 0

    def __init__(self, input_size: int, memory_size: int, memory_horizon: int) -> None:
        super().__init__(input_size, memory_size, memory_horizon)
        self.layer = nn.Sequential(nn.Linear(input_size, memory_size), nn.Tanh())

    def forward(
        self, inputs: torch.Tensor, state: torch.Tensor, starts: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self.layer(inputs), state


CORES: dict[str, Callable[[int, int, int], Core]] = {
    "lstm": lstm,
    "gru": gru,
    "rnn": rnn,
    "linear": LinearRecurrence,
    "dual": Dual,
    "attention": Attention,
    "none": Memoryless,
}


class Stack(Core):
    """Layers of one kind of core, each feeding the next, with their states side by side."""

    def __init__(
        self,
        core: str | type[Core],
        input_size: int,
        memory_size: int,
        memory_horizon: int,
        n_layers: int = 1,
        core_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        memory_size = check_integer("memory_size", memory_size, 1)
        memory_horizon = check_integer("memory_horizon", memory_horizon, 1)
        super().__init__(input_size, memory_size, memory_horizon)
        if isinstance(core, str) and core not in CORES:
            raise ValueError(unknown_name("core", core, CORES))
        if not isinstance(core, str) and not (isinstance(core, type) and issubclass(core, Core)):
            raise TypeError(f"core must be one of {list(CORES)} or a subclass of recall_rl.Core, not {core!r:.80}")
        if core_kwargs and isinstance(core, str):
            raise ValueError(f"core_kwargs are for a Core of your own. The core {core!r} takes none.")
        build: Callable[..., Core] = CORES[core] if isinstance(core, str) else partial(core, **core_kwargs or {})
        input_sizes = [input_size] + [memory_size] * (check_integer("n_lstm_layers", n_layers, 1) - 1)
        self.layers = nn.ModuleList(build(size, memory_size, memory_horizon) for size in input_sizes)
        self._sizes = [
            check_integer(f"{type(layer).__name__}.state_size", getattr(layer, "state_size", None), 0)
            for layer in self.layers
        ]
        self.state_size = sum(self._sizes)

    def forward(
        self, inputs: torch.Tensor, state: torch.Tensor, starts: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        states = []
        for layer, before in zip(self.layers, state.split(self._sizes, dim=1), strict=True):
            inputs, after = layer(inputs, before, starts)
            if inputs.shape != (*starts.shape, self.memory_size) or after.shape != before.shape:
                raise ValueError(
                    f"{type(layer).__name__} must return outputs of shape {(*starts.shape, self.memory_size)} and a "
                    f"state of shape {tuple(before.shape)}, not {tuple(inputs.shape)} and {tuple(after.shape)}"
                )
            states.append(after)
        return inputs, torch.cat(states, dim=1)


def chained(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """The modules, with those that only run their parts one after another replaced by these parts."""
    for module in modules:
        if type(module) in (Memoryless, Recurrence, Stack):
            yield from chained(module.children())
        elif isinstance(module, nn.Sequential | nn.ModuleList) and type(module) in (nn.Sequential, nn.ModuleList):
            yield from chained(module)
        else:
            yield module

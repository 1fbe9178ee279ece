"""How flat rows of steps are ordered in time, and how to run a core along them."""

import torch

from recall_rl.agents.cores.core import Core
from recall_rl.agents.kernels.autograd import TwinOf, run_tower, twin_of
from recall_rl.base.pieces import Pieces


class OneStep:
    """A row for each env. A fresh episode's state is zero already."""

    def run(self, core: Core, inputs: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Outputs for each row, and each sequence's last state."""
        no_starts = torch.zeros(1, inputs.shape[0], dtype=torch.bool, device=state.device)
        outputs, state = core(inputs[None], state, no_starts)
        return outputs.flatten(0, 1), state

    def shift(self, rows: torch.Tensor | None, first: torch.Tensor) -> torch.Tensor:
        """Each row's predecessor: `first` for a sequence's first row, and zeros where an episode starts."""
        return first


class Grid:
    """sb3-contrib's order: B sequences of equal length, one after another. Episodes may start anywhere."""

    def __init__(self, episode_starts: torch.Tensor, sequences: int) -> None:
        self._starts = episode_starts.reshape(sequences, -1).T > 0  # [T, B]

    def run(self, core: Core, inputs: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs, state = core(inputs.unflatten(0, (len(state), -1)).transpose(0, 1), state, self._starts)
        return outputs.transpose(0, 1).flatten(0, 1), state

    def shift(self, rows: torch.Tensor | None, first: torch.Tensor) -> torch.Tensor:
        earlier = first[:, None]
        if rows is not None:
            earlier = torch.cat([earlier, rows.unflatten(0, (len(first), -1))[:, :-1]], dim=1)
        elif len(self._starts) > 1:
            raise ValueError("A policy that sees its previous action acts one step at a time")
        return earlier.masked_fill(self._starts.T[..., None], 0).flatten(0, 1)


class Packed:
    """The order of `Pieces`. With `use_kernels`, a core that has kernels is one node of torch's graph."""

    def __init__(self, pieces: Pieces, use_kernels: bool, twins: TwinOf = twin_of) -> None:
        self.pieces, self._use_kernels, self._twins = pieces, use_kernels, twins

    def run(self, core: Core, inputs: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Training has no use for the last states, so the first come back."""
        pieces = self.pieces
        if self._use_kernels and not state.requires_grad and (tower := self._twins(core)):
            return run_tower(tower, inputs, state, pieces.sizes), state
        rows = torch.as_tensor(pieces.steps * pieces.count + pieces.owners, device=inputs.device)
        padded = inputs.new_zeros(pieces.longest * pieces.count, inputs.shape[1]).index_copy(0, rows, inputs)
        starts = torch.zeros(pieces.longest, pieces.count, dtype=torch.bool, device=inputs.device)
        outputs, _ = core(padded.unflatten(0, starts.shape), state, starts)
        return outputs.flatten(0, 1).index_select(0, rows), state

    def shift(self, rows: torch.Tensor | None, first: torch.Tensor) -> torch.Tensor:
        assert rows is not None
        return torch.cat([first, rows[torch.as_tensor(self.pieces.previous_rows(), device=rows.device)]])


Timeline = OneStep | Grid | Packed

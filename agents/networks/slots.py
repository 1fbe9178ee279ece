"""A small memory for each choice, with weights that all of them share. `kernel_slots` has the twins."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

from recall_rl.agents.cores.core import Core
from recall_rl.agents.kernels.slots import CELLS, ONE, ZERO
from recall_rl.agents.networks.encoder import Encoder
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.slots import Match

ROUNDS = 2  # in which neighbours meet
MOST_ATTENDING = 128  # slots. Attention takes time as their square.
_NEIGHBOURS = [(0, -1), (0, 1)], [(-1, 0), (1, 0)], [(-1, -1), (-1, 1), (1, -1), (1, 1)]


class Slotted(Core):
    """A memory with slots beside it. Its outputs are each choice's score, the memory's, and the slots' pooled.

    A slot writes its own part of the observation into gated cells, and the rest of it when it has just been chosen.
    Slots meet their neighbours on a grid, or else through attention if they have parts to compare, and through pooling.

    :param action_size: How many of the inputs' last columns are the previous action. The others begin with features.
    """

    columns: torch.Tensor  # [slots, width]: each one's own inputs
    marks: torch.Tensor  # [slots, 2]: the inputs whose product says that it was chosen
    is_shared: torch.Tensor  # [inputs]
    neighbours: torch.Tensor  # [slots, 3, 4]: beside, above or below, and diagonal. `count` stands for none.
    rates: torch.Tensor  # [cells]: the most that each writes, so that some hold an average

    def __init__(self, memory: Core, match: Match, encoder: Encoder, actions: ActionSpec, action_size: int) -> None:
        super().__init__(memory.input_size, match.size + memory.memory_size + 2 * CELLS, memory.memory_horizon)
        self.memory, self.count, self.state_size = memory, match.size, memory.state_size + match.size * CELLS
        columns, marks = _own_columns(match, encoder), np.arange(match.size)[:, None] + [match.first] * 2
        if match.is_joint:
            marks = np.column_stack(np.divmod(np.arange(match.size), match.grid[1])) + np.array([0, match.grid[0]])
        marks = marks + self.input_size - actions.encoded_size if action_size else np.full_like(marks, ZERO)
        is_shared = np.resize(~np.isin(np.arange(encoder.features_dim), columns), self.input_size - action_size)
        tables = {"columns": columns, "marks": marks, "neighbours": _neighbours(match)}
        tables |= {"is_shared": np.pad(is_shared, (0, action_size)), "rates": np.linspace(1, 0.1, CELLS)}
        for name, table in tables.items():
            tensor = torch.as_tensor(table, dtype=torch.int64 if table.dtype.kind == "i" else torch.float32)
            self.register_buffer(name, tensor, persistent=False)

        width = columns.shape[1] + 1  # and whether it was chosen
        self.shared = nn.Linear(self.input_size, 4 * CELLS)  # for the chosen slot's `write`, and for `context`
        self.write, self.mix = nn.Linear(width, 2 * CELLS), nn.Linear(CELLS + width, CELLS)
        self.near = nn.ModuleList(nn.Linear(3 * CELLS, CELLS) for _ in range(ROUNDS if match.grid else 0))
        attends = match.parts and not match.grid and match.size <= MOST_ATTENDING
        self.attend = nn.Linear(CELLS, 3 * CELLS) if attends else None
        self.context, self.hidden = nn.Linear(2 * CELLS, 2 * CELLS), nn.Linear(CELLS, CELLS)
        self._initialize(max(1, int(is_shared.sum())))

    def forward(
        self, inputs: torch.Tensor, state: torch.Tensor, starts: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        count, size, rows = self.count, self.memory.state_size, inputs.detach().flatten(0, 1)
        outputs, after = self.memory(inputs, state[:, :size], starts)
        table = torch.cat([rows, 0 * rows[:, :1], 0 * rows[:, :1] + 1], dim=1)
        chosen = _taken(table, self.marks[:, :1]) * _taken(table, self.marks[:, 1:])
        own = torch.cat([_taken(table, self.columns), chosen], dim=2) if self.columns.numel() else chosen
        followed, context = self.shared(rows * self.is_shared).split(2 * CELLS, dim=1)

        written = (self.write(own) + chosen * followed[:, None]).reshape(int(starts.shape[0]), -1, count, 2 * CELLS)
        cells, steps = state[:, size:].reshape(-1, count, CELLS), []
        for step, is_first in zip(written.unbind(), starts.unbind(), strict=True):
            (values, gates), cells = step.split(CELLS, dim=2), cells.masked_fill(is_first[:, None, None], 0)
            steps.append(cells := cells + gates.sigmoid() * self.rates * (values - cells))

        seen = self._meet(self.mix(torch.cat([torch.cat(steps), own], dim=2)).relu())  # [rows, slots, cells]
        pooled = torch.cat([seen.mean(dim=1), seen.amax(dim=1)], dim=1)
        shifts, weights = (self.context(pooled) + context)[:, None].split(CELLS, dim=2)
        scores = ((self.hidden(seen) + shifts).relu() * weights).sum(dim=2)
        outputs = torch.cat([scores, outputs.flatten(0, 1), pooled], dim=1)
        return outputs.reshape(len(steps), -1, self.memory_size), torch.cat([after, cells.flatten(1)], dim=1)

    def _meet(self, seen: torch.Tensor) -> torch.Tensor:
        for near in self.near:
            around = torch.cat([seen, 0 * seen[:, :1]], dim=1).index_select(1, self.neighbours.flatten())
            seen = seen + near(around.reshape(-1, self.count, 3, 4, CELLS).sum(dim=3).flatten(2)).relu()
        if self.attend is not None:
            queries, keys, values = self.attend(seen).split(CELLS, dim=2)
            return seen + (queries @ keys.transpose(1, 2)).softmax(dim=2) @ values
        return seen

    @torch.no_grad()
    def _initialize(self, shared_inputs: int) -> None:
        """Gates start shut, and each opens for some of the slot's inputs. Most open when it is chosen."""
        self.write.bias[CELLS:] = -5
        self.write.weight[CELLS:] = 6.0 * (torch.rand_like(self.write.weight[CELLS:]) < 0.4)
        self.write.weight[CELLS:, -1] = 6.0 * (torch.arange(CELLS) % 4 < 3)
        self.shared.weight.normal_(std=shared_inputs**-0.5)
        self.shared.weight[2 * CELLS :] *= 0.1
        self.shared.bias.zero_()
        self.context.weight[CELLS:] = 0


class Beside(nn.Sequential):
    """Layers that read all but the `count` scores at the front, which pass on unchanged if they are kept."""

    def __init__(self, layers: Iterable[nn.Module], count: int, keeps: bool) -> None:
        super().__init__(*layers)
        self.count, self.keeps = count, keeps

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        outputs = super().forward(input[:, self.count :])
        return torch.cat([input[:, : self.count], outputs], dim=1) if self.keeps else outputs


class Scored(Beside):
    """A head, to whose outputs from `first` on the scores are added."""

    GAIN = 3

    def __init__(self, head: nn.Module, count: int, first: int) -> None:
        super().__init__([head], count, False)
        self.first = first

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        outputs = super().forward(input)
        return outputs + self.GAIN * placed(input[:, : self.count], self.first, int(outputs.shape[1]))


def placed(scores: torch.Tensor, first: int, width: int) -> torch.Tensor:
    """[rows, width], with zeros in the other columns."""
    zeros, rest = 0 * scores[:, :1], width - first - int(scores.shape[1])
    return torch.cat([zeros] * first + [scores] + [zeros] * rest, dim=1)


def _taken(rows: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    return rows.index_select(1, table.flatten() % int(rows.shape[1])).reshape(-1, *map(int, table.shape))


def _own_columns(match: Match, encoder: Encoder) -> np.ndarray:
    """A spare choice may be the first or the last, so a slot sees both rows that may be its own. A grid's is last."""
    parts = [np.zeros((match.size, 0), np.int64)]
    for part in match.parts:
        table, spare = encoder.columns_of(part.keys)[part.table], match.size - len(part.table)
        ends = [(0, spare), (spare, 0)][: 1 + bool(spare and not match.grid)]
        parts += [np.pad(table, [end, (0, 0)], constant_values=ZERO) for end in ends]
    if any(len(part.table) < match.size for part in match.parts):
        parts.append(np.where(np.arange(match.size)[:, None] == [0, match.size - 1], ONE, ZERO))
    return np.hstack(parts)


def _neighbours(match: Match) -> np.ndarray:
    table = np.full((match.size, 3, 4), match.size)
    if match.grid:
        height, width = match.grid
        cells = np.pad(np.arange(height * width).reshape(match.grid), 1, constant_values=match.size)
        for kind, moves in enumerate(_NEIGHBOURS):
            for index, (down, right) in enumerate(moves):
                table[: height * width, kind, index] = cells[1 + down :, 1 + right :][:height, :width].ravel()
    return table

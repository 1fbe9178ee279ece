"""The twins of `slots`' modules. A slot's arrays are [rows × slots, width], and each pass over them is one kernel."""

import numpy as np
from torch import nn

from recall_rl.agents.kernels import slots as kernels
from recall_rl.agents.kernels.dense import IDENTITY, RELU, Dense
from recall_rl.agents.kernels.obstacles import Obstacle
from recall_rl.agents.kernels.route import Route
from recall_rl.agents.kernels.scratch import Scratch
from recall_rl.agents.kernels.tower import TWINS, Layer, Pass, Tower, layers_for
from recall_rl.agents.networks.slots import CELLS, Beside, Scored, Slotted


class KernelSlotted:
    def __init__(self, module: Slotted, column: int) -> None:
        self._memory, self._count, self._scratch = Tower.of([module.memory], column), module.count, Scratch()
        self.input_size, self.output_size = module.input_size, module.memory_size
        self._cells = slice(column + module.memory.state_size, column + module.state_size)
        self.state_end = self._cells.stop
        self._shared, self._write, self._context, self._hidden = map(
            _dense, (module.shared, module.write, module.context, module.hidden)
        )
        self._mix, self._near = _dense(module.mix, RELU), [_dense(layer, RELU) for layer in module.near]
        self._attend = _dense(module.attend) if module.attend else None
        own = self._shared, self._write, self._mix, *self._near, self._attend, self._context, self._hidden
        self.affines = [*self._memory.affines, *filter(None, own)]
        self._tables = module.columns.numpy(), module.marks.numpy(), module.rates.numpy()
        self._is_shared, self._neighbours = module.is_shared.numpy(), module.neighbours.numpy()

    def forward(self, x: np.ndarray, state: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        scores, pooled = self._slots(x, state, sizes)
        return np.concatenate([scores, self._memory.forward(x, state, sizes), pooled], axis=1)

    def wire(self, route: Route, x: np.ndarray) -> np.ndarray:
        scores, pooled = route.new(self._count), route.new(2 * CELLS)

        def step(rows: int) -> None:
            scores[:rows], pooled[:rows] = self._slots(x[:rows], route.state[:rows], np.array([rows]))
            route.next_state[:rows, self._cells] = self._held[:, :CELLS].reshape(rows, -1)

        route.call(step)
        return route.joined(scores, route.through([self._memory], x), pooled)

    def backward(self, d_y: np.ndarray, to_input: bool, to_weights: bool) -> np.ndarray:
        """The slots pass no gradient to their inputs."""
        count, (hidden, context, seen, pooled) = self._count, self._saved
        d_shared, d_hidden = np.zeros((len(d_y), 4 * CELLS), np.float32), self._scratch("d_hidden", *hidden.shape)
        d_context = np.empty_like(context)
        kernels.score_backward(hidden, context, d_y[:, :count].copy(), d_hidden, d_context)
        d_shared[:, 2 * CELLS :], d_seen = d_context, self._hidden.backward(d_hidden, True, to_weights)
        kernels.pool_backward(
            seen, pooled, d_y[:, -2 * CELLS :] + self._context.backward(d_context, True, to_weights), d_seen
        )
        for near in reversed(self._near):
            kernels.add_neighbours(self._neighbours, near.backward(d_seen, True, to_weights), d_seen)
        if self._attend:
            d_seen += self._attend.backward(self._attention_backward(d_seen), True, to_weights)
        d_held, d_write = self._mix.backward(d_seen, True, to_weights), np.zeros_like(self._recurrence[1])
        kernels.remember_backward(*self._recurrence, self._held, d_held, d_write, d_shared)
        self._write.d_weight[:], self._write.d_bias[:] = d_write[:-1].T, d_write[-1]
        self._shared.backward(d_shared, False, to_weights)
        return self._memory.backward(d_y[:, count : -2 * CELLS].copy(), to_input, to_weights)

    def _slots(self, x: np.ndarray, state: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Scores and pooled features."""
        scratch, (columns, marks, rates), size = self._scratch, self._tables, len(x) * self._count
        shared, write = self._shared.forward(x * self._is_shared), np.vstack([self._write.weight.T, self._write.bias])
        self._held = scratch("held", size, self._mix.input_size)  # each slot's cells, and then its own inputs
        self._recurrence = rates, np.ascontiguousarray(write), shared, state[:, self._cells].copy(), sizes
        kernels.remember(np.ascontiguousarray(x), columns, marks, *self._recurrence, self._held)
        seen = self._mix.forward(self._held)
        for index, near in enumerate(self._near):
            kernels.sum_neighbours(self._neighbours, seen, around := scratch(f"around {index}", size, 3 * CELLS))
            seen = np.add(seen, near.forward(around), out=scratch("seen", size, CELLS))
        if self._attend:
            seen = seen + self._attention(self._attend.forward(seen))
        kernels.pool(seen, pooled := scratch("pooled", len(x), 2 * CELLS))
        hidden, context = self._hidden.forward(seen), self._context.forward(pooled) + shared[:, 2 * CELLS :]
        kernels.score(hidden, context, scores := scratch("scores", len(x), self._count))
        self._saved = hidden, context, seen, pooled
        return scores, pooled

    def _attention(self, projections: np.ndarray) -> np.ndarray:
        self._projections, outputs = projections, self._scratch("attended", len(projections), CELLS)
        kernels.attend(self._count, projections, self._scratch("room", kernels.room_for(self._count)), outputs)
        return outputs

    def _attention_backward(self, d_outputs: np.ndarray) -> np.ndarray:
        room, d_projections = (
            self._scratch("room", kernels.room_for(self._count)),
            self._scratch("d", *self._projections.shape),
        )
        kernels.attend_backward(self._count, self._projections, room, d_outputs, d_projections)
        return d_projections


class KernelBeside:
    """The twin of a `Beside`, or of a `Scored`."""

    state_end = 0

    def __init__(self, module: Beside) -> None:
        self._layers, self._count, self._keeps = Tower(layers_for(list(module))), module.count, module.keeps
        self._scored = slice(module.first, module.first + module.count) if isinstance(module, Scored) else None
        self.affines, self.input_size = self._layers.affines, module.count + self._layers.input_size
        self.output_size = module.count * module.keeps + self._layers.output_size

    def forward(self, x: np.ndarray, *_: np.ndarray) -> np.ndarray:
        y, scores = self._layers.forward(x[:, self._count :].copy(), x[:, :0], np.array([len(x)])), x[:, : self._count]
        if self._scored:
            y[:, self._scored] += Scored.GAIN * scores
        return Pass().joined(scores, y) if self._keeps else y

    def wire(self, route: Route, x: np.ndarray) -> np.ndarray:
        y, scores, scored = route.through([self._layers], x[:, self._count :]), x[:, : self._count], self._scored
        if scored:
            route.call(lambda rows: np.add(y[:rows, scored], Scored.GAIN * scores[:rows], out=y[:rows, scored]))
        return route.joined(scores, y) if self._keeps else y

    def backward(self, d_y: np.ndarray, to_input: bool, to_weights: bool) -> np.ndarray:
        d_x, kept = np.zeros((len(d_y), self.input_size), np.float32), self._count * self._keeps
        d_x[:, self._count :] = self._layers.backward(np.ascontiguousarray(d_y[:, kept:]), True, to_weights)
        d_x[:, :kept] = d_y[:, :kept]
        if self._scored:
            d_x[:, : self._count] = Scored.GAIN * d_y[:, self._scored]
        return d_x


def _dense(module: nn.Module, activation: int = IDENTITY) -> Dense:
    if type(module) is not nn.Linear:
        raise Obstacle("a layer of the slots has been replaced")
    return Dense(module.weight, module.bias, activation)


def _beside(module: Beside, column: int) -> list[Layer]:
    return [KernelBeside(module)]


TWINS.update({Slotted: lambda module, column: [KernelSlotted(module, column)], Beside: _beside, Scored: _beside})

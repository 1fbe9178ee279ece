"""An `Encoder` with `Patches`, on kernels. A frame passes through two layers while it is still in the cache."""

import threading

import numpy as np
from torch import nn

from recall_rl.agents.kernels.compile import kernel, routine
from recall_rl.agents.kernels.dense import RELU, Dense
from recall_rl.agents.kernels.instructions import LANES
from recall_rl.agents.kernels.matmul import add_outer_products, multiply, pack_transposed, packed, panels_size
from recall_rl.agents.kernels.obstacles import Obstacle, check_modules, check_tensor
from recall_rl.agents.kernels.precision import PRECISION
from recall_rl.agents.kernels.scratch import Scratch
from recall_rl.agents.kernels.tower import Weights
from recall_rl.agents.kernels.vectors import address, load, relu, store, where_positive, zeros
from recall_rl.agents.networks.encoder import Encoder
from recall_rl.agents.networks.patches import BEYOND_CODES, Patches
from recall_rl.base.arrays import Arrays, named

_ADDING = threading.Lock()  # two threads may each have half a minibatch. Their sum is the same in either order.


class KernelEncoder(Weights):
    """Raises `Obstacle` unless it would do just what the encoder does."""

    def __init__(self, encoder: Encoder) -> None:
        check_modules(encoder.modules())
        self.encoder, self._parts = encoder, [_KernelPatches(module) for module in encoder.cnns]
        super().__init__([layer for part in self._parts for layer in part.layers])
        self._gradients = self.gradients()

    def __call__(self, obs: Arrays, trains: bool) -> np.ndarray:
        flat = [self.encoder.flat_features(obs)] if self.encoder.flat else []
        images = [part(named(obs)[key], trains) for part, key in zip(self._parts, self.encoder.images, strict=True)]
        return np.concatenate([*flat, *images], axis=1)

    def backward(self, d_features: np.ndarray) -> None:
        """Once, after a call that `trains`. Adds to each parameter's `grad`, as torch would."""
        end = d_features.shape[1]
        for part in reversed(self._parts):
            end, last = end - part.whole.output_size, end
            part.backward(np.ascontiguousarray(d_features[:, end:last]))
        with _ADDING:
            for tensor, gradient in zip(self.parameters, self._gradients, strict=True):
                if tensor.grad is not None:
                    np.add(gradient.numpy(), tensor.grad.numpy(), out=gradient.numpy())
                tensor.grad = gradient if tensor.requires_grad else None


class _KernelPatches:
    def __init__(self, module: nn.Module) -> None:
        if type(module) is not Patches or {type(module.patch), type(module.group), type(module.whole)} != {nn.Linear}:
            raise Obstacle("a layer of the image encoder has been replaced")
        self._module, tiling = module, module.tiling
        self.layers = [Dense(layer.weight, layer.bias, RELU) for layer in (module.patch, module.group, module.whole)]
        patch, group, self.whole = self.layers
        sizes = [tiling.patch_size, tiling.group_size * patch.output_size, tiling.groups * group.output_size]
        if [layer.input_size for layer in self.layers] != sizes:
            raise Obstacle("the image encoder's sizes do not fit together")
        check_tensor(module.mean, tiling.table.shape)
        check_tensor(module.scale, tiling.table.shape)
        codes = np.zeros(0, np.float32) if tiling.codes is None else tiling.codes.astype(np.float32)
        self._reading = codes, np.float32(module.last_code), module.mean.numpy(), module.scale.numpy()
        self._table, self._frame_size = tiling.table.astype(np.uint32), tiling.frame_size
        # Bytes are gathered four at a time, if they always lie together.
        words = self._table[::4] // 4
        is_whole = np.array_equal((4 * words[:, None] + np.arange(4)).ravel(), self._table)
        self._word_table = words if is_whole and not tiling.frame_size % 4 else None
        self._rows, self._scratch = (tiling.groups * tiling.group_size, tiling.groups), Scratch()

    def __call__(self, frames: np.ndarray, trains: bool) -> np.ndarray:
        (patch, group, _), (patches, groups), count = self.layers, self._rows, len(frames)
        frames = self._module.standardized(frames)
        is_float = frames.dtype not in (np.uint8, np.bool_)
        frames = np.require(frames, "f4" if is_float else None, ["C", "W"]).reshape(count, self._frame_size)
        by_words = is_float or self._word_table is not None
        table = self._word_table if by_words and not is_float else self._table
        source = frames.view(np.uint8), table, by_words, is_float, self._scratch("values", len(self._table))
        x = self._scratch("x", patches, patch.input_size)
        hidden = self._scratch("hidden", count if trains else 1, patches, patch.output_size)
        y = self._scratch("y", count, groups, group.output_size)
        self._saved = (*source, *self._reading), x, hidden, y
        _forward(
            *self._saved, *((one.weight, one.bias, one.forward_panels) for one in (patch, group)), PRECISION.narrow
        )
        return self.whole.forward(y.reshape(count, -1))

    def backward(self, d_output: np.ndarray) -> None:
        (patch, group, _), (_, x, hidden, y) = self.layers, self._saved
        d_y = self.whole.backward(d_output, True, True).reshape(y.shape)
        room = self._scratch("room", max(panels_size(*x.shape), panels_size(y.shape[1], group.input_size)))
        work = self._scratch("d_hidden", *hidden.shape[1:]), room, group.weight, group.backward_panels
        _backward(
            *self._saved, d_y, *work, (patch.d_weight, patch.d_bias), (group.d_weight, group.d_bias), PRECISION.narrow
        )


@routine
def _read(source: tuple[np.ndarray, ...], index: int, x: np.ndarray) -> None:
    """One frame's patches. Every type of frame comes as bytes, so that the kernels are compiled only once."""
    frames, table, by_words, is_float, floats, codes, last, mean, scale = source
    frame, small, flat = frames[index], floats.view(np.uint8), x.reshape(-1)
    if by_words:
        _gather(frame.view(np.uint32), table, floats.view(np.uint32))
    else:
        _gather(frame, table, small)
    if is_float:
        _standardize(floats, codes, last, mean, scale, flat)
    else:
        _standardize(small, codes, last, mean, scale, flat)


@routine
def _gather(frame: np.ndarray, table: np.ndarray, values: np.ndarray) -> None:
    for k in range(len(table)):
        values[k] = frame[table[k]]


@routine
def _standardize(
    values: np.ndarray, codes: np.ndarray, last: float, mean: np.ndarray, scale: np.ndarray, x: np.ndarray
) -> None:
    for k in range(len(codes)):
        value = np.float32(values[k])
        held = last if value > last else value
        size = np.float32(1) + np.float32(BEYOND_CODES) * (value - held)
        x[k] = ((size if held == codes[k] else np.float32(0)) - mean[k]) * scale[k]
    for k in range(0 if len(codes) else len(x)):
        x[k] = (np.float32(values[k]) - mean[k]) * scale[k]


@routine
def _through(x: np.ndarray, layer: tuple[np.ndarray, ...], y: np.ndarray, narrow: int) -> None:
    multiply(x, address(layer[2]), address(layer[1]), y, narrow)
    for j in range(0, y.size, LANES):
        store(address(y) + j, relu(load(address(y) + j, y.size - j)), y.size - j)


@routine
def _add_gradients(
    x: np.ndarray, y: np.ndarray, d_y: np.ndarray, room: int, sums: tuple[np.ndarray, ...], narrow: int
) -> None:
    """Leaves in `d_y` the gradient before the ReLU."""
    width, d_bias = y.shape[1], address(sums[1])
    for j in range(0, width, LANES):
        total, n = zeros(), width - j
        for at in range(j, y.size, width):
            d = where_positive(load(address(y) + at, n), load(address(d_y) + at, n))
            store(address(d_y) + at, d, n)
            total = total + d
        store(d_bias + j, total + load(d_bias + j, n), n)
    add_outer_products(d_y, x, room, address(sums[0]), np.bool_(False), narrow)


@kernel
def _forward(
    source: tuple[np.ndarray, ...], x: np.ndarray, hidden: np.ndarray, y: np.ndarray, patch: tuple[np.ndarray, ...],
    group: tuple[np.ndarray, ...], narrow: int,
) -> None:  # fmt: skip
    """A layer is its weight, its bias and room for panels. `hidden` keeps every frame's, or only the last one's."""
    for weight, _, panels in patch, group:
        pack_transposed(address(weight), weight.shape[0], weight.shape[1], address(panels))
    for index in range(len(y)):
        own = hidden[index % len(hidden)]
        _read(source, index, x)
        _through(x, patch, own, narrow)
        _through(own.reshape(y.shape[1], -1), group, y[index], narrow)


@kernel
def _backward(
    source: tuple[np.ndarray, ...], x: np.ndarray, hidden: np.ndarray, y: np.ndarray, d_y: np.ndarray,
    d_hidden: np.ndarray, room: np.ndarray, weight: np.ndarray, panels: np.ndarray, d_patch: tuple[np.ndarray, ...],
    d_group: tuple[np.ndarray, ...], narrow: int,
) -> None:  # fmt: skip
    """Patches are read again from the frames, which is quicker than fetching four times the bytes from memory."""
    for array in d_patch[1], d_group[1], d_patch[0].reshape(-1), d_group[0].reshape(-1):
        array.fill(0)
    group_weight, groups = packed(weight, address(panels)), y.shape[1]
    for index in range(len(y)):
        _add_gradients(hidden[index].reshape(groups, -1), y[index], d_y[index], address(room), d_group, narrow)
        multiply(d_y[index], group_weight, np.int64(0), d_hidden.reshape(groups, -1), narrow)
        _read(source, index, x)
        _add_gradients(x, hidden[index], d_hidden, address(room), d_patch, narrow)

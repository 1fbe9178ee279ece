"""An `Encoder` with `Patches`, on kernels. A frame passes through two layers while it is still in the cache."""

import numpy as np
from torch import nn

from recall_rl.agents.kernels.compile import kernel, routine
from recall_rl.agents.kernels.dense import RELU, Dense, activate, add_gradients_at, total_gradients
from recall_rl.agents.kernels.helper import HELPER, fork, join
from recall_rl.agents.kernels.matmul import DEPTH_BLOCK, multiply_at, pack_at, rounding
from recall_rl.agents.kernels.obstacles import Obstacle, check_modules, check_tensor
from recall_rl.agents.kernels.precision import PRECISION
from recall_rl.agents.kernels.scratch import Scratch
from recall_rl.agents.kernels.tower import Weights
from recall_rl.agents.kernels.vectors import address
from recall_rl.agents.networks.encoder import Encoder
from recall_rl.agents.networks.patches import BEYOND_CODES, Patches
from recall_rl.base.arrays import Arrays, named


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
        # What has a first axis of 2 is working memory, for each of two threads.
        source = frames.view(np.uint8), table, by_words, is_float, self._scratch("values", 2, len(self._table))
        x = self._scratch("x", 2, patches * patch.input_size)
        hidden = self._scratch("hidden", count if trains else 2, patches * patch.output_size)
        y = self._scratch("y", count, groups * group.output_size)
        self._saved = (*source, *self._reading), x, hidden, y
        layers = [(one.weight, one.bias, one.forward_panels) for one in (patch, group)]
        _forward(HELPER.desk, *self._saved, trains, *layers, PRECISION.narrow)
        return self.whole.forward(y)

    def backward(self, d_output: np.ndarray) -> None:
        d_y, d_hidden = self.whole.backward(d_output, True, True), self._scratch("d_hidden", 2, self._saved[2].shape[1])
        layers = [(one.weight, one.sums, one.backward_panels) for one in self.layers[:2]]
        _backward(HELPER.desk, *self._saved, d_y, d_hidden, *layers, PRECISION.narrow)


@routine
def _read(source: tuple[np.ndarray, ...], part: int, index: int, x: np.ndarray) -> None:
    """One frame's patches. Every type of frame comes as bytes, so that the kernels are compiled only once."""
    frames, table, by_words, is_float, values, codes, last, mean, scale = source
    frame, floats, small, flat = frames[index], values[part], values[part].view(np.uint8), x[part]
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


@kernel
def _forward(
    desk: int, source: tuple[np.ndarray, ...], x: np.ndarray, hidden: np.ndarray, y: np.ndarray, trains: bool,
    patch: tuple[np.ndarray, ...], group: tuple[np.ndarray, ...], narrow: int,
) -> None:  # fmt: skip
    """A layer is its weight, its bias and room for panels. If it `trains`, `hidden` keeps every frame's."""
    part, parts = fork(desk, (len(y) - 1) * x.shape[1] * len(patch[0]))
    first = len(y) * part // parts
    for index in range(first, len(y) * (part + 1) // parts):
        _read(source, part, index, x)
        middle = hidden[index if trains else part]
        for inputs, (weight, bias, room), outputs in (x[part], patch, middle), (middle, group, y[index]):
            (columns, depth), rows, panels = weight.shape, len(outputs) // len(weight), address(room[part])
            own, at = rounding(narrow, part, rows, columns, depth), address(outputs)
            if index == first:
                pack_at(depth, columns, address(weight), 1, depth, panels, own)
            multiply_at(rows, columns, depth, address(inputs), depth, 1, panels, address(bias), 0, at, 0, own)
            activate(np.int64(RELU), at, len(outputs))
    join(desk)


@kernel
def _backward(
    desk: int, source: tuple[np.ndarray, ...], x: np.ndarray, hidden: np.ndarray, y: np.ndarray, d_y: np.ndarray,
    d_hidden: np.ndarray, patch: tuple[np.ndarray, ...], group: tuple[np.ndarray, ...], narrow: int,
) -> None:  # fmt: skip
    """A layer is its weight, its `sums` and room for panels.

    Patches are read again from the frames, which is quicker than fetching four times the bytes from memory.
    """
    part, parts = fork(desk, (len(y) - 1) * x.shape[1] * len(patch[0]))
    (outputs, inputs), first, d_middle = group[0].shape, len(y) * part // parts, d_hidden[part]
    rows, panels = y.shape[1] // outputs, address(group[2][part])
    own = rounding(narrow, part, rows, inputs, outputs)
    pack_at(outputs, inputs, address(group[0]), inputs, 1, panels, own)
    for index in range(first, len(y) * (part + 1) // parts):
        _add_gradients(part, hidden[index], y[index], d_y[index], group, index == first, narrow)
        multiply_at(rows, inputs, outputs, address(d_y[index]), outputs, 1, panels, 0, 0, address(d_middle), 0, own)
        _read(source, part, index, x)
        _add_gradients(part, x[part], hidden[index], d_middle, patch, index == first, narrow)
    join(desk)
    if not part:
        for weight, sums, _ in patch, group:
            total_gradients(sums, parts, weight.shape[1], len(weight))


@routine
def _add_gradients(
    part: int, x: np.ndarray, y: np.ndarray, d_y: np.ndarray, layer: tuple[np.ndarray, ...], is_first: bool, narrow: int
) -> None:
    """Leaves in `d_y` the gradient before the ReLU."""
    (outputs, inputs), rows, sums = layer[0].shape, len(y) // len(layer[0]), address(layer[1][part])
    narrow = rounding(narrow, part, rows, inputs, outputs)
    for top in range(0, rows, DEPTH_BLOCK):
        d, count = address(d_y) + top * outputs, min(DEPTH_BLOCK, rows - top)
        block = address(x) + top * inputs, address(y) + top * outputs, d, d
        add_gradients_at(count, inputs, outputs, RELU, *block, sums, is_first & (top == 0), narrow)

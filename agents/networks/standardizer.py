"""Observations in units of their own spread, whatever their offset and scale."""

import copy

import numpy as np
import torch
from torch import nn

from recall_rl.agents.kernels.compile import kernel
from recall_rl.base.peers import ALONE, Peers
from recall_rl.base.units import AdaptiveMoments

LIMIT = 10.0
UNLIKE = 5  # times. Columns that differ by more were not alike after all, and shared units would hide the smaller.
SMALLEST_BATCH = 32  # fewer rows wait for more, since the statistics cost as much for one row as for many


class Standardizer(nn.Module):
    """[n, width] values, less their running mean and over their deviation, as float32 within ±10.

    The mean is kept as the sum of two float32 values, so that a float64 input keeps a small change on a large offset
    and the graph needs no float64 of its own.

    :param dtypes: Of each column, as the env gives it. A column of None is left as it is.
    :param least_share: No column's deviation is less than this share of the largest, as suits the pixels of a picture.
    """

    units: torch.Tensor  # [3, width]: the mean, what float32 loses of it, and the deviation

    def __init__(self, dtypes: list[np.dtype | None], least_share: float = 0.0) -> None:
        super().__init__()
        self._columns, self._least_share = np.flatnonzero([dtype is not None for dtype in dtypes]), least_share
        is_float32 = np.array([dtypes[column] == np.float32 for column in self._columns], np.bool_)
        self._moments = AdaptiveMoments(len(self._columns), np.where(is_float32, 1e-7, 1e-12))
        self._waiting = np.zeros((SMALLEST_BATCH, len(self._columns)))
        self.alike: list[np.ndarray] = []  # [rows, width] tables of columns. Those in one column share their units.
        self._rows = self._starts = 0  # of those waiting
        self.register_buffer("units", torch.tensor([[0.0], [0.0], [1.0]]).repeat(1, len(dtypes)))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        mean, remainder, deviation = self.units[0], self.units[1], self.units[2]
        centred = (values - mean.double()).float() if values.dtype == torch.float64 else values - mean
        return ((centred - remainder) / deviation).clamp(-LIMIT, LIMIT)

    def of_array(self, values: np.ndarray) -> np.ndarray:
        """`forward` on a kernel, for float32 or float64."""
        return standardize(values, self.units.numpy())

    def observe(self, values: np.ndarray, starts: int = 0, peers: Peers = ALONE) -> None:
        """Add every worker's rows, among which `starts` episodes begin."""
        rows = values if values.shape[1] == len(self._columns) else values[:, self._columns]
        self._starts += starts
        if self._rows + len(rows) < SMALLEST_BATCH and peers.count == 1 and not self.is_fresh():
            self._waiting[self._rows : self._rows + len(rows)] = rows
            self._rows += len(rows)
            return
        rows = np.concatenate([self._waiting[: self._rows], rows])
        self._moments.add(self._moments.trimmed(rows, peers), self._starts, peers)
        self._rows = self._starts = self._waiting[:] = 0  # or a checkpoint would hold those rows
        mean, deviation = self._moments.mean, self._moments.deviation
        if self._least_share and (largest := np.sqrt(self._moments.state[1].max())) > 0:
            deviation = np.maximum(np.sqrt(self._moments.state[1]), self._least_share * largest)
        for table in map(self._columns.searchsorted, self.alike):
            mean, own = mean.copy(), mean[table]
            pooled = np.sqrt(self._moments.state[1][table].mean(axis=0) + own.var(axis=0))
            deviation[table] = np.where(pooled > 0, np.minimum(pooled, UNLIKE * deviation[table]), deviation[table])
            mean[table] = own - (own - own.mean(axis=0)).clip(-UNLIKE * deviation[table], UNLIKE * deviation[table])
        units = np.array([mean, mean - mean.astype(np.float32), deviation], np.float32)
        self.units[:, self._columns] = torch.from_numpy(units).to(self.units)

    def is_fresh(self) -> bool:
        return not self._moments.state[2, 0]

    def state_from(self, units: np.ndarray, variance: np.ndarray, count: np.ndarray) -> dict[str, torch.Tensor]:
        """The state of one that has these units, from an `Encoder`'s plain statistics."""
        other, (mean, _, deviation) = copy.deepcopy(self), units[:, self._columns]
        other.units, other._moments.state[:], other._rows, other._starts = torch.from_numpy(units), 0, 0, 0
        # Their deviation had a floor, with which the weights were learned.
        variance = np.where(deviation == np.abs(mean).clip(min=1), variance[self._columns], deviation**2)
        other._moments.state[:3] = np.broadcast_arrays(mean, variance, count)
        return other.state_dict()

    # The float64 statistics are no buffers: not every device has that type, and acting has no use for them.
    def get_extra_state(self) -> torch.Tensor:
        parts = [self._rows, self._starts], self._moments.state.ravel(), self._waiting.ravel()
        return torch.from_numpy(np.concatenate(parts))

    def set_extra_state(self, state: torch.Tensor) -> None:
        counts, moments, waiting = np.split(state.cpu().numpy(), [2, 2 + self._moments.state.size])
        self._rows, self._starts = map(int, counts)
        self._moments.state[:] = moments.reshape(self._moments.state.shape)
        self._waiting[:] = waiting.reshape(self._waiting.shape)


def exact_type(dtype: np.dtype) -> type[np.floating]:
    """The float that holds such values without loss."""
    return np.float32 if np.can_cast(dtype, np.float32) else np.float64


def typical_values(units: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Made-up float64 [count, width] values within two deviations of the mean."""
    return units[2] * rng.uniform(-2, 2, (count, units.shape[1])) + units[1] + units[0]


def standardize(values: np.ndarray, units: np.ndarray) -> np.ndarray:
    if units.shape != (3, values.shape[1]):
        raise ValueError(f"The statistics have the shape {units.shape}, for rows of {values.shape[1]} values")
    _standardize(values, units, standard := np.empty(values.shape, np.float32))
    return standard


@kernel
def _standardize(values: np.ndarray, units: np.ndarray, standard: np.ndarray) -> None:
    limit = np.float32(LIMIT)
    for row in range(len(values)):
        for j in range(values.shape[1]):
            centred = np.float32(values[row, j] - units[0, j]) - units[1, j]
            standard[row, j] = min(max(centred / units[2, j], -limit), limit)

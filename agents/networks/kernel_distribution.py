"""`ActionDistribution` on kernels, with the gradients that PPO and SAC need."""

import numpy as np
import torch

from recall_rl.agents.kernels.actions import choose, clipped_policy_loss, relax, relax_backward
from recall_rl.base.spaces.actions import ActionSpec

NO_MASKS = np.zeros((0, 0), np.bool_)
NOT_FINITE = "The policy's output is NaN or infinite: so are its weights, state or input"


class KernelDistribution:
    """`log_std` is [1, continuous], or has a row for each of `outputs`. Noise comes from torch's generator."""

    def __init__(self, spec: ActionSpec, width: int = 0) -> None:
        """`width` is that of the outputs."""
        self._spec, self._rows = spec.scored_by(width), -1
        self._grid, self._room = None if self._spec is spec else spec, tuple(np.empty((2, self._spec.mask_size)))

    def choose(
        self, outputs: np.ndarray, log_std: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Actions [n, width], and their log-probabilities [n] before any squashing."""
        spec, rows = self._spec, len(outputs)
        if rows != self._rows:
            shapes = (rows, spec.continuous), (rows, spec.mask_size)
            self._rows, self._still = rows, (np.zeros(shapes[0], np.float32), np.ones(shapes[1], np.float32))
            self._noise = self._still[0].copy(), self._still[1].copy()
            self._normal, self._exponential = map(torch.from_numpy, self._noise)
        if spec.continuous and not deterministic:
            self._normal.normal_()
        if spec.branches and not deterministic:
            self._exponential.exponential_()
        actions, log_probs = np.empty((rows, spec.width), np.float32), np.empty(rows, np.float32)
        noise = self._still if deterministic else self._noise
        if not choose(*self._arguments(outputs, log_std, masks), *noise, *self._room, actions, log_probs):
            raise FloatingPointError(NOT_FINITE)
        if self._grid:
            return np.hstack(np.divmod(actions, np.float32(self._grid.branches[1]))), log_probs
        if spec.squashed:
            actions[:, : spec.continuous] = np.tanh(actions[:, : spec.continuous])
        return actions, log_probs

    def clipped_loss(
        self,
        outputs: np.ndarray,
        log_std: np.ndarray,
        masks: np.ndarray | None,
        taken: tuple[np.ndarray, ...],
        settings: tuple[float, float, float],
        d_log_std: np.ndarray,
    ) -> tuple[np.ndarray, tuple[float, ...]]:
        """The outputs' gradient and `clipped_policy_loss`'s figures.

        `taken` is actions, log-probs, advantages and stakes, and `settings` the clip range and the two coefficients.
        """
        arguments = self._arguments(outputs, log_std, masks)
        taken = (self._grid.cells_of(taken[0]), *taken[1:]) if self._grid else taken
        d_outputs = np.empty_like(arguments[0])
        d_log_std.fill(0)
        figures = clipped_policy_loss(*arguments, *taken, *map(float, settings), *self._room, d_outputs, d_log_std)
        return d_outputs if d_outputs.shape == outputs.shape else d_outputs[:, 1::2].copy(), figures

    def relax(
        self, outputs: np.ndarray, log_std: np.ndarray, masks: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `ActionDistribution.relax`, for a squashed spec."""
        spec, rows = self._spec, len(outputs)
        noise = torch.randn(rows, spec.continuous).numpy()
        encoded, entropies = np.empty_like(outputs), np.empty((rows, bool(spec.continuous) + len(spec.branches)), "f4")
        relax(*self._arguments(outputs, log_std, masks), noise, *self._room, encoded, entropies)
        self._relaxed = log_std, spec.edges, noise, encoded, entropies
        return encoded, entropies

    def relax_backward(
        self, rows: np.ndarray, d_encoded: np.ndarray, d_entropies: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Gradients of the outputs and `log_std`, from the encoded actions' at `rows` and one for each entropy."""
        log_std, _, _, encoded, _ = self._relaxed
        d_outputs, d_log_std = np.zeros_like(encoded), np.zeros_like(log_std)
        relax_backward(*self._relaxed, rows, d_encoded, d_entropies, d_outputs, d_log_std)
        return d_outputs, d_log_std

    def _arguments(self, outputs: np.ndarray, log_std: np.ndarray, masks: np.ndarray | None) -> tuple[np.ndarray, ...]:
        if outputs.shape[1] < self._spec.encoded_size:  # a MultiBinary's one logit is set against zero
            outputs = np.stack([np.zeros_like(outputs), outputs], axis=2).reshape(len(outputs), -1)
        if self._grid and masks is not None:
            masks = self._grid.cell_masks(masks)
        return outputs, log_std, self._spec.edges, NO_MASKS if masks is None else masks

"""How rare an observation is, without counting: by its point on fixed random waves."""

import numpy as np

WAVES = 128


class Waves:
    def __init__(self, width: int) -> None:
        rng = np.random.default_rng(0)
        self.directions = rng.standard_normal((width, WAVES), np.float32) / np.float32(max(width, 1) ** 0.5)
        self._phases = rng.uniform(0, 2 * np.pi, WAVES).astype(np.float32)

    def points(self, rows: np.ndarray) -> np.ndarray:
        """For rows in units of their spread."""
        return np.cos(rows @ self.directions + self._phases) * np.float32((2 / WAVES) ** 0.5)


def rarity(points: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """How far each lies outside the spread of those so far: for categories, one over the root of its count.

    :param moments: The identity, plus the outer products of all points so far.
    """
    return np.sqrt(((points @ np.linalg.inv(moments)) * points).sum(axis=1).clip(0))

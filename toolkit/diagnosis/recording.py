"""Keep what a player saw, was paid and remembered."""

from typing import Any

import numpy as np

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.episodes import PlayedStep, Player, TimeStep
from recall_rl.base.arrays import Arrays, map_arrays, named
from recall_rl.base.spaces.observations import ObservationSpec

MOST_ROWS, MOST_VALUES = 30_000, 8_000_000


class Recording:
    """A player that keeps the first steps of another's play. Each list has an entry for each step of all envs."""

    def __init__(self, player: Player, spec: ObservationSpec, agent: Agent | None = None) -> None:
        self._player, self.spec, self._agent = player, spec, agent
        self._obs: list[Arrays] = []
        self.ages: list[np.ndarray] = []
        self.rewards: list[np.ndarray] = []  # NaN where the env's step was not counted
        self.memories: list[np.ndarray] = []  # before the step, and meaningless where an episode starts
        self._rows = self._values = 0
        self._is_full = False

    def __call__(self, now: TimeStep) -> Any:
        obs, ages = now.obs, now.ages
        self._is_full = self._rows >= MOST_ROWS or self._values >= MOST_VALUES
        if not self._is_full:
            self._obs.append(map_arrays(np.array, obs))
            self.ages.append(ages)
            self._rows += len(ages)
            self._values += sum(array.size for array in named(obs).values())
            if self._agent is not None:
                memory = self._agent.state_dict()["memory"]
                self.memories.append(memory if len(memory) else np.zeros((len(ages), memory.shape[1]), np.float32))
                self._values += memory.size
        return self._player(now)

    def note_rewards(self, step: PlayedStep) -> None:
        if not self._is_full:
            self.rewards.append(np.where(step.counted, step.outcome[1], np.nan).astype(np.float64))

    def observations(self) -> dict[str, np.ndarray]:
        """By sensor, [steps × envs, *shape]."""
        return {key: np.concatenate([named(obs)[key] for obs in self._obs]) for key in self.spec.sensors}


class Sketch:
    """Observations as a few standardised numbers, between which distances are about what they were."""

    WIDTH = 64

    def __init__(self, spec: ObservationSpec, examples: dict[str, np.ndarray]) -> None:
        self._spec = spec
        values = self._values(examples)
        self._mean, spread = values.mean(axis=0), values.std(axis=0)
        self._scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
        is_wide, rng = len(spread) > self.WIDTH, np.random.default_rng(0)
        self._mixing = (
            rng.standard_normal((len(spread), self.WIDTH), np.float32) / len(spread) ** 0.5 if is_wide else None
        )

    def __call__(self, obs: Arrays) -> np.ndarray:
        """[n, at most WIDTH]."""
        values = (self._values(named(obs)) - self._mean) * self._scale
        return values if self._mixing is None else values @ self._mixing

    def _values(self, obs: dict[str, np.ndarray]) -> np.ndarray:
        # A large category stays one number: as one-hot, it would not fit in memory.
        parts = [
            sensor.features(obs[key], False) if sensor.width <= 1024 else obs[key].reshape(len(obs[key]), -1)
            for key, sensor in self._spec.sensors.items()
        ]
        return np.concatenate(parts, axis=1, dtype=np.float32)

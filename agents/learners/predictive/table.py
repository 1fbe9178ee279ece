"""What the memory makes of the whole replay. It is worked out at each burst, so that updates can draw single rows."""

from itertools import accumulate, pairwise

import numpy as np

from recall_rl.agents.learners.horizon import LONGEST
from recall_rl.agents.learners.predictive.acting import Reader
from recall_rl.agents.learners.predictive.networks import Actor, change_of
from recall_rl.agents.learners.predictive.replay import spans, taken
from recall_rl.agents.learners.waves import Waves, rarity
from recall_rl.base.pieces import Pieces
from recall_rl.episodes.columns import MASKS, from_columns, names_of
from recall_rl.episodes.ring import Columns

RECENCY = 1.5  # a step is drawn in proportion to its place in the replay, to this power less one
BONUS, ENOUGH_CLUES = 0.3, 5
BLOCK = 1024  # rows that go through a network at once


def blocks(count: int) -> list[slice]:
    return [slice(top, top + BLOCK) for top in range(0, count, BLOCK)]


def features_of(reader: Reader, rows: Columns) -> np.ndarray:
    obs = {name: rows[name] for name in names_of("obs", rows)}
    parts = (from_columns("obs", taken(obs, block)) for block in blocks(len(rows["first"])))
    return np.concatenate(list(map(reader.features, parts)))


def draw_recent(count: int, shape: int | tuple[int, ...]) -> np.ndarray:
    """Indices below `count`, the later ones more often."""
    return (count * np.random.random(shape) ** (1 / RECENCY)).astype(np.int64)


class Table:
    """Arrays with a row for each of the replay's. A step leads from its row to the next, which holds its reward."""

    def __init__(self, rows: Columns, rewards: np.ndarray, actor: Actor, reader: Reader) -> None:
        self.rows, self.rewards, first, memory = rows, rewards, rows["first"], actor.memory
        starts, lengths = spans(first)
        self.left = np.repeat(starts + lengths - 1, lengths) - np.arange(len(first))  # steps to the episode's end
        steps = np.flatnonzero(self.left)
        self.steps = steps[np.argsort(rows["position"][steps], kind="stable")]  # the oldest first
        self._masks = None if rows[MASKS].all() else rows[MASKS]
        edges = pairwise(accumulate([0, *actor.actions.branches]))
        counts = [rows[MASKS][steps, low:high].sum(axis=1) for low, high in edges]
        entropies = [float(np.log(allowed.clip(1)).mean()) for allowed in counts]
        features, has_begun, actions = features_of(reader, rows), ~first[:, None], actor.actions.encode(rows["actions"])
        is_joint = memory.choices is not actor.actions
        chosen = memory.choices.encode(actor.actions.cells_of(rows["actions"])) if is_joint else actions
        self.actions = np.roll(chosen, -1, axis=0)  # those that were taken next
        self.largest_entropies = [sum(entropies)] if is_joint else entropies  # of each branch
        self.changes = change_of(features, np.roll(features, 1, axis=0), memory.usual_change.cpu().numpy()) * has_begun
        self.inputs = np.hstack([features, self.changes, actions * has_begun]) if memory.action_size else features

        # The episodes run side by side, the longest first.
        pieces, size = Pieces(lengths), memory.feature_size
        self.beliefs = np.empty((len(first), memory.belief_size), np.float32)
        self.states = np.empty((len(first), memory.core.state_size), np.float32)  # the core's, before each row
        self.beliefs[:, :size], state = features, np.zeros((pieces.count, memory.core.state_size), np.float32)
        for now in np.split(pieces.indices(starts), pieces.sizes.cumsum()[:-1]):
            self.states[now] = state[: len(now)]
            self.beliefs[now, size:], state = reader.step(self.inputs[now], state[: len(now)])

    def seen_at(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Beliefs and masks."""
        return self.beliefs.take(rows, axis=0), None if self._masks is None else self._masks[rows]

    def add_novelty(self, feature_size: int) -> None:
        """Until the task has given a few clues, rare observations pay. A clue is as for PPO's bonus."""
        steps, rewards, is_over = ~self.rows["first"], self.rewards, self.rows["terminated"]
        clues = np.count_nonzero(((rewards != np.median(rewards[steps])) | (is_over & (rewards != 0))) & steps)
        if clues < ENOUGH_CLUES:
            points = Waves(feature_size).points(self.beliefs[:, :feature_size])
            rare = rarity(points, np.eye(points.shape[1]) + points.T @ points)
            self.rewards = rewards + np.float32(BONUS * (1 - clues / ENOUGH_CLUES)) * (rare / rare.mean() - 1) * steps

    def returns(self, gamma: float, n_steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each row: the next `n_steps` rewards' discounted sum, the row reached, and the discount on its value."""
        rows, counts = np.arange(len(self.left)), np.minimum(self.left, n_steps)
        sums = sum(np.roll(self.rewards, -1 - k) * (k < counts) * gamma**k for k in range(n_steps))
        # In a short episode the memory tells the time. So no belief that is learned from is like the one at the time
        # limit, whose value would be free to drift. There the limit counts as an ending.
        _, lengths = spans(self.rows["first"])
        is_over = self.rows["terminated"] | (self.rows["truncated"] & np.repeat(lengths - 1 <= LONGEST, lengths))
        discounts = gamma**counts * ~is_over[rows + counts]
        return np.asarray(sums, np.float32), rows + counts, discounts.astype(np.float32)

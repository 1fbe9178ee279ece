"""One pass over a rollout, of which other workers may hold further parts."""

from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from recall_rl.agents.learners.ppo.batch import Minibatch, Objective
from recall_rl.agents.learners.ppo.rollout import Rollout


def epoch_of(rollout: Rollout, batch_size: int | None, objective: Objective, standardize: bool) -> Iterator[Minibatch]:
    """This worker's part of each minibatch. All get as many, and `standardize` goes by the whole's advantages."""
    own, peers = rollout.minibatches(batch_size, objective), rollout.peers
    if peers.count == 1:
        yield from map(Minibatch.standardized, own) if standardize else own
        return
    batches = list(own)
    sums = np.zeros((-(-rollout.active.size // (batch_size or rollout.active.size)), 3))  # for the most there can be
    for row, batch in zip(sums, batches, strict=False):
        advantages = batch.advantages.astype(np.float64)
        row[:] = len(advantages), advantages.sum(), advantages.dot(advantages)
    for (rows, total, squares), part in zip_longest(peers.sum(sums).tolist(), batches):
        if not rows:
            return
        batch = part._replace(share=len(part.advantages) / rows) if part else _stand_in(rollout, objective)
        if standardize and rows > 1:
            deviation = np.sqrt(max(squares - total**2 / rows, 0) / (rows - 1)) + 1e-8
            centred = batch.advantages.astype(np.float64) - total / rows
            batch = batch._replace(advantages=(centred / deviation).astype(np.float32))
        yield batch


def _stand_in(rollout: Rollout, objective: Objective) -> Minibatch:
    """One row that counts for nothing, so that a worker which has run out still takes the step with the others."""
    active = rollout.active
    rollout.active = np.arange(active.size).reshape(active.shape) == active.argmax()
    batch = next(rollout.minibatches(None, objective))
    rollout.active = active
    return batch._replace(share=0.0)

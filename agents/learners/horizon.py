"""How long a task's episodes are and how far apart its rewards, from the run's own steps. It needs no probe."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from recall_rl.base.peers import ALONE, Peers

RECENT = 64  # episodes
SHORTEST, LONGEST = 10, 100  # steps that a discount spans, unless rewards lie further apart


def gap_of(lengths: np.ndarray, changes: np.ndarray) -> float:
    """Steps to a clue, in those episodes whose reward has changed at all. A lone clue is two changes."""
    return float(lengths[changes > 0].sum() / max(1, np.ceil(changes / 2).sum()))


def discount_for(length: float, reach: float, times: int = 1, longest: float = LONGEST) -> float:
    """It spans an episode so many `times`, within limits. `reach` raises the upper one."""
    return 1 - 1 / max(min(times * length, max(times * longest, reach)), times * SHORTEST)


@dataclass
class Horizon:
    """A clue is a reward that differs from the one before, so neither their units nor their offset matters."""

    steps: float = 0  # of one worker
    length: float = 0  # of the usual episode
    gap: float = 0  # steps to a clue
    age: int = 0  # of the usual running episode
    ended: list[list[float]] = field(default_factory=list)  # the recent episodes' lengths and changes of reward

    @property
    def is_even(self) -> bool:
        """Whether the recent episodes all had one length."""
        return len({length for length, _ in self.ended}) == 1

    def observe(
        self, running: np.ndarray, rewards: np.ndarray, starts: np.ndarray, dones: np.ndarray, active: np.ndarray,
        peers: Peers = ALONE,
    ) -> None:  # fmt: skip
        """Arrays are [steps, envs]. `running` [3, envs] carries each episode's age, changes and last reward on."""
        (ages, changes, last), ended = running, []
        for reward, is_first, is_last, is_real in zip(rewards, starts & active, dones & active, active, strict=True):
            ages[is_first] = changes[is_first] = 0
            changes += is_real & (reward != last) & (ages > 0)
            ages += is_real
            np.copyto(last, reward, where=is_real)
            if is_last.any():
                ended += running[:2, is_last].T.tolist()
                running[:2, is_last] = 0
        workers = peers.gather([ended[-RECENT:], running[:2].T.tolist()])
        ended, going = ([row for own in workers for row in own[part]] for part in (0, 1))
        self.steps += float(peers.sum(np.array(active.sum()))) / peers.count
        self.ended, self.age = (self.ended + ended)[-RECENT:], int(np.median([age for age, _ in going]))
        self.length = max(self.age, float(np.mean([length for length, _ in self.ended] or 0)))
        self.gap = gap_of(*np.array(self.ended + going).T)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(asdict(Horizon(**state)))

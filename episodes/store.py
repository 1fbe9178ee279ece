"""The storage under both buffers: each observation once, and any step in reach of one vectorised read.

Two rings hold everything. `steps` has a row per step, with the observation that the step began with; a vector step
is `n_envs` consecutive rows. `episodes` has a row per episode, with its final observation, in order of finishing.
While envs are streaming, its last `n_envs` rows are their running episodes, which every vector step writes anew.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from recall_rl.base.arrays import Arrays
from recall_rl.episodes.columns import EXTRAS, MASKS, from_columns, names_of, to_columns
from recall_rl.episodes.mapped import MappedRing
from recall_rl.episodes.ring import Columns, Ring

# Bits of an episode's "ending".
TERMINATED = 1
TRUNCATED = 2


class Draw(NamedTuple):
    """Steps drawn from a store. Each field is int64 [k]."""

    handles: np.ndarray
    steps: np.ndarray  # counted from the episode's true start
    lengths: np.ndarray  # so far, if the episode is running
    firsts: np.ndarray  # the episode's first step still held


class Transitions(NamedTuple):
    actions: Arrays
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class EpisodeStore:
    """Filled either by `append`, which keeps the latest `capacity // n_envs` steps of each env, or by `add`.

    It trusts the shapes, dtypes and values of what it is given, and copies all that goes in or out.
    A finished episode keeps its handle; a running one's handle lasts until the next write.
    Readers take integer arrays of handles and steps that broadcast together.
    """

    def __init__(self, capacity: int | None = None, n_envs: int = 1) -> None:
        self.n_envs = n_envs
        self.capacity = None if capacity is None else max(capacity // n_envs, 1) * n_envs
        self.steps = Ring(self.capacity)
        # Beside the final observation and mask: "start", the position of step 0 in `steps`; "length"; "ending"; and
        # "tickets", the running total of `_tickets` over all earlier episodes.
        self.episodes = Ring()
        self._running = 0
        self._names: dict[str, list[str]] = {}

    def __len__(self) -> int:
        """The number of rows held: steps, and any that were not `active`."""
        return len(self.steps)

    @property
    def nbytes(self) -> int:
        return self.steps.nbytes + self.episodes.nbytes

    def append(
        self,
        obs: Arrays,
        actions: Arrays,
        rewards: np.ndarray,
        next_obs: Arrays,
        terminated: np.ndarray,
        truncated: np.ndarray,
        action_masks: np.ndarray | None = None,
        next_action_masks: np.ndarray | None = None,
        active: np.ndarray | None = None,
        starts: np.ndarray | None = None,
    ) -> np.ndarray:
        """Add one step of each env; all arrays are [n_envs, ...], and a mask of None allows everything.

        An env that `starts`, or whose `obs` is not its last `next_obs`, was reset: its episode is closed as truncated.
        One that is not `active` adds no step, whether it is between episodes or waits in the middle of one.
        Returns the handle of the episode that each env's step joined.
        """
        count = self.n_envs
        rows, finals = to_columns("obs", obs), to_columns("obs", next_obs)
        lengths = self._take_running(rows, starts) + (1 if active is None else active)
        rows |= to_columns("actions", actions) | {"rewards": rewards}
        if action_masks is not None:
            rows[MASKS] = action_masks
        if next_action_masks is not None:
            finals[MASKS] = next_action_masks
        self._align_masks(rows, finals)
        firsts = self.steps.tail + np.arange(count) - (lengths - 1) * count
        for env in () if active is None else np.flatnonzero(~active & (lengths > 0)).tolist():
            self._postpone(rows, env, firsts[env] - count)
        if self.capacity is not None and len(self.steps) == self.capacity:
            self._forget_vector_step()
        self.steps.push(rows)

        table = finals | {"start": firsts, "length": lengths, "ending": _endings(terminated, truncated)}
        handles = self.episodes.tail + np.arange(count)
        if endings := np.count_nonzero(table["ending"]):
            ended = table["ending"] > 0
            handles = np.where(ended, self.episodes.tail + ended.cumsum() - 1, handles + endings)
            self._push_episodes({name: column[ended] for name, column in table.items()})
            table |= {"length": np.where(ended, 0, lengths), "ending": np.zeros(count, np.uint8)}
        self._push_episodes(table)
        self._running = count
        return handles

    def close_running(self) -> None:
        """End every running episode as truncated."""
        self._take_running({}, np.ones(self.n_envs, np.bool_))

    def add(self, states: Columns, outcomes: Columns, terminated: np.ndarray, truncated: np.ndarray) -> None:
        """Add a whole episode: the columns with T + 1 rows, those with T, and [1] of each flag."""
        rows = {name: array[:-1] for name, array in states.items()} | outcomes
        finals = {name: array[-1:] for name, array in states.items()}
        self._align_masks(rows, finals)
        place = {"start": np.array([self.steps.tail]), "length": np.array([len(rows["rewards"])])}
        self.steps.push(rows)
        self._push_episodes(finals | place | {"ending": _endings(terminated, truncated)})
        self.steps.release()
        self.episodes.release()

    def adopt(self, rows: Columns, finals: Columns, table: Columns, first: int, mapped: bool) -> None:
        """Hold these very arrays, in place of all else. `table` has each episode's length and last flags."""
        lengths = np.array(table["length"], np.int64)
        starts, endings = lengths.cumsum() - lengths, _endings(table["terminated"], table["truncated"])
        finals = finals | {"start": starts, "length": lengths, "ending": np.array(endings), "tickets": starts.copy()}
        self.steps, self.episodes = (MappedRing(), MappedRing()) if mapped else (Ring(), Ring())
        self.steps.hold(rows, 0)
        self.episodes.hold(finals, first)

    def drop_oldest(self) -> None:
        """Forget the oldest of the episodes that `add` added."""
        self.steps.head += self.episodes.item("length", self.episodes.head)
        self.episodes.head += 1

    def draw(self, count: int, rng: np.random.Generator) -> Draw:
        """`count` of the steps held, uniformly and with replacement."""
        if not len(self):
            raise ValueError("Cannot sample from an empty buffer")
        table = self.episodes
        low, high = table.item("tickets", table.head), self._total_tickets()
        found = np.zeros((4, 0), np.int64)
        # Tickets of steps that have since been forgotten are drawn again. They are at most half of all.
        while missing := count - found.shape[1]:
            tickets = rng.integers(low, high, missing)
            handles = table.search("tickets", tickets)
            slots = table.slots(handles)
            lengths, firsts = table.take("length", slots), self._firsts(table.take("start", slots))
            steps = lengths - 1 - (tickets - table.take("tickets", slots))
            found = np.concatenate([found, np.array([handles, steps, lengths, firsts])[:, steps >= firsts]], axis=1)
        return Draw(*found)

    def lengths(self, handles: np.ndarray) -> np.ndarray:
        return self.episodes.take("length", self.episodes.slots(handles))

    def observations(self, handles: np.ndarray, steps: np.ndarray) -> Arrays:
        """What each step began with. Step T, the episode's length, gives its final or latest observation."""
        return from_columns("obs", self._gather_states(self._names_of("obs"), handles, steps))

    def action_masks(self, handles: np.ndarray, steps: np.ndarray) -> np.ndarray | None:
        """The masks that go with `observations`, or None if the store has never been given one."""
        return self._gather_states([MASKS], handles, steps)[MASKS] if MASKS in self.steps else None

    def transitions(self, handles: np.ndarray, steps: np.ndarray) -> Transitions:
        """What happened at each step below T."""
        slots, episode_slots, remaining = self._locate(handles, steps, 1)
        endings = self.episodes.take("ending", episode_slots) * (remaining == 1)
        actions = from_columns("actions", {name: self.steps.take(name, slots) for name in self._names_of("actions")})
        return Transitions(
            actions, self.steps.take("rewards", slots), endings & TERMINATED > 0, endings & TRUNCATED > 0
        )

    def extras(self, handles: np.ndarray, steps: np.ndarray) -> Columns | None:
        """A user's own fields of each step below T, or None if there are none."""
        if not (names := self._names_of(EXTRAS)):
            return None
        slots = self._locate(handles, steps, 1)[0]
        return {name.partition("/")[2]: self.steps.take(name, slots) for name in names}

    def state_dict(self) -> dict[str, Any]:
        """Nested dicts of arrays and integers. A store that loads them makes the same draws as this one."""
        settings = {"capacity": self.capacity, "n_envs": self.n_envs, "running": self._running}
        return settings | {"steps": self.steps.state_dict(), "episodes": self.episodes.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (state["capacity"], state["n_envs"]) != (self.capacity, self.n_envs):
            raise ValueError(
                f"The saved buffer is for {state['capacity']} steps from {state['n_envs']} env(s), "
                f"but this one is for {self.capacity} steps from {self.n_envs}"
            )
        steps, episodes, running = Ring(self.capacity), Ring(), int(state["running"])
        steps.load_state_dict(state["steps"])
        episodes.load_state_dict(state["episodes"])
        self.steps, self.episodes, self._running, self._names = steps, episodes, running, {}

    def _names_of(self, field: str) -> list[str]:
        if field not in self._names or not self._names.get("obs"):
            self._names[field] = names_of(field, self.steps.layout())
        return self._names[field]

    def _take_running(self, obs: Columns, starts: np.ndarray | None) -> np.ndarray:
        """Remove the running rows, close the episodes that `obs` does not continue, and return the others' lengths."""
        if not self._running:
            return np.zeros(self.n_envs, np.int64)
        table = self.episodes
        slots = table.slots(np.arange(table.tail - self._running, table.tail))
        table.tail -= self._running
        self._running = 0
        lengths = table.take("length", slots)
        cut = np.zeros(self.n_envs, np.bool_) if starts is None else starts.copy()
        for name, array in obs.items():
            if np.count_nonzero(differs := table.take(name, slots) != array):
                cut |= differs.reshape(self.n_envs, -1).any(axis=1)
        cut &= lengths > 0
        if np.count_nonzero(cut):
            closed = {name: table.take(name, slots[cut]) for name in table.layout()}
            closed["ending"][:] = TRUNCATED
            self._push_episodes(closed)
            lengths[cut] = 0
        return lengths

    def _postpone(self, rows: Columns, env: int, start: int) -> None:
        """Move a waiting env's episode on by one vector step, the last into `rows`, so that it keeps no gap."""
        positions = np.arange(start, self.steps.tail, self.n_envs)
        slots = self.steps.slots(positions[positions >= self.steps.head])
        for name in rows:
            column, rows[name] = self.steps.take(name, slots), rows[name].copy()
            self.steps.put(name, slots[1:], column[:-1])
            rows[name][env] = column[-1]

    def _align_masks(self, rows: Columns, finals: Columns) -> None:
        """Once there are masks, all rows have them; a row that came with none allows everything."""
        given = rows.get(MASKS, finals.get(MASKS))
        if given is None and MASKS not in self.steps:
            return
        shape = (self.steps.layout()[MASKS] if given is None else given).shape[1:]
        for ring, columns in ((self.steps, rows), (self.episodes, finals)):
            if "rewards" in self.steps and MASKS not in ring:
                ring.add_column(MASKS, np.ones(shape, np.bool_))
            if MASKS not in columns:
                columns[MASKS] = np.ones((len(next(iter(columns.values()))), *shape), np.bool_)

    def _forget_vector_step(self) -> None:
        self.steps.head += self.n_envs
        table = self.episodes
        while len(table):
            last = table.item("start", table.head) + (table.item("length", table.head) - 1) * self.n_envs
            if last >= self.steps.head:
                break
            table.head += 1

    def _tickets(self, lengths: Any) -> Any:
        """An episode's share of a draw: a ticket for each step that was held when its row was written."""
        return lengths if self.capacity is None else np.minimum(lengths, self.capacity // self.n_envs)

    def _total_tickets(self) -> int:
        table, last = self.episodes, self.episodes.tail - 1
        return int(table.item("tickets", last) + self._tickets(table.item("length", last))) if len(table) else 0

    def _push_episodes(self, table: Columns) -> None:
        tickets = self._tickets(table["length"])
        self.episodes.push(table | {"tickets": self._total_tickets() + tickets.cumsum() - tickets})

    def _firsts(self, starts: np.ndarray) -> np.ndarray:
        return np.maximum(-((starts - self.steps.head) // self.n_envs), 0)

    def _locate(self, handles: np.ndarray, steps: np.ndarray, margin: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Slots in both rings, and the steps left in each episode, which must be at least `margin`."""
        table = self.episodes
        if np.count_nonzero((handles < table.head) | (handles >= table.tail)):
            raise IndexError("An episode handle is not in the store")
        slots = table.slots(handles)
        positions = table.take("start", slots) + np.asarray(steps, np.int64) * self.n_envs
        remaining = table.take("length", slots) - steps
        if np.count_nonzero((steps < 0) | (positions < self.steps.head) | (remaining < margin)):
            raise IndexError("A step lies outside what the store holds of its episode")
        return self.steps.slots(positions), slots, remaining

    def _gather_states(self, names: list[str], handles: np.ndarray, steps: np.ndarray) -> Columns:
        slots, episode_slots, remaining = self._locate(handles, steps, 0)
        columns = {name: self.steps.take(name, slots) for name in names}
        if np.count_nonzero(final := remaining == 0):
            final_slots = np.broadcast_to(episode_slots, final.shape)[final]
            for name, column in columns.items():
                column[final] = self.episodes.take(name, final_slots)
        return columns


def _endings(terminated: np.ndarray, truncated: np.ndarray) -> np.ndarray:
    return terminated * np.uint8(TERMINATED) + truncated * np.uint8(TRUNCATED)

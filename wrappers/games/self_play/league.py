"""When to take a snapshot, whom to play next, and what a result does to the ratings."""

import math
import sys
import warnings
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
from pydantic import FiniteFloat
from stable_baselines3.common.base_class import BaseAlgorithm

from recall_rl.base.settings import Positive, Share, read_settings
from recall_rl.wrappers.games.game import Seat
from recall_rl.wrappers.games.self_play.pool import Pool, Snapshot

VERSION = 1
# As in ML-Agents, so that ratings are comparable with its users' curves.
ELO_SCALE, ELO_K = 400, 1
# Learner steps between fresh copies for the learner's teammates.
TEAMMATE_STEPS = 1000


@dataclass(frozen=True)
class Settings:
    save_steps: Positive = 20_000
    swap_steps: Positive = 2_000
    window: Positive = 10
    play_against_latest_model_ratio: Share = 0.5
    initial_elo: FiniteFloat = 1200.0


@dataclass
class Progress:
    steps_since_save: int = 0  # the learner's
    steps_since_swap: int = 0  # the opponents'
    steps_since_teammate: int = 0
    wins: int = 0
    draws: int = 0
    losses: int = 0
    # For `train_teams`: how many turns have ended, whose is running, and this learner's steps in it.
    turn: int = 0
    learning_team: str | None = None
    steps_in_turn: int = 0


class Opponent(NamedTuple):
    snapshot: Snapshot
    is_latest: bool

    def state_dict(self) -> dict[str, Any]:
        return {"snapshot": self.snapshot.state_dict(), "is_latest": self.is_latest}


class Match(NamedTuple):
    """Who plays one game."""

    number: int  # the learner's seat rotates with it
    side: int
    seat: Seat
    opponent: Opponent | None  # None plays at random
    teammate: Snapshot | None


class League:
    """All of self-play that outlives a game, and so the module that a checkpoint holds."""

    rival: "League | None"  # the other team's, when each has a model
    had_rival: bool  # whether it was saved with one
    # For games that start now; None until one does.
    _opponent: Opponent | None
    _teammate: Snapshot | None

    def __init__(self, settings: Settings) -> None:
        self.team: str | None = None  # the learner's, unless it plays for both
        self.settings, self.rng = read_settings(Settings, settings), np.random.default_rng()
        self._is_restored = False
        self._start_afresh()

    @property
    def opponents(self) -> Pool:
        return (self.rival or self).pool

    def is_stranger(self, model: BaseAlgorithm) -> bool:
        """Another model than the last starts a league of its own, unless it came with one."""
        return self.pool.model is not None and self.pool.model is not model and not self._is_restored

    def attach(self, model: BaseAlgorithm, rival: "League | None") -> None:
        if self.is_stranger(model):
            self._start_afresh()
        self.pool.model, self._is_restored = model, False
        if not self.pool.snapshots:
            self.pool.add()
        if rival is not None and rival is not self.rival:
            self.rival = rival
            self.swap()

    def opponent(self) -> Opponent:
        """For a game that starts now."""
        if self._opponent is None:
            pool = self.opponents
            is_latest = self.rng.random() < self.settings.play_against_latest_model_ratio
            snapshot = pool.freeze() if is_latest else pool.snapshots[self.rng.integers(len(pool.snapshots))]
            self._opponent = Opponent(snapshot, bool(is_latest))
        return self._opponent

    def teammate(self) -> Snapshot:
        if self._teammate is None:
            self._teammate = self.pool.freeze()
        return self._teammate

    def swap(self) -> None:
        """Games that start from now on get a newly drawn opponent."""
        self._opponent, self.progress.steps_since_swap = None, 0

    def count(self, learner_steps: int, opponent_steps: int) -> None:
        progress = self.progress
        progress.steps_in_turn += learner_steps
        progress.steps_since_save += learner_steps
        progress.steps_since_teammate += learner_steps
        progress.steps_since_swap += opponent_steps
        if progress.steps_since_save > self.settings.save_steps:
            progress.steps_since_save = 0
            self.pool.add()
        if progress.steps_since_teammate > TEAMMATE_STEPS:
            self._teammate, progress.steps_since_teammate = None, 0
        if progress.steps_since_swap > self.settings.swap_steps:
            self.swap()

    def rate(self, opponent: Opponent, score: float) -> None:
        """`score` is the learner's: 1, 0.5 or 0."""
        # The other team's model rests while this one learns, so its latest copy is the model itself.
        rated = self.opponents if opponent.is_latest and self.rival else opponent.snapshot
        expected = (1 + math.tanh((self.pool.rating - rated.rating) * math.log(10) / (2 * ELO_SCALE))) / 2
        change = ELO_K * (score - expected)
        self.pool.rating += change
        rated.rating -= change
        self.progress.wins += score == 1
        self.progress.draws += score == 0.5
        self.progress.losses += score == 0

    def log(self) -> None:
        if logger := getattr(self.pool.model, "logger", None):  # `learn` makes it
            logger.record("self_play/elo", self.pool.rating)
            for name in "wins", "draws", "losses":
                logger.record(f"self_play/{name}", getattr(self.progress, name))

    def store_matches(self, matches: list[Match]) -> dict[str, Any]:
        """Each snapshot is stored once, however many games it is in."""
        opponents = list(dict.fromkeys(match.opponent for match in matches))
        teammates = list(dict.fromkeys(match.teammate for match in matches))
        return {
            "opponents": [opponent and opponent.state_dict() for opponent in opponents],
            "teammates": [teammate and teammate.state_dict() for teammate in teammates],
            "rows": [[*one[:3], opponents.index(one.opponent), teammates.index(one.teammate)] for one in matches],
        }

    def restore_matches(self, state: dict[str, Any]) -> list[Match]:
        opponents = [one and self._restored(one) for one in state["opponents"]]
        teammates = [one and Snapshot.of(one, [self._teammate]) for one in state["teammates"]]
        return [Match._make([*who, opponents[i], teammates[j]]) for *who, i, j in state["rows"]]

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "team": self.team,
            "pool": self.pool.state_dict(),
            "progress": asdict(self.progress),
            "opponent": self._opponent and self._opponent.state_dict(),
            "teammate": self._teammate and self._teammate.state_dict(),
            "has_rival": self.rival is not None or self.had_rival,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["version"] > VERSION:
            raise ValueError(f"This self-play state has version {state['version']}, and needs a newer Recall")
        self.pool.load_state_dict(state["pool"])
        self.progress = Progress(**state["progress"])
        # Given both sides to play, one team's model leaves the other behind, and goes on against its own past.
        self.had_rival = bool(state["has_rival"]) and self.team is not None
        if not self.had_rival:
            self.rival = None
        elif state["team"] != self.team:
            warnings.warn(
                f"This model learnt to play for team {state['team']!r}, but its new env has team={self.team!r}",
                stacklevel=2,
            )
        self._opponent = None
        if (opponent := state["opponent"]) and self.had_rival == bool(state["has_rival"]):
            self._opponent = self._restored(opponent)
        self._teammate = state["teammate"] and Snapshot.of(state["teammate"])
        self._is_restored = True

    def _restored(self, opponent: dict[str, Any]) -> Opponent:
        held = [*self.opponents.snapshots, self._opponent and self._opponent.snapshot]
        return Opponent(Snapshot.of(opponent["snapshot"], held), bool(opponent["is_latest"]))

    def _start_afresh(self) -> None:
        self.pool = Pool(min(int(self.settings.window), sys.maxsize), float(self.settings.initial_elo))
        self.progress, self.had_rival = Progress(), False
        self.rival = self._opponent = self._teammate = None

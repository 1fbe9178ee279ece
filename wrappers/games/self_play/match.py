"""Who plays the game at one table."""

from dataclasses import dataclass
from typing import Any

from recall_rl.wrappers.games.self_play.league import League, Opponent
from recall_rl.wrappers.games.self_play.pool import Snapshot


@dataclass
class Match:
    number: int  # the learner's seat rotates with it
    side: int
    seat: Any
    opponent: Opponent | None = None  # None plays at random
    teammate: Snapshot | None = None


def store_matches(matches: list[Match]) -> dict[str, Any]:
    """Each snapshot is stored once, however many games it is in."""
    opponents = list(dict.fromkeys(match.opponent for match in matches))
    teammates = list(dict.fromkeys(match.teammate for match in matches))
    return {
        "opponents": [opponent and opponent.state_dict() for opponent in opponents],
        "teammates": [teammate and teammate.state_dict() for teammate in teammates],
        "rows": [
            [match.number, match.side, match.seat, opponents.index(match.opponent), teammates.index(match.teammate)]
            for match in matches
        ],
    }


def restore_matches(state: dict[str, Any], league: League) -> list[Match]:
    opponents = [
        one and Opponent(league.known(Snapshot.of(one["snapshot"]), is_teammate=False), bool(one["is_latest"]))
        for one in state["opponents"]
    ]
    teammates = [one and league.known(Snapshot.of(one), is_teammate=True) for one in state["teammates"]]
    return [
        Match(number, side, seat, opponents[opponent], teammates[teammate])
        for number, side, seat, opponent, teammate in state["rows"]
    ]

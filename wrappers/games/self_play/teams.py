"""Who plays with whom in a PettingZoo game."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from recall_rl.base.arguments import unknown_name
from recall_rl.wrappers.games.sides import Side

Lineup = Mapping[str, Sequence[Any]]  # seats, by team


def find_teams(game: Any, lineup: Lineup | None) -> tuple[Side, Side]:
    """Unless `lineup` says, two seats are two teams, and more are grouped by name: "red_0", "red_1", "blue_0"."""
    seats = list(game.possible_agents)
    if lineup is None:
        lineup = _group_by_name(seats)
    elif not isinstance(lineup, Mapping) or not all(isinstance(one, list | tuple) and one for one in lineup.values()):
        raise ValueError(f"teams must map each team's name to a list of its agents, not {lineup!r:.200}")
    if len(lineup) != 2:
        raise ValueError(
            f"Self-play needs exactly two teams, but this game has {len(lineup)}: {list(lineup)!r:.200}. "
            "If its agents do form two teams, name them: teams={'red': [...], 'blue': [...]}. "
            "If they all cooperate, use Team, or on the command line --set team=true."
        )
    listed = [seat for members in lineup.values() for seat in members]
    if len(listed) != len(seats) or any(seat not in listed for seat in seats):
        raise ValueError(f"teams must list each of the game's agents once: {seats!r:.200}, not {listed!r:.200}")
    first, second = (Side(str(name), members, game) for name, members in lineup.items())
    return first, second


def is_one_team(seats: list[Any]) -> bool:
    """Whether the names show no two sides: they are all alike but for a number, and are not just two."""
    return len(seats) != 2 and len(_by_name(seats)) == 1


def _group_by_name(seats: list[Any]) -> Lineup:
    groups = _by_name(seats)
    return {str(seat): [seat] for seat in seats} if len(seats) == 2 or len(groups) == 1 else groups


def _by_name(seats: list[Any]) -> Lineup:
    groups: dict[str, list[Any]] = {}
    for seat in seats:
        groups.setdefault(re.sub(r"[_ -]?\d+$", "", str(seat)), []).append(seat)
    return groups


def team_index(teams: tuple[Side, Side], team: object) -> int:
    """0 or 1, for a team's name or position."""
    names = [one.name for one in teams]
    if str(team) in names:
        return names.index(str(team))
    if isinstance(team, Integral) and not isinstance(team, bool) and int(team) in (0, 1):
        return int(team)
    raise ValueError(unknown_name("team", team, names))

"""Which of a table's columns hold what. Names match in any letter case."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from recall_rl.base.arguments import unknown_name
from recall_rl.base.arrays import SINGLE

# One column, several that form a vector, or for a Dict space either of these for each key.
Names: TypeAlias = str | Sequence[str] | Mapping[str, str | Sequence[str]]
Places: TypeAlias = dict[str, dict[str, list[int]]]  # by role and then by key: the columns' indices

_PARTS = r"(?:[ _./\[]\s*\S.*|\d+)?"  # as in obs_speed, obs[0] and obs0
# In the order in which they claim columns, so that "action_mask" is no part of the action.
USUAL = {
    "next_observations": rf"(?:next[ _]?(?:obs|observations?|states?)|obs[ _]next){_PARTS}",
    "action_masks": rf"action[ _]?masks?{_PARTS}",
    "observations": rf"(?:obs|observations?|states?){_PARTS}",
    "actions": rf"(?:act|actions?){_PARTS}",
    "reward": r"(?:rewards?|rew)(?: ?[(\[].*)?",  # with any unit
    "terminated": "terminated|terminals?|terminations?|is[ _]terminal",
    "truncated": "truncated|truncations?|timeouts?",
    "done": "dones?|is[ _]last",
    "first": "episode[ _]starts?|is[ _]first",
    "episode": "(?:episodes?|ep|trajectory|traj)(?:[ _]?(?:ids?|index|idx|number))?",
}
VECTORS = "next_observations", "action_masks", "observations", "actions"


def plain(name: object) -> str:
    return " ".join(str(name).split()).casefold()


def all_of(places: Places) -> list[int]:
    return [index for parts in places.values() for part in parts.values() for index in part]


def count_known(names: Iterable[object], given: Mapping[str, Names]) -> int:
    """How much a row of cells looks like the header."""
    wanted = {plain(name) for role in given for part in _by_key(role, given[role]).values() for name in part}
    return sum(name in wanted or bool(re.fullmatch("|".join(USUAL.values()), name)) for name in map(plain, names))


def find_places(names: Sequence[object], given: Mapping[str, Names]) -> Places:
    known, places = list(map(plain, names)), Places()

    def index_of(name: str) -> int:
        if plain(name) not in known:
            raise ValueError(unknown_name("column", name, map(str, names)))
        return known.index(plain(name))

    for role in given:
        places[role] = {key: list(map(index_of, part)) for key, part in _by_key(role, given[role]).items()}
    for role in [role for role in USUAL if role not in given]:
        taken = all_of(places)
        found = [index for index, name in enumerate(known) if re.fullmatch(USUAL[role], name) and index not in taken]
        found = [index for index in found if known[index].isalpha()] or found  # "action", and not "action_name" too
        if len(found) > 1 and role not in VECTORS:
            raise ValueError(f"the columns {[names[i] for i in found]} could each be the {role}. Name one as {role}=")
        if all(numbers := [re.findall(r"\d+", known[index]) for index in found]) and _is_one_series(known, found):
            found = [index for _, index in sorted(zip([list(map(int, one)) for one in numbers], found, strict=True))]
        if found and not (role == "next_observations" and "observations" in given):
            places[role] = {SINGLE: found}
    for role in [role for role in ("observations", "actions") if role not in places]:
        raise ValueError(
            f"it is not clear which columns hold the {role}. Name them as {role}=[...], or in a run as "
            f"demo_columns.{role}. The columns are {list(map(str, names))!s:.400}"
        )
    if "next_observations" not in given and (following := _next_to(places["observations"], known)):
        places["next_observations"] = following
    for index in all_of(places):
        if known.count(known[index]) > 1:
            raise ValueError(f"two columns have the name {names[index]!r}")
    return places


def _next_to(observations: dict[str, list[int]], names: list[str]) -> dict[str, list[int]] | None:
    """The columns that have these ones' names with "next" before or after, if each has one."""
    bases = {re.sub("^next[ _]?|[ _]next$", "", name): index for index, name in enumerate(names) if "next" in name}
    if all(names[index] in bases for part in observations.values() for index in part):
        return {key: [bases[names[index]] for index in part] for key, part in observations.items()}
    return None


def _is_one_series(names: list[str], indices: list[int]) -> bool:
    """Then they go by their numbers, since a sorted header has obs_10 before obs_2."""
    return len({re.sub(r"\d+", "", names[index]) for index in indices}) == 1


def _by_key(role: str, names: Names) -> dict[str, list[str]]:
    given = names if isinstance(names, Mapping) and role in VECTORS else {SINGLE: names}
    parts = {key: np.ravel(np.array(part, object)).tolist() for key, part in given.items()}
    if not parts or not all(parts.values()) or (role not in VECTORS and len(parts[SINGLE]) > 1):
        raise ValueError(f"{role} must name one column{' or more' * (role in VECTORS)}, not {names!r}")
    return parts

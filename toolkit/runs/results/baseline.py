"""A rule of the user's own, scored on the same episodes as the agent."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recall_rl.runs.files.folder import RunFolder, write_text
from recall_rl.runs.results.intervals import half_interval


def keep_returns(folder: RunFolder, rule: Callable[..., object], returns: np.ndarray) -> None:
    name = getattr(rule, "__name__", type(rule).__name__)
    write_text(folder.baseline, json.dumps({"name": name, "returns": returns.tolist()}) + "\n")


def kept_returns(folder: RunFolder) -> tuple[str, list[float]] | None:
    """With the rule's name, which is only ever shown."""
    if not folder.baseline.is_file():
        return None
    try:
        kept = json.loads(folder.baseline.read_bytes())
        return str(kept["name"]), list(map(float, kept["returns"]))
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{folder.baseline} is damaged ({error!r}). Delete it, or give the baseline again.") from None


def compare(own: np.ndarray, name: str, returns: Sequence[float]) -> dict[str, Any]:
    """Episode by episode, with a 95% interval unless there is only one."""
    count = min(len(own), len(returns))
    gains = own[:count] - returns[:count]
    gain, reach = float(gains.mean()), float(half_interval(gains)) if count > 1 else None
    figures = {"name": name, "episodes": count, "mean_return": float(np.mean(returns[:count])), "difference": gain}
    return figures | {"interval": None if reach is None else [gain - reach, gain + reach]}

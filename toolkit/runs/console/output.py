"""Results go to standard output, and notices and errors to standard error."""

import contextlib
import json
import re
import sys
import traceback
from pathlib import Path
from typing import Any, TextIO

from gymnasium.error import Error as GymnasiumError

MOST_SHOWN_NUMBERS, MOST_CHARACTERS = 8, 1500
# Those that Recall raises on purpose, with a message that stands by itself.
_DELIBERATE = ValueError, TypeError, OSError, RuntimeError, ImportError, FloatingPointError
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]+")


def say(*lines: str) -> None:
    write("".join(f"{one_line(line)}\n" for line in lines), sys.stdout)


def say_json(value: object) -> None:
    write(json.dumps(value) + "\n", sys.stdout)


def notice(text: str) -> None:
    write(f"notice: {one_line(text).removeprefix('WARN: ')}\n", sys.stderr)


def complain(text: str) -> None:
    write(f"error: {one_line(text)}\n", sys.stderr)


def one_line(text: str) -> str:
    """Names from files are shown too, and must not steer the terminal."""
    return _CONTROLS.sub(" ", _COLOURS.sub("", text)).rstrip()


def write(text: str, stream: TextIO) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    # A closed pipe or terminal must not end a run.
    with contextlib.suppress(OSError):
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


def number(value: float) -> str:
    if 0 < abs(value) < 0.0005:
        return f"{value:.3g}"
    return f"{value:,.3f}" if abs(value) < 100 else f"{value:,.1f}"


def way_name(deterministic: bool) -> str:
    return "deterministic" if deterministic else "sampled"


def score_line(score: dict[str, Any] | None) -> str:
    if score is None:
        return "No episode ended, so there is no score."
    if score.get("from_training"):
        episodes = f"the last {score['episodes']} training episodes"
    else:
        manner = f"{way_name(score['deterministic'])} actions"
        manner += f", memory cleared every {score['forget_every']} step(s)" if score["forget_every"] else ""
        episodes = f"{score['episodes']} episodes with {manner}"
    line = f"Score: {number(score['mean_return'])} mean return over {episodes}"
    line += f" (min {number(score['min_return'])}, max {number(score['max_return'])})."
    if "trial" in score and not score["deterministic"]:
        sampled, likeliest = (number(score["trial"][way]) for way in ("sampled", "deterministic"))
        line += f" The model samples, as that beat its likeliest actions in a trial, by {sampled} to {likeliest}."
    if "wins" in score:
        line += f" Against random moves: {score['wins']} won, {score['draws']} drawn, {score['losses']} lost."
    if score.get("cut_short"):
        line += f" {score['cut_short']} were cut off at {max(score['lengths']):,} steps"
        line += f"; the reward per step is {number(score['reward_per_step'])}." if "reward_per_step" in score else "."
    if score.get("out_of_time"):
        line += " The time for scoring ran out: raise eval_seconds, or use recall eval."
    if shown := list(score.get("info", {}).items())[:MOST_SHOWN_NUMBERS]:
        rest = ", and more" if len(score["info"]) > len(shown) else ""
        line += f" At an episode's end: {', '.join(f'{name} {number(value)}' for name, value in shown)}{rest}."
    return line


def baseline_line(figures: dict[str, Any]) -> str:
    gain, interval, count = figures["difference"], figures["interval"], figures["episodes"]
    line = f"Baseline: {figures['name']} scores {number(figures['mean_return'])} on the same {count} episodes."
    line += f" The agent is {number(abs(gain))} {'behind' if gain < 0 else 'ahead'}"
    return line + (f" (95% interval of the difference: {' to '.join(map(number, interval))})." if interval else ".")


def describe_error(error: BaseException) -> str:
    """As one line. One that comes from other code, such as a user's env, also gets its type and place."""
    text = " | ".join(line.strip() for line in str(error).splitlines() if line.strip())
    if isinstance(error, OSError) and error.strerror and error.filename:
        text = f"{error.strerror}: {error.filename}"
    elif not isinstance(error, GymnasiumError) and error.__traceback__:
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        is_ours = frame.f_globals.get("__name__", "").startswith("recall_rl.")
        if not (is_ours and isinstance(error, _DELIBERATE)):
            place = f"{Path(frame.f_code.co_filename).name}, line {line}"
            text = f"{type(error).__name__} in {place}" + (f": {text}" if text else "")
    if len(text) > MOST_CHARACTERS:
        text = f"{text[:MOST_CHARACTERS]}…"
    notes = getattr(error, "__notes__", [])
    return " ".join([text if text.endswith((".", "?")) or not notes else f"{text}.", *notes])

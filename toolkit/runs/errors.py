"""An exception as one line."""

import traceback
from pathlib import Path

import gymnasium as gym

MOST_CHARACTERS = 1500
# Those that Recall raises on purpose, with a message that stands by itself.
_DELIBERATE = ValueError, TypeError, OSError, RuntimeError, ImportError, FloatingPointError


def describe_error(error: BaseException) -> str:
    """One that comes from other code, such as a user's env, also gets its type and place."""
    text = " | ".join(line.strip() for line in str(error).splitlines() if line.strip())
    if isinstance(error, OSError) and error.strerror and error.filename:
        text = f"{error.strerror}: {error.filename}"
    elif not isinstance(error, gym.error.Error) and error.__traceback__:
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        is_ours = frame.f_globals.get("__name__", "").startswith("recall_rl.")
        if not (is_ours and isinstance(error, _DELIBERATE)):
            place = f"{Path(frame.f_code.co_filename).name}, line {line}"
            text = f"{type(error).__name__} in {place}" + (f": {text}" if text else "")
    if len(text) > MOST_CHARACTERS:
        text = f"{text[:MOST_CHARACTERS]}…"
    notes = getattr(error, "__notes__", [])
    return " ".join([text if text.endswith((".", "?")) or not notes else f"{text}.", *notes])

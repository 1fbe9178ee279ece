"""A process that holds several envs, and runs functions on them for its parent."""

import pickle
import threading
import time
import traceback
from typing import NamedTuple

import cloudpickle

from recall_rl.base.recipes import from_recipe
from recall_rl.base.workers import Parent, die
from recall_rl.wrappers.vector.serial import SerialVecEnv, monitored

_ORPHAN_CHECK_SECONDS = 0.5


class Failure(NamedTuple):
    """A reply in place of a result."""

    error: bytes  # pickled apart, as some exceptions cannot be unpickled
    summary: str
    trace: str


def serve(parent: Parent) -> None:
    """The first request is a recipe and the rows to build; each later one is a function to call."""
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    venv = None
    while request := parent.receive():
        try:
            if venv is None:
                venv = _build(*pickle.loads(request))
                result = venv.observation_space, venv.action_space, venv.metadata
            else:
                function, *arguments = pickle.loads(request)
                result = function(venv, *arguments)
            reply = cloudpickle.dumps(result)
        except Exception as error:
            reply = pickle.dumps(_failure(error))
        parent.send(reply)
    if venv is not None:
        venv.close()


def _build(instructions: bytes, rows: range) -> SerialVecEnv:
    factory = from_recipe(instructions)
    return SerialVecEnv([lambda: monitored(factory())] * len(rows), first_index=rows[0])


def _failure(error: Exception) -> Failure:
    summary, trace = f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error))
    try:
        pickle.loads(data := cloudpickle.dumps(error))
    except Exception:
        data = pickle.dumps(RuntimeError(summary))
    return Failure(data, " ".join([summary, *(f"({note})" for note in getattr(error, "__notes__", ()))]), trace)


def _die_with(parent: Parent) -> None:
    """An idle worker sees its pipe close and exits by itself. This is for one whose env hangs."""
    while parent.is_alive():
        time.sleep(_ORPHAN_CHECK_SECONDS)
    time.sleep(2 * _ORPHAN_CHECK_SECONDS)
    die()

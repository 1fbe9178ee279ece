"""A process that holds several envs, and runs functions on them for its parent.

It is a new interpreter: a fork can deadlock once torch or JAX has started threads, and `multiprocessing`'s spawn would
run the user's script again. What the script defines travels by cloudpickle. Standard input carries the requests and
standard output the replies, so what an env prints goes to standard error.
"""

import contextlib
import dataclasses
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from recall_rl.base.processes import cause_of_death, kill_group
from recall_rl.wrappers.vector.serial import SerialVecEnv, monitored

# The replies' pipe is set aside before any import can print into it.
_PROGRAM = (
    "import os, sys; sys.path[:] = sys.argv[1:]; replies = os.dup(1); os.dup2(2, 1); "
    f"from {__name__} import serve; serve(replies)"
)
_ORPHAN_CHECK_SECONDS = 0.5


class WorkerError(RuntimeError):
    """An env worker died, or an env in it raised an error while it was built, reset or stepped."""


class Failure(NamedTuple):
    """A reply in place of a result."""

    error: bytes  # pickled apart, as some exceptions cannot be unpickled
    summary: str
    trace: str


class Worker:
    """The parent's end."""

    def __init__(self, index: int, rows: range) -> None:
        self.rows, self.is_busy = rows, False
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", **os.environ},
            # In a group of its own, Ctrl-C does not reach it, and whatever its envs start can be ended with it.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._requests, self._replies, self.pid = self._process.stdin, self._process.stdout, self._process.pid
        envs = f"envs {rows[0]} to {rows[-1]}" if len(rows) > 1 else f"env {rows[0]}"
        self.name = f"Env worker {index} (process {self.pid}, {envs})"

    def send(self, request: bytes) -> None:
        self.is_busy = True
        try:
            _write(self._requests, request)
        except OSError:
            raise self._death() from None

    def receive(self) -> Any:
        try:
            reply = pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            raise self._death() from None
        self.is_busy = False
        return pickle.loads(reply)

    def dismiss(self) -> None:
        """Ask it to close its envs and exit."""
        with contextlib.suppress(OSError, ValueError):
            if not self.is_busy:
                _write(self._requests, b"")  # the pipe's end would not do: a fork of this process may hold it open
        for pipe in self._requests, self._replies:
            with contextlib.suppress(OSError):
                pipe.close()

    def end(self, seconds: float) -> None:
        """Wait that long for its exit, then kill it, and anything that its envs have left running."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(max(seconds, 0))
        finally:
            kill_group(self.pid)
            self._process.kill()
            self._process.wait()

    def _death(self) -> WorkerError:
        try:
            code = self._process.wait(2)
        except subprocess.TimeoutExpired:
            return WorkerError(f"{self.name} stopped answering")
        return WorkerError(f"{self.name} {cause_of_death(code)}")


def recipe(factory: Callable[[], Any]) -> bytes:
    """What a worker needs to build envs as this process would, the ids registered here included."""
    specs = []
    for spec in gym.registry.values():
        with contextlib.suppress(Exception):  # if it is the one in use, gym.make will say that it is missing
            if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
                creator: Any = load_env_creator(spec.entry_point)
                spec = dataclasses.replace(spec, entry_point=creator)
            specs.append(cloudpickle.dumps(spec))
    try:
        return pickle.dumps((sys.argv, specs, cloudpickle.dumps(factory)))
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise TypeError(
            f"The function that builds the env cannot be sent to a worker: {error}. "
            "Create such objects inside the function or the env's constructor."
        ) from error


def serve(replies_descriptor: int) -> None:
    """The worker's end. The first request is a recipe and the rows to build; each later one is a function to call."""
    with open(os.dup(0), "rb") as requests, open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
        if hasattr(os, "register_at_fork"):  # or an env's child would keep the pipe open, and hide this one's death
            os.register_at_fork(after_in_child=lambda: os.dup2(nothing.fileno(), replies_descriptor))
        threading.Thread(target=_die_with_parent, args=(os.getppid(),), daemon=True).start()
        venv = None
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError), open(replies_descriptor, "wb") as replies:
            while request := pickle.load(requests):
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
                _write(replies, reply)
        if venv is not None:
            venv.close()


def from_recipe(instructions: bytes) -> Any:
    """The factory, in a process that now has the same ids and arguments as the one that wrote the recipe."""
    sys.argv, specs, pickled = pickle.loads(instructions)
    factory = pickle.loads(pickled)
    for data in specs:
        with contextlib.suppress(Exception):
            spec = pickle.loads(data)
            gym.registry[spec.id] = spec
    return factory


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


def _write(pipe: IO[bytes], message: bytes) -> None:
    """Pickled once more, so that a message whose contents fail to load is still read whole."""
    pickle.dump(message, pipe)
    pipe.flush()


def _die_with_parent(parent: int) -> None:
    """An idle worker sees its pipe close and exits by itself. This is for one whose env hangs."""
    while os.getppid() == parent:
        time.sleep(_ORPHAN_CHECK_SECONDS)
    time.sleep(2 * _ORPHAN_CHECK_SECONDS)
    kill_group(os.getpid())

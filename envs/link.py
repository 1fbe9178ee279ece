"""What Godot and Unity have in common: games that connect to a port of ours, started by us or from the editor."""

import contextlib
import os
import queue
import secrets
import sys
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ClassVar, Generic, NoReturn, TypeVar

from recall_rl.base.arguments import check_integer, check_number
from recall_rl.envs.output import GameLog
from recall_rl.envs.process import GamePath, GameProcess, find_command

LOOPBACK = "127.0.0.1"
# Waits are cut into slices, to look at the process in between, and since Windows holds back Ctrl-C during one.
WAIT_SLICE = 0.1
QUIT_GRACE = 5.0  # seconds that a game gets to save and quit after it has been asked to
# Godot plays on after an error in a script. If it then stays silent for this many seconds, it will not answer.
SILENCE_AFTER_ERROR = 5.0

Result = TypeVar("Result")


class GameFault(Exception):
    """What a game did wrong, worded to follow its name: "sent ...", "exited ..."."""


class GameError(RuntimeError):
    """A game failed, and has been stopped."""


class Link(ABC):
    """One game: its port, and its process if we started it. It listens from the moment it is made."""

    engine: ClassVar[str]
    editor_port: ClassVar[int]  # where a game connects when nobody gives it a port

    def __init__(self, name: str, port: int, timeout: float) -> None:
        self.name, self.timeout, self._owner = name, timeout, os.getpid()
        self._process: GameProcess | None = None
        self._is_connected = False
        try:
            self.port = self._listen(port)
        except (OSError, RuntimeError) as error:
            advice = "Close the training run that holds it, or choose another port=."
            raise GameError(f"Cannot listen on {LOOPBACK}:{port}. {advice}") from error

    def launch(self, command: list[str], log: GameLog) -> None:
        try:
            self._process = GameProcess(command, log)
        except OSError as error:
            self.fail(f"could not be started: {error}. Check that it was exported for this system and processor")

    def fail(self, cause: str) -> NoReturn:
        process = self._process
        self.stop()
        raise GameError(f"{self.name} {cause}.{process.output.quote() if process else ''}") from None

    @property
    def is_ours(self) -> bool:
        """A forked copy of the trainer must leave its parent's games alone."""
        return os.getpid() == self._owner

    def stop(self, grace: float = 0) -> None:
        process, self._process = self._process, None
        try:
            if process is not None and self.is_ours:
                process.stop(grace if self._is_connected else 0)
        finally:
            self._hang_up()

    @abstractmethod
    def ask_to_quit(self) -> None: ...

    @abstractmethod
    def _listen(self, port: int) -> int:
        """Returns the port, which for 0 is a free one."""

    @abstractmethod
    def _hang_up(self) -> None: ...

    def _await_connection(self, attempt: Callable[[], Result], timeout: float, advice: str) -> Result:
        silence = f"did not connect to {LOOPBACK}:{self.port}"
        result = self._wait(attempt, timeout, silence, f"{advice}. If it is only slow, raise connect_timeout=")
        self._is_connected = True
        return result

    def _wait(self, attempt: Callable[[], Result], timeout: float, silence: str, advice: str = "") -> Result:
        """Repeat an attempt that gives up after `WAIT_SLICE`, for as long as the game may still answer."""
        began, ending = time.monotonic(), None
        while True:
            with contextlib.suppress(TimeoutError, queue.Empty):
                return attempt()
            if ending:  # only after one more attempt, since its last message may say more
                self.fail(ending if self._is_connected else f"{ending} before it connected")
            if time.monotonic() > began + timeout:
                advice = advice or "If it is only slow or paused, raise timeout=, which may be math.inf"
                self.fail(f"{silence} within {timeout:g} s. {advice}")
            if self._process:
                ending, since = self._process.ending(), self._process.output.failing_since
                if since and time.monotonic() > since + SILENCE_AFTER_ERROR:
                    self.fail(f"{silence} after an error")


AnyLink = TypeVar("AnyLink", bound=Link)


class Launcher(Generic[AnyLink]):
    """All the games of one env. They stop when any fails, when this is collected, and when Python exits."""

    def __init__(
        self, kind: type[AnyLink], env_path: GamePath | None, n_parallel: int, port: int | None, timeout: float
    ) -> None:
        self._kind, self.count = kind, check_integer("n_parallel", n_parallel, 1)
        self._timeout = check_number("timeout", timeout, 0, above=True)
        self._port = None if port is None else check_integer("port", port, 1)
        if self._port and self._port + self.count - 1 > 65535:
            raise ValueError(f"Ports end at 65535, so port={port} is too high for {n_parallel} game(s)")
        if env_path is None and self.count > 1:
            raise ValueError("The editor runs one game. For n_parallel above 1, give an exported game as env_path.")
        self.command = [] if env_path is None else find_command(env_path)  # empty for the editor
        self.log = GameLog(kind.engine.lower())
        self.links: list[AnyLink] = []
        weakref.finalize(self, _stop_all, self.links)

    def start(self, flags: Callable[[int, int], list[str]]) -> None:
        """In place of any games that run. `flags` gives a game's own arguments, from its number and its port.

        None is awaited here, since each takes seconds to load.
        """
        _stop_all(self.links)
        kind, engine = self._kind, self._kind.engine
        if not self.command:
            link = kind(f"The game in the {engine} editor", self._port or kind.editor_port, self._timeout)
            self.links.append(link)
            print(f"Waiting on {LOOPBACK}:{link.port}. Press Play in the {engine} editor.", file=sys.stderr, flush=True)
            return
        for number in range(self.count):
            name = f"{engine} game {number} ({Path(self.command[0]).name})"
            self.links.append(link := kind(name, self._port + number if self._port else 0, self._timeout))
            link.launch(self.command + flags(number, link.port), self.log)

    def close(self) -> None:
        _stop_all(self.links)
        self.log.report()

    @contextlib.contextmanager
    def running(self, is_starting: bool = False) -> Iterator[None]:
        """A game's fault stops them all. So does any exception while they start, Ctrl-C included."""
        if not (self.links or is_starting):
            raise RuntimeError(f"This {self._kind.engine}VecEnv is closed, and its games have stopped. Make a new one.")
        try:
            yield
        except GameFault as fault:
            self.close()
            raise GameError(f"The {self._kind.engine} game {fault}.") from None
        except BaseException as error:
            if is_starting or isinstance(error, GameError):
                self.close()
            raise


def chosen_seed(seed: int | None) -> int:
    return secrets.randbits(31) if seed is None else check_integer("seed", seed, 0)


def _stop_all(links: list[AnyLink]) -> None:
    """This empties the list. The games share one period of grace, and Ctrl-C only cuts it short."""
    deadline = time.monotonic() + QUIT_GRACE
    try:
        for link in links:
            if link.is_ours:
                link.ask_to_quit()
        for link in links:
            link.stop(max(deadline - time.monotonic(), 0))
    finally:
        while links:
            links.pop().stop()

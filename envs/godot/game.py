"""One running game: its port, its process if we started it, and the order of requests and replies."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from recall_rl.envs.godot.channel import WAIT_SLICE, Channel, Disconnected, GameFault
from recall_rl.envs.output import GameLog
from recall_rl.envs.process import GameProcess

Result = TypeVar("Result")

LOOPBACK = "127.0.0.1"
# Godot plays on after an error in a script. If it then stays silent for this many seconds, it will not answer.
SILENCE_AFTER_ERROR = 5.0
IMPORT_TIMEOUT = 1800

_HANDSHAKE = {"type": "handshake", "major_version": "0", "minor_version": "7"}
_REPLY_TYPES = {"env_info": "env_info", "reset": "reset", "action": "step", "call": "call"}


class GodotError(RuntimeError):
    """A game failed, and has been stopped."""


def import_project(command: list[str]) -> None:
    """A project that the editor has never opened has no list of its classes, so none of its scripts would load."""
    if "--path" not in command[:-1]:
        return
    project = Path(command[command.index("--path") + 1])
    if (project / "project.godot").is_file() and not any(project.glob("*godot/global_script_class_cache.cfg")):
        engine = command[: command.index("--path")]
        process = GameProcess(
            [*engine, "--headless", "--path", str(project), "--import"], GameLog("godot", warns=False)
        )
        try:
            ending = process.ending(IMPORT_TIMEOUT)
        finally:
            process.stop(0)
        if ending is None:
            raise GodotError(f"Godot did not import {project} within {IMPORT_TIMEOUT} s. Open it in the editor once.")


class Game:
    """Listens from the moment it is made. Any fault of the game stops it and raises `GodotError`."""

    def __init__(self, name: str, port: int, timeout: float) -> None:
        self.name = name
        self._timeout = timeout
        self._owner = os.getpid()
        self._process: GameProcess | None = None
        self._channel: Channel | None = None
        self._awaited: str | None = None  # the request whose reply is still to be read
        self._held: dict[str, Any] | None = None  # a reply that was read early, to make way for a call
        try:
            self._listener = socket.create_server((LOOPBACK, port))
        except OSError as error:
            raise GodotError(
                f"Cannot listen on {LOOPBACK}:{port}: {error.strerror}. "
                "Close the training run that holds it, or choose another port=."
            ) from error
        self.port: int = self._listener.getsockname()[1]

    def launch(self, command: list[str], log: GameLog) -> None:
        try:
            self._process = GameProcess([*command, f"--port={self.port}"], log)
        except OSError as error:
            raise GodotError(
                f"{self.name} could not be started: {error}. Was it exported for this system and processor?"
            ) from error

    def connect(self, timeout: float, read: Callable[[dict[str, Any]], Result]) -> Result:
        """Wait for the game, greet it, and `read` its description of its agents."""
        deadline = time.monotonic() + timeout
        with self._reporting():
            self._channel = Channel(self._accept(deadline, timeout))
            try:
                self._channel.send(_HANDSHAKE, timeout)
                self._channel.send({"type": "env_info"}, timeout)
                return read(self._receive("env_info", timeout))
            except TimeoutError:
                raise GameFault(
                    f"connected but did not describe its agents within {timeout:g} s (connect_timeout=)"
                ) from None

    def request(self, kind: str, **fields: Any) -> None:
        """Send a request. The reply to an earlier one that nobody waited for is dropped."""
        with self._reporting():
            self._read_ahead()
            self._held = None
            self._send(kind, **fields)

    def reply(self, read: Callable[[dict[str, Any]], Result]) -> Result:
        with self._reporting():
            self._read_ahead()
            message, self._held = self._held, None
            if message is None:
                raise RuntimeError("There is no step to wait for: call step_async() first")
            return read(message)

    def call(self, method: str) -> list[Any]:
        """Call a method of every AIController in the game, those that are not in training included."""
        with self._reporting():
            self._read_ahead()
            self._send("call", method=method)
            returns = self._receive("call", self._timeout).get("returns")
            if not isinstance(returns, list):
                raise GameFault(f"answered a call of {method}() without a list of results")
            return returns

    def ask_to_quit(self) -> None:
        if self._channel is not None and os.getpid() == self._owner:
            with contextlib.suppress(GameFault, TimeoutError):
                self._channel.send({"type": "close"}, WAIT_SLICE)

    def stop(self, grace: float = 0) -> None:
        process, self._process = self._process, None
        try:
            # A forked copy of the trainer must leave its parent's games alone.
            if process is not None and os.getpid() == self._owner:
                process.stop(grace if self._channel else 0)
        finally:
            self._listener.close()
            if self._channel is not None:
                self._channel.close()
                self._channel = None

    def _accept(self, deadline: float, timeout: float) -> socket.socket:
        self._listener.settimeout(WAIT_SLICE)
        while True:
            with contextlib.suppress(TimeoutError):
                connection, _ = self._listener.accept()
                self._forgive_errors()
                self._listener.close()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return connection
            if self._process and (ending := self._process.ending()):
                raise GameFault(f"{ending} before it connected")
            self._check_for_error("did not connect")
            if time.monotonic() > deadline:
                raise GameFault(
                    f"did not connect to {LOOPBACK}:{self.port} within {timeout:g} s (connect_timeout=). "
                    "Its main scene needs a Sync node and at least one AIController in Training mode"
                )

    def _check_for_error(self, silence: str) -> None:
        since = self._process.output.failing_since if self._process else None
        if since and time.monotonic() > since + SILENCE_AFTER_ERROR:
            raise GameFault(f"{silence} after an error in one of its scripts")

    def _forgive_errors(self) -> None:
        if self._process:
            self._process.output.failing_since = None

    def _send(self, kind: str, **fields: Any) -> None:
        assert self._channel is not None
        self._awaited = kind
        self._forgive_errors()
        self._channel.send({"type": kind, **fields}, self._timeout)

    def _receive(self, request: str, timeout: float) -> dict[str, Any]:
        assert self._channel is not None
        deadline = time.monotonic() + timeout
        while True:
            try:
                message = self._channel.receive(min(deadline - time.monotonic(), 1))
                break
            except TimeoutError:
                if time.monotonic() > deadline:
                    raise
                self._check_for_error(f"did not answer the {request!r} message")
        self._awaited = None
        if message.get("type") != _REPLY_TYPES[request]:
            raise GameFault(f"sent a message of type {message.get('type')!r:.40} in place of {_REPLY_TYPES[request]!r}")
        return message

    def _read_ahead(self) -> None:
        if request := self._awaited:
            message = self._receive(request, self._timeout)
            if request != "call":
                self._held = message

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (GameFault, TimeoutError) as fault:
            process, cause = self._process, str(fault)
            if isinstance(fault, TimeoutError):
                cause = (
                    f"did not answer the {self._awaited!r} message within {self._timeout:g} s. "
                    "If it is only slow or at a breakpoint, raise timeout=, which may be math.inf"
                )
            elif isinstance(fault, Disconnected) and process and (ending := process.ending(wait=2)):
                cause = f"{cause} and {ending}"
            self.stop()
            raise GodotError(f"{self.name} {cause}.{process.output.quote() if process else ''}") from None

"""One running Godot game, and the order of requests and replies."""

import contextlib
import socket
from collections.abc import Callable, Iterator
from functools import partial

from recall_rl.envs.godot.channel import Channel, Disconnected, Message
from recall_rl.envs.link import LOOPBACK, WAIT_SLICE, GameFault, Link, Result

_REPLY_TYPES = {"env_info": "env_info", "reset": "reset", "action": "step", "call": "call"}


class GodotLink(Link):
    engine, editor_port = "Godot", 11008
    _channel: Channel
    _awaited: str | None = None  # the request whose reply is still to be read
    _held: Message | None = None  # a reply that was read early, to make way for a call

    def connect(self, timeout: float, read: Callable[[Message], Result]) -> Result:
        """Wait for the game, greet it, and `read` its description of its agents."""
        advice = "Its main scene needs a Sync node and at least one AIController in Training mode"
        self._channel = Channel(self._await_connection(self._listener.accept, timeout, advice)[0])
        self._listener.close()
        with self._reporting():
            self._send("handshake", major_version="0", minor_version="7")
            self._send("env_info")
            return read(self._receive(timeout, "did not describe its agents", "Raise connect_timeout= if it is slow"))

    def request(self, kind: str, **fields: object) -> None:
        """Send a request. The reply to an earlier one that nobody waited for is dropped."""
        with self._reporting():
            self._read_ahead()
            self._held = None
            self._send(kind, **fields)

    def reply(self, read: Callable[[Message], Result]) -> Result:
        with self._reporting():
            self._read_ahead()
            message, self._held = self._held, None
            if message is None:
                raise RuntimeError("There is no step to wait for: call step_async() first")
            return read(message)

    def call(self, method: str) -> list:
        """Call a method of every AIController in the game, those that are not in training included."""
        with self._reporting():
            self._read_ahead()
            self._send("call", method=method)
            returns = self._receive(self.timeout, f"did not answer a call of {method}()").get("returns")
            if not isinstance(returns, list):
                raise GameFault(f"answered a call of {method}() without a list of results")
            return returns

    def ask_to_quit(self) -> None:
        if hasattr(self, "_channel"):
            with contextlib.suppress(GameFault):
                self._channel.send({"type": "close"}, WAIT_SLICE)

    def _listen(self, port: int) -> int:
        self._listener = socket.create_server((LOOPBACK, port))
        self._listener.settimeout(WAIT_SLICE)
        return self._listener.getsockname()[1]

    def _hang_up(self) -> None:
        self._listener.close()
        if hasattr(self, "_channel"):
            self._channel.close()

    def _send(self, kind: str, **fields: object) -> None:
        self._awaited = kind
        if self._process:  # it has survived any errors so far
            self._process.output.failing_since = None
        self._channel.send({"type": kind, **fields}, self.timeout)

    def _receive(self, timeout: float, silence: str, advice: str = "") -> Message:
        message = self._wait(partial(self._channel.receive, WAIT_SLICE), timeout, silence, advice)
        wanted, self._awaited = _REPLY_TYPES[str(self._awaited)], None
        if message.get("type") != wanted:
            raise GameFault(f"sent a message of type {message.get('type')!r:.40} in place of {wanted!r}")
        return message

    def _read_ahead(self) -> None:
        if request := self._awaited:
            message = self._receive(self.timeout, f"did not answer the {request!r} message")
            if request != "call":
                self._held = message

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except GameFault as fault:
            ending = isinstance(fault, Disconnected) and self._process and self._process.ending(wait=2)
            self.fail(f"{fault} and {ending}" if ending else str(fault))

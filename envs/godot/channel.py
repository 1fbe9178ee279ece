"""The plugin's wire format: JSON objects, each behind its length as four little-endian bytes."""

import json
import re
import socket
import time
from typing import Any

from recall_rl.envs.link import GameFault

Message = dict[str, Any]

# The largest message: about 6,000 agents that each send an 84 × 84 colour image.
MAX_MESSAGE_BYTES = 256 * 2**20
_LONGEST_WAIT = 1e6  # seconds; a socket takes no infinite timeout
_HEADER_BYTES = 4
# Godot writes non-finite numbers as bare words. Strings are matched too, so that their contents are passed over.
_STRING_OR_NON_FINITE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|-?nan\b|inf\b')
_NON_FINITE = {"nan": "NaN", "-nan": "NaN", "inf": "Infinity"}


class Disconnected(GameFault):
    """The game hung up, which most often means that it crashed."""


class Channel:
    """Messages over a connected socket. A read that Ctrl-C interrupts can be taken up again."""

    def __init__(self, connection: socket.socket) -> None:
        if connection.family == socket.AF_INET:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._unread = connection, bytearray()

    def send(self, message: Message, timeout: float) -> None:
        body = json.dumps(message, separators=(",", ":")).encode("ascii")
        try:
            self._socket.settimeout(min(timeout, _LONGEST_WAIT))
            self._socket.sendall(len(body).to_bytes(_HEADER_BYTES, "little") + body)
        except TimeoutError:
            raise GameFault(f"did not read a message within {timeout:g} s") from None
        except OSError as error:
            raise Disconnected("closed the connection") from error

    def receive(self, timeout: float) -> Message:
        """The next message, or TimeoutError. `timeout` covers all of it, so a trickle of bytes counts as a stall."""
        self._socket.settimeout(timeout)
        deadline = time.monotonic() + timeout
        self._fill(_HEADER_BYTES, deadline)
        size = int.from_bytes(self._unread[:_HEADER_BYTES], "little")
        if size > MAX_MESSAGE_BYTES:
            raise GameFault(
                f"announced a message of {size:,} bytes, and the limit is {MAX_MESSAGE_BYTES // 2**20} MiB. "
                "If it is a game with the Godot RL Agents plugin, use smaller images or fewer agents in each game"
            )
        end = _HEADER_BYTES + size
        self._fill(end, deadline)
        message = parse_message(bytes(self._unread[_HEADER_BYTES:end]))
        del self._unread[:end]
        return message

    def close(self) -> None:
        self._socket.close()

    def _fill(self, size: int, deadline: float) -> None:
        while len(self._unread) < size:
            try:
                data = self._socket.recv(2**16)
            except ConnectionError:
                data = b""
            if not data:
                raise Disconnected("closed the connection" + " in the middle of a message" * bool(self._unread))
            self._unread += data
            if len(self._unread) < size and time.monotonic() > deadline:
                raise TimeoutError


def parse_message(body: bytes) -> Message:
    try:
        text = body.decode("utf-8")
    except UnicodeDecodeError:
        # The plugin sends with `put_string`, which writes one byte for each character.
        text = body.decode("latin-1")
    try:
        message = _parse_json(text)
    except RecursionError:
        raise GameFault("sent a message that is nested too deeply") from None
    except ValueError as error:
        raise GameFault(f"sent a message that is not JSON ({error}): {text[:80]!r}") from None
    if not isinstance(message, dict):
        raise GameFault(f"sent a message that is not a JSON object: {text[:80]!r}")
    return message


def _parse_json(text: str) -> object:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError:
        return json.loads(_STRING_OR_NON_FINITE.sub(lambda hit: _NON_FINITE.get(hit[0], hit[0]), text), strict=False)

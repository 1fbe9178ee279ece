"""One running game: its port, its process if we started it, and the exchange of messages.

The trainer is gRPC's server. The game calls it with what has happened, and the answer says what to do next.
"""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, NoReturn

try:
    import grpc
    from google.protobuf.message import DecodeError
except ModuleNotFoundError:
    raise ModuleNotFoundError("Training a Unity game needs two packages: pip install grpcio protobuf") from None

from recall_rl.envs.output import GameLog
from recall_rl.envs.process import GameProcess
from recall_rl.envs.unity.messages import METHOD, OK, QUIT, SERVICE, VERSION, Message

LOOPBACK = "127.0.0.1"
WAIT_SLICE = 0.1  # seconds between looks at whether the other end is still there
LARGEST_MESSAGE = 2**30
# Older games refuse a trainer whose package version they do not know, so this is that of mlagents 1.1.0.
_PACKAGE = "1.1.0"
_GOODBYE = Message(header={"status": QUIT}).SerializeToString()


class UnityError(RuntimeError):
    """A game failed, and has been stopped."""


class Link:
    """Listens from the moment it is made. Any fault of the game stops it and raises `UnityError`."""

    def __init__(self, name: str, port: int, timeout: float) -> None:
        self.name, self._timeout, self._owner = name, timeout, os.getpid()
        self._process: GameProcess | None = None
        self._calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._is_connected = self._is_closing = False
        methods = {METHOD: grpc.unary_unary_rpc_method_handler(self._serve)}
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", LARGEST_MESSAGE)]
        handler = grpc.method_handlers_generic_handler(SERVICE, methods)
        self._server = grpc.server(_DaemonThreads(), [handler], options=options)
        try:
            self.port: int = self._server.add_insecure_port(f"{LOOPBACK}:{port}")
        except RuntimeError:
            raise UnityError(
                f"Cannot listen on {LOOPBACK}:{port}. Close the training run that holds it, or choose another port=."
            ) from None
        self._server.start()

    def launch(self, command: list[str], log: GameLog) -> None:
        try:
            self._process = GameProcess([*command, "--mlagents-port", str(self.port)], log)
        except OSError as error:
            self.fail(f"could not be started: {error}. Was it built for this system and processor")

    def greet(self, seed: int, areas: int, timeout: float) -> None:
        """Wait for the game. After this it waits for the first `send`."""
        silence = (
            f"did not connect to {LOOPBACK}:{self.port} within {timeout:g} s (connect_timeout=). Its scene needs an "
            "agent whose Behavior Type is Default, and HTTP_PROXY must not send localhost elsewhere"
        )
        greeting = self._next(timeout, silence).greeting
        self._is_connected, self.package = True, greeting.package
        if greeting.version.partition(".")[0] != VERSION.partition(".")[0]:
            self.fail(
                f"speaks version {greeting.version!r:.40} of ML-Agents' protocol, and Recall speaks {VERSION}. "
                "Build it with a com.unity.ml-agents package whose protocol is 1.x"
            )
        answer = Message()
        ours = answer.input.greeting
        ours.seed, ours.version, ours.package, ours.areas = seed % 2**31, VERSION, _PACKAGE, areas
        for feature in ours.features.DESCRIPTOR.fields:
            setattr(ours.features, feature.name, True)
        self.send(answer)
        self._next(timeout, f"connected, but did not get ready within {timeout:g} s (connect_timeout=)")

    def send(self, message: Any) -> None:
        message.header.status = OK
        self._answers.put(message.SerializeToString())

    def receive(self, timeout: float | None = None) -> Any:
        """The game's next output."""
        timeout = max(timeout or 0, self._timeout)
        silence = f"did not answer within {timeout:g} s. If it is only slow or paused, raise timeout=, even to math.inf"
        return self._next(timeout, silence)

    def fail(self, cause: str) -> NoReturn:
        process = self._process
        self.stop()
        raise UnityError(f"{self.name} {cause}.{process.output.quote() if process else ''}") from None

    def ask_to_quit(self) -> None:
        self._is_closing = True
        self._answers.put(_GOODBYE)

    def stop(self, grace: float = 0) -> None:
        if os.getpid() != self._owner:  # a forked copy of the trainer must leave its parent's games alone
            return
        process, self._process = self._process, None
        self.ask_to_quit()
        try:
            if process is not None:
                process.stop(grace if self._is_connected else 0)
        finally:
            self._server.stop(2 * WAIT_SLICE).wait(1)  # the editor is still to hear the goodbye

    def _next(self, timeout: float, silence: str) -> Any:
        deadline = time.monotonic() + timeout
        while True:
            with contextlib.suppress(queue.Empty):
                data = self._calls.get(timeout=WAIT_SLICE)
                break
            if self._process and (ending := self._process.ending()):
                self.fail(ending if self._is_connected else f"{ending} before it connected")
            if time.monotonic() > deadline:
                self.fail(silence)
        try:
            message = Message.FromString(data)
        except DecodeError:
            self.fail("sent a message that is not of ML-Agents' protocol")
        if message.header.status != OK:
            ending = self._process.ending(wait=2) if self._process else None
            self.fail(ending or "has stopped playing")
        return message.output

    def _serve(self, call: bytes, context: Any) -> bytes:
        self._calls.put(call)
        while not self._is_closing:
            with contextlib.suppress(queue.Empty):
                return self._answers.get(timeout=WAIT_SLICE)
            if not context.is_active():  # the game has gone, and an editor has no process that would show it
                self._calls.put(_GOODBYE)
                break
        return _GOODBYE


class _DaemonThreads(Executor):
    """Python would wait for a ThreadPoolExecutor at its exit, while a game's call waits in it for an answer."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = Future()
        threading.Thread(target=lambda: future.set_result(function(*arguments, **options)), daemon=True).start()
        return future

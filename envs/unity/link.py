"""One running Unity game, and the exchange of messages.

The trainer is gRPC's server. The game calls it with what has happened, and the answer says what to do next.
"""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError

try:
    import grpc
except ModuleNotFoundError:
    raise ModuleNotFoundError("Training a Unity game needs one more package: pip install grpcio") from None

from recall_rl.envs.link import LOOPBACK, WAIT_SLICE, Link, Result
from recall_rl.envs.unity.messages import METHOD, OK, QUIT, SERVICE, VERSION, Message

LARGEST_MESSAGE = 2**30
# Older games refuse a trainer whose package version they do not know, so this is that of mlagents 1.1.0.
_PACKAGE = "1.1.0"
_GOODBYE = Message(header={"status": QUIT}).SerializeToString()


class UnityLink(Link):
    engine, editor_port = "Unity", 5004

    def greet(self, seed: int, areas: int, timeout: float) -> None:
        """Wait for the game. After this it waits for the first `send`."""
        advice = "Its scene needs an agent whose Behavior Type is Default, and HTTP_PROXY must not redirect localhost"
        greeting = self._output(self._await_connection(self._next_call, timeout, advice)).greeting
        self.package: str = greeting.package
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
        self.receive(timeout)

    def send(self, message: Any) -> None:
        message.header.status = OK
        self._answers.put(message.SerializeToString())

    def receive(self, timeout: float = 0) -> Any:
        """The game's next `Output`. `timeout` may allow it longer than usual."""
        return self._output(self._wait(self._next_call, max(timeout, self.timeout), "did not answer"))

    def ask_to_quit(self) -> None:
        self._is_closing = True
        self._answers.put(_GOODBYE)

    def _listen(self, port: int) -> int:
        self._calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._is_closing, self._next_call = False, partial(self._calls.get, timeout=WAIT_SLICE)
        methods = {METHOD: grpc.unary_unary_rpc_method_handler(self._serve)}
        handler = grpc.method_handlers_generic_handler(SERVICE, methods)
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", LARGEST_MESSAGE)]
        self._server = grpc.server(_DaemonThreads(), [handler], options=options)
        port = self._server.add_insecure_port(f"{LOOPBACK}:{port}")
        self._server.start()
        return port

    def _hang_up(self) -> None:
        if self.is_ours:
            self.ask_to_quit()
            self._server.stop(2 * WAIT_SLICE).wait(1)  # the editor is still to hear the goodbye

    def _output(self, call: bytes) -> Any:
        try:
            message = Message.FromString(call)
        except DecodeError:
            self.fail("sent a message that is not of ML-Agents' protocol")
        if message.header.status != OK:
            self.fail((self._process and self._process.ending(wait=2)) or "has stopped playing")
        return message.output

    def _serve(self, call: bytes, context: grpc.ServicerContext) -> bytes:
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

    def submit(self, function: Callable[..., Result], /, *arguments: object, **options: object) -> Future[Result]:
        future: Future[Result] = Future()
        threading.Thread(target=lambda: future.set_result(function(*arguments, **options)), daemon=True).start()
        return future

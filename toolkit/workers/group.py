"""`Peers` over torch.distributed's Gloo backend. Messages are tensors and JSON, so no peer can send code."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import distributed

from recall_rl.agents.checkpoints.archive import tree_from_bytes, tree_to_bytes
from recall_rl.base.peers import Peers, Value
from recall_rl.workers.board import SECONDS_AWAKE, Board

# A worker may wait as long as another's rollout or evaluation takes. `Watch` finds the dead ones.
PATIENCE = timedelta(days=30)
# As in DD-PPO: once this share of the workers has ended a rollout, the rest stop, though not before a quarter of it.
FINISHED_SHARE, SHORTEST_ROLLOUT = 0.6, 0.25
SECONDS_BETWEEN_LOOKS = 0.005


class Group(Peers):
    """Not torch's default group, which is left to the user's own code.

    :param host: The address to listen on. With None, Gloo's choice, which GLOO_SOCKET_IFNAME steers.
    :param explain: Turns the error of a broken connection into the one to raise.
    :param board: Takes the sums, if all workers are on one machine.
    """

    def __init__(
        self,
        store: distributed.Store,
        rank: int,
        count: int,
        host: str | None,
        explain: Callable[[RuntimeError], BaseException] = lambda error: error,
        board: Board | None = None,
    ) -> None:
        self.rank, self.count, self._store, self._host, self._explain = rank, count, store, host, explain
        self.cuts_stragglers, self._board = False, board
        self.on_update: Callable[[], None] = lambda: None
        self.is_waiting = False
        self.seconds = 0.0  # spent sending, receiving and waiting
        self._rollouts, self._next_look = 0, 0.0
        self._gloo: Any = None
        self._gradients: list[torch.Tensor] = []

    def connect(self) -> None:
        with self._waiting(), ThreadPoolExecutor(1) as thread:
            self._gloo = thread.submit(self._make_backend).result()

    def close(self) -> None:
        self._gloo = None

    def sum(self, array: np.ndarray) -> np.ndarray:
        total = np.array(array, order="C")
        self._add_up(torch.from_numpy(total.reshape(-1)))
        return total

    def sum_gradients(self, parameters: Iterable[torch.Tensor], share: float) -> None:
        """One message for all of them. A parameter keeps no gradient only if it has none on any worker."""
        trained = [tensor for tensor in parameters if tensor.requires_grad]
        gradients = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in trained]
        if len(gradients) != len(self._gradients) or not all(map(is_, gradients, self._gradients)):
            self._gradients = gradients  # the kernels keep theirs for a whole update
            self._message = torch.empty(sum(map(torch.numel, gradients)) + len(trained), dtype=gradients[0].dtype)
            *parts, self._used = self._message.split([*map(torch.numel, gradients), len(trained)])
            self._parts = [part.view_as(gradient) for part, gradient in zip(parts, gradients, strict=True)]
        torch._foreach_copy_(self._parts, gradients)
        self._used.numpy()[:] = [tensor.grad is not None for tensor in trained]
        self._add_up(self._message.mul_(share))
        torch._foreach_copy_(gradients, self._parts)
        for tensor, gradient, is_used in zip(trained, gradients, self._used.tolist(), strict=True):
            if is_used and tensor.grad is None:
                tensor.grad = gradient

    def average(self, tensors: Iterable[torch.Tensor]) -> None:
        numbers = [tensor for tensor in tensors if tensor.dtype != torch.bool]
        flat = torch.cat([tensor.reshape(-1).cpu().double() for tensor in numbers])  # so that equal values stay so
        self._add_up(flat)
        for tensor, mean in zip(numbers, (flat / self.count).split([*map(torch.numel, numbers)]), strict=True):
            tensor.copy_((mean if tensor.is_floating_point() else mean.round()).view_as(tensor))

    def gather(self, value: Value) -> list[Value]:
        return self.share(self.collect(value))

    def collect(self, value: Value) -> list[Value]:
        """Worker 0 gets each worker's, by rank. The others get nothing."""
        if self.rank:
            self._send(value, lambda part: self._gloo.send([part], 0, 0))
            return []
        return [value, *(self._receive(lambda part, i=i: self._gloo.recv([part], i, 0)) for i in range(1, self.count))]

    def share(self, value: Any = None) -> Any:
        """Worker 0's."""
        if self.rank:
            return self._receive(lambda part: self._gloo.broadcast(part, 0))
        self._send(value, lambda part: self._gloo.broadcast(part, 0))
        return value

    def before_update(self) -> None:
        self.on_update()

    def is_lagging(self, done: float) -> bool:
        if not self.cuts_stragglers or done < SHORTEST_ROLLOUT or (now := time.monotonic()) < self._next_look:
            return False
        self._next_look = now + SECONDS_BETWEEN_LOOKS
        with self._waiting():  # a look must only read: a FileStore grows with every add(), even of 0
            return self._store.check(["enough"]) and int(self._store.get("enough")) == self._rollouts

    def end_rollout(self, steps: int, goes_on: bool) -> tuple[int, bool]:
        if self.cuts_stragglers:
            with self._waiting():
                finished = self._store.add("finished", 1) - self._rollouts * self.count
                if finished == min(math.ceil(FINISHED_SHARE * self.count), self.count - 1):
                    self._store.set("enough", str(self._rollouts))
            self._rollouts += 1
        total, stops = self.sum(np.array([steps, not goes_on])).tolist()
        return total, not stops

    def _make_backend(self) -> Any:
        """In a thread of its own, whose scheduling Gloo's threads inherit.

        Gloo's socket thread spins while another holds a connection's lock. If it may preempt that other, as it does
        once every core is busy, each message costs a whole time slice.
        """
        with contextlib.suppress(AttributeError, OSError):  # only Linux has it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        gloo: Any = distributed.ProcessGroupGloo
        store = distributed.PrefixStore("gloo", self._store)
        if self._host is None:
            return gloo(store, self.rank, self.count, PATIENCE)
        options = gloo._Options()  # torch has no other way to name an address
        options._devices, options._timeout, options._threads = [gloo.create_device(hostname=self._host)], PATIENCE, 1
        return gloo(store, self.rank, self.count, options)

    def _add_up(self, flat: torch.Tensor) -> None:
        with self._waiting():
            if self._board is not None:
                return self._board.add_up(flat.detach().numpy())
            work, until = self._gloo.allreduce([flat]), time.perf_counter() + SECONDS_AWAKE
            while hasattr(os, "sched_yield") and not work.is_completed() and time.perf_counter() < until:
                os.sched_yield()
            work.wait()

    def _send(self, value: object, move: Callable[..., distributed.Work]) -> None:
        content = torch.frombuffer(bytearray(tree_to_bytes(value)), dtype=torch.uint8)
        with self._waiting():
            move(torch.tensor([len(content)])).wait()
            move(content).wait()

    def _receive(self, move: Callable[..., distributed.Work]) -> Any:
        with self._waiting():
            move(size := torch.zeros(1, dtype=torch.int64)).wait()
            move(content := torch.empty(int(size), dtype=torch.uint8)).wait()
        return tree_from_bytes(content.numpy().tobytes())

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self.is_waiting, began = True, time.perf_counter()
        try:
            yield
        except RuntimeError as error:
            self.is_waiting = False
            raise self._explain(error)  # noqa: B904, as it has a cause of its own
        finally:
            self.is_waiting = False
            self.seconds += time.perf_counter() - began

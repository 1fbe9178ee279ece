"""Gymnasium envs, several in each of a few processes."""

import os
import pickle
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from recall_rl.base.arguments import check_integer
from recall_rl.base.arrays import named, unnamed
from recall_rl.base.recipes import from_recipe, recipe
from recall_rl.base.spaces.actions import actions_by_env
from recall_rl.base.workers import CLOSING_SECONDS, Parent, Worker, WorkerError, die, end_workers
from recall_rl.wrappers.vector.batched import BatchStep, Info
from recall_rl.wrappers.vector.serial import Results, RowwiseVecEnv, SerialVecEnv, monitored

# How long a worker in the middle of a step, which may be hung, gets to close its envs before it is killed.
BUSY_CLOSING_SECONDS = 1.0
_ORPHAN_CHECK_SECONDS = 0.5


class Failure(NamedTuple):
    """A reply in place of a result."""

    error: bytes  # pickled apart, as some exceptions cannot be unpickled
    summary: str
    trace: str


class WorkerVecEnv(RowwiseVecEnv):
    """Gives what SerialVecEnv would.

    A WorkerError or an interrupt stops all the workers. Whatever needs them next starts them again, with new envs.
    """

    def __init__(self, factory: Callable[[], Any], n_envs: int, env_workers: int) -> None:
        if check_integer("env_workers", env_workers, 1) > check_integer("n_envs", n_envs, 1):
            raise ValueError(f"env_workers={env_workers} needs at least that many envs, but n_envs is {n_envs}")
        self.shares = [range(rows[0], rows[-1] + 1) for rows in np.array_split(np.arange(n_envs), env_workers)]
        self._recipe = recipe(factory)
        self.workers: list[Worker] = []
        self.closed = self.has_episodes = False  # the latter: whether the workers are running, and have been reset
        self._owner = os.getpid()
        weakref.finalize(self, _stop, self.workers, self._owner)
        observation_space, action_space, metadata = self._start()
        super().__init__(n_envs, observation_space, action_space)
        self.metadata = metadata

    def in_workers(self, function: Callable[..., Any], *per_env: Sequence[Any]) -> list[Any]:
        """What `function` returns in each worker, given its SerialVecEnv and its envs' part of each `per_env`.

        An error that it raises is raised here, and the workers carry on.
        """
        replies = self._call(function, per_env)
        for worker, reply in zip(self.workers, replies, strict=True):
            if isinstance(reply, Failure):
                error = pickle.loads(reply.error)
                error.add_note(f"{worker.name} raised it:\n{reply.trace}")
                raise error
        return replies

    def reset(self) -> Any:
        replies = self._checked(self._call(_reset, (self._seeds, self._options)))
        self._started([info for _, infos in replies for info in infos])
        self.has_episodes = True
        return unnamed(_joined([obs for obs, _ in replies]))

    def step_batch(self, actions: Any) -> BatchStep:
        if not self.has_episodes:
            raise RuntimeError("The env workers are closed" if self.closed else "Call reset() before step()")
        parts = self._checked(self._call(SerialVecEnv.step_envs, (actions_by_env(self.action_space, actions),)))
        obs, rewards, terminated, truncated, infos, endings = zip(*parts, strict=True)
        arrays = np.concatenate(rewards), np.concatenate(terminated), np.concatenate(truncated)
        return self._batch_step(Results(_joined(obs), *arrays, self._renumbered(infos), self._renumbered(endings)))

    def close(self) -> None:
        self.closed = True
        self._stop()

    def has_attr(self, attr_name: str) -> bool:
        return all(self.in_workers(lambda venv: venv.has_attr(attr_name)))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._each(lambda env: env.get_wrapper_attr(attr_name), indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._each(lambda env: setattr(env, attr_name, value), indices)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self._each(lambda env: env.get_wrapper_attr(method_name)(*args, **kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._each(lambda env: is_wrapped(env, wrapper_class), indices)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return [image for images in self.in_workers(SerialVecEnv.get_images) for image in images]

    def _each(self, function: Callable[[Any], Any], indices: VecEnvIndices) -> list[Any]:
        rows = list(self._get_indices(indices))
        is_wanted = np.isin(np.arange(self.num_envs), np.mod(rows, self.num_envs))

        def apply(venv: SerialVecEnv, wanted: list[bool]) -> list[Any]:
            return [function(env) if is_chosen else None for env, is_chosen in zip(venv.envs, wanted, strict=True)]

        values = [value for part in self.in_workers(apply, is_wanted.tolist()) for value in part]
        return [values[row] for row in rows]

    def _start(self) -> Any:
        for index, rows in enumerate(self.shares):
            envs = f"envs {rows[0]} to {rows[-1]}" if len(rows) > 1 else f"env {rows[0]}"
            name, threads = f"Env worker {index} (process {{pid}}, {envs})", os.environ.get("OMP_NUM_THREADS", 1)
            self.workers.append(Worker(f"{__name__}:serve", name, threads))
        return self._checked(self._exchange([pickle.dumps((self._recipe, rows)) for rows in self.shares]))[0]

    def _call(self, function: Callable[..., Any], per_env: Sequence[Sequence[Any]]) -> list[Any]:
        if self.closed:
            raise RuntimeError("The env workers are closed")
        if not self.workers:
            self._start()
        requests = [(function, *(values[rows.start : rows.stop] for values in per_env)) for rows in self.shares]
        return self._exchange([cloudpickle.dumps(request) for request in requests])

    def _exchange(self, requests: list[bytes]) -> list[Any]:
        try:
            for worker, request in zip(self.workers, requests, strict=True):
                worker.send(request)
            return [pickle.loads(worker.receive()) for worker in self.workers]
        except BaseException:
            self._stop()  # a message may be half written or half read
            raise

    def _checked(self, replies: list[Any]) -> list[Any]:
        for worker, reply in zip(self.workers, replies, strict=True):
            if isinstance(reply, Failure):
                self._stop()
                error = WorkerError(f"{worker.name} raised {reply.summary}")
                error.add_note(reply.trace)
                raise error
        return replies

    def _stop(self) -> None:
        self.has_episodes = False
        _stop(self.workers, self._owner)

    def _renumbered(self, parts: Sequence[dict[int, Any]]) -> dict[int, Any]:
        return {rows[row]: value for rows, part in zip(self.shares, parts, strict=True) for row, value in part.items()}


def _reset(venv: SerialVecEnv, seeds: list[int | None], options: list[Info]) -> tuple[Any, list[Info]]:
    if seeds[0] is not None:
        venv.seed(seeds[0])
        set_random_seed(seeds[0] % 2**32)  # for envs that draw from NumPy's, Python's or torch's own generator
    venv.set_options(options)
    return named(venv.reset()), venv.reset_infos


def _joined(parts: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def _stop(workers: list[Worker], owner: int) -> None:
    if os.getpid() != owner:  # a fork of the parent, on its way out
        return
    leaving, workers[:] = workers[:], []
    for worker in leaving:
        worker.dismiss()
    end_workers(leaving, BUSY_CLOSING_SECONDS if any(worker.is_busy for worker in leaving) else CLOSING_SECONDS)


def serve(parent: Parent) -> None:
    """The first request is a recipe and the rows to build, and each later one is a function to call."""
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

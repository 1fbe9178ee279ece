"""What the episode buffers cost in time and memory at 100,000 and 1,000,000 steps. Prints Markdown tables.

OMP_NUM_THREADS=1 python benchmarks/episode_buffer.py
"""

import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from recall_rl import EpisodeBuffer, EpisodeReplayBuffer

SIZES = (100_000, 1_000_000)
# Observation shape, its dtype, and steps in an episode.
WORKLOADS = [((2,), np.float32, 10), ((17,), np.float32, 200), ((16, 16, 3), np.uint8, 200)]
N_ENVS = 8


def microseconds(calls: list[Callable[[], object]]) -> list[float]:
    """The median time of each call. They take turns, so that a busy machine slows all alike."""
    times = np.zeros((20, len(calls), 50))
    for turn, index, repeat in np.ndindex(times.shape):
        start = time.perf_counter()
        calls[index]()
        times[turn, index, repeat] = time.perf_counter() - start
    return (1e6 * np.median(times, axis=(0, 2))).tolist()


def fill_episodes(steps: int, shape: tuple[int, ...], dtype: type, length: int) -> tuple[EpisodeBuffer, float]:
    """A full buffer that has begun to evict, and all the memory that it holds over that of the raw arrays."""
    last = np.arange(length) == length - 1
    arrays = np.ones((length + 1, *shape), dtype), np.ones(length, np.int64), np.ones(length, np.float32), last, last
    tracemalloc.start()
    buffer = EpisodeBuffer(sequence_length=32, batch_size=16, capacity_steps=steps)
    for _ in range(steps // length * 11 // 10):
        buffer.add_episode(*arrays)
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return buffer, used / (sum(array.nbytes for array in arrays) * buffer.summary()["episodes"])


def fill_replay(buffer_class: type[ReplayBuffer], steps: int) -> tuple[ReplayBuffer, Callable[[], None], int]:
    """A full buffer of 200-step episodes, a call that adds another vector step, and its bytes."""
    obs, action = np.ones((N_ENVS, 17), np.float32), np.ones((N_ENVS, 6), np.float32)
    reward, infos, ages = np.ones(N_ENVS, np.float32), [{}] * N_ENVS, 25 * np.arange(N_ENVS)

    def add() -> None:
        ages[:] += 1
        buffer.add(obs, obs, action, reward, ages % 200 == 0, infos)

    tracemalloc.start()
    buffer = buffer_class(steps, spaces.Box(-1, 1, (17,)), spaces.Box(-1, 1, (6,)), "cpu", N_ENVS)
    for _ in range(steps // N_ENVS):
        add()
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return buffer, add, used


def storage(episodes: int = 250) -> None:
    """The CPU time and the most extra memory of each thing done with a stored buffer of 64×64 frames."""
    last, buffer = np.arange(200) == 199, EpisodeBuffer()
    arrays = np.ones((201, 64, 64, 3), np.uint8), np.ones(200, np.int64), np.ones(200, np.float32), last, last
    for _ in range(episodes):
        buffer.add_episode(*arrays)

    def measured(name: str, call: Callable[[], Any]) -> Any:
        tracemalloc.start()
        start, result = time.process_time(), call()
        print(
            f"| {name} | {1e3 * (time.process_time() - start):.0f} | {tracemalloc.get_traced_memory()[1] / 1e6:.1f} |"
        )
        tracemalloc.stop()
        return result

    print(f"| With {buffer.summary()['bytes'] / 1e6:.0f} MB stored | CPU, ms | Extra memory, MB |\n|---|---|---|")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        measured("`save`", lambda: buffer.save(folder))
        loaded = measured("`load`", lambda: EpisodeBuffer.load(folder))
        measured("`load(verify=False)`", lambda: EpisodeBuffer.load(folder, verify=False))
        measured("Add an episode and `save`", lambda: (loaded.add_episode(*arrays), loaded.save(folder)))
        times = microseconds([partial(one.sample_sequences, batch_size=4) for one in (buffer, loaded)])
        print("\nSampling 4 sequences, µs: {:.0f} in memory, {:.0f} mapped\n".format(*times))


def main() -> None:
    storage()
    rng = np.random.default_rng(0)
    print("| Observation | Episode length | Steps | `sample_sequences`, µs | Memory / raw |\n|---|---|---|---|---|")
    for shape, dtype, length in WORKLOADS:
        filled = [fill_episodes(steps, shape, dtype, length) for steps in SIZES]
        times = microseconds([partial(buffer.sample_sequences, rng=rng) for buffer, _ in filled])
        for steps, (_, ratio), sample in zip(SIZES, filled, times, strict=True):
            print(f"| {dtype.__name__} {shape} | {length} | {steps:,} | {sample:.0f} | {ratio:.2f} |", flush=True)

    print("\n| Class | Steps | `add`, µs | `sample(256)`, µs | Memory, MB |\n|---|---|---|---|---|")
    cases = [(buffer_class, steps) for buffer_class in (EpisodeReplayBuffer, ReplayBuffer) for steps in SIZES]
    buffers, adds, sizes = zip(*(fill_replay(*case) for case in cases), strict=True)
    sample_times = microseconds([partial(buffer.sample, 256) for buffer in buffers])
    for (kind, steps), add, sample, size in zip(cases, microseconds(list(adds)), sample_times, sizes, strict=True):
        print(f"| {kind.__name__} | {steps:,} | {add:.0f} | {sample:.0f} | {size / 1e6:.1f} |")


if __name__ == "__main__":
    main()

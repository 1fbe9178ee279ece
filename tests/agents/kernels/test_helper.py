"""Kernels on two threads."""

import threading
import time

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import recall_rl
from recall_rl.agents.kernels import helper
from recall_rl.agents.kernels.compile import kernel
from recall_rl.agents.kernels.helper import HELPER, LEAST_WORK, fork, join, pieces_of
from recall_rl.base.pieces import Pieces
from tests.tasks import ACTION_SPACES, OBSERVATION_SPACES, Anything, Gates


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@kernel
def count(desk, work, counts):
    """Also notes in counts[2] whether the second part came before the first had asked for it."""
    part, parts = fork(desk, work)
    counts[part] += parts
    for _ in range(0 if part else 200):
        helper.pause(desk)
    counts[2] += counts[0] == counts[1] and not part
    join(desk)


@kernel
def split(sizes, parts):
    return pieces_of(0, parts, sizes), pieces_of(1, parts, sizes)


def test_each_part_is_done_once_and_the_helper_does_some(two_threads):
    counts, calls, until, threads = np.zeros(3, np.int64), 0, time.monotonic() + 30, threading.active_count()
    with HELPER.helping():
        while (calls < 100 or not counts[2]) and time.monotonic() < until:
            count(HELPER.desk, LEAST_WORK, counts)
            calls += 1
        count(HELPER.desk, LEAST_WORK - 1, small := np.zeros(3, np.int64))
    assert (counts[0], counts[1], counts[2] > 0) == (2 * calls, 2 * calls, True)
    assert small.tolist() == [1, 0, 0]
    assert (HELPER.desk, threading.active_count()) == (0, threads)


def test_an_error_sends_the_helper_home(two_threads):
    threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt), HELPER.helping():
        raise KeyboardInterrupt
    assert (HELPER.desk, threading.active_count()) == (0, threads)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=20))
def test_pieces_are_dealt_as_evenly_as_they_allow(lengths):
    sizes = Pieces(np.array(lengths)).sizes
    (_, middle), second = split(sizes, 2)
    longest_first = np.cumsum([0, *sorted(lengths, reverse=True)])
    assert (split(sizes, 1)[0], second) == ((0, len(lengths)), (middle, len(lengths)))
    assert abs(2 * longest_first[middle] - sum(lengths)) == np.abs(2 * longest_first - sum(lengths)).min()


@pytest.mark.parametrize(
    ("make_env", "settings"),
    [
        (lambda: Anything(OBSERVATION_SPACES["nested"], ACTION_SPACES["hybrid tuple"]), {}),
        (lambda: Anything(spaces.Box(0, 255, (40, 40, 3), np.uint8)), {}),
        (lambda: Gates("info", spaces.Discrete(30)), {}),
        (Anything, {"core": "lstm", "memory_size": 256, "policy_kwargs": {"shared_lstm": False}}),
    ],
    ids=["hybrid", "frames", "masks and slots", "a wide critic of its own"],
)
def test_two_threads_give_the_gradients_of_one_and_repeat_whoever_does_the_work(
    make_env, settings, two_threads, monkeypatch
):
    settings = settings | {"learning_rate": 0.0, "max_grad_norm": 1e9, "n_steps": 61, "bfloat16": False}
    model = recall_rl.make(make_env, n_envs=7, seed=0, **settings).learn(427)
    for tensor in model.policy.parameters():
        tensor.data += 0.03 * torch.randn_like(tensor)
    batch = next(model.rollout_buffer.minibatches(427, model.learner.objective()))

    def gradients(is_helped):
        update = model.learner.make_update()
        with HELPER.helping(is_helped):
            update(batch)  # the second update must not add to the first's gradients
            update(batch)
        return torch.cat([tensor.grad.flatten() for tensor in model.policy.parameters()])

    alone, helped = gradients(False), gradients(True)
    monkeypatch.setattr(helper, "_serve", lambda desk: None)
    assert torch.equal(gradients(True), helped)
    assert not torch.equal(alone, helped)  # the sums were taken in halves
    torch.testing.assert_close(alone, helped, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("algo", ["ppo", "predictive"])
def test_training_asks_for_help_and_repeats(algo, two_threads, monkeypatch):
    served, serve = [], helper._serve
    monkeypatch.setattr(helper, "_serve", lambda desk: served.append(serve(desk)))
    settings = {"batch_size": 200} if algo == "ppo" else {"learning_starts": 360}
    first, second = (recall_rl.make("Pendulum-v1", algo, seed=0, **settings).learn(400) for _ in range(2))
    assert served
    torch.testing.assert_close(*(list(model.policy.parameters()) for model in (first, second)), rtol=0, atol=0)


def test_training_leaves_torchs_count_of_threads_alone(two_threads):
    """Even for a thread that first asks while a rollout ends."""
    seen, done = set(), threading.Event()

    def look():
        while not done.is_set():
            (fresh := threading.Thread(target=lambda: seen.add(torch.get_num_threads()))).start()
            fresh.join()

    (watcher := threading.Thread(target=look)).start()
    recall_rl.make("CartPole-v1", seed=0).learn(1500)
    done.set()
    watcher.join()
    assert seen == {2} == {torch.get_num_threads()}

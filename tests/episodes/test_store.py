import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recall_rl.episodes.store import EpisodeStore
from tests.episodes.numbered import assert_same


class Stream:
    """Feeds a store, and keeps in plain lists what it should hold. An observation is 1000 × episode + step."""

    def __init__(self, capacity, n_envs):
        self.store = EpisodeStore(capacity, n_envs)
        self.share = max(capacity // n_envs, 1)
        self.obs = 1000 * np.arange(n_envs)
        self.started = n_envs
        self.history = []
        self.endings = {}

    def step(self, events):
        """Per env: "" to go on, "terminated", "truncated", or "reset" for a reset that the store is not told of."""
        for env, event in enumerate(events):
            if event == "reset":
                self.restart(env, "truncated")
        events, obs = np.array(events), self.obs.copy()
        self.store.append(obs, -obs, obs / 2, obs + 1, events == "terminated", events == "truncated")
        self.history.append(obs)
        self.obs += 1
        for env, event in enumerate(events):
            if event in ("terminated", "truncated"):
                self.restart(env, event)

    def restart(self, env, ending):
        self.endings[self.obs[env] - 1] = ending
        self.obs[env], self.started = 1000 * self.started, self.started + 1

    def check(self):
        store, held = self.store, np.concatenate(self.history[-self.share :]).tolist()
        handles, steps, lengths, firsts = store.draw(40 * len(held), np.random.default_rng(0))
        obs = store.observations(handles, steps)
        assert len(store) == len(held)
        assert set(obs.tolist()) == set(held)
        assert_same(obs % 1000, steps)
        assert_same(store.observations(handles, steps + 1), obs + 1)
        spans = {}
        for code in held:
            spans.setdefault(code // 1000, []).append(code % 1000)
        assert firsts.tolist() == [spans[code // 1000][0] for code in obs]
        assert lengths.tolist() == [spans[code // 1000][-1] + 1 for code in obs]
        actions, rewards, terminated, truncated = store.transitions(handles, steps)
        assert_same(actions, -obs)
        assert_same(rewards, obs / 2)
        assert terminated.tolist() == [self.endings.get(code) == "terminated" for code in obs]
        assert truncated.tolist() == [self.endings.get(code) == "truncated" for code in obs]
        assert len(store.episodes) <= len(spans) + store.n_envs


EVENTS = st.sampled_from([""] * 8 + ["terminated", "truncated", "reset"])


@settings(max_examples=80)
@given(st.integers(1, 24), st.integers(1, 3), st.lists(st.lists(EVENTS, min_size=4, max_size=4), min_size=12))
def test_streamed_steps_are_read_back_until_they_are_too_old(capacity, n_envs, script):
    stream = Stream(capacity, n_envs)
    for *events, between in script:
        stream.step(events[:n_envs])
        if between == "reset":
            stream.store.close_running()
            for env in range(n_envs):
                stream.restart(env, "truncated")
        elif between == "truncated":
            state, stream.store = stream.store.state_dict(), EpisodeStore(capacity, n_envs)
            stream.store.load_state_dict(state)
        stream.check()


def test_closing_parts_episodes_even_if_the_next_observation_is_the_same():
    stream = Stream(10, 1)
    stream.step([""])
    stream.store.close_running()
    stream.step([""])
    draw = stream.store.draw(50, np.random.default_rng(0))
    assert len(set(draw.handles)) == 2
    assert set(draw.lengths) == {1}


def test_draws_are_uniform_beside_a_never_ending_episode():
    stream = Stream(30, 3)
    for step in range(200):
        stream.step(["", "terminated" if step % 3 == 0 else "", "truncated" if step == 192 else ""])
    stream.check()
    draw = stream.store.draw(60_000, np.random.default_rng(0))
    counts = Counter(stream.store.observations(draw.handles, draw.steps).tolist())
    assert 1800 < min(counts.values()) <= max(counts.values()) < 2200
    assert stream.store.nbytes < 1200


def test_a_loaded_store_goes_on_exactly_like_the_original():
    original, resumed = Stream(16, 2), Stream(16, 2)
    for step in range(30):
        if step == 21:
            state = original.store.state_dict()
            json.dumps(state, default=np.ndarray.tolist)
            resumed.store = EpisodeStore(16, 2)
            resumed.store.load_state_dict(state)
        for stream in (original, resumed):
            stream.step(["terminated" if step % 5 == 0 else "", ""])
    assert_same(resumed.store.state_dict(), original.store.state_dict())
    assert_same(*(stream.store.draw(20, np.random.default_rng(1))._asdict() for stream in (original, resumed)))


def test_steps_that_are_not_held_are_refused():
    stream = Stream(4, 1)
    for _ in range(6):
        stream.step([""])
    store, handle = stream.store, stream.store.draw(1, np.random.default_rng(0)).handles
    assert store.observations(handle, np.array([2, 6])).tolist() == [2, 6]
    for read, shift, step in [
        (store.observations, 0, 1),
        (store.observations, 0, 7),
        (store.transitions, 0, 6),
        (store.observations, 1, 3),
    ]:
        with pytest.raises(IndexError):
            read(handle + shift, np.array([step]))


@pytest.mark.parametrize("capacity", [None, 8])
def test_an_env_that_waits_in_mid_episode_keeps_its_steps_together(capacity):
    store, seen, never = EpisodeStore(capacity, 2), np.array([0, 100]), np.zeros(2, bool)
    for step in range(12):
        active = np.array([True, step % 3 == 0])
        store.append(seen, seen + 0.5, np.float32(seen), seen + active, never, never, active=active)
        seen = seen + active
        handles, steps, _, _ = store.draw(200, np.random.default_rng(0))
        obs, taken = store.observations(handles, steps), store.transitions(handles, steps)
        assert (obs % 100 == steps).all()
        assert (store.observations(handles, steps + 1) == obs + 1).all()
        assert (taken.actions == obs + 0.5).all()
        assert obs.max() == seen[1] - 1

"""The rules of mpe2's simple_spread_v4 at its defaults, in plain Python, which plays them many times faster."""

import math
from itertools import combinations

import numpy as np
from gymnasium import spaces

PUSHES = (0, -5, 5, -5j, 5j)
TICK, DRAG, TOUCH, STIFFNESS, SOFTNESS, LENGTH = 0.1, 0.25, 0.3, 100, 1e-3, 25


class SpreadTwin:
    """Places and speeds are complex numbers."""

    possible_agents = ("agent_0", "agent_1", "agent_2")
    rng = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (18,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        points = self.rng.uniform(-1, 1, 12).view(complex).tolist()
        self.places, self.marks, self.speeds = points[:3], points[3:], [0j] * 3
        self.agents, self.time = self.possible_agents, 0
        return self._observe(), {}

    def step(self, actions):
        names, places = self.possible_agents, self.places
        forces = [PUSHES[actions[name]] for name in names]
        for a, b in combinations(range(3), 2):
            gap = abs(apart := places[a] - places[b])
            if (depth := (TOUCH - gap) / SOFTNESS) > -30:
                push = STIFFNESS * SOFTNESS * math.log1p(math.exp(depth)) * apart / gap
                forces[a], forces[b] = forces[a] + push, forces[b] - push
        self.places = p, q, r = [place + TICK * speed for place, speed in zip(places, self.speeds, strict=True)]
        self.speeds = [(1 - DRAG) * speed + TICK * force for speed, force in zip(self.speeds, forces, strict=True)]
        distance = sum(min(abs(p - mark), abs(q - mark), abs(r - mark)) for mark in self.marks)
        pq, pr, qr = abs(p - q) < TOUCH, abs(p - r) < TOUCH, abs(q - r) < TOUCH
        rewards = {name: -(distance + hits) / 2 for name, hits in zip(names, (pq + pr, pq + qr, pr + qr), strict=True)}
        self.time += 1
        self.agents = names if self.time < LENGTH else ()
        return self._observe(), rewards, {}, dict.fromkeys(names, not self.agents), {}

    def state(self):
        return self._seen.ravel()

    def close(self):
        pass

    def _observe(self):
        (p, q, r), (k, m, n) = self.places, self.marks
        views = zip(self.speeds, ((p, q, r), (q, p, r), (r, p, q)), strict=True)
        rows = [
            (speed, own, k - own, m - own, n - own, one - own, other - own, 0, 0) for speed, (own, one, other) in views
        ]
        self._seen = np.array(rows, np.complex64).view(np.float32)
        return dict(zip(self.possible_agents, self._seen, strict=True))


def check_against(game, episodes=20):
    """Asserts that `game` gives the same observations, state and rewards for the same seeds and moves."""
    twin, rng = SpreadTwin(), np.random.default_rng(0)
    for seed in range(episodes):
        results = [one.reset(seed=seed)[:1] for one in (twin, game)]
        while game.agents:
            for ours, theirs in zip(*results, strict=True):
                np.testing.assert_allclose([*ours.values()], [theirs[name] for name in ours], atol=1e-5)
            np.testing.assert_allclose(twin.state(), game.state(), atol=1e-5)
            actions = dict(zip(game.agents, rng.integers(5, size=3), strict=True))
            results = [one.step(actions)[:2] for one in (twin, game)]
        assert not twin.agents

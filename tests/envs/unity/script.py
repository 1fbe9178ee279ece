"""How both trainers play the stand-in, and how they note what they see. It needs only NumPy."""

import zlib

import numpy as np

SEED, EPISODES = 7, 4
# Each scene's behaviour, and the sensor whose first value numbers the agent.
SCENES = {"gazer": ("Gazer", -1), "dungeon": ("Dungeon", 0), "duel": ("Duel", 0)}
COUNTS = {"gazer": 3, "dungeon": 2, "duel": 1}


def summary(sensors):
    """A checksum of each sensor's shape and values. A picture must be bytes, [channels, height, width]."""
    return [zlib.crc32(repr(one.shape).encode() + np.ascontiguousarray(one).tobytes()) for one in sensors]


def choose(sensors, allowed, continuous, branches, episode):
    """Values and choices that follow from what the agent sees."""
    rng, edges = np.random.default_rng([episode, *summary(sensors)]), np.cumsum([0, *branches])
    choices = [int(rng.choice(np.flatnonzero(allowed[edges[i] : edges[i + 1]]))) for i in range(len(branches))]
    return (rng.integers(-4, 5, continuous) / 4).tolist(), choices

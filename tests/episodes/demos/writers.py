"""Small demonstration files of our own, in each format. Step i sees i and does something that i decides."""

import io
import json
import struct

import numpy as np
from PIL import Image

LAYOUTS = ("bare", "floats", "converted", "typed")


def varint(value):
    value, out = value % 2**64, bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes([*out, value])


def frame(data):
    return varint(len(data)) + data


def field(number, value):
    """Bytes, a float or an integer; protobuf leaves out a zero."""
    if isinstance(value, bytes):
        return varint(number << 3 | 2) + frame(value)
    if not value:
        return b""
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    return varint(number << 3) + varint(int(value))


def ints(number, values):
    return field(number, b"".join(varint(int(value)) for value in values)) if len(values) else b""


def floats(number, values):
    return field(number, np.asarray(values, "<f4").tobytes()) if np.size(values) else b""


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def vector(values, name=b"", shape=None):
    return ints(1, shape or np.shape(values)) + field(4, floats(1, values)) + field(8, name)


def camera(data, shape, mapping=(), name=b""):
    return ints(1, shape) + field(2, 1) + field(3, data) + ints(5, mapping) + field(8, name)


def brain(continuous=0, branches=(), typed=True):
    if typed:
        return field(7, b"Test") + field(9, field(1, continuous) + field(2, len(branches)) + ints(3, branches))
    return ints(3, branches or [continuous]) + field(6, bool(continuous)) + field(7, b"Test")


def info(sensors=(), reward=0.0, done=False, max_step=False, forbidden=()):
    outcome = field(7, float(reward)) + field(8, done) + field(9, max_step) + field(10, -7) + ints(11, forbidden)
    return outcome + b"".join(field(13, sensor) for sensor in sensors)


def pair(agent_info, continuous=(), discrete=(), old=()):
    return field(1, agent_info) + field(2, floats(1, old) + floats(6, continuous) + ints(7, discrete))


def demo(brain_message, records, steps=None, closed=True, trailer=True):
    counts = field(3, len(records) if steps is None else steps) + field(4, 1) if closed else b""
    header = field(1, 1) + field(2, b"test") + counts
    body = b"".join(map(frame, [brain_message, *records]))
    return frame(header).ljust(33, b"\0") + body + (header if closed and trailer else b"")


def counting_demo(layout, count=11, ends=(3, 4, 7), timeouts=(7,), **options):
    """Record i sees [i, -i], is paid i / 2, forbids action (i + 1) % 3, and then does [i % 3, i % 2]."""
    records = []
    for i in range(count):
        decided = i if layout == "converted" else i - 1
        action = [] if decided == count - 1 else [decided % 3, decided % 2]
        forbidden = [choice == (i + 1) % 3 for choice in range(3)] + [False, False]
        agent = info([] if layout == "bare" else [vector([i, -i])], i / 2, i in ends, i in timeouts, forbidden)
        if layout == "bare":
            records.append(floats(1, [i, -i]) + floats(4, action) + agent)
        else:
            records.append(pair(agent, discrete=action) if layout == "typed" else pair(agent, old=action))
    return demo(brain(0, (3, 2), layout == "typed"), records, trailer=layout != "converted", **options)


def picture(index, shape=(4, 6, 3)):
    return np.random.default_rng(index).integers(256, size=shape, dtype=np.uint8)


def hybrid_demo(count=4, shape=(4, 6, 3)):
    """Record i sees `picture(i)` and [i], and then does [i / 8, -1] and [i % 2]."""
    records = []
    for i in range(count):
        eye = camera(png(picture(i, shape)), (3, *shape[:2]), (0, 1, 2), b"eye")
        records.append(pair(info([eye, vector([i], b"speed")]), [(i - 1) / 8, -1], [(i - 1) % 2]))
    return demo(brain(2, (2,)), records)


def godot(lengths=(3, 2), wrapped=False):
    """Step i sees [i, 0.1] and does [i % 3, 0.5, -1]."""
    episodes = [[[[i, 0.1] for i in range(n + 1)], [[float(i % 3), 0.5, -1] for i in range(n)]] for n in lengths]
    space = {"turn": {"size": 3, "action_type": "discrete"}, "move": {"size": 2, "action_type": "continuous"}}
    wrapper = {"format_version": "gnrl_v1", "action_space": space, "demo_trajectories": episodes}
    return json.dumps(wrapper if wrapped else episodes).encode()


def minari_dataset(folder, lengths=(3, 2), data_format="hdf5"):
    """Written by Minari itself. Even episodes terminate, and odd ones stop with neither flag."""
    from gymnasium import spaces
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    arm = spaces.Tuple([spaces.Box(-np.inf, np.inf, (2,), np.float64), spaces.Discrete(2)])
    observation_space = spaces.Dict(arm=arm, mission=spaces.Text(9))
    folder.mkdir(parents=True)
    storage = MinariStorage.new(folder / "data", observation_space, spaces.Discrete(3), data_format=data_format)
    episodes = []
    for index, length in enumerate(lengths):
        steps = np.arange(length + 1)
        episode = EpisodeBuffer(
            observations={
                "arm": (np.stack([steps, np.full(length + 1, index)], 1).astype(float), steps % 2),
                "mission": ["go"] * (length + 1),
            },
            actions=steps[:-1] % 3,
            rewards=steps[1:] / 2,
            terminations=(steps[1:] == length) & (index % 2 == 0),
            truncations=np.zeros(length, bool),
            infos={"action_mask": (np.arange(3) != (steps[:, None] + 1) % 3).astype(np.int8)},
        )
        episodes.append(episode)
    storage.update_episodes(episodes)
    return folder

"""Reading and writing messages, with no game."""

import contextlib
import copy
import json
import math
import socket

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from recall_rl.envs.godot.actions import actions_per_agent
from recall_rl.envs.godot.channel import Channel, parse_message
from recall_rl.envs.godot.layout import read_layout
from recall_rl.envs.godot.replies import read_step
from recall_rl.envs.link import GameFault

ENV_INFO = {
    "n_agents": 2,
    "observation_space": {
        "obs": {"size": [2], "space": "box", "low": -2, "high": [2, 3]},
        "map_2d": {"size": [1.0, 2.0, 3.0], "space": "box"},
        "room": {"size": 3, "space": "discrete"},
    },
    "action_space": {"move": {"size": 2, "action_type": "continuous"}, "fire": {"size": 2, "action_type": "discrete"}},
    "agent_policy_names": ["a", "b"],
}
OBS = {"obs": [0.5, True], "map_2d": "0001020304ff", "room": 2.0, "undeclared": "x"}
STEP = {"obs": [OBS, OBS], "reward": [1, -0.5], "done": [True, False], "info": [{"terminal_observation": OBS}, {}]}
LAYOUT = read_layout(ENV_INFO)


def changed(message, path, value):
    message = place = json.loads(json.dumps(message))
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    return message


def paths(value):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else []
    return [(key, *rest) for key, inner in items for rest in [(), *paths(inner)]]


def test_a_message_in_pieces_and_two_at_once():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        channel = Channel(ours)
        channel.send({"é": 1}, 60)
        assert theirs.recv(100) == b'\x0c\0\0\0{"\\u00e9":1}'
        theirs.sendall(b'\x07\0\0\0{"a"')
        with pytest.raises(TimeoutError):
            channel.receive(0.01)
        theirs.sendall(b':1}\x07\0\0\0{"b":2}')
        assert [channel.receive(60), channel.receive(60)] == [{"a": 1}, {"b": 2}]
        with pytest.raises(GameFault, match="did not read"):
            channel.send({"a": "x" * 10**7}, 0.01)


def test_what_godot_writes_beyond_json():
    message = parse_message(b'{"a":[inf,-inf,nan,-nan],"inf":"nan \\" inf","name":"caf\xe9\x01"}')
    np.testing.assert_equal(message["a"], [math.inf, -math.inf, math.nan, math.nan])
    assert (message["inf"], message["name"]) == ('nan " inf', "café\x01")


@pytest.mark.parametrize(
    ("body", "message"),
    [(b"", "not JSON"), (b"[]", "not a JSON object"), (b"[" * 10**6, "nested"), (b'"' + b'\\"' * 10**5, "not JSON")],
    ids=["empty", "list", "deep", "unclosed"],
)
def test_unreadable_bodies(body, message):
    with pytest.raises(GameFault, match=message):
        parse_message(body)


def test_a_step_is_read():
    assert LAYOUT.observations["obs"] == spaces.Box(np.float32([-2, -2]), np.float32([2, 3]))
    step = read_step(LAYOUT, copy.deepcopy(STEP))
    assert {key: part[1].tolist() for key, part in step.obs.items()} == {
        "obs": [0.5, 1],
        "map_2d": [[[0, 1, 2], [3, 4, 255]]],
        "room": 2,
    }
    assert step.rewards.tolist() == [1, -0.5]


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["n_agents"], 0, "n_agents as 0"),
        (["n_agents"], 10**9, "less than or equal to 100000"),
        (["action_space"], {}, "action_space as {}: .* at least 1 item"),
        (["action_space"], [ENV_INFO["action_space"]], "2 agents but sent 1"),
        (
            ["action_space"],
            [ENV_INFO["action_space"], {"a": {"size": 2, "action_type": "discrete"}}],
            "differ in their action_space",
        ),
        (["action_space", "fire", "action_type"], "binary", "action_space.fire.action_type as 'binary'"),
        (["action_space", "move", "size"], [2, 2], "move.size as .* at most 1 item"),
        (["observation_space", "room", "size"], [2, 2], "one number"),
        (["observation_space", "obs", "size"], [0], "obs.size as 0"),
        (["observation_space", "obs", "size"], [10**6, 10**6], "limit is 33,554,432"),
        (["observation_space", "obs", "space"], "repeated", "obs.space as 'repeated'"),
        (["observation_space", "obs", "low"], 5, "low and high"),
    ],
)
def test_bad_descriptions(path, value, message):
    with pytest.raises(GameFault, match=message):
        read_layout(changed(ENV_INFO, path, value))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["obs"], [OBS], "1 entries as 'obs'"),
        (["obs", 1], {}, "no observation 'obs'"),
        (["obs", 1, "obs"], [1, 2, 3], "observation 'obs' of agent 1: it needs 2 .*, not 3 numbers"),
        (["obs", 1, "obs"], ["(1, 2)", 0], "of agent 1: it needs 2 plain number"),
        (["obs", 1, "obs"], [None, 0], "of agent 1: it needs 2 plain number"),
        (["obs", 1, "obs"], [math.nan, 0], "observation 'obs' of agent 1: it holds NaN or infinity"),
        (["obs", 1, "room"], 3, "counts from 0 to 2"),
        (["obs", 1, "map_2d"], "00", "'00' as .* needs 6 bytes"),
        (["obs", 1, "map_2d"], None, "show_window=True"),
        (["reward", 0], 1e39, "reward of agent 0: it holds NaN or infinity"),
        (["done", 0], "false", "done flag"),
        (["info", 0], 3, "info that is not a dictionary"),
        (["info", 0, "terminal_observation", "obs"], [], "terminal_observation 'obs': .*not 0 numbers"),
    ],
)
def test_bad_steps(path, value, message):
    with pytest.raises(GameFault, match=message):
        read_step(LAYOUT, changed(STEP, path, value))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 9) | st.sampled_from([10**400, 0.5, math.nan, math.inf, "", "0a", "x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["size", "obs"]), inner),
    max_leaves=4,
)


@settings(max_examples=200)
@given(st.sampled_from(paths(ENV_INFO)), st.sampled_from(paths(STEP)), JSON)
def test_any_change_is_read_soundly_or_named_as_a_fault(description_path, step_path, value):
    with contextlib.suppress(GameFault):
        assert read_layout(changed(ENV_INFO, description_path, value)).n_agents == 2
    with contextlib.suppress(GameFault):
        step = read_step(LAYOUT, changed(STEP, step_path, value))
        for key, space in LAYOUT.observations.items():
            assert (step.obs[key].shape, step.obs[key].dtype) == ((2, *space.shape), space.dtype)
            assert np.isfinite(step.obs[key]).all()
        assert step.rewards.shape == step.dones.shape == (2,)


def test_actions_by_name_or_by_env():
    rows = [{"move": [0.5, 1.0], "fire": 1}, {"move": [0.0, -1.0], "fire": 0}]
    assert actions_per_agent(LAYOUT.actions, rows, 2) == rows
    sent = actions_per_agent(LAYOUT.actions, {"fire": np.float32([[1], [0]]), "move": [[0.5, 2], [0, -1]]}, 2)
    assert json.dumps(sent) == json.dumps(rows)


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (np.zeros((2, 3)), "takes a dict of arrays"),
        ({"fire": [0, 0]}, r"was given \['fire'\]"),
        ({"fire": [0, 0], "move": np.zeros(4)}, r"'move' must have shape \(2, 2\)"),
        ({"fire": [0, 0], "move": "left"}, "'move' must be numbers"),
        ({"fire": [0, 0], "move": np.full((2, 2), np.nan)}, "NaN"),
        ({"fire": [0, 0.5], "move": np.zeros((2, 2))}, "not 0.5"),
        ({"fire": [-1, 0], "move": np.zeros((2, 2))}, "not -1"),
    ],
)
def test_bad_actions(actions, message):
    with pytest.raises(ValueError, match=message):
        actions_per_agent(LAYOUT.actions, actions, 2)

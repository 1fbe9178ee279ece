import json

import pytest

from tests.episodes.demos import writers as w


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plain_episodes_terminate_and_have_no_rewards(read, encoding):
    text = json.dumps(json.loads(w.godot((3, 0, 2))), indent=1).replace("\n", "\r\n")
    first, second = read(text.encode(encoding), "expert.json")
    assert first.obs.tolist() == [[0, 0.1], [1, 0.1], [2, 0.1], [3, 0.1]]
    assert second.actions.tolist() == [[0, 0.5, -1], [1, 0.5, -1]]
    assert (second.rewards.tolist(), second.terminated.tolist()) == ([0, 0], [False, True])
    assert not second.truncated.any()


def test_a_stated_action_space_splits_and_types_the_actions(read):
    actions = read(w.godot(wrapped=True), "expert.json")[1].actions
    assert {key: (part.dtype.kind, part.tolist()) for key, part in actions.items()} == {
        "turn": ("i", [[0], [1]]),
        "move": ("f", [[0.5, -1], [0.5, -1]]),
    }


WRAPPED = w.godot(wrapped=True)
DAMAGED = {
    "cut short or is not valid JSON": w.godot()[:-9],
    "nested too deeply": b"[" * 100_000,
    "not a list of Godot episodes": b'{"learning_rate": 1}',
    "must be a pair of lists": b"[[1, 2]]",
    "1 actions need 2 observations, but it has 1": b"[[[[1]], [[1]]]]",
    "row 1 of the observations has 2 values": b"[[[[1], [1, 2]], [[1]]]]",
    "row 0 of the actions is empty": b"[[[[1], [1]], [[]]]]",
    "row 1 of the observations is not a flat list": b'[[[[1], ["1"]], [[1]]]]',
    "row 0 of the actions is not a flat list": b"[[[[1], [1]], [[null]]]]",
    "NaN or infinite": b"[[[[1], [1e999]], [[1]]]]",
    "too large": b"[[[[1], [%s]], [[1]]]]" % (b"9" * 400),
    "does not match the 1 read before it": b"[[[[1], [1]], [[1]]], [[[1, 2], [1, 2]], [[1]]]]",
    "'gnrl_v2'": WRAPPED.replace(b"v1", b"v2"),
    "'turn' is repeated": WRAPPED.replace(b"move", b"turn"),
    "action_space.turn.size should be a finite number": WRAPPED.replace(b'"size": 3', b'"size": NaN'),
    "2.0, not an index from 0 to 1": WRAPPED.replace(b'"size": 3', b'"size": 2'),
    "3 values, but the action_space describes 10": WRAPPED.replace(b'"size": 2', b'"size": 9'),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_damage_is_named(read, cause):
    with pytest.raises(ValueError, match=r"expert\.json") as error:
        read(DAMAGED[cause], "expert.json")
    assert cause in str(error.value)

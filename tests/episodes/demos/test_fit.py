import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.testing import assert_array_equal

from recall_rl import EpisodeBuffer
from recall_rl.base.arrays import map_arrays
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.episodes.demos.fit import fit_demos
from tests.episodes.demos import writers as w

HYBRID = {"continuous": [0.5, -0.5, 1.0], "discrete": [2, 1]}


def box(*shape):
    return Box(-1, 1, shape)


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


def fit_one(obs=(0.0,), observation_space=None, action=0, action_space=None, masks=None):
    """One step, whose two observations are alike, after fitting."""
    buffer = EpisodeBuffer()
    rows = map_arrays(lambda part: np.array([part, part]), obs), map_arrays(lambda part: np.array([part]), action)
    buffer.add_episode(*rows, [0], [False], [False], action_masks=masks)
    spaces = (
        box(1) if observation_space is None else observation_space,
        Discrete(2) if action_space is None else action_space,
    )
    return fit_demos(buffer, *spaces).episodes[0]


def first_row(arrays):
    return map_arrays(lambda part: part[0].tolist(), arrays)


def test_a_unity_file_fits_a_tuple_of_sensors_and_a_hybrid_action(tmp_path):
    (tmp_path / "a.demo").write_bytes(w.hybrid_demo())
    episode = fit_demos(tmp_path, Tuple([pixels(3, 4, 6), box(1)]), Tuple([Discrete(2), box(2)])).episodes[0]
    assert_array_equal(episode.obs["0"][2], w.picture(2).transpose(2, 0, 1), strict=True)
    assert episode.obs["1"].tolist() == [[0], [1], [2], [3]]
    assert_array_equal(episode.actions["0"], np.array([0, 1, 0], np.int64), strict=True)
    assert_array_equal(episode.actions["1"], np.array([[0, -1], [0.125, -1], [0.25, -1]], np.float32), strict=True)


def test_episodes_keep_their_ids_steps_and_endings():
    source = EpisodeBuffer(sequence_length=5)
    for name, length, terminated in (("a", 3, True), (7, 1, False), ("c", 2, False)):
        steps = np.arange(length + 1) + 10 * length
        last = steps[1:] == steps[-1]
        source.add_episode(steps, steps[:-1], steps[1:], last & terminated, last & False, episode_id=name)
    fitted = fit_demos(source, Discrete(50), Discrete(50))
    assert (fitted.episode_ids(), fitted.sequence_length) == (["a", 7, "c"], 5)
    for name, episode in fitted.episodes.items():
        for field in ("obs", "actions", "rewards", "terminated"):
            assert_array_equal(getattr(episode, field), getattr(source.episodes[name], field))
        assert episode.truncated[-1] == (name != "a")


@pytest.mark.parametrize(
    ("obs", "space", "expected"),
    [
        ([5.0], Dict(obs=box(1)), {"obs": [5]}),
        ({"only": [5.0]}, box(1), [5]),
        ({"b": [1.0, 2.0], "a": [3.0]}, box(3), [1, 2, 3]),
        ({"b": [1.0], "a": [2.0], "unused": [3.0]}, Dict(a=box(1), b=box(1)), {"a": [2], "b": [1]}),
        ({"y": [1.0], "x": [2.0]}, Tuple([box(1), box(1)]), {"0": [1], "1": [2]}),
        ({"x": [1.0, 2.0], "y": [3.0]}, Dict(a=box(1), b=box(2)), {"a": [3], "b": [1, 2]}),
        ({"arm/1": 1, "arm/0": [2.0]}, Dict(arm=Tuple([box(1), Discrete(2)])), {"arm/0": [2], "arm/1": 1}),
        ([3.0], Discrete(4), 3),
        (np.uint8([[[0, 255]]]), Box(0, 1, (2, 1, 1)), [[[0]], [[1]]]),
        (np.uint8([[[0, 255]]]), Box(0, 255, (1, 1, 2)), [[[0, 255]]]),
        ([[[0.2]], [[1.0]]], pixels(1, 1, 2), [[[51, 255]]]),
    ],
)
def test_observations(obs, space, expected):
    fitted = fit_one(obs, space).obs
    assert first_row(fitted) == expected
    layout = ObservationSpec(space).zeros(2)
    assert repr(map_arrays(lambda a: (a.shape, a.dtype), fitted)) == repr(
        map_arrays(lambda a: (a.shape, a.dtype), layout)
    )


@pytest.mark.parametrize(
    ("action", "space", "expected"),
    [
        ([2.0], Discrete(3), 2),
        (-1, Discrete(3, start=-1), -1),
        ([1, 0, 1, 1], MultiBinary((2, 2)), [[1, 0], [1, 1]]),
        ([[0.5], [1.0]], box(2, 1), [[0.5], [1]]),
        ({"b": [2], "a": [1]}, MultiDiscrete([3, 2]), [2, 1]),
        ({"b": [2], "a": [1]}, Dict(a=Discrete(3), b=Discrete(3)), {"a": 1, "b": 2}),
        ([2.0, 0.5, -1.0], Dict([("turn", Discrete(3)), ("move", box(2))]), {"turn": 2, "move": [0.5, -1]}),
        (HYBRID, Dict(jump=MultiDiscrete([3, 2]), move=box(3)), {"jump": [2, 1], "move": [0.5, -0.5, 1]}),
        (
            HYBRID,
            Dict(a=Tuple([box(1), Discrete(3)]), b=box(2), c=Discrete(2)),
            {"a/0": [0.5], "a/1": 2, "b": [-0.5, 1], "c": 1},
        ),
    ],
)
def test_actions(action, space, expected):
    fitted = fit_one(action=action, action_space=space).actions
    assert first_row(fitted) == expected
    spec = ObservationSpec(space)
    assert spec.space.contains(map_arrays(lambda part: part[0], fitted))


def test_continuous_actions_are_clipped_with_a_warning():
    with pytest.warns(UserWarning, match="1 of the 2 action values"):
        assert first_row(fit_one(action=[3.0, 0.5], action_space=box(2)).actions) == [1, 0.5]


def test_masks_allow_the_action_taken_and_something_in_every_branch():
    space = Tuple([Discrete(2, start=5), box(1), Discrete(2)])
    episode = fit_one(action=[6, 0.5, 0], action_space=space, masks=[[1, 0, 0, 0], [0, 1, 0, 0]])
    assert episode.action_masks.astype(int).tolist() == [[1, 1, 1, 0], [0, 1, 1, 1]]
    with pytest.raises(ValueError, match=r"masks of shape \(3,\), but Discrete\(2\) needs shape \(2,\)"):
        fit_one(masks=[[1, 1, 0]])


@pytest.mark.parametrize(
    ("field", "value", "space", "phrases"),
    [
        ("obs", [0.0] * 8, box(4), ["observations have shape (8,)", "space has shape (4,)"]),
        ("obs", [0.0] * 4, box(2, 2), ["(4,)", "(2, 2)"]),
        ("obs", np.zeros((4, 6, 3), np.uint8), pixels(3, 6, 4), ["(4, 6, 3)", "(3, 6, 4)"]),
        ("obs", {"a": [0.0] * 5, "b": [0.0]}, box(5), ["{'a': (5,), 'b': (1,)}", "shape (5,)"]),
        ("obs", {"a": [0.0], "b": [0.0]}, Dict(x=box(1), y=box(1)), ["'x': (1,)", "Several parts have one shape"]),
        ("obs", {"a": [0.0], "b": [0.0] * 2}, Dict(x=box(1), y=box(1)), ["'b': (2,)", "'y': (1,)"]),
        ("obs", {"a": [0.0], "b": [0.0] * 2}, Dict(a=box(2), b=box(1)), ["'a': (1,)", "'a': (2,)"]),
        ("obs", 4, Discrete(4), ["value 4, which is not in Discrete(4)"]),
        ("obs", [1e300], box(1), ["too large for float32"]),
        ("action", [0.0] * 2, box(3), ["actions have shape (2,)", "action space has shape (3,)"]),
        ("action", [[0.0] * 2] * 3, box(2, 3), ["(3, 2)", "(2, 3)"]),
        ("action", [1], box(1), ["They are discrete"]),
        ("action", [0.5], Discrete(2), ["value 0.5"]),
        ("action", [1, 2], MultiDiscrete([3, 2]), ["value 2"]),
        ("action", HYBRID, box(5), ["'continuous': (3,)", "shape (5,)"]),
        ("action", {"a": 0, "b": 1}, Dict(x=Discrete(2), y=Discrete(2)), ["other names"]),
    ],
)
def test_what_does_not_fit_is_refused_with_both_shapes(field, value, space, phrases):
    arguments = (
        {"obs": value, "observation_space": space} if field == "obs" else {"action": value, "action_space": space}
    )
    with pytest.raises(ValueError, match="do not fit the env") as error:
        fit_one(**arguments)
    assert [phrase for phrase in phrases if phrase not in str(error.value)] == []


def test_no_demonstrations():
    with pytest.raises(ValueError, match="are empty"):
        fit_demos(EpisodeBuffer(), box(1), box(1))
    with pytest.raises(ValueError, match="a path or an EpisodeBuffer"):
        fit_demos([], box(1), box(1))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_a_game_s_numbered_sensors_take_its_recording_s_named_ones_in_order(tmp_path, order):
    sensors = [w.vector([1], b"Ball.Speed"), w.vector([], b"Nothing"), w.vector([2], b"Ball.Height")]
    (tmp_path / "a.demo").write_bytes(w.demo(w.brain(1), [w.pair(w.info(sensors), [0.5])] * 2))
    space = Dict([(f"obs_{index}", box(int(index != 1))) for index in order])
    fitted = fit_demos(tmp_path, space, box(1)).episodes[0].obs
    assert first_row(fitted) == {"obs_0": [1], "obs_1": [], "obs_2": [2]}


def test_parts_are_matched_by_name_whatever_their_order():
    space = Dict([("a", box(1)), ("z", box(1))])
    episode = fit_one({"z": [1.0], "a": [0.0]}, space, {"z": [0.5], "a": [-0.5]}, space)
    assert (first_row(episode.obs), first_row(episode.actions)) == ({"a": [0], "z": [1]}, {"a": [-0.5], "z": [0.5]})


def test_flat_masks_follow_their_parts_into_another_order():
    space, masks = Dict([("a", Discrete(3)), ("z", Discrete(2))]), [[1, 0, 0, 1, 1]] * 2
    episode = fit_one(action={"z": 0, "a": 2}, action_space=space, masks=masks)
    assert episode.action_masks.tolist() == [[0, 1, 1, 1, 0]] * 2

import numpy as np
import pytest
from gymnasium import spaces

from recall_rl.base.spaces.actions import ActionSpec, mask_in
from recall_rl.base.spaces.layout import guess_channels_first, with_layout
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.wrappers.vector.fitting import fit_spaces, with_channels_first
from recall_rl.wrappers.vector.masks import MaskReader
from recall_rl.wrappers.vectorize import vectorize
from tests.tasks import Anything

CHOICES = {"z": spaces.Discrete(3), "a": spaces.Discrete(2)}


def in_order(parts, keys):
    return spaces.Dict([(key, parts[key]) for key in keys])


def picture(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


class Masked(Anything):
    """It allows z = 2 and a = 0, in a flat mask of its own order."""

    def __init__(self, where):
        self.mask, self.where = np.array([0, 0, 1, 1, 0], np.int8), where
        parts = {"x": spaces.Discrete(2)} | ({"action_mask": spaces.MultiBinary(5)} if where == "obs" else {})
        super().__init__(spaces.Dict(parts), in_order(CHOICES, "za"))
        if where == "method":
            self.action_masks = lambda: self.mask

    def reset(self, **options):
        obs, masks = super().reset(**options)[0], {"action_mask": self.mask}
        return obs | masks if self.where == "obs" else obs, masks if self.where == "info" else {}


@pytest.mark.parametrize("where", ["obs", "method", "info"])
def test_flat_masks_follow_their_actions_into_the_models_order(where):
    venv = vectorize(Masked(where))
    venv = fit_spaces(venv, venv.observation_space, in_order(CHOICES, "az"))
    assert list(venv.action_space.spaces) == ["a", "z"]
    obs = venv.reset()
    assert MaskReader(venv).read(obs).tolist() == [[1, 0, 0, 0, 1]]


def test_masks_in_a_dict_are_matched_by_name():
    obs = {"action_mask/a": np.array([[1, 0]]), "action_mask/z": np.array([[0, 0, 1]])}
    assert mask_in(obs, ActionSpec(in_order(CHOICES, "za"))).tolist() == [[0, 0, 1, 1, 0]]


def test_observations_take_the_models_order():
    venv = vectorize(Anything(in_order(CHOICES, "za")))
    assert list(fit_spaces(venv, in_order(CHOICES, "az"), venv.action_space).observation_space.spaces) == ["a", "z"]


def test_only_pictures_with_their_channels_last_are_turned():
    parts = {"camera": picture(20, 30, 3), "grid": picture(12, 5, 5), "stated": with_layout(picture(9, 9, 4), True)}
    venv = with_channels_first(vectorize(Anything(spaces.Dict(parts))))
    sensors = ObservationSpec(venv.observation_space).sensors
    assert [one.sides for one in sensors.values()] == [(20, 30), (5, 5), (9, 4)]
    assert [one.shape[1:] for one in venv.reset().values()] == [(3, 20, 30), (12, 5, 5), (9, 9, 4)]


def test_a_picture_is_turned_for_a_model_that_learned_it_so():
    venv = fit_spaces(vectorize(Anything(picture(12, 5, 5))), picture(5, 12, 5), spaces.Discrete(2))
    assert with_channels_first(venv).reset().shape == (1, 5, 12, 5)


@pytest.mark.parametrize("sides", [(9, 13), (13, 9), (6, 7), (4, 12)])
@pytest.mark.parametrize("kinds", [5, 8, 20])
def test_the_planes_of_a_board_are_found_at_either_end(sides, kinds):
    boards = np.eye(kinds)[np.random.default_rng(0).integers(kinds, size=(1, *sides))]
    for frames, is_first in (boards, False), (np.moveaxis(boards, 3, 1), True):
        assert guess_channels_first(frames.shape[1:], frames) == is_first


def test_float32s_limits_are_no_bounds():
    space = spaces.Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (2,))
    assert np.abs(ActionSpec(space).random(9, None, np.random.default_rng(0))).max() <= 1
    with pytest.raises(ValueError, match="bound"):
        ActionSpec(space, squashed=True)

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import recall_rl
from recall_rl.base import footprint
from recall_rl.base.spaces.images import Tiling
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.builder import plan

ENCODER = "features_extractor_kwargs"


class Shown(gym.Env):
    """One of two frames, then a blank one, at which the agent must say which it was."""

    def __init__(self, shape=(84, 84, 3), values=(200, 100), text=False, dtype=np.uint8):
        image = spaces.Box(0, 255, shape, dtype)
        self.observation_space = spaces.Dict(image=image, mission=spaces.Text(9)) if text else image
        self.action_space, self._frames, self._text = spaces.Discrete(2), np.zeros((3, *shape), dtype), text
        self._frames[0, 2:5, 2:5], self._frames[1, 2:5, 2:5] = values

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._cue, self._is_asked = self.np_random.integers(2), False
        return self._obs(self._cue), {}

    def step(self, action):
        ends, self._is_asked = self._is_asked, True
        return self._obs(2), float(ends and action == self._cue), ends, False, {}

    def _obs(self, index):
        return {"image": self._frames[index], "mission": "remember"} if self._text else self._frames[index]


def score(model, env):
    agent, total = model.agent(), 0.0
    for seed in range(100):
        agent.reset()
        obs = env.step(agent.act(env.reset(seed=seed)[0]))[0]
        total += env.step(agent.act(obs))[1]
    return total / 100


@pytest.mark.parametrize(("shape", "values"), [((40, 40, 3), (200, 20)), ((7, 7, 3), (5, 6)), ((7, 7, 20), (1, 0))])
def test_a_cue_in_a_frame_is_remembered(shape, values):
    model = recall_rl.make(lambda: Shown(shape, values), seed=0, n_envs=8, n_steps=32, memory_size=32).learn(2500)
    assert score(model, Shown(shape, values)) == 1


def test_but_not_without_a_memory():
    model = recall_rl.make(lambda: Shown((7, 7, 3), (5, 6)), seed=0, n_envs=8, n_steps=32, core="none").learn(2500)
    assert score(model, Shown((7, 7, 3), (5, 6))) < 0.7


@pytest.mark.parametrize(
    ("shape", "values", "codes"),
    [((7, 7, 3), (5, 6), [""]), ((9, 9), (2, 3), [""]), ((7, 7, 3), (5, 60), []), ((40, 40, 3), (5, 6), [])],
)
def test_codes_are_told_from_pixels(shape, values, codes):
    settings = plan(lambda: Shown(shape, values), seed=0).settings
    assert settings["policy_kwargs"][ENCODER] == {"patches": True, "codes": codes}


@pytest.mark.parametrize(("shape", "dtype"), [((7, 7), np.uint8), ((15, 15), np.int64), ((7, 7, 3), np.int64)])
def test_small_grids_are_one_hot_if_they_hold_codes_and_else_flat(shape, dtype):
    for values, is_grid in ((2, 5), True), ((2, 50), False):
        model = recall_rl.make(lambda values=values: Shown(shape, values, dtype=dtype), n_envs=2, n_steps=8).learn(8)
        parts = model.policy.features_extractor.cnns
        assert [part.tiling.codes is not None for part in parts] == [True] * is_grid


def test_make_says_how_it_reads_an_image():
    assert plan(lambda: Shown((7, 9, 3), (5, 6))).reasons[-1] == "Image: 7 x 9, 3 channel(s) of codes, made one-hot."
    assert plan(Shown).reasons[-1] == "Image: 84 x 84, 3 channel(s) of quantities."


def test_a_mistyped_key_of_codes_is_named():
    with pytest.raises(ValueError, match="codes names 'imag'"):
        recall_rl.make(lambda: Shown((7, 7, 3)), policy_kwargs={ENCODER: {"codes": ["imag"]}})


def test_a_cube_has_its_channels_last():
    tiling = Tiling(ObservationSpec(spaces.Box(0, 1, (10, 10, 10), np.bool_)).sensors[""])
    first_patch = np.unravel_index(tiling.table[: tiling.patch_size], (10, 10, 10))
    assert [len(set(axis)) for axis in first_patch] == [3, 3, 10]


@pytest.mark.parametrize(
    ("shape", "values", "dtype"),
    [((84, 84, 1), (3, 6), np.uint8), ((7, 7, 20), (1, 0), np.uint8), ((40, 40), (9, 200), np.uint16)],
)
def test_frames_with_little_contrast_are_exported(shape, values, dtype, tmp_path):
    env = Shown(shape, values, dtype=dtype)
    model = recall_rl.make(lambda: Shown(shape, values, dtype=dtype), seed=0, n_envs=4, n_steps=32).learn(512)
    model.export(tmp_path / "agent.onnx")
    agents = model.agent(), recall_rl.Agent.load(tmp_path / "agent.onnx")
    for agent in agents:
        agent.act(env.reset(seed=0)[0])
    np.testing.assert_allclose(*(agent.state_dict()["memory"] for agent in agents), atol=1e-4)


def test_text_is_left_out_with_a_notice():
    with pytest.warns(UserWarning, match="'mission' is text"):
        model = recall_rl.make(lambda: Shown((7, 7, 3), text=True), n_envs=1, n_steps=8).learn(8)
    assert list(model.observation_space) == ["image"]
    assert model.agent().act(Shown((7, 7, 3), text=True).reset()[0]) in (0, 1)


def test_convolutions_stay_available_and_weights_to_start_from_keep_them(tmp_path):
    model = recall_rl.make(Shown, n_envs=1, policy_kwargs={ENCODER: {"patches": False}})
    model.save(tmp_path / "model.zip")
    for one in model, recall_rl.make(Shown, n_envs=1, init_path=tmp_path / "model.zip"):
        assert one.policy.features_extractor.cnns[0][0].kernel_size == (8, 8)


@pytest.mark.filterwarnings("ignore:To bound the memory")
@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize("horizon", [27_000, 270_000])
def test_long_episodes_take_bounded_memory(algo, horizon):
    chosen = plan(Shown, algo, memory_horizon=horizon)
    settings = chosen.settings
    steps = settings["buffer_size"] if algo == "sac" else settings["n_steps"] * chosen.env.num_envs
    assert steps * 84 * 84 * 3 <= 600e6
    assert settings["sequence_length"] <= settings["batch_size"] < 3000


def test_a_run_that_cannot_fit_says_so_before_it_allocates(monkeypatch):
    monkeypatch.setattr(footprint, "machine_bytes", lambda: (4e9, 8e9))
    with pytest.raises(ValueError, match=r"machine has 8\.0: 169,344\.0 GB for a rollout .*lower n_steps"):
        recall_rl.make(Shown, n_envs=8, n_steps=10**9)
    with pytest.raises(ValueError, match=r"a rollout of 8,000,000 steps \(lower rollout_growth"):
        recall_rl.RecurrentPPO("CnnLstmPolicy", Shown(), n_steps=1000, rollout_growth=8000)
    with pytest.raises(ValueError, match=r"12\.0 GB for a minibatch of 27,000 steps \(lower batch_size"):
        recall_rl.RecurrentPPO("CnnLstmPolicy", Shown(), n_steps=27_000, batch_size=27_000)
    with pytest.warns(UserWarning, match=r"21\.2 GB for a full replay buffer .*lower buffer_size"):
        recall_rl.RecurrentSAC("MemoryPolicy", Shown())


@pytest.mark.parametrize("stride", [1, 2, 7])
def test_every_nth_feature(stride):
    spec = ObservationSpec(spaces.Dict(a=spaces.Discrete(5), b=Shown((6, 6, 3)).observation_space, c=spaces.Box(0, 1)))
    spec.space.seed(0)
    batch = spec.batch(spec.space.sample())[0]
    np.testing.assert_array_equal(spec.every_nth_feature(batch, stride), spec.features(batch)[:, ::stride])

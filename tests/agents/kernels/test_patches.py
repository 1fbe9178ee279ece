import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import recall_rl
from recall_rl.agents.kernels.instructions import HAS_BFLOAT16
from recall_rl.agents.networks.encoder import Encoder
from recall_rl.agents.networks.kernel_encoder import KernelEncoder
from recall_rl.agents.networks.trunk import as_tensors
from recall_rl.base.arrays import map_arrays
from recall_rl.base.protocols import ON_KERNELS
from recall_rl.base.spaces.images import Tiling
from recall_rl.base.spaces.observations import ObservationSpec, Sensor


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


CODES = spaces.Box(0, np.broadcast_to([10, 5, 2], (7, 7, 3)), dtype=np.uint8)
MIXED = spaces.Dict(camera=pixels(3, 40, 44), grid=CODES, speed=spaces.Box(-1, 1, (3,)), key=spaces.Discrete(3))
SPACES = [
    *(pixels(*shape) for shape in [(3, 84, 84), (84, 84, 3), (61, 83), (2, 37, 41, 3), (20, 17, 1), (5, 5, 20)]),
    spaces.Box(0, 1, (10, 10, 4), bool),
    spaces.Box(-2, 3, (3, 9), np.int64),
    spaces.Box(-1, 1, (2, 12, 12), np.float64),
    MIXED,
]


def samples(space, count):
    space.seed(0)
    rows = [space.sample() for _ in range(count)]
    return {key: np.array([row[key] for row in rows]) for key in space} if isinstance(rows[0], dict) else np.array(rows)


@pytest.mark.parametrize("space", SPACES, ids=lambda space: str(space.shape))
def test_kernels_agree_with_torch(space):
    torch.manual_seed(0)
    encoder, obs = Encoder(space, 20, normalize_observations=True, patches=True), samples(space, 5)
    assert encoder.images
    encoder.observe(obs)
    kernels, expected = KernelEncoder(encoder), encoder(as_tensors(obs))
    d_features = torch.randn_like(expected)
    np.testing.assert_allclose(kernels(map_arrays(lambda rows: rows[:2], obs), False), expected[:2].detach(), atol=1e-5)
    np.testing.assert_allclose(kernels(obs, True), expected.detach(), atol=1e-5)
    kernels.backward(d_features.numpy())
    gradients = torch.autograd.grad(expected, kernels.parameters, d_features)
    torch.testing.assert_close(tuple(tensor.grad for tensor in kernels.parameters), gradients, rtol=1e-3, atol=1e-4)


def test_the_layers_are_convolutions_whose_stride_is_their_size():
    encoder, frames = Encoder(pixels(3, 48, 48), patches=True), torch.from_numpy(samples(pixels(3, 48, 48), 2))
    patch, group, whole = encoder.cnns[0].children()
    x = nn.functional.conv2d(frames / 255, patch.weight.view(16, 3, 4, 4), patch.bias, stride=4).relu()
    x = nn.functional.conv2d(x, group.weight.view(32, 2, 2, 16).permute(0, 3, 1, 2), group.bias, stride=2).relu()
    torch.testing.assert_close(encoder(frames), whole(x.permute(0, 2, 3, 1).flatten(1)).relu())


@pytest.mark.parametrize("shape", [(3, 210, 160), (61, 83), (2, 37, 41, 3), (35, 17, 1), (3, 3, 3), (1, 36, 2000)])
def test_no_pixel_is_left_out(shape):
    assert np.array_equal(np.unique(Tiling(Sensor("", pixels(*shape))).table), np.arange(np.prod(shape)))


def test_each_cell_of_a_grid_becomes_one_hot():
    tiling, grid = Tiling(Sensor("", CODES)), samples(CODES, 1)[0]
    patches = (grid.take(tiling.table) == tiling.codes).reshape(36, 2, 2, 11 + 6 + 3)
    assert np.array_equal(patches[0, 1, 0].nonzero()[0], grid[1, 0] + [0, 11, 17])
    assert (patches.sum(axis=3) == 3).all()


def test_planes_of_ones_declared_as_bytes_are_not_left_tiny():
    encoder, planes = Encoder(pixels(7, 7, 20), patches=True), samples(spaces.Box(0, 1, (7, 7, 20), np.uint8), 50)
    encoder.observe(planes)
    assert float(encoder.cnns[0].scale.median()) == pytest.approx(2, rel=0.1)


def test_a_rare_pixel_stands_out_from_a_flickering_one_up_to_a_limit():
    encoder, frames = Encoder(pixels(40, 40), patches=True), np.zeros((31, 40, 40), np.uint8)
    frames[::2, 0, 0] = frames[0, 0, 1] = 200
    encoder.observe(frames)
    flickering, rare, still = encoder.cnns[0].scale[:3] * 200
    assert [flickering, rare, still] == pytest.approx([2, 31 / 30**0.5, 16], rel=0.01)


@pytest.mark.parametrize(("count", "is_followed"), [(64, False), (512, True)])
def test_only_whole_rollouts_move_the_mean_once_it_is_known(count, is_followed):
    encoder = Encoder(pixels(40, 40), patches=True)
    for _ in range(40):
        encoder.observe(samples(pixels(40, 40), 31))
    before = encoder.cnns[0].mean.clone()
    encoder.observe(np.zeros((count, 40, 40), np.uint8))
    assert bool((encoder.cnns[0].mean < before).all()) == is_followed


def test_codes_beyond_those_expected_are_reported():
    encoder = Encoder(pixels(7, 7, 3), patches=True, codes=[""])
    with pytest.warns(UserWarning, match="codes above 15"):
        encoder.observe(np.full((1, 7, 7, 3), 40, np.uint8))


class Noise(gym.Env):
    observation_space = MIXED

    def __init__(self):
        self.action_space, self._frames = spaces.Discrete(3), samples(MIXED, 7)

    def reset(self, *, seed=None, options=None):
        self._time = 0
        return self._obs(), {}

    def step(self, action):
        self._time += 1
        return self._obs(), float(action), self._time == 6, False, {}

    def _obs(self):
        return {key: rows[self._time] for key, rows in self._frames.items()}


SGD = {"optimizer_class": torch.optim.SGD}  # whose step, unlike Adam's, shows a gradient's size
SMALL = {
    "ppo": {"n_steps": 12, "batch_size": 12, "n_epochs": 1, "adaptive_credit": False},
    "sac": {"learning_starts": 9, "batch_size": 8},
}


def small(algo="ppo", policy=(), **settings):
    settings |= SMALL[algo] | {"policy_kwargs": SGD | dict(policy), "learning_rate": 0.05}
    return recall_rl.make(Noise, algo, seed=0, n_envs=1, core="gru", memory_size=8, memory_horizon=6, **settings)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize("shares", [True, False])
def test_an_update_on_kernels_is_the_one_in_torch(algo, shares):
    policy = {"share_features_extractor": shares} | ({"shared_lstm": False} if algo == "ppo" else {})
    model, changes = small(algo, policy, bfloat16=False).learn(12), []
    before = copy.deepcopy(model.policy.state_dict())
    for use_kernels in True, False:
        model.policy.load_state_dict(before)
        model.use_kernels = use_kernels
        assert (model.compute_path() == ON_KERNELS) == use_kernels
        np.random.seed(0)
        model.train(*[1, 8] * (algo == "sac"))
        changes.append({name: new - before[name] for name, new in model.policy.named_parameters() if "cnns" in name})
    assert all(change.abs().max() > 0 for change in changes[0].values())
    torch.testing.assert_close(*changes, rtol=0.02, atol=2e-6)


def test_an_update_in_bfloat16_is_near_the_exact_one():
    before = small().policy.state_dict()
    narrow, exact = (small(bfloat16=flag).learn(12).policy.named_parameters() for flag in (True, False))
    for (name, ours), (_, theirs) in zip(narrow, exact, strict=True):
        if "cnns" in name:
            assert (ours - theirs).norm() < 0.15 * (theirs - before[name]).norm(), name
            assert ours.equal(theirs) != HAS_BFLOAT16, name


@pytest.mark.parametrize(
    "edit",
    [
        lambda part: part.group.register_forward_hook(lambda *_: None),
        lambda part: part.patch.weight.register_hook(lambda gradient: gradient),
        lambda part: setattr(part, "whole", type("Own", (nn.Linear,), {})(part.whole.in_features, 128)),
        lambda part: setattr(part, "patch", nn.Linear(part.patch.in_features, 16, bias=False)),
    ],
)
def test_kernels_step_aside_for_an_edit(edit):
    model = small()
    assert model.compute_path() == ON_KERNELS
    edit(model.policy.features_extractor.cnns[0])
    assert model.compute_path() != ON_KERNELS


def test_a_frozen_layer_stays_as_it_is():
    model = small()
    part = model.policy.features_extractor.cnns[0]
    part.patch.requires_grad_(False)
    before = copy.deepcopy(part)
    model.learn(12)
    assert torch.equal(part.patch.weight, before.patch.weight)
    assert not torch.equal(part.group.weight, before.group.weight)


@pytest.mark.parametrize("target", ["onnx", "unity", "godot"])
def test_export(target, tmp_path):
    """An export is written only if it agrees with torch."""
    small().learn(12).export(tmp_path / "model.onnx", target)
    assert (tmp_path / "model.onnx").stat().st_size > 100_000


def test_a_saved_model_acts_the_same(tmp_path):
    model, obs = small().learn(12), samples(ObservationSpec(MIXED).space, 4)
    model.save(tmp_path / "model.zip")
    np.testing.assert_array_equal(
        recall_rl.load(tmp_path / "model.zip").predict(obs, deterministic=True)[1],
        model.predict(obs, deterministic=True)[1],
    )

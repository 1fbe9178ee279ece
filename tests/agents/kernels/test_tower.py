import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.kernels.autograd import run_tower
from recall_rl.agents.kernels.dense import MANY_ROWS
from recall_rl.agents.kernels.obstacles import Obstacle
from recall_rl.agents.kernels.tower import Tower
from recall_rl.base.pieces import Pieces
from tests.agents.kernels.stepping import one_step

# Either side of every vector, panel and block size.
SIZES = st.sampled_from([1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 33, 47, 48, 63, 64, 65, 130])


def run_dense(layers, inputs):
    return run_tower(Tower.of([layers]), inputs, torch.empty(len(inputs), 0), np.array([len(inputs)]))


def assert_same_with_gradients(found, expected, sources):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    weights = torch.randn_like(expected)
    gradients = [torch.autograd.grad((outputs * weights).sum(), sources) for outputs in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@given(st.sampled_from([1, 5, 6, 7, 13, 129, 250]), SIZES, SIZES, SIZES, st.sampled_from([nn.Tanh, nn.ReLU]))
@example(2100, 7, 130, 3, nn.Tanh)  # many blocks of rows
def test_dense_layers(rows, inputs, hidden, outputs, activation):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(inputs, hidden), activation(), nn.Linear(hidden, outputs))
    x, no_state = torch.randn(rows, inputs, requires_grad=True), np.empty((rows, 0), np.float32)
    assert_same_with_gradients(run_dense(layers, x), layers(x), [x, *layers.parameters()])
    np.testing.assert_allclose(one_step(Tower.of([layers]), x.detach(), no_state)[0], layers(x).detach(), atol=1e-5)


@given(st.sampled_from([nn.LSTM, nn.GRU, nn.RNN]), SIZES, SIZES, st.lists(st.integers(1, 9), min_size=1, max_size=16))
def test_recurrent_layers(kind, inputs, width, lengths):
    torch.manual_seed(0)
    module, pieces = kind(inputs, width), Pieces(np.array(lengths))
    x, hidden = torch.randn(sum(lengths), inputs, requires_grad=True), torch.randn(2, 1, len(lengths), width)
    packed = nn.utils.rnn.PackedSequence(x, torch.as_tensor(pieces.sizes))
    expected = module(packed, tuple(hidden) if kind is nn.LSTM else hidden[0])[0].data
    state = torch.cat([torch.full((len(lengths), 3), torch.nan), hidden[0, 0], hidden[1, 0]], dim=1)
    found = run_tower(Tower.of([module], column=3), x, state, pieces.sizes)
    assert_same_with_gradients(found, expected, [x, *module.parameters()])


@pytest.mark.parametrize("rows", [MANY_ROWS - 1, MANY_ROWS])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_one_recurrent_step_of_few_and_of_many_rows(kind, rows):
    torch.manual_seed(0)
    module, x, hidden = kind(5, 19), torch.randn(1, rows, 5), torch.randn(1 + (kind is nn.LSTM), 1, rows, 19)
    outputs, last = module(x, tuple(hidden) if kind is nn.LSTM else hidden[0])
    state = torch.cat([torch.zeros(rows, 3), *hidden[:, 0]], dim=1).numpy()
    found, after = one_step(Tower.of([module], column=3), x[0], state)
    np.testing.assert_allclose(found, outputs[0].detach(), atol=1e-5)
    expected = torch.cat([torch.zeros(rows, 3), *(part.reshape(rows, 19) for part in last)], dim=1)
    np.testing.assert_allclose(after, expected.detach(), atol=1e-5)


def test_tanh_is_accurate_everywhere_and_keeps_nan():
    identity = nn.Sequential(nn.Linear(1, 1), nn.Tanh())
    nn.init.ones_(identity[0].weight), nn.init.zeros_(identity[0].bias)
    sizes = torch.logspace(-20, 38, 5000)
    x = torch.cat([sizes, -sizes, torch.linspace(-12, 12, 5001), torch.tensor([torch.inf, -torch.inf, torch.nan])])[
        :, None
    ]
    torch.testing.assert_close(run_dense(identity, x), x.double().tanh().float(), rtol=5e-7, atol=0, equal_nan=True)


def test_what_kernels_cannot_do_exactly_is_left_to_torch():
    hooked = nn.Linear(2, 2)
    hooked.register_forward_hook(lambda *_: None)
    unusual = [nn.LSTM(2, 2, bidirectional=True), nn.RNN(2, 2, nonlinearity="relu"), nn.GRU(2, 2, 2, dropout=0.1)]
    for module in [hooked, nn.Linear(2, 2).double(), nn.Linear(2, 2, bias=False), nn.ELU(), *unusual]:
        with pytest.raises(Obstacle):
            Tower.of([nn.Linear(2, 2), module])
    with pytest.raises(Obstacle, match="sizes do not fit"):
        Tower.of([nn.Linear(2, 3), nn.Linear(2, 2)])


def test_wrong_shapes_never_reach_a_kernel():
    tower, x, state = Tower.of([nn.GRU(2, 3)]), np.zeros((4, 2), np.float32), np.zeros((2, 3), np.float32)
    for arguments in (x[:3], state, [2, 2]), (x, state[:, :2], [2, 2]), (x, state, [3, 1]), (x[:, :1], state, [2, 2]):
        with pytest.raises(ValueError, match="Expected|Got"):
            tower.forward(*arguments[:2], np.array(arguments[2]))


@pytest.mark.parametrize("max_norm", [0.1, np.inf])
def test_adam_follows_torch_and_shares_its_state(max_norm):
    results = []
    for plan in [False] * 4, [True] * 4, [True, False, True, False]:
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(shape)) for shape in [(), (3,), (70, 70), (5,)]]
        groups = [{"params": weights[:2]}, {"params": weights[2:], "lr": 0.03, "betas": (0.5, 0.9)}]
        optimizer = torch.optim.Adam(groups, lr=0.01, eps=1e-5)
        for use_kernels in plan:
            for tensor in weights[:-1]:  # the last has no gradient
                tensor.grad = torch.randn_like(tensor)
            ClippedStep(optimizer, use_kernels)(max_norm)
        results.append((weights, optimizer.state_dict()["state"]))
    torch.testing.assert_close(results[1], results[0])
    torch.testing.assert_close(results[2], results[0])


@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_bad_gradient_changes_nothing(value, use_kernels):
    weights = nn.Parameter(torch.ones(40))
    weights.grad = torch.tensor([1.0] * 39 + [value])
    with pytest.raises(FloatingPointError, match="not applied"):
        ClippedStep(torch.optim.Adam([weights]), use_kernels)(0.5)
    assert (weights == 1).all()


@pytest.mark.long
def test_the_narrowest_vectors_with_nowhere_to_cache(tmp_path):
    """Four lanes, as on ARM. Numba is left one place for its cache, under a file, where none can be."""
    (tmp_path / "file").touch()
    environment = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    script = (
        "from tests.agents.kernels import test_tower as t; from recall_rl.agents.kernels import dense, instructions;"
        "assert instructions.LANES == 4 and dense._forward.stats.cache_path is None;"
        "[t.test_recurrent_layers.hypothesis.inner_test(kind, 5, 19, [3, 7, 1] * 5) for kind in (t.nn.LSTM, t.nn.GRU)]"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | environment, check=True)

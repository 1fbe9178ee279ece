"""Products in bfloat16, against torch's on rounded factors."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import recall_rl
from recall_rl.agents.kernels.dense import Dense
from recall_rl.agents.kernels.instructions import HAS_BFLOAT16
from recall_rl.agents.kernels.precision import PRECISION

needs_bfloat16 = pytest.mark.skipif(not HAS_BFLOAT16, reason="this CPU has no bfloat16")
SIZES = st.sampled_from([24, 25, 31, 33, 47, 48, 64, 65, 127, 257])  # either side of vectors, panels and blocks


def products(layer, x, d_y):
    dense = Dense(layer.weight, layer.bias)
    return dense.forward(x.numpy()), dense.backward(d_y.numpy(), True, True), dense.d_weight


def blurred(*shape):
    """Values that bfloat16 holds, and the same with an error that rounding takes away."""
    values = torch.randn(shape).bfloat16().float()
    return values, values * (1 + 2**-10 * torch.randn(shape).sign())


@needs_bfloat16
@given(st.sampled_from([24, 29, 127, 128, 241 + 128 + 40]), SIZES, SIZES)
@example(512, 600, 24)
def test_factors_are_rounded_and_sums_are_not(rows, inputs, outputs):
    torch.manual_seed(0)
    (x, near_x), (d_y, near_d_y), (weight, near_weight) = map(blurred, (rows, rows, outputs), (inputs, outputs, inputs))
    layer = nn.Linear(inputs, outputs).requires_grad_(False)
    layer.weight.data = near_weight
    wanted = x @ weight.T + layer.bias, d_y @ weight, d_y.T @ x
    with PRECISION.bfloat16(True):
        narrow = products(layer, near_x, near_d_y)
    for found, exact, expected in zip(narrow, products(layer, near_x, near_d_y), wanted, strict=True):
        assert np.abs(found - expected.numpy()).max() < 3e-4 < 3e-3 < np.abs(exact - expected.numpy()).max()


@needs_bfloat16
def test_another_thread_stays_exact():
    seen = []
    with PRECISION.bfloat16(True):
        (thread := threading.Thread(target=lambda: seen.append(PRECISION.narrow))).start()
        thread.join()
        assert seen == [0] != [PRECISION.narrow]
    assert PRECISION.narrow == 0


@pytest.mark.parametrize("algo", ["ppo", "sac", "predictive"])
def test_it_changes_training_only_where_the_cpu_has_it_and_never_changes_predict(algo):
    settings = {"seed": 0} | ({} if algo == "ppo" else {"learning_starts": 200})
    narrow, exact = (recall_rl.make("Pendulum-v1", algo, bfloat16=on, **settings).learn(256) for on in (True, False))
    obs = np.random.default_rng(0).uniform(-1, 1, (64, 3)).astype(np.float32)
    starts = {"episode_start": np.ones(64, bool), "deterministic": True}
    actions = narrow.predict(obs, **starts)[0]
    assert np.array_equal(actions, exact.predict(obs, **starts)[0]) != HAS_BFLOAT16
    exact.policy.load_state_dict(narrow.policy.state_dict())
    np.testing.assert_array_equal(actions, exact.predict(obs, **starts)[0])

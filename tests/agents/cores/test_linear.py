import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recall_rl.agents.cores.linear import LinearRecurrence
from recall_rl.agents.kernels.autograd import run_tower
from recall_rl.agents.kernels.obstacles import Obstacle
from recall_rl.agents.kernels.tower import Tower
from recall_rl.agents.networks.timelines import Packed
from recall_rl.base.pieces import Pieces
from tests.agents.kernels.stepping import one_step

# Odd and even, either side of one and two vectors of pairs.
SIZES = st.sampled_from([1, 2, 3, 7, 8, 9, 16, 17, 31, 32, 33, 34, 65, 130])


def unroll(core, inputs):
    with torch.no_grad():
        return core(inputs, torch.zeros(inputs.shape[1], core.state_size), torch.zeros(inputs.shape[:2]).bool())[0]


@given(SIZES, SIZES, st.lists(st.integers(1, 20), min_size=1, max_size=9))
def test_the_kernel_equals_torch_and_keeps_to_its_columns(inputs, width, lengths):
    torch.manual_seed(0)
    core, pieces, count = LinearRecurrence(inputs, width, 8), Pieces(np.array(lengths)), len(lengths)
    core.projection.weight.data += 0.1 * torch.randn_like(core.projection.weight)
    x = torch.randn(sum(lengths), inputs, requires_grad=True)
    state = torch.cat([torch.randn(count, core.state_size - 1), torch.ones(count, 1)], dim=1)
    state[::2] = 0  # fresh episodes among running ones
    tower, among_others = Tower.of([core], column=3), torch.nn.functional.pad(state, (3, 2), value=torch.nan)

    found, expected = run_tower(tower, x, among_others, pieces.sizes), Packed(pieces, False).run(core, x, state)[0]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    weights = torch.randn_like(found)
    gradients = [torch.autograd.grad((y * weights).sum(), [x, *core.parameters()]) for y in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)

    first = x[:count].detach()
    stepped, after = one_step(tower, first, among_others)
    outputs, expected_after = core(first[None], state, torch.zeros(1, count).bool())
    np.testing.assert_allclose(stepped, outputs[0].detach(), atol=1e-5)
    np.testing.assert_allclose(after, torch.nn.functional.pad(expected_after.detach(), (3, 2)), atol=1e-5)


def test_kernel_steps_do_not_drift_from_the_scan_in_a_long_episode():
    torch.manual_seed(0)
    core, inputs = LinearRecurrence(3, 32, 2000), torch.randn(2000, 1, 3)
    tower, state = Tower.of([core]), np.zeros((1, core.state_size), np.float32)
    for row in inputs.numpy():
        output, state = one_step(tower, row, state)
    np.testing.assert_allclose(output, unroll(core, inputs)[-1], atol=1e-3)


@pytest.mark.parametrize(("horizon", "holds"), [(2000, True), (20, False)])
def test_an_untrained_core_holds_a_first_input_for_its_horizon(horizon, holds):
    torch.manual_seed(0)
    inputs = torch.zeros(2000, 2, 4)
    inputs[0, 0] = 1
    last = unroll(LinearRecurrence(4, 64, horizon), inputs)[-1]
    assert ((last[0] - last[1]).abs().max() > 0.05) == holds


@pytest.mark.parametrize(("delay", "is_readable"), [(0, True), (10, True), (25, True), (150, False)])
def test_one_linear_layer_reads_a_past_input_from_an_untrained_core(delay, is_readable):
    torch.manual_seed(0)
    inputs = torch.randn(3000, 1, 1).sign()
    outputs = unroll(LinearRecurrence(1, 128, 100), inputs)[delay:, 0].double().numpy()
    past = inputs[: len(outputs), 0, 0].numpy()
    readout = np.linalg.lstsq(outputs[:2000], past[:2000], rcond=1e-4)[0]
    assert (np.mean(np.sign(outputs[2000:] @ readout) == past[2000:]) > 0.95) == is_readable


def test_the_kernel_refuses_weights_of_another_size():
    core = LinearRecurrence(3, 8, 8)
    core.projection = torch.nn.Linear(4, 6)
    with pytest.raises(Obstacle, match="where its layer needs"):
        Tower.of([core])

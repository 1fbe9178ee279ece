"""What every core promises."""

import numpy as np
import pytest
import torch
from torch import nn

from recall_rl import Core
from recall_rl.agents.cores.stack import CORES, Stack
from recall_rl.agents.kernels.obstacles import Obstacle
from recall_rl.agents.kernels.tower import Tower
from recall_rl.agents.networks.timelines import Packed
from recall_rl.base.pieces import Pieces
from tests.agents.kernels.stepping import one_step
from tests.tasks import Trace

STEPS, ROWS, INPUTS, WIDTH = 12, 3, 5, 20


@pytest.fixture(params=[(kind, layers) for kind in [*CORES, Trace] for layers in (1, 2)], ids=str)
def core(request):
    torch.manual_seed(0)
    kind, layers = request.param
    core = Stack(kind, INPUTS, WIDTH, 8, layers)
    for tensor in core.parameters():  # some start at zero, which would hide mistakes
        tensor.data += 0.1 * torch.randn_like(tensor)
    return core


def lived_in_state(core, rows=ROWS):
    with torch.no_grad():
        return core(torch.randn(4, rows, INPUTS), torch.zeros(rows, core.state_size), torch.zeros(4, rows).bool())[1]


def test_stepping_equals_unrolling(core):
    inputs, starts, first = torch.randn(STEPS, ROWS, INPUTS), torch.rand(STEPS, ROWS) < 0.2, lived_in_state(core)
    outputs, last = core(inputs, first, starts)
    assert outputs.shape == (STEPS, ROWS, WIDTH)
    assert last.shape == (ROWS, core.state_size)
    state = first
    for step in range(STEPS):
        output, state = core(inputs[step : step + 1], state, starts[step : step + 1])
        torch.testing.assert_close(output[0], outputs[step], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(state, last, rtol=1e-4, atol=1e-5)


def test_nothing_crosses_an_episode_start(core):
    inputs = torch.randn(STEPS, ROWS, INPUTS, requires_grad=True)
    starts = torch.zeros(STEPS, ROWS).bool()
    starts[5, 0] = True
    outputs, _ = core(inputs, lived_in_state(core), starts)
    fresh, _ = core(inputs[5:], torch.zeros(ROWS, core.state_size), torch.zeros(STEPS - 5, ROWS).bool())
    torch.testing.assert_close(outputs[5:, 0], fresh[:, 0], rtol=1e-4, atol=1e-5)
    (gradient,) = torch.autograd.grad((outputs[5:] * torch.randn(WIDTH)).sum(), inputs)
    assert not gradient[:5, 0].any()
    assert gradient[:5, 1].any() == (core.state_size > 0)


def test_a_start_clears_even_a_nan_state(core):
    state = torch.full((ROWS, core.state_size), torch.nan)
    outputs, state = core(torch.randn(1, ROWS, INPUTS), state, torch.ones(1, ROWS).bool())
    assert outputs.isfinite().all()
    assert state.isfinite().all()


def test_packed_pieces_equal_each_piece_alone_with_and_without_kernels(core):
    lengths = np.array([3, 9, 1, 9, 5, 2, 2, 7])
    pieces = Pieces(lengths)
    inputs, state = torch.randn(lengths.sum(), INPUTS, requires_grad=True), lived_in_state(core, len(lengths))
    weights, sources = torch.randn(len(inputs), WIDTH), [inputs, *core.parameters()]
    expected = torch.empty(len(inputs), WIDTH)
    for piece in range(pieces.count):
        rows = torch.as_tensor(np.flatnonzero(pieces.owners == piece))
        expected[rows] = core(inputs[rows, None], state[piece, None], torch.zeros(len(rows), 1).bool())[0][:, 0]
    gradients = torch.autograd.grad((expected * weights).sum(), sources)
    for use_kernels in True, False:
        found, _ = Packed(pieces, use_kernels).run(core, inputs, state)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(
            torch.autograd.grad((found * weights).sum(), sources), gradients, rtol=1e-3, atol=1e-4
        )


def test_a_kernel_step_equals_a_torch_step(core):
    try:
        tower = Tower.of([core])
    except Obstacle:
        pytest.skip("this core runs in torch")
    inputs, state = torch.randn(ROWS, INPUTS), lived_in_state(core).contiguous()
    outputs, after = core(inputs[None], state, torch.zeros(1, ROWS).bool())
    found, found_after = one_step(tower, inputs, state)
    np.testing.assert_allclose(found, outputs[0].detach(), atol=1e-5)
    np.testing.assert_allclose(found_after, after.detach(), atol=1e-5)


@pytest.mark.parametrize("kind", ["lstm", "gru", "rnn", "linear", "dual", "none"])
def test_these_cores_have_kernels(kind):
    assert Tower.of([Stack(kind, 3, 4, 8)]).output_size == 4


class Stateless(Core):
    pass


class WrongWidth(Core):
    state_size = 0

    def forward(self, inputs, state, starts):
        return inputs, state


@pytest.mark.parametrize(
    ("kind", "error", "message"),
    [
        ("lsmt", ValueError, "Did you mean 'lstm'"),
        (nn.GRU, TypeError, "subclass of recall_rl.Core"),
        (Stateless, ValueError, "Stateless.state_size"),
        (WrongWidth, ValueError, r"WrongWidth must return outputs of shape \(1, 1, 4\)"),
    ],
)
def test_a_bad_core_is_named(kind, error, message):
    with pytest.raises(error, match=message):
        Stack(kind, 3, 4, 8)(torch.zeros(1, 1, 3), torch.zeros(1, 0), torch.zeros(1, 1).bool())

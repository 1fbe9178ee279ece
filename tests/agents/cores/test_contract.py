"""What every core promises."""

import numpy as np
import pytest
import torch
from torch import nn

from recall_rl import Core, RecurrentPPO, RecurrentSAC
from recall_rl.agents.cores.contract import check_core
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


class Leaky(Core):
    """A fading trace, which makes the `mistake` that it is told to."""

    def __init__(self, input_size, memory_size, memory_horizon, mistake=None, keep=0.9):
        super().__init__(input_size, memory_size, memory_horizon)
        self.state_size, self.write = memory_size, nn.Linear(input_size, memory_size)
        self.mistake, self.keep = mistake, keep

    def forward(self, inputs, state, starts):
        outputs, mistake = [], self.mistake
        for written, start in zip(self.write(inputs), starts, strict=True):
            state = state if mistake == "starts" else state.masked_fill(start[:, None], 0)
            state = self.keep * (state.detach() if mistake == "detach" else state) + written
            outputs.append(state - state.mean(dim=0) if mistake == "rows" else state)
        outputs = torch.stack(outputs)
        return outputs + (outputs.mean(dim=0) if mistake == "future" else 0), state


@pytest.mark.parametrize("kind", [*CORES, Trace, Leaky])
def test_every_core_keeps_the_contract(kind):
    before = torch.get_rng_state()
    check_core(kind)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [("starts", "state of zeros"), ("detach", "earlier steps"), ("rows", "other rows"), ("future", "at a time")],
)
def test_the_check_names_a_mistake(mistake, message):
    with pytest.raises(ValueError, match=f"Leaky breaks.*{message}"):
        check_core(Leaky, mistake=mistake)


@pytest.mark.parametrize("algorithm", [RecurrentPPO, RecurrentSAC])
def test_a_core_takes_arguments_and_is_loaded_with_them(algorithm, tmp_path):
    model = algorithm("MemoryPolicy", "CartPole-v1", policy_kwargs={"core": Leaky, "core_kwargs": {"keep": 0.5}})
    model.save(tmp_path / "model.zip")
    policy = algorithm.load(tmp_path / "model.zip", custom_objects={"core": Leaky}).policy
    assert {part.keep for part in policy.modules() if isinstance(part, Leaky)} == {0.5}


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

"""What every core promises, as a check that users can run on their own."""

import torch

from recall_rl.agents.cores.core import Core
from recall_rl.agents.cores.stack import Stack

STEPS, ROWS, START = 12, 3, 5


def check_core(
    core: str | type[Core], input_size: int = 5, memory_size: int = 20, memory_horizon: int = 8, **kwargs: object
) -> None:
    """Raise a ValueError that says which promise of `Core` this one breaks, if any. Call it from a test.

    `kwargs` go to its constructor. A core that breaks a promise still trains, but not on what it acts with.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = Stack(core, input_size, memory_size, memory_horizon, 1, kwargs).eval()
        for tensor in module.parameters():  # some start at zero, which would hide mistakes
            tensor.data += 0.1 * torch.randn_like(tensor)
        fault = _first_fault(module, torch.randn(STEPS, ROWS, input_size))
    if fault:
        raise ValueError(f"{getattr(core, '__name__', core)} breaks the contract of a core: {fault}")


def _first_fault(core: Core, inputs: torch.Tensor) -> str | None:
    zeros, no_starts = torch.zeros(ROWS, core.state_size), torch.zeros(STEPS, ROWS, dtype=torch.bool)
    first, starts = core(torch.randn_like(inputs), zeros, no_starts)[1].detach(), no_starts.clone()
    starts[START, 0] = True
    given = inputs.clone(), first.clone(), starts.clone()
    outputs, last = core(*given)
    if not all(map(torch.equal, given, (inputs, first, starts))):
        return "it changes its arguments in place."
    if not _is_close(core(inputs, first, starts)[0], outputs):
        return "the same arguments give other outputs. All that it remembers must be in the state."
    if not _is_close(core(inputs[:, :1], first[:1], starts[:, :1])[0], outputs[:, :1]):
        return "a row's outputs depend on the other rows of the batch."

    state, stepped = first, []
    for step in range(STEPS):
        output, state = core(inputs[step : step + 1], state, starts[step : step + 1])
        stepped.append(output)
    if not (_is_close(torch.cat(stepped), outputs) and _is_close(state, last)):
        return "one step at a time gives other results than the whole sequence at once."
    if not _is_close(core(inputs[START:], zeros, no_starts[START:])[0][:, 0], outputs[START:, 0]):
        return "where an episode starts, it does not begin from a state of zeros."

    later = core(inputs.requires_grad_(), first, starts)[0][START:]
    if not later.requires_grad:
        return "no gradient reaches its inputs."
    (gradient,) = torch.autograd.grad((later * torch.randn_like(later)).sum(), inputs, materialize_grads=True)
    if gradient[:START, 0].any():
        return "a gradient flows back across an episode's start."
    if core.state_size and not gradient[:START, 1].any():
        return "no gradient flows back to earlier steps, so it cannot learn what to remember."
    return None


def _is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return torch.allclose(found, expected, rtol=1e-4, atol=1e-5)

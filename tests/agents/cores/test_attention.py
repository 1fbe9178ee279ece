import pytest
import torch

from recall_rl.agents.cores.attention import DISTANCE_GAIN, HEADS, Attention


def unroll(core, inputs):
    return core(inputs, torch.zeros(inputs.shape[1], core.state_size), torch.zeros(inputs.shape[:2]).bool())[0]


@pytest.mark.parametrize("window", [1, 2, 5, 30])
def test_it_equals_attention_written_out_step_by_step(window):
    torch.manual_seed(0)
    core, inputs = Attention(3, 10, window), torch.randn(17, 3)
    core.distance_scores.data.normal_(std=0.1)
    marked = torch.column_stack([inputs, torch.arange(17) == 0])
    entries, expected = core.entry(marked), []
    for step, queries in enumerate(core.query(marked).unflatten(1, (HEADS, -1))):
        seen = entries[max(0, step - window) : step + 1]
        by_distance = DISTANCE_GAIN * core.distance_scores[:, -len(seen) :]
        recalled = torch.nn.functional.scaled_dot_product_attention(queries, seen, seen, by_distance)
        expected.append(core.output(torch.cat([recalled.flatten(), entries[step]])).tanh())
    torch.testing.assert_close(unroll(core, inputs[:, None])[:, 0], torch.stack(expected))


def test_a_step_depends_on_exactly_its_window():
    torch.manual_seed(0)
    inputs = torch.randn(20, 1, 3, requires_grad=True)
    (gradient,) = torch.autograd.grad(unroll(Attention(3, 8, 6), inputs)[14].sum(), inputs)
    assert gradient[:, 0].any(dim=1).nonzero()[:, 0].tolist() == list(range(8, 15))


def test_the_state_stays_small_at_any_width_and_horizon():
    assert Attention(1000, 1024, 100_000).state_size * 4 == 33 * 1024

"""Causal attention over a sliding window, with its cache in the state."""

import math

import torch
from torch import nn

from recall_rl.agents.cores.core import Core

HEADS = 4
LONGEST_WINDOW = 256
WIDEST_ENTRY = 32
# Adam moves every weight at about one pace, and a head must shift a score by several units to single out one step.
DISTANCE_GAIN = 16.0
HIDDEN_SCORE = -1e9


class Attention(Core):
    """Each step leaves one short entry, which serves every head as both key and value. That keeps the state at
    `window` × (`entry_size` + 1) numbers, 33 KiB at most, whatever the width.

    A step sees itself and the `window` steps before it, and nothing older. Each head adds a learned score for every
    distance. The state is the entries, oldest first, each followed by a 1; slots from before the episode are zero.
    """

    def __init__(self, input_size: int, memory_size: int, memory_horizon: int) -> None:
        super().__init__(input_size, memory_size, memory_horizon)
        self.window = min(memory_horizon, LONGEST_WINDOW)
        self.entry_size = min(-(-memory_size // HEADS), WIDEST_ENTRY)
        self.state_size = self.window * (self.entry_size + 1)
        # Both also read whether this is an episode's first step, which distances alone do not tell.
        self.entry = nn.Linear(input_size + 1, self.entry_size)
        self.query = nn.Linear(input_size + 1, HEADS * self.entry_size)
        self.output = nn.Linear((HEADS + 1) * self.entry_size, memory_size)
        nn.init.normal_(self.entry.weight, std=min(1.0, math.sqrt(2 / input_size)))
        nn.init.zeros_(self.entry.bias)
        nn.init.normal_(self.output.weight, std=self.output.in_features**-0.5)
        # Heads start out averaging over spans from one step to several windows.
        spans = torch.logspace(0, math.log10(4 * self.window), HEADS)
        distances = torch.arange(self.window, -1, -1)
        self.distance_scores = nn.Parameter(-distances / spans[:, None] / DISTANCE_GAIN)  # [heads, oldest to present]

    def forward(
        self, inputs: torch.Tensor, state: torch.Tensor, starts: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        cache = state.masked_fill(starts[0, :, None], 0).reshape(-1, self.window, self.entry_size + 1)
        outputs = []
        for first in range(0, len(inputs), self.window):  # in blocks, so that the cost is linear in the length
            block = slice(first, first + self.window)
            output, cache = self._attend(inputs[block].transpose(0, 1), cache, starts[block].transpose(0, 1))
            outputs.append(output.transpose(0, 1))
        return torch.cat(outputs), cache.flatten(1)

    def _attend(
        self, inputs: torch.Tensor, cache: torch.Tensor, starts: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Batch first: inputs [B, T, F], cache [B, window, entry + 1] and starts [B, T]."""
        steps, size = int(inputs.shape[1]), self.entry_size
        fresh = 1 - cache[:, -1:, size:]
        if steps > 1:
            fresh = torch.cat([fresh, torch.zeros_like(inputs[:, 1:, :1])], dim=1).masked_fill(starts[..., None], 1)
        marked = torch.cat([inputs, fresh], dim=2)
        entries = self.entry(marked)
        slots = torch.cat([cache, torch.cat([entries, torch.ones_like(fresh)], dim=2)], dim=1)  # [B, window + T, ·]
        hidden, by_distance = slots[:, None, :, size] < 0.5, self.distance_scores * DISTANCE_GAIN
        after = slots[:, steps:]
        if steps > 1:
            episodes = nn.functional.pad(starts.cumsum(dim=1), (self.window, 0))
            hidden = hidden | (episodes[:, None] != episodes[:, self.window :, None])  # [B, T, window + T]
            after = after.masked_fill(hidden[:, -1, steps:, None], 0)
            by_distance = _banded(by_distance, steps)

        keys = slots[..., :size]
        queries = self.query(marked).reshape(-1, steps * HEADS, size) * size**-0.5
        scores = (queries @ keys.transpose(1, 2)).reshape(-1, steps, HEADS, self.window + steps) + by_distance
        weights = scores.masked_fill(hidden[:, :, None], HIDDEN_SCORE).softmax(dim=3)
        recalled = (weights.flatten(1, 2) @ keys).reshape(-1, steps, HEADS * size)
        return self.output(torch.cat([recalled, entries], dim=2)).tanh(), after


def _banded(scores: torch.Tensor, steps: int) -> torch.Tensor:
    """[heads, window + 1] as [T, heads, window + T]: row t is moved right by t, and hides whatever lies outside it."""
    width = scores.shape[1] - 1 + steps
    rows = nn.functional.pad(scores, (0, steps), value=HIDDEN_SCORE).repeat(1, steps)
    return rows[:, : steps * width].unflatten(1, (steps, width)).transpose(0, 1)

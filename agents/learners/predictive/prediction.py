"""The memory's only teacher: predict the next change, reward and ending, over windows of the replay."""

from functools import cache

import numpy as np
import torch
from torch.nn import functional

from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.kernels.autograd import TwinOf, run_tower, twin_of
from recall_rl.agents.learners.predictive.networks import Networks, value_of
from recall_rl.agents.learners.predictive.replay import spans, taken
from recall_rl.agents.learners.predictive.table import Table, draw_recent
from recall_rl.agents.networks.timelines import Packed
from recall_rl.agents.networks.trunk import as_tensors
from recall_rl.base.pieces import Pieces
from recall_rl.episodes.columns import from_columns
from recall_rl.episodes.ring import Columns

BATCH_STEPS = 512
SHORT_WINDOW = 32  # short ones vary more within a batch, and long ones reach further back
HUBER = 0.3
WEIGHT_DECAY = 0.01


class Windows:
    """Every step lies in one window. An episode longer than `length` is cut at other places in each burst."""

    def __init__(self, rows: Columns, length: int) -> None:
        firsts, lengths = spans(rows["first"])
        ages = np.arange(lengths.sum()) - np.repeat(firsts, lengths)  # steps since the episode's first row
        left = np.repeat(lengths - 1, lengths) - ages
        shifts = np.random.randint(length, size=len(lengths)) * (lengths > length + 1)
        places = (ages + np.repeat(shifts, lengths)) % length
        starts = np.flatnonzero((left > 0) & (rows["first"] | (places == 0)))
        self._starts = starts[np.argsort(rows["position"][starts], kind="stable")]
        self._sizes = np.minimum(left, length - places)[self._starts]
        self._count = max(1, round(BATCH_STEPS / self._sizes.mean()))

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        """A batch's first rows, and numbers of steps."""
        drawn = draw_recent(len(self._starts), self._count)
        return self._starts[drawn], self._sizes[drawn]


def train_memory(networks: Networks, table: Table, step: ClippedStep, updates: int, scarcity: float) -> float:
    """Returns the mean loss."""
    horizon, total, twins = networks.actor.memory.core.memory_horizon, 0.0, cache(twin_of)
    windows = [Windows(table.rows, length) for length in (SHORT_WINDOW, 2 * horizon)]
    for index in range(updates):
        starts, sizes = windows[index % 2].draw()
        loss = prediction_loss(networks, table, pieces := Pieces(sizes), pieces.indices(starts), scarcity, twins)
        step.clear_gradients()
        loss.backward()
        step(1.0)
        total += loss.item()
    for group in step.optimizer.param_groups:
        for tensor in (tensor for tensor in group["params"] if tensor.ndim > 1 and tensor.requires_grad):
            tensor.data *= (1 - group["lr"] * WEIGHT_DECAY) ** updates
    return total / max(1, updates)


def prediction_loss(
    networks: Networks, table: Table, pieces: Pieces, rows: np.ndarray, scarcity: float = 1, twins: TwinOf = twin_of
) -> torch.Tensor:
    """Each piece begins from the table's state. The scarcer the rewards, the more the changes would drown them."""
    memory, predictor, spec = networks.actor.memory, networks.predictor, networks.actor.memory.choices
    device, size = memory.usual_change.device, memory.feature_size
    given = table.inputs[rows], table.states[rows[: pieces.count]], table.actions[rows]
    following = table.changes[rows + 1], table.rewards[rows + 1], table.rows["terminated"][rows + 1]
    inputs, state, actions, change, reward, ending = (as_tensors(array, device) for array in (*given, *following))
    if memory.encoder.images:  # their encoder learns too
        features = memory.encoder(as_tensors(from_columns("obs", taken(table.rows, rows)), device))
        inputs = torch.cat([features, inputs[:, size:]], dim=1)

    outputs, _ = Packed(pieces, memory.use_kernels, twins).run(memory.core, inputs, state)
    values, choices = actions.split([spec.continuous, spec.mask_size], dim=1)
    known = torch.cat([inputs[:, :size], outputs, values], dim=1)
    tower = twins(predictor.hidden) if memory.use_kernels else None
    hidden = run_tower(tower, known, state, pieces.sizes) if tower else predictor.hidden(known)
    outcome = predictor.outcome(hidden * (1 + choices @ predictor.gates) if spec.branches else hidden)
    return (
        functional.smooth_l1_loss(outcome[:, :-1], change, beta=HUBER) / scarcity**2
        + 0.5 * functional.mse_loss(value_of(predictor.reward(hidden) + memory.scores(known), actions, spec), reward)
        + functional.binary_cross_entropy_with_logits(outcome[:, -1], ending.float())
    )

"""One gradient step on kernels, on one core or two."""

from functools import cached_property

import numpy as np

from recall_rl.agents.acting.kernel_runner import KernelRunner
from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.learners.ppo.batch import Minibatch
from recall_rl.agents.learners.ppo.kernel_loss import KernelLoss
from recall_rl.agents.learners.ppo.second_thread import SecondThread
from recall_rl.agents.learners.ppo.torch_update import Parts
from recall_rl.agents.networks.kernel_trunk import FeatureGradients, finish_backward
from recall_rl.base.protocols import ON_KERNELS

# With less than these, handing over the GIL costs more than a second thread gains.
SHARED_WORK = 8_000_000  # multiply-adds of a forward pass, for the actor beside the critic
HALVED_STATES, HALVED_FRAMES = 250_000, 128  # for a minibatch in halves: rows × the width of the state, or frames
SHARED_ADAM_SIZE = 300_000  # weights


class KernelUpdate:
    """Lives for one `train`. Raises `Obstacle` if it would not do what `TorchUpdate` does."""

    path = ON_KERNELS

    def __init__(self, runner: KernelRunner, parts: Parts) -> None:
        self._runner, self._parts, self._loss = runner, parts, KernelLoss(runner, parts)
        self._steps = [ClippedStep(one, use_kernels=True) for one in parts.optimizers()]
        self._threads, self._is_shown, trunk = SecondThread(), False, runner.actor.trunk
        # A user's loss term or extractor may look at a whole minibatch.
        is_ours = parts.terms is None and bool(trunk.flatten or trunk.encoder)
        self._may_halve = self._threads.is_on and is_ours and runner.critic.trunk is None

    def __call__(self, batch: Minibatch) -> dict[str, float]:
        loss, threads, peers, rows = self._loss, self._threads, self._parts.peers, len(batch.actions)
        if not self._is_shown:  # the kernels reuse their arrays
            loss.gradients.show(self._steps)
            self._is_shown = True
        is_large = rows >= HALVED_FRAMES if loss.trunks[0].encoder else rows * batch.state.shape[1] >= HALVED_STATES
        if self._may_halve and is_large and batch.pieces.count > 1:
            figures, features = self._in_halves(batch), FeatureGradients()
        else:
            is_shared = len(loss.trunks) == 2 and rows * loss.gradients.size >= SHARED_WORK
            figures, features = loss(batch, batch.stakes(), threads=threads if is_shared else None)
        figures["approx_kl"] = batch.whole_kl(figures["approx_kl"], peers)
        if not batch.objective.has_diverged(figures["approx_kl"]):
            finish_backward(features, loss.trunks)
            peers.sum_gradients((one for step in self._steps for one in step.parameters), batch.share)
            for step in self._steps:
                step(batch.objective.max_grad_norm, threads.both if loss.gradients.size > SHARED_ADAM_SIZE else None)
        return figures

    @cached_property
    def _spare(self) -> KernelLoss:
        return KernelLoss(self._runner.spare, self._parts)

    def _in_halves(self, batch: Minibatch) -> dict[str, float]:
        losses, stakes = (self._loss, self._spare), batch.stakes()
        if (trunk := self._loss.trunks[0]).encoder:
            trunk.encoder.encoder.zero_grad()

        def half(which: int) -> dict[str, float]:
            own, rows = batch.half(which)
            figures, features = losses[which](own, stakes[rows], len(rows) / len(stakes))
            for origin, gradient in features:
                origin.backward(gradient)
            return figures

        first, second = self._threads.both(lambda: half(0), lambda: half(1))
        for total, other in zip(*(loss.gradients.arrays for loss in losses), strict=True):
            np.add(total, other, out=total)
        return {name: first[name] + second[name] for name in first}
